"""Any data set as batches of model inputs, and the one loop that runs a model over them."""

from hf_incremental.rows.data_set import DatasetRows
from hf_incremental.rows.padding import Batch
from hf_incremental.rows.sources import JoinedRows, ListedRows, Rows, SomeRows, Source
from hf_incremental.rows.stored import StoredRows
from hf_incremental.rows.sweep import evaluating, for_each_row, on_device, sweep

__all__ = [
    "Batch",
    "DatasetRows",
    "JoinedRows",
    "ListedRows",
    "Rows",
    "SomeRows",
    "Source",
    "StoredRows",
    "evaluating",
    "for_each_row",
    "on_device",
    "sweep",
]
