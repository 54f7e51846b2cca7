"""Keep a stranger's checkpoint from reaching files or code outside itself."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from hf_incremental.checkpoint.layout import CONFIG, FOLDER, POINTER, as_object, current_version, read_json
from hf_incremental.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_TOKENIZER = "tokenizer_config.json"


def is_inner_name(name: object) -> bool:
    """Whether a file name stays inside the folder that it is joined to, on any system."""
    return isinstance(name, str) and not any(
        path.anchor or ".." in path.parts or not path.parts for path in (PurePosixPath(name), PureWindowsPath(name))
    )


def check_model(place: str, revision: str | None = None) -> None:
    """Call before Transformers loads a folder or a Hub id. It reads only small JSON files."""
    # The other checks serve commands that load no model.
    from transformers.utils.hub import cached_file

    if Path(place).exists():
        if (Path(place) / FOLDER).exists():
            check_folder(Path(place))
        place = str(current_version(Path(place)))
    for name in (CONFIG, _INDEX, _TOKENIZER):
        # A file that cannot be fetched cannot be loaded either, and the loader says why.
        with suppress(OSError):
            if path := cached_file(place, name, revision=revision):
                _check_names(Path(path), f"{place}/{name}")


def check_folder(folder: Path) -> None:
    """Refuse links that lead out of a checkpoint, and files that name others outside it."""
    root = folder.resolve()
    # The Hub's cache keeps contents beside its snapshots.
    cached = root.parent.name == "snapshots" and root.parents[1].name.startswith("models--")
    roots = [root, *([root.parents[1] / "blobs", root.parents[2] / "blobs"] if cached else [])]
    for version in dict.fromkeys([folder, current_version(folder)]):
        files = [path for path in version.iterdir() if not path.is_dir()]
        for path in [version / FOLDER, *files, *(version / FOLDER).glob("*")]:
            if not any(map(path.resolve().is_relative_to, roots)):
                raise CheckpointError(
                    f"{path} is a link to {path.resolve()}, outside the checkpoint. If you trust it, replace the link "
                    "with a copy."
                )
        for name in (CONFIG, _INDEX, _TOKENIZER):
            _check_names(version / name, str(version / name))


def _check_names(path: Path, shown: str) -> None:
    content = read_json(path)
    if path.name == _INDEX:
        named = [("weight_map", file) for file in as_object(content.get("weight_map")).values()]
    elif path.name == _TOKENIZER:
        named = [("fast_tokenizer_files", file) for file in content.get("fast_tokenizer_files") or ()]
        # Published tokenizers often still name a file on their author's machine, which does no harm unless it is here.
        paths = [item for item in content.items() if item[0].endswith(("_file", "vocab", "merges"))]
        named += [(key, file) for key, file in paths if isinstance(file, str) and os.path.isfile(file)]  # noqa: PTH113
    else:
        named = [(POINTER, content[POINTER])] if content.get(POINTER) else []
    for key, file in named:
        target = path.parent / str(file)
        # A link among the folders on the way would lead out as well as "..".
        if not is_inner_name(file) or not target.parent.resolve().is_relative_to(path.parent.resolve()):
            raise CheckpointError(f"`{key}` in {shown} names {file!r}, which is outside the checkpoint.")
        if path.name != _TOKENIZER and not file.endswith((".safetensors", _INDEX)):
            raise CheckpointError(f"`{key}` in {shown} names {file!r}, which is not a safetensors file.")
    for key, value in _entries(content) if path.name == CONFIG else ():
        if key.endswith("_implementation") and "/" in str(value):
            raise CheckpointError(f"`{key}` in {shown} would fetch and run the code in {value}. Remove that entry.")


def _entries(content: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        yield key, value
        yield from _entries(as_object(value))
