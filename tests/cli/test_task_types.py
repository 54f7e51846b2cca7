"""Each task type, from files, through two tasks of `learn`."""

import csv
import io
import json

import pytest
import transformers
from safetensors.torch import load_file

from hf_incremental.cli.training_flags import training_arguments, training_values
from hf_incremental.tasks.tagging import Tagging
from tests import tiny
from tests.tiny import FIRST, SECOND
from tests.trainer import test_language as language
from tests.trainer import test_task_types as heads

FAST = ("--learning-rate", "3e-3", "--num-train-epochs", "5", "--per-device-train-batch-size", "16", "--bf16", "false")


def saved(model, processor, folder):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def manifest(folder):
    return json.loads((folder / "incremental" / "manifest.json").read_text())


@pytest.fixture
def two_tasks(command, tmp_path):
    """Only the first task is told what to do. Returns the figures of `evaluate` on `test`."""

    def run(model, first, second, test, *flags, later=(), name="model"):
        output = tmp_path / name
        for source, train, own in ((model, first, flags), (output, second, ("--eval", test, *later))):
            done = command("learn", "--model", source, "--train", train, "--output", output, *FAST, *own)
            assert done.status == 0, done.err
        return json.loads(command("evaluate", "--model", output, "--data", test, "--json").out)

    return run


def predictions(command, model, data):
    return [
        row["prediction"]
        for row in csv.DictReader(io.StringIO(command("predict", "--model", model, "--data", data).out))
    ]


def test_multi_label(two_tasks, write, encoder):
    files = [write(f"{n}.jsonl", heads.with_two_topics(topics, n)) for n, topics in enumerate((FIRST, SECOND, FIRST))]
    assert two_tasks(encoder, *files, "--task", "multi-label", "--method", "finetune")["f1"] > 0.9


def test_regression(two_tasks, write, encoder):
    files = [write(f"{n}.csv", heads.scored(topics, n)) for n, topics in enumerate((FIRST, SECOND, FIRST + SECOND))]
    assert two_tasks(encoder, *files, "--task", "regression", "--method", "finetune")["loss"] < 1


def test_tagging_from_conll(two_tasks, command, encoder, tmp_path):
    def conll(number, types):
        rows = heads.tagged(types, number)
        sentences = ("".join(f"{word}\t{tag}\n" for word, tag in zip(*row.values(), strict=True)) for row in rows)
        (tmp_path / f"{number}.conll").write_text("\n".join(sentences))
        return tmp_path / f"{number}.conll"

    files = [conll(*task) for task in enumerate((FIRST, SECOND, FIRST + SECOND))]
    assert two_tasks(encoder, *files, "--task", "token-classification")["f1"] > 0.95
    (tmp_path / "ask.csv").write_text("text\napplea my of drumb the a\n")
    assert predictions(command, tmp_path / "model", tmp_path / "ask.csv") == ["B-apple|O|O|B-drum|O|O"]
    scores = manifest(tmp_path / "model")["tasks"][-1]["retention"]["scores"]
    assert [(score["task"], score["after"] > 0.9) for score in scores] == [(1, True), (2, True)]


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_plain_text_teaches_a_language_model_its_own_task(two_tasks, tmp_path, kind):
    model = saved(language.language_model(kind), language.tokenizer(), tmp_path / "start")
    for number, topics in enumerate((FIRST, SECOND, FIRST)):
        (tmp_path / f"{number}.txt").write_text("\n".join(tiny.rows(topics, 100, number)["text"]))
    files = [tmp_path / f"{number}.txt" for number in range(3)]
    figures = two_tasks(model, *files)
    plain = two_tasks(
        model, *files, later=["--replay", "none", "--generated-rows", "0", "--protect", "none"], name="plain"
    )
    assert figures["loss"] < plain["loss"] - 0.1 and figures["tokens"] > 200
    assert manifest(tmp_path / "model")["task"] == {"gpt2": "causal-lm", "bert": "masked-lm"}[kind]


def test_seq2seq(two_tasks, command, write, tmp_path):
    model = saved(language.language_model("t5"), language.tokenizer(), tmp_path / "start")
    files = [write(f"{n}.csv", language.texts(topics, n, 80)) for n, topics in enumerate((FIRST, SECOND, FIRST))]
    assert two_tasks(model, *files)["loss"] < 0.7
    answers = predictions(command, tmp_path / "model", write("ask.csv", language.texts(["boat"], 5, 2)))
    assert all("boat" in answer for answer in answers)


def test_images_with_a_new_head(two_tasks, tmp_path):
    model, processor = heads.image_model("resnet")
    model.classifier[1].bias.data += 1
    for number, colours in enumerate((["red", "green"], ["blue", "grey"], ["red", "green", "blue", "grey"])):
        for index, row in enumerate(heads.pictures(colours, number)):
            (tmp_path / str(number) / row["label"]).mkdir(parents=True, exist_ok=True)
            row["image"].save(tmp_path / str(number) / row["label"] / f"{index}.png")
    folders = [tmp_path / str(number) for number in range(3)]
    assert two_tasks(saved(model, processor, tmp_path / "start"), *folders, "--new-head")["accuracy"] > 0.95
    assert manifest(tmp_path / "model")["labels"] == ["green", "red", "blue", "grey"]


def test_a_lora_classifier_grows_its_head(two_tasks, write, encoder, tmp_path):
    files = [write(f"{n}.csv", tiny.rows(topics, seed=n)) for n, topics in enumerate((FIRST, SECOND, FIRST + SECOND))]
    assert two_tasks(encoder, *files, "--lora-rank", "4")["accuracy"] > 0.9
    assert (tmp_path / "model" / "adapter_model.safetensors").exists()
    names = load_file(tmp_path / "model" / "incremental" / "importance.safetensors")
    assert all("lora_" in name or "classifier" in name for name in names)


@pytest.mark.parametrize("old_rows", [FIRST, FIRST[:2], None])
def test_prepare_changes_no_weight_and_keeps_every_label(command, write, stock_model, tmp_path, old_rows):
    data = ["--data", write("old.csv", tiny.rows(old_rows))] if old_rows else []
    done = command("prepare", "--model", stock_model, "--output", tmp_path / "ready", *data)
    assert (done.status, "no weight changed" in done.out) == (0, True)
    assert tiny.same_weights(tiny.weights(tiny.load(tmp_path / "ready")), tiny.weights(tiny.load(stock_model)))
    assert manifest(tmp_path / "ready")["tasks"][0]["replay_rows"] == 10 * len(old_rows or ())
    assert (tmp_path / "ready" / "incremental" / "importance.safetensors").exists()
    flags = ["--train", write("new.csv", tiny.rows(SECOND)), "--output", tmp_path / "out", "--protect", "shutoff"]
    flags += ["--allow-forgetting"] * (old_rows != FIRST)
    assert command("learn", "--model", tmp_path / "ready", *flags).status == 0
    assert tiny.accuracy(tiny.load(tmp_path / "out"), FIRST + SECOND) > 0.9


def test_tasks_that_would_train_nonsense_are_questioned(command, write, encoder, tmp_path):
    numbers = tiny.rows(FIRST).remove_columns("label").add_column("label", [f"{at % 30}.25" for at in range(90)])
    flags = ["learn", "--model", encoder, "--train", write("a.csv", numbers), "--output", tmp_path / "out"]
    assert "Pass --task regression" in command(*flags).err
    assert "sees the tokens ahead" in command(*flags, "--task", "causal-lm").err


def test_a_tagger_takes_enough_steps_on_a_small_file(tmp_path):
    epochs = [training_arguments(training_values([]), Tagging, tmp_path, str(tmp_path), rows) for rows in (250, 10**5)]
    assert [args.num_train_epochs for args in epochs] == [10, 3]


def test_prepare_refuses_rows_of_other_labels(command, write, stock_model, tmp_path):
    done = command(
        "prepare", "--model", stock_model, "--output", tmp_path / "out", "--data", write("a.csv", tiny.rows(SECOND))
    )
    assert (done.status, "has not learned: 'drum'" in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_language_model_is_prepared_from_its_own_text(command, tmp_path):
    model = language.language_model("gpt2")
    start = saved(model, language.tokenizer(), tmp_path / "start")
    assert command("prepare", "--model", start, "--output", tmp_path / "ready", "--generated-rows", 10).status == 0
    assert manifest(tmp_path / "ready")["tasks"][0]["replay_rows"] == 10
    ready = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ready")
    assert tiny.same_weights(tiny.weights(ready), tiny.weights(model))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "causal-lm"], "does not fit causal-lm"),
        (["--task", "regression"], "whose task is classification"),
        (["--new-head"], "would lose the labels"),
        (["--max-forgetting", "5"], "is a fraction"),
        (["--lora-rank", "0"], "at least 1"),
    ],
)
def test_flags_that_do_not_fit_the_checkpoint(command, write, first_task, tmp_path, flags, message):
    done = command(
        "learn",
        "--model",
        first_task,
        "--train",
        write("a.csv", tiny.rows(SECOND)),
        "--output",
        tmp_path / "out",
        *flags,
    )
    assert (done.status, message in done.err) == (2, True)
