"""One module for each task type: how it is recognised, encoded and scored, and its default strategies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_incremental.tasks.base import TaskType
    from hf_incremental.tasks.registry import register_task_type, task_type, task_type_named, task_types

__all__ = ["TaskType", "register_task_type", "task_type", "task_type_named", "task_types"]


def __getattr__(name: str) -> Any:
    """On first use, so that `traits` can be imported without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.registry"), name)
