"""What a predictor needs of a model, whether ONNX Runtime or torch runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hf_incremental.config import Decoding
from hf_incremental.files.table import Item, Modality, Target

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Description:
    """How a model's outputs are read."""

    task: str
    decoder: str | None
    file_target: Target
    modality: Modality
    labels: list[str]
    max_tokens: int | None
    threshold: float | None
    """A row whose `in_scope` output is below this is rejected."""


@dataclass
class Outputs:
    """Each list has an entry for each row, or is empty if the model has no such output."""

    logits: list[Array] = field(default_factory=list)
    """A tagger's are for each token."""
    features: list[Array] = field(default_factory=list)
    in_scope: list[Array] = field(default_factory=list)
    truncated: list[bool] = field(default_factory=list)
    word_ids: list[list[int | None]] = field(default_factory=list)
    """For a tagger, the word that each token belongs to. A word's later tokens may have None."""


@dataclass(frozen=True)
class StoredExample:
    text: str | None
    label: str | list[str]
    task: int
    features: Array


class Runtime(ABC):
    """It may be called from several threads at once."""

    description: Description
    has_chat_template = False

    @abstractmethod
    def run(self, items: Sequence[Item]) -> Outputs:
        """There is at least one item, and all have the same keys."""

    @abstractmethod
    def learned_labels(self) -> list[str]:
        """The outputs that have had rows."""

    def stored_examples(self) -> list[StoredExample]:
        return []

    def generate(self, items: Sequence[Item], decoding: Decoding) -> list[str]:
        raise NotImplementedError
