"""Check what a state's files hold. Checksums show that they are whole, not that their author wrote sound ones."""

import math
from functools import reduce
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import compute, parquet
from torch import Tensor
from transformers import PreTrainedConfig

from hf_incremental.data.media import KINDS
from hf_incremental.data.padding import IGNORED
from hf_incremental.data.stored import NOTES
from hf_incremental.head import find_head
from hf_incremental.ledger import COLUMNS, Ledger
from hf_incremental.strategies.alignment.statistics import DIRECTIONS, POOLED
from hf_incremental.tasks import task_type_named, task_types
from hf_incremental.types import Model

_NUMERIC = ("weight", "task", "held_out", "input_ids", "token_type_ids", "attention_mask", "pixel_values")
LEDGER_SCHEMA = pa.schema({name: kind.replace("str", "string") for name, kind in COLUMNS.items()})


def read_rows(content: bytes) -> datasets.Dataset:
    """Only numbers, texts and bytes. With a struct, or with the features that `datasets` keeps in a file's metadata,
    a cell could name a file or a URL to be opened."""
    table = parquet.read_table(pa.BufferReader(content)).replace_schema_metadata()
    for column in table.schema:
        kind = _item_type(column.type)
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.null())
        if column.name in KINDS:
            _require(kind in (pa.binary(), pa.large_binary(), pa.null()), f"{column.name!r} holds {kind}, not bytes")
        else:
            is_text = kind in (pa.string(), pa.large_string()) and column.name not in _NUMERIC
            _require(is_number or is_text, f"the column {column.name!r} holds {kind}")
    return datasets.Dataset(table)


def read_ledger(content: bytes) -> pd.DataFrame:
    table = parquet.read_table(pa.BufferReader(content)).replace_schema_metadata()
    _require(table.schema == LEDGER_SCHEMA and not any(one.null_count for one in table.columns), "it is no ledger")
    rows = table.to_pandas().astype(COLUMNS)
    _require(rows["count"].between(0, 2**32).all(), "a count is unsound")
    _require(not rows[rows["input"].duplicated(keep=False)].duplicated(["input", "label"]).any(), "a row stands twice")
    return rows


def check_ledger(ledger: Ledger, task: str, labels: list[str], model: Model) -> None:
    problem = task_type_named(task)(model).target_problem([entry.target for entry in ledger.targets()], labels)
    _require(problem is None, f"a row's label is {problem}")


def check_settings(settings: dict[str, Any]) -> None:
    """Those that the next task of fine-tuning inherits."""
    _require(isinstance(settings.get("replay"), str), "its settings lack 'replay'")
    for name in ("replay_per_label", "replay_rows"):
        budget = settings.get(name, 0)
        _require(budget is None or (isinstance(budget, int) and budget > 0), f"its setting {name!r} is not a count")


def check_labels(task: str, labels: list[str], model: Model) -> None:
    fitting = [one.name for one in task_types() if one.has_head == bool(labels)]
    _require(task in fitting, f"it has {len(labels):,} labels for the task type {task!r}")
    _require(not labels or len(labels) <= find_head(model).out_features, "it has more labels than the model outputs")


def check_rows(rows: datasets.Dataset, task: str, labels: list[str], tasks: int, model: Model) -> None:
    """`task` is the task type, and `tasks` the number of tasks learned."""
    table, task_type = rows.with_format("arrow")[:], task_type_named(task)
    target = task_type.target_column
    for name in filter(None, (target, "weight", "task", "held_out")):
        _require(name in table.column_names and not table[name].null_count, f"a row lacks the column {name!r}")
    inputs = [table[name].is_valid() for name in table.column_names if name not in (*NOTES, "labels")]
    _require(bool(inputs) and compute.all(reduce(compute.or_, inputs)).as_py(), "a row has no inputs")
    file_hashes = table["file_hash"].drop_null().to_pylist() if "file_hash" in table.column_names else []
    _require(all(len(bytes.fromhex(one)) == 16 for one in file_hashes), "a 'file_hash' is unsound")
    _require(table["held_out"].type == pa.bool_(), "'held_out' is not true or false")
    _require(all(type(one) is int and 0 <= one <= tasks for one in rows["task"][:]), f"a 'task' is not 0 to {tasks}")
    _require(all(_is_number(one) and 0 <= one < 2**63 for one in rows["weight"][:]), "a weight is unsound")
    if labels:
        problem = task_type(model).target_problem(table["label"].to_pylist(), labels)
        _require(problem is None, f"a row's label is {problem}")
    _check_tokens(table, model.config.get_text_config(), target)
    # Targets and segments that go token by token.
    paired = ["token_type_ids", *([target] if target and task_type.targets_follow_tokens else [])]
    for name in set(paired).intersection(table.column_names if "input_ids" in table.column_names else ()):
        same = compute.equal(*(compute.list_value_length(table[one]) for one in (name, "input_ids")))
        _require(compute.all(same, min_count=0).as_py(), f"a row's {name!r} and 'input_ids' differ in length")


def _check_tokens(table: pa.Table, config: PreTrainedConfig, target: str | None) -> None:
    """An id beyond an embedding would stop the next task, on a GPU without a word of why."""
    tokens = getattr(config, "vocab_size", None)
    limits = {
        "input_ids": tokens,
        "token_type_ids": getattr(config, "type_vocab_size", None),
        "labels": target == "labels" and (getattr(config, "decoder_vocab_size", None) or tokens),
    }
    for name, limit in limits.items():
        if limit and name in table.column_names and len(ids := compute.list_flatten(table[name])):
            found = set(compute.unique(ids).to_pylist()) - ({IGNORED} if name == "labels" else set())
            fits = all(type(one) is int and 0 <= one < limit for one in found)
            _require(fits, f"its {name} are not among the model's {limit:,}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def check_importance(tensors: dict[str, Tensor], model: Model) -> None:
    parameters = dict(model.named_parameters())
    for name, codes in tensors.items():
        if name.endswith(".top"):
            _require(codes.numel() == 1 and not codes.is_floating_point(), f"{name} is not one whole number")
            continue
        _require(codes.dtype == torch.uint8 and f"{name}.top" in tensors, f"{name} is not coded in bytes")
        if name in parameters:
            # A head or an embedding may have grown since.
            shape = parameters[name].shape
            fits = codes.shape[1:] == shape[1:] and codes.shape[:1] <= shape[:1]
            _require(fits, f"{name} has the shape {tuple(codes.shape)}, and the model's {tuple(shape)}")


def check_statistics(tensors: dict[str, Tensor]) -> None:
    for name, values in tensors.items():
        # The extremes show any NaN or infinity, and need no copy.
        is_sound = not values.is_complex() and (not values.numel() or all(one.isfinite() for one in values.aminmax()))
        _require(is_sound, f"{name} holds NaN or infinite values")


def check_label_statistics(tensors: dict[str, Tensor], labels: int, width: int) -> None:
    """Each label's count, and any Gaussians: one for each label, or one for all rows under a prefix."""
    shapes: dict[str, tuple[int, ...]] = {"counts": (labels,)}
    gaussians = (name for name in tensors if name.startswith(POOLED) or name in ("means", "directions", "residual"))
    for prefix in {POOLED * name.startswith(POOLED) for name in gaussians}:
        count = 1 if prefix else labels
        parts = {"counts": (count,), "means": (count, width), "directions": (count, DIRECTIONS, width)}
        shapes |= {prefix + name: shape for name, shape in (parts | {"residual": (width, width)}).items()}
    for name, shape in shapes.items():
        found = tuple(tensors[name].shape) if name in tensors else None
        _require(found == shape, f"{name} has the shape {found}, not {shape}")
        _require(tensors[name].is_floating_point(), f"{name} holds {tensors[name].dtype}")
        _require(not name.endswith("counts") or bool((tensors[name] >= 0).all()), "a count is negative")


def check_pseudo_rehearsal(tensors: dict[str, Tensor], labels: int) -> None:
    """What a classifier stores of the labels that it knows from model inversion."""
    if "recalled" in tensors:
        fits = tensors["recalled"].dtype == torch.bool and tensors["recalled"].shape == (labels,)
        _require(fits, "recalled is not one flag for each label")


def _item_type(kind: pa.DataType) -> pa.DataType:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return _item_type(kind.value_type) if is_list else kind


def _require(holds: bool, problem: str) -> None:
    """The caller knows the file's name."""
    if not holds:
        raise ValueError(problem)
