"""Run an exported folder, without torch or Transformers."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from hf_incremental.checkpoint.reporting import reported
from hf_incremental.errors import CheckpointError, IncrementalError
from hf_incremental.files.media import open_image
from hf_incremental.files.table import Item
from hf_incremental.serving.folder import EXPORT_VERSION, GRAPH, INSTALL, SEAL, SETTINGS, TOKENIZER, Settings, seal
from hf_incremental.serving.images import pixel_values
from hf_incremental.serving.runtime import Array, Outputs, Runtime

try:
    import onnxruntime
except ImportError:
    raise IncrementalError(f"An exported model needs ONNX Runtime. {INSTALL}") from None

# Larger batches leave the processor's cache.
BATCH_TOKENS, BATCH_IMAGES = 512, 4
# On a CPU, the fused operator takes longer than the two that it replaces.
_SLOWER = {"SkipLayerNormFusion"}
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
Feed = dict[str, NDArray[np.int64] | Array]


class OnnxRuntime(Runtime):
    description: Settings

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        self._threads = threads or (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        with reported(f"The exported model in {folder} cannot be loaded", "Copy or export it again."):
            settings = json.loads(text := (folder / SETTINGS).read_text(encoding="utf-8"))
            if settings["format_version"] > EXPORT_VERSION:
                raise CheckpointError(f"{folder} was exported by a later release. Upgrade hf_incremental.")
            self.description = Settings(**settings)
            tokenizer = "" if self.description.image else (folder / TOKENIZER).read_text(encoding="utf-8")
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
            self._session = onnxruntime.InferenceSession(
                folder / GRAPH, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER
            )
            if self._session.get_modelmeta().custom_metadata_map.get(SEAL) != seal(text, tokenizer):
                raise ValueError("its files are altered, or are from different exports")
        self._inputs = [one.name for one in self._session.get_inputs()]
        self._outputs = [one.name for one in self._session.get_outputs()]
        if tokenizer:
            self._tokenizer = Tokenizer.from_str(tokenizer)
            self._padding_id = (self._tokenizer.padding or {})["pad_id"]
            # Each batch is padded by itself.
            self._tokenizer.no_padding()

    def learned_labels(self) -> list[str]:
        return [label for label in self.description.labels if label not in self.description.unlearned]

    def run(self, items: Sequence[Item]) -> Outputs:
        if image := self.description.image:
            found = Outputs(truncated=[False] * len(items))
            batches = list(_similar_lengths([BATCH_TOKENS // BATCH_IMAGES] * len(items)))

            def feed(batch: Sequence[int]) -> Feed:
                return {"pixel_values": np.stack([pixel_values(open_image(items[at]["image"]), image) for at in batch])}

        else:
            tokens = self._tokenize(items)
            found = Outputs(truncated=[len(row) == self.description.max_tokens for row in tokens])
            found.word_ids = [row.word_ids for row in tokens] if "tokens" in items[0] else []
            batches = list(_similar_lengths([len(row) for row in tokens]))

            def feed(batch: Sequence[int]) -> Feed:
                return self._padded([tokens[at] for at in batch])

        def run(batch: Sequence[int]) -> list[Array]:
            return self._session.run(None, feed(batch))

        if len(batches) == 1:
            results = [run(batches[0])]
        else:
            # Whole batches side by side keep the cores busier than ONNX Runtime's split of each small product.
            with ThreadPoolExecutor(self._threads) as pool:
                results = list(pool.map(run, batches))
        places = np.argsort([at for batch in batches for at in batch])
        for name, parts in zip(self._outputs, zip(*results, strict=True), strict=True):
            rows = [row for part in parts for row in part]
            setattr(found, name, [rows[place] for place in places])
        return found

    def _tokenize(self, items: Sequence[Item]) -> list[Encoding]:
        if "tokens" in items[0]:
            prefix = self.description.word_prefix
            rows = [[prefix * (at > 0) + word for at, word in enumerate(item["tokens"])] for item in items]
            return self._tokenizer.encode_batch(rows, is_pretokenized=True)
        texts = [self._text(item["text"]) for item in items]
        if "text_pair" in items[0]:
            return self._tokenizer.encode_batch_fast(
                [(text, self._text(item["text_pair"])) for text, item in zip(texts, items, strict=True)]
            )
        return self._tokenizer.encode_batch_fast(texts)

    def _text(self, text: str) -> str:
        return self.description.prompt + (text.lower() if self.description.lowercase else text)

    def _padded(self, rows: Sequence[Encoding]) -> Feed:
        """The longest row is the first."""
        for row in rows:
            row.pad(len(rows[0]), pad_id=self._padding_id)
        return {name: np.array([getattr(row, _FIELDS[name]) for row in rows], np.int64) for name in self._inputs}


def _similar_lengths(lengths: Sequence[int]) -> Iterator[Sequence[int]]:
    order, start = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0
    while start < len(order):
        yield order[start : (start := start + max(1, BATCH_TOKENS // max(1, lengths[order[start]])))]
