"""Checkpoints whose checksums are right, and whose author meant harm or made a mistake."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from hf_incremental import CheckpointError
from hf_incremental.checkpoint.containment import check_model
from hf_incremental.checkpoint.locate import find_state
from hf_incremental.checkpoint.manifest import file_checksum, sealed
from hf_incremental.checkpoint.sources import read_manifest
from hf_incremental.hub.upload import Upload
from tests import tiny
from tests.checkpoint.stored import LOADERS
from tests.histories import entry


@pytest.fixture
def folder(first_task, tmp_path):
    return shutil.copytree(first_task, tmp_path / "copy")


def reseal(folder, **changes):
    manifest, state = read_manifest(str(folder)), folder / "incremental"
    manifest["checksums"] = {name: file_checksum(state / name) for name in manifest["checksums"]}
    (state / "manifest.json").write_bytes(sealed(manifest | changes))


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize(
    "changes",
    [{"labels": 3}, {"labels": ["a", "a"]}, {"tasks": [{}]}, {"fingerprint": []}, {"method": "x"}, {"lineage": {}}],
)
def test_a_malformed_manifest_is_named(folder, changes):
    reseal(folder, **changes)
    with pytest.raises(CheckpointError, match=rf"manifest\.json .*'{next(iter(changes))}' is missing or malformed"):
        find_state(tiny.load(folder))


@pytest.mark.parametrize(
    "edits", [None, [{"kind": "x", "after": 0}], [{"kind": "rename", "after": 1}], [{"kind": "rebuild", "after": 9}]]
)
def test_malformed_edits_are_named(folder, edits):
    reseal(folder, edits=edits)
    with pytest.raises(CheckpointError, match="'edits' is missing or malformed"):
        read_manifest(str(folder))


@pytest.mark.parametrize(("column", "value"), [("label", '"pear"'), ("label", "{"), ("count", -1), ("input", "a")])
def test_an_unsound_ledger_is_named(folder, column, value):
    table = parquet.read_table(path := folder / "incremental" / "ledger.parquet")
    parquet.write_table(table.set_column(table.column_names.index(column), column, [[value] * len(table)]), path)
    reseal(folder)
    with pytest.raises(CheckpointError, match=r"ledger\.parquet cannot be used"):
        find_state(tiny.load(folder))


@pytest.mark.parametrize("settings", [{}, {"replay": "auto", "replay_per_label": "ten", "replay_rows": None}])
def test_unsound_settings_are_named(folder, settings):
    reseal(folder, settings=settings)
    with pytest.raises(CheckpointError, match=r"manifest\.json cannot be used"):
        find_state(tiny.load(folder))


@pytest.mark.parametrize(
    ("file", "name", "change", "message"),
    [
        ("statistics", "means", lambda values: values[:, :5], "means has the shape"),
        ("statistics", "counts", lambda values: values.long(), "counts holds torch.int64"),
        ("statistics", "counts", lambda values: -values, "negative"),
        ("statistics", "residual", lambda values: values * torch.nan, "NaN"),
        ("importance", "bert.pooler.dense.weight", lambda values: values.float(), "not coded in bytes"),
        ("importance", "bert.pooler.dense.weight", lambda values: values[:, :5], "has the shape"),
    ],
)
def test_unsound_tensors_are_named(folder, file, name, change, message):
    path = folder / "incremental" / f"{file}.safetensors"
    tensors = {key: values.clone() for key, values in load_file(path).items()}
    save_file(tensors | {name: change(tensors[name]).contiguous()}, path)
    reseal(folder)
    with pytest.raises(CheckpointError, match=rf"{file}\.safetensors cannot be used: .*{message}"):
        find_state(tiny.load(folder))


@pytest.mark.parametrize("name", ["replay.parquet", "statistics.safetensors"])
def test_a_file_of_another_kind_is_named(folder, name):
    (folder / "incremental" / name).write_bytes(b"not what its name says")
    reseal(folder)
    with pytest.raises(CheckpointError, match=f"{name} cannot be used"):
        find_state(tiny.load(folder))


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("image", {"bytes": None, "path": "secret.png"}, "not bytes"),
        ("audio", "secret.wav", "not bytes"),
        ("extra", [{"path": "secret.png"}], "holds struct"),
        ("input_ids", ["a"], "holds string"),
        ("input_ids", [2, 10**6], "not among the model's"),
        ("label", "unheard of", "not one of the manifest's"),
        ("weight", float("nan"), "weight"),
        ("token_type_ids", [7], "not among the model's"),
    ],
)
def test_unsound_rows_are_named(folder, column, cell, message):
    path = folder / "incremental" / "replay.parquet"
    parquet.write_table(
        pa.Table.from_pylist([row | {column: cell} for row in parquet.read_table(path).to_pylist()]), path
    )
    reseal(folder)
    with pytest.raises(CheckpointError, match=rf"replay\.parquet cannot be used: .*{message}"):
        find_state(tiny.load(folder))


def stored_copy(name, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1") / name, tmp_path / name)
    return folder, LOADERS.get(name, AutoModelForSequenceClassification).from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "column", "change", "message"),
    [
        *(("regression", column, None, f"lacks the column '{column}'") for column in ("task", "held_out", "weight")),
        ("causal-lm", "labels", None, "lacks the column 'labels'"),
        ("classification", "input_ids", lambda _: None, "no inputs"),
        ("images", "image", lambda _: None, "no inputs"),
        ("multi-label", "task", lambda _: 2, "not 0 to 1"),
        ("multi-label", "task", lambda _: -1, "not 0 to 1"),
        ("multi-label", "label", lambda _: ["unheard of"], "not one of the manifest's"),
        ("multi-label", "label", lambda _: "apple", "not a list"),
        ("regression", "label", lambda _: [1.0, 2.0], "1 finite numbers"),
        ("regression", "label", lambda _: [float("nan")], "1 finite numbers"),
        ("token-classification", "label", lambda tags: ["B-x"] * len(tags), "not one of the manifest's"),
        ("token-classification", "label", lambda tags: tags[1:], "differ in length"),
        ("causal-lm", "labels", lambda ids: [*ids[1:], 10**6], "labels are not among"),
        ("causal-lm", "labels", lambda ids: [*ids[1:], -1], "labels are not among"),
        ("causal-lm", "labels", lambda ids: ids[1:], "differ in length"),
    ],
)
def test_unsound_rows_of_every_task_type_are_named(tmp_path, name, column, change, message):
    folder, model = stored_copy(name, tmp_path)
    table = parquet.read_table(path := folder / "incremental" / "replay.parquet")
    rest = table.drop_columns(column)
    parquet.write_table(
        rest.append_column(column, [list(map(change, table[column].to_pylist()))]) if change else rest, path
    )
    reseal(folder)
    with pytest.raises(CheckpointError, match=rf"replay\.parquet cannot be used: .*({message})"):
        find_state(model)


@pytest.mark.parametrize(("name", "message"), [("pooled.means", "shape None"), ("pooled.counts", "negative")])
def test_unsound_pooled_statistics_are_named(tmp_path, name, message):
    folder, model = stored_copy("regression", tmp_path)
    path = folder / "incremental" / "statistics.safetensors"
    tensors = {key: values.clone() for key, values in load_file(path).items()}
    taken = tensors.pop(name)
    save_file(tensors | ({name: -taken} if message == "negative" else {}), path)
    reseal(folder)
    with pytest.raises(CheckpointError, match=rf"statistics\.safetensors cannot be used: .*{message}"):
        find_state(model)


@pytest.mark.parametrize("changes", [{"labels": []}, {"labels": [*tiny.FIRST, "more"]}, {"task": "ranking"}])
def test_labels_that_fit_neither_task_type_nor_head_are_named(folder, changes):
    reseal(folder, **changes)
    with pytest.raises(CheckpointError, match=r"manifest\.json cannot be used: it has .*labels"):
        find_state(tiny.load(folder))


@pytest.mark.parametrize(
    "task",
    [
        {"rows": 1, "world_size": 1},
        entry({2: (None, 0.5)}),
        entry({1: (None, "high")}),
        entry({1: (None, 0.5)}, measure="<b>"),
        entry(None, labels_added=None),
        entry(None, evaluation={"accuracy": 0.5}),
        entry(None, shutoff={"alpha": 0.1, "share": 0.5, "layers": {"a": "b"}}),
    ],
)
def test_a_history_that_no_report_or_task_could_use_is_named(folder, task):
    reseal(folder, tasks=[entry({1: (None, 0.5)})])
    reseal(folder, tasks=[task])
    with pytest.raises(CheckpointError, match="'tasks' is missing or malformed"):
        read_manifest(str(folder))


def test_a_files_metadata_cannot_turn_text_into_a_path(folder):
    path = folder / "incremental" / "replay.parquet"
    rows = datasets.Dataset(parquet.read_table(path))
    claimed = datasets.Features(rows.features | {"text": datasets.Image()}).arrow_schema.metadata
    parquet.write_table(parquet.read_table(path).replace_schema_metadata(claimed), path)
    reseal(folder)
    assert find_state(tiny.load(folder)).replay[0]["text"] == rows[0]["text"]


@pytest.mark.parametrize("name", ["incremental", "incremental/replay.parquet", "model.safetensors", "tokenizer.json"])
def test_a_link_out_of_the_checkpoint_is_refused(folder, tmp_path, name):
    model = tiny.load(folder)
    (folder / name).symlink_to((folder / name).rename(tmp_path / "outside"))
    for reading in (lambda: find_state(model), lambda: check_model(str(folder)), lambda: Upload(folder)):
        with pytest.raises(CheckpointError, match="outside the checkpoint"):
            reading()


def test_a_link_to_the_checkpoint_or_to_its_logs_is_fine(folder, tmp_path):
    (folder / "logs").symlink_to(tmp_path)
    (tmp_path / "latest").symlink_to(folder)
    assert find_state(tiny.load(tmp_path / "latest")).labels == tiny.FIRST


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"transformers_weights": "../outside/model.safetensors"}),
        ("config.json", {"transformers_weights": "link/model.safetensors"}),
        ("config.json", {"transformers_weights": ".incremental-saving-x/model.safetensors"}),
        ("config.json", {"transformers_weights": "adapter_model.bin"}),
        ("config.json", {"attn_implementation": "stranger/kernel"}),
        ("model.safetensors.index.json", {"weight_map": {"a": "../outside/model.safetensors"}}),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../outside/tokenizer.4.0.json"]}),
        ("tokenizer_config.json", {"vocab": __file__}),
    ],
)
def test_a_configuration_cannot_name_files_or_code_elsewhere(folder, first_task, file, changes):
    check_model(str(folder))
    for link in ("link", ".incremental-saving-x"):
        (folder / link).symlink_to(first_task)
    edit(folder / file, **changes)
    with pytest.raises(CheckpointError, match=rf"{file}|outside the checkpoint"):
        check_model(str(folder))


@pytest.mark.parametrize("name", ["../secret.txt", ".env", "args.bin", "link/secret.txt"])
def test_a_manifest_cannot_have_other_files_uploaded(folder, tmp_path, name):
    (folder / "link").symlink_to(tmp_path)
    (folder / name).write_text("secret")
    reseal(folder, files=[*read_manifest(str(folder))["files"], name])
    with pytest.raises(CheckpointError, match="cannot be pushed"):
        Upload(folder)
