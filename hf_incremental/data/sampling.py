"""Repeatable passes and samples."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count as counting

import numpy as np
import torch


@contextmanager
def fixed_seed() -> Iterator[None]:
    """Random crops and masks fall the same way in each pass under this. Otherwise the difference between two passes
    would be taken for a change of the model."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def sampled(count: int, limit: int) -> list[int]:
    """All positions below `count`, or always the same `limit` of them. A stride could fall in step with the labels."""
    if count <= limit:
        return list(range(count))
    return sorted(shuffled(count)[:limit])


def shuffled(count: int, seed: int = 0) -> list[int]:
    """The positions below `count`, in an order that depends on the seed alone."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()


def turns(groups: Iterable[Hashable]) -> list[int]:
    """For each item, how many before it are of its group. In that order, the groups take turns."""
    counters: dict[Hashable, Iterator[int]] = defaultdict(counting)
    return [next(counters[group]) for group in groups]
