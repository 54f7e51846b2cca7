"""Adaptive learning without forgetting: Algorithm 1 and equations 8 to 12 of Javid et al."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_incremental.ssfn.network import draw_random, next_layer, pass_through, ridge_output


def new_output(features: Tensor, targets: Tensor, ridge: float, forgetting_factor: float) -> Tensor:
    """Equation 11: the rows of the new labels, under the ridge ``η λ``."""
    return ridge_output(features, targets, ridge * forgetting_factor)


def old_output(features: Tensor, previous: Tensor, ridge: float, forgetting_factor: float) -> Tensor:
    """Equation 12: the rows of the old labels, which imitate ``previous`` on the new task under the ridge ``η / λ``."""
    return ridge_output(features, features @ previous.T, ridge / forgetting_factor)


def returning_output(
    features: Tensor, targets: Tensor, previous: Tensor, ridge: float, forgetting_factor: float
) -> Tensor:
    """The rows of labels that are both old and in the new task, which the paper leaves out.

    One row bears both halves of equations 8 and 10: ``‖t − o Y‖² + λ ‖o* Y − o Y‖² + η (1 + λ) ‖o‖²``.
    """
    blend = (targets + forgetting_factor * features @ previous.T) / (1 + forgetting_factor)
    return ridge_output(features, blend, ridge)


def add_label_nodes(matrix: Tensor, old: int, new: int) -> Tensor:
    """Give a matrix that reads a hidden layer zero weights for the two nodes that each new label adds to it."""
    positive, negative, random = matrix.split([old, old, matrix.shape[1] - 2 * old], dim=1)
    return torch.cat([pad(positive, (0, new)), pad(negative, (0, new)), random], dim=1)


def adapt_network(
    outputs: list[Tensor],
    randoms: list[Tensor],
    inputs: Tensor,
    targets: Tensor,
    returning: Tensor,
    *,
    ridge_for: Callable[[Tensor], float],
    forgetting_factor: float,
    num_layers: int,
    width: int,
    seed: int,
) -> tuple[list[Tensor], list[Tensor]]:
    """Algorithm 1: teach the network ``(outputs, randoms)`` a task, and grow or truncate it to ``num_layers``.

    ``targets`` has a column for each old label and then each new one. ``returning`` marks the old labels that the
    task has rows for. ``ridge_for`` gives η for a layer's features.
    """
    old = len(outputs[0])
    new = targets.shape[1] - old
    outputs = [outputs[0], *(add_label_nodes(output, old, new) for output in outputs[1:])]
    randoms = [*randoms[:1], *(add_label_nodes(random, old, new) for random in randoms[1:])][:num_layers]
    features, adapted = inputs, list[Tensor]()
    for layer in range(num_layers + 1):
        if layer > len(randoms):
            randoms.append(draw_random(width, features.shape[1], seed, layer).to(features))
        if layer > 0:
            features = next_layer(features, adapted[-1], randoms[layer - 1])
        # Equation 8 while the old network has a layer to imitate, and equation 9 beyond it.
        previous = outputs[layer] if layer < len(outputs) else pass_through(old + new, features)[:old]
        penalty = ridge_for(features), forgetting_factor
        kept = old_output(features, previous, *penalty)
        if returning.any():
            kept[returning] = returning_output(features, targets[:, :old][:, returning], previous[returning], *penalty)
        adapted.append(torch.cat([kept, new_output(features, targets[:, old:], *penalty)]))
    return adapted, randoms
