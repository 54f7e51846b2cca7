"""The learner for each value of ``update``."""

import torch

from hf_incremental.ssfn.exact_learner import ExactLearner
from hf_incremental.ssfn.learner import Learner
from hf_incremental.ssfn.lwf_learner import LwFLearner
from hf_incremental.ssfn.settings import SINGLE_LABEL, SSFNSettings


def new_learner(
    settings: SSFNSettings, problem_type: str = SINGLE_LABEL, device: torch.device | str = "cpu"
) -> Learner:
    """A learner that has seen no rows."""
    return (ExactLearner if settings.update == "exact" else LwFLearner)(settings, problem_type, device)
