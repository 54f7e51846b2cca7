"""The command's defaults that follow the model."""

import json

import pytest
import torch
import transformers

from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.cli.learn import CommandTrainer
from hf_incremental.tasks import task_type, task_type_named
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD
from tests.trainer.test_language import language_model, texts, tokenizer


@pytest.fixture
def args_of(command, write, tmp_path, monkeypatch):
    seen, train = [], CommandTrainer.train
    monkeypatch.setattr(CommandTrainer, "train", lambda self, *more: (seen.append(self.args), train(self, *more))[1])

    def run(model, rows, *flags):
        files = ["--model", model, "--train", write("rows.jsonl", rows), "--output", tmp_path / "out"]
        result = command("learn", *files, "--max-steps", 2, *flags)
        assert result.status == 0, result.err
        return seen[-1]

    return run


def test_a_classifier_from_elsewhere_gets_more_epochs_in_its_first_task(args_of, make_trainer, tmp_path):
    model = tiny.classifier(id2label=dict(enumerate(FIRST)))
    rows = tiny.tokenized(tiny.rows(FIRST)).map(lambda row: {"label": FIRST.index(row["label"])})
    make_trainer(model, rows, cls=transformers.Trainer, max_steps=3).train()
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "stock")
    assert args_of(tmp_path / "stock", tiny.rows(FIRST + SECOND)).num_train_epochs == 5
    assert args_of(tmp_path / "out", tiny.rows(THIRD)).num_train_epochs == 2


def test_a_narrow_multi_label_encoder_gets_a_higher_rate(args_of, encoder):
    rows = tiny.rows(FIRST)
    assert args_of(encoder, rows, "--method", "finetune").learning_rate == 1e-4
    flags = ["--method", "finetune", "--task", "multi-label", "--overwrite"]
    assert args_of(encoder, rows, *flags).learning_rate == 3e-4


@pytest.mark.parametrize(("rows", "epochs"), [(40, 3), (90, 2)])
def test_a_small_sequence_to_sequence_task_gets_a_third_epoch(args_of, tmp_path, rows, epochs):
    for part in (language_model("t5"), tokenizer()):
        part.save_pretrained(tmp_path / "t5")
    assert args_of(tmp_path / "t5", texts(FIRST, count=rows), "--generated-rows", 0).num_train_epochs == epochs


@pytest.mark.parametrize(("size", "rate"), [(0.02, 1e-4), (0.15, 3e-4), (2.0, 1e-3)])
def test_a_language_models_rate_follows_the_size_of_its_weights(size, rate):
    model = transformers.AutoModelForCausalLM.from_config(tiny.config("gpt2"))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=size)
    assert task_type(model).training_defaults([], tiny.tokenizer()) == {"learning_rate": pytest.approx(rate, rel=0.1)}


def test_a_new_head_on_a_speech_encoder_reads_all_layers_alike(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(conv_dim=[16], conv_kernel=[40], conv_stride=[20], **sizes)
    for part in (transformers.Wav2Vec2Model(config), transformers.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path)
    model = ModelSource(str(tmp_path)).load(task_type_named("classification"))[0]
    assert model.layer_weights.tolist() == [0.25] * 4
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["use_weighted_layer_sum"] and saved["layerdrop"] == 0
