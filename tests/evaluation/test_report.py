import json
import re
from functools import reduce
from html.parser import HTMLParser

import numpy as np
import pytest

from hf_incremental.checkpoint.history import is_sound_history
from hf_incremental.checkpoint.manifest import sealed
from hf_incremental.evaluation.history import abridged, verdict
from hf_incremental.evaluation.report.charts import curves, scale_of
from hf_incremental.evaluation.report.content import Report
from hf_incremental.evaluation.report.page import as_html
from hf_incremental.evaluation.report.text import as_text
from hf_incremental.evaluation.transfer import transfer_metrics
from hf_incremental.evaluation.uncertainty import paired_margin
from tests.histories import entry, history_of

MATRIX = [[0.9, 0.0, 0.0], [0.85, 0.95, 0.0], [0.7, 0.9, 1.0]]
NASTY = '</bdi></style>"><script>alert(1)</script>{{ 7*7 }}\x1b[2J\r\n\x9b\u202e\ud800'


def report(history, name="model"):
    return Report(name, {"method": "finetune", "task": "classification", "labels": ["a", "b"], "tasks": history})


def with_details(label="apple", other="drum", layer="encoder.0.query"):
    history = history_of(MATRIX, labels_added=[other])
    history[-1]["retention"]["worst_labels"] = [
        {"label": "slight", "rows": 20, "before": 0.9, "after": 0.85, "confused_with": {}},
        {"label": label, "rows": 20, "before": 1.0, "after": 0.55, "confused_with": {"rare": 1, other: 8}},
        {"label": "steady", "rows": 20, "before": 0.9, "after": 0.9, "confused_with": {}},
    ]
    history[-1]["shutoff"] = {"alpha": 0.1, "share": 0.5, "layers": {layer: 0.61, "encoder.0.key": 0.39}}
    return history


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.parts = [], []
        self.feed(source)
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, *dict(attributes)))

    def handle_data(self, data):
        self.parts.append(data)


def both_forms(history):
    return " ".join(as_text(report(history)).split()), Page(as_html(report(history))).text


def test_both_forms_show_the_figures_the_matrix_and_the_labels_that_fell():
    for text in both_forms(with_details()):
        assert "Average accuracy 86.7%" in text
        assert "Backward transfer -12.5 points" in text
        assert "3 70.0 90.0 100.0" in text
        assert "3 100 1 0 90.0 80.0 100.0 100.0 120 evaluation rows" in text
        assert re.search(r"apple 20 100.0 55.0 drum \(8\),? rare \(1\) slight 20 90.0 85.0 no new label", text)
        assert "steady" not in text
    assert "encoder.0 : query 61.0% key 39.0%" in both_forms(with_details())[1]


def test_users_text_stays_text():
    nasty, plain = report(with_details(NASTY, NASTY, NASTY), NASTY), report(with_details(layer="query"))
    page = Page(as_html(nasty))
    assert page.tags == Page(as_html(plain)).tags
    assert r"<script>alert(1)</script>{{ 7*7 }}\x1b[2J\r\n\x9b\u202e\ud800" in page.text
    assert as_html(nasty).replace("\n", "").isprintable()
    assert as_text(nasty).replace("\n", "").isprintable()
    assert as_text(nasty).count("\n") == as_text(plain).count("\n")


def test_the_page_loads_nothing():
    page = as_html(report(with_details()))
    assert not {word for tag in Page(page).tags for word in tag} & {"script", "link", "src", "href"}
    assert not re.search(r"url\(|@import|https?:", page)


def test_wide_characters_keep_the_columns_in_line():
    lines = as_text(report(with_details("日本語"))).splitlines()
    wide, narrow = (next(line for line in lines if line.startswith(label)) for label in ("日本語", "slight"))
    assert wide.index("20") + 3 == narrow.index("20")


@pytest.mark.parametrize(
    ("history", "note"),
    [
        ([entry(None)] * 3, "Nothing was measured in tasks 1-3. Retention is measured only"),
        ([entry({1: (0, 0.9)}), entry(None)], "Nothing was measured in task 2."),
        ([entry({1: (0, 0.9)}), entry({2: (0, 0.9)})], "The metrics leave out task 1"),
        ([entry({1: (0, 0.9)}), entry(None), entry({1: (0.8, 0.8), 3: (0, 1)})], "transfer leave out task 1"),
        ([entry({1: (0, 0.9)}), entry({1: (0.9, 0.9)}, "rows set aside")], "edited, before task 2"),
        ([entry({1: (0, 0.9)}), entry({1: (0.7, 0.7)})], "edited, before task 2"),
        ([entry({1: (0, 0.9)}, forgetting={"measured": 0.1, "limit": 0.02, "held": False})], "exceeded in task 1."),
    ],
)
def test_it_says_what_is_missing_or_could_mislead(history, note):
    assert all(note in text for text in both_forms(history))
    assert note in " ".join(report(history).as_json()["notes"])


@pytest.mark.parametrize("tasks", [1, 7, 50])
@pytest.mark.parametrize("measure", ["accuracy", "f1", "loss"])
def test_every_score_is_drawn_within_its_chart(tasks, measure):
    whole = report(history_of(np.random.default_rng(0).random((tasks, tasks)).tolist(), measure=measure))
    marks = [mark for curve in curves(whole, scale_of(whole)).values() for mark in curve]
    assert len(marks) == as_html(whole).count("--good:") == tasks * (tasks + 1) // 2
    assert all(0 <= place <= 1 for mark in marks for place in (*mark.end, *(mark.start or ())))
    assert max(map(len, as_text(whole).splitlines())) <= 110
    assert whole.notes() == []


def test_a_curve_breaks_where_the_rows_change():
    changed = report([entry({0: (1.0, 0.9)}), entry({0: (0.6, 0.5)})])
    first, second = curves(changed, scale_of(changed))[0]
    assert [*first.start, *first.end, *second.start, *second.end] == pytest.approx([0, 1, 0.5, 0.8, 0.5, 0.2, 1, 0])


def test_json_is_strict_after_a_loss_that_diverged():
    history = [entry({1: (None, 2.0)}, measure="loss"), entry({1: (2.0, 2.5), 2: (3.0, float("nan"))}, measure="loss")]
    found = json.loads(json.dumps(report(history).as_json(), allow_nan=False))
    assert found["matrix"] == {"1": {"1": 2.0}, "2": {"1": 2.5}}
    assert found["figures"]["forgetting"] == 0.5


@pytest.mark.parametrize(
    ("source", "shown"), [("evaluation rows", "40 evaluation rows"), ("rows set aside", "120 held-out rows")]
)
def test_rows_that_f1_scores_for_every_task_are_counted_once(source, shown):
    table = report(history_of(MATRIX, measure="f1", source=source)).task_table()
    assert table["Measured on"][-1] == shown


def test_a_regression_shows_its_evaluation():
    history = [entry(None, evaluation={"loss": 0.25, "loss_before": 1.5, "rows": 30})]
    regression = Report("model", {"method": "finetune", "task": "regression", "labels": [], "tasks": history})
    for text in (" ".join(as_text(regression).split()), Page(as_html(regression)).text):
        assert "regression, 1 task" in text and "1 100 0 1.5 0.25 30 evaluation rows" in text
        assert "needs held-out rows" in text and "--eval" not in text


def test_the_shut_off_share_says_what_it_is_of():
    assert all("% of the weights with any importance" in text for text in both_forms(with_details()))


def test_one_row_is_singular():
    history = [entry({1: (None, 1.0)}, "rows set aside", rows=1)]
    assert report(history).task_table()["Measured on"] == ["1 held-out row"]


def test_it_leads_with_the_overall_score_each_label_and_the_history():
    scored = {"evaluation": {"accuracy": 0.884, "rows": 500}, "by_label": {"a": [80, 50, 45], "b": [420, 450, 397]}}
    history = [
        entry({1: (None, 0.9)}, date="2026-01-05", evaluation={"accuracy": 0.9, "rows": 100}),
        entry(
            {1: (0.9, 0.9), 2: (0, 0.2)}, date="2026-02-05", note="February", rows_known=7, rows_corrected=3, **scored
        ),
    ]
    edits = [{"kind": "merge_labels", "after": 1, "label": "c", "to": "b", "date": "2026-01-20", "note": NASTY}]
    whole = Report("m", {"method": "ssfn", "task": "classification", "labels": ["a"], "tasks": history, "edits": edits})
    page = Page(as_html(whole))
    for text in (" ".join(as_text(whole).split()), page.text):
        wanted = ["Overall accuracy 88.4%", "Likely 85.3% to 90.9%", "a 80 90.0% 56.2%", "b 420 88.2% 94.5%"]
        wanted += ["2026-01-20 Merged", "Task 2 97 new, 7 known, 3 corrected", "February", "Average accuracy 55.0%"]
        places = [text.index(part) for part in wanted]
        assert places == sorted(places)
    assert ("polyline", "class", "points") in page.tags and ("script",) not in page.tags
    assert whole.as_json()["labels"]["a"] == {
        "f1": pytest.approx(9 / 13),
        "rows": 80,
        "predicted": 50,
        "right": 45,
        "precision": 0.9,
        "recall": 0.5625,
    }


@pytest.mark.parametrize("measure", ["accuracy", "loss"])
def test_a_long_history_stays_small_and_keeps_its_metrics(measure):
    whole = history_of(np.random.default_rng(0).random((110, 110)).tolist(), measure=measure, evaluation={})
    short = reduce(lambda history, task: abridged([*history, task]), whole, [])
    assert len(sealed({"tasks": short})) < 130_000 < len(sealed({"tasks": whole})) / 3
    assert transfer_metrics(short) == pytest.approx(transfer_metrics(whole))
    assert report(short).task_table() == report(whole).task_table() and report(short).notes() == []
    assert is_sound_history(short, False) and len(as_html(report(short))) < len(as_html(report(whole)))


def test_forgetting_on_few_rows_is_not_measured_or_has_a_margin():
    def told(rows):
        forgetting = {"measured": 0.0, "limit": None, "held": None, "margin": paired_margin(2, 2, rows)}
        return verdict([entry(None), entry({1: (1.0, 1.0)}, "rows set aside", rows=rows, forgetting=forgetting)])

    assert told(3).startswith("not measured")
    assert told(48) == "the old labels lost 0.0 ± 8.8 points on the held-out rows (48)"
    assert "±" not in told(5000)


def test_the_legend_explains_only_the_columns_that_are_shown():
    measured = entry({1: (None, 1.0)})
    assert all("Learned is" in text and "Old is" not in text for text in both_forms([measured]))


def test_a_few_rows_make_no_headline():
    history = [entry({1: (None, 1.0)}, "rows set aside", rows=3, by_label={"a": [3, 3, 3]})]
    for text in both_forms(history):
        assert "Overall score not measured" in text and "100.0%" not in text
