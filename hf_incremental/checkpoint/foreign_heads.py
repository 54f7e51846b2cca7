"""Heads that other libraries save with an encoder, and that loading passes over. Their files are never opened."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file, has_file

from hf_incremental.architecture import is_ssfn, unwrapped
from hf_incremental.checkpoint.layout import CONFIG, STATE_ID, as_object, read_json
from hf_incremental.data.labels import is_placeholder
from hf_incremental.errors import CheckpointError
from hf_incremental.files.table import quoted
from hf_incremental.types import Model

_SETFIT_CONFIG, _SETFIT_HEAD = "config_setfit.json", "model_head.pkl"
_NAMES, _DENSE = ("*head*", "*classifier*"), "*_Dense/*"
_ENDINGS = (".pkl", ".pickle", ".joblib", ".skops", ".bin", ".pt", ".pth", ".safetensors")
_NOT_A_HEAD = re.compile(r"pooler|position_ids")
_PRETRAINING = re.compile(r"^cls\.|lm_head|vocab_|_predictions|^project_|^quantizer")
_ATTRIBUTE = "_incremental_foreign_head"


@dataclass(frozen=True)
class ForeignHead:
    place: str
    what: str
    labels: list[str] = field(default_factory=list)
    """Empty where nothing but the head itself names them."""

    @property
    def problem(self) -> str:
        return (
            f"{self.place} has {self.what}, which cannot be read, so only its encoder is used. To move over, learn "
            "from labelled rows of all its labels, and save to another folder."
        )

    def check_labels(self, taught: Collection[str]) -> None:
        """Refuse a first task that would lose some of its labels."""
        names = {label.casefold() for label in taught}
        if lost := [label for label in self.labels if label.casefold() not in names]:
            raise CheckpointError(
                f"{self.problem} These rows lack {quoted(lost, 10)}. To go on without those labels, set "
                "`incremental_state` to 'none'."
            )


def note_foreign_head(model: Model, head: ForeignHead | None) -> None:
    """For a loader, which knows more than can be found out later."""
    setattr(unwrapped(model), _ATTRIBUTE, head)


def foreign_head(model: Model) -> ForeignHead | None:
    """The one that lies where the model was loaded from."""
    if hasattr(unwrapped(model), _ATTRIBUTE):
        return getattr(unwrapped(model), _ATTRIBUTE)
    place = (model.encoder if is_ssfn(model) else model).name_or_path
    return head_beside(place, model=model) if place else None


def head_tensors(unused: Collection[str]) -> list[str]:
    """Those among the tensors that a loader did not use which belong to a head."""
    return sorted(name for name in unused if not _NOT_A_HEAD.search(name))


def head_within(place: str, config: dict[str, Any], unused: Collection[str]) -> ForeignHead | None:
    """A head among the weights, unless it only served pretraining."""
    names = [name for name in head_tensors(unused) if not _PRETRAINING.search(name)]
    return ForeignHead(place, f"a head of its own ({quoted(names, 2)})", _labels(config)) if names else None


def head_beside(place: str, revision: str | None = None, model: Model | None = None) -> ForeignHead | None:
    """The head that a folder or Hub repository keeps in a file of its own. On the Hub, only SetFit's is looked for.

    Sentence Transformers' Dense modules count as one, unless `model` has read them.
    """
    config = _json(place, CONFIG, revision)
    if (
        not config
        or config.get(STATE_ID)
        or any(str(one).endswith("Classification") for one in config.get("architectures") or ())
    ):
        return None
    setfit, folder = _json(place, _SETFIT_CONFIG, revision), Path(place)
    with suppress(OSError):
        if setfit or has_file(place, _SETFIT_HEAD, revision=revision):
            labels = setfit.get("labels")
            return ForeignHead(place, "a SetFit head", list(map(str, labels)) if isinstance(labels, list) else [])
    names = _NAMES if model is not None and is_ssfn(model) and model.config.projection else (*_NAMES, _DENSE)
    files = [path for name in names for path in folder.glob(name) if path.suffix in _ENDINGS]
    return ForeignHead(place, f"a head in {min(files).relative_to(folder)}", _labels(config)) if files else None


def _labels(config: dict[str, Any]) -> list[str]:
    return [label for label in map(str, as_object(config.get("id2label")).values()) if not is_placeholder(label)]


def _json(place: str, name: str, revision: str | None) -> dict[str, Any]:
    try:
        return read_json(Path(cached_file(place, name, revision=revision) or ""))
    except OSError:
        return {}
