"""Names for the libraries' types, which cost nothing to import."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import datasets
    import peft
    import transformers

type Model = transformers.PreTrainedModel | peft.PeftModel
type Processor = (
    transformers.PreTrainedTokenizerBase | transformers.FeatureExtractionMixin | transformers.BaseImageProcessor
)
type DatasetLike = datasets.Dataset | datasets.IterableDataset
"""Or anything else that `Trainer` takes as one, such as a torch data set."""
type Collator = Callable[[list[Any]], Mapping[str, Any]]
type Outputs = Mapping[str, Any]
"""A `ModelOutput`."""
