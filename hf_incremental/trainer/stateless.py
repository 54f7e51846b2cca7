"""How a classifier keeps the labels of which it has had no rows."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_incremental.backend.distributed import copy_from_main, on_main
from hf_incremental.data import evaluating
from hf_incremental.data.padding import split
from hf_incremental.data.sampling import shuffled
from hf_incremental.head import head_inputs
from hf_incremental.strategies.alignment.softmax import aligned_head
from hf_incremental.strategies.alignment.statistics import LabelStatistics
from hf_incremental.strategies.pseudo_rehearsal.inversion import inverted_features
from hf_incremental.strategies.veto.channels import MAX_CHANNELS, Channels, has_room
from hf_incremental.strategies.veto.old_words import OldWords
from hf_incremental.strategies.veto.veto import FOLDS, Veto
from hf_incremental.tasks import Examples
from hf_incremental.trainer.setting import Setting

MIN_STAND_IN_ROWS = 30
RECALLED = "recalled"
"""Among the stored statistics: for each label, whether it is known mostly from stand-ins."""
# With so many rows in one task, it no longer is.
KNOWN_ROWS = 100
# More labels than these tend to share the new label's words, and then the stand-ins alone do better.
MAX_VETO_LABELS = 4
# Ranks in a smaller vocabulary say nothing of a language's words.
MIN_VETO_VOCABULARY = 1000
VETO_ROWS = 5000
PROBE_ROWS, PROBE_TOKENS = 32, 24
MADE_UP_TEXTS = 400


def extras_of(stored: dict[str, Tensor], kept: Tensor) -> dict[str, Tensor]:
    """What `Recall` stored, for the labels `kept` alone."""
    veto = Veto.from_tensors(stored)
    return _extras(_recalled(stored, len(kept))[kept], veto and veto.only(kept))


def _recalled(stored: dict[str, Tensor], labels: int) -> Tensor:
    recalled = stored.get(RECALLED, torch.zeros(0, dtype=torch.bool))
    return functional.pad(recalled, (0, labels - len(recalled)))


def _extras(recalled: Tensor, veto: Veto | None) -> dict[str, Tensor]:
    return ({RECALLED: recalled} if recalled.any() else {}) | (veto.tensors() if veto else {})


class Recall:
    """One task's care for the labels that are known from stand-ins. `ids` are the labels of the rows `new`."""

    def __init__(self, model: Any, stored: dict[str, Tensor], new: Examples, ids: Tensor, setting: Setting) -> None:
        self._model, self._new, self._ids, self._setting = model, new, ids, setting
        self._recalled, veto = _recalled(stored, len(new.names)), Veto.from_tensors(stored)
        self._veto = veto and veto.grown(len(new.names), len(model.get_input_embeddings().weight))
        self._is_cleared = self._opens = False
        self._made_up: list[Tensor] = []

    def start(self, statistics: LabelStatistics, old: Tensor) -> LabelStatistics:
        """Take any veto out of the model, and add to `statistics` stand-ins for the `old` labels that lack rows."""
        if not len(self._new):
            return statistics
        rows, unseen = self._ids.bincount(minlength=len(self._recalled)), old[statistics.counts[old] == 0]
        if self._setting.preparing:
            unseen = unseen[rows[unseen] == 0]
        self._recalled = self._recalled.index_fill(0, unseen, True) & (rows < KNOWN_ROWS)
        if not self._setting.preparing:
            self._plan((rows > 0).index_fill(0, old, False))
            statistics = self.cleared(statistics)
        return statistics.beside(self._stand_ins(unseen)) if len(unseen) else statistics

    def _stand_ins(self, labels: Tensor) -> LabelStatistics:
        logging.getLogger(__name__).warning(
            f"The model has no incremental state for {len(labels):,} labels, so they are kept from generated "
            "stand-ins. They can still lose to a new label: measure them on evaluation rows, and add any old rows that "
            "you still have to the task."
        )
        new, seed, progress = self._new, self._setting.args.seed, self._setting.progress("Recalling")
        with self._setting.autocast():
            features, ids = on_main(lambda: inverted_features(self._model, new.rows, labels, seed, progress))
        if self._made_up:
            with head_inputs(self._model) as seen:
                given = self._logits(self._made_up).argmax(1).cpu()
            kept = torch.isin(given, labels)
            features, ids = torch.cat([features, seen[0].float().cpu()[kept]]), torch.cat([ids, given[kept]])
        # How many rows an old label had is unknown, so it counts as much as a new one.
        rows = max(len(new) / len(new.labels()), MIN_STAND_IN_ROWS)
        return LabelStatistics.empty(features.shape[1]).add(features, ids).weighted(rows * len(labels) / len(ids))

    @property
    def has_veto(self) -> bool:
        return self._is_cleared and bool(self._recalled.any())

    def _plan(self, added: Tensor) -> None:
        model, setting, tokenizer = self._model, self._setting, self._setting.processor
        wanted = setting.config.realign_head and 0 < int(self._recalled.sum()) <= MAX_VETO_LABELS
        wanted = wanted and int(added[self._ids].sum()) >= FOLDS and isinstance(tokenizer, PreTrainedTokenizerBase)
        if not (wanted or self._veto):
            return
        if not has_room(model):
            if self._veto:
                logging.getLogger(__name__).warning(
                    "The model's veto can be renewed only if all weights are trainable, in float32 and without an "
                    "adapter. After this task, added labels may take many more of the original labels' rows."
                )
            return
        seed = setting.args.seed
        self._sample = torch.tensor(shuffled(len(self._new), seed)[:VETO_ROWS])
        self._texts = [row["input_ids"] for row in split(self._new.rows.batch(self._sample.tolist()))]
        if not self._veto and len(tokenizer) >= MIN_VETO_VOCABULARY and self._are_single_texts():
            with setting.autocast():
                words = on_main(lambda: OldWords.of(model, tokenizer, self._recalled.nonzero()[:, 0], seed))
            texts = words.texts(MADE_UP_TEXTS, seed)
            site = on_main(lambda: Channels(model).least_used(partial(self._logits, texts[: 2 * PROBE_ROWS])))
            if site is not None:
                self._made_up, self._veto = texts, Veto.empty(site, words.shares()).grown(len(added))
        if self._veto is not None:
            self._is_cleared = True
            self._opens = bool(wanted and len(self._veto) < MAX_CHANNELS)
            self._veto = self._veto.opened(added) if self._opens else self._veto

    def _are_single_texts(self) -> bool:
        frame, text = self._setting.processor("")["input_ids"], self._texts[0].tolist()
        return [text[0], text[-1]] == frame and frame[-1] not in text[1:-1]

    @torch.no_grad()
    def _logits(self, texts: list[Tensor]) -> Tensor:
        batch = self._new.rows.padding.join([{"input_ids": text} for text in texts])
        with evaluating(self._model), self._setting.autocast():
            return self._model(**{key: value.to(self._model.device) for key, value in batch.items()})["logits"].float()

    def cleared(self, statistics: LabelStatistics) -> LabelStatistics:
        """Leave nothing at the veto's site, whether training or an interrupted `finish` put it there."""
        return self._veto.clear(self._model, statistics) if self._veto and self._is_cleared else statistics

    def finish(self, earlier: LabelStatistics, features: Tensor) -> dict[str, Tensor]:
        """Write the veto into the cleared model, whose head is final, and return what to store beside the statistics.

        `earlier` leaves out the new rows, and `features` are theirs.
        """
        veto = self._veto
        if veto and self._is_cleared:
            if not self.has_veto:
                return {}
            labels = self._ids[self._sample]
            veto = veto.counted(self._texts, labels)
            if self._opens and len(added := veto.members[labels, -1].nonzero()[:, 0]) >= FOLDS:
                margins = self._unseen_margins(earlier, features, self._sample[added])
                veto = veto.calibrated(self._model, [self._texts[at] for at in added], margins)
            probes = [torch.cat([text[:-1][:PROBE_TOKENS], text[-1:]]) for text in self._texts[:PROBE_ROWS]]
            veto.write(self._model, probes, partial(self._logits, probes))
            copy_from_main(self._model.parameters())
        return _extras(self._recalled, veto)

    def _unseen_margins(self, earlier: LabelStatistics, features: Tensor, rows: Tensor) -> Tensor:
        """How far the labels of `rows` lead the recalled ones, each under a head that was fitted without the row."""
        margins, progress = torch.zeros(len(rows)), self._setting.progress("Bounding")
        for fold in tqdm(range(FOLDS), desc=progress, disable=not progress, leave=False):
            part = rows[fold::FOLDS]
            others = torch.ones(len(self._ids), dtype=torch.bool).index_fill(0, part, False)
            head = aligned_head(earlier.add(features[others], self._ids[others]), self._setting.args.seed)
            logits = functional.linear(features[part], *head)
            margins[fold::FOLDS] = logits.gather(1, self._ids[part, None])[:, 0] - logits[:, self._recalled].amax(1)
        return margins
