"""Time a training step with shut-off beside the stock `Trainer`'s, the exact Fisher and the SSFN fit, with peak memory.

Models are built from configurations and rows are random tokens, since neither changes the work. Each row of the step
table is the stock `Trainer`, with or without `FisherShutoffCallback`. Without a GPU, try `--models minilm`.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_incremental import FisherShutoffCallback, IncrementalTrainer, attach_ssfn_head
from hf_incremental.data import inference_batches
from hf_incremental.strategies.fisher.importance import Importance
from hf_incremental.strategies.fisher.squared_gradients import squared_gradients
from hf_incremental.tasks import task_type

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
LABELS, WORDS = 10, 30000
WARM_UP, BLOCK = 4, 4


@dataclass
class Case:
    config: Any
    rows: int
    tokens: int
    dtype: torch.dtype = torch.float32

    def model(self) -> Any:
        is_llama = self.config.model_type == "llama"
        auto = transformers.AutoModelForCausalLM if is_llama else transformers.AutoModelForSequenceClassification
        with DEVICE:
            return auto.from_config(self.config, dtype=self.dtype)

    def data(self, count: int, language: bool) -> datasets.Dataset:
        ids = np.random.default_rng(0).integers(1, WORDS, (count, self.tokens))
        columns = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return datasets.Dataset.from_dict(columns | {"labels": ids if language else np.arange(count) % LABELS})


BERT = transformers.BertConfig(num_labels=LABELS)
MINILM = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536, num_labels=LABELS)
LLAMA = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4, pad_token_id=0
)
CASES = {
    "minilm": Case(MINILM, 32, 32),
    "bert": Case(BERT, 32, 128),
    "bert-large-batch": Case(BERT, 128, 256),
    "llama": Case(LLAMA, 8, 1024),
    "llama-bf16": Case(LLAMA, 8, 1024, torch.bfloat16),
}


def now() -> float:
    """On a CPU, the process's own time, which other work on the machine disturbs less."""
    if not ON_GPU:
        return time.process_time() / torch.get_num_threads()
    torch.cuda.synchronize()
    return time.perf_counter()


def measured(work: Callable[[], Any]) -> tuple[Any, float, str]:
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    start = now()
    result = work()
    return result, now() - start, f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if ON_GPU else "–"


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= WARM_UP and state.global_step % BLOCK == 0:
            self.times.append(now())


def arguments(case: Case, **more: Any) -> TrainingArguments:
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    batches = {"per_device_train_batch_size": case.rows, "use_cpu": not ON_GPU, "bf16": ON_GPU}
    return TrainingArguments(tempfile.gettempdir(), **quiet, **batches, **more)


def step_seconds(case: Case, model: Any, blocks: int, **shutoff: Any) -> float:
    """The median over blocks of steps."""
    steps, clock = WARM_UP + blocks * BLOCK, Clock()
    callbacks = [*([FisherShutoffCallback(model, **shutoff)] if shutoff else []), clock]
    rows = case.data(case.rows * steps, model.can_generate()).with_format("torch")[:]
    rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
    trainer = Trainer(model, arguments(case, max_steps=steps), train_dataset=rows, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    del model._is_accelerate_prepared
    return float(np.median(np.diff(clock.times))) / BLOCK


def steps(case: Case, blocks: int, repeats: int) -> Iterator[str]:
    model = case.model()
    importance = Importance({})
    for name, weights in model.named_parameters():
        importance = importance.plus({name: torch.rand(weights.shape, device=DEVICE)})
    names, layers = list(importance), case.config.num_hidden_layers
    middle, end = (max(at for at, name in enumerate(names) if f".{n - 1}." in name) + 1 for n in (layers // 2, layers))
    hard = {"mode": "hard", "share": 1}
    variants: dict[str, dict[str, Any]] = {
        "stock step": {},
        "shut-off and β": {"importance": importance, "mode": "regularised"},
        "hard shut-off": {"importance": importance, "mode": "hard"},
        "embeddings and lower half of the layers shut off": {"importance": importance.only(names[:middle]), **hard},
        "upper half of the layers shut off": {"importance": importance.only(names[middle:end]), **hard},
    }
    found: dict[str, list[Any]] = {title: [] for title in variants}
    for title, options in list(variants.items()) * repeats:
        found[title].append(measured(lambda options=options: step_seconds(case, model, blocks, **options)))
    for title, runs in found.items():
        seconds, _, peak = min(runs)
        yield f"{title} | {1000 * seconds:.1f} ms | {seconds / min(found['stock step'])[0]:.2f} | {peak}"


def fisher(case: Case) -> Iterator[str]:
    model = case.model().eval()
    rows = task_type(model).encode(case.data(8 * case.rows, model.can_generate()), None)

    def exact() -> None:
        squared_gradients(model, rows, lambda _, batch: rows.losses(batch), range(len(rows)), case.rows)

    def plain() -> None:
        for _, batch in inference_batches(model, rows, max_rows=case.rows):
            with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
                rows.losses(batch).sum().backward()
        model.zero_grad()

    with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
        (_, base, _), (_, seconds, peak) = ([measured(work) for _ in range(2)][1] for work in (plain, exact))
    yield f"Fisher of {len(rows)} rows, against a plain pass | {seconds:.2f} s | {seconds / base:.2f} | {peak}"


def ssfn(case: Case, count: int) -> Iterator[str]:
    model, rows = attach_ssfn_head(case.model().base_model), case.data(count, language=False)
    trainer = IncrementalTrainer(model, arguments(case), train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    source = task_type(model).inputs(rows, None)

    def encode() -> None:
        with trainer.accelerator.autocast():
            for _, batch in inference_batches(model, source):
                model.features(**batch)

    (_, base, _), (_, seconds, peak) = measured(encode), measured(trainer.train)
    yield f"SSFN fit of {count:,} rows, against its encoder pass | {seconds:.1f} s | {seconds / base:.2f} | {peak}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES)[1:])
    parser.add_argument("--parts", nargs="+", choices=["steps", "fisher", "ssfn"], default=["steps", "fisher", "ssfn"])
    parser.add_argument("--blocks", type=int, default=5, help=f"timed blocks of {BLOCK} steps")
    parser.add_argument("--repeats", type=int, default=2, help="the best counts")
    parser.add_argument("--ssfn-tokens", type=int, default=2**21)
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads", torch.__version__)
    print("| Model | Work | Time | Ratio | Peak memory |\n|---|---|---|---|---|")
    for name in args.models:
        case = CASES[name]
        parts = {
            "steps": steps(case, args.blocks, args.repeats),
            "fisher": fisher(case),
            "ssfn": ssfn(case, args.ssfn_tokens // case.tokens),
        }
        for line in (line for part in args.parts for line in parts[part]):
            print(f"| {name}, {case.rows} × {case.tokens} | {line} |", flush=True)


if __name__ == "__main__":
    main()
