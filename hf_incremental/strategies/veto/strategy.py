"""Take the veto out of the model before a task, and write it anew once the head is final."""

import logging
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from hf_incremental.backend.distributed import on_main
from hf_incremental.data import ListedInputs, evaluating, on_device
from hf_incremental.data.examples import Examples
from hf_incremental.data.sampling import shuffled
from hf_incremental.state import State
from hf_incremental.strategies.alignment.softmax import aligned_head
from hf_incremental.strategies.alignment.strategy import ClassifierAlignment, label_ids
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.pseudo_rehearsal.strategy import ModelInversion
from hf_incremental.strategies.veto.channels import MAX_CHANNELS, Channels, has_room
from hf_incremental.strategies.veto.old_words import OldWords
from hf_incremental.strategies.veto.veto import FOLDS, Veto

# More labels than these tend to share the new label's words, and then model inversion alone does better.
MAX_LABELS = 4
# Ranks in a smaller vocabulary say nothing of a language's words.
MIN_VOCABULARY = 1000
COUNTED_ROWS = 5000
SAMPLE_ROWS, SAMPLE_TOKENS = 32, 24
MADE_UP_TEXTS = 400


class AlignmentWithVeto(ClassifierAlignment):
    """List its `inversion` in place of a plain one."""

    def __init__(self) -> None:
        super().__init__()
        self.inversion = _Inversion(self)

    def before_task(self, context: TaskContext) -> None:
        super().before_task(context)
        if self.inversion.veto and self.inversion.unknown(context).any():
            # What replay examples add is less than what training costs the labels that the veto protects.
            context.needs_training &= not context.config.realign_head or len(context.new.labels()) > 1
            context.head_positions = None

    def finalize_model(self, context: TaskContext) -> None:
        self.inversion.clear(context)
        super().finalize_model(context)
        self.inversion.write(context)


class _Inversion(ModelInversion):
    veto: Veto | None = None
    """One that has been taken out of the model."""
    _written: Veto | None = None

    def before_task(self, context: TaskContext) -> None:
        self.plan(context)
        model, tokenizer, ids = context.model, context.processor, label_ids(context)[: len(context.new)]
        added, unknown = (self._shown(context) > 0) & ~context.is_old, self.unknown(context)
        veto = Veto.from_tensors(context.statistics)
        wanted = context.config.realign_head and 0 < int(unknown.sum()) <= MAX_LABELS and int(added[ids].sum()) >= FOLDS
        wanted = wanted and isinstance(tokenizer, PreTrainedTokenizerBase)
        if (wanted or veto) and has_room(model):
            self._sample = torch.tensor(shuffled(len(ids), context.args.seed)[:COUNTED_ROWS])
            self._texts = [row["input_ids"] for row in context.new.inputs.unpadded(self._sample.tolist())]
            if (veto := veto or self._new_veto(context, unknown.nonzero()[:, 0])) is not None:
                veto = veto.grown(len(added), len(model.get_input_embeddings().weight))
                self._opens = wanted and len(veto) < MAX_CHANNELS
                self.veto = veto.opened(added) if self._opens else veto
                self.clear(context)
        elif veto:
            logging.getLogger(__name__).warning(
                "The model's veto can be renewed only if all weights are trainable, in float32 and without an "
                "adapter. After this task, added labels may take many more of the original labels' rows."
            )
        super().before_task(context)

    def _new_veto(self, context: TaskContext, labels: Tensor) -> Veto | None:
        model, tokenizer, seed, text = context.model, context.processor, context.args.seed, self._texts[0].tolist()
        frame = tokenizer("")["input_ids"]
        if len(tokenizer) < MIN_VOCABULARY or [text[0], text[-1]] != frame or frame[-1] in text[1:-1]:
            return None
        with context.inference.autocast():
            words = on_main(lambda: OldWords.of(model, tokenizer, labels, seed))
        texts = words.texts(MADE_UP_TEXTS, seed)
        site = on_main(lambda: Channels(model).least_used(partial(_logits, context, texts[: 2 * SAMPLE_ROWS])))
        if site is None:
            return None
        self.more = partial(_features_and_labels, context, texts)
        return Veto.empty(site, words.shares())

    def clear(self, context: TaskContext) -> None:
        if self.veto:
            self._alignment.replace_earlier(self.veto.clear(context.model, self._alignment.earlier(context)))

    def write(self, context: TaskContext) -> None:
        if not (self.veto and self.unknown(context).any()):
            return
        labels = label_ids(context)[self._sample]
        veto = self.veto.counted(self._texts, labels)
        if self._opens and len(added := veto.members[labels, -1].nonzero()[:, 0]) >= FOLDS:
            margins = self._unseen_margins(context, self._sample[added])
            veto = veto.calibrated(context.model, [self._texts[at] for at in added], margins)
        texts = [torch.cat([text[:-1][:SAMPLE_TOKENS], text[-1:]]) for text in self._texts[:SAMPLE_ROWS]]
        veto.write(context.model, texts, partial(_logits, context, texts))
        self._written = veto

    def consolidate(self, context: TaskContext, state: State) -> None:
        super().consolidate(context, state)
        if veto := self._written if self.veto else Veto.from_tensors(context.statistics):
            state.statistics |= veto.grown(len(context.is_old)).tensors()

    def _unseen_margins(self, context: TaskContext, positions: Tensor) -> Tensor:
        """How far these examples' labels lead the protected ones, each under a head that was fitted without it."""
        earlier, unknown, ids = self._alignment.compensated(context), self.unknown(context), label_ids(context)
        features, margins = context.trained_features().features, torch.zeros(len(positions))
        for fold in range(FOLDS):
            part = positions[fold::FOLDS]
            others = (torch.arange(len(ids)) < len(context.new)).index_fill(0, part, False)
            head = aligned_head(earlier.add(features[others], ids[others]), context.args.seed)
            logits = functional.linear(features[part], *head)
            margins[fold::FOLDS] = logits.gather(1, ids[part, None])[:, 0] - logits[:, unknown].amax(1)
        return margins


def _inputs(context: TaskContext, texts: list[Tensor]) -> ListedInputs:
    return ListedInputs([{"input_ids": text} for text in texts], context.new.inputs.padding)


def _features_and_labels(context: TaskContext, texts: list[Tensor]) -> tuple[Tensor, Tensor]:
    examples = Examples(context.task_type, _inputs(context, texts), [], []).self_labelled(context.inference)
    ids = torch.tensor([examples.names.index(name) for name in examples.targets])
    return examples.features_and_losses(context.inference).features, ids


@torch.no_grad()
def _logits(context: TaskContext, texts: list[Tensor]) -> Tensor:
    """In one batch, since the veto looks inside the pass."""
    batch = on_device(_inputs(context, texts).batch(range(len(texts))), next(context.model.parameters()))
    with evaluating(context.model), context.inference.autocast():
        return context.model(**batch)["logits"].float()
