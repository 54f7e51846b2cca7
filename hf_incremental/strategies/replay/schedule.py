"""The order of an epoch: every new row once, among a fresh draw of replay rows."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

# An epoch's replay follows the size of the task, so that its cost does not grow with the history.
REPLAY_PER_NEW_ROW = 0.5
# A small task still draws so many, where they are stored.
MIN_REPLAY_ROWS = 256
# No stored example is drawn more often in an epoch.
MAX_REPEATS = 8
# Sorting within so many batches removes most padding, and leaves the batches' company to chance.
POOL_BATCHES = 16


def replay_draws(new: int, stored: int) -> int:
    """Replay rows in an epoch. They follow the size of the task, not that of the history."""
    return min(max(int(REPLAY_PER_NEW_ROW * new), min(stored, MIN_REPLAY_ROWS)), MAX_REPEATS * stored)


class MixedEpochs(Sampler[int]):
    """Positions in `JoinedInputs`, a function of the seed and the epoch alone.

    `strategy` is `TrainingArguments.train_sampling_strategy`, and `step_rows` the rows in one optimizer step, so that
    the order does not depend on how a step is split for gradient accumulation.
    """

    def __init__(self, lengths: np.ndarray, new: int, draws: int, strategy: str, step_rows: int, seed: int) -> None:
        self._lengths, self._new, self._draws = lengths, new, draws
        self._strategy, self._step_rows, self._seed = strategy, step_rows, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._new + self._draws

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self._seed, self._epoch])
        # Epochs take turns through one order of the stored rows, so all are used before any is repeated.
        stored = np.random.default_rng(self._seed).permutation(len(self._lengths) - self._new)
        turns = stored.take(np.arange(self._draws) + self._epoch * self._draws, mode="wrap")
        order = random.permutation(np.concatenate([np.arange(self._new), turns + self._new]))
        if self._strategy == "sequential":
            order[order < self._new] = np.arange(self._new)
        elif self._strategy != "random":
            order = self._grouped(order, random)
        return iter(order.tolist())

    def _grouped(self, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
        full = len(order) - len(order) % self._step_rows
        pools = np.arange(full) // (POOL_BATCHES * self._step_rows)
        steps = order[np.lexsort((self._lengths[order[:full]], pools))].reshape(-1, self._step_rows)
        return np.concatenate([random.permutation(steps).ravel(), order[full:]])
