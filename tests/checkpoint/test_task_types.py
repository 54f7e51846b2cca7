"""What each task type writes passes the checks that a stranger's state gets, and has a card."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

from hf_incremental.checkpoint.locate import attached, find_state
from hf_incremental.hub.card import model_card
from hf_incremental.hub.upload import Upload
from tests import tiny

ROWS = tiny.rows(tiny.FIRST, 8)
TARGETS = {
    "multi-label": lambda row: {"label": [row["label"]]},
    "regression": lambda row: {"label": len(row["text"]) / 40},
    "token-classification": lambda row: {
        "tokens": row["text"].split(),
        "label": [row["label"]] * len(row["text"].split()),
    },
}


def language_model():
    """Its biases make it count as pretrained."""
    model = AutoModelForCausalLM.from_config(tiny.config("gpt2"))
    torch.nn.init.normal_(model.transformer.ln_f.bias, std=0.1)
    return model


def model_and_rows(task):
    if task == "causal-lm":
        return language_model(), ROWS.remove_columns("label")
    rows = ROWS.map(lambda row: {f"new {key}": value for key, value in TARGETS[task](row).items()}).remove_columns(
        "label"
    )
    rows = rows.rename_columns({name: name[4:] for name in rows.column_names if name.startswith("new ")})
    if task == "token-classification":
        return AutoModelForTokenClassification.from_config(tiny.config()), rows.remove_columns("text")
    if task == "regression":
        return tiny.classifier(num_labels=1), rows
    return tiny.classifier(problem_type="multi_label_classification"), rows


@pytest.mark.parametrize("task", [*TARGETS, "causal-lm"])
def test_a_state_is_read_back_and_described(make_trainer, tmp_path, task):
    model, rows = model_and_rows(task)
    trainer = make_trainer(model, rows)
    trainer.train()
    trainer.save_model()
    state = find_state(type(model).from_pretrained(tmp_path / "run"))
    assert (state.task, state.id) == (task, attached(model).id)
    assert state.replay.to_list() == attached(model).replay.to_list()
    assert f"Task type: `{task}`" in model_card(Upload(tmp_path / "run"), "team/model", [], {}, "task-1")
