import json
import shutil

import pytest


def test_a_manifest_is_all_that_it_reads(command, first_task, tmp_path):
    folder = tmp_path / "intents" / "incremental"
    folder.mkdir(parents=True)
    shutil.copy(first_task / "incremental" / "manifest.json", folder)
    page = tmp_path / "pages" / "report.html"
    done = command("report", "--model", folder.parent, "--json", "--html", page)
    assert json.loads(done.out)["tasks"][0]["labels_added"] == ["apple", "boat", "cloud"]
    assert "<h1><bdi>intents</bdi></h1>" in page.read_text(encoding="utf-8")
    told = command("report", "--model", folder.parent).out
    assert told.startswith("intents: classification, 3 labels, 1 task by fine-tuning\n")


@pytest.mark.parametrize("target", ["rows.csv", "rows.csv/report.html", "."])
def test_the_page_replaces_nothing_but_a_page(command, first_task, tmp_path, target):
    (tmp_path / "rows.csv").write_text("kept")
    done = command("report", "--model", first_task, "--html", tmp_path / target)
    assert (done.status, "Give --html" in done.err, (tmp_path / "rows.csv").read_text()) == (2, True, "kept")


def test_a_model_without_a_history_is_a_mistake(command, stock_model, tmp_path):
    for model in (stock_model, tmp_path / "absent", "my model", "a/b/c", stock_model / "config.json"):
        done = command("report", "--model", model)
        assert (done.status, done.out, str(model) in done.err) == (2, "", True)
