"""A classifier's temperature, and the score by which it rejects rows that are unlike all of its labels."""

import math
from dataclasses import replace

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional

from hf_incremental.errors import DataError
from hf_incremental.ssfn.expansion import Expansion
from hf_incremental.state import Calibration, RejectionRule, State
from hf_incremental.strategies.alignment.statistics import LabelStatistics

# These were chosen on validation rows of Banking77 and CLINC150, beside intents that were left out.
# The spread of the distance, beside one for the confidence. Each label's own directions make a distance tell more.
DISTANCE_SPREAD = {"ssfn": 0.5, "finetune": 2.0}
# That of the features' length. An SSFN head's all have the same.
LENGTH_SPREAD = {"ssfn": 0.0, "finetune": 0.5}
# A network can be surest of the rows that are farthest from its own, so confidence counts only up to this quantile.
CEILING = 0.75
# The confidence is divided by this power of the logits' variance. Least squares scatters an unknown row's scores.
VARIANCE_POWER = {"ssfn": 0.5, "finetune": 0.25}
OWN_RIDGE = 0.3
# The spread of fewer logits is too uncertain to divide by.
MANY_LABELS = 10
MAX_TEMPERATURE = 50.0


class ScopeScore(nn.Module):
    """High for a row that is like the model's own: its confidence, up to a ceiling, less its log distance.

    Without a `rule`, it is to be fitted.
    """

    def __init__(self, state: State, rule: RejectionRule | None = None) -> None:
        super().__init__()
        self.rule = rule or RejectionRule(length_weight=0.0, ceiling=math.inf, distance_weight=0.0, threshold=0.0)
        projection, statistics = _label_statistics(state)
        self._power = VARIANCE_POWER[state.method] if len(state.labels) >= MANY_LABELS else 0
        self.has_distance = statistics is not None
        if statistics is not None:
            whitening, centre = statistics.whitening(), statistics.centre()
            own = statistics.directions @ whitening / statistics.counts.sqrt()[:, None, None]
            # By Woodbury's identity, |x|² − |own x|² is then x's squared length under each label's own covariance.
            factor = torch.linalg.cholesky(own @ own.mT + OWN_RIDGE * torch.eye(own.shape[1]))
            own, means = (
                torch.linalg.solve_triangular(factor, own, upper=False),
                (statistics.means - centre) @ whitening,
            )
            self.whitening = _affine(
                (whitening if projection is None else projection @ whitening).T, -centre @ whitening
            )
            self.offsets = _affine(-2 * means, means.square().sum(1))
            self.own = _affine(own.flatten(0, 1), -(own @ means[..., None]).flatten()) if own.numel() else None

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        score = self.confidence(logits, features).clamp(max=self.rule["ceiling"])
        return score - self.rule["distance_weight"] * self.log_distance(features) if self.has_distance else score

    def confidence(self, logits: Tensor, features: Tensor) -> Tensor:
        """How far the best logit stands out from all of them, and how strongly the row stirs the features."""
        centred = logits - logits.mean(1, keepdim=True)
        lead = centred.amax(1) / centred.square().mean(1).clamp(min=1e-12) ** self._power
        return lead + self.rule["length_weight"] * features.norm(dim=1)

    def log_distance(self, features: Tensor) -> Tensor:
        """Of the squared Mahalanobis distance to the nearest label."""
        white = self.whitening(features)
        squares = white.square().sum(1, keepdim=True) + self.offsets(white)
        if self.own is not None:
            squares = squares - self.own(white).unflatten(1, (squares.shape[1], -1)).square().sum(2)
        return squares.amin(1).clamp(min=1e-3).log()


def fit_calibration(state: State, logits: Tensor, features: Tensor, labels: Tensor, reject: float) -> Calibration:
    """From held-out rows of the model's own labels, of which the share `reject` is to be rejected."""
    rule = _fit_rule(state, logits, features, reject) if reject else None
    return Calibration(version=state.version, temperature=fit_temperature(logits, labels), rule=rule)


def _fit_rule(state: State, logits: Tensor, features: Tensor, reject: float) -> RejectionRule:
    def spread(values: Tensor) -> float:
        """A head with one label has a constant confidence, and normalised features a constant length."""
        return max(float(values.std(correction=0)), 1e-2 * float(values.abs().mean())) or 1.0

    scope = ScopeScore(state)
    rule, unit = scope.rule, spread(scope.confidence(logits, features))
    rule["length_weight"] = LENGTH_SPREAD[state.method] * unit / spread(features.norm(dim=1))
    rule["ceiling"] = float(scope.confidence(logits, features).quantile(CEILING))
    if scope.has_distance:
        rule["distance_weight"] = DISTANCE_SPREAD[state.method] * unit / spread(scope.log_distance(features))
    rule["threshold"] = conformal_threshold(scope(logits, features), reject)
    return rule


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """By maximum likelihood. One imagined row of no label keeps it above zero where all rows are right."""

    def loss(exponent: float) -> float:
        scaled = logits.double() / math.exp(exponent)
        return float(functional.cross_entropy(scaled, labels, label_smoothing=1 / (len(labels) + 1)))

    bound = math.log(MAX_TEMPERATURE)
    return math.exp(minimize_scalar(loss, bounds=(-bound, bound)).x) if logits.shape[1] > 1 else 1.0


def calibration_error(logits: Tensor, hits: Tensor, bins: int = 10) -> float:
    """The expected calibration error: the gap between the best probability and accuracy, in bins of the former."""
    best = logits.softmax(1).amax(1)
    gaps = torch.zeros(bins).index_add(0, (best * bins).long().clamp(max=bins - 1), best - hits.float())
    return float(gaps.abs().sum() / len(best))


def conformal_threshold(scores: Tensor, reject: float) -> float:
    """A new row like these scores below the k-th lowest of n with the probability k / (n + 1)."""
    if not (rank := math.floor(reject * (len(scores) + 1) + 1e-9)):
        raise DataError(
            f"To reject {reject:.2%} of rows takes at least {math.ceil(1 / reject) - 1:,} with the model's labels, and "
            f"there are {len(scores):,}. Add rows, or raise --reject."
        )
    # A little below, so that rounding never decides about that row and its copies.
    return float(scores.kthvalue(rank).values) - 1e-4


def _label_statistics(state: State) -> tuple[Tensor | None, LabelStatistics | None]:
    """The matrix, if any, that takes features to what the state has statistics of, and those of the learned labels."""
    stored = state.statistics
    if "means" in stored and not stored.get("recalled", torch.zeros(0)).any():
        statistics = LabelStatistics.from_tensors(stored)
        return None, _only(statistics, statistics.counts > 0)
    if "scatter" not in stored:
        return None, None
    learner = state.ssfn["learner"]
    linear = Expansion(**learner["expansion"] | {"num_layers": 0})
    width, counts = linear.ends[0], stored["moments"][:, 0]
    means, (rows, columns) = stored["cross"][:, :width] / counts[:, None], torch.tril_indices(width, width)
    scatter = means.new_zeros(width, width)
    scatter[rows, columns] = scatter[columns, rows] = stored["scatter"][: len(rows)].double()
    between = (means - stored["total"][:width] / counts.sum()) * counts.sqrt()[:, None]
    parts = counts, means, means.new_zeros(len(means), 0, width), scatter - between.T @ between
    kept = torch.tensor([label in state.labels for label in learner["labels"]])
    return linear(torch.eye(linear.num_inputs)), _only(LabelStatistics(*(part.float() for part in parts)), kept)


def _only(statistics: LabelStatistics, kept: Tensor) -> LabelStatistics:
    return replace(statistics, **{name: getattr(statistics, name)[kept] for name in ("counts", "means", "directions")})


def _affine(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = (nn.Parameter(part.contiguous(), requires_grad=False) for part in (weight, bias))
    return layer
