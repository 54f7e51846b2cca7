"""The SSFN head through `IncrementalTrainer`."""

import copy

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from transformers import AutoModel

from hf_incremental import IncrementalError, attach_ssfn_head, forget_rows, merge_models, rename_label
from hf_incremental.checkpoint.locate import attached
from hf_incremental.ssfn import precision
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD

TEST = tiny.rows(FIRST + SECOND + THIRD, per_topic=5, seed=9)


@pytest.fixture
def teach(make_trainer):
    def run(*tasks, start=None, config=None):
        torch.manual_seed(0)
        model = copy.deepcopy(start) or attach_ssfn_head(AutoModel.from_config(tiny.config()), width=64)
        for rows in tasks:
            make_trainer(model, rows, config).train()
        return model

    return run


def assert_same_model(first, second):
    assert first.config.label2id.keys() == second.config.label2id.keys()
    columns = [second.config.label2id[label] for label in first.config.label2id]
    torch.testing.assert_close(
        tiny.logits(first, TEST).softmax(1), tiny.logits(second, TEST)[:, columns].softmax(1), atol=1e-3, rtol=0
    )


def test_tasks_across_a_save_give_the_model_of_all_rows(teach, make_trainer, tmp_path):
    trainer = make_trainer(teach(tiny.rows(SECOND)), None)
    trainer.save_model(tmp_path / "one")
    model = teach(tiny.tokenized(tiny.rows(FIRST)), start=tiny.load(tmp_path / "one"))
    assert list(model.config.id2label.values()) == SECOND + FIRST
    assert sorted(path.name for path in (tmp_path / "one" / "incremental").iterdir()) == [
        "ledger.parquet",
        "manifest.json",
        "statistics.safetensors",
    ]
    assert_same_model(model, teach(concatenate_datasets([tiny.rows(FIRST), tiny.rows(SECOND)]).shuffle(seed=0)))
    assert tiny.accuracy(model, FIRST + SECOND) > 0.95


def test_the_same_rows_twice_change_nothing_in_any_order_and_form(teach, make_trainer, caplog):
    model = teach(tiny.rows(FIRST), tiny.rows(SECOND))
    before, again = tiny.weights(model), tiny.tokenized(tiny.rows(FIRST).shuffle(seed=1))
    (trainer := make_trainer(model, again)).train()
    assert "already learned" in caplog.text and len(trainer.history) == 2
    assert tiny.same_weights(before, tiny.weights(model))
    make_trainer(model, again, {"allow_repeat": True}).train()
    assert not tiny.same_weights(before, tiny.weights(model))


def test_integer_labels_keep_their_ids_in_any_order(teach):
    def numbered(topics):
        rows = tiny.rows(topics)
        return Dataset.from_dict(
            {"text": rows["text"][:], "label": [(FIRST + SECOND).index(name) for name in rows["label"]]}
        )

    model = teach(numbered(SECOND), numbered(FIRST))
    rows = numbered(FIRST + SECOND)
    assert (tiny.logits(model, rows).argmax(1) == torch.tensor(rows["label"][:])).float().mean() > 0.95


@pytest.mark.parametrize("form", ["names", "ids", "vector"])
def test_multi_label_rows(teach, make_trainer, form):
    lists = [[0], [1], [0, 1], [2], [1, 2]] * 12
    words = [
        [tiny.WORDS[FIRST[i]][(row + shift) % 4] for i in ids for shift in (0, 1)] for row, ids in enumerate(lists)
    ]
    vectors = [[float(index in ids) for index in range(3)] for ids in lists]
    labels = {"names": [[FIRST[index] for index in ids] for ids in lists], "ids": lists, "vector": vectors}[form]
    rows = Dataset.from_dict({"text": [" ".join(row) for row in words], "label": labels})
    output = make_trainer(teach(rows), None).predict(rows)
    assert output.label_ids.tolist() == vectors
    assert ((output.predictions > 0) == output.label_ids).all()


def test_regression_rows(teach, make_trainer):
    def scored(seed):
        rows = tiny.rows(FIRST, seed=seed)
        return Dataset.from_dict(
            {"text": rows["text"][:], "label": [10.0 * FIRST.index(name) for name in rows["label"]]}
        )

    assert (
        make_trainer(teach(scored(0)), None).evaluate(scored(1))["eval_loss"]
        < 0.2 * torch.tensor(scored(1)["label"][:]).var()
    )


def test_the_papers_update_grows_between_tasks(teach, make_trainer, tmp_path):
    make_trainer(teach(tiny.rows(FIRST), config={"ssfn_update": "lwf", "ssfn_layers": 1}), None).save_model(tmp_path)
    model = teach(tiny.rows(SECOND), start=tiny.load(tmp_path), config={"ssfn_layers": 3})
    assert (model.settings.update, model.settings.num_layers) == ("lwf", 3)
    assert tiny.accuracy(model, SECOND) > 0.9


def test_merging_counts_the_base_once(teach):
    base = teach(tiny.rows(FIRST))
    left, right = teach(tiny.rows(SECOND), start=base), teach(tiny.rows([*THIRD, "boat"]), start=base)
    with pytest.raises(IncrementalError, match="count twice"):
        merge_models(left, [right])
    with pytest.raises(IncrementalError, match="did not continue"):
        merge_models(left, [right], base=teach(tiny.rows(SECOND)))
    merge_models(left, [right], base)
    assert_same_model(left, teach(tiny.rows(SECOND), tiny.rows([*THIRD, "boat"]), start=base))
    assert tiny.same_weights(tiny.weights(teach(tiny.rows([*THIRD, "boat"]), start=left)), tiny.weights(left))


def test_forgotten_rows_leave_the_model_that_never_had_them(teach):
    rows = concatenate_datasets([tiny.rows(FIRST), tiny.rows(SECOND)])
    gone, kept = rows.select(range(80, 120)), rows.select([*range(80), *range(120, 150)])
    model = teach(rows)
    assert [forget_rows(model, gone, tiny.tokenizer()) for _ in range(2)] == [40, 0]
    assert_same_model(model, teach(kept))
    assert_same_model(teach(gone, start=model), teach(rows))


def test_settings_of_the_other_method_are_pointed_out(teach, caplog):
    teach(tiny.rows(FIRST), config={"replay": "none", "replay_per_label": 5})
    assert "have no effect: replay_per_label." in caplog.text


def test_rows_leave_in_the_precision_that_they_came_in(teach, make_trainer):
    model = teach()
    make_trainer(model, tiny.rows(FIRST), bf16=True).train()
    make_trainer(model, tiny.rows(SECOND)).train()
    forget_rows(model, tiny.rows(FIRST), tiny.tokenizer())
    torch.testing.assert_close(tiny.logits(model, TEST), tiny.logits(teach(tiny.rows(SECOND)), TEST), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("is_large", "config", "noise", "expected"),
    [(True, {}, 0, True), (False, {}, 0, False), (True, {"auto_bf16": False}, 0, False), (True, {}, 1, False)],
)
def test_a_large_task_runs_in_bfloat16_if_its_features_agree(teach, monkeypatch, is_large, config, noise, expected):
    exact, model, precisions = teach(tiny.rows(FIRST)), teach(), []
    monkeypatch.setattr(precision, "bfloat16_is_native", lambda: True)
    if is_large:
        monkeypatch.setattr(precision, "_LEAST_WORK", 0)

    def disturb(module, inputs, output):
        precisions.append(torch.is_autocast_enabled("cpu"))
        return output + noise * precisions[-1] * torch.randn_like(output)

    model.encoder.embeddings.register_forward_hook(disturb)
    model = teach(tiny.rows(FIRST), start=model, config=config)
    assert precisions[-1] is attached(model).tasks[-1]["bfloat16"] is expected
    assert torch.equal(model.ssfn_head.weight, exact.ssfn_head.weight) != expected
    assert tiny.accuracy(model, FIRST) > 0.95


def test_rows_that_came_twice_leave_in_the_precision_of_the_second_time(teach, make_trainer):
    model, rows = teach(tiny.rows(SECOND)), tiny.rows(FIRST)
    for bf16 in (True, False):
        make_trainer(model, rows, bf16=bf16).train()
        forget_rows(model, rows, tiny.tokenizer())
    torch.testing.assert_close(tiny.logits(model, TEST), tiny.logits(teach(tiny.rows(SECOND)), TEST), atol=0.05, rtol=0)


def test_no_row_is_padded_in_bfloat16(teach, make_trainer):
    model, masks = teach(), []
    model.encoder.register_forward_pre_hook(
        lambda _, __, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    make_trainer(model, tiny.rows(FIRST), bf16=True).train()
    forget_rows(model, tiny.rows(FIRST).select(range(0, 90, 2)), tiny.tokenizer())
    assert len({mask.shape[1] for mask in masks}) > 1 and all(mask.all() for mask in masks)


def test_a_launchers_precision_does_not_reach_the_features(teach, make_trainer, monkeypatch):
    exact, trainer = teach(tiny.rows(FIRST)), make_trainer(teach(), tiny.rows(FIRST))
    monkeypatch.setattr(trainer.accelerator, "autocast", lambda: torch.autocast("cpu", torch.bfloat16))
    trainer.train()
    assert torch.equal(trainer.model.ssfn_head.weight, exact.ssfn_head.weight)


def test_a_label_renamed_on_one_side_stops_a_merge(teach):
    base = teach(tiny.rows(FIRST))
    left = teach(start=base)
    rename_label(left, "apple", "pear")
    with pytest.raises(IncrementalError, match="renamed the base's label 'apple'"):
        merge_models(left, [teach(tiny.rows(["apple"], seed=1), start=base)], base)
