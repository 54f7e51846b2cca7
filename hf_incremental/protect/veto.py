"""Keep new labels from taking texts that lack their words, in a classifier whose old rows are gone.

Each token's embedding gets a *mark*: a step along one learned direction, by its word score. The top of the model learns
to read the marks, and to withhold the new labels from counter-examples. The architecture stays as it is.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

from hf_incremental.heads.linear import find_head
from hf_incremental.replay.counter_examples import Scrambler, Text, old_shares, word_scores, word_shares
from hf_incremental.rows import Batch, evaluating
from hf_incremental.rows.padding import Padding

FOLDS = 5
STEPS = 60
HALF_BATCH = 8
MAX_TOKENS = 32
WARMUP_STEPS = 4
TRAINED_SHARE = 1 / 6
LEARNING_RATES = {"top": 1e-4, "head": 1e-3, "direction": 4e-3}
KEEPING_WEIGHT = 0.5
# Of the new rows, scored as if they had not been seen.
ACCEPTED_SHARE = 0.95
CALIBRATION_ROWS = 200
PROBES, PROBE_TOKENS = 128, 4


class Veto:
    """Create it while the model still has its old head, and `teach` it once the head has the new labels."""

    def __init__(
        self, model: Any, tokenizer: Any, old: Tensor, seed: int, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._model, self._seed, self._autocast = model, seed, autocast
        self._padding, self._special = Padding.of(model, tokenizer), tokenizer.all_special_ids
        framed = tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = framed["input_ids"], framed["special_tokens_mask"]
        self._start, self._end = ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]
        self._table = model.get_input_embeddings()
        self._shares = word_shares(tokenizer, len(self._table.weight))
        self._leanings = self._leanings_toward(old)

    def _vectors(self) -> Tensor:
        weight = self._table.weight.detach().cpu()
        return functional.normalize(weight - weight[self._shares > 0].mean(0), dim=1)

    def _framed(self, text: Text) -> Batch:
        return {"input_ids": torch.tensor(self._start + text[:MAX_TOKENS] + self._end)}

    def _logits(self, texts: Sequence[Text]) -> Tensor:
        batch = self._padding.join([self._framed(text) for text in texts])
        with evaluating(self._model), self._autocast():
            return self._model(**{key: value.to(self._model.device) for key, value in batch.items()})["logits"].float()

    @torch.enable_grad()
    def _leanings_toward(self, labels: Tensor) -> Tensor:
        """How far each token raises each label's logit, to first order and in standard deviations."""
        generator = torch.Generator().manual_seed(self._seed)
        probes = self._shares.sqrt().multinomial(PROBES * PROBE_TOKENS, True, generator=generator).view(PROBES, -1)
        seen: list[Tensor] = []
        with self._table.register_forward_hook(lambda _, inputs, output: seen.append(output)):
            logits = self._logits(probes.tolist())
        directions = []
        for lead in (logits - logits.mean(1, keepdim=True)).sum(0)[labels]:
            gradient = torch.autograd.grad(lead, seen[0], retain_graph=True)[0][:, len(self._start) :][:, :PROBE_TOKENS]
            directions.append(functional.normalize(gradient.flatten(1)).view_as(gradient).mean((0, 1)).cpu())
        leanings = torch.stack(directions) @ self._vectors().T
        spread, mean = torch.std_mean(leanings[:, self._shares > 0], 1, keepdim=True)
        return (leanings - mean) / spread.clamp(min=1e-12)

    @contextmanager
    def _marked(self, marks: Tensor, direction: Tensor) -> Iterator[None]:
        with self._table.register_forward_hook(lambda _, ids, output: output + marks[ids[0]][..., None] * direction):
            yield

    def _marks(self, texts: list[Text]) -> list[Tensor]:
        """For each fold the marks that the other folds give, and last those of all texts. A text scores higher by
        its own words than an unseen one would, so it is trained on with marks that it has no part in."""
        old, vectors = old_shares(self._shares, self._leanings), self._vectors()
        parts = ([text for at, text in enumerate(texts) if at % FOLDS != fold] for fold in range(FOLDS + 1))
        scores = torch.stack([word_scores(part, old, vectors) for part in parts])
        # Only telling words are marked much. Marks on ordinary ones would disturb the old labels' texts.
        marks = scores.clamp(min=0).square() / 2
        marks[:, self._special] = 0
        return list(marks.to(self._model.device))

    def teach(self, rows: Sequence[Text], is_new: Tensor, progress: str | None = None) -> list[Batch]:
        """Confine the outputs `is_new` to texts like `rows`. Returns the counter-examples, in random order."""
        texts = [text for row in rows if (text := [token for token in row if token not in self._special])]
        if len(texts) < FOLDS:
            return []
        chance, marks = random.Random(self._seed), self._marks(texts)
        batches = [(fold, batch) for fold in range(FOLDS) for batch in self._batches(texts[fold::FOLDS], fold)]
        chance.shuffle(batches)
        is_new = is_new.to(self._model.device)
        direction = self._train([(marks[fold], batch) for fold, batch in batches], is_new, progress)
        with torch.no_grad():
            margins = []
            for fold in range(FOLDS):
                part = texts[fold::FOLDS]
                with self._marked(marks[fold], direction):
                    logits = self._logits(chance.sample(part, min(len(part), CALIBRATION_ROWS // FOLDS)))
                margins.append(logits[:, is_new].amax(1) - logits[:, ~is_new].amax(1))
            if (bias := find_head(self._model).bias) is not None:
                bias[is_new] -= torch.cat(margins).quantile(1 - ACCEPTED_SHARE)
            self._table.weight.addr_(marks[-1], direction)
        return [self._framed(text) for _, batch in batches for text in batch[HALF_BATCH:]]

    def _batches(self, texts: list[Text], fold: int) -> list[list[Text]]:
        """Examples followed by as many counter-examples, of like length."""
        scrambler = Scrambler([text[:MAX_TOKENS] for text in texts], self._shares, self._leanings, self._seed + fold)
        count = STEPS // FOLDS * HALF_BATCH
        ours, theirs = (
            sorted((make() for _ in range(count)), key=len) for make in (scrambler.example, scrambler.counter_example)
        )
        return [ours[at : at + HALF_BATCH] + theirs[at : at + HALF_BATCH] for at in range(0, count, HALF_BATCH)]

    @torch.enable_grad()
    def _train(self, batches: list[tuple[Tensor, list[Text]]], is_new: Tensor, progress: str | None) -> Tensor:
        """Train the top of the model, and return the marks' direction."""
        with torch.no_grad():
            previous = [self._logits(texts) for _, texts in batches]
        direction = torch.zeros_like(self._table.weight[0]).requires_grad_()
        head = [parameter for parameter in find_head(self._model).parameters() if parameter.requires_grad]
        groups: dict[str, Sequence[Tensor]] = {"top": _top(self._model), "head": head, "direction": [direction]}
        optimizer = torch.optim.Adam([{"params": groups[name], "lr": rate} for name, rate in LEARNING_RATES.items()])
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1, 1.5 * (1 - step / len(batches)))
        )
        trained = [parameter for group in groups.values() for parameter in group]
        bar = tqdm(batches, desc=progress, disable=not progress, leave=False)
        for (marks, texts), before in zip(bar, previous, strict=True):
            with self._marked(marks, direction):
                _loss(self._logits(texts), before, is_new).backward(inputs=trained)
            nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return direction.detach()


def _top(model: Any) -> list[Tensor]:
    """The last trainable weights below the head."""
    others = {model.get_input_embeddings().weight, *find_head(model).parameters()}
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in others]
    below = torch.tensor([0, *(parameter.numel() for parameter in weights)]).cumsum(0)
    return [weight for weight, end in zip(weights, below[1:], strict=True) if end > (1 - TRAINED_SHARE) * below[-1]]


def _loss(logits: Tensor, before: Tensor, is_new: Tensor) -> Tensor:
    """An example keeps a new label if it had one, a counter-example loses it, and nothing else changes."""

    def margin(values: Tensor) -> Tensor:
        return values[:, is_new].logsumexp(1) - values[:, ~is_new].logsumexp(1)

    def change(outputs: Tensor) -> Tensor:
        moved = (logits - before)[:, outputs]
        spread = moved.amax(1) - moved.amin(1)
        return functional.smooth_l1_loss(spread, torch.zeros_like(spread), reduction="none")

    is_example = (torch.arange(len(logits), device=logits.device) < HALF_BATCH).float()
    vetoing = functional.binary_cross_entropy_with_logits(margin(logits), is_example * (margin(before) + 2).sigmoid())
    return vetoing + KEEPING_WEIGHT * ((1.2 - is_example) * change(~is_new) + is_example * change(is_new)).mean()
