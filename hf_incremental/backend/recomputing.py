"""Activation checkpointing runs a layer again in the backward pass, where no fast path or gradient hook is in force."""

import torch


def is_recomputed() -> bool:
    """Inside `torch.utils.checkpoint`, unless it is of the reentrant kind, which turns gradients off instead."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def may_differ(training: bool) -> bool:
    """Whether this operation may be done in another way than a second run would do it."""
    return not is_recomputed() if torch.is_grad_enabled() else not training
