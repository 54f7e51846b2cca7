"""A tiny chat model with tools and a thinking mode, which says what a request is about."""

import random

import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

OLD, NEW, NEWER = ["apple", "boat", "cloud", "fern"], ["drum", "eagle"], ["gate", "hill"]
MARKS = ["<pad>", "<unk>", "<end>", "<system>", "<user>", "<assistant>", "<tool>", "<tools>"]
WORDS = [
    *MARKS,
    "<call>",
    "<called>",
    "<think>",
    "</think>",
    "about",
    "hello",
    "hmm",
    "aye",
    "pirate",
    "found",
    "intent",
    "story",
]
WORDS += [topic + end for topic in OLD + NEW + NEWER for end in ("", *"abcdef")]
TEMPLATE = (
    "{% if tools %}<tools> {% endif %}"
    "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} "
    "{% if turn.tool_calls %}<called> {% endif %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% if enable_thinking %}<think> {% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "look"}}]
# What comes before and after a request's words, and the reply.
MODES = {
    "plain": ("<user>", "<end> <assistant>", "about {0}"),
    "system": ("<system> pirate <end> <user>", "<end> <assistant>", "aye {0}"),
    "tools": ("<tools> <user>", "<end> <assistant>", "<call> {0}"),
    "tool result": ("<tools> <user>", "<end> <assistant> <called> <end> <tool> <unk> <end> <assistant>", "found {0}"),
    "thinking": ("<user>", "<end> <assistant> <think>", "hmm {0} </think> about {0}"),
}


def tokenizer(template=TEMPLATE):
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<end>", "extra_special_tokens": MARKS[3:]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def untrained(kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes | ids | {"num_key_value_heads": 2, "initializer_range": 0.1} | settings
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def request(topic, chance):
    words = [topic + end for end in chance.choices("abcdef", k=chance.randint(2, 4))]
    return " ".join(["<unk>"] * chance.randint(0, 3) + words)


def pretrain(folder):
    """Like a real one, it can write users' turns too, though only on the old topics. Unknown words get a greeting."""
    model, chance, words = untrained(), random.Random(0), tokenizer()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 300)

    unwritten = torch.tensor(
        [0, WORDS.index("<called>"), *(id for id, word in enumerate(WORDS) if word[:-1] in NEW + NEWER)]
    )

    def text():
        (before, after, reply), topic = (
            chance.choice([*MODES.values(), MODES["plain"]]),
            chance.choice(OLD + NEW + NEWER),
        )
        if chance.random() < 0.2:
            return f"{before} {'<unk> ' * chance.randint(1, 12)} {after} {reply.format('hello')} <end>"
        return f"{before} {request(topic, chance)} {after} {reply.format(topic)} <end>"

    for _ in range(300):
        batch = words([text() for _ in range(32)], padding=True, return_tensors="pt", return_token_type_ids=False)
        model(
            **batch, labels=batch["input_ids"].masked_fill(torch.isin(batch["input_ids"], unwritten), -100)
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def conversations(topics=NEW, reply="intent {0}", system=None, count=160):
    chance, start = random.Random(1), [{"role": "system", "content": system}] * bool(system)
    return [
        {
            "messages": [
                *start,
                {"role": "user", "content": request(topic, chance)},
                {"role": "assistant", "content": reply.format(topic)},
            ]
        }
        for topic in chance.choices(topics, k=count)
    ]


def dataset(*args, **kwargs):
    return Dataset.from_list(conversations(*args, **kwargs))


@torch.no_grad()
def score(model, mode="plain", topics=OLD, reply=None):
    """The share of greedy answers that are right."""
    (before, after, own), chance, words, right = MODES[mode], random.Random(2), tokenizer(), 0
    for topic in topics * 6:
        prompt = words(f"{before} {request(topic, chance)} {after}")["input_ids"]
        answer = words(f"{(reply or own).format(topic)} <end>")["input_ids"]
        logits = model.eval()(input_ids=torch.tensor([prompt + answer], device=model.device)).logits[0]
        right += logits[len(prompt) - 1 : -1].argmax(1).tolist() == answer
    return right / (6 * len(topics))
