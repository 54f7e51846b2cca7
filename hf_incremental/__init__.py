"""Teach a Hugging Face model new labels and data without its old training set."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from hf_incremental.config import IncrementalConfig  # noqa: F401
    from hf_incremental.errors import CheckpointError, DataError, IncrementalError  # noqa: F401
    from hf_incremental.heads.linear import add_labels  # noqa: F401
    from hf_incremental.protect.fisher import compute_fisher  # noqa: F401
    from hf_incremental.protect.shutoff import FisherShutoffCallback  # noqa: F401
    from hf_incremental.replay.border_control import BorderControl  # noqa: F401
    from hf_incremental.replay.buffer import ReplayBuffer  # noqa: F401
    from hf_incremental.replay.fdr import FractionalDataRetention  # noqa: F401
    from hf_incremental.trainer.trainer import IncrementalTrainer  # noqa: F401

# Imported on first use, so that the command can answer `--help` without loading torch.
_MODULES = {
    "BorderControl": "replay.border_control",
    "CheckpointError": "errors",
    "DataError": "errors",
    "FisherShutoffCallback": "protect.shutoff",
    "FractionalDataRetention": "replay.fdr",
    "IncrementalConfig": "config",
    "IncrementalError": "errors",
    "IncrementalTrainer": "trainer.trainer",
    "ReplayBuffer": "replay.buffer",
    "add_labels": "heads.linear",
    "compute_fisher": "protect.fisher",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
