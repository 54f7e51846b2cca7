"""A classifier that reads only the first token needs no other after its last attention."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_incremental.architecture import is_a, unwrapped
from hf_incremental.backend.private import forward_hooks
from hf_incremental.backend.recomputing import may_differ
from hf_incremental.types import Model

# In each layer, the first module from which on the tokens no longer meet.
AFTER_ATTENTION = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra", "deberta-v2"], ".attention.output"),
    "mpnet": ".attention.LayerNorm",
    "distilbert": ".sa_layer_norm",
}
_STOCK = ("transformers.", "torch.nn.", "peft.")
_HARMLESS_HOOKS = ("transformers.", "hf_incremental.architecture", __name__)


def first_token_only(model: Model, training: bool) -> Callable[[], AbstractContextManager[None]] | None:
    """A context in which the model runs only that token, or None if it cannot."""
    config = getattr(unwrapped(model), "config", None)
    suffix = AFTER_ATTENTION.get(getattr(config, "model_type", ""))
    if not (suffix and is_a(model, "ForSequenceClassification")):
        return None
    # A module of the user's own may read all tokens, and so do chunks and DeBERTa's convolution.
    if not all(type(module).__module__.startswith(_STOCK) for module in model.modules()):
        return None
    if any(getattr(config, name, 0) for name in ("chunk_size_feed_forward", "conv_kernel_size")):
        return None
    found = [module for name, module in model.named_modules() if name.endswith(suffix)]
    return partial(_cutting, model, found[-1], training) if found else None


def _is_watched(modules: list[nn.Module]) -> bool:
    """Whether a hook of the user's, or β's, could see the other tokens. Transformers' own wait for a request."""
    hooks = (hook for one in modules for hook in forward_hooks(one))
    return not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS) for hook in hooks)


@contextmanager
def _cutting(model: Model, module: nn.Module, training: bool) -> Iterator[None]:
    cuts, inner = False, list(model.modules())[1:]

    def begin(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal cuts
        cuts = not (kwargs.get("output_hidden_states") or model.config.output_hidden_states or _is_watched(inner))

    def end(*_: Any) -> None:
        nonlocal cuts
        cuts = False

    def cut(_: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return tuple(one[:, :1] for one in states) if cuts and may_differ(training) else None

    with (
        model.register_forward_pre_hook(begin, with_kwargs=True),
        model.register_forward_hook(end, always_call=True),
        module.register_forward_pre_hook(cut),
    ):
        yield
