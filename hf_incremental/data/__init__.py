"""Any data set as batches of model inputs, and the one loop that runs a model over them."""

from hf_incremental.data.dataset import DatasetInputs
from hf_incremental.data.inference import Inference, evaluating, inference_batches, on_device
from hf_incremental.data.inputs import Batchable, Inputs, JoinedInputs, ListedInputs, SubsetInputs
from hf_incremental.data.padding import Batch
from hf_incremental.data.stored import StoredInputs

__all__ = [
    "Batch",
    "Batchable",
    "DatasetInputs",
    "Inference",
    "Inputs",
    "JoinedInputs",
    "ListedInputs",
    "StoredInputs",
    "SubsetInputs",
    "evaluating",
    "inference_batches",
    "on_device",
]
