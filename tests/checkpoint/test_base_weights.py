"""An adapter's file holds each tensor that its base model would not give back."""

import copy

import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from safetensors.torch import load_file

from hf_incremental import load_adapter
from hf_incremental.head import find_head
from tests import tiny
from tests.checkpoint import round_trip
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import image_model, pictures

ROWS = tiny.rows(FIRST, 4)


@pytest.fixture
def base(tmp_path):
    """It has no pooler."""
    transformers.AutoModelForMaskedLM.from_config(tiny.config()).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def learn(make_trainer, tmp_path):
    def run(model, rows=ROWS, name="adapter", **options):
        trainer = make_trainer(model, rows, trainer_kwargs=options)
        trainer.train()
        trainer.save_model(tmp_path / name)
        return tmp_path / name

    return run


def adapted(model):
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2))


def assert_same(loaded, model):
    torch.testing.assert_close(tiny.logits(loaded, ROWS), tiny.logits(model, ROWS), atol=1e-5, rtol=0)


@pytest.mark.parametrize("through", [lambda model: model, copy.deepcopy], ids=["loaded", "copied"])
def test_stock_loaders_get_a_fresh_pooler(base, learn, through):
    folder = learn(model := adapted(through(tiny.load(base))))
    assert_same(AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3), model)
    assert_same(tiny.load(folder, num_labels=3), model)
    others = [name for name in load_file(folder / "adapter_model.safetensors") if "lora_" not in name]
    assert {name.split(".")[-2] for name in others} == {"dense", "classifier"} and len(others) == 4


def test_the_pooler_stays_when_transformers_has_loaded_the_adapter(base, learn):
    folder = learn(adapted(tiny.load(base)))
    model = tiny.load(folder, num_labels=3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name or "modules_to_save" in name)
    assert_same(load_adapter(learn(model, tiny.rows(SECOND, 4), "second", incremental_state=folder)), model)


def test_a_weight_that_the_user_has_unfrozen_is_saved(stock_model, learn):
    model = adapted(tiny.load(stock_model))
    model.get_base_model().bert.embeddings.LayerNorm.requires_grad_(True)
    assert_same(load_adapter(learn(model)), model)


def test_batch_norm_statistics_are_saved(learn, tmp_path):
    model, processor = image_model("resnet")
    model.base_model.save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"]))
    loaded = load_adapter(learn(model, pictures(["red", "green"]), processing_class=processor))
    pixels = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(loaded(pixel_values=pixels).logits, model.eval()(pixel_values=pixels).logits)


def test_an_adapter_that_has_lost_its_pooler_says_so(base, learn, tmp_path, caplog):
    load_adapter(learn(adapted(tiny.load(base))))
    assert "drawn at random" not in caplog.text
    adapted(tiny.load(base)).save_pretrained(tmp_path / "stock")
    load_adapter(tmp_path / "stock", base_model=base)
    assert "'bert.pooler.dense.weight'" in caplog.text and "drawn at random" in caplog.text


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_command_trains_the_head_of_an_encoder_decoder(tmp_path, kind):
    case = round_trip.Case(kind, "bare", "classification", "lora")
    round_trip.first_task(case, tmp_path)
    assert find_head(load_adapter(tmp_path / f"{case}-1")).weight.requires_grad
