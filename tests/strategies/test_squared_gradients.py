import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from hf_incremental.strategies.fisher import per_sample
from hf_incremental.strategies.fisher.squared_gradients import squared_gradients
from tests import tiny

ROWS = 11
TOKENS = len(tiny.VOCABULARY)
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
OTHER_CONFIGS = {
    "t5": {"vocab_size": TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    | {"decoder_start_token_id": 0},
    "vit": SMALL | {"image_size": 12, "patch_size": 4},
    "swin": {"image_size": 12, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 3},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "patch_size": 2},
    "wav2vec2": SMALL
    | {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [6, 3], "classifier_proj_size": 8}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}
TEXT_SETTINGS = {
    "deberta-v2": {"share_att_key": True, "position_buckets": 4, "norm_rel_ebd": "layer_norm"},
    "gemma": {"num_key_value_heads": 1, "head_dim": 8},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 48},
    "bart": {"scale_embedding": True},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 3},
}
CLASSIFIER, CAUSAL, MASKED, SEQ2SEQ = "SequenceClassification", "CausalLM", "MaskedLM", "Seq2SeqLM"
IMAGE, AUDIO = "ImageClassification", "AudioClassification"


class ListedInputs:
    def __init__(self, items, side="right"):
        self.items, self.side = items, side
        self.lengths = np.array([len(item.get("attention_mask", ())) for item in items])

    def __len__(self):
        return len(self.items)

    def batch(self, positions):
        return {key: self.padded(key, [self.items[row][key] for row in positions]) for key in self.items[0]}

    def padded(self, key, values):
        if key == "labels":
            return pad_sequence(values, True, -100)
        return pad_sequence(values, True, 0, self.side)


def build(kind, head, **settings):
    torch.manual_seed(0)
    if kind in OTHER_CONFIGS:
        config = transformers.AutoConfig.for_model(kind, **OTHER_CONFIGS[kind], **settings)
    else:
        config = tiny.config(kind, **TEXT_SETTINGS.get(kind, {}), **settings)
    return shaken(getattr(transformers, f"AutoModelFor{head}").from_config(config))


@torch.no_grad()
def shaken(model):
    """Fresh norms, biases and adapters are ones and zeros, which hide mistakes."""
    for name, value in [*model.named_parameters(), *model.named_buffers()]:
        if isinstance(value, nn.Parameter) or "running" in name:
            value.add_(0.1 * torch.randn_like(value))
    return model


def rows_for(head, side="right", count=ROWS):
    def item(row):
        if head == IMAGE:
            return {"pixel_values": torch.randn(3, 12, 12)}
        if head == AUDIO:
            return {"input_values": torch.randn(60 + 9 * (row % 2))}
        # Few different tokens, so that they repeat, and lengths that equal the number of rows in a batch.
        ids = torch.randint(4, 10, (3 + row % 4,))
        labels = {SEQ2SEQ: {"labels": torch.randint(4, 10, (3 - row % 3,))}}.get(head, {})
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **labels}

    torch.manual_seed(1)
    return ListedInputs([item(row) for row in range(count)], side)


def losses_for(model, head):
    def losses(chosen, batch):
        logits = model(**batch).logits.float()
        if logits.ndim == 2:
            return functional.cross_entropy(logits, chosen % 2, reduction="none")
        labels = (
            batch["labels"] if head == SEQ2SEQ else (batch["input_ids"] + 1).where(batch["attention_mask"] > 0, -100)
        )
        return functional.cross_entropy(logits.mT, labels, reduction="none").sum(1) / (labels >= 0).sum(1)

    return losses


def loop(model, rows, losses, positions):
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    totals = {name: torch.zeros_like(value, dtype=torch.float64) for name, value in trainable.items()}
    for row in positions:
        model.eval().zero_grad()
        batch = {key: value[None] for key, value in rows.items[row].items()}
        losses(torch.tensor([row]), batch).sum().backward()
        for name, value in trainable.items():
            if value.grad is not None:
                totals[name] += value.grad.to_dense().double() ** 2
    return totals


def check(model, rows, losses, batch_size=4, positions=None, tolerance=1e-4):
    """Compares with the loop, and returns the number of rows in each pass."""
    positions, sizes = range(len(rows)) if positions is None else positions, []

    def counted(chosen, batch):
        sizes.append(len(chosen))
        return losses(chosen, batch)

    found = squared_gradients(model.train(), rows, counted, positions, batch_size)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    expected = loop(model, rows, losses, positions)
    assert found.keys() == expected.keys()
    # Gradients that are zero in theory, such as that of an attention key's bias, are rounding noise on both sides.
    noise = 1e-4 * tolerance**2 * max(total.norm() for total in expected.values())
    for name, total in expected.items():
        assert found[name].dtype == torch.float32
        assert found[name].min() >= 0
        assert (found[name] - total).norm() <= tolerance * total.norm() + noise, name
    return sizes


def is_batched(sizes):
    """The check of padding runs one row alone, and a last batch may hold one."""
    return sizes.count(1) <= 2


MODELS = [
    *((kind, CLASSIFIER) for kind in ["bert", "distilbert", "roberta", "albert", "deberta-v2", "gpt2", "llama"]),
    *((kind, CAUSAL) for kind in ["gpt2", "llama", "gemma", "opt"]),
    ("bert", MASKED),
    ("t5", SEQ2SEQ),
    ("bart", SEQ2SEQ),
    *((kind, IMAGE) for kind in ["vit", "resnet", "convnext", "swin"]),
    ("wav2vec2", AUDIO),
]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(("kind", "head"), MODELS)
def test_batches_equal_a_row_by_row_loop(kind, head, batch_size):
    model = build(kind, head)
    sizes = check(model, rows_for(head), losses_for(model, head), batch_size)
    assert len(sizes) == ROWS if batch_size == 1 else is_batched(sizes)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("length", [3, 4])
def test_relative_positions_as_many_as_the_rows_and_without_padding(attention, length):
    model = build("t5", SEQ2SEQ, attn_implementation=attention)
    items = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids} for ids in torch.randint(4, 9, (7, length))
    ]
    assert is_batched(check(model, ListedInputs(items), losses_for(model, SEQ2SEQ)))


@pytest.mark.parametrize(("kind", "head"), [("bert", CLASSIFIER), ("gpt2", CAUSAL), ("llama", CAUSAL), ("t5", SEQ2SEQ)])
def test_padding_on_the_left(kind, head):
    model = build(kind, head)
    sizes = check(model, rows_for(head, "left", count=12), losses_for(model, head), batch_size=9)
    # Only absolute positions keep rows of different lengths apart.
    assert max(sizes) == (9 if kind in ("llama", "t5") else 3)


def test_padding_is_noticed_when_the_model_is_sure_of_every_row():
    model = build("gpt2", CLASSIFIER)

    def losses(chosen, batch):
        return functional.softplus(model(**batch).logits[:, 0] - 25)

    check(model, rows_for(CLASSIFIER, "left"), losses)


@pytest.mark.parametrize(("kind", "head"), [("gpt2", CAUSAL), ("t5", SEQ2SEQ), ("resnet", IMAGE)])
@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
def test_small_chunks(kind, head, as_on_an_accelerator, monkeypatch):
    monkeypatch.setitem(per_sample._CHUNK_VALUES, "cpu", 500)
    if as_on_an_accelerator:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    model = build(kind, head)
    check(model, rows_for(head), losses_for(model, head))


@pytest.mark.parametrize("positions", [[], [5], [2, 7], [4, 4, 1]])
def test_few_rows(positions):
    model = build("gpt2", CAUSAL)
    check(model, rows_for(CAUSAL), losses_for(model, CAUSAL), positions=positions)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(("kind", "head"), [("bert", CLASSIFIER), ("llama", CAUSAL)])
def test_lora_with_gradient_checkpointing(kind, head, dora):
    base = build(kind, head)
    getattr(base, f"{tiny.CHECKPOINTING}_enable")()
    task = "SEQ_CLS" if head == CLASSIFIER else "CAUSAL_LM"
    model = shaken(get_peft_model(base, LoraConfig(r=2, task_type=task, use_dora=dora)))
    assert is_batched(check(model, rows_for(head), losses_for(model, head)))


@pytest.mark.parametrize(("kind", "head"), [("bert", CLASSIFIER), ("gpt2", CAUSAL), ("llama", CAUSAL), ("vit", IMAGE)])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(kind, head, autocast):
    model = build(kind, head).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast):
        assert is_batched(check(model, rows_for(head), losses_for(model, head), tolerance=0.05))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_mixture_of_experts(batch_size):
    model = build("mixtral", CAUSAL)
    check(model, rows_for(CAUSAL), losses_for(model, CAUSAL), batch_size)


def test_the_loop_under_autocast_sees_the_weights_that_the_check_of_padding_cast():
    model = build("bert", CLASSIFIER)
    losses, rows = losses_for(model, CLASSIFIER), rows_for(CLASSIFIER)

    def with_no_rule(chosen, batch):
        return losses(chosen, batch).maximum(model.classifier.bias[0] - 9)

    with torch.autocast("cpu"):
        found = squared_gradients(model, rows, with_no_rule, range(ROWS), 4)
    expected = loop(model, rows, with_no_rule, range(ROWS))["bert.pooler.dense.weight"]
    assert (found["bert.pooler.dense.weight"] - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_caller_may_have_gradients_off(mode):
    model, rows = build("bert", CLASSIFIER), rows_for(CLASSIFIER)
    losses = losses_for(model, CLASSIFIER)
    with mode():
        found = squared_gradients(model, rows, losses, range(ROWS), 4)
    torch.testing.assert_close(found, squared_gradients(model, rows, losses, range(ROWS), 4), rtol=0, atol=0)


@pytest.mark.parametrize("kinds", [[0], [1], [0, 0, 1], [0, 1, 2]])
def test_squaring_never_waits_for_an_accelerator(kinds):
    """Tensors on the meta device have no values, so reading one raises."""
    with torch.device("meta"):
        total, values = torch.zeros(7, 4), torch.zeros(5, 3, 4)
        parts = [
            per_sample.Product(torch.zeros(5, 3, 7), values),
            per_sample.Lookup(torch.zeros(5, 3, dtype=torch.long), values, 7),
            per_sample.Dense(torch.zeros(5, 7, 4).__getitem__, 28),
        ]
    version = total._version
    per_sample.add_squares(total, [parts[kind] for kind in kinds], 5)
    assert total._version > version


class Custom(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def losses(self, chosen, batch):
        return self.run(batch["pixel_values"], *self.layers).sin().flatten(1).sum(1)


def check_custom(shape, run, *layers):
    model = shaken(Custom(run, *layers))
    return check(model, ListedInputs([{"pixel_values": row} for row in torch.randn(ROWS, *shape)]), model.losses)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(48))
def test_any_convolution(seed):
    chance = np.random.default_rng(seed)
    torch.manual_seed(seed)
    axes = 1 + seed % 3
    kernel, stride, dilation, margin = chance.integers(1, [[4], [4], [3], [3]], (4, axes)).tolist()
    padding = [margin, 0, "same", "valid"][seed % 4]
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        *(4, [8, 64][seed % 5 % 2], kernel, 1 if padding == "same" else stride, padding, dilation),
        groups=int(chance.choice([1, 1, 2, 4])),
        padding_mode=chance.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )
    shape = (2, 4, *[7, 6, 5][:axes])
    assert is_batched(check_custom(shape, lambda x, layer: layer(x.flatten(0, 1)).relu_().view(len(x), -1), layer))


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.LayerNorm([4, 5]),
        lambda: nn.LayerNorm(5, bias=False),
        lambda: nn.RMSNorm(5),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.BatchNorm1d(4),
    ],
)
def test_norms_between_changes_in_place(norm):
    torch.manual_seed(0)
    sizes = check_custom((4, 5), lambda x, first, norm: norm(first(x).relu_()).mul_(2), nn.Linear(5, 5), norm())
    assert is_batched(sizes)


def test_scalar_and_transposed_parameters():
    torch.manual_seed(0)
    values = nn.ParameterList([torch.tensor(0.7), torch.randn(5, 5), torch.randn(5)])
    assert is_batched(check_custom((4, 5), lambda x, p: (p[0] * x @ p[1].T @ p[1] - p[2]) / p[2].exp(), values))


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda x, a, b, _: b(a(x.transpose(0, 1))).transpose(0, 1), id="positions first"),
        pytest.param(lambda x, a, b, _: b(a(x)) * a.weight.sum().cos().pow(x.abs().int()), id="a use with no rule"),
        pytest.param(lambda x, a, b, _: b(a(x) - a(x).mean(0).tanh()), id="rows that see each other"),
        pytest.param(lambda x, a, b, norm: b(norm(a(x).detach())), id="statistics of the batch"),
        pytest.param(lambda x, a, b, _: b(checkpoint(a, x, use_reentrant=False)), id="recomputed"),
        pytest.param(lambda x, a, b, _: a(x) if len(x) == 3 else a(x) * torch.ones_like(x).pow(b.bias), id="late"),
    ],
)
def test_anything_else_goes_row_by_row(run):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(12, affine=False, track_running_stats=False)
    assert check_custom((12, 5), run, nn.Linear(5, 5), nn.Linear(5, 5), norm)[-ROWS:] == [1] * ROWS


def test_a_wrong_layout_is_noticed_when_the_checked_rows_have_no_gradient():
    torch.manual_seed(0)
    model = Custom(lambda x, layer: layer(x.transpose(0, 1)).transpose(0, 1), nn.Linear(5, 5))
    rows = ListedInputs([{"pixel_values": row} for row in torch.randn(ROWS, 12, 5)])
    check(model, rows, lambda chosen, batch: model.losses(chosen, batch) * (chosen > 2))


@pytest.mark.parametrize("failing_pass", range(5))
def test_an_exception_leaves_nothing_behind(failing_pass):
    model, passes = build("bert", CLASSIFIER).train(), iter(range(99))
    model.bert.pooler.eval()
    modes, losses = [module.training for module in model.modules()], losses_for(model, CLASSIFIER)

    def failing(chosen, batch):
        return losses(chosen, batch) * (1 / (next(passes) != failing_pass))

    with pytest.raises(ZeroDivisionError):
        squared_gradients(model, rows_for(CLASSIFIER), failing, range(ROWS), 4)
    assert [module.training for module in model.modules()] == modes
    losses(torch.tensor([0]), rows_for(CLASSIFIER).batch([0])).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_batch_is_freed_before_the_next_without_the_collector():
    model, seen = build("t5", SEQ2SEQ), []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(weakref.ref(inputs[0])))
    losses = losses_for(model, SEQ2SEQ)

    def watching(chosen, batch):
        assert not any(reference() is not None for reference in seen)
        return losses(chosen, batch)

    gc.disable()
    try:
        squared_gradients(model, rows_for(SEQ2SEQ), watching, range(ROWS), 4)
    finally:
        gc.enable()
    assert len(seen) > 3


@pytest.mark.parametrize("lengths", [(2, 7), (7, 12), (33, 36)])
def test_wide_layers_with_few_and_many_positions(lengths, monkeypatch):
    monkeypatch.setitem(per_sample._CHUNK_VALUES, "cpu", 2**16)
    model = build("bert", CLASSIFIER, hidden_size=256, num_hidden_layers=2, max_position_embeddings=40)
    ids = [torch.randint(4, 10, (int(length),)) for length in torch.randint(*lengths, (ROWS,))]
    rows = ListedInputs([{"input_ids": one, "attention_mask": one * 0 + 1} for one in ids])
    assert is_batched(check(model, rows, losses_for(model, CLASSIFIER), tolerance=1e-3))
