"""What every kind of task is told about its run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from hf_incremental.config import IncrementalConfig


@dataclass(frozen=True)
class Setting:
    config: IncrementalConfig
    args: Any
    """The `TrainingArguments`."""
    autocast: Callable[[], AbstractContextManager[Any]]
    """For passes of the model only: the linear algebra around them needs full precision."""
    processor: Any = None
    preparing: bool = False
    """Whether the rows are old ones, from which only a state is to be made."""

    @property
    def step_rows(self) -> int:
        """The rows in one step of the optimizer, over all processes."""
        return self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size

    def progress(self, description: str) -> str | None:
        return None if self.args.disable_tqdm or self.args.process_index else description
