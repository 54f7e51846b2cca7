"""From a language model's raw texts to its tokens."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import datasets
import torch
import transformers

from hf_incremental.architecture import input_names
from hf_incremental.data import Batch
from hf_incremental.data.collation import LABEL_KEYS
from hf_incremental.data.encoding import raw_columns
from hf_incremental.data.long_texts import all_token_ids, shortened
from hf_incremental.data.padding import IGNORED, MASK, SEGMENTS, Padding
from hf_incremental.data.streams import IN_MEMORY_BYTES
from hf_incremental.errors import DataError
from hf_incremental.files.scratch import scratch_folder
from hf_incremental.types import Collator, DatasetLike, Model, Processor

MAX_TOKENS = 1024
BLOCK_TOKENS = 128
_STOCK_COLLATORS = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForLanguageModeling,
    transformers.DataCollatorForSeq2Seq,
)
_INPUTS = ("input_ids", "input_features", "input_values", "pixel_values")
Columns = Mapping[str, list[Any]]
Tokenizing = Callable[[Columns], Columns]


def is_raw(dataset: DatasetLike, model: Model, tokenizer: Processor | None, collator: Collator | None) -> bool:
    """Not if the model or the user's collator can take the items."""
    if isinstance(dataset, Mapping):
        raise DataError(f"Expected the rows of one split, got {type(dataset).__name__}.")
    first = next(iter(dataset), None)
    if first is None:
        raise DataError("The data set has no rows.")
    stock = collator in (None, transformers.default_data_collator) or type(collator) in (*_STOCK_COLLATORS, Padded)
    if not isinstance(first, Mapping) or input_names(model).intersection(first).difference(LABEL_KEYS) or not stock:
        return False
    if tokenizer is None or not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise DataError("Raw texts need a `datasets` data set, and the model's tokenizer as `processing_class`.")
    return True


def text_columns(dataset: DatasetLike) -> tuple[str, str | None]:
    """Those of the texts and of their targets."""
    first = next(iter(dataset))
    target = next((key for key in (*LABEL_KEYS, "target") if isinstance(first.get(key), str)), None)
    return raw_columns({key: value for key, value in first.items() if key != target})[0], target


def mapped(
    dataset: DatasetLike, tokenize: Callable[..., Columns], if_empty: str = "The texts are all empty.", **options: Any
) -> DatasetLike:
    """A plain `map` would hash the tokenizer, and leave a copy of the texts in the user's folder."""
    if isinstance(dataset, datasets.Dataset):
        small = dataset.data.nbytes <= IN_MEMORY_BYTES
        options |= {"keep_in_memory": True} if small else {"cache_file_name": str(scratch_folder() / "rows.arrow")}
        options["new_fingerprint"] = uuid.uuid4().hex
    tokens = dataset.map(tokenize, batched=True, remove_columns=list(next(iter(dataset))), **options)
    if next(iter(tokens), None) is None:
        raise DataError(if_empty)
    return tokens


def required(tokenizer: Processor | None) -> Processor:
    if tokenizer is None:
        raise DataError("The rows cannot be batched. Pass the model's tokenizer as `processing_class`.")
    return tokenizer


def padding_of(model: Model, tokenizer: Processor | None) -> Padding:
    """On the right, where it leaves the positions of the tokens as they are."""
    return Padding(Padding.of(model, tokenizer).token)


@dataclass(frozen=True)
class Padded:
    """A causal model's collator. The stock one needs a padding token, and unlearns it where that also ends a text."""

    padding: Padding
    finish: Callable[[Batch], Batch] = dict

    def __call__(self, items: list[Any]) -> Batch:
        keys = ("input_ids", MASK, "labels")
        rows = [{key: torch.as_tensor(item[key]) for key in keys if key in item} for item in items]
        rows = [{"labels": row["input_ids"].where(row.get(MASK, torch.ones(1)) > 0, IGNORED), **row} for row in rows]
        return self.finish(self.padding.join(rows))


def _texts(columns: Columns, column: str) -> list[str]:
    if not all(isinstance(text, str) for text in columns[column]):
        raise DataError(f"The column {column!r} has a row without a text. Fill or remove it.")
    return columns[column]


def pairs(tokenizer: Processor, column: str, target: str | None, length: int, columns: Columns) -> Columns:
    def short(name: str) -> list[str]:
        return [shortened(text, tokenizer, length) for text in _texts(columns, name)]

    tokens = tokenizer(short(column), text_target=target and short(target), truncation=True, max_length=length)
    return {key: tokens[key] for key in ("input_ids", "labels") if key in tokens}


def pieces(tokenizer: Processor, column: str, causal: bool, length: int, continuous: bool, columns: Columns) -> Columns:
    texts = all_token_ids(_texts(columns, column), tokenizer)
    # What the tokenizer puts around a text, which every piece needs.
    frame = tokenizer("a", return_special_tokens_mask=True)
    own = frame["special_tokens_mask"]
    start, end = frame["input_ids"][: own.index(0)], frame["input_ids"][len(own) - own[::-1].index(0) :]
    if continuous:
        texts = [list(chain.from_iterable(texts))]
    elif causal and not end and tokenizer.eos_token_id is not None:
        texts = [ids and [*ids, tokenizer.eos_token_id] for ids in texts]
    room = max(1, length - len(start) - len(end))
    cut = (start + ids[at : at + room] + end for ids in texts for at in range(0, len(ids), room))
    return {"input_ids": [piece for piece in cut if len(piece) > 1]}


def only_columns(item: Any, kept: set[str]) -> Any:
    if isinstance(item, Mapping) and kept.isdisjoint(item):
        raise DataError(
            f"The rows have no model inputs, only {list(item)}. Tokenize them. `SFTTrainer` does that only for the "
            "rows that it is created with, so create a new one for each task."
        )
    return {key: value for key, value in item.items() if key in kept} if isinstance(item, Mapping) else item


def only_row(batch: Mapping[str, Any]) -> Batch:
    if "labels" not in batch:
        raise DataError(
            f"The rows reach the model without `labels`, only {list(batch)}. Add that column, or target texts "
            "as 'label', or pass a `data_collator` that makes it, such as `DataCollatorForLanguageModeling`."
        )
    if sum(key in batch for key in _INPUTS) != 1:
        raise DataError(f"Expected rows with one kind of input, got {list(batch)}.")
    return {key: batch[key][0] for key in (*_INPUTS, SEGMENTS, MASK, "labels", "position_ids") if key in batch}


def without_padding(row: Batch) -> Batch:
    mask = row.pop(MASK, None)
    return row if mask is None else {key: value[mask.bool()] for key, value in row.items()}
