"""The network of "Easy incremental learning methods", and how one batch is fitted to it with a stock `Trainer`."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from hf_incremental import FisherShutoffCallback, StepSizeCallback, compute_fisher

LAYERS = 4
ADAM_RATE = 1e-4
FIRST_ALPHA = 1.0
Importance = dict[str, Tensor]


class Network(PreTrainedModel):
    """Four ReLU layers. Weights and biases start uniform within ±2/√fan-in. One output makes it a regression."""

    config_class = PreTrainedConfig
    main_input_name = "points"

    def __init__(self, inputs: int, width: int, outputs: int, seed: int, bf16: bool = False) -> None:
        super().__init__(PreTrainedConfig(num_labels=outputs))
        sizes, self.bf16 = [inputs, *[width] * LAYERS], bf16
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.head = nn.Linear(width, outputs)
        self.post_init()
        generator = torch.Generator().manual_seed(seed)
        for layer in [*self.hidden, self.head]:
            for values in layer.parameters():
                nn.init.uniform_(values, -2 / layer.in_features**0.5, 2 / layer.in_features**0.5, generator)

    def forward(self, points: Tensor, labels: Tensor | None = None) -> SequenceClassifierOutput:
        features = self.hidden[0](points).relu()
        # Rounding the points or the logits would blur the boundaries, so only the wide products are in bfloat16.
        with torch.autocast(points.device.type, torch.bfloat16, enabled=self.bf16):
            for layer in self.hidden[1:]:
                features = layer(features).relu()
        logits = self.head(features.float())
        return SequenceClassifierOutput(loss=None if labels is None else self.loss(logits, labels), logits=logits)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss_of = functional.mse_loss if self.config.num_labels == 1 else functional.cross_entropy
        return loss_of(logits.squeeze(1), labels)

    @torch.no_grad()
    def outputs(self, points: Any) -> Tensor:
        return self.eval()(torch.as_tensor(points, dtype=torch.float32)).logits


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    """Either "sgd", with the paper's step size, or "adam"."""
    max_steps: int
    halving_steps: int
    """α is halved after so many steps without a fit."""
    is_fitted: Callable[[Tensor, Tensor], bool]
    """Of the logits and the labels."""
    adam_rate: float = ADAM_RATE


@dataclass(frozen=True)
class Fit:
    steps: int
    fitted: bool
    alpha: float | None


class _Fitted(Exception):
    """A callback could only stop training after one more step, which might undo the fit."""


class _Relaxing(TrainerCallback):
    """Finds about the strongest α that lets the batch fit, without a look at any earlier batch."""

    def __init__(self, shutoff: FisherShutoffCallback, steps: int) -> None:
        self._shutoff, self._steps = shutoff, steps

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._steps == 0:
            self._shutoff.alpha /= 2


def fit(model: Network, rows: Sequence[Any], recipe: Recipe, importance: Importance | None, mode: str) -> Fit:
    """Steps on all rows at once until they are fitted. With `importance`, shut-off is at the literal threshold."""
    shutoff = FisherShutoffCallback(model, importance, share=1, mode=mode, alpha=FIRST_ALPHA) if importance else None
    step_size = StepSizeCallback(0.5 if model.config.num_labels == 1 else 1.0)
    callbacks = [shutoff, _Relaxing(shutoff, recipe.halving_steps)] if shutoff else []

    def loss_until_fitted(output: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        if recipe.is_fitted(output.logits.detach(), labels):
            raise _Fitted
        return model.loss(output.logits, labels)

    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            optim="sgd" if recipe.optimizer == "sgd" else "adamw_torch_fused",
            learning_rate=recipe.adam_rate,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            max_steps=recipe.max_steps,
            per_device_train_batch_size=len(rows),
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            remove_unused_columns=False,
        )
        callbacks += [step_size] if recipe.optimizer == "sgd" else []
        trainer = Trainer(model, args, train_dataset=rows, callbacks=callbacks, compute_loss_func=loss_until_fitted)
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train()
        except _Fitted:
            step_size.detach()
            if shutoff:
                shutoff.detach()
    steps = trainer.state.global_step
    return Fit(steps, steps < recipe.max_steps, shutoff.alpha if shutoff and not shutoff.hard else None)


def importance_after(model: Network, rows: Any, earlier: Importance | None) -> Importance:
    fisher = compute_fisher(model, rows, batch_size=len(rows))
    return {name: values + earlier[name] for name, values in fisher.items()} if earlier else fisher
