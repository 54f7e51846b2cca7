"""Time the exact Fisher beside a plain batched forward and backward pass, a row-by-row loop, torch.func and Opacus.

Models are built from configurations and rows are random, since neither changes the work. All but the loop get the same
batches, sorted by length. Opacus is no dependency, and goes in a folder of its own:
    pip install --no-deps --target PEER opacus opt_einsum
"""

import argparse
import copy
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hf_incremental.protect.squared_gradients import squared_gradients
from hf_incremental.rows import Batch, sweep

Sums = dict[str, Tensor]
CLASSES = 10
# The peers hold every row's gradient at once, so their batches are cut to this many values.
PEER_VALUES = {"cpu": 2**28, "cuda": 2**32}


class RandomRows:
    def __init__(self, count: int, tokens: tuple[int, int] | None = None, pixels: int = 0) -> None:
        self.lengths = np.random.default_rng(0).integers(*tokens, count) if tokens else np.zeros(count, dtype=int)
        self._values = [torch.randint(1, 30000, (n,)) if n else torch.randn(3, pixels, pixels) for n in self.lengths]

    def __len__(self) -> int:
        return len(self._values)

    def batch(self, positions: Sequence[int]) -> Batch:
        values = pad_sequence([self._values[position] for position in positions], batch_first=True)
        if values.is_floating_point():
            return {"pixel_values": values}
        return {"input_ids": values, "attention_mask": (values > 0).long()}


def minilm() -> nn.Module:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, num_labels=CLASSES))


def distilgpt2() -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


def resnet18() -> nn.Module:
    sizes = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=CLASSES))


CASES = {
    "short": ("MiniLM, 8 to 24 tokens", minilm, 256, {"tokens": (8, 25)}),
    "long": ("MiniLM, 200 to 256 tokens", minilm, 48, {"tokens": (200, 257)}),
    "lm": ("distilgpt2, 128 tokens", distilgpt2, 24, {"tokens": (128, 129)}),
    "images": ("ResNet-18, 224 pixels", resnet18, 48, {"pixels": 224}),
    "small-images": ("ResNet-18, 64 pixels", resnet18, 128, {"pixels": 64}),
}


def row_losses(run: Callable, chosen: Tensor, batch: Batch) -> Tensor:
    logits = run(**batch).logits
    if logits.ndim == 2:
        return functional.cross_entropy(logits, chosen.to(logits.device) % CLASSES, reduction="none")
    labels = batch["input_ids"].roll(-1, 1)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).mean(1)


def zeros(model: nn.Module) -> Sums:
    return {name: torch.zeros_like(value) for name, value in model.named_parameters()}


def ours(model: nn.Module, rows: RandomRows, positions: range, batch_size: int) -> Sums:
    return squared_gradients(model, rows, partial(row_losses, model), positions, batch_size)


def plain(model: nn.Module, rows: RandomRows, positions: range, batch_size: int) -> None:
    for chosen, batch in sweep(model, rows, positions, batch_size):
        torch.autograd.grad(row_losses(model, chosen, batch).sum(), list(model.parameters()))


def loop(model: nn.Module, rows: RandomRows, positions: range, batch_size: int) -> Sums:
    sums = zeros(model)
    for chosen, batch in sweep(model, rows, positions, 1):
        gradients = torch.autograd.grad(row_losses(model, chosen, batch).sum(), list(model.parameters()))
        torch._foreach_addcmul_(list(sums.values()), gradients, gradients)
    return sums


def peer_rows(model: nn.Module, batch_size: int) -> int:
    return max(1, min(batch_size, PEER_VALUES[model.device.type] // model.num_parameters()))


def torch_func(model: nn.Module, rows: RandomRows, positions: range, batch_size: int) -> Sums:
    def loss(weights: Sums, position: Tensor, row: Batch) -> Tensor:
        def run(**batch: Tensor) -> object:
            return torch.func.functional_call(model, weights, (), batch)

        return row_losses(run, position[None], {key: value[None] for key, value in row.items()})[0]

    sums, weights = zeros(model), {name: value.detach() for name, value in model.named_parameters()}
    for chosen, batch in sweep(model, rows, positions, peer_rows(model, batch_size)):
        if "attention_mask" in batch:
            # Building the mask branches on its values, which vmap cannot follow.
            seen = batch["attention_mask"].bool()[:, None, None].expand(-1, 1, batch["input_ids"].shape[1], -1)
            batch["attention_mask"] = torch.where(seen.tril() if model.can_generate() else seen, 0.0, -1e9)
        for name, gradients in torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, chosen, batch).items():
            sums[name] += gradients.square().sum(0)
    return sums


def opacus(model: nn.Module, rows: RandomRows, positions: range, batch_size: int) -> Sums:
    from opacus import GradSampleModule

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    sums, wrapped = zeros(model), GradSampleModule(model, loss_reduction="sum", strict=False)
    for chosen, batch in sweep(model, rows, positions, peer_rows(model, batch_size)):
        # Its hooks work only in training mode, and need position ids for each row.
        for module in model.modules():
            module.training = isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm)
        ids = batch["input_ids"]
        batch["position_ids"] = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        row_losses(wrapped, chosen, batch).sum().backward()
        for name, parameter in model.named_parameters():
            sums[name] += parameter.grad_sample.square_().sum(0)
        wrapped.zero_grad(set_to_none=True)
    wrapped.to_standard_module()
    return sums


def timed(work: Callable, device: torch.device, clock: Callable[[], float]) -> tuple[float, Sums | None]:
    start = clock()
    result = work()
    torch.get_device_module(device).synchronize()
    return clock() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=1, help="the best time counts")
    parser.add_argument("--no-func", action="store_true", help="leave out torch.func")
    parser.add_argument("--peer", help="the folder that holds Opacus, which is timed on MiniLM")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    sys.path += [args.peer] if args.peer else []
    # A GPU's convolutions would otherwise round to 10 bits, and differently for each batch size.
    torch.backends.cudnn.allow_tf32 = False

    print("| Case | Rows | Seconds | Cost in plain passes | Times faster than: loop | torch.func | Opacus | Error |")
    print("|---" * 8 + "|")
    for title, build, count, shape in map(CASES.get, args.cases):
        torch.manual_seed(0)
        model, rows = build().to(args.device), RandomRows(round(count * args.scale), **shape)
        methods = {ours: model, plain: model, loop: model}
        if not args.no_func:
            methods[torch_func] = copy.deepcopy(model)
            methods[torch_func].set_attn_implementation("eager")
        if args.peer and build is minilm:
            methods[opacus] = model
        seconds, sums = {}, {}
        for method, subject in methods.items():
            run = partial(method, subject, rows, batch_size=args.batch_size)
            timed(partial(run, range(2)), args.device, clock)
            for _ in range(args.repeats):
                took, sums[method] = timed(partial(run, range(len(rows))), args.device, clock)
                seconds[method] = min(took, seconds.get(method, took))
        errors = {method: error(found, sums[loop]) for method, found in sums.items() if found}
        if max(errors.values()) > 0.01:
            sys.exit(f"The methods disagree: { {method.__name__: value for method, value in errors.items()} }")
        faster = [
            f"{seconds[peer] / seconds[ours]:.1f}" if peer in seconds else "" for peer in (loop, torch_func, opacus)
        ]
        cells = [title, len(rows), f"{seconds[ours]:.2f}", f"{seconds[ours] / seconds[plain]:.2f}", *faster]
        print("|", " | ".join(map(str, cells)), f"| {errors[ours]:.0e} |", flush=True)


def error(found: Sums, expected: Sums) -> float:
    """The largest relative error of a parameter, leaving out those whose gradient is only rounding noise."""
    norms = {name: float(value.norm()) for name, value in expected.items()}
    real = [name for name in norms if norms[name] > 1e-12 * max(norms.values())]
    return max(float((found[name] - expected[name]).norm()) / norms[name] for name in real)


if __name__ == "__main__":
    main()
