"""What the parts of `IncrementalTrainerMixin` share."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from transformers import Trainer

from hf_incremental.checkpoint.locate import attached
from hf_incremental.config import IncrementalConfig
from hf_incremental.strategies.base import Strategy
from hf_incremental.tasks import TaskType, task_type
from hf_incremental.trainer.loop import Loop
from hf_incremental.trainer.task import Task
from hf_incremental.types import Processor

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    # The class that the mixin is listed before brings `Trainer`.
    _Base = object


class TrainerPart(_Base):
    incremental: IncrementalConfig
    strategies: list[Strategy]
    _task: Task | None = None
    """One that has begun, and has not been finished."""
    _loop: Loop | None = None

    @property
    def _processor(self) -> Processor | None:
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    @property
    def _task_type(self) -> TaskType:
        found, state = (
            task_type(self.model, self.data_collator, not self.args.remove_unused_columns),
            attached(self.model),
        )
        found.max_length = self.incremental.after(state.settings if state else None).max_length
        return found

    @abstractmethod
    def _plan(self) -> Task: ...

    @abstractmethod
    def _finish(self, logs: dict[str, float] | None = None) -> None: ...

    def _overrides(self, method: str) -> bool:
        """Whether a subclass, or the trainer that the mixin is listed before, has its own."""
        others = (
            one for one in type(self).__mro__ if one is not Trainer and not one.__module__.startswith(__package__)
        )
        return method in vars(self) or any(method in vars(one) for one in others)
