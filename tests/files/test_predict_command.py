import csv
import io

import pytest

from hf_incremental.cli import main
from tests import tiny


def test_both_texts_of_a_pair_reach_the_model_and_cut_texts_are_counted(write, capsys):
    model, tokenizer = tiny.classifier(id2label={0: "no", 1: "yes"}).eval(), tiny.tokenizer()
    # A head whose bias is still zero counts as untrained.
    model.classifier.bias.data += 0.1
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    first, *others = tiny.VOCABULARY[-3:]
    seconds = [*others, " ".join(others * 40)]
    source = write("premise,hypothesis\n" + "".join(f"{first},{second}\n" for second in seconds))
    assert main(["predict", "--model", "model", "--data", source]) == 0
    output = capsys.readouterr()
    inputs = tokenizer([first] * 3, seconds, padding=True, truncation=True, max_length=32, return_tensors="pt")
    expected = model(**inputs).logits.softmax(1).amax(1).tolist()
    assert [float(row["score"]) for row in csv.DictReader(io.StringIO(output.out))] == pytest.approx(expected, abs=1e-5)
    assert "cut there: 1" in output.err
