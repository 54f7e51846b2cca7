"""Check what a state's files hold. Checksums show that they are whole, not that their author wrote sound ones."""

from typing import Any

import datasets
import pyarrow as pa
import torch
from pyarrow import compute, parquet
from torch import Tensor

from hf_incremental.heads.statistics import DIRECTIONS

_MEDIA = ("image", "audio")
_NUMERIC = ("weight", "task", "held_out", "input_ids", "token_type_ids", "attention_mask", "pixel_values")


def read_rows(content: bytes) -> datasets.Dataset:
    """Only numbers, texts and bytes. With a struct, or with the features that `datasets` keeps in a file's metadata,
    a cell could name a file or a URL to be opened."""
    table = parquet.read_table(pa.BufferReader(content)).replace_schema_metadata()
    for column in table.schema:
        kind = _item_type(column.type)
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.null())
        if column.name in _MEDIA:
            _require(kind in (pa.binary(), pa.large_binary(), pa.null()), f"{column.name!r} holds {kind}, not bytes")
        else:
            is_text = kind in (pa.string(), pa.large_string()) and column.name not in _NUMERIC
            _require(is_number or is_text, f"the column {column.name!r} holds {kind}")
    return datasets.Dataset(table)


def check_settings(settings: dict[str, Any]) -> None:
    """Those that the next task of fine-tuning inherits."""
    _require(isinstance(settings.get("replay"), str), "its settings lack 'replay'")
    for name in ("replay_per_label", "replay_rows"):
        budget = settings.get(name, 0)
        _require(budget is None or (isinstance(budget, int) and budget > 0), f"its setting {name!r} is not a count")


def check_rows(rows: datasets.Dataset, task: str, labels: list[str], model: Any) -> None:
    columns = set(rows.column_names)
    _require(bool(columns - {"label", "labels", "weight", "task", "held_out"}), "it has no column of inputs")
    if task == "classification":
        _require(columns >= {"label", "weight"}, "it lacks the column 'label' or 'weight'")
        _require(set(rows["label"][:]) <= set(labels), "a row's label is not one of the manifest's")
    if "weight" in columns:
        _require(all(weight is not None and 0 <= weight < 2**63 for weight in rows["weight"][:]), "a weight is unsound")
    if "input_ids" in columns and (ids := compute.list_flatten(rows.with_format("arrow")["input_ids"][:])):
        tokens, found = model.config.get_text_config().vocab_size, compute.min_max(ids).as_py()
        fits = pa.types.is_integer(ids.type) and not ids.null_count and 0 <= found["min"] <= found["max"] < tokens
        _require(fits, f"its input_ids are not among the model's {tokens:,} tokens")


def check_importance(tensors: dict[str, Tensor], model: Any) -> None:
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
        _require(not values.is_complex() and bool(values.isfinite().all()), f"{name} holds NaN or infinite values")


def check_label_statistics(tensors: dict[str, Tensor], labels: int, width: int) -> None:
    """Each label's count, and any Gaussians: one for each label, or one for all rows under a prefix."""
    shapes: dict[str, tuple[int, ...]] = {"counts": (labels,)}
    for prefix in (name.removesuffix("means") for name in tensors if name.endswith("means")):
        count = 1 if prefix else labels
        parts = {"counts": (count,), "means": (count, width), "directions": (count, DIRECTIONS, width)}
        shapes |= {prefix + name: shape for name, shape in (parts | {"residual": (width, width)}).items()}
    for name, shape in shapes.items():
        found = tuple(tensors[name].shape) if name in tensors else None
        _require(found == shape, f"{name} has the shape {found}, not {shape}")
        _require(tensors[name].is_floating_point(), f"{name} holds {tensors[name].dtype}")
    _require(bool((tensors["counts"] >= 0).all()), "a count is negative")


def _item_type(kind: pa.DataType) -> pa.DataType:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return _item_type(kind.value_type) if is_list else kind


def _require(holds: bool, problem: str) -> None:
    """The caller knows the file's name."""
    if not holds:
        raise ValueError(problem)
