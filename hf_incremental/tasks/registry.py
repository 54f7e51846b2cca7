"""Find a model's task type."""

from hf_incremental.architecture import unwrapped
from hf_incremental.errors import IncrementalError
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.causal_lm import CausalLM
from hf_incremental.tasks.masked_lm import MaskedLM
from hf_incremental.tasks.multi_label import MultiLabel
from hf_incremental.tasks.regression import Regression
from hf_incremental.tasks.seq2seq import Seq2Seq
from hf_incremental.tasks.single_label import SingleLabel
from hf_incremental.tasks.tagging import Tagging
from hf_incremental.tasks.traits import TRAITS, Traits
from hf_incremental.tasks.undeclared import Undeclared
from hf_incremental.types import Collator, Model

_LATEST_FIRST: list[type[TaskType]] = []


def register_task_type[Registered: type[TaskType]](task_type: Registered) -> Registered:
    """Let `IncrementalTrainer` learn the models that a `TaskType` matches. It wins over those registered before it.

    Args:
        task_type: A subclass of `TaskType`.

    Returns:
        The same class, so that this can decorate it.

    Example:
        >>> @register_task_type
        ... class QuestionAnswering(TaskType): ...
    """
    _LATEST_FIRST.insert(0, task_type)
    TRAITS[task_type.name] = Traits(task_type.has_labels, task_type.pipeline, task_type.pipeline_options)
    return task_type


def task_types() -> list[type[TaskType]]:
    return list(_LATEST_FIRST)


def task_type_named(name: str) -> type[TaskType]:
    """`TaskType` itself for one that this process has not registered."""
    return next((one for one in _LATEST_FIRST if one.name == name), TaskType)


def task_type(model: Model, collator: Collator | None = None, keep_columns: bool = False) -> TaskType:
    if found := next((one for one in _LATEST_FIRST if one.matches(model)), None):
        return found(model, collator, keep_columns)
    known = ", ".join(dict.fromkeys(one.name for one in reversed(_LATEST_FIRST)))
    raise IncrementalError(
        f"No task type matches a {type(unwrapped(model)).__name__}. The task types are {known}. Load the model with "
        "the class of one of them, or add one with `register_task_type`."
    )


for _type in (Undeclared, SingleLabel, MultiLabel, Regression, Tagging, CausalLM, Seq2Seq, MaskedLM):
    register_task_type(_type)
