"""Find a classifier's output layer, read its input, and give it more labels."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from hf_incremental.architecture import inputs_of, unwrapped
from hf_incremental.data.labels import model_labels
from hf_incremental.errors import IncrementalError
from hf_incremental.types import Model

# As Transformers initialises most heads.
FRESH_SPREAD = 0.02
_WRAPPER = "base_model.model."
_UNTRAINED, _DISPLACED = "_incremental_untrained", "_incremental_displaced"


def find_head(model: Model) -> nn.Linear:
    """The last linear layer, which has one output for each label."""
    name, head = _last_linear(model)
    if "lora_" in name:
        raise IncrementalError(
            f"The head has an adapter, and so cannot grow. List {name.partition('.lora_')[0].removeprefix(_WRAPPER)!r} "
            "in the `LoraConfig`'s `modules_to_save`, and not in `target_modules`."
        )
    labels = getattr(getattr(model, "config", None), "id2label", None)
    if head is None or labels is None or head.out_features != len(labels):
        raise IncrementalError(
            f"{type(model).__name__} does not end in a linear layer with one output for each entry of "
            "`config.id2label`. Load it with `AutoModelForSequenceClassification`."
        )
    return head


def _last_linear(model: Model) -> tuple[str, nn.Linear | None]:
    """Under PEFT, that is the trainable copy of the head, which follows the original."""
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    # Some models, such as XLM-RoBERTa, declare their head before their body.
    body = getattr(inner := unwrapped(model), "base_model", inner)
    within = set() if body is inner else set(body.modules())
    return next(reversed([layer for layer in layers if layer[1] not in within] or layers), ("", None))


def output_parameters(model: Model) -> list[nn.Parameter]:
    """Of the last linear layer, whether or not it is a head that can grow."""
    layer = _last_linear(model)[1]
    return list(layer.parameters()) if layer else []


def _head_copies(model: Model) -> list[nn.Linear]:
    """The head, and the original that PEFT keeps beside it, whose shape must stay the same."""
    name = _last_linear(model)[0]
    original = re.sub(r"modules_to_save\.[^.]+", "original_module", name)
    return [find_head(model), *([model.get_submodule(original)] if original != name else [])]


def head_module_name(model: Model) -> str:
    """As a weights file has it, whatever wraps the head in memory."""
    return re.sub(r"\.modules_to_save\.[^.]+", "", _last_linear(unwrapped(model))[0])


def head_names(model: Model) -> set[str]:
    """The names of the head's parameters."""
    own = set(find_head(model).parameters())
    return {name for name, parameter in model.named_parameters() if parameter in own}


def head_is_trained(model: Model) -> bool:
    """Whether a head without incremental state has had training, whatever its labels are called."""
    head = find_head(model)
    if head.bias is not None:
        if not head.bias.any():
            return False
        with torch.random.fork_rng(devices=[]):
            model._init_weights(sample := nn.Linear(2, 2))
        if not sample.bias.any():
            # This architecture starts its biases at zero, and any step of training moves them.
            return True
    # A classifier records its problem type at its first labelled batch, and its class when it is saved.
    return model.config.problem_type is not None or type(unwrapped(model)).__name__ in (
        model.config.architectures or ()
    )


def note_untrained(model: Model, labels: Sequence[str]) -> None:
    """Remember that these outputs have not been trained, for as long as their weights stay as they are."""
    rows = dict(zip(model_labels(model), head_values(model)[0], strict=True))
    setattr(unwrapped(model), _UNTRAINED, getattr(model, _UNTRAINED, {}) | {label: rows[label] for label in labels})


def note_renumbering(model: Model, displaced: dict[str, str]) -> None:
    setattr(unwrapped(model), _DISPLACED, displaced)


def displaced_labels(model: Model) -> dict[str, str] | None:
    """If the model was loaded with the user's own `id2label`: each new label that took the id of an unlisted one."""
    return getattr(unwrapped(model), _DISPLACED, None)


def trained_outputs(model: Model) -> list[str]:
    """The labels that a classifier without incremental state can tell."""
    if not head_is_trained(model):
        return []
    noted, rows = getattr(model, _UNTRAINED, {}), zip(model_labels(model), head_values(model)[0], strict=True)
    return [label for label, row in rows if label not in noted or not torch.equal(row, noted[label])]


def set_head(model: Model, labels: Sequence[str], weight: Tensor, bias: Tensor | None) -> None:
    """Replace the head's values and names. Its parameters stay the same objects, so an optimizer keeps them."""
    for head in _head_copies(model):
        for parameter, value in ((head.weight, weight), (head.bias, bias)):
            if parameter is None or value is None:
                continue
            with torch.no_grad():
                if value.shape == parameter.shape:
                    # In the same memory, which a wrapper for many processes may hold a view of.
                    parameter.copy_(value)
                else:
                    # Assigning `.data` would leave autograd's accumulator with the old shape.
                    parameter.set_(value.to(parameter).clone().contiguous())  # type: ignore[call-overload]
                    parameter.grad = None
        head.out_features = len(labels)
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: index for index, label in enumerate(labels)}
    if hasattr(model, "num_labels"):
        unwrapped(model).num_labels = len(labels)


def add_labels(model: Model, labels: Sequence[str]) -> list[str]:
    """Give a classifier an output for each label that it lacks. Old labels keep their ids and logits.

    Args:
        model: A classifier or tagger that ends in a linear layer.
        labels: Label names, old or new.

    Returns:
        The names that were added. Their outputs start a little below the mean of the old ones.

    Example:
        >>> add_labels(model, ["refund", "lost_card"])
        ['lost_card']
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


def grow_head(model: Model, labels: list[str], learned: Tensor, seed: int) -> None:
    """Give the head the outputs `labels`. Those with the ids `learned` keep their values."""
    known, (weight, bias) = model_labels(model), head_values(model)
    if len(learned):
        # Outputs that an earlier task silenced start afresh, like those that are added.
        grown = fresh_outputs(weight[learned], bias[learned], len(labels))
        grown[0][learned], grown[1][learned] = weight[learned], bias[learned]
        set_head(model, labels, *grown)
    elif labels[: len(known)] == known:
        add_labels(model, labels)
    else:
        drawn = torch.randn(len(labels), weight.shape[1], generator=torch.Generator().manual_seed(seed))
        set_head(model, labels, drawn * weight.std(), torch.zeros(len(labels)))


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


def head_inputs(model: Model) -> AbstractContextManager[list[Tensor]]:
    return inputs_of(find_head(model))


def head_in_float32(model: Model) -> AbstractContextManager[object]:
    """Under autocast, 16 bits would round away all that targets such as years differ by."""

    def again(head: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            bias = None if head.bias is None else head.bias.float()
            return nn.functional.linear(inputs[0].float(), head.weight.float(), bias)

    return find_head(model).register_forward_hook(again, prepend=True)


def head_values(model: Model) -> tuple[Tensor, Tensor]:
    """A copy of the head's weight and bias on the CPU. A missing bias is zero."""
    head = find_head(model)
    bias = torch.zeros(head.out_features) if head.bias is None else head.bias
    return head.weight.detach().to("cpu", torch.float32, copy=True), bias.detach().to("cpu", torch.float32, copy=True)
