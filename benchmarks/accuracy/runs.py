"""Train one case by one recipe, and score the result."""

import contextlib
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import datasets
import pandas as pd
import torch
import transformers

from accuracy.cases import Case, Data
from hf_incremental import cli
from hf_incremental.backend.products import bfloat16_is_native
from hf_incremental.checkpoint.models import ModelSource, load_checkpoint
from hf_incremental.data import Inference
from hf_incremental.data.examples import Examples
from hf_incremental.head import find_head, set_head
from hf_incremental.tasks import task_type, task_type_named
from hf_incremental.types import Model, Processor

MEDIA = {"image": datasets.Image(decode=False), "audio": datasets.Audio(decode=False)}


def as_dataset(rows: pd.DataFrame) -> datasets.Dataset:
    found = datasets.Dataset.from_pandas(rows, preserve_index=False)
    return datasets.Dataset(
        found.data,
        info=datasets.DatasetInfo(
            features=datasets.Features({name: MEDIA.get(name, kind) for name, kind in found.features.items()})
        ),
    )


def learn(model: object, rows: pd.DataFrame, output: Path, *flags: object) -> None:
    """One task, through the command."""
    as_dataset(rows).to_parquet(file := output.with_name("task.parquet"))
    with contextlib.redirect_stdout(sys.stderr):
        if cli.main(
            list(map(str, ["learn", "--model", model, "--train", file, "--output", output, *flags, "--disable-tqdm=1"]))
        ):
            raise SystemExit(1)


def score(model: Model, processor: Processor, rows: pd.DataFrame, answer: object = None) -> float:
    """The task type's own metric, of the model or of one `answer` for all rows."""
    task = task_type(model)
    examples = task.encode(as_dataset(rows), processor)
    predictions = examples.predictions(Inference(model)) if answer is None else [answer] * len(examples)
    return task.metrics(predictions, examples.targets)[task.metric]


def ours(case: Case, data: Data, method: str, folder: Path) -> float:
    output = folder / method
    is_labelled = method == "finetune" and ModelSource(case.model).has_head
    learn(case.model, data.tasks[0], output, "--task", case.task, "--method", method, *["--new-head"] * is_labelled)
    for rows in data.tasks[1:]:
        learn(output, rows, output)
    return score(*load_checkpoint(str(output)), data.test)


def fresh(case: Case, data: Data) -> tuple[Model, Processor]:
    """With an output for every label."""
    transformers.set_seed(0)
    task = task_type_named(case.task)
    model, processor = ModelSource(case.model).load(task)
    if task.has_head:
        names = sorted(set(data.everything["label"].explode().dropna())) if task.has_labels else ["score"]
        options = {"id2label": dict(enumerate(names)), "problem_type": task.problem_type}
        if hasattr(model, "layer_weights"):
            set_head(
                model, names, 0.02 * torch.randn(len(names), find_head(model).in_features), torch.zeros(len(names))
            )
        else:
            model = type(model).from_pretrained(case.model, **options, ignore_mismatched_sizes=True)
        model.config.pad_token_id = getattr(processor, "pad_token_id", None)
    if case.task == "multi-label":
        # From a bias of zero, the encoder collapses to the labels' shares.
        shares = data.everything["label"].explode().value_counts()[names] / len(data.everything)
        find_head(model).bias.data = torch.tensor(shares.to_numpy()).float().logit()
    if hasattr(model, "freeze_feature_encoder"):
        # SpecAugment's shortest masks would cover most of a spoken digit.
        model.freeze_feature_encoder()
        model.config.apply_spec_augment = False
    return model, processor


def trivial(case: Case, data: Data) -> float:
    """The commonest label, the three commonest, the mean, no entity, or a language model as it came."""
    if case.task == "token-classification":
        return 0.0
    answer: object = None
    if case.task == "regression":
        answer = [data.everything["label"].mean()]
    elif case.task == "multi-label":
        answer = [label for label, _ in Counter(chain(*data.everything["label"])).most_common(3)]
    elif case.task == "classification":
        answer = data.everything["label"].mode()[0]
    return score(*fresh(case, data), data.test, answer)


def stock(case: Case, data: Data, tasks: Sequence[pd.DataFrame], rate: float, epochs: int, folder: Path) -> float:
    model, processor = fresh(case, data)
    for rows in tasks:
        train(model, task_type(model).encode(as_dataset(rows), processor), folder, rate, epochs, warmup_steps=0.1)
    return score(model, processor, data.test)


def train(
    model: Model, examples: Examples, folder: Path, rate: float, epochs: int, size: int = 16, **more: float
) -> None:
    args = transformers.TrainingArguments(
        str(folder),
        learning_rate=rate,
        num_train_epochs=epochs,
        per_device_train_batch_size=size,
        save_strategy="no",
        remove_unused_columns=False,
        bf16=bfloat16_is_native(),
        use_cpu=model.device.type == "cpu",
        **more,
    )
    with contextlib.redirect_stdout(sys.stderr):
        transformers.Trainer(model, args, examples.batch, list(range(len(examples)))).train()
