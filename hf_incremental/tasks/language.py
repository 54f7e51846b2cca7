"""What language models share. Their labels are tokens, and part of their inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from numbers import Integral
from statistics import median
from typing import Any, ClassVar

from torch import Tensor, nn

from hf_incremental.architecture import input_names
from hf_incremental.config import Decoding, IncrementalConfig, check_range
from hf_incremental.data import Batch, Inputs, ListedInputs, on_device
from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.collation import LABEL_KEYS
from hf_incremental.data.encoding import max_tokens
from hf_incremental.data.examples import Examples, SampledExamples
from hf_incremental.data.padding import IGNORED
from hf_incremental.data.sampling import fixed_seed, shuffled
from hf_incremental.data.streams import is_stream, sample_of
from hf_incremental.errors import DataError
from hf_incremental.files.conversations import Conversation
from hf_incremental.files.table import Item, Target
from hf_incremental.state import State
from hf_incremental.strategies.base import Strategy
from hf_incremental.strategies.batch_norm.strategy import FrozenBatchNorm
from hf_incremental.strategies.context import TaskContext
from hf_incremental.strategies.distillation.language import TokenDistillation
from hf_incremental.strategies.fisher.strategy import FisherInformation
from hf_incremental.strategies.pseudo_rehearsal import generation
from hf_incremental.strategies.pseudo_rehearsal.strategy import GENERATED_ROWS, GENERATED_TOKENS, GenerativeReplay
from hf_incremental.strategies.replay.strategy import SampleReplay, budget_of
from hf_incremental.tasks import conversations, texts
from hf_incremental.tasks.answers import answers
from hf_incremental.tasks.base import TaskType
from hf_incremental.tasks.tokens import token_losses
from hf_incremental.types import Collator, DatasetLike, Outputs, Processor

SAMPLE_ROWS = 256
FISHER_TOKENS = 8192
# Beside replay, a stronger start costs much of the new task and saves little.
FIRST_STRENGTH = 0.1
# As a share of the weights' root mean square. This gives BERT 1e-4, GPT-2 2.5e-4 and T5 1e-3.
RATE_BY_SIZE, RATES, SIZED_ROWS = 2e-3, (1e-4, 1e-3), 64


class LanguageTask(TaskType):
    protects_weights = targets_follow_tokens = stays_sharded = True
    target_column = "labels"
    decoder: ClassVar[str | None] = "text"
    file_target: ClassVar[Target] = "text"
    # Their examples are long, and their logits as wide as the vocabulary.
    batch_size, inference_batch_size = 8, 64
    _collations = 1
    """How often an item is collated, at most, until it has a token to predict."""
    _sample: ClassVar[generation.Sampler]
    _encode_conversation: ClassVar[Callable[[ChatTemplate, Conversation, int], Iterator[conversations.Encoded]]]

    def strategies(self, config: IncrementalConfig) -> list[Strategy]:
        fisher = FisherInformation(max_tokens=FISHER_TOKENS)
        regularisers = self.regularisers(config, fisher, FIRST_STRENGTH)
        distillation = TokenDistillation(self.predicted, self.target_logits)
        # Shut-off must be in place for the distillation's passes.
        return [
            GenerativeReplay(self._generated),
            SampleReplay(),
            fisher,
            FrozenBatchNorm(),
            *regularisers,
            distillation,
        ]

    def training_defaults(
        self, dataset: DatasetLike, processor: Processor, state: State | None = None
    ) -> dict[str, float]:
        """Adam's steps have the size of its rate, so larger weights need more. Quantised ones hide their size."""
        weights = [one for name, one in self.model.named_parameters() if one.ndim == 2 and "lora_" not in name]
        if not all(one.is_floating_point() for one in weights):
            return {}
        sizes = [float(one.detach()[:SIZED_ROWS].float().square().mean().sqrt()) for one in weights]
        return {"learning_rate": min(max(RATE_BY_SIZE * median(sizes), RATES[0]), RATES[1])}

    def predicted(self, labels: Tensor) -> Tensor:
        """The token that the logits at each position are to predict."""
        return labels

    def target_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        # Indices found on the host, where a mask would make it wait for the device.
        places = self.counted(batch).flatten().nonzero()[:, 0]
        logits = self.outputs(model, on_device(batch, next(model.parameters())))["logits"].flatten(0, 1)
        return logits.index_select(0, places.to(logits.device, non_blocking=True))

    def counted(self, batch: Batch) -> Tensor:
        return self.predicted(batch["labels"]) != IGNORED

    def amount(self, batch: Batch) -> Tensor | int:
        return self.counted(batch).sum() if "labels" in batch else 1

    def output_layer(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    def per_example_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return token_losses(outputs["logits"], self.predicted(batch["labels"]))

    def predictions(self, outputs: Outputs, batch: Batch) -> list[Any]:
        losses, tokens = self.per_example_loss(outputs, batch), self.counted(batch).sum(1)
        return list(zip(losses.tolist(), tokens.tolist(), strict=True))

    def metrics(self, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
        """The loss is in nats for each predicted token."""
        tokens = sum(count for _, count in predictions)
        return {"loss": math.fsum(mean * count for mean, count in predictions) / max(1, tokens), "tokens": tokens}

    def contents(self, inputs: Inputs, targets: Sequence[Any]) -> Sequence[Any]:
        return [row["labels"].tolist() for row in inputs.unpadded(range(len(inputs)))]

    def tokenized(
        self, dataset: DatasetLike, processor: Processor | None, length: int | None = None, continuous: bool = False
    ) -> tuple[DatasetLike, Collator]:
        """Raw texts are tokenized, and anything else stays as it is. A text beyond `length` becomes several examples,
        and the rows of a `continuous` text run into one another."""
        if (length := self.max_length if length is None else length) is not None:
            check_range("--max-length", length, Integral, 4)
        if not texts.is_raw(dataset, self.model, processor, self.collator):
            return dataset, self.collator or self._collator(processor)
        limit = max_tokens(self.model, processor) or length or texts.MAX_TOKENS
        if column := self._conversation_column(dataset, processor):
            encode = partial(type(self)._encode_conversation, ChatTemplate.of(self.model, processor))
            length = min(limit, length or conversations.MAX_TOKENS)
            return conversations.tokenized(dataset, column, encode, length), self._collator(processor)
        columns = texts.text_columns(dataset)
        length = min(limit, length or (texts.BLOCK_TOKENS if continuous else texts.MAX_TOKENS))
        return texts.mapped(dataset, self._tokenizing(processor, *columns, length, continuous)), self._collator(
            processor
        )

    def _tokenizing(
        self, tokenizer: Processor, column: str, target: str | None, length: int, continuous: bool
    ) -> texts.Tokenizing:
        return partial(texts.pieces, tokenizer, column, False, length, continuous)

    def _conversation_column(self, dataset: DatasetLike | None, processor: Processor | None) -> str | None:
        return None

    def _collator(self, tokenizer: Processor | None) -> Collator:
        return texts.Padded(texts.padding_of(self.model, tokenizer))

    def encode(self, dataset: DatasetLike, processor: Processor | None) -> Examples:
        dataset, collator = self.tokenized(dataset, processor)
        return self._listed([row for rows in self._collated(dataset, collator) for row in rows], processor)

    def training_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples:
        wanted, args = max(SAMPLE_ROWS, budget_of(context, "replay_rows")), context.args
        sample = self._sampled(dataset, context, wanted, args.seed)
        if not len(sample):
            raise DataError("No row has a token to predict. Check the rows' `labels` and their length.")
        if len(sample.items) == wanted:
            endless = max(wanted, context.step_rows * args.max_steps)
            sample.dataset_size = endless if is_stream(dataset) else len(sample.dataset)
        return sample

    def old_examples(self, dataset: DatasetLike | None, context: TaskContext) -> Examples:
        if dataset is not None:
            return self.training_examples(dataset, context)
        if not len(examples := self._generated(context, GENERATED_ROWS[1], GENERATED_TOKENS[1])):
            raise DataError("This model cannot sample rows from itself. Prepare it on a sample of its old data.")
        return examples

    def evaluation_examples(self, dataset: DatasetLike, context: TaskContext) -> Examples:
        return self._sampled(dataset, context, SAMPLE_ROWS, 0)

    def generate(self, items: Sequence[Item], processor: Processor, decoding: Decoding) -> list[str]:
        return answers(self.model, processor, items, decoding)

    def _sampled(self, dataset: DatasetLike, context: TaskContext, size: int, seed: int) -> SampledExamples:
        dataset, collator = self.tokenized(dataset, context.processor)
        items = sample_of(dataset, size, seed)
        found = self._collated(list(items.values()), collator)
        origins = [origin for origin, rows in zip(items, found, strict=True) for _ in rows]
        listed = self._listed([row for rows in found for row in rows], context.processor)
        return SampledExamples(self, listed.inputs, listed.targets, [], dataset, collator, items, origins, len(items))

    def _generated(self, context: TaskContext, count: int, length: int) -> Examples:
        if context.unlabeled is not None:
            return self._listed(self._unlabeled(context), context.processor)
        count = count if context.config.generated_rows is None else context.config.generated_rows
        length, rows = min(length, max_tokens(self.model, context.processor) or length), []
        if count and self.model.main_input_name == "input_ids":
            sample, seed = type(self)._sample, context.args.seed
            rows = generation.generated(context.inference, sample, context.processor, count, length, seed)
        return self._listed(rows, context.processor)

    def _unlabeled(self, context: TaskContext) -> list[Batch]:
        """A text is its own target."""
        sample = self._sampled(context.unlabeled, context, GENERATED_ROWS[1], context.args.seed)
        context.record["rows_unlabeled"] = len(sample)
        return sample.inputs.unpadded(shuffled(len(sample)))

    def _listed(self, rows: list[Batch], tokenizer: Processor | None) -> Examples:
        return Examples(self, ListedInputs(rows, texts.padding_of(self.model, tokenizer)), [()] * len(rows), [])

    @fixed_seed()
    def _collated(self, items: DatasetLike, collator: Collator) -> list[list[Batch]]:
        """What the collator makes of each item alone. Its random masks are the same in every run."""
        kept, found = input_names(self.model) | {*LABEL_KEYS, "seq_lengths"}, []
        for item in items:
            item = item if self.keep_columns else texts.only_columns(item, kept)
            tries = (self._unpacked(texts.only_row(collator([item]))) for _ in range(self._collations))
            usable = ([row for row in rows if self.counted(row).any()] for rows in tries)
            found.append(next(filter(None, usable), []))
        return found

    def _unpacked(self, row: Batch) -> Iterator[Batch]:
        """Packing joins several texts in a row, each of which counts its positions from zero."""
        starts = (row.pop("position_ids") == 0).nonzero()[:, 0].tolist() if "position_ids" in row else []
        for start, end in pairwise([*sorted({0, *starts}), None]):
            yield texts.without_padding({key: value[start:end] for key, value in row.items()})
