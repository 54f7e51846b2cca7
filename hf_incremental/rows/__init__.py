"""Any data set as batches of model inputs, and the one loop that runs a model over them."""

from hf_incremental.rows.padding import Batch
from hf_incremental.rows.sources import DatasetRows, JoinedRows, Rows, StoredRows
from hf_incremental.rows.sweep import evaluating, sweep

__all__ = ["Batch", "DatasetRows", "JoinedRows", "Rows", "StoredRows", "evaluating", "sweep"]
