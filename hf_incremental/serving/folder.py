"""The files of an exported folder."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from hf_incremental.checkpoint.layout import ADAPTER_WEIGHTS, WEIGHTS
from hf_incremental.serving.images import ImageSettings
from hf_incremental.serving.runtime import Description

GRAPH, SETTINGS, TOKENIZER = "model.onnx", "serving.json", "tokenizer.json"
EXPORT_VERSION = 1
SEAL = "hf_incremental_checksum"
"""The entry of the graph's metadata that ties it to the other files."""
INSTALL = "Install it with: pip install 'hf-incremental[onnx]'"


@dataclass(frozen=True)
class Settings(Description):
    """The content of serving.json."""

    format_version: int = EXPORT_VERSION
    unlearned: list[str] = field(default_factory=list)
    """Labels that have had no rows."""
    word_prefix: str = ""
    """Goes before each of a tagger's words but the first."""
    prompt: str = ""
    """Goes before each text, after that is put in `lowercase`."""
    lowercase: bool = False
    image: ImageSettings | None = None


def is_export(name: str) -> bool:
    """A checkpoint that was saved over an export is the later of the two."""
    return Path(name, SETTINGS).is_file() and not any(Path(name, one).exists() for one in (WEIGHTS, ADAPTER_WEIGHTS))


def seal(settings: str, tokenizer: str) -> str:
    """Of the two files' texts."""
    return hashlib.sha256((settings + tokenizer).encode()).hexdigest()
