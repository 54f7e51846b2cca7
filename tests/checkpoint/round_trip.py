"""One case of saving, loading and continuing. As a script, it is the new process that continues many."""

import contextlib
import gc
import io
import json
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
import transformers
from datasets import Dataset

from hf_incremental import IncrementalConfig, IncrementalTrainer, load_adapter
from hf_incremental.cli import learn, main
from hf_incremental.data.labels import model_labels
from tests import tiny
from tests.tiny import FIRST, SECOND

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "deberta-v2", "modernbert", "electra", "albert", "mpnet"]
DECODERS = ["gpt2", "llama", "qwen3", "mistral", "gemma3_text"]
ENCODER_DECODERS = ["t5", "bart"]
LANGUAGE_TASK = (
    dict.fromkeys(ENCODERS, "masked-lm")
    | dict.fromkeys(DECODERS, "causal-lm")
    | dict.fromkeys(ENCODER_DECODERS, "seq2seq")
)
TASKS = {
    "classification": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "multi-label": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "regression": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "token-classification": (transformers.AutoModelForTokenClassification, "TOKEN_CLS"),
    "masked-lm": (transformers.AutoModelForMaskedLM, None),
    "causal-lm": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"),
}
SETTINGS = {
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 24},
    "mistral": {"num_key_value_heads": 2},
    "gemma3_text": {"num_key_value_heads": 2, "head_dim": 24},
}
FAST = (
    "--learning-rate 1e-2 --num-train-epochs 1 --per-device-train-batch-size 8 --warmup-steps 0 --bf16 false --use-cpu"
)
TOLERANCE = 1e-4


class Case(NamedTuple):
    kind: str
    start: str
    """What the first checkpoint was saved as: "bare", "language" or "classifier"."""
    task: str
    route: str
    """"full" and "lora" go through the command, and "peft" through a script with its own `LoraConfig`."""

    def __str__(self):
        return "-".join(self)

    @property
    def exists(self):
        if self.route == "peft" and self.task in ("multi-label", "regression"):
            # Their models are the classifier's.
            return False
        if self.task in LANGUAGE_TASK.values():
            return self.task == LANGUAGE_TASK[self.kind] and self.start != "classifier"
        if self.task == "token-classification":
            # Transformers has no tagger for some, and the command gives a classifier no head of another kind.
            has_tagger = type(tiny.config(self.kind)) in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
            return has_tagger and self.start != "classifier"
        return True


def tokenizer():
    return tiny.tokenizer(mask_token="[UNK]", bos_token="[CLS]", eos_token="[SEP]")


def base(case, root):
    if not (folder := root / f"{case.kind}-{case.start}").exists():
        torch.manual_seed(list(LANGUAGE_TASK).index(case.kind))
        config = tiny.config(case.kind, bos_token_id=2, **{"eos_token_id": 3} | SETTINGS.get(case.kind, {}))
        if case.start == "classifier":
            config.id2label = dict(enumerate(FIRST))
        task = {"language": LANGUAGE_TASK[case.kind], "classifier": "classification"}.get(case.start)
        (TASKS[task][0] if task else transformers.AutoModel).from_config(config).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return folder


def rows(task, topics):
    found = tiny.rows(topics, 4).to_list()
    if task == "token-classification":
        words = [row["text"].split() for row in found]
        return [
            {"tokens": row, "label": ["O" if one in tiny.FILLERS else f"B-{one[:-1]}" for one in row]} for row in words
        ]
    if task in ("masked-lm", "causal-lm"):
        return [{"text": row["text"]} for row in found]
    targets = {
        "multi-label": lambda topic: [topic],
        "regression": lambda topic: (FIRST + SECOND).index(topic) + 0.5,
        "seq2seq": lambda topic: tiny.WORDS[topic][0],
    }
    return [row | {"label": targets.get(task, str)(row["label"])} for row in found]


@torch.no_grad()
def outputs(model):
    batch = dict(tokenizer()(tiny.rows(FIRST + SECOND, 1, seed=9)["text"][:], padding=True, return_tensors="pt"))
    if model.config.is_encoder_decoder and model.can_generate():
        batch["decoder_input_ids"] = batch["input_ids"]
    return {"logits": model.eval()(**batch).logits, "labels": model_labels(model)}


def by_command(case, source, topics, output, flags):
    """What the model that `learn` holds in memory predicts."""
    data, seen, deliver = output.with_suffix(".jsonl"), [], learn.CommandTrainer.deliver
    data.write_text("".join(json.dumps(row) + "\n" for row in rows(case.task, topics)))

    def watched(trainer, results):
        seen.append(outputs(trainer.model))
        deliver(trainer, results)

    arguments = ["learn", "--model", source, "--train", data, "--output", output, *FAST.split(), *flags]
    said = io.StringIO()
    with (
        mock.patch.object(learn.CommandTrainer, "deliver", watched),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
    ):
        status = main(list(map(str, arguments)))
    assert status == 0, said.getvalue()
    return seen[0]


def by_script(case, model, topics, output):
    args = transformers.TrainingArguments(
        str(output), learning_rate=1e-2, num_train_epochs=1, save_strategy="no", disable_tqdm=True, use_cpu=True
    )
    data, config = (
        Dataset.from_list(rows(case.task, topics)),
        IncrementalConfig(allow_forgetting=case.start == "classifier"),
    )
    trainer = IncrementalTrainer(model, args, train_dataset=data, processing_class=tokenizer(), incremental=config)
    trainer.train()
    trainer.save_model()
    return outputs(model)


def first_task(case, root):
    source, output = base(case, root), root / f"{case}-1"
    is_new_head = case.start == "classifier" and case.task != "classification"
    if case.route == "peft":
        auto, peft_task = TASKS[case.task]
        model = auto.from_pretrained(source)
        # "all-linear" would adapt a tagger's head, and an encoder-decoder's, which this leaves frozen.
        linear = [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear | transformers.Conv1D)]
        is_known = case.kind not in ENCODER_DECODERS and peft_task != "TOKEN_CLS"
        layers = "all-linear" if is_known else [name for name in linear[:-1] if name != "classifier"]
        settings = peft.LoraConfig(task_type=peft_task, r=2, target_modules=layers)
        found = by_script(case, peft.get_peft_model(model, settings), FIRST, output)
    else:
        method = ["--lora-rank", 2] if case.route == "lora" else ["--method", "finetune"]
        method += ["--allow-forgetting"] * (case.start == "classifier" and not is_new_head)
        found = by_command(case, source, FIRST, output, ["--task", case.task, *method, *["--new-head"] * is_new_head])
    torch.save(found, output.with_suffix(".pt"))


def loaded(case, folder):
    """As a user would, and checked against the model that was saved."""
    model = TASKS[case.task][0].from_pretrained(folder) if case.route == "full" else load_adapter(folder)
    found, saved = outputs(model), torch.load(folder.with_suffix(".pt"))
    assert found["labels"] == saved["labels"]
    torch.testing.assert_close(found["logits"], saved["logits"], atol=TOLERANCE, rtol=0)
    return model


def second_task(case, root):
    source, output = root / f"{case}-1", root / f"{case}-2"
    model = loaded(case, source)
    found = (
        by_script(case, model, SECOND, output)
        if case.route == "peft"
        else by_command(
            case,
            source,
            SECOND,
            output,
            ["--seed", 7, *["--allow-forgetting"] * (case.start == "classifier" and case.task == "classification")],
        )
    )
    torch.save(found, output.with_suffix(".pt"))


def failures(stage, cases, root):
    """One case that fails must not hide the others."""
    found = {}
    # Each `train` collects garbage, which would take half of the time in a search of the libraries' objects.
    gc.freeze()
    for case in cases:
        try:
            stage(case, root)
        except Exception:
            found[str(case)] = traceback.format_exc()
    gc.unfreeze()
    return found


if __name__ == "__main__":
    root = Path(sys.argv[1])
    cases = [Case(*case) for case in json.loads((root / "cases.json").read_text())]
    (root / "failures.json").write_text(json.dumps(failures(second_task, cases, root)))
