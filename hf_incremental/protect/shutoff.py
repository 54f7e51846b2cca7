"""Fisher shut-off, hard or regularised, as a callback for any `Trainer`."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.pytorch_utils import Conv1D

from hf_incremental.config import DEFAULT_ALPHA, DEFAULT_SHARE, IncrementalConfig
from hf_incremental.protect.importance import Ranking, fitted_to

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d


def adaptive_beta(alpha: float, activations: Tensor, shut_off: Tensor) -> Tensor:
    """β = α/(mn)·ΣΦ (eq. 18), kept within [0, 1].

    `activations` is each input's mean absolute value over the m patterns, and `shut_off` counts, for each input, the
    shut-off weights that read it, n in all.
    """
    return (alpha * (activations * shut_off).sum() / shut_off.sum()).clamp(0, 1)


def _readers(layer: Any, mask: Tensor) -> Tensor:
    """How many shut-off weights read each of a layer's inputs. Those of a convolution are its channels."""
    if isinstance(layer, _CONVOLUTIONS):
        return mask.flatten(2).unflatten(0, (layer.groups, -1)).sum((1, 3)).flatten()
    return mask.sum(1 if isinstance(layer, Conv1D) else 0)


class FisherShutoffCallback(TrainerCallback):
    """Holds the weights that matter most to earlier tasks near the values that they have when this is created.

    `importance` is what `compute_fisher` returns; parameters that it leaves out, and outputs added to the head since,
    train freely. `share`, `mode` and `alpha` are `IncrementalConfig`'s `shutoff_share`, `shutoff_mode` and `alpha`.
    """

    def __init__(
        self,
        model: nn.Module,
        importance: Mapping[str, Tensor],
        share: float = DEFAULT_SHARE,
        mode: str = "auto",
        alpha: float = DEFAULT_ALPHA,
    ) -> None:
        self.hard = IncrementalConfig(shutoff_share=share, shutoff_mode=mode, alpha=alpha).hard_shutoff
        self.alpha = alpha
        self._model, self._ranking = model, Ranking(importance)
        self.masks: dict[str, Tensor] = {}
        """True where a weight is shut off."""
        self.betas: dict[str, Tensor] = {}
        """Each layer's β in the latest step."""
        self._hooks = ExitStack()
        self._parameters: dict[str, nn.Parameter] = {}
        self._readers: dict[str, Tensor] = {}
        self._activations: dict[str, tuple[Tensor, Tensor]] = {}
        self._tokens: Tensor | None = None
        self._anchors = {
            name: weights.detach().clone()
            for name, weights in model.named_parameters()
            if weights.requires_grad and name in importance
        }
        self.set_share(share)

    def set_share(self, share: float) -> None:
        """Shut off another share of the weights, also during training."""
        self.share = share
        found = fitted_to(self._model, self._ranking.masks(share))
        self.masks = {name: mask for name, _, mask in found if mask.any()}
        if self._parameters:
            self._attach()

    def layer_shares(self) -> dict[str, float]:
        """The share of each layer's weights that is shut off."""
        shut, total = Counter[str](), Counter[str]()
        for name, anchor in self._anchors.items():
            layer = name.rpartition(".")[0] or name
            shut[layer] += int(self.masks[name].sum()) if name in self.masks else 0
            total[layer] += anchor.numel()
        return {layer: shut[layer] / total[layer] for layer in total}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach()

    def _attach(self) -> None:
        self.detach()
        self._parameters = {name: self._model.get_parameter(name) for name in self._anchors}
        for name in self.masks:
            parameter = self._parameters[name]
            mask = self.masks[name] = self.masks[name].to(parameter.device)
            self._anchors[name] = self._anchors[name].to(parameter)
            layer_name, _, kind = name.rpartition(".")
            layer = self._model.get_submodule(layer_name)
            if self.hard:
                # A callback runs after clipping, when the shut-off gradients have already shrunk the others.
                self._hooks.enter_context(parameter.register_hook(partial(torch.masked_fill, mask=mask, value=0)))
            elif kind == "weight" and isinstance(layer, nn.Linear | Conv1D | _CONVOLUTIONS):
                self._readers[layer_name] = _readers(layer, mask)
                self._hooks.enter_context(layer.register_forward_pre_hook(partial(self._watch, layer_name)))
        self._hooks.enter_context(self._model.register_forward_pre_hook(self._note_padding, with_kwargs=True))

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.betas = {
            layer: adaptive_beta(self.alpha, total / patterns, self._readers[layer])
            for layer, (total, patterns) in self._activations.items()
        }
        self._activations.clear()
        # Embeddings and norms have no input activation, and follow the other layers.
        typical = torch.stack(list(self.betas.values())).mean() if self.betas else min(self.alpha, 1.0)
        for name, mask in self.masks.items():
            parameter, anchor = self._parameters[name], self._anchors[name]
            if self.hard:
                # A zero gradient does not stop weight decay or momentum.
                torch.where(mask, anchor, parameter, out=parameter)
            else:
                # Eq. 8: w ← w − β(w − w_old).
                beta = self.betas.get(name.rpartition(".")[0], typical)
                parameter.lerp_(anchor, (mask * beta).to(parameter.dtype))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.detach()

    def detach(self) -> None:
        """Take the hooks off the model. Only needed after training has ended with an exception."""
        self._hooks.close()
        self._parameters = {}
        self._activations.clear()

    def _note_padding(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._tokens = kwargs.get("attention_mask")

    def _watch(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Sum over all of a step's batches, so that accumulation gives the β of one large batch."""
        if not layer.training:
            return
        values = inputs[0].detach().movedim(1, -1) if isinstance(layer, _CONVOLUTIONS) else inputs[0].detach()
        padded = self._tokens is not None and self._tokens.shape == values.shape[:-1]
        weights = (self._tokens if self._tokens is not None and padded else torch.ones_like(values[..., 0])).float()
        with torch.autocast(values.device.type, enabled=False):
            total = weights.flatten() @ values.abs().float().reshape(-1, values.shape[-1])
        earlier_total, earlier_patterns = self._activations.get(name, (0, 0))
        self._activations[name] = total + earlier_total, weights.sum() + earlier_patterns
