"""Sources with typed columns: Parquet files, `save_to_disk` folders and Hub data sets."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from hf_incremental.errors import DataError
from hf_incremental.files.scratch import scratch_folder
from hf_incremental.files.table import Modality, Request, Table

BATCH_ROWS = 256
MISSING_NUMBERS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"]
MEDIA: dict[type, Modality] = {datasets.Image: "image", datasets.Audio: "audio"}


def read_parquet(path: Path, request: Request) -> Table:
    def batches() -> Iterator[pa.RecordBatch]:
        # Without a buffer, a whole row group is held, and most files are one row group.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    try:
        features = datasets.Features.from_arrow_schema(pq.read_schema(path))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is not a readable Parquet file ({error}). Export it again.") from None
    return _table(str(path), features, batches())


def read_saved(path: Path, request: Request) -> Table:
    try:
        saved = datasets.load_from_disk(str(path))
    except (pa.ArrowException, OSError, ValueError, KeyError, IndexError) as error:
        raise DataError(f"{path} is not a readable data set ({error}). Save it again with save_to_disk.") from None
    return _split_table(str(path), saved, request)


def read_hub(name: str, request: Request) -> Table:
    source = {"path": name, "name": request.options.subset, "cache_dir": str(scratch_folder())}
    try:
        builder = datasets.load_dataset_builder(**source)
        splits = datasets.load_dataset(
            **source, **(_csv_options(builder.info.features) if builder.name == "csv" else {})
        )
    except Exception as error:  # The client, its transport and each format's builder raise unrelated types.
        raise DataError(
            f"{name}: no such file or folder, and it cannot be loaded from the Hub ({error.__cause__ or error}). "
            "Check the name and your login; --subset names a configuration."
        ) from error
    return _split_table(name, splits, request)


def _csv_options(features: datasets.Features | None) -> dict[str, Any]:
    """Left to itself, the loader reads the text NA as empty, and without declared types 007 as 7."""
    if not features:
        return {"na_filter": False, "converters": dict.fromkeys(range(1_000), str)}
    numbers = [name for name, one in features.items() if isinstance(one, datasets.Value) and "string" not in one.dtype]
    missing = {name: MISSING_NUMBERS if name in numbers else [""] for name in features}
    return {"keep_default_na": False, "na_values": missing}


def _split_table(name: str, data: datasets.Dataset | datasets.DatasetDict, request: Request) -> Table:
    notes = []
    if isinstance(data, datasets.DatasetDict):
        split = request.choose_split(name, [str(split) for split in data])
        data, notes = data[split], [f"{name}: read the split {split!r}."]
    # As Arrow, cells stay undecoded.
    table = _table(name, data.features, data.with_format("arrow").iter(BATCH_ROWS))
    table.notes += notes
    return table


def _table(name: str, features: datasets.Features, batches: Iterable[pa.RecordBatch | pa.Table]) -> Table:
    class_names = {
        column: inner.names
        for column, feature in features.items()
        if isinstance(inner := getattr(feature, "feature", feature), datasets.ClassLabel)
    }

    def cells() -> Iterator[list[Any]]:
        try:
            for batch in batches:
                columns = {column: batch[column].to_pylist() for column in features}
                for column, names in class_names.items():
                    columns[column] = [_class_name(value, names) for value in columns[column]]
                yield from map(list, zip(*columns.values(), strict=True))
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{name} is damaged ({error}). Export it again.") from None

    media = {column: MEDIA[type(feature)] for column, feature in features.items() if type(feature) in MEDIA}
    return Table(name, list(features), enumerate(cells(), 1), media, declares_labels=bool(class_names))


def _class_name(value: int | list[int] | None, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_class_name(item, names) for item in value]
    # -1 marks a row without a label.
    return names[value] if value is not None and 0 <= value < len(names) else None
