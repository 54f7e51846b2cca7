"""Train by one recipe in this process, and print its scores as JSON."""

import json
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import trl
from datasets import Dataset

from chat.scores import Scorer
from chat.tasks import TASKS, as_rows
from hf_incremental import IncrementalConfig, IncrementalTrainer, IncrementalTrainerMixin
from hf_incremental.backend.fast_path import FastPath
from hf_incremental.data.packing import Packing
from hf_incremental.tasks import task_type
from hf_incremental.types import Model, Processor

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EAFT_TOKENS = 20


class IncrementalSFTTrainer(IncrementalTrainerMixin, trl.SFTTrainer):
    pass


class PlainTrainer(transformers.Trainer):
    """`SFTTrainer`'s loss and steps in a third of its time, on packed batches and without gradient checkpointing."""

    def __init__(self, model: Model, args: trl.SFTConfig, train_dataset: Dataset, processing_class: Processor) -> None:
        rows, collator = task_type(model).tokenized(train_dataset, processing_class)
        args.gradient_checkpointing = False
        super().__init__(model, args, replace(collator, finish=Packing.of(model)), rows)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with FastPath(self.model, training=True)():
            return super().training_step(*args, **kwargs)


class EAFTTrainer(PlainTrainer):
    """Each token's loss counts by the entropy of the 20 likeliest tokens, as a share of the most that it can be."""

    def compute_loss(self, model: Model, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        labels = inputs.pop("labels")[:, 1:]
        logits = model(**inputs).logits[:, :-1][labels >= 0].float()
        entropy = torch.special.entr(logits.detach().topk(EAFT_TOKENS).values.softmax(1)).sum(1)
        losses = torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="none")
        return (losses * entropy).mean() / torch.tensor(EAFT_TOKENS).log()


TRAINERS = {
    "sft": trl.SFTTrainer,
    "plain": PlainTrainer,
    "eaft": EAFTTrainer,
    "ours": IncrementalTrainer,
    "mixin": IncrementalSFTTrainer,
}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=LAYERS),
    "osf": lambda: peft.OSFConfig(task_type="CAUSAL_LM", target_modules=LAYERS),
}


def load(name: str) -> Model:
    is_seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=torch.float32).to("cuda" if torch.cuda.is_available() else "cpu")


def run(
    data: str,
    model: str,
    tasks: list[str],
    validation: bool,
    trainer: str | None = None,
    rate: float = 0,
    adapter: str | None = None,
    config: dict[str, Any] | None = None,
    averaged: bool = False,
) -> list[dict[str, Any]]:
    """The scores after each task. With `averaged`, then also those of the mean of the old and the new weights."""
    transformers.set_seed(0)
    learner, tokenizer, results = load(model), transformers.AutoTokenizer.from_pretrained(model), []
    learner = peft.get_peft_model(learner, ADAPTERS[adapter]()) if adapter else learner
    sets = {name: TASKS[name](Path(data), validation) for name in tasks}

    def scores(names: list[str]) -> dict[str, float]:
        scorer = Scorer(learner, tokenizer)
        general = {"questions": scorer.questions(validation)} | (
            {} if validation else {"ifeval": scorer.ifeval(Path(data))}
        )
        return general | {name: scorer.task(sets[name]) for name in names}

    for number, task in enumerate(sets.values() if trainer else (), 1):
        with tempfile.TemporaryDirectory() as folder:
            # `SFTTrainer`'s defaults, for the timed recipes: batches of 8, bfloat16 and gradient checkpointing.
            options = {"learning_rate": rate, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
            args = trl.SFTConfig(folder, use_cpu=not torch.cuda.is_available(), **options)
            more = {"incremental": IncrementalConfig(**config)} if config else {}
            start, rows = time.process_time(), Dataset.from_list(as_rows(task.train))
            made = TRAINERS[str(trainer)](learner, args, train_dataset=rows, processing_class=tokenizer, **more)
            metrics = made.train().metrics
            cost = {
                "seconds": time.process_time() - start,
                "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            }
        del made
        learner.gradient_checkpointing_disable()
        results.append(scores(tasks[:number]) | cost | {key: metrics.get(key) for key in ("drift", "answers_changed")})
    if averaged:
        with torch.no_grad():
            for ours, old in zip(learner.parameters(), load(model).parameters(), strict=True):
                ours.lerp_(old, 0.5)
    return [*results, scores(tasks)] if averaged or not trainer else results


if __name__ == "__main__":
    # One thread, so that processor time is also the time that it would take alone.
    torch.set_num_threads(1)
    print(json.dumps(run(**json.loads(sys.argv[1]))))
