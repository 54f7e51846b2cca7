"""Teaching an :class:`SSFNModel`: the interface between the mathematics and a trainer or command."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from hf_incremental.backend.distributed import from_main
from hf_incremental.data.labels import is_placeholder
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.ssfn.learner import Add
from hf_incremental.ssfn.model import SSFNModel
from hf_incremental.ssfn.settings import MULTI_LABEL, SINGLE_LABEL
from hf_incremental.ssfn.targets import Targets
from hf_incremental.ssfn.updates import new_learner

# Read only in pretraining. Checkpoints often lack them, and then each load draws them anew.
_MASKING_WEIGHTS = ("masked_spec_embed", "mask_token")
_FEATURE_SETTINGS = ("pooling", "depths", "projection", "text_format", "pairs")


class SSFNLearner:
    """Changes what ``model`` knows. The model itself changes only in :meth:`solve`.

    Args:
        tensors, metadata: What :meth:`tensors` and :meth:`metadata` gave when ``model`` was saved. Leave them out
            for a head that has learned nothing yet.
        problem_type: For a new head whose configuration names none; single-label by default.
        **settings: Fields of :class:`SSFNSettings` to change from now on.
    """

    def __init__(
        self,
        model: SSFNModel,
        tensors: Mapping[str, Tensor] | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        problem_type: str | None = None,
        **settings: Any,
    ) -> None:
        self.model = model
        wanted, head = replace(model.settings, **settings), model.ssfn_head
        if (head is None) != (metadata is None):
            raise CheckpointError(
                "Expected an SSFN head and its incremental state together, but got only the "
                f"{'state' if head is None else 'head'}. Load both from the same checkpoint, or attach a new head."
            )
        if head is None or metadata is None:
            self._order: list[str] = []
            self._learner = new_learner(wanted, model.config.problem_type or problem_type or SINGLE_LABEL, model.device)
            return
        self._order = [model.config.id2label[index] for index in range(model.config.num_labels)]
        try:
            self._learner = new_learner(model.settings, metadata["problem_type"], model.device)
            self._learner.restore(head.state_dict() if model.settings.update == "lwf" else tensors or {}, metadata)
        except (KeyError, TypeError) as error:
            raise CheckpointError(
                f"The SSFN head's state is incomplete ({error!r}). Restore the checkpoint from a copy."
            ) from error
        if set(self.labels) != set(self._order):
            raise CheckpointError(
                f"The model and its SSFN state disagree on the labels {sorted(set(self.labels) ^ set(self._order))}. "
                "Load both from the same checkpoint, and rename labels through this package."
            )
        self._learner.reconfigure(wanted)

    @property
    def problem_type(self) -> str:
        return self._learner.problem_type

    @property
    def labels(self) -> list[str]:
        """The labels that have had rows and are not retired."""
        return [label for label in self._learner.labels if label not in self._learner.retired]

    def add(self, features: Tensor, targets: Targets) -> None:
        """Learn from a batch of ``model.features``; see :data:`Targets`."""
        self._learner.add(features, targets)

    def adding_shares(self) -> AbstractContextManager[Add]:
        """An :meth:`add` for this process's share of the batches. On leaving, it has learned every process's."""
        return self._learner.adding_shares()

    def tagged_for(
        self, labels: Collection[str], tasks: Collection[str], so_far: bool = False
    ) -> AbstractContextManager[None]:
        """Multi-label rows that are added within, or all ``so_far``, say nothing of other labels than these."""
        return self._learner.tagged_for(labels, tasks, so_far) if self.problem_type == MULTI_LABEL else nullcontext()

    def remove(self, features: Tensor, targets: Targets, tasks: Sequence[str] = ()) -> None:
        """Unlearn rows exactly. Rows that cannot have been learned are refused at the next solve."""
        self._learner.remove(features, targets, tasks)

    def merge(self, other: Self, base: Self | None = None) -> None:
        """Take in what ``other`` has learned. The rows of ``base``, from which both continued, count once."""
        if base is not None and base.model.ssfn_head is None:
            base = None
        for learner in filter(None, (other, base)):
            _require_same_features(self.model, learner.model)
        self._learner.merge(other._learner, None if base is None else base._learner)
        self._order += other._order

    def join(self, label: str, other: str) -> None:
        """Give the rows of ``label`` the ``other`` one, which none of them has."""
        self._learner.join(label, other)

    def retire(self, label: str) -> None:
        """Stop predicting ``label``. Its rows go on shaping the other labels' scores."""
        self._learner.retire(label)

    def rename(self, old: str, new: str) -> None:
        """Give a label another name. It keeps its id."""
        self._learner.rename(old, new)
        self._order = [new if label == old else label for label in self._order]

    def solve(self, new_labels: Sequence[str] = ()) -> dict[str, Any]:
        """Write the head and its labels into the model, and return the depth and ridge that were chosen.

        Old labels keep their order. New ones follow, in the order of ``new_labels`` or else sorted. Labels that
        are only numbered stand in the order of their numbers, so that an output's position is its id.
        """
        order = [*self._order, *new_labels]
        if all(map(is_placeholder, self.labels)):
            order = sorted(self.labels, key=lambda label: (len(label), label))
        self._order, head = from_main(self._learner.solve(order))
        self.model.set_head(head, self._order, self.problem_type)
        self.model.config.settings = asdict(self._learner.settings)
        return dict(self._learner.summary)

    def tensors(self) -> dict[str, Tensor]:
        """The summed statistics, for safetensors. Empty under ``update="lwf"``."""
        return self._learner.tensors()

    def metadata(self) -> dict[str, Any]:
        """The rest of the state, fit for JSON."""
        return self._learner.metadata()


def _require_same_features(ours: SSFNModel, theirs: SSFNModel) -> None:
    weights, others = (one.encoder.state_dict() | one.ssfn_projection.state_dict() for one in (ours, theirs))
    if not (
        all(
            (getattr(ours.config, name) or None) == (getattr(theirs.config, name) or None) for name in _FEATURE_SETTINGS
        )
        and weights.keys() == others.keys()
        and all(_same_weight(weights[name], others[name]) for name in weights if not name.endswith(_MASKING_WEIGHTS))
    ):
        raise IncrementalError(
            "Expected heads on the same encoder, with the same pooling, depths and text format, but these differ. "
            "Teach both from one base model."
        )


def _same_weight(ours: Tensor, theirs: Tensor) -> bool:
    """Equal, apart from a cast to another precision."""
    if ours.dtype == theirs.dtype or ours.shape != theirs.shape:
        return torch.equal(ours, theirs.to(ours.device))
    return torch.allclose(ours.float(), theirs.to(ours.device).float(), rtol=2**-7, atol=1e-7)
