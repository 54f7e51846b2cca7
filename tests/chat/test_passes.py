"""Decoding in step and packing, against `generate` and a padded batch."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from hf_incremental.data import Inference
from hf_incremental.data.decoding import Transcript, decoded
from hf_incremental.data.packing import Packing, target_logits
from hf_incremental.data.padding import IGNORED, MASK, Padding
from tests.chat.tiny_chat import WORDS, untrained

MODELS = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "bloom": {},
}


def model_of(kind):
    if kind == "t5":
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 2, "initializer_factor": 5.0}
        config = transformers.T5Config(vocab_size=len(WORDS), eos_token_id=2, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    return untrained(kind, initializer_range=0.3, **MODELS.get(kind, {})).eval()


def prompts(seed, count=5):
    chance = np.random.default_rng(seed)
    return [[5, 6, 7, 8, 9, 10, *chance.integers(3, 6, chance.integers(1, 6)).tolist()] for _ in range(count)]


@pytest.mark.parametrize("kind", [*MODELS, "t5", "rwkv"])
def test_decoding_gives_generates_tokens_and_their_distributions(kind):
    model, given = model_of(kind), prompts(0)
    scripts = [
        (Transcript.of(model, list(ids)), partial(Transcript.write, limit=2 + at, ends={2}))
        for at, ids in enumerate(given)
    ]
    for at, (ids, ours) in enumerate(zip(given, decoded(Inference(model), [scripts], ""), strict=True)):
        options = {"max_new_tokens": 2 + at, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        theirs = model.generate(torch.tensor([ids]), **options)
        assert ours.tokens == theirs.sequences[0].tolist()
        values, places = ours.distributions()
        torch.testing.assert_close(
            values, torch.cat(theirs.logits).log_softmax(1).gather(1, places.long()), atol=1e-3, rtol=1e-3
        )


def test_sampling_follows_the_distribution_whatever_the_batch():
    model = model_of("llama")

    def sample(count, rows):
        write = partial(Transcript.write, limit=1, ends=())
        scripts = [(Transcript([5, 6]), partial(write, random=np.random.default_rng(at))) for at in range(count)]
        return [one.tokens[-1] for one in decoded(Inference(model, rows), [scripts], "")]

    drawn, chances = sample(1000, None), model(torch.tensor([[5, 6]])).logits[0, -1].softmax(0)
    assert (torch.tensor(drawn).bincount(minlength=len(WORDS)) / 1000 - chances).abs().max() < 0.04
    assert sample(40, 1) == drawn[:40]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", MODELS)
def test_packing_keeps_the_loss_and_its_gradient(kind, seed):
    model, rows = model_of(kind), [torch.tensor(ids) for ids in prompts(seed)]
    batch = Padding().join(
        [{"input_ids": ids, "labels": ids.where(torch.arange(len(ids)) > 5, IGNORED)} for ids in rows]
    )
    packed = Packing.of(model)(batch)
    assert (packed[MASK].ndim == 4) == (kind in ("llama", "gpt2"))
    if kind == "llama":
        assert packed["input_ids"].numel() < batch["input_ids"].numel() / 2
    torch.testing.assert_close(target_logits(model, packed), target_logits(model, batch), atol=1e-4, rtol=1e-4)
    ours, plain = (torch.autograd.grad(model(**one).loss, list(model.parameters())) for one in (packed, batch))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def test_a_batch_that_is_padded_on_the_left_is_not_packed():
    model = model_of("llama")
    batch = Padding(side="left").join([dict.fromkeys(("input_ids", "labels"), torch.tensor(ids)) for ids in prompts(0)])
    torch.testing.assert_close(model(**Packing.of(model)(batch)).loss, model(**batch).loss)


def test_decoding_stops_at_the_end_of_the_context():
    model, write = untrained("gpt2", n_positions=8).eval(), partial(Transcript.write, limit=20, ends=())
    short, long = decoded(Inference(model), [[(Transcript([5] * length), write) for length in (5, 9)]], None)
    assert (len(short.tokens), len(short.targets), len(long.targets)) == (8, 3, 0)
