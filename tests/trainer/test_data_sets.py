"""Every form of the same rows gives the same model, whichever form the earlier task had."""

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorWithPadding, default_data_collator

from hf_incremental import DataError, IncrementalTrainer
from hf_incremental.checkpoint.locate import attached
from hf_incremental.data import DatasetInputs
from tests import tiny
from tests.tiny import FIRST, SECOND
from tests.trainer.test_task_types import image_model, pictures


class TorchRows(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, position):
        return self.items[position]


def transform(batch):
    return {**tiny.tokenizer()(batch["text"]), "labels": batch["label"]}


def collate_pairs(pairs):
    texts, labels = zip(*pairs, strict=True)
    return {**tiny.tokenizer()(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


def ids(rows):
    return [3 + SECOND.index(label) for label in rows["label"]]


FORMS = {
    "other text column": lambda rows: (rows.rename_column("text", "message"), {}),
    "tokenized": lambda rows: (tiny.tokenized(rows).add_column("note", ["private"] * len(rows)), {}),
    "torch format": lambda rows: (tiny.tokenized(rows).class_encode_column("label").with_format("torch"), {}),
    "with segments": lambda rows: (tiny.tokenized(rows, return_token_type_ids=True), {}),
    "fixed length": lambda rows: (
        tiny.tokenized(rows, padding="max_length", max_length=30),
        {"data_collator": default_data_collator},
    ),
    "collator only": lambda rows: (
        tiny.tokenized(rows),
        {"processing_class": None, "data_collator": DataCollatorWithPadding(tiny.tokenizer())},
    ),
    "transform": lambda rows: (rows.with_transform(transform), {}),
    "transform of a ClassLabel": lambda rows: (rows.class_encode_column("label").with_transform(transform), {}),
    "torch dictionaries": lambda rows: (TorchRows(tiny.tokenized(rows).to_list()), {}),
    "torch pairs": lambda rows: (
        TorchRows(list(zip(rows["text"], ids(rows), strict=True))),
        {"data_collator": collate_pairs},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_data_set(make_trainer, first_task, form):
    raw, other = tiny.load(first_task), tiny.load(first_task)
    rows, extra = FORMS[form](tiny.rows(SECOND))
    make_trainer(raw, tiny.rows(SECOND), optim="sgd").train()
    make_trainer(other, rows, trainer_kwargs=extra, optim="sgd").train()
    test = tiny.rows(FIRST + SECOND, seed=1)
    torch.testing.assert_close(tiny.logits(other, test), tiny.logits(raw, test), atol=0.05, rtol=0)
    assert attached(other).replay["input_ids"][:] == attached(raw).replay["input_ids"][:]
    assert "note" not in attached(other).replay.column_names
    make_trainer(other, tiny.rows(tiny.THIRD)).train()
    assert tiny.accuracy(other, FIRST + tiny.THIRD) > 0.9


def test_a_collator_that_tokenizes_gets_the_raw_rows(make_trainer, first_task):
    def collate(items):
        return tiny.tokenizer()([item["a"] + " " + item["b"] for item in items], padding=True, return_tensors="pt")

    rows = tiny.rows(SECOND).rename_column("text", "a").add_column("b", ["the"] * 60)
    model = tiny.load(first_task)
    make_trainer(model, rows, trainer_kwargs={"data_collator": collate}, remove_unused_columns=False).train()
    assert tiny.accuracy(model, FIRST + SECOND) > 0.9


def test_sentence_pairs_are_stored_as_pairs(make_trainer):
    rows = tiny.rows(FIRST).add_column("text_pair", ["of the"] * 90)
    tokenizer = tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    trainer = make_trainer(tiny.classifier(), rows, trainer_kwargs={"processing_class": tokenizer})
    trainer.train()
    row = attached(trainer.model).replay[0]
    assert (row["text_pair"], row["token_type_ids"][-4:]) == ("of the", [0, 1, 1, 1])


def test_long_texts_are_cut_and_counted(make_trainer, first_task, caplog):
    rows = tiny.rows(SECOND).add_item({"text": "druma " * 100, "label": "drum"})
    make_trainer(tiny.load(first_task), rows).train()
    assert "cut there: 1." in caplog.text


def test_one_row_a_label(make_trainer):
    rows = Dataset.from_dict({"text": ["applea appleb", "boata boatb"], "label": ["apple", "boat"]})
    model = tiny.classifier()
    make_trainer(model, rows).train()
    assert tiny.logits(model, rows).argmax(1).tolist() == [0, 1]


def test_prediction_needs_no_labels_and_marks_unknown_ones(make_trainer, first_task):
    trainer = make_trainer(tiny.load(first_task), None)
    rows = tiny.rows(["boat", "fern"], per_topic=2)
    assert trainer.predict(rows).label_ids.tolist() == [1, 1, -100, -100]
    assert trainer.predict(rows.remove_columns("label")).predictions.shape == (4, 3)


@pytest.mark.parametrize("names", [False, True])
def test_the_labels_that_a_collator_makes_are_the_ones_learned(make_trainer, names):
    rows = tiny.tokenized(tiny.rows(FIRST)).to_list()
    if not names:
        rows = [row | {"label": FIRST.index(row["label"]) + 1} for row in rows]

    def collate(items):
        labels = [FIRST.index(item["label"]) if names else item["label"] - 1 for item in items]
        inputs = tiny.tokenizer().pad({"input_ids": [item["input_ids"] for item in items]}, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(labels)}

    model = tiny.classifier(id2label=dict(enumerate(FIRST)))
    make_trainer(model, TorchRows(rows), trainer_kwargs={"data_collator": collate}).train()
    assert (model.config.num_labels, tiny.accuracy(model, FIRST) > 0.9) == (3, True)


def test_an_extra_column_reaches_a_custom_loss_and_is_not_stored(make_trainer, first_task):
    seen = set()

    class Weighted(IncrementalTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            seen.update(zip((inputs["labels"] >= 3).tolist(), inputs.pop("priority").tolist(), strict=True))
            return super().compute_loss(model, inputs, **kwargs)

    model, rows = tiny.load(first_task), tiny.tokenized(tiny.rows(SECOND)).add_column("priority", [2.0] * 60)
    make_trainer(model, rows, cls=Weighted, remove_unused_columns=False).train()
    assert seen == {(True, 2.0), (False, 1.0)}
    assert "priority" not in attached(model).replay.column_names


def test_rows_without_real_labels_can_be_predicted_and_are_not_measured(make_trainer, first_task):
    hidden = Dataset.from_dict({"text": ["boata", "druma"], "label": [-100, -100]})
    trainer = make_trainer(tiny.load(first_task), tiny.rows(SECOND), trainer_kwargs={"eval_dataset": hidden})
    trainer.train(None, None, None)
    assert (trainer.history[-1]["evaluation"], trainer.predict(hidden).label_ids) == ({}, None)


def test_integers_are_refused_where_names_are_other_numbers(make_trainer):
    def rows(*labels):
        return Dataset.from_dict({"text": [tiny.VOCABULARY[10 + i] for i in range(len(labels))], "label": list(labels)})

    model = tiny.classifier()
    make_trainer(model, rows(*map(str, range(12)))).train()
    make_trainer(model, rows(2, 12)).train()
    assert model.config.id2label == {index: str(index) for index in range(13)}
    model = tiny.classifier()
    make_trainer(model, rows("1", "2")).train()
    with pytest.raises(DataError, match="could be an id or a name"):
        make_trainer(model, rows(1, 2)).train()


def test_roberta_is_cut_at_its_real_length(make_trainer):
    trainer = make_trainer(tiny.classifier("roberta"), tiny.rows(FIRST).add_item({"text": "a " * 99, "label": "boat"}))
    trainer.train()
    assert trainer.history[0]["rows"] == 91


@pytest.mark.parametrize("form", ["numpy", "torch"])
def test_raw_images_in_an_array_format(form):
    (model, processor), rows = image_model("resnet"), pictures(["red", "green"])
    plain, formatted = (DatasetInputs(one, model, processor) for one in (rows, rows.with_format(form)))
    assert (formatted.identities, formatted.labels) == (plain.identities, plain.labels)


def test_evaluation_rows_that_are_all_trained_on_are_named(make_trainer, caplog):
    rows = tiny.rows(tiny.FIRST)
    make_trainer(tiny.classifier(), rows, trainer_kwargs={"eval_dataset": rows}).train()
    assert "All evaluation rows are also trained on" in caplog.text
