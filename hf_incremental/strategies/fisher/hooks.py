"""Per-sample gradient hooks: each row's gradient from a batched pass, taken where weights meet the rows.

A weight here is a trainable parameter, or a tensor computed from parameters before it met the rows: a normalised
kernel, or the position embeddings that a whole batch shares. Such an operation gets its weights detached, and a hook
on its output. So autograd computes no weight gradients, and a parameter that it still reaches has a use with no rule.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_incremental.backend.recomputing import is_recomputed
from hf_incremental.data import Batch
from hf_incremental.strategies.fisher.layer_rules import BROADCASTING, IN_PLACE, LAYERS, REPEATING, PartOf, broadcast
from hf_incremental.strategies.fisher.per_sample import Part, add_squares, pulled_back

Sums = Mapping[Tensor, Tensor]
Sources = frozenset[Tensor]
Verdicts = dict[Hashable, bool]
"""For each place where a model uses weights, whether the first dimension of its output is the rows."""


class NotBatchableError(Exception):
    """The model must be run a row at a time."""


@dataclass
class _Use:
    site: Hashable
    weights: list[tuple[Tensor, Sources, PartOf]]


class _Hook(torch.autograd.Function):
    """Unlike a tensor's hook, this needs no input with a gradient and survives an in-place change to a view."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, output: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        context.receive = receive
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        with torch.autocast(gradient.device.type, enabled=False):
            context.receive(gradient)
        return None, gradient, None


class PerSampleHooks(TorchFunctionMode):
    """One batch: run the model inside `with`, then call `confirmed` and `add_squares` on its losses."""

    def __init__(self, sums: Sums, verdicts: Verdicts, batch: Batch, rows: int) -> None:
        super().__init__()
        self._sums, self._verdicts, self._rows = sums, verdicts, rows
        self._flat_lengths = {rows, *(value.shape[:2].numel() for value in batch.values())}
        self._anchor = torch.zeros((), requires_grad=True, device=next(iter(sums)).device)
        self._known: dict[Any, Sources | None] = {}
        self._calls: Counter[Hashable] = Counter()
        self._uses: list[_Use] = []
        self._receive: Callable[[_Use, Tensor], None] | None = None

    def __exit__(self, *exception: object) -> None:
        self._known.clear()
        super().__exit__(*exception)

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.batch_norm and kwargs["training"]:
            raise NotBatchableError
        if torch.is_grad_enabled():
            if function in LAYERS:
                return self._layer(function, args, kwargs)
            if function in BROADCASTING:
                return self._broadcasting(function, args, kwargs)
            if function in REPEATING:
                return self._repeating(function, args, kwargs)
        return function(*args, **kwargs)

    def confirmed(self, losses: Tensor) -> bool:
        """Judge the hooks that no earlier batch has. If one does not hold rows, the batch must be run again.

        One row's loss gets NaN for a gradient, which must reach no other row's share of any output. That needs no
        tolerance and no copy of a weight, and it shows even where the true gradient has rounded to zero.
        """
        if self._rows == 1 or all(use.site in self._verdicts for use in self._uses):
            return True
        leaks: dict[Hashable, Any] = {use.site: False for use in self._uses}

        def receive(use: _Use, gradient: Tensor) -> None:
            reached = gradient.reshape(self._rows, -1).sum(1).isnan().to(marked.device)
            leaks[use.site] = (reached & ~marked).any() | leaks[use.site]

        # Of two rows, neither has a neighbour on both sides.
        for row in [1] if self._rows > 2 else [0, 1]:
            marked = torch.arange(self._rows, device=losses.device) == row
            self._backward(losses, torch.where(marked, torch.nan, 0.0).to(losses), receive, keep=True)
        self._verdicts.update({site: not leak for site, leak in leaks.items()})
        return all(self._verdicts[site] for site in leaks)

    def add_squares(self, losses: Tensor) -> None:
        weights = [(weight, sources) for use in self._uses for weight, sources, _ in use.weights]
        awaited = Counter(weight for weight, _ in weights if weight.is_leaf)
        # The chain rule is a backward pass of its own, so it waits for the end of this one.
        deferred = {source for weight, sources in weights if not weight.is_leaf for source in sources}
        parts: dict[Tensor, list[Part]] = defaultdict(list)

        def receive(use: _Use, gradient: Tensor) -> None:
            for weight, sources, part_of in use.weights:
                part = part_of(gradient, self._rows)
                for source in sources:
                    parts[source].append(part if source is weight else pulled_back(part, weight, source))
                    # Squaring during the backward pass frees each gradient at once.
                    if source not in deferred and len(parts[source]) == awaited[source]:
                        add_squares(self._sums[source], parts.pop(source), self._rows)
            use.weights.clear()

        self._backward(losses, torch.ones_like(losses), receive, keep=False)
        with torch.no_grad(), torch.autocast(losses.device.type, enabled=False):
            for parameter, remaining in parts.items():
                add_squares(self._sums[parameter], remaining, self._rows)

    def release(self) -> None:
        """The graph and the recorded uses refer to each other, which Python's collector cannot see."""
        for use in self._uses:
            use.weights.clear()
        self._receive = None

    def _backward(self, losses: Tensor, seed: Tensor, receive: Callable[[_Use, Tensor], None], keep: bool) -> None:
        if losses.requires_grad:
            self._receive = receive
            _, *missed = torch.autograd.grad(losses, [self._anchor, *self._sums], seed, keep, allow_unused=True)
            if not keep and any(gradient is not None for gradient in missed):
                raise NotBatchableError

    def _layer(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        layer = LAYERS[function](*args, **kwargs)
        use = layer and self._use(function, layer.weights, layer.input)
        if not use:
            return function(*args, **kwargs)
        detached = {weight: weight.detach() for weight, *_ in use.weights}
        return self._hooked(_call(function, args, kwargs, detached), use)

    def _broadcasting(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        weights = [value for value in operands[function in IN_PLACE :] if self._sources(value)]
        others = [value for value in operands if not self._sources(value)] if weights else []
        repeated = {}
        if others:
            lead = max(others, key=lambda value: (value.ndim, value.shape[:1]))
            for weight in weights if all(value.ndim <= lead.ndim for value in weights) else []:
                shape = [*[1] * (lead.ndim - weight.ndim), *weight.shape]
                if shape[:1] == [1] and (use := self._use(function, [(weight, broadcast(shape))], lead)):
                    # A scalar does not raise the precision of a result, but its copies would.
                    value = weight.detach() if weight.ndim else weight.detach().to(torch.result_type(weight, lead))
                    repeated[weight] = self._hooked(value.expand(len(lead), *shape[1:]), use)
        return _call(function, args, kwargs, repeated)

    def _repeating(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        weight, output = args[0], function(*args, **kwargs)
        shape = (*[1] * (output.ndim - weight.ndim), *weight.shape)
        if not shape or not self._sources(weight) or (function is Tensor.repeat and output.shape[1:] != shape[1:]):
            return output
        copies = output.detach().unflatten(0, (-1, shape[0]))
        use = self._use(function, [(weight, broadcast(shape))], copies)
        return self._hooked(copies, use).flatten(0, 1) if use else output

    def _use(self, function: Any, weights: list[tuple[Tensor | None, PartOf]], values: Tensor) -> _Use | None:
        """None unless there are trainable weights, and the first dimension of `values` may be the rows."""
        found = []
        for weight, part_of in weights:
            if weight is not None and (sources := self._sources(weight)):
                found.append((weight, sources, part_of))
        if not found:
            return None
        operation = (function, frozenset(id(source) for _, sources, _ in found for source in sources))
        self._calls[operation] += 1
        site = (operation, self._calls[operation])
        if not self._verdicts.get(site, True):
            # Ids may be shared positions, as many as the rows by chance. Other values mix the rows.
            if values.is_floating_point():
                raise NotBatchableError
            return None
        if values.ndim < 2 or not values.numel() or self._sources(values):
            return None
        # A matrix of another length holds chosen tokens, as an expert's input does, and not as many from each row.
        if len(values) % self._rows or (values.ndim == 2 and len(values) not in self._flat_lengths):
            return None
        if is_recomputed():
            raise NotBatchableError
        return _Use(site, found)

    def _hooked(self, output: Tensor, use: _Use) -> Tensor:
        self._uses.append(use)
        return _Hook.apply(self._anchor, output, lambda gradient: self._receive and self._receive(use, gradient))

    def _sources(self, value: Tensor) -> Sources | None:
        """The parameters behind a weight, and None for any other tensor."""
        if value.grad_fn is not None:
            return self._behind(value.grad_fn)
        return frozenset([value]) if isinstance(value, nn.Parameter) and value in self._sums else None

    def _behind(self, node: Any) -> Sources | None:
        if hasattr(node, "variable"):
            return self._sources(node.variable)
        if node not in self._known:
            found: Sources | None = frozenset()
            for earlier, _ in node.next_functions:
                if earlier is not None and found is not None:
                    more = self._behind(earlier)
                    found = found | more if more else None
            self._known[node] = found
        return self._known[node]


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], replaced: dict[Tensor, Tensor]) -> Tensor:
    def swap(value: Any) -> Any:
        return replaced.get(value, value) if isinstance(value, Tensor) else value

    return function(*map(swap, args), **{key: swap(value) for key, value in kwargs.items()})
