"""The inference loop. Features, predictions and Fisher values all come through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_incremental.backend.distributed import all_shares, alone, gathered, own_share, process_count
from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.backend.lockstep import in_step
from hf_incremental.backend.quantisation import keep_differentiable
from hf_incremental.backend.sharding import is_sharded
from hf_incremental.data.inputs import Batchable
from hf_incremental.data.padding import Batch
from hf_incremental.types import Model

# On a CPU, larger batches only add padding and leave the cache.
_BATCH_TOKENS = {"cpu": 1024}
_ACCELERATOR_BATCH_TOKENS = 16384
_ROWS_WITHOUT_LENGTH = 16
# A language model has a logit for each token and each entry of its vocabulary.
_BATCH_LOGITS = 2**28


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout off, and give each module its own mode back afterwards."""
    keep_differentiable(model)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def on_device(batch: Batch, like: Tensor) -> Batch:
    """Real-valued inputs also take the model's precision. Targets keep theirs."""
    return {
        key: value.to(
            like.device,
            like.dtype if value.is_floating_point() and key != "labels" else None,
            non_blocking=like.is_cuda,
        )
        for key, value in batch.items()
    }


def inference_batches(
    model: nn.Module,
    rows: Batchable,
    positions: Sequence[int] | None = None,
    max_rows: int | None = None,
    progress: str | None = None,
    shared: bool = False,
    unpadded: bool = False,
) -> Iterator[tuple[Tensor, Batch]]:
    """Yield positions and their inputs on the model's device, in batches of similar length, longest first.

    In a `distributed_context`, the processes take turns at `shared` batches.
    """
    parameter = next(model.parameters())
    wanted = np.arange(len(rows)) if positions is None else np.asarray(positions, dtype=int)
    batches = (wanted[part] for part in similar_lengths(rows.lengths[wanted], model, max_rows, unpadded))
    own = list(own_share(batches) if shared else batches)
    total, quiet = sum(map(len, own)), not (progress and own)
    with evaluating(model), tqdm(total=total, desc=progress, disable=quiet, unit="row", leave=False) as bar:
        for chosen in own:
            yield torch.tensor(chosen), on_device(rows.batch(chosen.tolist()), parameter)
            bar.update(len(chosen))


def similar_lengths(
    lengths: np.ndarray, model: nn.Module, max_rows: int | None = None, unpadded: bool = False
) -> Iterator[np.ndarray]:
    """Batches of positions in `lengths`, longest first."""
    order = np.argsort(-lengths, kind="stable")
    vocabulary = getattr(getattr(model, "get_output_embeddings", lambda: None)(), "out_features", 1)
    tokens = _BATCH_TOKENS.get(next(model.parameters()).device.type, _ACCELERATOR_BATCH_TOKENS)
    while len(order):
        longest = lengths[order[0]]
        size = max(1, min(tokens, _BATCH_LOGITS // vocabulary) // longest) if longest else _ROWS_WITHOUT_LENGTH
        size = int((lengths[order[:size]] == longest).sum()) if unpadded else size
        chosen, order = np.split(order, [min(size, max_rows or size)])
        yield chosen


@dataclass(frozen=True)
class Inference:
    """How a model is run outside the training loop."""

    model: Model
    max_rows: int | None = None
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    """For passes of the model only: the linear algebra around them needs full precision."""
    shows_progress: bool = False
    unpadded: bool = False
    """Whether only rows of one length share a batch."""

    def progress(self, description: str | None) -> str | None:
        return description if self.shows_progress else None

    @torch.no_grad()
    def each_batch(
        self, inputs: Batchable, take: Callable[[Tensor, Batch], None], description: str | None = None
    ) -> None:
        """Hand this process's batches and their positions to `take`, which runs the model."""
        model, progress = self.model, self.progress(description)
        takes_turns = is_sharded(model) and process_count() > 1 and len(inputs)
        with self._running(inputs.batch([int(inputs.lengths.argmin())]) if takes_turns else None):
            for positions, batch in inference_batches(
                model, inputs, None, self.max_rows, progress, True, self.unpadded
            ):
                take(positions, batch)

    @torch.no_grad()
    def generate[B, T](self, batches: Sequence[B], write: Callable[[B], T], description: str | None) -> list[T]:
        """What `write` makes of each batch, in any number of passes over text. The processes take turns."""
        model, progress = self.model, self.progress(description)
        names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
        idle = dict.fromkeys(names, torch.zeros(1, 1, dtype=torch.long)) if is_sharded(model) else None

        def written() -> list[T]:
            own = list(own_share(batches))
            with self._running(idle):
                found = [write(batch) for batch in tqdm(own, progress, disable=not (progress and own), leave=False)]
            return all_shares(found)

        # Its encoder runs apart from its decoder, so no one pass could keep an idle process in step with both.
        return alone(written) if idle and model.config.is_encoder_decoder else written()

    @contextmanager
    def _running(self, idle: Batch | None) -> Iterator[None]:
        """`idle` is what a process runs while the others still need its shards."""
        model = self.model
        with self.autocast(), evaluating(model), fast_inference(model), ExitStack() as stack:
            if idle:
                stack.enter_context(in_step(model, partial(model, **on_device(idle, next(model.parameters())))))
            yield

    def map[T](
        self, inputs: Batchable, results_of: Callable[[Batch], Iterable[T]], description: str | None = None
    ) -> list[T]:
        """One result for each example, in their order. `results_of` runs the model on a batch."""
        results: dict[int, T] = {}

        def take(positions: Tensor, batch: Batch) -> None:
            results.update(zip(positions.tolist(), results_of(batch), strict=True))

        self.each_batch(inputs, take, description)
        results = {position: result for share in gathered(results) for position, result in share.items()}
        return [results[position] for position in range(len(inputs))]
