import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
from datasets import Dataset
from safetensors.torch import load_file, save_file

from hf_incremental.checkpoint.locate import find_state
from tests import tiny
from tests.tiny import FIRST, SECOND, THIRD


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, **kwargs):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **kwargs)


def test_three_tasks_in_three_formats(command, write, encoder, tmp_path):
    model, output = encoder, tmp_path / "model"
    test = write("test.csv", tiny.rows(FIRST + SECOND + THIRD, per_topic=10, seed=7))
    for name, topics in (("1.csv", FIRST), ("2.jsonl", SECOND), ("3.parquet", THIRD)):
        train = write(name, tiny.rows(topics))
        done = command(
            "learn", "--model", model, "--train", train, "--output", output, "--eval", test, "--method", "finetune"
        )
        assert done.status == 0
        model = output
    title, added, kept, overall, old, new, forgetting = done.out.splitlines()
    assert "on 60 rows, likely" in overall
    assert "points on the evaluation rows" in forgetting
    assert title.startswith("Task 3 learned from 30 rows")
    assert ("1: 'fern'" in added, "60" in kept, "on 50 rows" in old, "on 10 rows" in new) == (True,) * 4
    assert "100%|" in done.err
    figures = json.loads(command("evaluate", "--model", output, "--data", test, "--json").out)
    assert (figures["rows"], figures["accuracy"] > 0.9) == (60, True)


def test_the_command_and_python_continue_each_other(command, write, make_trainer, first_task, tmp_path):
    train = write("new.csv", tiny.rows(SECOND))
    flags = ["--replay-per-label", 4, "--learning_rate", 0, "--bf16", "false"]
    done = command("learn", "--model", first_task, "--train", train, "--output", tmp_path / "two", *flags)
    assert "not measured" in done.out
    model = tiny.load(tmp_path / "two")
    assert tiny.same_weights(tiny.weights(model.bert), tiny.weights(tiny.load(first_task).bert))
    trainer = make_trainer(model, tiny.tokenized(tiny.rows(THIRD)))
    trainer.train()
    assert [task["replay_rows"] for task in trainer.history] == [30, 20, 24]


def test_predict_keeps_rows_and_columns_and_agrees_with_the_model(command, write, first_task):
    rows = tiny.rows(FIRST, per_topic=5, seed=3).shuffle(seed=0)
    data = write("in.csv", rows.add_column("id", list(range(15))).add_item({"text": "", "label": "", "id": 15}))
    table = list(csv.DictReader(io.StringIO(command("predict", "--model", first_task, "--data", data).out)))
    best = tiny.logits(tiny.load(first_task), rows).softmax(1).max(1)
    assert list(table[0]) == ["text", "label", "id", "prediction", "score"]
    assert [row["id"] for row in table] == [str(number) for number in range(16)]
    assert [row["prediction"] for row in table] == [FIRST[index] for index in best.indices] + [""]
    assert [float(row["score"]) for row in table[:15]] == pytest.approx(best.values.tolist(), abs=0.02)


def test_unknown_labels_count_as_wrong(command, write, first_task):
    data = write("test.csv", Dataset.from_dict({"text": ["applea appleb applec", "ferna"], "label": ["apple", "fern"]}))
    done = command("evaluate", "--model", first_task, "--data", data, "--json")
    found = json.loads(done.out)
    assert found.pop("labels")["fern"]["recall"] == 0
    assert found == {"accuracy": 0.5, "rows": 2, "rows_with_unknown_label": 1}
    assert "50.00% on 2 rows" in command("evaluate", "--model", first_task, "--data", data).out


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("text,label\n", [], "no rows"),
        ("text,a,b\ndruma,x,y\n", [], "--label-column"),
        ("text,label\ndruma,drum\ndrumb,\n", [], "row 3: the label is missing"),
        ("text,label\ndruma,0\ndrumb,1\n", [], "--label-ids"),
        ("text,label\ndruma,drum\n", ["--learning-rate", "1e30", "--max-steps", 5], "NaN"),
        ("text,label\ndruma,drum\n", ["--incremental-state", "STOCK"], "cannot be read"),
        ("text,label\ndruma,drum\n", ["--replay-per-label", 0], "at least 1"),
        ("text,label\ndruma,drum\n", ["--learnig-rate", 1], "unrecognized arguments"),
        ("text,label\ndruma,drum\n", ["--per-device-train-batch-size", 0], "at least 1"),
        ("text,label\ndruma,drum\n", ["--eval-strategy", "epoch"], "--eval"),
        ("text,label\ndruma,drum\n", ["--adam-beta1", 2], "flags cannot be used"),
        ("text,label\ndruma,drum\n", ["--data-seed", -5], "data_seed"),
        ("text,label\ndruma,drum\n", ["--push-to-hub"], "Cannot push to"),
        ("text,label\ndruma,drum\n", ["--resume-from-checkpoint", "nowhere"], "nowhere"),
    ],
)
def test_a_mistake_leaves_the_checkpoint_as_it_was(command, first_task, stock_model, tmp_path, content, flags, message):
    folder = shutil.copytree(first_task, tmp_path / "model")
    (tmp_path / "new.csv").write_text(content)
    flags = [stock_model if flag == "STOCK" else flag for flag in flags]
    done = command("learn", "--model", folder, "--train", tmp_path / "new.csv", "--output", folder, *flags)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert contents(folder) == contents(first_task)


def test_another_models_state(command, write, first_task, stock_model, tmp_path):
    folder = shutil.copytree(stock_model, tmp_path / "model")
    shutil.copytree(first_task / "incremental", folder / "incremental")
    done = command(
        "learn", "--model", folder, "--train", write("new.csv", tiny.rows(SECOND)), "--output", tmp_path / "out"
    )
    assert (done.status, "belongs to other weights" in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_label_ids_are_read_on_request(command, write, first_task, tmp_path):
    train = write("ids.csv", Dataset.from_dict({"text": ["boata boatb"], "label": [1]}))
    command("learn", "--model", first_task, "--train", train, "--output", tmp_path / "out", "--label-ids")
    assert find_state(tiny.load(tmp_path / "out")).statistics["counts"].tolist() == [30, 31, 30]


def test_an_unrelated_folder_is_not_used(command, write, first_task, tmp_path):
    done = command("learn", "--model", first_task, "--train", write("new.csv", tiny.rows(SECOND)), "--output", tmp_path)
    assert (done.status, "holds other files, such as new.csv" in done.err) == (2, True)


def test_models_that_cannot_predict(command, write, encoder, first_task, tmp_path):
    data = write("in.csv", tiny.rows(FIRST, 1))
    cut = shutil.copytree(first_task, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes(b"\0" * 50)
    cases = {
        encoder: "has not learned",
        cut: "cannot be loaded",
        tmp_path: "no config.json",
        tmp_path / "x": "No folder",
    }
    for model, message in cases.items():
        done = command("predict", "--model", model, "--data", data)
        assert (done.status, message in done.err) == (2, True), done.err


def test_help_imports_no_heavy_library():
    done = python("-X", "importtime", "-m", "hf_incremental", "learn", "--help")
    assert "--replay-per-label" in done.stdout
    assert not {"torch", "transformers", "datasets"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_a_real_process_predicts_from_standard_input(first_task):
    done = python("-m", "hf_incremental", "predict", "--model", first_task, "--data", "-", input="text\nboata boatb\n")
    assert done.stdout.splitlines()[1].startswith("boata boatb,boat,")


def test_pipeline_needs_neither_this_package_nor_the_state(first_task, tmp_path):
    folder = shutil.copytree(first_task, tmp_path / "model", ignore=shutil.ignore_patterns("incremental"))
    script = (
        "import sys; sys.modules['hf_incremental'] = None; from transformers import pipeline;"
        "print(pipeline('text-classification', sys.argv[1])('clouda cloudb cloudc')[0]['label'])"
    )
    assert python("-c", script, folder).stdout == "cloud\n"


def test_a_checkpoint_that_knows_more_is_replaced_only_on_request(command, write, first_task, tmp_path):
    """Continuing it, or doing its last task again, loses nothing. Another task from its parent would."""
    folder = shutil.copytree(first_task, tmp_path / "model")
    flags = ["learn", "--model", first_task, "--output", folder, "--train"]
    march, april = (write(f"{seed}.csv", tiny.rows(FIRST, seed=seed)) for seed in (3, 4))
    assert [command(*flags, march).status for _ in range(2)] == [0, 0]
    before, done = contents(folder), command(*flags, april)
    assert (done.status, "--overwrite" in done.err, "Reading" in done.err, contents(folder)) == (2, True, False, before)
    assert command(*flags, april, "--overwrite").status == 0


def test_weights_with_a_tensor_missing_are_refused(command, write, first_task, tmp_path):
    folder = shutil.copytree(first_task, tmp_path / "model")
    tensors = load_file(first_task / "model.safetensors")
    del tensors["bert.pooler.dense.weight"]
    save_file(tensors, folder / "model.safetensors")
    done = command("evaluate", "--model", folder, "--data", write("test.csv", tiny.rows(FIRST)))
    assert (done.status, "bert.pooler.dense.weight" in done.err) == (2, True)


def test_the_best_epoch_can_be_chosen_by_accuracy(command, write, first_task, tmp_path):
    train, test = write("new.csv", tiny.rows(SECOND)), write("test.csv", tiny.rows(SECOND, seed=1))
    flags = [
        "--eval-strategy",
        "epoch",
        "--save-strategy",
        "epoch",
        "--load-best-model-at-end",
        "--metric-for-best-model",
        "accuracy",
    ]
    done = command(
        "learn", "--model", first_task, "--train", train, "--eval", test, "--output", tmp_path / "out", *flags
    )
    assert (done.status, "eval_accuracy" in done.err) == (0, True)
