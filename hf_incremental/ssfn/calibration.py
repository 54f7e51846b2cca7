"""From least-squares scores to probabilities, using only what the statistics know: counts and the expected error.

No rows are kept to fit a temperature on. The constants here were instead fitted once, to held-out rows of text,
image and tabular tasks with 2 to 150 labels.
"""

import math

import torch
from torch import Tensor

from hf_incremental.ssfn.network import unit_length

# Scores count linearly below this size and logarithmically above it.
_KNEE = 0.2
# Ridge shrinks a label's scores noticeably until it has about this many rows.
_ENOUGH_ROWS = 100
_GAIN_POWER = 0.72
_RARE_GAIN, _RIVAL_PENALTY = 2.0, 2.0
_NEAREST_MEAN_SHARE = 0.25
# Keeps the logits finite where the rows are fitted perfectly.
_LEAST_ERROR = 0.02
# Real scores have heavier tails than Gaussian ones, which this much added variance stands for.
_TAIL_VARIANCE = 0.06
# The Gaussian midpoint lies too high for labels that are rare.
_MIDPOINT_SHARE = 0.75


def balanced(
    weight: Tensor, bias: Tensor, counts: Tensor, means: Tensor, input_variances: Tensor
) -> tuple[Tensor, Tensor]:
    """An output layer in which labels with few rows can win, given each label's row count and mean nodes.

    Each label's scores get a gain, which is one for the average row. A rare label's score also counts against the
    labels that score on its own rows: they are the ones that take its unseen rows. And where there are rare
    labels, nearness to a label's mean input counts too, which a few rows estimate better than least-squares weights.
    """
    gains = (1 + _ENOUGH_ROWS / counts) ** _GAIN_POWER
    gains *= counts.sum() / (gains * counts).sum()
    rare = (gains > _RARE_GAIN).nonzero().flatten()
    rivals = means[rare] @ weight.T + bias
    rivals[range(len(rare)), rare] = 0
    penalty = _RIVAL_PENALTY * (gains[rare] - _RARE_GAIN) * rivals.T
    weight, bias = gains[:, None] * weight - penalty @ weight[rare], gains * bias - penalty @ bias[rare]
    inputs = means[:, : len(input_variances)]
    share = _NEAREST_MEAN_SHARE * (gains.max() - _RARE_GAIN).clamp(0, 1)
    spread = input_variances.sum().sqrt()
    toward = share * unit_length(inputs - inputs.mean(0)) / spread.where(spread > 0, 1)
    weight[:, : inputs.shape[1]] += toward
    return weight, bias - toward @ inputs.mean(0)


def error_share(held_out: Tensor, variance: Tensor) -> Tensor:
    """The share of the targets' variance that stays unexplained on unseen rows."""
    return (held_out / variance).nan_to_num(1.0).clamp(_LEAST_ERROR, 1.0)


def sharpness(num_labels: int, error: Tensor) -> Tensor:
    """The inverse temperature of a single-label head.

    With two labels it follows Gaussian discriminant analysis, in which it is inversely proportional to ``error``.
    With many, mistakes stay among a few neighbouring labels, and it depends on little but their number.
    """
    if num_labels == 1:  # Pipelines apply a sigmoid to a lone logit, which must then give one, as a softmax does.
        return error.new_full((1,), 10.0)
    return ((0.4 + math.log(num_labels)) * error ** (-1.7 / num_labels)).reshape(1)


def single_label_logits(scores: Tensor, sharpness: Tensor) -> Tensor:
    """Logits whose softmax is calibrated. They rank the labels as ``scores`` does."""
    return sharpness * torch.asinh(scores / _KNEE)


def multi_label_line(share: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and offset that turn a label's score into its log-odds, given its ``share`` of the rows.

    This is Gaussian discriminant analysis of the score, between the rows with the label and those without.
    """
    slope = 1 / (share * (1 - share) * error + _TAIL_VARIANCE * (1 - 2 * share).square())
    midpoint = share + (0.5 - share) * (1 - error) * _MIDPOINT_SHARE
    slope = slope.where(share < 1, 0)
    return slope, share.logit(eps=1e-6) - slope * midpoint
