"""What the strategies of a task are told, and what they share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hf_incremental.config import IncrementalConfig
from hf_incremental.data import Batch, Inference
from hf_incremental.data.changes import Changes, copies_of
from hf_incremental.data.examples import Examples, FeaturesAndLosses
from hf_incremental.data.inputs import Record
from hf_incremental.data.objective import Objective
from hf_incremental.data.sampling import shuffled, turns
from hf_incremental.evaluation.held_out import HeldOutSet
from hf_incremental.ledger import Ledger
from hf_incremental.state import State
from hf_incremental.types import DatasetLike, Model, Processor

if TYPE_CHECKING:
    # These import PEFT, which a prediction does not need. They stay quoted, or `inspect.signature` would fail.
    from transformers import TrainerState, TrainingArguments

# A head that is fitted anew for each evaluation on the way is fitted on about so many new examples, and so is the last.
HEAD_ROWS, HEAD_ROWS_PER_LABEL = 8192, 16
HeadLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From logits, labels, and the positions of examples like them, to the gradient of the user's loss in the logits."""


@dataclass
class Step:
    """Where the training loop stands."""

    state: "TrainerState"  # noqa: UP037
    optimizer: torch.optim.Optimizer
    backward: Callable[[Callable[[nn.Module], Tensor]], None]
    """Adds a pass to the step. Its argument runs the wrapped model, and returns a loss."""
    batch: Batch | None = None
    """The one that is being trained on."""
    positions: list[int] = field(default_factory=list)
    """Of its examples in `TaskContext.training`, unless `Trainer`'s own loader serves them."""
    is_idle: bool = False
    """Whether this pass only keeps the process in step with the others, and must count for nothing."""
    loss_scale: Tensor | None = None
    """What `fp16` has multiplied the gradients by."""


@dataclass
class TaskContext:
    model: Model
    config: IncrementalConfig
    args: "TrainingArguments"  # noqa: UP037
    processor: Processor
    inference: Inference
    previous: State | None
    """The state that the task starts from."""
    learned: list[str]
    """The outputs of the model's head that have been trained."""
    has_old: bool
    """Whether the model has anything to forget."""
    unlabeled: DatasetLike | None = None
    """Inputs that the model sees in use."""
    self_labelled: Examples | None = None
    """Those inputs with the model's own predictions, if the task type has any use for that."""

    examples: Examples = field(init=False)
    """The task's own, or a sample of them, without those that the model has learned."""
    new: Examples = field(init=False)
    """Those of them that are trained on."""
    changes: Changes | None = None
    """How they differ from the ledger, if the task type keeps one."""
    replayed: list[Record] = field(default_factory=list)
    held_out: list[Record] = field(default_factory=list)
    replay_draws: int = 0
    """Replay examples that an epoch has among the new ones."""
    held_out_set: HeldOutSet | None = None
    """What forgetting is measured on."""
    needs_training: bool = True
    step: Step | None = None
    emphasis: float = 1.0
    """The factor on distillation, which rises only to meet a limit that the user stated."""
    head_loss: Callable[[], HeadLoss | None] = lambda: None
    """The user's loss, if it is not the task type's own."""
    record: dict[str, Any] = field(default_factory=dict)
    """Entries for the task's place in the history."""
    _features: dict[int, FeaturesAndLosses] = field(default_factory=dict)

    @property
    def task_type(self) -> Objective:
        return self.examples.task_type

    @property
    def number(self) -> int:
        return len(self.previous.tasks) + 1 if self.previous else 1

    @property
    def statistics(self) -> dict[str, Tensor]:
        """As the previous task left them."""
        return self.previous.statistics if self.previous else {}

    @property
    def ledger(self) -> Ledger:
        """Of the rows before this task."""
        return self.changes.earlier if self.changes else self.previous.ledger if self.previous else Ledger()

    @property
    def pseudo_labelled(self) -> list[Record]:
        """The replay examples of task 0, whose targets are the model's own predictions."""
        return [record for record in self.replayed if not record["task"]]

    @property
    def has_unlabeled(self) -> bool:
        """Whether the examples of task 0 are real inputs, and not generated ones."""
        return any("rows_unlabeled" in task for task in (self.record, *(self.previous.tasks if self.previous else ())))

    @property
    def step_rows(self) -> int:
        """The examples in one step of the optimizer, over all processes."""
        return self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size

    @property
    def steps(self) -> int:
        """Of a data set that `Trainer`'s own loader serves."""
        per_epoch = math.ceil(self.examples.size / self.step_rows)
        return self.args.max_steps if self.args.max_steps > 0 else math.ceil(per_epoch * self.args.num_train_epochs)

    @property
    def protection(self) -> str | None:
        return self.config.protection(self.task_type.protects_weights)

    @cached_property
    def is_old(self) -> Tensor:
        """For each output that the head is to have, whether it has been learned."""
        learned = set(self.learned)
        return torch.tensor([name in learned for name in self.examples.names], dtype=torch.bool)

    @property
    def tagged_labels(self) -> set[str]:
        """Those that the task's rows were tagged for."""
        given = self.changes.given if self.changes else self.examples
        listed = {label for target in given.targets if target for label in self.task_type.labels_of(target)}
        return listed | set(self.learned if self.config.fully_tagged else ())

    @cached_property
    def withdrawn(self) -> Examples:
        """What the task corrects, with the targets that it was learned with."""
        return copies_of(self.examples, self.changes.withdrawn if self.changes else [])

    @cached_property
    def training(self) -> Examples:
        """`new`, followed by `replayed`, which must no longer change."""
        return self.new.then(self.examples.from_records(self.replayed))

    @cached_property
    def initial_features(self) -> Tensor:
        """Of `training`. Ask for them in `before_task`."""
        return self.training.features_and_losses(self.inference, "Computing features").features

    @cached_property
    def head_positions(self) -> list[int] | None:
        """The examples of `training` that the final head is fitted on, if not all."""
        new, labels_of = self.new, self.task_type.labels_of
        if self.args.eval_strategy == "no" or len(new) <= HEAD_ROWS:
            return None
        order = shuffled(len(new))
        ranks = turns(tuple(labels_of(new.targets[at])) for at in order)
        rare = [at for at, rank in zip(order, ranks, strict=True) if rank < HEAD_ROWS_PER_LABEL][:HEAD_ROWS]
        return sorted({*order[:HEAD_ROWS], *rare, *range(len(new), len(self.training))})

    def trained_features(self, positions: list[int] | None = None) -> FeaturesAndLosses:
        """Of `training`, or of some of it. The strategies share one pass."""
        examples = (
            self.training if len(positions or ()) in (0, len(self.training)) else self.training.only(positions or ())
        )
        if len(examples) not in self._features:
            self._features[len(examples)] = examples.features_and_losses(self.inference, "Computing features")
        return self._features[len(examples)]

    def weights_changed(self) -> None:
        self._features.clear()
