"""One tag for each word or token."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_incremental.architecture import is_tagger
from hf_incremental.config import IncrementalConfig
from hf_incremental.data import Batch, DatasetInputs, Inference
from hf_incremental.data.examples import Examples
from hf_incremental.data.labels import namer, require_labels
from hf_incremental.data.objective import Findings
from hf_incremental.data.padding import IGNORED, spread, unpadded
from hf_incremental.errors import DataError
from hf_incremental.strategies.alignment.growth import HeadGrowth, LabelCounts
from hf_incremental.strategies.alignment.new_tags import NewTagOutputs, like_new_tags
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.batch_norm.strategy import FrozenBatchNorm
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.tagging import TagDistillation
from hf_incremental.strategies.fisher.strategy import FisherInformation
from hf_incremental.strategies.pseudo_rehearsal.tagging import TagRehearsal
from hf_incremental.strategies.pseudo_rehearsal.unlabeled import UnlabeledReplay
from hf_incremental.strategies.replay.strategy import Replay
from hf_incremental.tags import OUTSIDE, entities, entity_type
from hf_incremental.tasks.entity_types import check_new_types, unprotected_types
from hf_incremental.tasks.f1 import F1Task, f1
from hf_incremental.tasks.tokens import token_losses
from hf_incremental.types import DatasetLike, Model, Outputs


class Tagging(F1Task):
    """A target has a name for each of an example's tokens, or None where the loss leaves one out."""

    name = pipeline = "token-classification"
    background = OUTSIDE
    decoder = "tags"
    targets_follow_tokens = True
    auto_classes = ("AutoModelForTokenClassification",)
    file_target, peft_task, batch_size = "tags", "TOKEN_CLS", 16
    # New outputs are not fitted beforehand, and few words are entities, so it takes so many steps to start.
    min_steps, epoch_range = 300, (3, 10)

    @classmethod
    def matches(cls, model: Model) -> bool:
        return is_tagger(model)

    def strategies(self, config: IncrementalConfig) -> list[Strategy]:
        fisher = FisherInformation(self._substitute)
        learning = [HeadGrowth(), FrozenBatchNorm(), TagDistillation(entity_type)]
        rehearsal = TagRehearsal(entity_type, unprotected_types)
        learning += [rehearsal, NewTagOutputs(unprotected_types, rehearsal.examples), LabelCounts()]
        return [
            Replay(per_label=True),
            UnlabeledReplay(like_new_tags),
            fisher,
            *learning,
            *self.regularisers(config, fisher),
        ]

    def first_defaults(self, rows: int) -> dict[str, float]:
        """Its new outputs are fitted beforehand, and every further step turns doubtful entities of the old types."""
        return self._first_epochs(rows) | {"learning_rate": 5e-5}

    def training_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples:
        check_new_types(examples := super().training_examples(dataset, context), context)
        return examples

    def pseudo_labelled(self, inputs: DatasetInputs, positions: list[int], inference: Inference) -> Examples:
        """Only a word's first token has had a tag to learn."""
        found, starts = super().pseudo_labelled(inputs, positions, inference), inputs.word_ids()
        for tags, words in zip(found.targets, [starts[at] for at in positions], strict=True) if starts else ():
            tags[:] = [None if word is None else tag for tag, word in zip(tags, words, strict=True)]
        return found

    def targets(self, inputs: DatasetInputs, names: Sequence[str]) -> list[Any]:
        name, starts, found = namer(names), inputs.word_ids(), []
        for position, tags in enumerate(require_labels(inputs)):
            wanted = inputs.word_count(position) if starts else int(inputs.lengths[position])
            if not isinstance(tags, list) or (wanted and len(tags) != wanted):
                raise DataError(
                    f"Row {position} has the tags {tags!r}. Expected a list of {wanted}, one for each token."
                )
            if not all(tag is None or isinstance(tag, str | int) for tag in tags):
                raise DataError(f"Row {position} has the tags {tags!r}. Expected names or integer ids.")
            named = [(name(tag) if tag >= 0 else None) if isinstance(tag, int) else tag for tag in tags]
            found.append([None if word is None else named[word] for word in starts[position]] if starts else named)
        return found

    def label_tensors(self, targets: Sequence[Any], names: Sequence[str], batch: Batch) -> Batch:
        ids = {name: index for index, name in enumerate(names)}
        rows = [torch.tensor([ids.get(tag, IGNORED) for tag in tags]).long() for tags in targets]
        return {"labels": spread(rows, batch, IGNORED)}

    def counted(self, batch: Batch) -> Tensor:
        return batch["labels"] != IGNORED

    def amount(self, batch: Batch) -> Tensor:
        return self.counted(batch).sum()

    def per_example_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return token_losses(outputs["logits"], batch["labels"])

    def predictions(self, outputs: Outputs, batch: Batch) -> list[Any]:
        names = self.names
        return [[names[id] for id in ids.tolist()] for ids in unpadded(outputs["logits"].argmax(-1), batch)]

    def metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
        """F1 is over whole entities, and accuracy over words."""
        hits = [ours == tag for row in zip(predictions, targets, strict=True) for ours, tag in _scored(*row)]
        return {"accuracy": sum(hits) / max(1, len(hits)), "f1": f1(*self._findings(predictions, targets))}

    def comparable(self, predictions: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        """Rows that never tag a type call its entities "O", so finding those is no mistake."""
        tagged = self.finding_types({tag for row in targets for tag in row if tag is not None})
        outside = next((tag for tag in OUTSIDE if tag in tagged), None)
        # Rows without any entity can only be meant to show false ones.
        if outside is None or len(tagged) == 1:
            return predictions
        return [[tag if entity_type(tag) in tagged else outside for tag in row] for row in predictions]

    def _findings(self, predictions: Sequence[Any], targets: Sequence[Any]) -> tuple[list[Findings], list[Findings]]:
        rows = [_scored(*row) for row in zip(predictions, targets, strict=True)]
        return [entities([ours for ours, _ in row]) for row in rows], [
            entities([tag for _, tag in row]) for row in rows
        ]

    def finding_types(self, labels: Collection[str]) -> set[str]:
        return set(map(entity_type, labels))

    def labels_of(self, target: Any) -> list[str]:
        return [tag for tag in dict.fromkeys(target) if tag is not None]

    def within(self, target: Any, known: Collection[str]) -> Any:
        return [tag if tag is None or tag in known else OUTSIDE[0] for tag in target]


def _scored(prediction: Sequence[str], target: Sequence[str | None]) -> list[tuple[str, str]]:
    return [(ours, tag) for ours, tag in zip(prediction, target, strict=True) if tag is not None]
