"""A task of a language model. The trainer's own loader serves the new rows, and each step replays a few old ones in a
pass of its own, so packing, streams and custom losses stay as they are."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.architecture import has_been_trained
from hf_incremental.backend.distributed import shard
from hf_incremental.checkpoint.state import State
from hf_incremental.data import Batch, ListedInputs, evaluating, for_each_row, on_device
from hf_incremental.data.collation import Collator
from hf_incremental.data.encoding import max_tokens
from hf_incremental.data.padding import IGNORED
from hf_incremental.data.streams import content_of, is_stream, without
from hf_incremental.errors import DataError
from hf_incremental.strategies.distillation.token_losses import divergence, likeliest
from hf_incremental.strategies.pseudo_rehearsal.generation import generated_rows
from hf_incremental.strategies.replay.buffer import PLACES_PER_HELD_ROW, beside, records_of
from hf_incremental.strategies.replay.candidates import FeaturesAndLosses
from hf_incremental.tasks import Examples, LanguageTask
from hf_incremental.tasks.texts import listed_rows, padding_of, tokenized
from hf_incremental.trainer.finetune import FinetuneTask
from hf_incremental.trainer.setting import Setting
from hf_incremental.trainer.tuning import steady_batch_norms

REPLAY_PER_NEW_ROW = 0.25
SAMPLE_ROWS = 256
MAX_HELD_ROWS = 32
GENERATED_ROWS = (32, 256)
GENERATED_TOKENS = (32, 128)
# Against `distill_weight`, whose default suits a classifier's features.
DISTILL_SCALE = 1 / 3


class LanguageModelTask(FinetuneTask):
    """`dataset` and `collator` are what the training loop takes. The former is None for preparing without rows."""

    kind: LanguageTask

    def __init__(
        self, model: Any, kind: LanguageTask, state: State | None, dataset: Any, collator: Collator, setting: Setting
    ) -> None:
        super().__init__(model, kind, state, setting)
        self.has_old = bool(state) or has_been_trained(model)
        self.dataset, self.collator, self.size = dataset, collator, 0
        if dataset is None:
            self._divide(self._labelled(self._generated(GENERATED_ROWS[1], GENERATED_TOKENS[1])))
            if not len(self.given):
                raise DataError("This model cannot sample rows from itself. Prepare it on a sample of its old data.")
            return
        self.dataset, self.collator = tokenized(kind, dataset, model, setting.processor, collator)
        wanted = max(SAMPLE_ROWS, self.buffer.selection.per_label)
        positions, items = sample_of(self.dataset, wanted, setting.args.seed)
        endless = max(wanted, setting.step_rows * setting.args.max_steps)
        self.size = len(items) if len(items) < wanted else endless if is_stream(dataset) else len(self.dataset)
        held = self._held_among(items)
        parts = [self._listed([item for at, item in enumerate(items) if (at in held) == own]).rows for own in (1, 0)]
        if not parts[1]:
            raise DataError("No row has a token to predict. Check the rows' `labels` and their length.")
        self._aside, self.dataset = len(parts[0]), without(self.dataset, {positions[at]: items[at] for at in held})
        self._divide(self._labelled([*parts[0], *parts[1]]))
        if self.has_old and not self.buffer.replayed and not setting.preparing:
            self._replay_generated()

    def _held_among(self, items: list[Any]) -> list[int]:
        if self.setting.config.replay == "none" and not self.protection.adapts:
            return []
        # A row that has a twin would be trained on all the same. A stream's are left out as they come.
        keys = list(map(content_of, items))
        copies = Counter(keys)
        count = min(MAX_HELD_ROWS, self._held_places(), self.size // self._one_in, len(copies) // 2)
        return [at for at, key in enumerate(keys) if copies[key] == 1][:count]

    def _listed(self, items: list[Any]) -> ListedInputs:
        keep_columns = not self.setting.args.remove_unused_columns
        return listed_rows(self.kind, items, self.model, self.setting.processor, self.collator, keep_columns)

    def _labelled(self, rows: list[Batch]) -> Examples:
        return Examples(
            self.kind, ListedInputs(rows, padding_of(self.model, self.setting.processor)), [()] * len(rows), []
        )

    def _held_places(self) -> int:
        if self.buffer.selection.appends:
            return 0
        tasks = 1 + max(len({record["task"] for record in self.buffer.replayed}), not self.setting.preparing)
        return self.buffer.places(False, tasks) // PLACES_PER_HELD_ROW

    def _set_aside(self, given: Examples) -> list[int]:
        generated = min(self._held_places(), MAX_HELD_ROWS, len(given) // PLACES_PER_HELD_ROW)
        return list(range(generated if self.dataset is None else self._aside))

    def _generated(self, count: int, length: int) -> list[Batch]:
        setting, tokenizer = self.setting, self.setting.processor
        count = count if setting.config.generated_rows is None else setting.config.generated_rows
        can_mask = self.kind.flag != "masked-lm" or getattr(tokenizer, "mask_token_id", None) is not None
        if not (count and can_mask and self.model.main_input_name == "input_ids"):
            return []
        length = min(length, max_tokens(self.model, tokenizer) or length)
        with setting.autocast():
            progress = setting.progress("Recalling")
            return generated_rows(self.model, self.kind, tokenizer, count, length, setting.args.seed, progress)

    def _replay_generated(self) -> None:
        """They count as task 0: what the model knew before."""
        steps = self.setting.args.max_steps
        trained = steps * self.setting.step_rows if steps > 0 else self.size * self.setting.args.num_train_epochs
        count = int(np.clip(REPLAY_PER_NEW_ROW * trained + MAX_HELD_ROWS, *GENERATED_ROWS))
        rows = self._labelled(self._generated(count, int(np.clip(np.median(self.new.lengths), *GENERATED_TOKENS))))
        if not len(rows):
            logging.getLogger(__name__).warning(
                "The model has no stored rows and generates none, so nothing is replayed. Run `prepare` on a sample "
                "of its old data first."
            )
        held = min(MAX_HELD_ROWS, len(rows) // PLACES_PER_HELD_ROW)
        self.buffer.held = records_of(rows, range(held), held_out=True) + self.buffer.held
        self.buffer.replayed = records_of(rows, range(held, len(rows)))
        self.rows = self.new.then(beside(self.given, self.buffer.replayed))

    def _stand_ins(self) -> Examples:
        return self.new

    def _ready(self) -> None:
        self._replay = beside(self.given, self.buffer.replayed)
        self._order = np.random.default_rng([self.setting.args.seed, self.number]).permutation(len(self._replay))
        self._tokens = np.array([int(self.amount(self._replay.batch([at]))) for at in range(len(self._replay))])
        self._per_step = math.ceil(REPLAY_PER_NEW_ROW * self.setting.step_rows)
        self._previous: dict[int, tuple[Tensor, Tensor]] = {}
        if self.setting.config.distill == "none" or self.setting.preparing:
            return
        steps = self.setting.args.max_steps
        drawn = self._order[: steps * self._per_step if steps > 0 else None].tolist()

        def likeliest_tokens(batch: Batch) -> list[tuple[Tensor, ...]]:
            counted = self.kind.predicted(batch["labels"]) != IGNORED
            parts = likeliest(self.kind.logits(self.model, batch)[counted])
            return list(zip(*(part.cpu().split(counted.sum(1).tolist()) for part in parts), strict=True))

        with self.setting.autocast():
            found = for_each_row(
                self.model, self._replay.only(drawn), likeliest_tokens, self.setting.progress("Reading")
            )
        self._previous = dict(zip(drawn, found, strict=True))

    @contextmanager
    def training(self) -> Iterator[None]:
        with steady_batch_norms(self.model) if self.has_old else nullcontext():
            yield

    @torch.no_grad()
    def model_scales_its_loss(self) -> bool:
        """`Trainer` assumes that a `forward(**kwargs)` divides by `num_items_in_batch`. Many ignore it."""
        batch = on_device(self.new.batch([0]), next(self.model.parameters()))
        with evaluating(self.model):
            few, many = (self.model(**batch, num_items_in_batch=items)["loss"] for items in (1, 1000))
        return bool(many < few / 2)

    def amount(self, batch: Batch) -> Tensor | int:
        return (self.kind.predicted(batch["labels"]) != IGNORED).sum() if "labels" in batch else 1

    def replayed(self, step: int) -> list[int]:
        """The positions of the rows that a step replays, a function of the seed and the step alone."""
        if not len(self._order):
            return []
        return self._order.take(np.arange(self._per_step) + step * self._per_step, mode="wrap").tolist()

    def replay_losses(self, model: Any, positions: list[int]) -> Iterator[Tensor]:
        """The step's replay loss, in parts of no more rows than a batch of new ones. `model` is the wrapped one."""
        config, args = self.setting.config, self.setting.args
        size, tokens = args.per_device_train_batch_size * args.world_size, int(self._tokens[positions].sum())
        weight = DISTILL_SCALE * config.distill_weight * self.protection.emphasis * args.world_size / max(1, tokens)
        for start in range(0, len(positions), size):
            own, is_idle = shard(positions[start : start + size], args.process_index, args.world_size)
            batch = self._replay.batch(own)
            self.protection.count_activations(not is_idle)
            labels = self.kind.predicted(batch["labels"]).flatten()
            # Indices found on the host, where a mask would make it wait for the device.
            places = (labels != IGNORED).nonzero()[:, 0]
            logits = self.kind.logits(model, on_device(batch, next(model.parameters()))).flatten(0, 1)
            logits = logits.index_select(0, places.to(logits.device, non_blocking=True))
            if self._previous:
                parts = zip(*(self._previous[at] for at in own), strict=True)
                losses = divergence(logits, *(torch.cat(part).to(logits.device, non_blocking=True) for part in parts))
            else:
                targets = labels[places].to(logits.device, non_blocking=True)
                losses = functional.cross_entropy(logits.float(), targets, reduction="none")
            yield weight * (not is_idle) * losses.sum()

    def _consolidate(self) -> tuple[dict[str, Tensor], FeaturesAndLosses | None]:
        return {}, None


def sample_of(dataset: Any, size: int, seed: int) -> tuple[list[int], list[Any]]:
    """Positions and their items, in random order. A stream gives its first."""
    if is_stream(dataset):
        items = list(islice(dataset, size))
        return list(range(len(items))), items
    positions = np.random.default_rng(seed).choice(len(dataset), min(size, len(dataset)), replace=False).tolist()
    return positions, [dataset[position] for position in positions]
