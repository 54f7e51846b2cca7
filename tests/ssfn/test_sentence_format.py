import json

import pytest
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import SentenceTransformer
from tokenizers import pre_tokenizers
from torch.testing import assert_close

from hf_incremental import CheckpointError, IncrementalError, Predictor, attach_ssfn_head, merge_models
from hf_incremental.data import DatasetInputs
from tests import tiny
from tests.cli.conftest import command, write  # noqa: F401
from tests.ssfn.sentence_models import MEAN, WIDTH, dense, pooling, write_encoder

TEXTS = ["applea", "the BoatB of cloudc", "my drumd " * 40, "of the eaglea is a boata"]
FLAGS = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token")
EVERY_MODE = {f"pooling_mode_{flag}": True for flag in FLAGS}
FORMATS = {
    "flags": ([pooling(**EVERY_MODE)], {}),
    "listed modes": ([pooling(pooling_mode=["weightedmean", "cls", "mean"])], {"max_seq_length": 6}),
    "layers": (
        [
            MEAN,
            ("Normalize", {}),
            dense(WIDTH, 20),
            ("Dropout", {"dropout": 0.5}),
            ("LayerNorm", {"dimension": 20}),
            dense(20, 12, "linear.Identity", bias=False),
        ],
        {"general": {"truncate_dim": 8}},
    ),
    "prompt": ([MEAN], {"prompt": "my a ", "max_seq_length": 7, "do_lower_case": True}),
    "unpooled prompt": ([pooling(**EVERY_MODE, include_prompt=False)], {"prompt": "my a "}),
}


def attached(folder):
    return attach_ssfn_head(hf.AutoModel.from_pretrained(folder), width=32)


def assert_embeds_as_the_library(model, batch, folder, rows=TEXTS):
    expected = SentenceTransformer(str(folder), device="cpu").encode(rows, convert_to_tensor=True)
    found = model.features(**batch)[:, -expected.shape[1] :]
    assert_close(*(torch.nn.functional.normalize(one) for one in (found, expected)))


def raw_batch(model, tokenizer):
    return DatasetInputs([{"text": text} for text in TEXTS], model, tokenizer).batch(range(len(TEXTS)))


@pytest.mark.parametrize("name", FORMATS)
def test_the_embedding_is_the_library_s_also_after_reloading(tmp_path, name):
    modules, settings = FORMATS[name]
    folder = write_encoder(tmp_path / "encoder", *modules, **settings)
    attached(folder).save_pretrained(tmp_path / "saved")
    model = hf.AutoModel.from_pretrained(tmp_path / "saved")
    assert_embeds_as_the_library(model, raw_batch(model, tiny.tokenizer()), folder)
    # As `pipeline` tokenizes, with neither the prompt nor a limit.
    texts = [text.lower() for text in TEXTS]
    plain = tiny.tokenizer(padding_side="left")(texts, padding=True, return_tensors="pt", return_token_type_ids=True)
    assert_embeds_as_the_library(model, plain, folder, texts)


def test_the_declared_length_overrides_the_tokenizer_s_unless_the_user_lowers_that(tmp_path):
    model = attached(write_encoder(tmp_path, tokenizer=tiny.tokenizer(model_max_length=8), max_seq_length=12))
    for own, expected in [(8, 12), (20, 12), (5, 5)]:
        assert raw_batch(model, tiny.tokenizer(model_max_length=own))["input_ids"].shape[1] == expected


@pytest.mark.parametrize("prompt", ["the ", "of th"])
def test_a_prompt_is_tokenized_together_with_its_text(tmp_path, prompt):
    merges = [("Ġ", "a"), ("h", "a")]
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ha"]
    tokenizer = hf.RobertaTokenizer(vocab={token: id for id, token in enumerate(tokens)}, merges=merges)
    write_encoder(tmp_path, prompt=prompt, tokenizer=tokenizer, kind="roberta", max_seq_length=30)
    assert_embeds_as_the_library(model := attached(tmp_path), raw_batch(model, tokenizer), tmp_path)


def test_the_checkpoint_and_its_export_keep_the_format(tmp_path, command, write):  # noqa: F811
    pytest.importorskip("torch", minversion="2.13")
    modules = pooling(**EVERY_MODE, include_prompt=False), dense(5 * WIDTH, 20)
    folder = write_encoder(tmp_path / "encoder", *modules, prompt="my a ", max_seq_length=9, do_lower_case=True)
    model, served = tmp_path / "model", tmp_path / "served"
    for start, topics in ((folder, tiny.FIRST), (model, tiny.SECOND)):
        rows = write("rows.csv", tiny.rows(topics))
        result = command("learn", "--model", start, "--train", rows, "--output", model, "--ssfn-width", 32)
        assert result.status == 0 and "cannot be read" not in result.err
    assert command("export", "--model", model, "--output", served).status == 0
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, normalize_embeddings=True)
    for place in (model, served):
        found = Predictor(place).runtime.run([{"text": text} for text in TEXTS])
        assert_close(torch.stack(list(map(torch.tensor, found.features)))[:, -20:] / 1.5, torch.tensor(expected))
        assert found.truncated == [False, False, True, True]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", "pickled weights are never opened"),
        ("1_Pooling/config.json", "1_Pooling/other.json", "lacks 1_Pooling/config.json"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "the activation mine.Tanh"),
        ("2_Dense/config.json", {"out_features": 9}, "size mismatch"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "does not work on the sentence"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "the module .*LSTM"),
        ("modules.json", {"path": "../other"}, "not one of its own folders"),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_a_pooling_is_named(tmp_path, file, change, cause):
    path = write_encoder(tmp_path, MEAN, dense(WIDTH, 8)) / file
    if isinstance(change, str):
        path.rename(tmp_path / change)
    else:
        content = json.loads(path.read_text())
        (content[-1] if isinstance(content, list) else content).update(change)
        path.write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=cause):
        attached(tmp_path)
    assert not attach_ssfn_head(hf.AutoModel.from_pretrained(tmp_path), pooling="cls").config.projection


def test_heads_with_different_prompts_do_not_merge(tmp_path, make_trainer):
    models = [attached(write_encoder(tmp_path / prompt, prompt=f"{prompt} ")) for prompt in ("my", "the")]
    for model, topics in zip(models, (tiny.FIRST, tiny.SECOND), strict=True):
        make_trainer(model, tiny.rows(topics, 5)).train()
    with pytest.raises(IncrementalError, match="text format"):
        merge_models(*models)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_model_of_images_and_texts_learns_an_image_folder(tmp_path, command, kind):  # noqa: F811
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    towers = {"text_config": sizes | {"vocab_size": 20}, "vision_config": sizes | {"image_size": 16, "patch_size": 8}}
    both = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, projection_dim=16, **towers)).eval()
    both.save_pretrained(tmp_path / "both")
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path / "both")
    for channel, label in enumerate(labels := ["red", "green", "blue"]):
        (tmp_path / "images" / label).mkdir(parents=True)
        for shade in range(150, 250, 20):
            colour = tuple(shade * (at == channel) for at in range(3))
            Image.new("RGB", (20, 24), colour).save(tmp_path / "images" / label / f"{shade}.png")
    flags = "--train", tmp_path / "images", "--output", tmp_path / "model", "--ssfn-width", 32
    assert (result := command("learn", "--model", tmp_path / "both", *flags)).status == 0, result.err
    predictor, images = Predictor(tmp_path / "model"), [Image.new("RGB", (30, 30), label) for label in labels]
    assert [row["label"] for row in predictor(images)] == labels
    batch = processor(images, return_tensors="pt")
    expected = torch.nn.functional.normalize(both.get_image_features(**batch).pooler_output)
    assert_close(predictor.runtime.model.features(**batch)[:, -16:] / 1.5, expected)
