"""Find a classifier's output layer, read its input, and give it more labels."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_incremental.architecture import unwrapped
from hf_incremental.data import Batch
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import IncrementalError

# As Transformers initialises most heads.
FRESH_SPREAD = 0.02
_UNTRAINED = "_incremental_untrained"


def find_head(model: Any) -> nn.Linear:
    """The last linear layer, which has one output for each label."""
    name, head = _last_linear(model)
    if "lora_" in name:
        raise IncrementalError(
            "The head has an adapter, and so cannot grow. Give the `LoraConfig` a `task_type`, or list the head in "
            "`modules_to_save` and not in `target_modules`."
        )
    labels = getattr(getattr(model, "config", None), "id2label", None)
    if head is None or labels is None or head.out_features != len(labels):
        raise IncrementalError(
            f"{type(model).__name__} does not end in a linear layer with one output for each entry of "
            "`config.id2label`. Load it with `AutoModelForSequenceClassification`."
        )
    return head


def _last_linear(model: Any) -> tuple[str, nn.Linear | None]:
    """Under PEFT, that is the trainable copy of the head, which follows the original."""
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    # Some models, such as XLM-RoBERTa, declare their head before their body.
    body = getattr(inner := unwrapped(model), "base_model", inner)
    within = set() if body is inner else set(body.modules())
    return next(reversed([layer for layer in layers if layer[1] not in within] or layers), ("", None))


def _head_copies(model: Any) -> list[nn.Linear]:
    """The head, and the original that PEFT keeps beside it, whose shape must stay the same."""
    name = _last_linear(model)[0]
    original = re.sub(r"modules_to_save\.[^.]+", "original_module", name)
    return [find_head(model), *([model.get_submodule(original)] if original != name else [])]


def head_names(model: Any) -> set[str]:
    """The names of the head's parameters."""
    own = set(find_head(model).parameters())
    return {name for name, parameter in model.named_parameters() if parameter in own}


def head_is_trained(model: Any) -> bool:
    """Whether a head without incremental state has had training, whatever its labels are called."""
    head = find_head(model)
    if head.bias is not None:
        if not head.bias.any():
            return False
        probe = nn.Linear(2, 2)
        with torch.random.fork_rng(devices=[]):
            model._init_weights(probe)
        if not probe.bias.any():
            # This architecture starts its biases at zero, and any step of training moves them.
            return True
    # A classifier records its problem type at its first labelled batch, and its class when it is saved.
    return model.config.problem_type is not None or type(unwrapped(model)).__name__ in (
        model.config.architectures or ()
    )


def note_untrained(model: Any, labels: Sequence[str]) -> None:
    """Remember that these outputs have not been trained, for as long as their weights stay as they are."""
    rows = dict(zip(model_labels(model), head_values(model)[0], strict=True))
    setattr(unwrapped(model), _UNTRAINED, getattr(model, _UNTRAINED, {}) | {label: rows[label] for label in labels})


def trained_outputs(model: Any) -> list[str]:
    """The labels that a classifier without incremental state can tell."""
    if not head_is_trained(model):
        return []
    noted, rows = getattr(model, _UNTRAINED, {}), zip(model_labels(model), head_values(model)[0], strict=True)
    return [label for label, row in rows if label not in noted or not torch.equal(row, noted[label])]


def set_head(model: Any, labels: Sequence[str], weight: Tensor, bias: Tensor | None) -> None:
    """Replace the head's values and names. Its parameters stay the same objects, so an optimizer keeps them."""
    for head in _head_copies(model):
        for parameter, value in ((head.weight, weight), (head.bias, bias)):
            if parameter is None or value is None:
                continue
            # Assigning `.data` would leave autograd's accumulator with the old shape.
            with torch.no_grad():
                parameter.set_(value.to(parameter).clone().contiguous())  # type: ignore[call-overload]
            parameter.grad = None
        head.out_features = len(labels)
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: index for index, label in enumerate(labels)}
    if hasattr(model, "num_labels"):
        unwrapped(model).num_labels = len(labels)


def add_labels(model: Any, labels: Sequence[str]) -> list[str]:
    """Give a classifier an output for each name in `labels` that it lacks, and return those names.

    Old labels keep their ids and logits. A new output starts a little below the mean of the old ones.
    """
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise IncrementalError(f"Expected a list of label names, got {labels!r}.")
    (weight, bias), known = head_values(model), model_labels(model)
    present = set(known)
    added = [label for label in dict.fromkeys(labels) if label not in present]

    if added:
        new_weight, new_bias = fresh_outputs(weight, bias, len(added))
        set_head(model, known + added, torch.cat([weight, new_weight]), torch.cat([bias, new_bias]))
        note_untrained(model, added)
    return added


def fresh_outputs(weight: Tensor, bias: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Outputs that start a little below the mean of the given ones.

    Each needs a direction of its own. Without one no features could make it win, and training would instead collapse
    the encoder to bring the others down.
    """
    noise = torch.randn(count, weight.shape[1], generator=torch.Generator().manual_seed(len(weight)))
    return weight.mean(0) + FRESH_SPREAD * noise, (bias.mean() - 1).repeat(count)


def silenced(weight: Tensor, bias: Tensor, learned: Tensor) -> tuple[Tensor, Tensor]:
    """A head in which only the `learned` outputs can win, because the others lie below their mean."""
    return weight.where(learned[:, None], weight[learned].mean(0)), bias.where(learned, bias[learned].mean() - 1)


def head_inputs(model: Any) -> AbstractContextManager[list[Tensor]]:
    return inputs_of(find_head(model))


@contextmanager
def inputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """A list that holds the layer's input in the latest forward pass."""
    seen: list[Tensor] = []

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = inputs[:1]

    with layer.register_forward_pre_hook(record):
        yield seen


def row_features(model: Any, head_input: Tensor, batch: Batch) -> Tensor:
    """One vector a row. A decoder scores every position, and keeps its last token's."""
    if head_input.ndim == 2:
        return head_input.float()
    ids = batch["input_ids"]
    is_token = torch.ones_like(ids) if model.config.pad_token_id is None else ids != model.config.pad_token_id
    last = (is_token * torch.arange(ids.shape[1], device=ids.device)).argmax(1)
    return head_input[torch.arange(len(ids), device=ids.device), last].float()


def head_values(model: Any) -> tuple[Tensor, Tensor]:
    """A copy of the head's weight and bias on the CPU. A missing bias is zero."""
    head = find_head(model)
    bias = torch.zeros(head.out_features) if head.bias is None else head.bias
    return head.weight.detach().to("cpu", torch.float32, copy=True), bias.detach().to("cpu", torch.float32, copy=True)
