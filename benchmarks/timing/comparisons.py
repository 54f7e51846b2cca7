"""Each feature beside its peers."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hf_incremental.backend.products import bfloat16_is_native
from timing.bench import Bench, median, run
from timing.inputs import LANGUAGE_MODEL, Inputs, Update
from timing.job import Figures
from timing.table import cost, faster, whole

UPDATE = "SSFN: 11 labels to 66"
BF16 = bfloat16_is_native()
PRECISIONS = ({"bfloat16": True} if BF16 else {}) | {"float32": False}
PASSES = {"per_device_eval_batch_size": 256}
TUNED = PASSES | {
    "bf16": BF16,
    "per_device_train_batch_size": 32,
    "train_sampling_strategy": "group_by_length",
    "learning_rate": 1e-4,
    "warmup_steps": 0.1,
}
"""The command's own settings, but for its two epochs."""
SETTINGS: dict[str, dict[str, Any]] = {"default arguments": {}, "the command's arguments": TUNED}


def ssfn_start(bench: Bench, update: Update) -> Path:
    return bench.checkpoint(f"ssfn-{update.name}", update.encoder, update.old, "--method", "ssfn")


def tuned_start(bench: Bench, update: Update, *flags: Any) -> Path:
    head = ["--new-head"] if update.name == "images" else []
    return bench.checkpoint(f"tuned-{update.name}", update.encoder, update.old, "--method", "finetune", *head, *flags)


def _update(bench: Bench, update: Update, work: str, others: dict[str, Figures]) -> Iterator[str]:
    """A peer's precision is ours, bfloat16 where that is native, unless its name gives another."""
    start, rows = ssfn_start(bench, update), {"encoder": update.encoder, "rows": update.everything, "test": update.test}
    peers = {"Encode and refit": bench.job("peers.refit", as_peer=True, bf16=BF16, **rows)} | others
    ours = median(lambda: bench.job("ours.task", model=start, rows=update.new, settings={}))
    command = median(lambda: bench.learn(start, update.new))
    ours["accuracy"] = bench.job("ours.task", model=start, rows=update.new, test=update.test, settings={})["accuracy"]
    command["accuracy"] = bench.learn(start, update.new, test=update.test)["accuracy"]
    yield from (faster(work, "Python, default arguments", ours, *peer) for peer in peers.items())
    yield from (faster(work, "Command", command, name, whole(theirs)) for name, theirs in peers.items())


def ssfn_inputs(bench: Bench, inputs: Inputs) -> Iterator[str]:
    yield from _update(bench, inputs.long, f"{UPDATE}, long texts", {})
    yield from _update(bench, inputs.images, "SSFN: 2 image labels to 8", {})


def ssfn(bench: Bench, inputs: Inputs) -> Iterator[str]:
    yield from _update(bench, inputs.short, UPDATE, _adaptive(bench, inputs.short))
    update, through = inputs.one_label, "Python, default arguments"
    start, work = ssfn_start(bench, update), "SSFN: one label of 10 rows"
    ours = median(lambda: bench.job("ours.task", model=start, rows=update.new, settings={}))
    first = bench.job("ours.task", model=update.encoder, method="ssfn", rows=update.old, settings={})
    yield cost(work, through, ours, "The first fit", first)
    encoding = bench.job("ours.encoder_pass", model=start, rows=update.new, bf16=False)
    yield cost(work, through, ours, "Its encoder pass", encoding)


def _adaptive(bench: Bench, update: Update) -> dict[str, Figures]:
    if not (start := bench.folder / "adaptive").exists():
        bench.job("peers.adaptive_first", as_peer=True, encoder=update.encoder, rows=update.old, output=start)
    files = {"model": start, "rows": update.new, "test": update.test, "output": bench.folder / "adaptive-next"}
    return {
        f"adaptive-classifier, {name}": median(partial(bench.job, "peers.adaptive", True, quantized=quantized, **files))
        for name, quantized in (("float32", False), ("int8", True))
    }


def classifier(bench: Bench, inputs: Inputs) -> Path:
    """A stock model that knows all of Banking77."""
    return bench.checkpoint("tuned-all", tuned_start(bench, inputs.short), inputs.short.new)


def image_classifier(bench: Bench, inputs: Inputs) -> Path:
    update = inputs.images
    flags = ("--method", "finetune", "--new-head", "--max-steps", 5)
    return bench.checkpoint("tuned-images-all", update.encoder, update.everything, *flags)


def predict(bench: Bench, inputs: Inputs) -> Iterator[str]:
    texts = classifier(bench, inputs)
    cases = {
        "Predict 10,000 rows": (texts, inputs.queries(10_000), 2),
        "Predict 10 rows": (texts, inputs.queries(10), 1),
        "Predict 308 long texts": (texts, inputs.long.test, 1),
        "Predict 400 images": (image_classifier(bench, inputs), inputs.images.test, 1),
    }
    for work, (model, rows, precisions) in cases.items():
        for precision, bf16 in list(PRECISIONS.items())[:precisions]:
            job = {"model": model, "rows": rows, "bf16": bf16}
            theirs = bench.job("stock.pipeline", **job, **bench.job("stock.best_batch_size", **job))
            peer = f"`pipeline()`, {precision}"
            yield faster(work, f"Python, {precision}", ours := bench.job("ours.predict", **job), peer, theirs)
            if bf16 and precisions > 1:
                theirs = bench.job("stock.pipeline", **job, size=32, by_length=True)
                yield faster(work, f"Python, {precision}", ours, f"{peer}, on rows sorted by hand", theirs)


def fisher(bench: Bench, inputs: Inputs) -> Iterator[str]:
    texts, images = {"model": classifier(bench, inputs)}, {"model": image_classifier(bench, inputs)}
    peers = {"loop": "A loop over rows", "torch_func": "`torch.func`", "opacus": "Opacus"}
    cases = {
        "256 short texts": (texts | {"rows": inputs.short.test, "count": 256}, 3),
        "32 long texts": (texts | {"rows": inputs.long.test, "count": 32}, 1),
        "16 blocks, distilgpt2": (
            {"model": LANGUAGE_MODEL, "rows": inputs.data / "text/shakespeare.txt", "count": 16},
            1,
        ),
        "48 images of 224 pixels": (images | {"rows": inputs.images.test, "count": 48, "pixels": 224}, 1),
        "128 images of 64 pixels": (images | {"rows": inputs.images.test, "count": 128, "pixels": 64}, 1),
    }
    for title, (case, others) in cases.items():
        found = {
            method: bench.job("gradients.measure", as_peer=method == "opacus", method=method, **case)
            for method in ("ours", "plain", *list(peers)[:others])
        }
        for method in found.keys() - {"plain", "loop"}:
            found[method]["error"] = _error(found[method]["norms"], found["loop"]["norms"])
        work = f"Fisher of {title}"
        yield cost(work, "Python, float32", found["ours"], "A plain pass", found["plain"])
        for method in list(peers)[:others]:
            yield faster(work, "Python, float32", found["ours"], peers[method], found[method])


def _error(found: dict[str, float], expected: dict[str, float]) -> float:
    """The largest relative error of a tensor's norm, leaving out those whose gradient is only rounding noise."""
    real = [name for name, norm in expected.items() if norm > 1e-9 * max(expected.values())]
    return max(abs(found[name] / expected[name] - 1) for name in real)


def steps(bench: Bench, inputs: Inputs) -> Iterator[str]:
    for title, settings in SETTINGS.items():
        found = bench.job("ours.steps", model=classifier(bench, inputs), rows=inputs.short.test, settings=settings)
        stock = found.pop("stock")
        yield from (cost(f"A step: {name}", f"Python, {title}", ours, "Stock", stock) for name, ours in found.items())


def tasks(bench: Bench, inputs: Inputs) -> Iterator[str]:
    update = inputs.short
    job = {"model": tuned_start(bench, update), "rows": update.new, "test": update.test}
    for title, settings in SETTINGS.items():
        ours = bench.job("ours.task", settings=settings | ({"num_train_epochs": 2} if settings else {}), **job)
        yield around(f"Python, {title}", ours)
    flags = ["--model", job["model"], "--train", update.new, "--output", bench.output, "--overwrite"]
    yield around("Command", bench.job("command.learn", flags=flags))


def shutoff(bench: Bench, inputs: Inputs) -> Iterator[str]:
    update = inputs.short
    job = {"model": tuned_start(bench, update), "rows": update.new, "test": update.test}
    work, config = "A task with shut-off and no replay", {"protect": "shutoff", "replay": "none"}
    for title, settings in SETTINGS.items():
        stock = bench.job("stock.task", settings=settings, **job)
        yield cost(work, f"Python, {title}", bench.job("ours.task", settings=settings, **job, **config), "Stock", stock)
    flags = ["--protect", "shutoff", "--replay", "none", "--num-train-epochs", 3]
    yield cost(work, "Command", bench.learn(job["model"], update.new, *flags, test=update.test), "Stock", whole(stock))


def around(through: str, task: Figures) -> str:
    around, loop = task | {"seconds": task["seconds"] - task["loop"]}, {"seconds": task["loop"]}
    return cost("Before and after a default task", through, around, "Its training", loop)


def selection(bench: Bench, inputs: Inputs) -> Iterator[str]:
    model = bench.checkpoint("ssfn-all", ssfn_start(bench, inputs.short), inputs.short.new)
    found = bench.job("ours.selection", model=model, rows=inputs.queries(100_000), bf16=BF16)
    encoder = found.pop("encoder")
    for name, ours in found.items():
        yield cost(f"{name}, on 100,000 rows", "Python", {"seconds": ours["seconds"]}, "The encoder pass", encoder)


def start(bench: Bench, inputs: Inputs) -> Iterator[str]:
    importing = run([sys.executable, "-c", "from transformers import Trainer"])
    for work, flags, status in (("`--help`", ["--help"], 0), ("A missing flag", ["learn", "--model", "M"], 2)):
        imports = run([sys.executable, "-X", "importtime", "-m", "hf_incremental", *flags], status)["errors"]
        has_torch = any(line.endswith(" torch") for line in imports.splitlines())
        ours = {"seconds": bench.command(*flags, status=status)["seconds"]}
        title = f"{work}, {'with' if has_torch else 'without'} torch"
        yield faster(title, "Command", ours, "Importing `Trainer`", importing)
