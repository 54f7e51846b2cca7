"""A task type from outside the package: extractive question answering, on tokenized examples."""

from dataclasses import replace

import torch
from torch.nn.functional import cross_entropy

from hf_incremental import TaskType

ENDS = ("start", "end")


class QuestionAnswering(TaskType):
    name, metric = "question-answering", "accuracy"

    @classmethod
    def matches(cls, model):
        return type(model).__name__.endswith("ForQuestionAnswering")

    def encode(self, dataset, processor):
        spans = [[row[f"{end}_positions"] for end in ENDS] for row in dataset]
        return replace(super().encode(dataset, processor), targets=spans)

    def per_example_loss(self, outputs, batch):
        losses = (
            cross_entropy(self.logits(outputs, batch, e), batch[f"{e}_positions"], reduction="none") for e in ENDS
        )
        return sum(losses) / 2

    def predictions(self, outputs, batch):
        return torch.stack([self.logits(outputs, batch, end).argmax(1) for end in ENDS], 1).tolist()

    def metrics(self, predictions, targets):
        return {"accuracy": sum(ours == span for ours, span in zip(predictions, targets, strict=True)) / len(targets)}

    @staticmethod
    def logits(outputs, batch, end):
        return outputs[f"{end}_logits"].masked_fill(batch["attention_mask"] == 0, -torch.inf)
