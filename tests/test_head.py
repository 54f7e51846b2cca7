import pytest
import torch
from transformers import AutoModel, AutoModelForImageClassification, ResNetConfig

from hf_incremental import IncrementalError, add_labels
from hf_incremental.head import head_is_trained
from tests import tiny


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "gpt2"])
def test_growing_changes_no_old_score_and_survives_saving(kind, tmp_path):
    model, rows = tiny.classifier(kind, id2label=dict(enumerate(tiny.FIRST))), tiny.rows(tiny.FIRST, 5)
    before = tiny.logits(model, rows)
    assert add_labels(model, ["drum", "boat", "Boat", "drum"]) == ["drum", "Boat"]
    model.save_pretrained(tmp_path)
    for grown in (model, tiny.load(tmp_path)):
        after = tiny.logits(grown, rows)
        torch.testing.assert_close(after[:, :3], before, atol=1e-6, rtol=0)
        assert torch.equal(after.argmax(1), before.argmax(1))
        assert grown.config.label2id["Boat"] == 4
        grown(torch.tensor([[2, 5, 3]]), labels=torch.tensor([4])).loss.backward()


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_trained_head_is_told_from_a_fresh_one_whatever_its_names(kind, tmp_path):
    AutoModel.from_config(tiny.config(kind)).save_pretrained(tmp_path / "encoder")
    assert not head_is_trained(tiny.load(tmp_path / "encoder", id2label={0: "yes", 1: "no"}))
    model = tiny.load(tmp_path / "encoder")
    model(torch.tensor([[2, 5, 3]]), labels=torch.tensor([1])).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert head_is_trained(model)
    model.config.problem_type = None
    model.save_pretrained(tmp_path / "trained")
    assert head_is_trained(tiny.load(tmp_path / "trained"))


def test_a_random_bias_is_no_proof_of_training():
    model = AutoModelForImageClassification.from_config(ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=4))
    assert model.classifier[1].bias.any()
    assert not head_is_trained(model)


def test_a_bare_encoder_has_no_head_to_grow():
    with pytest.raises(IncrementalError, match="AutoModelForSequenceClassification"):
        add_labels(AutoModel.from_config(tiny.config()), ["a"])


@pytest.mark.parametrize("kind", ["xlm-roberta", "camembert"])
def test_a_head_that_is_declared_before_the_body(kind):
    model = tiny.classifier(kind)
    add_labels(model, ["new"])
    assert tiny.logits(model, tiny.rows(["apple"], 2)).shape == (2, 3)
