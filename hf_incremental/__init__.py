"""Teach a Hugging Face model new labels and data without its old training set."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

__version__ = "0.1.0"

if TYPE_CHECKING:
    from hf_incremental.checkpoint.adapters import load_adapter  # noqa: F401
    from hf_incremental.config import IncrementalConfig  # noqa: F401
    from hf_incremental.edit.labels import rename_label, retire_label  # noqa: F401
    from hf_incremental.edit.sums import forget_rows, merge_models  # noqa: F401
    from hf_incremental.errors import CheckpointError, DataError, IncrementalError  # noqa: F401
    from hf_incremental.evaluation.transfer_modules import (  # noqa: F401
        AverageAccuracy,
        BackwardTransfer,
        Forgetting,
        ForwardTransfer,
    )
    from hf_incremental.head import add_labels  # noqa: F401
    from hf_incremental.serving.predictor import Predictor  # noqa: F401
    from hf_incremental.ssfn.classifier import SSFNClassifier  # noqa: F401
    from hf_incremental.ssfn.model import attach_ssfn_head  # noqa: F401
    from hf_incremental.standalone import ReplayBuffer, compute_fisher  # noqa: F401
    from hf_incremental.strategies.base import Strategy  # noqa: F401
    from hf_incremental.strategies.replay.border_control import BorderControl  # noqa: F401
    from hf_incremental.strategies.replay.fdr import FractionalDataRetention  # noqa: F401
    from hf_incremental.strategies.shutoff.callback import FisherShutoffCallback  # noqa: F401
    from hf_incremental.strategies.shutoff.step_size import StepSizeCallback  # noqa: F401
    from hf_incremental.tasks import TaskType, register_task_type  # noqa: F401
    from hf_incremental.trainer.trainer import IncrementalTrainer, IncrementalTrainerMixin  # noqa: F401

# Imported on first use, so that the command can answer `--help` without loading torch.
_NAMES = {
    "checkpoint.adapters": ("load_adapter",),
    "config": ("IncrementalConfig",),
    "edit.labels": ("rename_label", "retire_label"),
    "edit.sums": ("forget_rows", "merge_models"),
    "errors": ("CheckpointError", "DataError", "IncrementalError"),
    "evaluation.transfer_modules": ("AverageAccuracy", "BackwardTransfer", "Forgetting", "ForwardTransfer"),
    "head": ("add_labels",),
    "serving.predictor": ("Predictor",),
    "ssfn.classifier": ("SSFNClassifier",),
    "ssfn.model": ("attach_ssfn_head",),
    "standalone": ("ReplayBuffer", "compute_fisher"),
    "strategies.base": ("Strategy",),
    "strategies.replay.border_control": ("BorderControl",),
    "strategies.replay.fdr": ("FractionalDataRetention",),
    "strategies.shutoff.callback": ("FisherShutoffCallback",),
    "strategies.shutoff.step_size": ("StepSizeCallback",),
    "tasks": ("TaskType", "register_task_type"),
    "trainer.trainer": ("IncrementalTrainer", "IncrementalTrainerMixin"),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# The `Auto` classes and `pipeline()` learn of SSFN models once they are imported, before or after this.
register_post_import_hook(
    lambda _: import_module(f"{__name__}.ssfn.configuration"), "transformers.models.auto.configuration_auto"
)
