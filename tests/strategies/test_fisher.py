import pytest
import torch

from hf_incremental import compute_fisher
from hf_incremental.strategies.fisher.importance import Importance, Ranking
from tests import tiny

LABELS = dict(enumerate(tiny.FIRST))


def slow_fisher(model, rows):
    totals = {name: torch.zeros_like(value) for name, value in model.named_parameters() if value.requires_grad}
    for row in rows:
        model.eval().zero_grad()
        label = torch.tensor([tiny.FIRST.index(row["label"])])
        model(**tiny.tokenizer()(row["text"], return_tensors="pt"), labels=label).loss.backward()
        for name, value in model.named_parameters():
            if value.grad is not None:
                totals[name] += value.grad**2 / len(rows)
    return totals


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "albert", "deberta-v2", "gpt2", "llama"])
def test_fisher_equals_a_row_by_row_loop(kind, batch_size):
    model, rows = tiny.classifier(kind, id2label=LABELS).train(), tiny.rows(tiny.FIRST, per_topic=6)
    found = compute_fisher(model, rows, tiny.tokenizer(), batch_size=batch_size)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(found, slow_fisher(model, rows), rtol=1e-3, atol=1e-8)


def test_tied_and_frozen_weights():
    model, rows = tiny.classifier(id2label=LABELS), tiny.rows(tiny.FIRST, per_topic=4)
    model.bert.pooler.dense.weight = model.bert.encoder.layer[0].attention.self.value.weight
    model.bert.embeddings.requires_grad_(False)
    torch.testing.assert_close(
        compute_fisher(model, rows, tiny.tokenizer()), slow_fisher(model, rows), rtol=1e-3, atol=1e-8
    )


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_encoders_take_one_pass_a_batch(kind, bfloat16):
    model, passes = tiny.classifier(kind, id2label=LABELS), []
    model.register_forward_hook(lambda *_: passes.append(1))
    with torch.autocast("cpu", enabled=bfloat16):
        compute_fisher(model, tiny.rows(tiny.FIRST), tiny.tokenizer(), batch_size=30)
    assert len(passes) <= 3 + 4  # and a few for the check of the rules


@pytest.mark.parametrize("seed", range(3))
def test_stored_importance_is_the_sum_to_within_its_step(seed):
    torch.manual_seed(seed)
    first, second = ((3 * torch.randn(rows, 9)).exp() * 1e-9 * (torch.rand(rows, 9) > 0.3) for rows in (4, 6))
    importance = Importance({}).plus({"w": first}).plus({"w": second})
    total = second + torch.cat([first, torch.zeros(2, 9)])
    assert importance.tensors["w"].dtype == torch.uint8
    torch.testing.assert_close(importance["w"], total, rtol=0.1, atol=0)
    assert torch.equal(importance.plus({"w": torch.zeros(6, 9)})["w"], importance["w"])


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 1])
def test_masks_take_the_top_share_of_the_whole_model(share):
    importance = {"a": torch.rand(40, 50) ** 4, "b": 10 * torch.rand(1000) * (torch.rand(1000) > 0.5)}
    masks = Ranking(importance).masks(share)
    values, mask = (torch.cat([part.flatten() for part in group.values()]) for group in (importance, masks))
    assert share - 0.01 <= mask.sum() / (values > 0).sum() <= share
    assert not mask.any() or values[mask].min() > values[~mask].max()


@pytest.mark.parametrize("reloads", [False, True])
def test_importance_summed_over_many_tasks_keeps_growing(reloads):
    values, total = 10 ** (4 * torch.rand(500) - 2), Importance({})
    for task in range(100):
        total = (Importance(total.tensors, task) if reloads else total).plus({"weight": values})
    torch.testing.assert_close(total["weight"], 100 * values, rtol=0.25, atol=0)
    assert float((total["weight"] / values).mean()) == pytest.approx(100, rel=0.1)
