"""The shape of every task type."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_incremental.config import Decoding, IncrementalConfig
from hf_incremental.data import Batch, DatasetInputs, Inference
from hf_incremental.data.examples import Examples
from hf_incremental.data.objective import Objective
from hf_incremental.data.streams import Spool, is_stream
from hf_incremental.errors import DataError
from hf_incremental.evaluation.drift import Baseline
from hf_incremental.files.table import Item, Target
from hf_incremental.state import State
from hf_incremental.strategies.adaptive.strategy import AdaptiveRegularisation
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.ewc.strategy import EWC
from hf_incremental.strategies.fisher.strategy import FisherInformation
from hf_incremental.strategies.replay.strategy import Replay
from hf_incremental.types import Collator, DatasetLike, Model, Processor


class TaskType(Objective):
    """How a family of models is recognised, encoded and scored, and which strategies keep what it knew.

    A subclass sets `name` and `metric`, and defines `matches`, `per_example_loss`, `predictions` and `metrics`. The
    defaults of `encode`, `features` and `strategies` suit tokenized examples whose targets are model inputs.

    Args:
        model: One that it `matches`.
        collator: The trainer's `data_collator`.
        keep_columns: The opposite of `remove_unused_columns`.

    Example:
        >>> @register_task_type
        ... class MultipleChoice(TaskType):
        ...     name, metric = "multiple-choice", "accuracy"
        ...
        ...     @classmethod
        ...     def matches(cls, model):
        ...         return type(model).__name__.endswith("ForMultipleChoice")
    """

    has_head: ClassVar[bool] = False
    """Whether the model ends in a linear layer with an output for each entry of `id2label`."""
    problem_type: ClassVar[str | None] = None
    sorts_batches: ClassVar[bool] = False
    """Whether training batches may hold examples of one length. A regression or a tagger learns worse from those."""
    retires_labels: ClassVar[bool] = False
    stays_sharded: ClassVar[bool] = False
    """Whether all of a task works on FSDP2's shards. If not, the model is sharded for the training loop alone."""
    target_column: ClassVar[str | None] = None
    """The one that every stored example must have."""
    targets_follow_tokens: ClassVar[bool] = False

    # For the command and the model card.
    auto_classes: ClassVar[tuple[str, ...]] = ()
    file_target: ClassVar[Target] = "single_label"
    pipeline: ClassVar[str | None] = None
    """With "{}" for the modality."""
    pipeline_options: ClassVar[str] = ""
    decoder: ClassVar[str | None] = None
    """How `Predictor` reads the outputs: a key of `serving.decoders.DECODERS`, or None if they answer nothing."""
    fits_ssfn: ClassVar[bool] = False
    batch_size: ClassVar[int] = 32
    min_steps: ClassVar[int] = 0
    epoch_range: ClassVar[tuple[int, int]] = (2, 10)
    inference_batch_size: ClassVar[int] = 256

    def __init__(self, model: Model, collator: Collator | None = None, keep_columns: bool = False) -> None:
        super().__init__(model)
        self.collator, self.keep_columns = collator, keep_columns
        self.max_length: int | None = None
        """Of a language model's examples."""

    @property
    def peft_task(self) -> str | None:
        return None

    @classmethod
    @abstractmethod
    def matches(cls, model: Model) -> bool: ...

    def encode(self, dataset: DatasetLike, processor: Processor | None) -> Examples:
        """All examples of a data set."""
        inputs = self.inputs(dataset, processor)
        return Examples(self, inputs, [()] * len(inputs), self.names)

    def strategies(self, config: IncrementalConfig) -> list[Strategy]:
        """New ones for each task. Their hooks run in this order."""
        fisher = FisherInformation()
        return [Replay(), fisher, *self.regularisers(config, fisher)]

    def regularisers(
        self, config: IncrementalConfig, fisher: FisherInformation, strength: float = 1.0
    ) -> list[Strategy]:
        """What `protect` asks for, starting at this `strength`."""
        # Its callback imports PEFT by way of `TrainerCallback`, which a prediction does not need.
        from hf_incremental.strategies.shutoff.strategy import ShutOff

        adaptive = AdaptiveRegularisation(strength)
        methods: dict[str, list[Strategy]] = {"shutoff": [ShutOff(fisher, adaptive)], "ewc": [EWC(fisher, adaptive)]}
        return [*methods.get(config.protection(self.protects_weights) or "", ()), adaptive]

    def inputs(
        self, dataset: DatasetLike, processor: Processor | None, known: Mapping[int, int] | None = None
    ) -> DatasetInputs:
        dataset = Spool(dataset, None) if is_stream(dataset) else dataset
        return DatasetInputs(dataset, self.model, processor, self.collator, self.keep_columns, known)

    def tokenized(
        self, dataset: DatasetLike, processor: Processor | None, length: int | None = None, continuous: bool = False
    ) -> tuple[DatasetLike, Collator | None]:
        """The data set and collator, as `Trainer`'s own loader needs them."""
        return dataset, self.collator

    def for_task(self, dataset: DatasetLike | None, context: TaskContext) -> TaskType:
        """The variant that suits this data set, and what the context says of the model."""
        return self

    def training_collator(self, collator: Collator) -> Collator:
        """For `Trainer`'s own loader, where no code of the user's sees the batches."""
        return collator

    def chats(self, inference: Inference, processor: Processor | None) -> bool:
        """Whether the model answers general requests."""
        return False

    def drift_baseline(self, inference: Inference, processor: Processor) -> Baseline | None:
        """The answers of a chat model, to measure another against."""
        return None

    def target_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Of a language model: those that predict the targets of a batch on the host, in their order."""
        raise NotImplementedError

    def training_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples:
        return self.encode(self._reachable(dataset, context), context.processor)

    def _reachable(self, dataset: DatasetLike, context: TaskContext) -> DatasetLike:
        """Of a stream, as many items as the steps can take."""
        is_cut = is_stream(dataset) and context.args.max_steps > 0
        return Spool(dataset, context.args.max_steps * context.step_rows) if is_cut else dataset

    def old_examples(self, dataset: DatasetLike | None, context: TaskContext) -> Examples:
        """What `prepare` works on."""
        if dataset is None:
            raise DataError(f"A {self.name} model is prepared on a sample of its old data. Pass it as `train_dataset`.")
        return self.encode(dataset, context.processor)

    def unlabeled_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples | None:
        """With the model's own predictions as their targets, for the strategies that read `self_labelled`."""
        return None

    def evaluation_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples | None:
        """None where they have no targets."""
        return self.encode(dataset, context.processor)

    def target_problem(self, targets: Sequence[Any], labels: Sequence[str]) -> str | None:
        """Why a checkpoint's stored targets cannot be trained on."""
        return None

    def file_targets(self, labels: Sequence[Any], names: Sequence[str]) -> list[Any]:
        """A file's label column, in the form of `predict`'s answers."""
        return list(labels)

    def generate(self, items: Sequence[Item], processor: Processor, decoding: Decoding) -> list[str]:
        """For `predict`, where `decoder` is "text"."""
        raise NotImplementedError

    def training_defaults(
        self, dataset: DatasetLike, processor: Processor, state: State | None = None
    ) -> dict[str, float]:
        """The command's, where they follow the model and its tokenized examples."""
        return {}

    def first_defaults(self, rows: int) -> dict[str, float]:
        """The command's, for the first task of a model that has learned its labels elsewhere."""
        return {}

    @classmethod
    def epochs(cls, steps_per_epoch: float) -> int:
        """The command's default."""
        return min(max(math.ceil(cls.min_steps / steps_per_epoch), cls.epoch_range[0]), cls.epoch_range[1])

    @classmethod
    def check_config(cls, config: PreTrainedConfig, name: str) -> None:
        """Refuse the model `name` if it could be given this task's head, but should not."""

    @classmethod
    def suits_file(cls, is_plain_text: bool, has_labels: Callable[[], bool]) -> bool:
        """Whether a pretrained model that was saved for this task is to go on with it, if no task is named."""
        return False
