"""What the selection rules need to know of each row: its features, its error and its group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_incremental.backend.distributed import sum_in_place
from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.data import Batch, inference_batches
from hf_incremental.data.padding import IGNORED
from hf_incremental.data.sampling import fixed_seed
from hf_incremental.data.streams import row_values
from hf_incremental.errors import IncrementalError
from hf_incremental.head import find_head, inputs_of, row_features
from hf_incremental.tasks import Examples, LanguageTask, RowTask
from hf_incremental.tasks.single_label import SingleLabel

# The share of rows whose losses count as outliers, where a loss is not that of one label.
OUTLIERS = 0.1


@dataclass(frozen=True)
class FeaturesAndLosses:
    """A model's view of rows, on the CPU."""

    features: Tensor
    errors: Tensor


@torch.no_grad()
def read(model: Any, rows: Examples, progress: str | None = None) -> FeaturesAndLosses:
    """Features are the output layer's input. For rows of many labelled tokens, they are its mean over those."""
    kind = rows.kind
    head = model.get_output_embeddings() if kind.is_language else find_head(model)
    features, losses = row_values(len(rows), head.weight.shape[1]), torch.zeros(len(rows))
    with fixed_seed(), fast_inference(model), inputs_of(head) as seen:
        for positions, batch in inference_batches(model, rows, progress=progress, shared=True):
            logits = kind.logits(model, batch)
            if isinstance(kind, RowTask) and logits.ndim != 2:
                raise IncrementalError(f"{type(model).__name__} scores each token. Expected one label for each row.")
            features[positions] = _pooled(model, rows, seen[0], batch).cpu()
            losses[positions] = kind.losses(logits, batch["labels"]).cpu()
    sum_in_place([features, losses])
    if not (losses.isfinite().all() and features.sum().isfinite()):
        raise IncrementalError(
            "The model's outputs on these rows are NaN or infinite. Check the rows, and lower the learning rate."
        )
    return FeaturesAndLosses(features, errors_of(losses, isinstance(kind, SingleLabel)))


def errors_of(losses: Tensor, one_label: bool) -> Tensor:
    """From 0 to 1, and above a half for a row that is probably wrong: one whose label is less likely than not or,
    failing such a scale, one of the worst."""
    if one_label:
        return -(-losses).expm1()
    typical = losses.kthvalue(max(1, round(len(losses) * (1 - OUTLIERS))))[0]
    return losses / (losses + typical).clamp(min=1e-30)


def _pooled(model: Any, rows: Examples, head_input: Tensor, batch: Batch) -> Tensor:
    if isinstance(rows.kind, RowTask):
        return row_features(model, head_input, batch)
    labels = rows.kind.predicted(batch["labels"]) if isinstance(rows.kind, LanguageTask) else batch["labels"]
    counted = (labels != IGNORED)[..., None]
    return (head_input.float() * counted).sum(1) / counted.sum(1).clamp(min=1)


def groups_of(rows: Examples, targets: Sequence[Any], tasks: Sequence[int]) -> Tensor:
    """The id of each target's rarest label, or −1 if it has none. Without labels, the task is the group."""
    if not rows.kind.has_labels:
        return torch.tensor(tasks, dtype=torch.long)
    ids = {name: index for index, name in enumerate(rows.names)}
    labels = [[ids[label] for label in rows.kind.labels_of(target)] for target in targets]
    counts = Counter(label for row in labels for label in row)
    return torch.tensor([min(row, key=lambda id: (counts[id], id), default=-1) for row in labels], dtype=torch.long)
