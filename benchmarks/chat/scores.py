"""A model's scores on a new task, on short questions and on IFEval. Answers are greedy."""

import json
import random
import re
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset

from chat.tasks import Task, as_rows
from hf_incremental.data import Inference
from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.decoding import Transcript, decoded
from hf_incremental.files.conversations import Conversation
from hf_incremental.tasks import task_type
from hf_incremental.types import Model, Processor

ANSWER_TOKENS, IFEVAL_TOKENS = 32, 128
IFEVAL_PROMPTS = 80
# On the whole of IFEval, a model that only says '{"intent": "card"}' scores as much as a small untrained one. These
# instructions ask for something to be there, and can be met within the length of an answer.
INSTRUCTIONS = {
    *("keywords:existence", "combination:repeat_prompt", "detectable_content:number_placeholders"),
    *(f"detectable_format:{name}" for name in ("title", "number_bullet_lists", "number_highlighted_sections")),
    *(f"detectable_format:{name}" for name in ("multiple_sections", "constrained_response")),
}


class Scorer:
    def __init__(self, model: Model, tokenizer: Processor) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._inference = Inference(model, autocast=partial(torch.autocast, model.device.type, torch.bfloat16))

    def answers(self, requests: list[str], limit: int) -> list[str]:
        template = ChatTemplate.of(self._model, self._tokenizer)
        prompts = (template.prompt(Conversation([{"role": "user", "content": text}])) for text in requests)
        write = partial(Transcript.write, limit=limit, ends=template.stops)
        found = decoded(self._inference, [[(Transcript.of(self._model, ids), write) for ids in prompts]], "Answering")
        return [self._tokenizer.decode(one.written(), skip_special_tokens=True).strip() for one in found]

    def task(self, task: Task) -> float:
        """The percentage of exact answers, or the loss."""
        if task.is_exact:
            answers = self.answers([request for request, _ in task.test], 20)
            return 100 * fmean(ours == reply for ours, (_, reply) in zip(answers, task.test, strict=True))
        language = task_type(self._model)
        examples = language.encode(Dataset.from_list(as_rows(task.test)), self._tokenizer)
        return language.metrics(examples.predictions(self._inference), ())["loss"]

    def questions(self, validation: bool) -> float:
        lines = Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines()
        rows = [line.split("|") for line in lines if not line.startswith("#")]
        rows = [row for at, row in enumerate(rows) if (at % 3 == 2) == validation]
        answers = self.answers([row[0] for row in rows], ANSWER_TOKENS)
        # A long word may have an ending.
        words = (
            "|".join(rf"\b{re.escape(word)}" + r"\b" * (len(word) < 3 or word.isdigit()) for word in row[1:])
            for row in rows
        )
        return 100 * fmean(bool(re.search(*pair, re.IGNORECASE)) for pair in zip(words, answers, strict=True))

    def ifeval(self, data: Path) -> float:
        """The percentage of instructions that are followed strictly, in the shortest prompts that have them."""
        from lm_eval.tasks.ifeval.utils import InputExample, test_instruction_following_strict

        random.seed(0)
        rows = map(json.loads, (data / "ifeval" / "input_data.jsonl").read_text(encoding="utf-8").splitlines())
        prompts = []
        for row in rows:
            pairs = [
                pair for pair in zip(row["instruction_id_list"], row["kwargs"], strict=True) if pair[0] in INSTRUCTIONS
            ]
            prompts += [
                InputExample(row["key"], [name for name, _ in pairs], row["prompt"], [given for _, given in pairs])
            ] * bool(pairs)
        prompts = sorted(prompts, key=lambda one: len(one.prompt))[:IFEVAL_PROMPTS]
        answers = self.answers([one.prompt for one in prompts], IFEVAL_TOKENS)
        checked = map(test_instruction_following_strict, prompts, answers, strict=True)
        return 100 * fmean(followed for one in checked for followed in one.follow_instruction_list)
