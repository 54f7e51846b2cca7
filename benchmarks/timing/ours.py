"""Jobs for this project's Python interface."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers
from transformers import Trainer, TrainerCallback

import hf_incremental
from hf_incremental import FisherShutoffCallback, IncrementalConfig, IncrementalTrainer, compute_fisher
from hf_incremental.backend.fast_path import fast_inference
from hf_incremental.checkpoint.models import ModelSource
from hf_incremental.data import inference_batches
from hf_incremental.strategies.replay.default_mix import CoreAndBorder
from hf_incremental.strategies.replay.selection import Candidates
from hf_incremental.tasks import task_type
from timing.job import Figures, now, timed
from timing.peers import INVERSE_PENALTY
from timing.rows import read
from timing.stock import arguments, dataset, scored, tokenized

STEPS, WARM_UP, ROUNDS = 20, 4, 3


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(now())

    on_step_end = on_train_begin


def _loaded(model: str, method: str = "") -> tuple[Any, Any]:
    source = ModelSource(model)
    return source.load_with_new_ssfn_head() if method == "ssfn" else source.load()


def task(
    model: str, rows: str, settings: dict[str, Any], test: str | None = None, method: str = "", **config: Any
) -> Figures:
    """`train`, once the model and its state are loaded. "loop" is the time of the training steps."""
    (learner, processor), training, clock = _loaded(model, method), dataset(rows), Clock()
    options = {"processing_class": processor, "callbacks": [clock], "incremental": IncrementalConfig(**config)}
    trainer = IncrementalTrainer(learner, arguments(**settings), train_dataset=training, **options)
    with timed() as figures:
        trainer.train()
    figures["loop"] = float(np.ptp(clock.times or [0]))
    return figures | ({"accuracy": scored(trainer, dataset(test))} if test else {})


def _features(model: Any, processor: Any, rows: str, bf16: bool) -> tuple[torch.Tensor, Figures]:
    source, found = task_type(model).inputs(dataset(rows), processor), {}
    with timed() as figures, torch.autocast(model.device.type, torch.bfloat16, bf16), fast_inference(model):
        for positions, batch in inference_batches(model, source):
            found[positions] = model.features(**batch).cpu()
    return torch.cat(list(found.values()))[torch.cat(list(found)).argsort()], figures


def encoder_pass(model: str, rows: str, bf16: bool) -> Figures:
    return _features(*ModelSource(model).load_trained(), rows, bf16)[1]


def predict(model: str, rows: str, bf16: bool) -> Figures:
    (classifier, processor), inputs = _loaded(model), dataset(rows)
    args = arguments(bf16=bf16, per_device_eval_batch_size=256)
    trainer = IncrementalTrainer(classifier, args, processing_class=processor)
    with timed() as figures:
        figures["accuracy"] = scored(trainer, inputs)
    return figures


def selection(model: str, rows: str, bf16: bool) -> Figures:
    """Of the features, only the last layer's are used: as many as a fine-tuned head reads."""
    (encoder, processor), names = ModelSource(model).load_trained(), dataset(rows)["label"][:]
    features, encoding = _features(encoder, processor, rows, bf16)
    labels = torch.tensor([encoder.config.label2id[name] for name in names])
    chances = torch.cat([encoder.ssfn_head(part.to(encoder.device)).softmax(1).cpu() for part in features.split(4096)])
    last = features[:, -encoder.encoder.config.hidden_size :].contiguous()
    candidates = Candidates(last, 1 - chances[range(len(labels)), labels], labels, torch.ones(len(labels)))
    found = {"encoder": encoding}
    rules = {
        "FDR": hf_incremental.FractionalDataRetention(),
        "FDR of a tenth": hf_incremental.FractionalDataRetention(fraction=0.1),
        "Border Control": hf_incremental.BorderControl(),
        "The default mix": CoreAndBorder(),
    }
    for name, rule in rules.items():
        with timed() as found[name]:
            rule.select(candidates)
    return found


def estimator(model: str, old: str, new: str, test: str) -> Figures:
    """Both sides get the same features, whose making is not timed."""
    from sklearn.linear_model import LogisticRegression

    loaded = ModelSource(model).load_trained()
    first, added, unseen = ((_features(*loaded, rows, False)[0].numpy(), read(rows)[1]) for rows in (old, new, test))
    head = hf_incremental.SSFNClassifier().fit(*first)
    with timed() as ours:
        head.partial_fit(*added)
    with timed() as refit:
        peer = LogisticRegression(C=INVERSE_PENALTY).fit(np.concatenate([first[0], added[0]]), first[1] + added[1])
    pairs = {"ours": (ours, head), "refit": (refit, peer)}
    return {name: {"seconds": one["seconds"], "accuracy": fit.score(*unseen)} for name, (one, fit) in pairs.items()}


def steps(model: str, rows: str, settings: dict[str, Any]) -> Figures:
    """The stock `Trainer`'s steps, with and without the callback. They take turns at the same batches, and each step
    counts with its best time."""
    classifier, tokenizer = _loaded(model)
    training = tokenized(rows, classifier, tokenizer)
    fisher = compute_fisher(classifier, training.shuffle(0).select(range(256)), tokenizer)
    layers = classifier.config.num_hidden_layers

    def wholly(is_shut: Callable[[str], bool]) -> dict[str, Any]:
        importance = {name: torch.ones_like(values) for name, values in fisher.items() if is_shut(name)}
        return {"importance": importance, "mode": "hard", "share": 1}

    def in_layers(name: str, numbers: range) -> bool:
        return any(f".layer.{number}." in name for number in numbers)

    variants = {
        "stock": {},
        "Shut-off and β": {"importance": fisher, "mode": "regularised"},
        "Hard shut-off": {"importance": fisher, "mode": "hard"},
        "Lower half shut off": wholly(lambda name: "embeddings" in name or in_layers(name, range(layers // 2))),
        "Upper half shut off": wholly(lambda name: in_layers(name, range(layers // 2, layers))),
    }
    times: dict[str, list[list[float]]] = {name: [] for name in variants}
    for name, options in list(variants.items()) * ROUNDS:
        fresh, clock = transformers.AutoModelForSequenceClassification.from_pretrained(model), Clock()
        callbacks = [*([FisherShutoffCallback(fresh, **options)] if options else []), clock]
        args = arguments(**settings, max_steps=STEPS)
        Trainer(fresh, args, train_dataset=training, processing_class=tokenizer, callbacks=callbacks).train()
        times[name].append([end - start for start, end in pairwise(clock.times[WARM_UP:])])
    return {name: {"seconds": np.min(found, axis=0).mean()} for name, found in times.items()}
