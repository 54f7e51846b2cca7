"""One module for each task type: how it is recognised, encoded and scored, and its default strategies."""

from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.causal_lm import CausalLM
from hf_incremental.tasks.masked_lm import MaskedLM
from hf_incremental.tasks.multi_label import MultiLabel
from hf_incremental.tasks.registry import register_task_type, task_type, task_type_named, task_types
from hf_incremental.tasks.regression import Regression
from hf_incremental.tasks.seq2seq import Seq2Seq
from hf_incremental.tasks.single_label import SingleLabel
from hf_incremental.tasks.tagging import Tagging
from hf_incremental.tasks.undeclared import Undeclared

__all__ = ["TaskType", "register_task_type", "task_type", "task_type_named", "task_types"]

for _type in (Undeclared, SingleLabel, MultiLabel, Regression, Tagging, CausalLM, Seq2Seq, MaskedLM):
    register_task_type(_type)
