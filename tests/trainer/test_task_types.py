"""Each task type learns two tasks, and forgets less of the first than under a stock `Trainer`."""

import copy
import io
import random
import sys
import zipfile

import numpy as np
import pytest
import soundfile
import torch
import transformers
from datasets import Audio, ClassLabel, Dataset, Image, IterableDataset, List
from PIL import Image as Picture
from transformers import AutoConfig, DataCollatorForTokenClassification, Trainer

from hf_incremental import DataError, add_labels
from hf_incremental.checkpoint.locate import attached
from hf_incremental.data import Inference
from hf_incremental.tasks import task_type
from tests import tiny
from tests.tiny import FIRST, SECOND, WORDS


def metrics_of(model, rows, processor=None):
    found = task_type(model).encode(rows, processor or tiny.tokenizer())
    return found.task_type.measure(found.predictions(Inference(model)), found.targets)


def as_stock(model, rows, processor=None):
    """Model inputs and label ids, as a stock `Trainer` needs them."""
    found = task_type(model).encode(rows, processor or tiny.tokenizer())
    batches = (found.batch([row]) for row in range(len(found)))
    return [{key: value[0].tolist() for key, value in batch.items() if key != "attention_mask"} for batch in batches]


@pytest.fixture
def two_tasks(make_trainer, tmp_path):
    """Returns our model and the stock one, both continued from our checkpoint of the first task."""

    def run(model, first, second, processor=None, collator=None, config=None, **args):
        options = {"processing_class": processor or tiny.tokenizer()}
        trainer = make_trainer(model, first, trainer_kwargs=options, **args)
        trainer.train()
        trainer.save_model(tmp_path / "first")
        ours = type(model).from_pretrained(tmp_path / "first")
        stock = copy.deepcopy(ours)
        make_trainer(ours, second, config, trainer_kwargs=options, **args).train()
        add_labels(stock, list(ours.config.id2label.values()))
        options = {"data_collator": collator, "processing_class": None if processor else tiny.tokenizer()}
        make_trainer(stock, as_stock(stock, second, processor), cls=Trainer, trainer_kwargs=options, **args).train()
        return ours, stock

    return run


def with_two_topics(topics, seed=0):
    chance = random.Random(seed)
    labels = [sorted(chance.sample(topics, chance.randint(1, 2))) for _ in range(80)]
    texts = [" ".join(word for topic in row for word in chance.choices(WORDS[topic], k=3)) for row in labels]
    return Dataset.from_dict({"text": texts, "label": labels})


def test_multi_label(two_tasks):
    model = tiny.classifier(problem_type="multi_label_classification")
    ours, stock = two_tasks(model, with_two_topics(FIRST), with_two_topics(SECOND), num_train_epochs=12)
    old, new = with_two_topics(FIRST, 1), with_two_topics(SECOND, 1)
    assert metrics_of(ours, old)["f1"] > max(0.9, metrics_of(stock, old)["f1"] + 0.2)
    assert metrics_of(ours, new)["f1"] > 0.9


def test_multi_label_keeps_old_labels_of_which_it_has_no_rows(make_trainer):
    model = tiny.classifier(problem_type="multi_label_classification")
    make_trainer(model, with_two_topics(FIRST), num_train_epochs=4).train()
    mixed = with_two_topics(["apple", "drum"])
    new = mixed.map(lambda row: {"label": [label for label in row["label"] if label == "drum"]})
    make_trainer(model, new, {"replay": "none"}, num_train_epochs=4).train()
    assert metrics_of(model, Dataset.from_dict({"text": ["applea applec appleb"], "label": [["apple"]]}))["f1"] == 1


def scored(topics, seed=0):
    rows, values = tiny.rows(topics, seed=seed), dict(zip(FIRST + SECOND, [-2.0, 0.0, 2.0, 4.0, 3.0], strict=True))
    return Dataset.from_dict({"text": rows["text"][:], "label": [values[label] for label in rows["label"]]})


@pytest.mark.parametrize(("config", "share"), [({"replay_rows": 20}, 0.25), ({"replay": "none"}, 0.6)])
def test_regression(two_tasks, config, share):
    ours, stock = two_tasks(
        tiny.classifier(num_labels=1), scored(FIRST), scored(SECOND), config=config, num_train_epochs=5
    )
    assert metrics_of(ours, scored(FIRST, 1))["loss"] < metrics_of(stock, scored(FIRST, 1))["loss"] * share
    assert metrics_of(ours, scored(SECOND, 1))["loss"] < 0.5
    assert len(attached(ours).replay or ()) == config.get("replay_rows", 0)


def paired(topics, seed=0):
    rows = tiny.rows(topics, seed=seed)
    return rows.rename_column("text", "sentence2").add_column("sentence1", ["the a"] * len(rows))


def test_sentence_pairs(two_tasks):
    ours, stock = two_tasks(tiny.classifier(), paired(FIRST), paired(SECOND), num_train_epochs=6)
    assert metrics_of(ours, paired(FIRST, 1))["accuracy"] > metrics_of(stock, paired(FIRST, 1))["accuracy"] + 0.2


def tagged(types, seed=0):
    """Sentences hold entities of all types, and only those of `types` are tagged."""
    chance, tokens, tags = random.Random(seed), [], []
    for _ in range(100):
        topics = chance.sample(FIRST + SECOND, 2)
        tokens.append(
            [word for topic in topics for word in (*chance.sample(WORDS[topic], 1), *chance.sample(tiny.FILLERS, 2))]
        )
        tags.append([tag for topic in topics for tag in (f"B-{topic}" if topic in types else "O", "O", "O")])
    return Dataset.from_dict({"tokens": tokens, "ner_tags": tags})


@pytest.mark.parametrize("config", [{}, {"replay": "none"}])
def test_a_tagger_keeps_entities_that_new_rows_call_outside(two_tasks, config):
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config())
    collator = DataCollatorForTokenClassification(tiny.tokenizer())
    ours, stock = two_tasks(
        model, tagged(FIRST), tagged(SECOND, 1), collator=collator, config=config, num_train_epochs=6
    )
    everything = tagged(FIRST + SECOND, 2)
    assert metrics_of(ours, everything)["f1"] > max(0.95, metrics_of(stock, everything)["f1"] + 0.2)


def test_a_tagger_takes_tokenized_rows_with_ids_and_padding(make_trainer):
    names = ["O", *(f"B-{topic}" for topic in FIRST + SECOND)]
    # Dropout draws differently in each build of torch.
    config = tiny.config(id2label=dict(enumerate(names)), hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.AutoModelForTokenClassification.from_config(config)
    collator = DataCollatorForTokenClassification(tiny.tokenizer(), padding="max_length", max_length=12)
    for types in (FIRST, SECOND):
        rows = Dataset.from_dict(dict(collator(as_stock(model, tagged(types, len(types))))))
        make_trainer(model, rows, trainer_kwargs={"data_collator": collator}, num_train_epochs=6).train()
    assert metrics_of(model, tagged(FIRST + SECOND, 2))["f1"] > 0.95


def pictures(colours, seed=0):
    chance, labels = np.random.default_rng(seed), [colour for colour in colours for _ in range(16)]
    rgb = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200), "grey": (100, 100, 100)}
    images = [
        Picture.fromarray((chance.integers(0, 50, (16, 16, 3)) + rgb[label]).astype(np.uint8)) for label in labels
    ]
    return Dataset.from_dict({"image": images, "label": labels}).cast_column("image", Image())


def image_model(kind):
    sizes = {
        "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"},
        "vit": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
    }
    config = AutoConfig.for_model(kind, image_size=16, patch_size=8, **sizes[kind])
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    return transformers.AutoModelForImageClassification.from_config(config), processor


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_images(two_tasks, kind):
    (model, processor), old, new = image_model(kind), ["red", "green"], ["blue", "grey"]
    ours, stock = two_tasks(model, pictures(old), pictures(new), processor, num_train_epochs=10, learning_rate=1e-2)
    assert metrics_of(ours, pictures(old + new, 1), processor)["accuracy"] > 0.95
    assert metrics_of(stock, pictures(old, 1), processor)["accuracy"] < 0.9
    stored = attached(ours).replay
    assert "pixel_values" not in stored.column_names
    assert Picture.open(io.BytesIO(stored[0]["image"])).size == (16, 16)


def test_stored_images_go_through_the_data_sets_own_transform(make_trainer):
    model, seen = image_model("vit")[0], []

    def transform(rows):
        seen.extend(np.asarray(image).tobytes() for image in rows["image"])
        values = [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in rows["image"]]
        return {"pixel_values": values, "label": rows["label"]}

    for colours in (["red", "green"], ["blue", "grey"]):
        seen.clear()
        make_trainer(
            model, pictures(colours).with_transform(transform), trainer_kwargs={"processing_class": None}
        ).train()
    assert len(set(seen)) == 32 + 20
    assert "pixel_values" not in attached(model).replay.column_names


def test_batch_norm_statistics_do_not_undo_a_shutoff(make_trainer):
    model, processor = image_model("resnet")
    options = {"processing_class": processor}
    make_trainer(model, pictures(["red", "green"]), trainer_kwargs=options).train()
    before = {name: values.clone() for name, values in model.named_buffers()}
    config = {"protect": "shutoff", "shutoff_mode": "hard", "realign_head": False}
    make_trainer(model, pictures(["blue", "grey"]), config, trainer_kwargs=options).train()
    assert any(values.any() for name, values in before.items() if "mean" in name)
    assert tiny.same_weights(before, dict(model.named_buffers()))


def tones(pitches, seed=0):
    chance, cells = np.random.default_rng(seed), []
    for pitch in pitches * 12:
        time = np.arange(chance.integers(700, 900)) / 16000
        soundfile.write(
            file := io.BytesIO(), np.sin(2 * np.pi * pitch * time + chance.random()) / 2, 16000, format="WAV"
        )
        cells.append({"bytes": file.getvalue(), "path": None})
    rows = Dataset.from_dict({"audio": cells, "label": [f"{pitch} Hz" for pitch in pitches * 12]})
    return rows.cast_column("audio", Audio(decode=False))


def audio_model():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {"conv_dim": [16], "conv_kernel": [40], "conv_stride": [20], "num_conv_pos_embedding_groups": 2}
    config = AutoConfig.for_model(
        "wav2vec2", mask_time_prob=0, layerdrop=0, feat_extract_norm="layer", **sizes, **convolutions
    )
    return transformers.AutoModelForAudioClassification.from_config(config), transformers.Wav2Vec2FeatureExtractor()


@pytest.mark.parametrize("source", ["table", "generator", "archive"])
def test_streamed_audio_needs_no_other_decoder(make_trainer, tmp_path, monkeypatch, source):
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    rows = tones([300, 1200])
    items, features = rows.to_list(), rows.cast_column("audio", Audio()).features
    if source == "archive":
        with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
            for number, item in enumerate(items):
                archive.writestr(f"{number}.wav", item["audio"]["bytes"])
                item["audio"] = f"zip://{number}.wav::{archive.filename}"
    stream = IterableDataset.from_generator(lambda: iter(items), features)
    (listed, processor), streamed = audio_model(), audio_model()[0]
    streamed.load_state_dict(listed.state_dict())
    for model, data in (
        (listed, rows),
        (streamed, rows.cast(features).to_iterable_dataset() if source == "table" else stream),
    ):
        make_trainer(model, data, trainer_kwargs={"processing_class": processor}, max_steps=2).train()
    assert tiny.same_weights(tiny.weights(listed), tiny.weights(streamed))


def test_audio(make_trainer):
    model, processor = audio_model()
    options, old, new = {"processing_class": processor}, [300, 1200], [2500, 5000]
    make_trainer(model, tones(old), trainer_kwargs=options).train()
    stock = copy.deepcopy(model)
    make_trainer(model, tones(new), trainer_kwargs=options, num_train_epochs=25).train()
    add_labels(stock, list(model.config.id2label.values()))
    make_trainer(
        stock, as_stock(stock, tones(new), processor), cls=Trainer, trainer_kwargs=options, num_train_epochs=25
    ).train()
    assert metrics_of(model, tones(old + new, 1), processor)["accuracy"] > 0.9
    assert metrics_of(stock, tones(old, 1), processor)["accuracy"] < 0.7
    assert attached(model).replay[0]["audio"].startswith(b"RIFF")


def test_an_aligned_speech_model_trains_without_masks_and_keeps_their_settings(make_trainer):
    (plain, processor), masked = audio_model(), audio_model()[0]
    masked.load_state_dict(plain.state_dict())
    masked.config.update({"mask_feature_prob": 0.5, "mask_feature_length": 2, "layerdrop": 0.5})
    for model in (plain, masked):
        make_trainer(model, tones([300, 1200]), trainer_kwargs={"processing_class": processor}, max_steps=3).train()
    assert tiny.same_weights(tiny.weights(plain), tiny.weights(masked))
    assert masked.wav2vec2.config is masked.config
    assert (masked.config.apply_spec_augment, masked.config.layerdrop) == (True, 0.5)


def test_a_random_transform_is_not_taken_for_drift(make_trainer):
    model = image_model("vit")[0]

    def jittered(rows):
        values = [
            torch.tensor(np.array(image)).permute(2, 0, 1) / 255 + torch.randn(3, 1, 1) / 4 for image in rows["image"]
        ]
        return {"pixel_values": values, "label": rows["label"]}

    means = []
    for colours in (["red", "green"], ["blue", "grey"]):
        rows, options = pictures(colours).with_transform(jittered), {"processing_class": None}
        make_trainer(model, rows, {"replay": "none"}, trainer_kwargs=options, learning_rate=0).train()
        means.append(attached(model).statistics["means"][:2])
    torch.testing.assert_close(*means)


@pytest.fixture
def from_stock(make_trainer):
    """Two copies of a model that a stock `Trainer` has taught."""

    def run(model, rows, **options):
        make_trainer(model, as_stock(model, rows), cls=Trainer, trainer_kwargs=options, num_train_epochs=20).train()
        return model, copy.deepcopy(model)

    return run


def test_a_stock_regression_is_protected(from_stock, make_trainer):
    ours, stock = from_stock(tiny.classifier(num_labels=1), scored(FIRST))
    make_trainer(ours, scored(["drum"]), {"allow_forgetting": True}, num_train_epochs=8).train()
    make_trainer(stock, as_stock(stock, scored(["drum"])), cls=Trainer, num_train_epochs=8).train()
    assert metrics_of(ours, scored(FIRST, 1))["loss"] < metrics_of(stock, scored(FIRST, 1))["loss"] / 4


def test_a_stock_multi_label_model_does_not_give_new_labels_to_old_rows(from_stock, make_trainer):
    model = tiny.classifier(problem_type="multi_label_classification", id2label=dict(enumerate(FIRST)))
    ours = from_stock(model, with_two_topics(FIRST))[0]
    make_trainer(ours, with_two_topics(SECOND), {"allow_forgetting": True}, num_train_epochs=4).train()
    assert metrics_of(ours, with_two_topics(FIRST, 1))["f1"] > 0.85


def test_one_stray_tag_does_not_erase_its_type(from_stock, make_trainer, caplog):
    names = ["O", *(f"B-{topic}" for topic in FIRST)]
    config = tiny.config(id2label=dict(enumerate(names)), hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.AutoModelForTokenClassification.from_config(config)
    ours = from_stock(model, tagged(FIRST), data_collator=DataCollatorForTokenClassification(tiny.tokenizer()))[0]
    new = tagged(SECOND, 1).add_item({"tokens": ["applea", "the", "a"], "ner_tags": ["B-apple", "O", "O"]})
    make_trainer(ours, new, num_train_epochs=6).train()
    assert metrics_of(ours, tagged(FIRST + SECOND, 2))["f1"] > 0.95
    assert "tag 'apple' less often" in caplog.text


def test_sentences_tagged_anew_for_other_types_keep_their_stored_rows(make_trainer):
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config())
    for types in (FIRST, SECOND):
        make_trainer(model, tagged(types)).train()
    assert {f"B-{topic}" for topic in FIRST} <= {tag for tags in attached(model).replay["label"] for tag in tags}


def test_token_ids_take_their_names_from_the_words_class_label(make_trainer):
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config())
    for types in (FIRST, SECOND):
        rows = tagged(types).cast_column("ner_tags", List(ClassLabel(names=["O", *(f"B-{one}" for one in types)])))
        rows = rows.map(
            lambda row: {
                **tiny.tokenizer()(row["tokens"], is_split_into_words=True),
                "labels": [-100, *row["ner_tags"], -100],
            }
        )
        make_trainer(model, rows, num_train_epochs=6).train()
    assert metrics_of(model, tagged(FIRST + SECOND, 2))["f1"] > 0.95


def test_a_byte_level_tokenizer_sees_the_spaces_between_words():
    tokenizer = transformers.GPT2Tokenizer({"a": 0, "b": 1, "Ġ": 2, "<|endoftext|>": 3}, [], pad_token="<|endoftext|>")
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config())
    rows = task_type(model).inputs([{"tokens": ["ab", "b"]}], tokenizer)
    assert rows.batch([0])["input_ids"].tolist() == [tokenizer("ab b")["input_ids"]]


@pytest.mark.parametrize(
    ("labels", "message"), [([[1.0, 0.0]], "vectors of 2 labels"), ([[1, 0], [0, 1]], "ids or a vector")]
)
def test_vectors_that_could_be_misread_are_refused(make_trainer, labels, message):
    model = tiny.classifier(problem_type="multi_label_classification", num_labels=3)
    with pytest.raises(DataError, match=message):
        make_trainer(model, Dataset.from_dict({"text": ["druma"] * len(labels), "label": labels})).train()
