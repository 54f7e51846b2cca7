import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load, save
from torch.testing import assert_close

from hf_incremental import attach_ssfn_head
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.ssfn.model_learner import SSFNLearner

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
WORDS = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
PATCHES = {"image_size": 16, "patch_size": 8}
WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embedding_groups": 2}
ENCODERS = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**SIZES, **WORDS)), "mean"),
    "mpnet": (lambda: hf.MPNetModel(hf.MPNetConfig(**SIZES, **WORDS)), "mean"),
    "distilbert": (
        lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(dim=16, n_heads=2, n_layers=2, **WORDS)),
        "mean",
    ),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_head=2, n_layer=2, **WORDS)), "last"),
    "llama": (lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, **WORDS)), "last"),
    "t5": (lambda: hf.T5Model(hf.T5Config(d_model=16, d_ff=16, d_kv=4, num_layers=2, vocab_size=20)), "mean"),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**SIZES, **PATCHES)), "cls"),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**SIZES, **PATCHES)), "cls"),
    "resnet": (lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])), "mean"),
    "wav2vec2": (lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SIZES, **WAVES)), "mean"),
}
NAMES = ["b", "a", "c"] * 4


def attached(kind="bert", seed=0, **options):
    torch.manual_seed(seed)
    return attach_ssfn_head(ENCODERS[kind][0](), **{"width": 16} | options)


def batch_for(model, seed=0):
    torch.manual_seed(seed)
    batches = {
        "input_ids": torch.randint(5, 20, (12, 6)),
        "pixel_values": torch.randn(12, 3, 16, 16),
        "input_values": torch.randn(12, 600),
    }
    return {model.main_input_name: batches[model.main_input_name]}


def teach(model, targets=NAMES, learner=None, seed=0):
    learner = learner or SSFNLearner(model)
    learner.add(model.features(**batch_for(model, seed)), targets)
    learner.solve()
    return learner


def reloaded(learner, folder, **settings):
    learner.model.save_pretrained(folder)
    state = load(save(learner.tensors())), json.loads(json.dumps(learner.metadata()))
    return SSFNLearner(hf.AutoModel.from_pretrained(folder), *state, **settings)


@pytest.mark.parametrize("kind", ENCODERS)
def test_learns_and_gives_the_same_scores_after_reloading(kind, tmp_path):
    model = attached(kind, ridge=0.01)
    assert model.config.pooling == ENCODERS[kind][1]
    teach(model)
    batch = batch_for(model)
    logits = model.train()(**batch).logits
    assert [model.config.id2label[index] for index in logits.argmax(1).tolist()] == NAMES
    model.save_pretrained(tmp_path)
    loaded, report = hf.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(loaded(**batch).logits, logits)


def test_attaching_leaves_the_encoder_s_weights_alone():
    encoder = ENCODERS["resnet"][0]()
    before = {name: weight.clone() for name, weight in encoder.state_dict().items()}
    model = attach_ssfn_head(encoder, width=16).train()
    teach(model)
    assert_close(dict(model.encoder.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize("sides", [(0, 150), (150, 0)])
@pytest.mark.parametrize(
    ("kind", "pooling", "masked"),
    [
        *(("bert", pooling, True) for pooling in ("mean", "cls", "max")),
        *((kind, None, True) for kind in ("mpnet", "gpt2", "llama", "wav2vec2")),
        ("wav2vec2", None, False),
    ],
)
def test_features_do_not_depend_on_padding(kind, pooling, masked, sides):
    model = attached(kind, pooling=pooling)
    ((name, rows),) = batch_for(model).items()
    padded = {name: torch.nn.functional.pad(rows, sides)}
    if masked:
        padded["attention_mask"] = torch.nn.functional.pad(torch.ones_like(rows, dtype=torch.long), sides)
    assert_close(model.features(**padded), model.features(**{name: rows}))


@pytest.mark.parametrize(
    ("declared", "token"),
    [({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0), ({"pooling_mode": "lasttoken"}, -1)],
)
def test_follows_the_sentence_transformers_pooling(tmp_path, declared, token):
    ENCODERS["bert"][0]().save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(declared))
    model = attach_ssfn_head(hf.AutoModel.from_pretrained(tmp_path))
    batch = batch_for(model)
    states = model.encoder(**batch, output_hidden_states=True).hidden_states
    expected = torch.stack([states[1].mean(1), states[2].mean(1), states[3][:, token]], dim=1)
    assert_close(torch.cosine_similarity(model.features(**batch).view(12, 3, 16), expected, dim=2), torch.ones(12, 3))


@pytest.mark.parametrize(
    ("problem_type", "targets", "link"),
    [
        (None, NAMES, lambda logits: logits.softmax(0)),
        (None, ["only"] * 12, torch.ones_like),
        ("multi_label_classification", [["a"], ["a", "b"], []] * 4, torch.sigmoid),
        ("regression", list(range(12)), torch.clone),
    ],
)
def test_text_pipeline_gives_the_model_s_scores(tmp_path, problem_type, targets, link):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "lost", "card"]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
    model = attached(problem_type=problem_type)
    teach(model, targets)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (results,) = hf.pipeline("text-classification", str(tmp_path), device="cpu")(["lost card"], top_k=None)
    expected = link(model(**tokenizer("lost card", return_tensors="pt")).logits[0]).tolist()
    scores = {result["label"]: result["score"] for result in results}
    assert scores == pytest.approx(dict(zip(model.config.label2id, expected, strict=True)), abs=1e-5)


@pytest.mark.parametrize("kind", ["vit", "wav2vec2"])
def test_image_and_audio_pipelines_give_the_model_s_scores(tmp_path, kind):
    model = attached(kind)
    teach(model)
    if kind == "vit":
        task, row = "image-classification", Image.new("RGB", (20, 20), "teal")
        processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    else:
        task, row, processor = "audio-classification", torch.randn(800).numpy(), hf.Wav2Vec2FeatureExtractor()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    best = hf.pipeline(task, str(tmp_path), device="cpu")(row)[0]
    score, index = model(**processor(row, return_tensors="pt")).logits[0].softmax(0).max(0)
    assert (best["label"], best["score"]) == (model.config.id2label[int(index)], pytest.approx(float(score)))


def test_loads_and_saves_again_without_importing_the_package(tmp_path, monkeypatch):
    model = attached()
    teach(model)
    model.save_pretrained(tmp_path / "first")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = (
        "from transformers import AutoModelForSequenceClassification as Auto\n"
        "Auto.from_pretrained('first', trust_remote_code=True).save_pretrained('second')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert [path.name for path in (tmp_path / "second").glob("*.py")] == ["modeling_ssfn.py"]
    batch = batch_for(model)
    assert_close(hf.AutoModel.from_pretrained(tmp_path / "second")(**batch).logits, model(**batch).logits)


def test_the_head_stays_in_float32_beside_a_bfloat16_encoder(tmp_path):
    model = attached()
    teach(model)
    model.save_pretrained(tmp_path)
    half = hf.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert half.encoder.dtype == torch.bfloat16
    features = model.features(**batch_for(model))
    with torch.autocast("cpu"):
        assert_close(half.ssfn_head(features), model.ssfn_head(features), atol=0, rtol=0)
    assert half(**batch_for(half)).logits.dtype == torch.float32


@pytest.mark.parametrize(("update", "later"), [("exact", {}), ("lwf", {"num_layers": 3})])
def test_a_second_task_continues_from_the_checkpoint(tmp_path, update, later):
    learner = teach(attached(update=update, num_layers=2))
    resumed = reloaded(learner, tmp_path, **later)
    unbroken = SSFNLearner(learner.model, learner.tensors(), learner.metadata(), **later)
    for each in (resumed, unbroken):
        each.rename("b", "z")
        teach(each.model, ["0", "a"] * 6, each, seed=1)
    assert resumed.model.config.label2id == {"a": 0, "z": 1, "c": 2, "0": 3}
    batch = batch_for(learner.model)
    assert_close(reloaded(resumed, tmp_path).model(**batch).logits, learner.model(**batch).logits)


def test_merged_models_equal_one_taught_all_rows(tmp_path):
    base = teach(attached())
    ours, theirs, joint = (reloaded(base, tmp_path / name) for name in ("ours", "theirs", "joint"))
    for learner, name, seed in [(ours, "x", 1), (theirs, "y", 2), (joint, "x", 1), (joint, "y", 2)]:
        teach(learner.model, [name] * 12, learner, seed)
    ours.merge(theirs, base)
    ours.solve()
    batch = batch_for(base.model)
    assert_close(ours.model(**batch).logits, joint.model(**batch).logits, atol=1e-2, rtol=0)
    with pytest.raises(IncrementalError, match="same encoder"):
        ours.merge(teach(attached(seed=1)))


def test_a_trained_head_never_starts_afresh_in_silence():
    learner = teach(attached())
    with pytest.raises(CheckpointError, match="only the head"):
        SSFNLearner(learner.model)
    with pytest.raises(CheckpointError, match="incomplete"):
        SSFNLearner(learner.model, learner.tensors(), {})
    other = teach(attached(), ["x", "y"] * 6)
    with pytest.raises(CheckpointError, match="disagree on the labels"):
        SSFNLearner(learner.model, other.tensors(), other.metadata())


def test_loss_is_reported_for_labelled_rows():
    model = attached()
    with pytest.raises(IncrementalError, match="learned nothing"):
        model(**batch_for(model))
    teach(model)
    labels = torch.tensor([model.config.label2id[name] for name in NAMES])
    output = model(**batch_for(model), labels=labels)
    assert_close(output.loss, -output.logits.log_softmax(1)[range(12), labels].mean())


def test_an_untaught_head_can_be_saved_as_a_base_and_merged_from(tmp_path):
    attached("wav2vec2").save_pretrained(tmp_path)
    ours, theirs, base = (SSFNLearner(hf.AutoModel.from_pretrained(tmp_path)) for _ in range(3))
    theirs.model.encoder.masked_spec_embed.data += 1
    teach(ours.model, NAMES, ours)
    teach(theirs.model, ["d"] * 12, theirs, seed=1)
    ours.merge(theirs, base)
    ours.solve()
    assert list(ours.model.config.label2id) == ["a", "b", "c", "d"]
