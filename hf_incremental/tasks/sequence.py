"""What the task types share that give one prediction for a whole text, image or recording."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from hf_incremental.architecture import is_a, is_ssfn, unwrapped
from hf_incremental.config import IncrementalConfig
from hf_incremental.data import Batch
from hf_incremental.head import head_names
from hf_incremental.ssfn.strategy import ClosedFormUpdate
from hf_incremental.state import State
from hf_incremental.strategies.alignment.growth import HeadGrowth
from hf_incremental.strategies.alignment.strategy import Alignment
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.batch_norm.strategy import FrozenBatchNorm
from hf_incremental.strategies.distillation.losses import Divergence
from hf_incremental.strategies.distillation.strategy import FeatureDistillation, LogitDistillation
from hf_incremental.strategies.fisher.strategy import FisherInformation
from hf_incremental.strategies.replay.strategy import Replay
from hf_incremental.tasks.head import HeadTask
from hf_incremental.types import DatasetLike, Model, Outputs, Processor

_MODALITIES = ("Sequence", "Image", "Audio")


def is_classifier(model: Model) -> bool:
    """A class of the user's own counts as one, unless it extends a stock class for another task."""
    classes = [one for one in type(unwrapped(model)).__mro__ if one.__module__.startswith("transformers.")]
    is_own = type(unwrapped(model)) not in classes and not any("For" in one.__name__ for one in classes)
    return is_own or is_a(model, tuple(f"For{modality}Classification" for modality in (*_MODALITIES, "Video")))


def as_lists(labels: Sequence[Any]) -> list[list[Any]]:
    return [label if isinstance(label, list) else [label] for label in labels]


class SequenceTask(HeadTask):
    auto_classes: ClassVar = tuple(f"AutoModelFor{modality}Classification" for modality in _MODALITIES)
    pipeline = "{}-classification"
    fits_ssfn = True

    @classmethod
    def matches(cls, model: Model) -> bool:
        return is_classifier(model) and model.config.problem_type == cls.problem_type

    @property
    def peft_task(self) -> str | None:
        return "SEQ_CLS" if self.model.main_input_name == "input_ids" else None

    @abstractmethod
    def answers(self, logits: Tensor) -> list[Any]:
        """Each example's prediction, in the form of a target."""

    @abstractmethod
    def _methods(self) -> tuple[list[Strategy], Alignment, Divergence]:
        """What it rehearses without old examples, how its head is fitted, and how its logits are compared."""

    def strategies(self, config: IncrementalConfig) -> list[Strategy]:
        if is_ssfn(self.model):
            return [ClosedFormUpdate(self.problem_type)]
        rehearsal, alignment, divergence = self._methods()
        distillation = {"features": FeatureDistillation(alignment), "logits": LogitDistillation(alignment, divergence)}
        fisher = FisherInformation(self._substitute, exempt=head_names(self.model) if config.realign_head else ())
        return [
            Replay(per_label=self.has_labels, rest=self.sorts_batches),
            fisher,
            *rehearsal,
            HeadGrowth(self.problem_type),
            FrozenBatchNorm(aligned=config.realign_head),
            alignment,
            *([distillation[config.distill]] if config.distill in distillation else []),
            *self.regularisers(config, fisher),
        ]

    def training_defaults(
        self, dataset: DatasetLike, processor: Processor, state: State | None = None
    ) -> dict[str, float]:
        """No head can read from a pretrained encoder how two texts relate, so it must learn that in many steps."""
        is_pair = "text_pair" in dataset.column_names and not is_ssfn(self.model)
        return {"per_device_train_batch_size": 8, "num_train_epochs": 4} if is_pair else {}

    def predictions(self, outputs: Outputs, batch: Batch) -> list[Any]:
        return self.answers(outputs["logits"].float().cpu())

    def pooled(self, states: Tensor, batch: Batch) -> Tensor:
        """A decoder scores every position, and keeps its last token's."""
        if states.ndim == 2:
            return states
        ids, padding = batch["input_ids"], self.model.config.pad_token_id
        is_token = torch.ones_like(ids) if padding is None else ids != padding
        last = (is_token * torch.arange(ids.shape[1], device=ids.device)).argmax(1)
        return states[torch.arange(ids.shape[0], device=ids.device), last]
