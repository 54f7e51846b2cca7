"""Each shortcut against the model or the operation as it is."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from hf_incremental.backend import products
from hf_incremental.backend.fast_path import FastPath, fast_inference
from hf_incremental.backend.first_token import AFTER_ATTENTION
from hf_incremental.backend.kernels import CHANNELS_LAST, Kernels
from hf_incremental.head import head_inputs
from tests import tiny

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.05}
IMAGE_MODELS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "initializer_range": 0.3},
    "convnextv2": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "initializer_range": 0.3},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "mobilenet_v1": {"depth_multiplier": 0.1},
    "mobilenet_v2": {"depth_multiplier": 0.1},
}
needs_onednn = pytest.mark.skipif(not products._HAS_ONEDNN, reason="this processor has no oneDNN kernels")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__.split(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def texts():
    return tiny.tokenizer()(tiny.rows(tiny.FIRST, 3)["text"][:], padding=True, return_tensors="pt")


def results(model, batch, context):
    """The logits and all gradients."""
    with context:
        logits = model(**batch).logits.float()
    weights = [one for one in model.parameters() if one.requires_grad]
    gradients = torch.autograd.grad(logits.sin().sum(), weights, materialize_grads=True)
    return logits, torch.cat([gradient.flatten() for gradient in gradients])


def close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() < tolerance * expected.double().norm()


def last_widths(model, batch, **options):
    """How many tokens the last feed-forward layer sees under the shortcuts."""
    widths = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is functional.linear and len(args[1]) == 64:
                widths.append(args[0].shape[1])
            return function(*args, **(kwargs or {}))

    with fast_inference(model), Watch():
        model(**batch, **options)
    return widths[-1:]


@pytest.mark.parametrize("kind", AFTER_ATTENTION)
@pytest.mark.parametrize("lora", [False, True])
def test_the_last_layer_needs_only_the_first_token(kind, lora):
    model = tiny.classifier(kind, **({"n_layers": 2} if kind == "distilbert" else {"num_hidden_layers": 2}))
    if lora:
        config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    batch, model = texts(), model.eval()
    assert last_widths(model, batch) == [1]
    for found, expected in zip(
        results(model, batch, fast_inference(model)), results(model, batch, nullcontext()), strict=True
    ):
        close(found, expected)
    assert not any(one._forward_pre_hooks for one in model.modules())


def test_whoever_may_read_the_other_tokens_gets_them():
    class MeanPooler(nn.Module):
        def forward(self, states):
            return states.mean(1)

    model, batch = tiny.classifier().eval(), texts()
    length = batch["input_ids"].shape[1]
    assert last_widths(model, batch, output_hidden_states=True) == [length]
    with model.bert.encoder.register_forward_hook(lambda *_: None):
        assert last_widths(model, batch) == [length]
    with head_inputs(model):
        assert last_widths(model, batch) == [1]
    with fast_inference(model):
        model(**batch)
        assert model.bert(**batch).last_hidden_state.shape[1] == length
    model.bert.pooler = MeanPooler()
    assert last_widths(model, batch) == [length]
    assert last_widths(transformers.AutoModelForTokenClassification.from_config(tiny.config()), batch) == [length]


@needs_onednn
@pytest.mark.parametrize(("kind", "sizes"), [("bert", WIDE), ("llama", WIDE), ("gpt2", {"n_embd": 256})])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_wide_models_give_the_same_logits_and_gradients(kind, sizes, bfloat16):
    model, batch, tolerance = tiny.classifier(kind, **sizes).eval(), texts(), 0.05 if bfloat16 else 1e-4
    expected = results(model, batch, nullcontext())
    with torch.autocast("cpu", enabled=bfloat16):
        for found, wanted in zip(results(model, batch, FastPath(model, training=True)()), expected, strict=True):
            close(found, wanted, tolerance)
        with torch.no_grad(), fast_inference(model), Calls() as calls:
            logits = [model(**batch).logits for _ in range(2)][1]
    close(logits, expected[0], tolerance)
    if products._HAS_BFLOAT16 or not bfloat16:
        assert calls.counts["_linear_pointwise"] == 2 * calls.counts["_reorder_linear_weight"] > 0


def test_a_step_sees_weights_that_have_changed():
    layer, values = nn.Linear(256, 256), torch.randn(3, 256)
    shortcuts = FastPath(layer, training=True)
    for _ in range(2):
        with shortcuts():
            found = layer(values)
        close(found, layer(values))
        layer.weight.data.neg_()


@needs_onednn
def test_a_product_has_second_derivatives():
    values, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 256), (256, 256), (256,)])
    found = []
    for linear in (products.linear, functional.linear):
        slope = torch.autograd.grad(linear(values, weight / 16, bias).tanh().sum(), values, create_graph=True)[0]
        found.append(torch.autograd.grad(slope.square().sum(), [values, weight, bias]))
    for ours, expected in zip(*found, strict=True):
        close(ours, expected)


@pytest.mark.parametrize("lengths", [(5, 5), (20, 20), (40, 40), (1, 9), (3, 9)])
@pytest.mark.parametrize("mask", [None, "causal", "bool", "float"])
def test_plain_attention_equals_the_fused(lengths, mask):
    query, key, value = (torch.randn(2, 3, length, 8) for length in (*lengths, lengths[1]))
    seen = (torch.rand(2, 1, *lengths) < 0.6).index_fill(3, torch.tensor(0), True)
    masks = {"bool": seen, "float": torch.randn(seen.shape).where(seen, torch.finfo().min)}
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "scale": 0.3 if mask else None}
    with torch.autocast("cpu"), Kernels({"bert"}, training=False, packs=False), Calls() as calls:
        found = functional.scaled_dot_product_attention(query, key, value, **options)
    close(found, functional.scaled_dot_product_attention(query, key, value, **options), 0.02)
    assert calls.counts["bmm"] == 2


def test_a_position_that_sees_nothing_stays_finite():
    values = torch.randn(1, 1, 4, 8).bfloat16()
    with Kernels({"bert"}, training=False, packs=False):
        for mask in (torch.zeros(4, 4, dtype=torch.bool), torch.full((4, 4), -torch.inf)):
            assert functional.scaled_dot_product_attention(values, values, values, mask).isfinite().all()


@pytest.mark.parametrize("kind", CHANNELS_LAST)
def test_convolutions_take_their_channels_last(kind):
    config = transformers.AutoConfig.for_model(kind, **IMAGE_MODELS[kind])
    model = transformers.AutoModelForImageClassification.from_config(config).double()
    batch, found = {"pixel_values": torch.randn(4, 3, 64, 64, dtype=torch.float64)}, []
    for context in (fast_inference(model), nullcontext()):
        torch.manual_seed(0)
        # In training mode, since fresh batch norms would otherwise let the signal fade. Dropout follows the layout.
        for module in model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        found.append(results(model, batch, context))
    for ours, expected in zip(*found, strict=True):
        close(ours, expected)


def test_large_attention_scores_are_not_rounded():
    query, key, value = (torch.randn(2, 3, 9, 8).bfloat16() for _ in range(3))
    query, key = (query + 4).requires_grad_(), key / 2 + 60
    expected = functional.scaled_dot_product_attention(query.double(), key.double(), value.double())
    errors = {}
    for kind in ("gpt_neox", "bert"):
        with Kernels({kind}, training=True, packs=False):
            errors[kind] = (functional.scaled_dot_product_attention(query, key, value) - expected).norm()
    assert errors["gpt_neox"] < 0.01 * expected.norm() < errors["bert"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_are_run_again_take_no_shortcut(reentrant):
    model, gradients = tiny.classifier(**WIDE).train(), []
    for layer in model.bert.encoder.layer:
        layer.forward = partial(
            lambda run, states, *args, **kwargs: checkpoint(
                lambda values: run(values, *args, **kwargs), states, use_reentrant=reentrant
            ),
            layer.forward,
        )
    for context in (FastPath(model, training=True)(), nullcontext()):
        torch.manual_seed(0)
        model.zero_grad()
        with torch.autocast("cpu"), context:
            loss = model(**texts()).logits.float().sin().sum()
        loss.backward()
        gradients.append(torch.cat([one.grad.flatten() for one in model.parameters()]))
    close(*gradients)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="This torch has dropped TorchScript's tracing")
@pytest.mark.filterwarnings("ignore")
def test_a_product_can_be_traced():
    values, weight = torch.randn(4, 256), torch.randn(256, 256)
    close(torch.jit.trace(products.linear, (values, weight))(-values, weight), -values @ weight.T)
