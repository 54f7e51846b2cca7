import html
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_incremental import rename_label
from hf_incremental.hub.card import as_text, model_card
from hf_incremental.hub.upload import Upload
from tests import tiny
from tests.checkpoint import stored
from tests.histories import history_of
from tests.tiny import FIRST

HOSTILE = [
    "<script>x</script>",
    "a|b",
    "`x` *y* [z](w)",
    "{{ 7 * 7 }}",
    "a\\|b",
    "<!-- hf_incremental: end -->",
    "$$x$$",
]


def card_of(repo):
    return ModelCard(repo.files()["README.md"].decode())


def test_the_card_describes_the_checkpoint(hub, learn, stock_model):
    files = {path.name: path.read_bytes() for path in stock_model.iterdir() if path.is_file()}
    hub.create("ann/base", private=False).commit(files)
    learn("ann/base", config={"allow_forgetting": True}).push_to_hub(
        license="mit", tags="mine", dataset_tags=["ann/rows"], model_name="unused"
    )
    card = card_of(hub.repos["ann/intents"])
    assert card.data.to_dict() == {
        "base_model": "ann/base",
        "library_name": "transformers",
        "pipeline_tag": "text-classification",
        "license": "mit",
        "datasets": ["ann/rows"],
        "tags": ["hf-incremental", "continual-learning", "mine"],
    }
    for expected in ("`apple`, `boat`, `cloud`, `drum`, `eagle`", "**included.**", "| `replay_per_label` | `10` |"):
        assert expected in card.text
    usage = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], usage)
    assert usage["predict"]("boata boatb boatc")[0]["label"] == "boat"


def test_the_card_gives_each_tasks_accuracy_and_the_forgetting(folder):
    upload = Upload(folder, hub_rows="none")
    upload.manifest["tasks"] = history_of([[0.9, 0.0], [0.7, 0.8]], replay_rows=5)
    upload.manifest["tasks"][1]["forgetting"] = {"measured": 0.2}
    card = model_card(upload, "ann/intents", [], {}, "task-2")
    for expected in ("| Task 1 | 90.0% | 70.0% |", "| Task 2 | 80.0% | 80.0% |", "- Forgetting: 20.0%", "| 20.0% |\n"):
        assert expected in card
    assert "left out of this upload" in card


@pytest.mark.parametrize("label", HOSTILE)
def test_markup_in_a_label_stays_text(label):
    inside = re.fullmatch(r"<code>((?:[\w ]|&#\d+;)*)</code>", as_text(label))[1]
    assert html.unescape(inside) == label


def test_labels_cannot_break_the_card(hub, make_trainer, folder):
    model = tiny.load(folder)
    for label, name in zip(FIRST, ["x\n\n<!-- hf_incremental: end -->\n# Title", *HOSTILE], strict=False):
        rename_label(model, label, name)
    trainer = make_trainer(model, None, hub_model_id="ann/intents")
    trainer.push_to_hub()
    trainer.push_to_hub()
    repo = hub.repos["ann/intents"]
    text = card_of(repo).text
    assert len(repo.commits) == 2 and "<script" not in text and "\n# Title" not in text
    assert next(line for line in text.split("\n") if line.startswith("| 1 |")).count("|") == 6


def test_edits_on_the_hub_survive(hub, pushed, learn):
    card = card_of(pushed)
    card.data.license, card.data.tags = "mit", ["mine"]
    card.text = "Before.\n\n" + card.text.replace("## Labels", "Inside.\n\n## Labels") + "\nAfter.\n"
    pushed.commit({"README.md": str(card).replace("\n", "\r\n").encode()})
    trainer = learn("ann/intents")
    for _ in range(2):
        trainer.push_to_hub()
        card = card_of(pushed)
        assert card.data.license == "mit" and "mine" in card.data.tags
        assert card.text.strip().startswith("Before.") and card.text.endswith("-->\n\nInside.\n\nAfter.\n")
        assert card.text.count("## Labels") == 1 and "learned 2 tasks" in card.text


def test_a_local_card_is_edited_before_the_push(hub, pushed, learn, tmp_path):
    pushed.commit({"README.md": b"---\nbase_model: /home/ann/model\n---\nWritten by hand."})
    trainer = learn("ann/intents")
    trainer.create_model_card(language="en")
    with (tmp_path / "run" / "README.md").open("a") as file:
        file.write("\nMy limits.\n")
    trainer.push_to_hub()
    card = card_of(pushed)
    assert (card.data.language, card.data.base_model) == ("en", None)
    assert card.text.count("Written by hand.") == card.text.count("My limits.") == card.text.count("## Labels") == 1


def stored_card(task, history):
    upload = Upload(Path(stored.__file__).with_name("format_1") / task)
    upload.manifest["tasks"] = history
    return model_card(upload, "ann/model", [], {}, "task-1")


@pytest.mark.parametrize("task", ["token-classification", "multi-label"])
def test_a_task_type_that_is_scored_by_f1_shows_it(task):
    card = stored_card(task, history_of([[0.4]], measure="f1", evaluation={"accuracy": 0.97, "f1": 0.4, "rows": 9}))
    assert "| F1 40.0% on 9 rows |" in card and "- Average F1: 40.0%" in card and "97" not in card.split("<!--")[1]
    assert ("top_k=None" in card) == (task == "multi-label")


def test_a_regression_has_no_labels_and_its_forgetting_is_explained():
    card = stored_card("regression", history_of([[2.0, 9], [2.5, 1.0]], measure="loss"))
    assert "LABEL_0" not in card and "| Loss on |" in card and "| Task 1 | 2 | 2.5 |" in card
    assert "as a share of it.\n\n|" in card
