"""What the command says of a classifier's updates."""

import json

import pytest

from tests import tiny
from tests.life.rows import pairs, relabelled, table
from tests.tiny import FIRST, SECOND, THIRD


@pytest.fixture
def learn(command, write, encoder, tmp_path):
    def run(rows, output="model", *flags, model="model"):
        start = tmp_path / model if (tmp_path / model).exists() else encoder
        flags = ["--ssfn-width", 32, "--bf16", "false", *flags]
        done = command(
            "learn", "--model", start, "--train", write("in.csv", table(rows)), "--output", tmp_path / output, *flags
        )
        assert done.status == 0, done.err
        return done

    return run


def test_the_summary_and_the_report_follow_the_changes(command, learn, write, tmp_path):
    rows, model = pairs(FIRST + SECOND), tmp_path / "model"
    learn(relabelled(rows, eagle="drum"), "model", "--note", "January")
    hopeless = (rows[0][0], "boat")
    told = learn([hopeless, *rows[1:], *pairs(THIRD)]).out
    assert "30 new, 119 known, 31 corrected" in told and "gets 30 of 31 right" in told
    assert f"{hopeless[0]!r} should be 'boat'" in told and "'drum' has 30 rows left" in told
    edit = ["--model", model, "--output", model]
    assert "Merged 'apple' into" in command("rename", *edit, "--label", "apple", "--to", "boat", "--merge").out
    erased = write("erase.csv", table(rows[60:70] + pairs(["cloud"], 2, seed=8)).remove_columns("label"))
    assert "Removed 10 rows" in command("forget", *edit, "--data", erased, "--note", "Ticket 7").out
    report = " ".join(command("report", "--model", model).out.split())
    wanted = ['"January"', "Task 2 30 new, 119 known", "Merged apple -> boat", 'Forgot rows 10 removed "Ticket 7"']
    assert sorted(wanted, key=report.index) == wanted


def test_a_label_that_collapses_fails_its_own_gate(command, learn, write, tmp_path):
    rows, test = pairs(FIRST + SECOND), pairs(FIRST + SECOND[:1], 40, seed=4) + pairs(["eagle"], 4, seed=4)
    learn(rows)
    learn(relabelled(rows, eagle="drum"), "worse")
    flags = ["--model", tmp_path / "worse", "--baseline", tmp_path / "model", "--data", write("test.csv", table(test))]
    assert command("evaluate", *flags, "--max-drop", 0.05).status == 0
    done = command("evaluate", *flags, "--max-drop", 0.05, "--max-label-drop", 0.2, "--json")
    found = json.loads(done.out)
    compared = found["comparison"]
    assert (done.status, compared["passed"], compared["failed_labels"]) == (1, False, ["eagle"])
    lost = [(row["input"], row["label"]) for row in compared["now_wrong"] if row["row"] > 160]
    assert set(lost) <= set(test[-4:]) and len(lost) == 4 * compared["labels"]["eagle"]["drop"] > 2
    assert len(compared["now_wrong"]) - compared["now_right"] == round(compared["drop"] * len(test))
    eagle, drum = found["labels"]["eagle"], found["labels"]["drum"]
    assert (eagle["rows"], eagle["recall"], drum["precision"]) == (4, 0, drum["right"] / (drum["right"] + 4))
    told = command("evaluate", *flags, "--max-label-drop", 0.2).out
    assert "% to 0.0% on 4 rows" in told and f"{lost[0][0]!r} is 'eagle', and now gets 'drum'" in told
    assert command("evaluate", *flags, "--max-label-drop", 5).status == 2


def test_the_gate_follows_merged_and_retired_labels(command, learn, write, tmp_path):
    learn(pairs(FIRST + SECOND))
    old, new, test = tmp_path / "model", tmp_path / "new", write("test.csv", tiny.rows(FIRST + SECOND, 10, seed=4))
    command("rename", "--model", old, "--label", "apple", "--to", "boat", "--merge", "--output", new)
    command("forget", "--model", new, "--label", "drum", "--output", new)
    done = command("evaluate", "--model", new, "--baseline", old, "--data", test, "--max-label-drop", 0.1, "--json")
    rows = {label: one["rows"] for label, one in json.loads(done.out)["comparison"]["labels"].items()}
    assert "drum" not in {row["label"] for row in json.loads(done.out)["comparison"]["now_wrong"]}
    assert (done.status, rows) == (0, {"boat": 20, "cloud": 10, "eagle": 10})
