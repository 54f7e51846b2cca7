"""From a data set's items to tensors, by the user's collator or by the model's own processor."""

from collections.abc import Mapping
from itertools import compress
from numbers import Real
from typing import Any

import torch
from transformers import (
    DataCollatorWithPadding,
    PreTrainedTokenizerBase,
    SequenceFeatureExtractor,
    default_data_collator,
)

from hf_incremental.architecture import input_names, is_tagger
from hf_incremental.data.encoding import Encoder, raw_columns
from hf_incremental.data.padding import MASK, Batch, trim
from hf_incremental.types import Collator, Model, Processor

LABEL_KEYS = ("labels", "label", "label_ids", "ner_tags")


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class Collation:
    """The way is chosen from the `first` item. `keep_columns` is the opposite of `remove_unused_columns`."""

    def __init__(
        self, first: Any, model: Model, processor: Processor, collator: Collator | None, keep_columns: bool
    ) -> None:
        pads = isinstance(processor, PreTrainedTokenizerBase | SequenceFeatureExtractor)
        self._collator = collator or (DataCollatorWithPadding(processor) if pads else default_data_collator)
        stock = self._collator is default_data_collator or type(self._collator) is DataCollatorWithPadding
        self.inputs = input_names(model) - set(LABEL_KEYS)
        columns = dict(first) if isinstance(first, Mapping) else {}
        self._label_key = next((key for key in LABEL_KEYS if key in columns), None)
        self.encoder: Encoder | None = None
        self._kept: set[str] | None = None
        # Otherwise the items reach the user's collator with all their columns, as they would under `Trainer`.
        if columns and (stock or not keep_columns):
            if self.inputs & columns.keys():
                numbers = {key for key, value in columns.items() if keep_columns and isinstance(plain(value), Real)}
                self._kept = self.inputs | numbers | set(LABEL_KEYS)
            else:
                self.encoder = Encoder(
                    model,
                    processor,
                    raw_columns({k: columns[k] for k in columns if k not in LABEL_KEYS}, is_tagger(model)),
                )
        self._tags = is_tagger(model)
        # The user's collator may make or change the labels, so it gets the real ones, and its own are used.
        self._hides_labels = stock or self.encoder is not None or (self._tags and self._label_key is not None)
        if not self._hides_labels and isinstance(columns.get(self._label_key), str):
            # Names are matched here, unless the collator insists on mapping them itself.
            self._hides_labels = True
            try:
                self([first])
            except KeyError, ValueError, TypeError, AttributeError:
                self._hides_labels = False

    def __call__(self, items: list[Any]) -> Batch:
        """All tensors but the labels."""
        return {
            key: value
            for key, value in self._collated(items).items()
            if key not in LABEL_KEYS and torch.is_tensor(value)
        }

    def model_inputs(self, items: list[Any]) -> Batch:
        return trim({key: value for key, value in self(items).items() if key in self.inputs})

    def labels(self, items: list[Any]) -> list[Any]:
        """One for each item, or none at all."""
        given = [plain(item.get(self._label_key)) for item in items] if self._label_key else []
        if self._hides_labels or None in given:
            masks = [item.get(MASK) for item in items] if self._tags else []
        else:
            collated = self._collated(items)
            given, masks = plain(collated.get("labels", given)), collated.get(MASK, [])
        if not self._tags or self.encoder or not given or not len(masks) or masks[0] is None:
            return given
        # A tagger has a label for each token, so its padding goes as that of the inputs does.
        return [tags and list(compress(tags, plain(mask))) for tags, mask in zip(given, masks, strict=True)]

    def _collated(self, items: list[Any]) -> Mapping[str, Any]:
        if self.encoder:
            return self.encoder(items)
        if self._kept is not None:
            items = [{key: item[key] for key in item if key in self._kept} for item in items]
        if self._hides_labels and self._tags:
            items = [{key: item[key] for key in item if key not in LABEL_KEYS} for item in items]
        elif self._hides_labels and self._label_key:
            items = [{**item, self._label_key: 0} for item in items]
        return self._collator(items)
