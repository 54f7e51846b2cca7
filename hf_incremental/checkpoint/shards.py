"""Write a sharded model's weights as one ordinary file, a tensor at a time."""

import json
from pathlib import Path

import torch
from torch import Tensor

from hf_incremental.backend.overrides import replaced
from hf_incremental.backend.sharding import reshard, whole
from hf_incremental.checkpoint.layout import WEIGHTS
from hf_incremental.types import Model

_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}


def write_sharded(model: Model, folder: Path | None) -> None:
    """Every process must call this. One without a `folder` only hands its shards over."""
    tensors = _stored(model)
    if folder is None:
        for values in tensors.values():
            whole(values)
        return
    # Transformers would gather all the weights at once.
    with replaced(model.config, distributed_config=None), replaced(model, should_save_on_this_rank=bool):
        model.save_pretrained(folder, state_dict={}, save_original_format=False)
    with (folder / WEIGHTS).open("wb") as file:
        file.write(_header(tensors))
        for values in tensors.values():
            file.write(whole(values).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _stored(model: Model) -> dict[str, Tensor]:
    """The widest types come first, which aligns every tensor in the file."""
    reshard(model)
    tensors, sources = model.state_dict(keep_vars=True), model.all_tied_weights_keys
    untied = (item for item in tensors.items() if item[1] is not tensors.get(sources.get(item[0])))
    return dict(sorted(untied, key=lambda item: -item[1].element_size()))


def _header(tensors: dict[str, Tensor]) -> bytes:
    """Of a safetensors file. The library writes one only from tensors that are all in memory."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, values in tensors.items():
        end = start + values.numel() * values.element_size()
        entries[name] = {"dtype": _DTYPES[values.dtype], "shape": list(values.shape), "data_offsets": [start, end]}
        start = end
    content = json.dumps(entries).encode()
    content += b" " * (-len(content) % 8)
    return len(content).to_bytes(8, "little") + content
