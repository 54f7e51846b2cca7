"""Names for the libraries' types, which cost nothing to import."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Union

if TYPE_CHECKING:
    import datasets
    import peft
    import transformers

Model: TypeAlias = Union["transformers.PreTrainedModel", "peft.PeftModel"]
Processor: TypeAlias = Union[
    "transformers.PreTrainedTokenizerBase", "transformers.FeatureExtractionMixin", "transformers.BaseImageProcessor"
]
DatasetLike: TypeAlias = Union["datasets.Dataset", "datasets.IterableDataset"]
"""Or anything else that `Trainer` takes as one, such as a torch data set."""
Collator: TypeAlias = Callable[[list[Any]], Mapping[str, Any]]
Outputs: TypeAlias = Mapping[str, Any]
"""A `ModelOutput`."""
