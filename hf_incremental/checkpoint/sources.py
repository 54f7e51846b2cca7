"""Open the state's files in a folder or on the Hub. For a folder, no library is imported."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_incremental.checkpoint.containment import check_folder
from hf_incremental.checkpoint.layout import FOLDER, MANIFEST, current_version
from hf_incremental.checkpoint.manifest import parse_manifest
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.errors import CheckpointError


def read_manifest(name: str) -> dict[str, Any]:
    """The checked manifest of a folder, or of a Hub id with an optional "@revision". No other file is read."""
    advice = "Name a checkpoint that `hf-incremental learn` or `save_model` wrote."
    place, fetch, _ = open_state(name, None, None, advice)
    return parse_manifest(fetch(MANIFEST), f"{place}/{MANIFEST}")


def state_folder(folder: Path) -> Path:
    return folder if (folder / MANIFEST).exists() and folder.name == FOLDER else current_version(folder) / FOLDER


def open_state(
    name: str, state_id: str | None, token: str | None, advice: str
) -> tuple[str, Callable[[str], bytes], Callable[[str], Path]]:
    """How to call the state's folder in messages, how to read its files, and where the files beside it are."""
    beside: Callable[[str], Path]
    if Path(name).is_dir():
        folder = state_folder(Path(name))
        check_folder(Path(name).parent if folder == Path(name) else Path(name))
        place, beside = str(folder), folder.parent.joinpath
    elif Path(name).is_absolute() or name.startswith("."):
        raise CheckpointError(f"No folder {name} exists. {advice}")
    else:
        from hf_incremental.checkpoint.downloads import downloader

        place, beside = f"{name}/{FOLDER}", downloader(name, state_id, token, advice)

    def fetch(file: str) -> bytes:
        with reported(f"{place}/{file} cannot be read", advice):
            if (path := beside(f"{FOLDER}/{file}")).exists() and not path.is_file():
                raise OSError("it is not a plain file")
            return path.read_bytes()

    return place, fetch, beside
