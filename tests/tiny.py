"""Tiny real models, and generated texts in which each topic has words of its own."""

import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerFast

FIRST, SECOND, THIRD = ["apple", "boat", "cloud"], ["drum", "eagle"], ["fern"]
FILLERS = ["the", "a", "of", "and", "my", "is"]
WORDS = {topic: [f"{topic}{letter}" for letter in "abcd"] for topic in FIRST + SECOND + THIRD}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLERS, *(word for words in WORDS.values() for word in words)]
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(PreTrainedModel, "activation_checkpointing_enable")
    else "gradient_checkpointing"
)
"""Transformers has renamed it."""
SIZES = {
    "distilbert": {"dim": 48, "n_layers": 1, "n_heads": 2, "hidden_dim": 64},
    "gpt2": {"n_embd": 48, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3},
    "albert": {"embedding_size": 16, "num_hidden_layers": 2},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 48},
    "bart": {
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 64),
        **{"decoder_attention_heads": 2, "eos_token_id": 3, "init_std": 0.1},
    },
    "t5": {"d_kv": 24, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 0, "eos_token_id": 3},
    "llama": {"num_key_value_heads": 2},
}


def tokenizer(**kwargs):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", **kwargs)


def config(kind="bert", **kwargs):
    common = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    sizes = SIZES[kind] if kind in ("distilbert", "gpt2") else common | SIZES.get(kind, {})
    shared = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 32, "pad_token_id": 0, "initializer_range": 0.1}
    return AutoConfig.for_model(kind, **(shared | sizes | kwargs))


def classifier(kind="bert", seed=0, **kwargs):
    torch.manual_seed(seed)
    return AutoModelForSequenceClassification.from_config(config(kind, **kwargs))


def load(folder, **kwargs):
    return AutoModelForSequenceClassification.from_pretrained(folder, **kwargs)


def rows(topics, per_topic=30, seed=0):
    chance = random.Random(f"{seed}{topics}")
    found = {}
    for topic in topics:
        goal = len(found) + per_topic
        while len(found) < goal:
            words = chance.choices(WORDS[topic], k=chance.randint(3, 6)) + chance.choices(
                FILLERS, k=chance.randint(1, 2)
            )
            found[" ".join(chance.sample(words, len(words)))] = topic
    return Dataset.from_dict({"text": list(found), "label": list(found.values())})


def tokenized(dataset, **kwargs):
    columns = tokenizer()(dataset["text"][:], **kwargs)
    return Dataset.from_dict({**columns, "label": dataset["label"][:]})


@torch.no_grad()
def logits(model, dataset):
    return model.eval()(**tokenizer()(dataset["text"][:], padding=True, return_tensors="pt")).logits


def accuracy(model, topics):
    test = rows(topics, seed=99)
    names = [model.config.id2label[index] for index in logits(model, test).argmax(1).tolist()]
    return sum(name == label for name, label in zip(names, test["label"], strict=True)) / len(test)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
