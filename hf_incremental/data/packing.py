"""Spare a decoder the work that a batch of conversations does not need.

Its output layer runs only where there is a target. Where that pays, the batch also becomes one sequence without
padding, in which a beginning that examples share, such as a system prompt, stands once. A mask keeps them apart.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hf_incremental.architecture import input_names
from hf_incremental.backend.sharding import recover
from hf_incremental.data.inference import evaluating, on_device
from hf_incremental.data.padding import IGNORED, MASK, Batch
from hf_incremental.types import Model

# The mask has an entry for each pair of tokens.
MAX_TOKENS = 4096
# The tokens that attention reads cost as much as the other layers at about this many times the model's width.
_ATTENTION_BREAK_EVEN = 6
_TRIAL = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 7, 8, 9, 3]])


@dataclass(frozen=True)
class Packing:
    keeps_logits: bool = False
    """Whether the model takes `logits_to_keep`."""
    window: int = 0
    """The longest example that may be packed."""
    width: int = 1

    @classmethod
    def of(cls, model: Model) -> Packing:
        if "logits_to_keep" not in input_names(model):
            return cls()
        config = model.config.get_text_config()
        windows = (getattr(config, name, None) or MAX_TOKENS for name in ("sliding_window", "attention_chunk_size"))
        # A router's loss counts tokens by the mask.
        may_pack = config._attn_implementation == "sdpa" and not getattr(config, "output_router_logits", False)
        return cls(True, min(windows) if may_pack and _follows_mask(model) else 0, config.hidden_size)

    def __call__(self, batch: Batch) -> Batch:
        """Its targets keep their order, and a causal loss its value."""
        if not self.keeps_logits:
            return batch
        rows, length = batch["input_ids"].shape
        if length <= self.window and batch[MASK].diff().le(0).all():
            tokens = (packed := _packed(batch))["input_ids"].shape[1]
            overhead = _ATTENTION_BREAK_EVEN * self.width
            if MASK in packed and tokens * (overhead + tokens) < rows * length * (overhead + length):
                return packed
        places = (batch["labels"][:, 1:] != IGNORED).any(0).nonzero()[:, 0]
        return batch | _targets(places, batch["labels"][:, places + 1])


def target_logits(model: Model, batch: Batch) -> Tensor:
    """Those that predict a batch's targets, in their order. The batch is on the host, and may be packed."""
    # Indices found on the host, where a mask would make it wait for the device.
    places = (functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten() != IGNORED).nonzero()[:, 0]
    inputs = on_device({key: value for key, value in batch.items() if key != "labels"}, next(model.parameters()))
    logits = model(**inputs, use_cache=False)["logits"].flatten(0, 1)
    return logits.index_select(0, places.to(logits.device, non_blocking=True))


def _targets(places: Tensor, labels: Tensor) -> Batch:
    """A causal loss shifts the labels by one, and leaves out the last logits."""
    return {"logits_to_keep": functional.pad(places, (0, 1)), "labels": functional.pad(labels, (1, 0), value=IGNORED)}


def _packed(batch: Batch) -> Batch:
    nodes: dict[tuple[int, int, int], int] = {}
    paths = []
    for row, length in zip(batch["input_ids"].tolist(), batch[MASK].sum(1).tolist(), strict=True):
        path = [-1]
        for position, token in enumerate(row[:length]):
            path.append(nodes.setdefault((path[-1], token, position), len(nodes)))
        paths.append(torch.tensor(path[1:]))
    _, ids, positions = torch.tensor(list(nodes)).T.contiguous()[:, None]
    if len(nodes) > MAX_TOKENS:
        return {"input_ids": ids}
    mask = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
    for own in paths:
        mask[own[:, None], own] = True
    labels = batch["labels"][:, 1:]
    places = torch.cat([own[(row != IGNORED).nonzero()[:, 0]] for own, row in zip(paths, labels, strict=True)])
    inputs = {"input_ids": ids, "position_ids": positions, MASK: mask.tril()[None, None]}
    return inputs | _targets(places, labels[labels != IGNORED][None])


@torch.no_grad()
def _follows_mask(model: Model) -> bool:
    """Convolutions and recurrent layers pass one example on to the next, and some models ignore `position_ids`."""
    batch = {"input_ids": _TRIAL, MASK: torch.ones_like(_TRIAL), "labels": _TRIAL}
    packed = _packed(batch)
    unmasked = {key: packed[key] for key in ("input_ids", "logits_to_keep", "labels")}
    try:
        with evaluating(model):
            plain, ours, wrong = (target_logits(model, one).float() for one in (batch, packed, unmasked))
    except Exception:  # A model that cannot take such a mask may raise anything.
        recover(model)
        return False
    # Rounding leaves far less of a difference.
    return bool((ours - plain).norm() < 0.05 * (wrong - plain).norm())
