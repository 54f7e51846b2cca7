"""From a language model's data set to its rows."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import datasets
import torch
import transformers

from hf_incremental.architecture import input_names
from hf_incremental.data import Batch, ListedInputs
from hf_incremental.data.collation import LABEL_KEYS, Collator
from hf_incremental.data.encoding import max_tokens, raw_columns
from hf_incremental.data.padding import IGNORED, MASK, SEGMENTS, Padding
from hf_incremental.data.sampling import fixed_seed
from hf_incremental.data.streams import IN_MEMORY_BYTES
from hf_incremental.errors import DataError
from hf_incremental.files.scratch import scratch_folder
from hf_incremental.tasks.language import CausalLM, LanguageTask, Seq2Seq

MAX_TOKENS = 1024
BLOCK_TOKENS = 128
MASKING_TRIES = 20
_STOCK_COLLATORS = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForLanguageModeling,
    transformers.DataCollatorForSeq2Seq,
)
_INPUTS = ("input_ids", "input_features", "input_values", "pixel_values")


def tokenized(
    kind: LanguageTask,
    dataset: Any,
    model: Any,
    tokenizer: Any,
    collator: Collator | None,
    length: int | None = None,
    continuous: bool = False,
) -> tuple[Any, Collator]:
    """The data set and collator to train with. Raw texts are tokenized, and anything else stays as it is.

    A text beyond `length` becomes several rows. The rows of a `continuous` text run into one another.
    """
    if isinstance(dataset, Mapping):
        raise DataError(f"Expected the rows of one split, got {type(dataset).__name__}.")
    first = next(iter(dataset), None)
    if first is None:
        raise DataError("The data set has no rows.")
    stock = collator in (None, transformers.default_data_collator) or type(collator) in (*_STOCK_COLLATORS, _Padded)
    if not isinstance(first, Mapping) or input_names(model).intersection(first).difference(LABEL_KEYS) or not stock:
        return dataset, collator or _collator(kind, model, tokenizer)
    if tokenizer is None or not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise DataError("Raw texts need a `datasets` data set, and the model's tokenizer as `processing_class`.")
    target = next((key for key in (*LABEL_KEYS, "target") if isinstance(first.get(key), str)), None)
    column = raw_columns({key: value for key, value in first.items() if key != target})[0]
    limit = max_tokens(model, tokenizer) or length or MAX_TOKENS
    length = min(limit, length or (BLOCK_TOKENS if continuous else MAX_TOKENS))
    if isinstance(kind, Seq2Seq):
        encode = partial(_pairs, tokenizer, column, target, length)
    else:
        encode = partial(_pieces, tokenizer, column, isinstance(kind, CausalLM), length, continuous)
    rows = dataset.map(encode, batched=True, remove_columns=list(first), **_uncached(dataset))
    if next(iter(rows), None) is None:
        raise DataError("The texts are all empty.")
    masks = getattr(collator, "mlm", False) and kind.flag == "masked-lm"
    return rows, collator if masks and collator else _collator(kind, model, tokenizer)


def _uncached(dataset: Any) -> dict[str, Any]:
    """`map` would hash the tokenizer, and leave a copy of the rows in the user's folder."""
    if not isinstance(dataset, datasets.Dataset):
        return {}
    small = dataset.data.nbytes <= IN_MEMORY_BYTES
    place = {"keep_in_memory": True} if small else {"cache_file_name": str(scratch_folder() / "rows.arrow")}
    return {"new_fingerprint": uuid.uuid4().hex, **place}


def _collator(kind: LanguageTask, model: Any, tokenizer: Any) -> Collator:
    if isinstance(kind, CausalLM):
        return _Padded(padding_of(model, tokenizer))
    if tokenizer is None:
        raise DataError("The rows cannot be batched. Pass the model's tokenizer as `processing_class`.")
    if isinstance(kind, Seq2Seq):
        return transformers.DataCollatorForSeq2Seq(tokenizer, model)
    return transformers.DataCollatorForLanguageModeling(tokenizer)


def padding_of(model: Any, tokenizer: Any) -> Padding:
    """On the right, where it leaves the positions of the tokens as they are."""
    return Padding(Padding.of(model, tokenizer).token)


@dataclass(frozen=True)
class _Padded:
    """A causal model's collator. The stock one needs a padding token, and unlearns it where that also ends a text."""

    padding: Padding

    def __call__(self, items: list[Any]) -> Batch:
        keys = ("input_ids", MASK, "labels")
        rows = [{key: torch.as_tensor(item[key]) for key in keys if key in item} for item in items]
        return self.padding.join(
            [{"labels": row["input_ids"].where(row.get(MASK, torch.ones(1)) > 0, IGNORED), **row} for row in rows]
        )


def _texts(columns: Mapping[str, list[Any]], column: str) -> list[str]:
    if not all(isinstance(text, str) for text in columns[column]):
        raise DataError(f"The column {column!r} has a row without a text. Fill or remove it.")
    return columns[column]


def _pairs(tokenizer: Any, column: str, target: str | None, length: int, columns: Any) -> dict[str, Any]:
    tokens = tokenizer(
        _texts(columns, column), text_target=target and _texts(columns, target), truncation=True, max_length=length
    )
    return {key: tokens[key] for key in ("input_ids", "labels") if key in tokens}


def _pieces(tokenizer: Any, column: str, causal: bool, length: int, continuous: bool, columns: Any) -> dict[str, Any]:
    texts = tokenizer(_texts(columns, column), add_special_tokens=False, verbose=False)["input_ids"]
    # What the tokenizer puts around a text, which every piece needs.
    frame = tokenizer("a", return_special_tokens_mask=True)
    own = frame["special_tokens_mask"]
    start, end = frame["input_ids"][: own.index(0)], frame["input_ids"][len(own) - own[::-1].index(0) :]
    if continuous:
        texts = [list(chain.from_iterable(texts))]
    elif causal and not end and tokenizer.eos_token_id is not None:
        texts = [ids and [*ids, tokenizer.eos_token_id] for ids in texts]
    room = max(1, length - len(start) - len(end))
    pieces = (start + ids[at : at + room] + end for ids in texts for at in range(0, len(ids), room))
    return {"input_ids": [piece for piece in pieces if len(piece) > 1]}


def listed_rows(
    kind: LanguageTask, items: Iterable[Any], model: Any, tokenizer: Any, collator: Collator, keep_columns: bool = False
) -> ListedInputs:
    """What the collator makes of each item alone. Its random masks are the same in every run."""
    kept = input_names(model) | {*LABEL_KEYS, "seq_lengths"}
    rows: list[Batch] = []
    with fixed_seed():
        for item in items:
            if isinstance(item, Mapping) and not keep_columns:
                if kept.isdisjoint(item):
                    raise DataError(
                        f"The rows have no model inputs, only {list(item)}. Tokenize them. `SFTTrainer` does that only "
                        "for the rows that it is created with, so create a new one for each task."
                    )
                item = {key: value for key, value in item.items() if key in kept}
            # A short row may draw no mask.
            tries = range(MASKING_TRIES if kind.flag == "masked-lm" else 1)
            rows += next(filter(None, (_predictable(kind, collator([item])) for _ in tries)), [])
    return ListedInputs(rows, padding_of(model, tokenizer))


def _predictable(kind: LanguageTask, batch: Mapping[str, Any]) -> list[Batch]:
    return [row for row in _unpacked(kind, batch) if (kind.predicted(row["labels"]) != IGNORED).any()]


def _unpacked(kind: LanguageTask, batch: Mapping[str, Any]) -> Iterator[Batch]:
    if "labels" not in batch:
        raise DataError(
            f"The rows reach the model without `labels`, only {list(batch)}. Add that column, or target texts "
            "as 'label', or pass a `data_collator` that makes it, such as `DataCollatorForLanguageModeling`."
        )
    if sum(key in batch for key in _INPUTS) != 1:
        raise DataError(f"Expected rows with one kind of input, got {list(batch)}.")
    row = {key: batch[key][0] for key in (*_INPUTS, SEGMENTS, MASK, "labels") if key in batch}
    if isinstance(kind, Seq2Seq):
        targets = row.pop("labels")
        row = row if "input_ids" not in row else _tokens(row)
        yield row | {"labels": targets[targets != IGNORED]}
        return
    # Packing joins several texts in a row, each of which counts its positions from zero.
    starts = (batch["position_ids"][0] == 0).nonzero()[:, 0].tolist() if "position_ids" in batch else []
    for start, end in pairwise([*sorted({0, *starts}), None]):
        yield _tokens({key: value[start:end] for key, value in row.items()})


def _tokens(row: Batch) -> Batch:
    mask = row.pop(MASK, None)
    return row if mask is None else {key: value[mask.bool()] for key, value in row.items()}
