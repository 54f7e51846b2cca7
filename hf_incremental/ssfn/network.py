"""The self size-estimating feedforward network (SSFN) of Javid et al., equations 3 to 7.

Examples are rows here and columns in the paper, so its ``O Y`` is ``features @ output.T``.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

#: Fits an output matrix to a layer's features and the targets.
OutputFit = Callable[[Tensor, Tensor], Tensor]

# The SSFN authors' rule for growing a network: gains are relative, between errors in decibels.
NODE_STEP = 50
NODE_GAIN = 0.005
LAYER_GAIN = 0.1
MAX_LAYERS = 20


def unit_length(rows: Tensor) -> Tensor:
    """Scale each row to length one, however short it is. A zero row stays zero."""
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / length.clamp_min(torch.finfo(rows.dtype).tiny)


def next_layer(features: Tensor, output: Tensor, random: Tensor) -> Tensor:
    """Equations 3 and 5: ``g([V_Q O; R] y)``, with the random block scaled to unit length."""
    scores = features @ output.T
    return torch.cat([scores, -scores, unit_length(features @ random.T)], dim=1).relu()


def pass_through(num_outputs: int, features: Tensor) -> Tensor:
    """Equation 6: ``[U_Q 0]``, the output matrix that reads the previous layer's scores back from ``features``."""
    identity = torch.eye(num_outputs, dtype=features.dtype, device=features.device)
    return torch.cat([identity, -identity, features.new_zeros(num_outputs, features.shape[1] - 2 * num_outputs)], dim=1)


def training_cost(features: Tensor, targets: Tensor, output: Tensor) -> float:
    """The cost ``C_l`` of equation 4."""
    return float((targets - features @ output.T).square().sum())


def ridge_output(features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Equation 7: the ``O`` that minimises ``‖T − O Y‖² + η ‖O‖²``."""
    if len(features) < features.shape[1]:  # The same solution from the smaller of the two Gram matrices.
        return _solve_shifted(features @ features.T, targets, ridge).T @ features
    return _solve_shifted(features.T @ features, features.T @ targets, ridge).T


def constrained_output(features: Tensor, targets: Tensor) -> Tensor:
    """Equation 4: the ``O`` that minimises ``‖T − O Y‖²`` subject to ``‖O‖² ≤ 2Q``.

    That is the ridge solution for the smallest ridge that meets the bound, found by bisection.
    """
    left, singular, right = torch.linalg.svd(features, full_matrices=False)
    projected = left.T @ targets
    energy, squared = projected.square().sum(1), singular.square()
    bound = 2 * targets.shape[1]
    low = max(float(squared[0]) * 1e-20, 1e-300)
    high = max(float((squared * energy).sum() / bound) ** 0.5, low)
    for _ in range(64):
        middle = low**0.5 * high**0.5
        if (energy * (singular / (squared + middle)).square()).sum() > bound:
            low = middle
        else:
            high = middle
    return (projected.T * (singular / (squared + high))) @ right


def draw_random(nodes: int, fan_in: int, seed: int, layer: int) -> Tensor:
    """The ``R`` of equation 5, uniform on [−1, 1].

    It comes from SHAKE-128 and not from PyTorch, whose streams may change between releases and devices:
    statistics can be summed only if everyone who adds to them draws the same matrix.
    """
    stream = hashlib.shake_128(f"{seed}/{layer}".encode()).digest(nodes * fan_in)
    return torch.frombuffer(bytearray(stream), dtype=torch.uint8).view(nodes, fan_in).float().sub_(127.5).div_(128)


def network_scores(inputs: Tensor, outputs: list[Tensor], randoms: list[Tensor]) -> Tensor:
    """The scores of the last layer: equation 3, then ``O_L y_L``."""
    for output, random in zip(outputs[:-1], randoms, strict=True):
        inputs = next_layer(inputs, output, random)
    return inputs @ outputs[-1].T


def fit_network(
    inputs: Tensor, targets: Tensor, fit: OutputFit, *, num_layers: int | None, width: int, seed: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Train layer by layer, and return the matrices ``O_0 … O_L`` and ``R_1 … R_L``.

    With ``num_layers=None`` the network estimates its own depth, and each layer's width up to ``width``.
    """
    features, outputs, randoms = inputs, [fit(inputs, targets)], list[Tensor]()
    for layer in range(1, 1 + (MAX_LAYERS if num_layers is None else num_layers)):
        before = training_cost(features, targets, outputs[-1])
        random = draw_random(width, features.shape[1], seed, layer).to(features)
        if num_layers is None:
            random = random[: _estimate_width(features, targets, outputs[-1], random, fit)]
        features = next_layer(features, outputs[-1], random)
        outputs.append(fit(features, targets))
        randoms.append(random)
        if num_layers is None and _gain(before, training_cost(features, targets, outputs[-1]), targets) < LAYER_GAIN:
            break
    return outputs, randoms


def _estimate_width(features: Tensor, targets: Tensor, output: Tensor, random: Tensor, fit: OutputFit) -> int:
    """Take rows of ``random``, a few at a time, until the training error stops improving."""
    before = training_cost(features, targets, output)
    for nodes in range(NODE_STEP, len(random), NODE_STEP):
        layer = next_layer(features, output, random[:nodes])
        after = training_cost(layer, targets, fit(layer, targets))
        if _gain(before, after, targets) < NODE_GAIN:
            return nodes
        before = after
    return len(random)


def _gain(before: float, after: float, targets: Tensor) -> float:
    """The relative improvement from one cost to the next, both in decibels of the targets' energy."""
    decibels = (targets.new_tensor([before, after]) / targets.square().sum()).clamp_min(1e-12).log10()
    return float(((decibels[0] - decibels[1]) / decibels[0].abs()).nan_to_num())


def _solve_shifted(gram: Tensor, right: Tensor, ridge: float) -> Tensor:
    gram.diagonal().add_(ridge)
    return torch.linalg.solve(gram, right)
