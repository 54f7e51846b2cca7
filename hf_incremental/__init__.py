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
    from hf_incremental.ssfn.classifier import SSFNClassifier  # noqa: F401
    from hf_incremental.ssfn.model import attach_ssfn_head  # noqa: F401
    from hf_incremental.strategies.fisher.diagonal import compute_fisher  # noqa: F401
    from hf_incremental.strategies.replay.border_control import BorderControl  # noqa: F401
    from hf_incremental.strategies.replay.buffer import ReplayBuffer  # noqa: F401
    from hf_incremental.strategies.replay.fdr import FractionalDataRetention  # noqa: F401
    from hf_incremental.strategies.shutoff.callback import FisherShutoffCallback  # noqa: F401
    from hf_incremental.strategies.shutoff.step_size import StepSizeCallback  # noqa: F401
    from hf_incremental.trainer.trainer import IncrementalTrainer, IncrementalTrainerMixin  # noqa: F401

# Imported on first use, so that the command can answer `--help` without loading torch.
_MODULES = {
    "AverageAccuracy": "evaluation.transfer_modules",
    "BackwardTransfer": "evaluation.transfer_modules",
    "BorderControl": "strategies.replay.border_control",
    "CheckpointError": "errors",
    "DataError": "errors",
    "FisherShutoffCallback": "strategies.shutoff.callback",
    "Forgetting": "evaluation.transfer_modules",
    "ForwardTransfer": "evaluation.transfer_modules",
    "FractionalDataRetention": "strategies.replay.fdr",
    "IncrementalConfig": "config",
    "IncrementalError": "errors",
    "IncrementalTrainer": "trainer.trainer",
    "IncrementalTrainerMixin": "trainer.trainer",
    "ReplayBuffer": "strategies.replay.buffer",
    "SSFNClassifier": "ssfn.classifier",
    "StepSizeCallback": "strategies.shutoff.step_size",
    "add_labels": "head",
    "attach_ssfn_head": "ssfn.model",
    "compute_fisher": "strategies.fisher.diagonal",
    "forget_rows": "edit.sums",
    "load_adapter": "checkpoint.adapters",
    "merge_models": "edit.sums",
    "rename_label": "edit.labels",
    "retire_label": "edit.labels",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


# The `Auto*` classes and `pipeline()` learn of SSFN models as soon as Transformers is imported, before or after this.
register_post_import_hook(lambda _: import_module(f"{__name__}.ssfn.model"), "transformers")
