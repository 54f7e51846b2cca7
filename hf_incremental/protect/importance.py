"""Fisher values summed over tasks, in one byte a weight, and the shut-off masks that they give."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

# A code is a step of 9%, and 255 of them span ten orders of magnitude below a tensor's largest value.
CODES_PER_OCTAVE = 8
_TOP = ".top"


class Importance(Mapping[str, Tensor]):
    """Maps a parameter's name to its importance, decoded on demand. Zero stays exactly zero, and nothing else does."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        levels = ((torch.arange(256) - 255 + self.tensors[name + _TOP]) / CODES_PER_OCTAVE).exp2()
        levels[0] = 0
        return levels[self.tensors[name].int()]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.tensors if not name.endswith(_TOP))

    def __len__(self) -> int:
        return len(self.tensors) // 2

    def plus(self, fisher: Mapping[str, Tensor]) -> "Importance":
        """This importance and one more task's. A head may have grown in between."""
        tensors = dict(self.tensors)
        for name, values in fisher.items():
            total = values.to("cpu", torch.float32, copy=True)
            if name in self:
                earlier = self[name]
                total[: len(earlier)] += earlier
            is_zero = total == 0
            # Logarithms of zero and of subnormal numbers are slow.
            steps = total.clamp_(min=1e-36).log2_().mul_(CODES_PER_OCTAVE).round_()
            top = steps.max()
            tensors[name] = steps.add_(255 - top).clamp_(min=1).masked_fill_(is_zero, 0).to(torch.uint8)
            tensors[name + _TOP] = top.int()
        return Importance(tensors)


def shutoff_masks(importance: Mapping[str, Tensor], share: float) -> dict[str, Tensor]:
    """True for the most important `share` of the weights whose importance is not zero, over the whole model.

    A share of 1 is the paper's rule. Weights that tie at the threshold stay free, so the share is an upper bound.
    """

    def ranks(values: Tensor) -> Tensor:
        # The leading bits of a positive float sort as the float does, so a histogram can replace a sort.
        return ((values.float().contiguous().view(torch.int32) >> 16) + 1).masked_fill_(values == 0, 0)

    histogram = torch.zeros(2**15 + 1, dtype=torch.long)
    for values in importance.values():
        histogram += ranks(values).flatten().bincount(minlength=len(histogram)).cpu()
    above = histogram.sum() - histogram.cumsum(0)
    threshold = int((above.double() > share * int(above[0])).sum())
    return {name: ranks(values) > threshold for name, values in importance.items()}
