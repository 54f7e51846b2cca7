"""The SSFN head: labels learned in closed form on top of a frozen encoder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_incremental.ssfn.classifier import SSFNClassifier
    from hf_incremental.ssfn.model import SSFNConfig, SSFNModel, attach_ssfn_head
    from hf_incremental.ssfn.model_learner import SSFNLearner
    from hf_incremental.ssfn.settings import SSFNSettings

__all__ = ["SSFNClassifier", "SSFNConfig", "SSFNLearner", "SSFNModel", "SSFNSettings", "attach_ssfn_head"]

# Imported on first use: the estimator does not need Transformers, nor the model scikit-learn.
_MODULES = {"SSFNClassifier": "classifier", "SSFNLearner": "model_learner", "SSFNSettings": "settings"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'model')}"), name)
