"""Statistics for the labels of a classifier that has had none of their rows."""

import logging
from typing import Any

from torch import Tensor

from hf_incremental.heads.stand_ins import stand_in_features
from hf_incremental.heads.statistics import LabelStatistics
from hf_incremental.tasks import Labelled
from hf_incremental.trainer.setting import Setting

MIN_STAND_IN_ROWS = 30


def with_stand_ins(
    statistics: LabelStatistics, model: Any, new: Labelled, labels: Tensor, setting: Setting
) -> LabelStatistics:
    """`statistics`, and those of generated stand-ins for the outputs `labels`."""
    logging.getLogger(__name__).warning(
        f"The model has no incremental state for {len(labels):,} labels, so they are kept from generated stand-ins. "
        "They can lose much to a new label of quite another kind: measure them on evaluation rows, and add any "
        "old rows that you still have to the task."
    )
    with setting.autocast():
        found = stand_in_features(model, new.rows, labels, setting.args.seed, setting.progress("Recalling"))
    # How many rows an old label had is unknown, so it counts as much as a new one.
    rows = max(len(new) / len(new.labels()), MIN_STAND_IN_ROWS)
    recalled = LabelStatistics.empty(found[0].shape[1]).add(*found).weighted(rows * len(labels) / len(found[1]))
    return statistics.beside(recalled)
