"""Fisher values summed over tasks, in one byte a weight, and the shut-off masks that they give."""

from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, nn

from hf_incremental.errors import IncrementalError

# A code is a step of 9%, and 255 of them span ten orders of magnitude below a tensor's largest value.
CODES_PER_OCTAVE = 8
_TOP = ".top"
_RANKS = 2**15 - 1
_GOLDEN = (5**0.5 - 1) / 2


class Importance(Mapping[str, Tensor]):
    """Maps a parameter's name to its importance, decoded on demand. Zero stays exactly zero, and nothing else does."""

    def __init__(self, tensors: dict[str, Tensor], terms: int = 0) -> None:
        self.tensors, self._terms = tensors, terms

    def __getitem__(self, name: str) -> Tensor:
        return self.levels(name)[self.tensors[name].int()]

    def levels(self, name: str) -> Tensor:
        """What each code means in this tensor."""
        levels = ((torch.arange(256) - 255 + self.tensors[name + _TOP]) / CODES_PER_OCTAVE).exp2()
        levels[0] = 0
        return levels

    def only(self, names: Container[str]) -> Importance:
        kept = {key: codes for key, codes in self.tensors.items() if key.removesuffix(_TOP) in names}
        return Importance(kept, self._terms)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.tensors if not name.endswith(_TOP))

    def __len__(self) -> int:
        return len(self.tensors) // 2

    def plus(self, fisher: Mapping[str, Tensor]) -> Importance:
        """This importance and one more task's. A head may have grown in between."""
        tensors = dict(self.tensors)
        for name, values in fisher.items():
            tensors[name], tensors[name + _TOP] = self._codes_with(name, values)
        return Importance(tensors, self._terms + 1)

    def _codes_with(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.atleast_1d(values)
        codes = torch.zeros_like(rows, dtype=torch.uint8, memory_format=torch.contiguous_format)
        levels = torch.zeros(1)
        if name in self:
            earlier, levels = torch.atleast_1d(self.tensors[name]), self.levels(name)
            codes[tuple(map(slice, earlier.shape))] = earlier
        # Most of an embedding table's rows have never had any importance.
        used = ((rows.reshape(len(rows), -1).amax(1) != 0) | (codes.view(len(rows), -1).amax(1) != 0)).nonzero()[:, 0]
        total = levels.to(rows.device).index_select(0, codes[used].flatten().int()).add_(rows[used].flatten())
        is_zero = total == 0
        # Rounding to the nearest would drop every term below 4% of the sum. So the point at which it rounds up goes
        # evenly through its range from term to term, which is right on average.
        offset = min(max((self._terms * _GOLDEN + 0.5) % 1, 0.001), 0.999)
        # Logarithms of zero and of subnormal numbers are slow.
        steps = total.clamp_(min=1e-36).log2_().mul_(CODES_PER_OCTAVE).add_(offset).floor_()
        top = steps.max() if len(steps) else steps.new_zeros(())
        found = steps.add_(255 - top).clamp_(min=1).masked_fill_(is_zero, 0).to(torch.uint8)
        codes[used] = found.view(len(used), *rows.shape[1:])
        return codes.view(values.shape).cpu(), top.int().cpu()


class Ranking:
    """Which weights are the most important, over the whole model."""

    def __init__(self, importance: Mapping[str, Tensor]) -> None:
        # For each tensor, codes that rise with the importance, and the rank of each code.
        self._coded = {name: _coded(importance, name) for name in importance}
        self.codes = {name: codes for name, (codes, _) in self._coded.items()}
        self._counts = {
            name: codes.flatten().bincount(minlength=len(ranks)).cpu() for name, (codes, ranks) in self._coded.items()
        }
        histogram = torch.zeros(_RANKS, dtype=torch.long)
        for name, (_, ranks) in self._coded.items():
            histogram.index_add_(0, ranks, self._counts[name])
        self._above = (histogram.sum() - histogram.cumsum(0)).double()

    def masks(self, share: float) -> dict[str, Tensor]:
        """True for the most important `share` of the weights whose importance is not zero.

        A share of 1 is the paper's rule. Weights that tie at the threshold stay free, so the share is an upper bound.
        """
        return {name: self.codes[name] > limit for name, limit in self.limits(share).items()}

    def limits(self, share: float) -> dict[str, int]:
        """For each tensor, the highest code that `masks` leaves free."""
        threshold = int((self._above > share * self._above[0]).sum())
        return {name: int((ranks <= threshold).sum()) - 1 for name, (_, ranks) in self._coded.items()}

    def count(self, name: str, limit: int) -> int:
        return int(self._counts[name][limit + 1 :].sum())


def _ranks(values: Tensor) -> Tensor:
    # The leading bits of a positive float sort as the float does, so a histogram can replace a sort.
    return ((values.float().contiguous().view(torch.int32) >> 16) + 1).masked_fill_(values == 0, 0)


def _coded(importance: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    if isinstance(importance, Importance):
        return importance.tensors[name], _ranks(importance.levels(name))
    return _ranks(importance[name]).short(), torch.arange(_RANKS)


def fitted_to(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[tuple[str, nn.Parameter, Tensor]]:
    """Each trainable parameter's name, itself, and its values, with zeros for outputs or tokens added since."""
    parameters = dict(model.named_parameters())
    # In one order on every process. A file's tensors load in any.
    for name in sorted(values):
        own = values[name]
        parameter = parameters.get(name)
        if parameter is None or own.shape[1:] != parameter.shape[1:] or own.numel() > parameter.numel():
            raise IncrementalError(
                f"The importance of {name!r}, of shape {tuple(own.shape)}, fits no parameter of this model. "
                "Compute it on the model that is being trained."
            )
        if own.shape != parameter.shape:
            own = torch.cat([own, own.new_zeros(len(parameter) - len(own), *own.shape[1:])])
        if parameter.requires_grad:
            yield name, parameter, own
