"""How a classifier keeps the labels of which it has had no rows."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_incremental.heads.stand_ins import stand_in_features
from hf_incremental.heads.statistics import LabelStatistics
from hf_incremental.processes import copy_from_main, on_main
from hf_incremental.protect.veto import Veto
from hf_incremental.replay.candidates import read
from hf_incremental.rows import ListedRows
from hf_incremental.rows.padding import split
from hf_incremental.tasks import Labelled
from hf_incremental.trainer.setting import Setting

MIN_STAND_IN_ROWS = 30
RECALLED = "recalled"
"""Among the stored statistics: the ids of the labels that have had only stand-ins."""
# More labels than these leave features that are varied enough for the stand-ins alone.
MAX_VETO_LABELS = 8
# Ranks in a smaller vocabulary say nothing of a language's words.
MIN_VETO_VOCABULARY = 1000
VETO_ROWS = 2000


def with_stand_ins(
    statistics: LabelStatistics, model: Any, new: Labelled, labels: Tensor, setting: Setting
) -> LabelStatistics:
    """`statistics`, and those of generated stand-ins for the outputs `labels`."""
    logging.getLogger(__name__).warning(
        f"The model has no incremental state for {len(labels):,} labels, so they are kept from generated stand-ins. "
        "They can still lose to a new label: measure them on evaluation rows, and add any old rows that you still "
        "have to the task."
    )
    with setting.autocast():
        progress = setting.progress("Recalling")
        found = on_main(lambda: stand_in_features(model, new.rows, labels, setting.args.seed, progress))
    # How many rows an old label had is unknown, so it counts as much as a new one.
    rows = max(len(new) / len(new.labels()), MIN_STAND_IN_ROWS)
    recalled = LabelStatistics.empty(found[0].shape[1]).add(*found).weighted(rows * len(labels) / len(found[1]))
    return statistics.beside(recalled)


def veto_for(model: Any, new: Labelled, recalled: Tensor, setting: Setting) -> Veto | None:
    """A veto, where a model of single texts has a few broad labels that it knows only from stand-ins."""
    tokenizer = setting.processor
    if not (0 < len(recalled) <= MAX_VETO_LABELS and isinstance(tokenizer, PreTrainedTokenizerBase)):
        return None
    table, first = model.get_input_embeddings().weight, split(new.rows.batch([0]))[0]
    trainable = table.requires_grad and table.dtype == torch.float32 and not model.config.is_encoder_decoder
    if not trainable or len(tokenizer) < MIN_VETO_VOCABULARY or "input_ids" not in first:
        return None
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    is_pair = sum(token in special for token in first["input_ids"].tolist()) > tokenizer.num_special_tokens_to_add()
    return None if is_pair else Veto(model, tokenizer, recalled, setting.args.seed, setting.autocast)


def teach_veto(veto: Veto, model: Any, rows: Labelled, added: Tensor, setting: Setting) -> Tensor | None:
    """Confine the labels `added` to texts like their `rows`, and return the counter-examples' features."""
    sample = torch.randperm(len(rows), generator=torch.Generator().manual_seed(setting.args.seed))[:VETO_ROWS]
    texts = [row["input_ids"].tolist() for row in split(rows.rows.batch(sample.tolist()))]
    is_added = torch.isin(torch.arange(len(rows.names)), added)
    counter_examples = on_main(lambda: veto.teach(texts, is_added, setting.progress("Bounding")))
    copy_from_main(model.parameters())
    if not counter_examples:
        return None
    listed = ListedRows(counter_examples, rows.rows.padding)
    with setting.autocast():
        return read(model, Labelled(rows.kind, listed, rows.targets[:1] * len(listed), rows.names), None).features


def with_counter_examples(
    statistics: LabelStatistics, features: Tensor, head: tuple[Tensor, Tensor], recalled: Tensor
) -> LabelStatistics:
    """Count counter-examples among the labels `recalled`, so that a later task's head goes on reading the marks."""
    labels = recalled[(features @ head[0].T + head[1])[:, recalled].argmax(1)]
    count = int(statistics.counts[recalled].sum())
    return statistics.add(features[:count], labels[:count])
