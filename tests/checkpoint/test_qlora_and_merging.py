"""A state follows its adapter across quantised and plain bases, and into a merged model."""

import copy
import json
import shutil
from pathlib import Path

import bitsandbytes
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_incremental import CheckpointError, compute_fisher, load_adapter
from hf_incremental.checkpoint.locate import attached, find_state
from hf_incremental.checkpoint.manifest import sealed
from hf_incremental.checkpoint.notes import note_adapter
from hf_incremental.checkpoint.save import save_checkpoint
from tests import tiny
from tests.checkpoint.test_adapters import taught
from tests.conftest import _trainer
from tests.tiny import FIRST, SECOND
from tests.trainer.test_language import texts, tokenizer

RELEASED = Path(__file__).parent / "format_1/qlora"
BASE = RELEASED / "base"
PRECISIONS = {
    "plain": None,
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
OTHER = {"expected_exception": CheckpointError, "match": "belongs to other weights"}


def base(precision="plain", folder=BASE, dtype=torch.float32):
    settings = PRECISIONS[precision]
    options = {"quantization_config": BitsAndBytesConfig(**settings), "device_map": {"": "cpu"}} if settings else {}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def with_lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 2} | settings))


def adapted(model, folder):
    return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)


def trained(model, folder, topics=SECOND, **options):
    options, args = {"processing_class": tokenizer()} | options, {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2}
    trainer = _trainer(folder, model, texts(topics, count=4), {"generated_rows": 4}, trainer_kwargs=options, **args)
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """For each precision, an adapter that changes its base's linear weights by about 2%."""
    folder = tmp_path_factory.mktemp("adapters")
    for precision in PRECISIONS:
        torch.manual_seed(0)
        model = with_lora(base(precision), target_modules="all-linear", lora_alpha=2)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        trained(model, folder, FIRST).save_model(folder / precision)
    return folder


@pytest.fixture(params=["today", "release"])
def saved(request):
    return RELEASED if request.param == "release" else request.getfixturevalue("adapters")


def changed_base(folder, name):
    model = base()
    torch.nn.init.normal_(model.get_parameter(name), std=0.1)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("then", PRECISIONS)
def test_a_state_fits_its_adapter_on_any_quantisation_of_its_base(saved, then):
    for now in PRECISIONS:
        assert find_state(adapted(base(now), saved / then), saved / then).importance
        for dropped in (base(now), with_lora(base(now), target_modules="all-linear")):
            with pytest.raises(**OTHER):
                find_state(dropped, saved / then)


@pytest.mark.parametrize(("then", "now"), [("nf4", "plain"), ("plain", "nf4")])
def test_the_releases_adapters_learn_a_second_task_across_them(tmp_path, then, now):
    model = adapted(base(now), RELEASED / then)
    trained(model, tmp_path, incremental_state=RELEASED / then).save_model(tmp_path / "two")
    assert len(find_state(load_adapter(tmp_path / "two", base_model=BASE)).tasks) == 2


@pytest.mark.parametrize(("then", "now"), [("nf4", "nf4"), ("nf4", "plain"), ("plain", "nf4"), ("plain", "plain")])
def test_another_base_is_refused(adapters, tmp_path, then, now):
    linear = changed_base(tmp_path / "linear", "model.layers.0.mlp.up_proj.weight")
    embedding = changed_base(tmp_path / "embedding", "model.embed_tokens.weight")
    for other, folder in [(linear, adapters), (embedding, adapters), (embedding, RELEASED)]:
        model = adapted(base(now, other), folder / then)
        with pytest.raises(**OTHER):
            find_state(model, folder / then)
        with pytest.raises(**OTHER):
            find_state(model.merge_and_unload(), folder / then)


def test_a_base_that_holds_another_adapter_is_refused_in_the_same_quantisation(adapters, tmp_path):
    adapted(base(), adapters / "plain").merge_and_unload().save_pretrained(tmp_path)
    with pytest.raises(**OTHER):
        find_state(adapted(base("nf4", tmp_path), adapters / "nf4"), adapters / "nf4")


def test_a_base_with_outliers_and_a_dead_head_is_recognised_in_4_bits(tmp_path):
    """Trained models have both, and quantisation rounds the weights beside them coarsely."""
    model = base()
    model.get_parameter("model.layers.0.self_attn.q_proj.weight").data[:32] *= 1e-5
    model.get_parameter("model.layers.0.mlp.up_proj.weight").data[:, 3] *= 30
    model.save_pretrained(tmp_path / "base")
    save_checkpoint(taught(with_lora(base(folder=tmp_path / "base")), []), None, tmp_path / "adapter")
    for precision in PRECISIONS:
        assert find_state(adapted(base(precision, tmp_path / "base", torch.bfloat16), tmp_path / "adapter"))


def test_a_model_that_was_trained_in_full_goes_on_with_qlora(tmp_path):
    trained(base(), tmp_path, FIRST).save_model(tmp_path / "one")
    assert len(trained(with_lora(base("nf4", tmp_path / "one")), tmp_path).history) == 2
    with pytest.raises(**OTHER):
        find_state(with_lora(base("nf4")), tmp_path / "one")


@pytest.mark.parametrize(
    ("precision", "before"), [("nf4", "nothing"), ("fp4", "evaluation"), ("nf4", "evaluation and state_dict")]
)
def test_qlora_learns_what_lora_does_on_the_rounded_weights(tmp_path, precision, before):
    """Where a CPU has avx512_bf16, bitsandbytes repacks the weights in evaluation mode."""
    quantised, plain = base(precision), base()
    for name, layer in quantised.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.get_submodule(name).weight.data = weight
    with torch.no_grad():
        if before != "nothing":
            quantised(torch.tensor([[2, 10, 11]]))
        if before.endswith("state_dict"):
            quantised.state_dict()
    learned = []
    for model in (quantised, plain):
        torch.manual_seed(0)
        model, rows = with_lora(model, target_modules="all-linear"), texts(FIRST, count=4)
        fisher = compute_fisher(model, rows, tokenizer())
        options = {"trainer_kwargs": {"processing_class": tokenizer()}, "optim": "sgd", "learning_rate": 0.1}
        _trainer(tmp_path, model, rows, {"generated_rows": 0}, **options).train()
        names = [name for name in fisher if "lora_B" in name]
        learned.append(
            [torch.cat([get(name).flatten() for name in names]) for get in (model.get_parameter, fisher.get)]
        )
    # Repacking has rounded the scales to bfloat16.
    for ours, theirs in zip(*learned, strict=True):
        assert (ours - theirs).norm() < (1e-4 if before == "nothing" else 0.03) * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("then", PRECISIONS)
def test_a_merged_adapter_is_told_from_a_dropped_one_and_from_another(adapters, tmp_path, then, dtype):
    note_adapter(adapters / then)
    load_adapter(adapters / then, dtype=dtype).merge_and_unload().save_pretrained(tmp_path)
    for now in PRECISIONS:
        assert len(find_state(base(now, tmp_path)).tasks) == 1
    with pytest.raises(**OTHER):
        find_state(load_adapter(adapters / then, dtype=dtype).unload())
    with pytest.raises(**OTHER):
        find_state(adapted(base(dtype=dtype), RELEASED / "plain").merge_and_unload(), adapters / then)


@pytest.mark.parametrize(("then", "rank"), [("nf4", None), ("plain", 4)], ids=["in full", "with another rank"])
def test_a_merged_folder_continues(adapters, tmp_path, then, rank):
    adapted(base(), adapters / then).merge_and_unload().save_pretrained(tmp_path / "merged")
    model = base(folder=tmp_path / "merged")
    model = with_lora(model, r=rank, target_modules="all-linear") if rank else model
    assert not find_state(model, adapters / then).importance
    trainer = trained(model, tmp_path, incremental_state=adapters / then)
    trainer.save_model(tmp_path / "two")
    state = find_state(load_adapter(tmp_path / "two") if rank else base(folder=tmp_path / "two"))
    assert set(state.replay["task"]) == {0, 1, 2} and trainer.history[1]["shutoff"]["layers"]


def test_a_merged_folder_whose_adapter_is_gone_asks_for_it(tmp_path):
    trainer = trained(with_lora(base()), tmp_path)
    trainer.save_model(tmp_path / "adapter")
    trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    moved = (tmp_path / "adapter").rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match="for a merged adapter, the adapter's"):
        find_state(base(folder=tmp_path / "merged"))
    assert len(find_state(base(folder=tmp_path / "merged"), moved).tasks) == 1


def test_an_adapter_that_the_release_wrote_continues_merged():
    assert len(find_state(adapted(base(), RELEASED / "plain").merge_and_unload(), RELEASED / "plain").tasks) == 1


def test_a_model_that_was_merged_in_memory_continues(tmp_path, caplog):
    model = trained(with_lora(base()), tmp_path, FIRST).model
    with pytest.raises(**OTHER):
        find_state(copy.deepcopy(model).unload())
    merged = model.merge_and_unload()
    save_checkpoint(merged, None, tmp_path / "merged")
    assert len(trained(copy.deepcopy(merged), tmp_path).history) == 2
    trained(with_lora(merged), tmp_path).save_model(tmp_path / "two")
    # The base that it was loaded from lacks the first adapter.
    assert "merged in memory" in caplog.text
    with pytest.raises(CheckpointError, match="names no base model"):
        load_adapter(tmp_path / "two")
    assert len(find_state(load_adapter(tmp_path / "two", base_model=tmp_path / "merged")).tasks) == 2


@pytest.mark.parametrize(
    "settings",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", r=2, use_dora=True),
        peft.LoraConfig(task_type="CAUSAL_LM", r=2, trainable_token_indices=[5, 6]),
        peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["embed_tokens"]),
        peft.IA3Config(task_type="CAUSAL_LM"),
    ],
    ids=["DoRA", "tokens", "embeddings", "IA3"],
)
def test_other_adapters_merge_too(settings):
    model = taught(peft.get_peft_model(base(), settings), [])
    assert find_state(copy.deepcopy(model).merge_and_unload())
    with pytest.raises(**OTHER):
        find_state(model.unload())


def test_a_merged_classifier_keeps_its_labels(stock_model, make_trainer):
    model = peft.get_peft_model(tiny.load(stock_model), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    make_trainer(model, tiny.rows(SECOND), trainer_kwargs={"unlabeled_dataset": tiny.rows(FIRST)["text"]}).train()
    make_trainer(model := model.merge_and_unload(), tiny.rows(tiny.THIRD)).train()
    assert len(attached(model).tasks) == 2
    assert tiny.accuracy(model, FIRST + SECOND + tiny.THIRD) > 0.9


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [len(tiny.VOCABULARY)]},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_an_adapter_with_added_tokens_loads_again(tmp_path, settings, is_tied):
    AutoModelForCausalLM.from_config(tiny.config("llama", tie_word_embeddings=is_tied)).save_pretrained(tmp_path / "b")
    model = base(folder=tmp_path / "b")
    model.resize_token_embeddings(len(tiny.VOCABULARY) + 1, pad_to_multiple_of=8, mean_resizing=False)
    save_checkpoint(model := taught(with_lora(model, **settings), []), None, tmp_path / "adapter")
    loaded, rows = load_adapter(tmp_path / "adapter"), tiny.rows(FIRST, 2)
    assert find_state(loaded) and torch.equal(tiny.logits(loaded, rows), tiny.logits(model, rows))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_are_saved_where_the_hub_cannot_be_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(BASE, (repository := tmp_path / "models--team--base") / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    model = base(folder="team/base")
    model.resize_token_embeddings(len(tiny.VOCABULARY) + 1, mean_resizing=False)
    save_checkpoint(taught(with_lora(model), []), None, tmp_path / "adapter")
    assert find_state(load_adapter(tmp_path / "adapter"))


def test_an_adapter_that_lacks_weights_for_its_base_is_refused(tmp_path):
    AutoModelForCausalLM.from_config(tiny.config("llama", hidden_size=64, num_hidden_layers=2)).save_pretrained(
        tmp_path
    )
    with pytest.raises(CheckpointError, match=r"Missing keys: .*layers\.1"):
        load_adapter(RELEASED / "plain", base_model=tmp_path)


@pytest.mark.parametrize("layers", [3, {"linear": "x"}, {"linear": ["name"]}, {"linear": ["a b c 1 =d"]}])
def test_a_malformed_record_of_layers_is_named(tmp_path, layers):
    save_checkpoint(taught(with_lora(base()), []), None, tmp_path)
    manifest = json.loads((path := tmp_path / "incremental/manifest.json").read_bytes())
    del manifest["checksum"]
    path.write_bytes(sealed(manifest | {"layers": layers}))
    with pytest.raises(CheckpointError, match=r"'layers' is missing or malformed|cannot be compared"):
        find_state(load_adapter(tmp_path))
