"""Folders of images or audio, with one subfolder for each label, and folders of plain text."""

import os
from collections.abc import Iterator
from pathlib import Path

from hf_incremental.errors import DataError
from hf_incremental.files import running_text
from hf_incremental.files.exports import rasa
from hf_incremental.files.table import Modality, Request, Table, quoted

SUFFIXES: dict[Modality, list[str]] = {
    # Formats that may not decode are listed too, so that they are reported as unreadable.
    "image": [".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"],
    "audio": [".aif", ".aiff", ".au", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav"],
}
MODALITIES = {suffix: modality for modality, suffixes in SUFFIXES.items() for suffix in suffixes}
SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "system volume information"}
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


def read_folder(root: Path, request: Request) -> Table:
    notes = []
    subfolders = [path.name for path in sorted(root.iterdir()) if path.is_dir() and _visible(path.name)]
    if subfolders and all(name.casefold() in SPLIT_NAMES for name in subfolders):
        split = request.choose_split(str(root), subfolders)
        notes.append(f"{root}: read the split {split!r}.")
        root /= split
    if request.running_text:
        return _texts(root, request, notes)
    files = [(path, MODALITIES.get(path.suffix.lower())) for path in _walk(root)]
    modalities = {modality for _, modality in files if modality}
    if not modalities and (intents := [path for path, _ in files if path.suffix.lower() in rasa.SUFFIXES]):
        return rasa.read_yaml_folder(root, intents, request, notes)
    if len(modalities) != 1:
        raise DataError(
            f"{root} holds {'both images and audio' if modalities else 'no images or audio'}. "
            "Give a data file, or a folder with one subfolder of images or of audio files for each label."
        )
    modality = modalities.pop()
    if others := [str(path) for path, kind in files if not kind]:
        notes.append(f"{root}: skipped files that are not {modality} files ({len(others)}): {quoted(others, 3)}.")
    labelled = [(path, "".join(path.relative_to(root).parent.parts[:1])) for path, kind in files if kind]
    if request.labelled and (loose := [str(path) for path, label in labelled if not label]):
        raise DataError(f"{root}: no label for {quoted(loose, 3)}. Move each file into a subfolder named by its label.")
    columns = [modality, "label"] if any(label for _, label in labelled) else [modality]
    rows = ([{"bytes": None, "path": str(path)}, label][: len(columns)] for path, label in labelled)
    return Table(str(root), list(columns), enumerate(rows, 1), {modality: modality}, notes, declares_labels=True)


def _texts(root: Path, request: Request, notes: list[str]) -> Table:
    files = {path: path.suffix.lower() in running_text.SUFFIXES for path in _walk(root)}
    if not any(files.values()):
        raise DataError(f"{root} holds no .txt or .md files. Give a folder of those, or a data file.")
    if others := [str(path) for path, is_text in files.items() if not is_text]:
        notes.append(f"{root}: skipped files that are not text files ({len(others)}): {quoted(others, 3)}.")
    return running_text.read_text_folder(root, [path for path, is_text in files.items() if is_text], request, notes)


def read_media_file(path: Path, request: Request) -> Table:
    modality = MODALITIES[path.suffix.lower()]
    return Table(str(path), [modality], iter([(1, [{"bytes": None, "path": str(path)}])]), {modality: modality})


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.casefold() not in SYSTEM_NAMES


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    # By default os.walk passes over a folder that it cannot list, and a whole label would vanish.
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        subfolders[:] = sorted(filter(_visible, subfolders))
        yield from (Path(folder, name) for name in sorted(filter(_visible, names)))
