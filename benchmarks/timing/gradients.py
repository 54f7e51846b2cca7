"""Jobs for the exact Fisher. The other methods get the same rows in batches sorted by length, and run in either
environment."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from timing.job import Figures, timed
from timing.rows import read

Batch = dict[str, Tensor]
Sums = dict[str, Tensor]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH_ROWS, BATCH_TOKENS, BLOCK, WARM_UP, ROUNDS = 32, 1024, 128, 8, 2
# torch.func and Opacus hold every row's gradient at once, so their batches are cut to this many values.
PEER_VALUES = {"cpu": 2**28, "cuda": 2**32}


class Case:
    """A trained classifier with some of its rows, or a language model with blocks of a text."""

    def __init__(self, model: str, rows: str, count: int, pixels: int | None, attention: str | None) -> None:
        options = {"attn_implementation": attention} if attention else {}
        if Path(rows).is_dir():
            self.model = transformers.AutoModelForImageClassification.from_pretrained(model)
            self.processor = transformers.AutoImageProcessor.from_pretrained(model, size={"shortest_edge": pixels})
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(model)
            auto = "AutoModelForCausalLM" if rows.endswith(".txt") else "AutoModelForSequenceClassification"
            self.model = getattr(transformers, auto).from_pretrained(model, **options)
        self.model.to(DEVICE)
        self.rows = sorted(self._rows(rows, count), key=lambda row: -len(row.get("input_ids", ())))

    def _rows(self, path: str, count: int) -> list[dict[str, Any]]:
        if path.endswith(".txt"):
            self.processor.pad_token = self.processor.eos_token
            ids = self.processor(Path(path).read_text(encoding="utf-8")[: 10 * BLOCK * count])["input_ids"]
            blocks = (ids[start : start + BLOCK] for start in range(0, BLOCK * count, BLOCK))
            return [{"input_ids": block, "labels": block} for block in blocks]
        inputs, labels = (values[:: len(values) // count][:count] for values in read(path))
        if Path(path).is_dir():
            pixels = self.processor([Image.open(file) for file in inputs], return_tensors="pt")["pixel_values"]
            rows = [{"pixel_values": values} for values in pixels]
        else:
            rows = [{"input_ids": ids} for ids in self.processor(inputs, truncation=True)["input_ids"]]
        return [row | {"labels": self.model.config.label2id[label]} for row, label in zip(rows, labels, strict=True)]

    def batches(self, rows: list[dict[str, Any]], most: int) -> Iterator[Batch]:
        while rows:
            size = min(most, BATCH_TOKENS // len(rows[0].get("input_ids", range(64))))
            collate = transformers.default_data_collator
            if "input_ids" in rows[0]:
                collate = transformers.DataCollatorWithPadding(self.processor)
            yield {key: value.to(DEVICE) for key, value in collate(rows[:size]).items()}
            rows = rows[size:]

    @property
    def peer_rows(self) -> int:
        return max(1, min(BATCH_ROWS, PEER_VALUES[DEVICE.type] // self.model.num_parameters()))

    def zeros(self) -> Sums:
        return {name: torch.zeros_like(value) for name, value in self.model.named_parameters()}


def summed_loss(run: Callable[..., Any], batch: Batch) -> Tensor:
    labels, logits = batch["labels"], run(**{key: batch[key] for key in batch if key != "labels"}).logits
    if logits.ndim == 2:
        return functional.cross_entropy(logits, labels, reduction="sum")
    following = functional.pad(labels[:, 1:], (0, 1), value=-100)
    return functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="sum") / (BLOCK - 1)


def ours(case: Case, rows: list[dict[str, Any]]) -> Sums:
    from hf_incremental import compute_fisher

    processor = case.processor if "input_ids" in rows[0] else None
    means = compute_fisher(case.model, rows, processor)
    return {name: mean.mul_(len(rows)) for name, mean in means.items()}


def plain(case: Case, rows: list[dict[str, Any]]) -> None:
    for batch in case.batches(rows, BATCH_ROWS):
        torch.autograd.grad(summed_loss(case.model, batch), list(case.model.parameters()))


def loop(case: Case, rows: list[dict[str, Any]]) -> Sums:
    sums = case.zeros()
    for batch in case.batches(rows, 1):
        gradients = torch.autograd.grad(summed_loss(case.model, batch), list(case.model.parameters()))
        torch._foreach_addcmul_(list(sums.values()), gradients, gradients)
    return sums


def torch_func(case: Case, rows: list[dict[str, Any]]) -> Sums:
    def loss(weights: Sums, row: Batch) -> Tensor:
        def run(**batch: Tensor) -> Any:
            return torch.func.functional_call(case.model, weights, (), batch)

        return summed_loss(run, {key: value[None] for key, value in row.items()})

    sums, weights = case.zeros(), {name: value.detach() for name, value in case.model.named_parameters()}
    for batch in case.batches(rows, case.peer_rows):
        # Building the mask branches on its values, which vmap cannot follow.
        seen = batch["attention_mask"].bool()[:, None, None].expand(-1, 1, batch["input_ids"].shape[1], -1)
        batch["attention_mask"] = torch.where(seen, 0.0, -1e9)
        for name, gradients in torch.vmap(torch.func.grad(loss), (None, 0))(weights, batch).items():
            sums[name] += gradients.square_().sum(0)
    return sums


def opacus(case: Case, rows: list[dict[str, Any]]) -> Sums:
    from opacus import GradSampleModule

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    sums, wrapped = case.zeros(), GradSampleModule(case.model, loss_reduction="sum", strict=False)
    # Its hooks work only in training mode, and need position ids for each row.
    for module in case.model.modules():
        module.training = isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm)
    for batch in case.batches(rows, case.peer_rows):
        ids = batch["input_ids"]
        summed_loss(wrapped, batch | {"position_ids": torch.arange(ids.shape[1]).to(ids).expand_as(ids)}).backward()
        for name, parameter in case.model.named_parameters():
            sums[name] += parameter.grad_sample.square_().sum(0)
        wrapped.zero_grad(set_to_none=True)
    wrapped.to_standard_module()
    return sums


def measure(method: str, model: str, rows: str, count: int, pixels: int | None = None) -> Figures:
    """The best of some rounds. "norms" lets the methods' results be compared."""
    case = Case(model, rows, count, pixels, "eager" if method == "torch_func" else None)
    run, rounds = globals()[method], []
    # A GPU's convolutions would otherwise round to 10 bits, and differently for each batch size.
    torch.backends.cudnn.allow_tf32 = False
    run(case, case.rows[:: max(1, count // WARM_UP)][: count // 4])
    for _ in range(ROUNDS if method in ("ours", "plain") else 1):
        with timed() as figures:
            sums = run(case, case.rows)
        rounds.append(figures)
    norms = {name: float(total.double().norm()) for name, total in (sums or {}).items()}
    return min(rounds, key=lambda figures: figures["seconds"]) | {"norms": norms}
