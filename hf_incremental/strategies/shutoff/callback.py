"""Fisher shut-off, hard or regularised, as a callback for any `Trainer`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_incremental.backend.launches import refuse_other_launches
from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.sharding import is_sharded, local, part_for, reshard
from hf_incremental.config import DEFAULT_ALPHA, DEFAULT_SHARE, IncrementalConfig
from hf_incremental.strategies.fisher.importance import Ranking, fitted_to
from hf_incremental.strategies.shutoff.activations import WATCHED, Activations, readers_of
from hf_incremental.strategies.shutoff.hard import Stillness, zeroing_hook
from hf_incremental.strategies.shutoff.pull_back import HeldWeights


def adaptive_beta(alpha: float, activation: Tensor, patterns: Tensor) -> Tensor:
    """β = α/(mn)·ΣΦ (eq. 18), kept within [0, 1].

    `activation` is ΣΦ/n: the absolute input of each of a layer's n shut-off weights, summed over its m `patterns`.
    """
    return (alpha * activation / patterns).clamp(0, 1)


class FisherShutoffCallback(TrainerCallback):
    """Holds the weights that matter most to earlier tasks near the values that they have when this is created.

    Args:
        model: The model that a stock `Trainer` is about to train.
        importance: What `compute_fisher` returns. Parameters that it leaves out, and outputs added since, train freely.
        share: The share of the weights with any importance that are shut off.
        mode: "hard" freezes them. "regularised" and "auto" pull them back after each step.
        alpha: The strength of that pull-back.

    Example:
        >>> callback = FisherShutoffCallback(model, compute_fisher(model, old_rows, tokenizer), mode="hard")
        >>> Trainer(model, args, train_dataset=new_rows, callbacks=[callback]).train()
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
        reshard(model)
        fitted = {name: weights for name, weights, _ in fitted_to(model, self._ranking.codes)}
        self._anchors = {name: local(weights).to("cpu", copy=True) for name, weights in fitted.items()}
        self._shapes = {name: weights.shape for name, weights in fitted.items()}
        self._hooks = ExitStack()
        self._held: list[tuple[HeldWeights, list[nn.Parameter], Tensor]] = []
        self._activations: Activations | None = None
        self._stillness = Stillness()
        self._layers: list[str] = []
        self._betas, self._scale = torch.zeros(0), torch.ones(())
        self._args: TrainingArguments | None = None
        self._is_driven, self._is_idle = False, lambda: False
        self.set_share(share)

    def set_share(self, share: float) -> None:
        """Shut off another share of the weights, also during training."""
        self.share, self._limits = share, self._ranking.limits(share)
        self._counts = {name: self._ranking.count(name, self._limits[name]) for name in self._anchors}
        if self._args:
            self._attach(self._args)

    @property
    def masks(self) -> dict[str, Tensor]:
        """True where a weight is shut off."""
        return {name: self._mask(name, torch.device("cpu")) for name, count in self._counts.items() if count}

    @property
    def betas(self) -> dict[str, Tensor]:
        """Each layer's β in the latest step."""
        return dict(zip(self._layers, self._betas, strict=False))

    def layer_shares(self) -> dict[str, float]:
        """The share of each layer's weights that is shut off."""
        shut, total = Counter[str](), Counter[str]()
        for name, shape in self._shapes.items():
            layer = name.rpartition(".")[0] or name
            shut[layer] += self._counts[name]
            total[layer] += shape.numel()
        return {layer: shut[layer] / total[layer] for layer in total}

    @contextmanager
    def driven(self, share_is_fixed: bool, is_idle: Callable[[], bool]) -> Iterator[None]:
        """For a trainer that enters this before it wraps the model, and calls `zero_gradients` before it clips. A pass
        that `is_idle` does not enter β."""
        with replaced(self, _is_driven=True, _is_idle=is_idle), ExitStack() as undo:
            # Once it has run, FSDP goes on computing the gradients that it did then.
            if share_is_fixed and not is_sharded(self._model):
                self._freeze(undo)
            undo.callback(self.detach)
            yield

    def attach(self, args: TrainingArguments, share: float) -> None:
        """Hold this share of the weights of the model as it is now wrapped, unless that is being done."""
        if share != self.share:
            self.set_share(share)
        if self._args is None:
            self._attach(args)

    @torch.no_grad()
    def zero_gradients(self) -> None:
        for held, parameters, _ in self._held if self.hard else ():
            held.zero([None if parameter.grad is None else local(parameter.grad) for parameter in parameters])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        refuse_other_launches(args)
        self._attach(args)

    def on_pre_optimizer_step(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl | None = None,
        optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        self._stillness.before_step(optimizer)
        if scaler := getattr(optimizer, "scaler", None):
            self._scale = scaler.scale(torch.ones((), device=args.device))

    @torch.no_grad()
    def on_optimizer_step(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl | None = None,
        optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        if self._activations is None:
            # A zero gradient does not stop weight decay or momentum.
            is_last = state.global_step + 1 >= state.max_steps
            for held, *_ in self._held if self._stillness.needs_restoring() or is_last else ():
                held.restore()
            return
        sums = self._activations.sums()
        if args.world_size > 1:
            distributed.all_reduce(sums)
        betas, was_used = adaptive_beta(self.alpha, *sums), sums[1] > 0
        # Embeddings and norms have no input activation, and follow the other layers.
        typical = (betas.where(was_used, 0).sum() / was_used.sum()).nan_to_num(min(self.alpha, 1.0))
        betas = torch.cat([betas.where(was_used, typical), typical[None]])
        if scaler := getattr(optimizer, "scaler", None):
            # A skipped float16 step lowers the scale. With a fused optimizer, the host is never told.
            betas = betas.where(scaler.scale(torch.ones_like(self._scale)) >= self._scale, 0)
        self._betas = betas
        for held, _, layers in self._held:
            held.pull(betas[layers], state.max_steps - state.global_step - 1)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.detach()

    def detach(self) -> None:
        """Take the hooks off the model. Only needed after training has ended with an exception."""
        self._hooks.close()
        self._held, self._activations, self._args = [], None, None

    def _mask(self, name: str, device: torch.device) -> Tensor:
        mask = torch.zeros(self._shapes[name], dtype=torch.bool, device=device)
        codes = self._ranking.codes[name]
        # Outputs and tokens that were added since are free.
        torch.gt(codes.to(device), self._limits[name], out=mask[: len(codes)] if codes.ndim else mask)
        return mask

    def _freeze(self, undo: ExitStack) -> None:
        """A tensor that is wholly shut off needs no gradient, and neither does what only leads to such tensors."""
        whole = [name for name, shape in self._shapes.items() if self.hard and self._counts[name] == shape.numel()]
        if len(whole) < sum(parameter.requires_grad for parameter in self._model.parameters()):
            for parameter in map(self._model.get_parameter, whole):
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)

    @torch.no_grad()
    def _attach(self, args: TrainingArguments) -> None:
        self.detach()
        self._args, self._stillness = args, Stillness()
        reshard(self._model)
        # A wrapper for many processes has already noted which gradients to wait for.
        if not (self._is_driven or args.world_size > 1 or args.fsdp):
            self._freeze(self._hooks)
        groups, readers = defaultdict(list), {}
        for name in filter(self._counts.get, self._anchors):
            parameter = self._model.get_parameter(name)
            if not parameter.requires_grad:
                continue
            layer_name, _, kind = name.rpartition(".")
            layer, mask = self._model.get_submodule(layer_name), self._mask(name, args.device)
            if not self.hard and kind == "weight" and isinstance(layer, WATCHED):
                readers[layer_name] = readers_of(layer, mask)
            mask = part_for(parameter, mask)
            self._anchors[name] = part_for(parameter, self._anchors[name]).to(parameter.dtype)
            if mask.numel():
                groups[mask.device, parameter.dtype].append((layer_name, parameter, self._anchors[name], mask))
            if self.hard and mask.numel():
                self._stillness.watch(local(parameter), self._anchors[name], mask)
            if self.hard and not self._is_driven:
                # A callback runs after clipping, when the shut-off gradients have already shrunk the others.
                zero = zeroing_hook(mask, isinstance(layer, nn.Embedding) and layer.sparse)
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(zero))
        self._layers = list(readers)
        numbers = {layer: number for number, layer in enumerate(readers)}
        for group in groups.values():
            layers, parameters, anchors, masks = zip(*group, strict=True)
            own = torch.tensor([numbers.get(layer, len(numbers)) for layer in layers], device=args.device)
            self._held.append((HeldWeights(list(map(local, parameters)), anchors, masks), list(parameters), own))
        if not self.hard:
            self._activations = Activations(self._model, readers, args.device, self._hooks, self._is_idle)
