"""A chat model through the command."""

import html
import io
import json

import pandas as pd
import pytest
from transformers import AutoTokenizer

from hf_incremental import Predictor
from hf_incremental.cli import main
from hf_incremental.tasks import task_type
from tests.chat import tiny_chat
from tests.chat.tiny_chat import conversations


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def learned(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    start = [
        "learn",
        "--model",
        chat_model,
        "--train",
        saved(folder / "chats.jsonl", conversations()),
        "--bf16",
        "false",
    ]
    for name, flags in (("sound", ["--max-length", 16]), ("collapsed", ["--generated-rows", 0])):
        assert not main([*map(str, [*start, "--learning-rate", 5e-3, "--output", folder / name, *flags])])
    return folder


def predictions(result):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))["prediction"].tolist()


def test_the_gate_fails_a_collapsed_model_and_passes_a_sound_one(command, learned, chat_model):
    def gate(name, *flags):
        return command("evaluate", "--model", learned / name, "--baseline", chat_model, "--max-drop", 0.1, *flags)

    sound, collapsed = gate("sound"), gate("collapsed")
    assert (sound.status, collapsed.status) == (0, 1) and "Passed" in sound.out
    assert "Before: " in collapsed.out and "arithmetic" in collapsed.out and "Failed" in collapsed.out
    # Its loss on the new rows has fallen, and must not hide the collapse.
    result = gate("collapsed", "--data", learned / "chats.jsonl", "--json")
    found = json.loads(result.out)
    assert result.status == 1 and found["comparison"]["passed"] and found["drift"]["changed"] > 0.8
    recorded = json.loads(command("report", "--model", learned / "collapsed", "--json").out)["tasks"][-1]["drift"]
    assert recorded["divergence"] == pytest.approx(found["drift"]["divergence"], rel=1e-3)


def test_the_report_shows_the_drift(command, learned, tmp_path):
    model, page = learned / "collapsed", tmp_path / "report.html"
    worst = json.loads(command("report", "--model", model, "--json").out)["tasks"][-1]["drift"]["worst"][0]
    shown = command("report", "--model", model).out
    command("report", "--model", model, "--html", page)
    for text in (shown, html.unescape(page.read_text())):
        assert all(part in text for part in ("General answers changed", "arithmetic", worst["request"].split("\n")[0]))


def test_a_model_has_no_drift_from_itself(command, chat_model):
    found = json.loads(command("evaluate", "--model", chat_model, "--baseline", chat_model, "--json").out)["drift"]
    assert found["divergence"] < 1e-4 and all(one["before"] == one["after"] for one in found["worst"])


def test_drift_needs_two_chat_models(command, chat_model, first_task):
    assert "--baseline" in command("evaluate", "--model", chat_model).err
    assert "no chat model" in command("evaluate", "--model", first_task, "--baseline", first_task).err
    assert "one tokenizer" in command("evaluate", "--model", first_task, "--baseline", chat_model).err


def test_predict_answers_conversations_prompts_and_texts(command, learned, tmp_path):
    rows, model = conversations(count=5), learned / "sound"
    requests, replies = ([row["messages"][at]["content"] for row in rows] for at in (0, 1))
    (tmp_path / "lines.txt").write_text("\n".join(requests))
    files = [
        saved(tmp_path / "whole.jsonl", rows),
        saved(tmp_path / "asked.jsonl", [{"prompt": one} for one in requests]),
    ]
    for path in (*files, tmp_path / "lines.txt"):
        assert predictions(command("predict", "--model", model, "--data", path)) == replies
    assert predictions(command("predict", "--model", model, "--data", path, "--no-chat-template")) != replies
    assert predictions(command("predict", "--model", model, "--data", path, "--max-new-tokens", 1)) == ["intent"] * 5
    hot = ["predict", "--model", model, "--data", path, "--temperature", 9, "--top-k", 50, "--max-new-tokens", 4]
    assert predictions(command(*hot)) == predictions(command(*hot)) != predictions(command(*hot, "--seed", 1))
    asked = {"messages": [{"role": "user", "content": "applea appleb"}], "tools": tiny_chat.TOOLS}
    found = Predictor(model)([rows[0]["messages"], asked, requests[1]])
    assert [row["label"] for row in found] == [replies[0], "<call> apple", replies[1]]


def test_decoding_flags_are_refused_for_a_classifier(command, first_task, tmp_path):
    path = saved(tmp_path / "rows.jsonl", [{"text": "applea"}])
    assert "language models" in command("predict", "--model", first_task, "--data", path, "--temperature", 1).err


def test_a_second_task_keeps_the_limit_and_takes_unlabelled_requests(command, learned, tmp_path):
    rows = saved(tmp_path / "more.jsonl", conversations(tiny_chat.NEWER, "story " * 12, count=8))
    (tmp_path / "traffic.txt").write_text("applea appleb\nboata boatb\n")
    flags = ["--train", rows, "--unlabeled", tmp_path / "traffic.txt", "--output", tmp_path / "next", "--lora-rank", 2]
    result = command("learn", "--model", learned / "sound", *flags)
    assert result.status == 0 and "answers to general requests changed" in result.out and "Before: " in result.out
    assert json.loads((tmp_path / "next/incremental/manifest.json").read_text())["settings"]["max_length"] == 16


def test_a_conversation_that_the_template_refuses_gets_its_line(command, chat_model, tmp_path):
    tiny_chat.load(chat_model).save_pretrained(tmp_path / "strict")
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turns') }}{% endif %}"
    tiny_chat.tokenizer(strict + tiny_chat.TEMPLATE).save_pretrained(tmp_path / "strict")
    rows = saved(tmp_path / "chats.jsonl", conversations(count=2) + conversations(system="pirate", count=1))
    result = command("learn", "--model", tmp_path / "strict", "--train", rows, "--output", tmp_path / "out")
    assert result.status == 2 and "chats.jsonl, line 3" in result.err and "No system turns" in result.err


def test_the_defaults_follow_the_width_and_the_length(chat_model):
    def defaults(width, length):
        model = tiny_chat.untrained(hidden_size=width, num_hidden_layers=1)
        return task_type(model).training_defaults(
            {"input_ids": [[1] * length]}, AutoTokenizer.from_pretrained(chat_model)
        )

    small, large = defaults(576, 100), defaults(1152, 2000)
    assert small["learning_rate"] == pytest.approx(2e-4, rel=0.01) == 2 * large["learning_rate"]
    assert [(one["per_device_train_batch_size"], one["gradient_accumulation_steps"]) for one in (small, large)] == [
        (8, 1),
        (2, 4),
    ]
