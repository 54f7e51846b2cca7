"""Weighted k-means, in a time that grows little with the number of clusters."""

import heapq
import math

import torch
from torch import Tensor

ITERATIONS = 25
# For more clusters than these, the rows are first cut into `BRANCHES` regions, which share them out.
MOST_AT_ONCE, BRANCHES = 32, 8


def nearest_to_centres(features: Tensor, weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """The positions of `count` different rows: in each of so many clusters, the one nearest to its centre."""
    if count >= len(features):
        return torch.arange(len(features))
    features = features - features.mean(0)
    clusters, distances = k_means(features, weights, count if count <= MOST_AT_ONCE else BRANCHES, generator)
    regions = clusters.argsort(stable=True).split(clusters.unique(return_counts=True)[1].tolist())
    if count > MOST_AT_ONCE and len(regions) > 1:
        pairs = zip(regions, _shares(regions, weights, count), strict=True)
        return torch.cat(
            [rows[nearest_to_centres(features[rows], weights[rows], own, generator)] for rows, own in pairs]
        )
    # Both rows of a cluster of two are equally near. The earlier wins, whatever the rounding errors.
    distances = distances + torch.linspace(0, 2e-3, len(features)) * (distances + distances.mean() / 100)
    # Rows with equal features leave clusters empty, and the next nearest rows take those places.
    distances[torch.stack([rows[distances[rows].argmin()] for rows in regions])] = -torch.inf
    return distances.argsort(stable=True)[:count]


def k_means(features: Tensor, weights: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each row's cluster, and its squared distance from that cluster's weighted mean, by Lloyd's iteration."""
    weights = weights.to(features)
    centres, clusters = _first_centres(features, weights, count, generator), torch.full((len(features),), -1)
    for _ in range(ITERATIONS):
        nearest = torch.addmm(centres.square().sum(1), features, centres.T, alpha=-2).argmin(1)
        if torch.equal(nearest, clusters):
            break
        clusters = nearest
        members = (clusters == torch.arange(count)[:, None]) * weights
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ features / sizes, centres)
    return clusters, (features - centres[clusters]).square().sum(1)


def _first_centres(features: Tensor, weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++: of a few rows drawn by their squared distance, the one that leaves the least."""
    norms, trials = features.square().sum(1), 2 + int(math.log(count))
    chosen: list[Tensor] = []
    closest = torch.full_like(norms, torch.inf)
    for _ in range(count):
        chances = (weights * closest if chosen else weights).cumsum(0)
        draws = torch.rand(trials if chosen else 1, generator=generator) * chances[-1]
        drawn = torch.searchsorted(chances, draws).clamp(max=len(features) - 1)
        options = torch.addmm(norms + norms[drawn, None], features[drawn], features.T, alpha=-2).clamp(min=0)
        options = options.minimum(closest)
        # Two close rows may leave equally much. The one drawn first wins, whatever the rounding errors.
        best = (options @ weights * torch.linspace(1, 1.001, len(drawn))).argmin()
        closest = options[best]
        chosen.append(drawn[best])
    return features[torch.stack(chosen)]


def _shares(regions: tuple[Tensor, ...], weights: Tensor, count: int) -> list[int]:
    """Places in proportion to the regions' weights, from one to as many as a region has rows."""
    sizes, shares = [float(weights[rows].sum()) for rows in regions], [1] * len(regions)
    claims = (
        (size / (places + 0.5), index)
        for index, (size, rows) in enumerate(zip(sizes, regions, strict=True))
        for places in range(1, min(len(rows), count))
    )
    for _, index in heapq.nlargest(count - len(regions), claims):
        shares[index] += 1
    return shares
