"""The default rule: a representative core from FDR, and a few border points."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_incremental.strategies.replay.border_control import border_points
from hf_incremental.strategies.replay.fdr import core_points
from hf_incremental.strategies.replay.selection import Candidates, Selection

# On Banking77, Border Control alone keeps less than FDR, and this share of it does no measurable harm.
BORDER_SHARE = 0.2


class CoreAndBorder(Selection):
    def choose(self, candidates: Candidates, count: int) -> Tensor:
        border = int(count * BORDER_SHARE)
        core = core_points(candidates, count - border, self.seed)
        # A row that the model still gets wrong after training on it is more often mislabelled than on the border.
        errors = torch.where(candidates.errors < 0.5, candidates.errors, -candidates.errors)
        errors[core] = -torch.inf
        return torch.cat([core, border_points(replace(candidates, errors=errors), border, 0)])
