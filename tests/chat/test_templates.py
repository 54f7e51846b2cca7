"""Real chat templates, as TRL ships them, on a tokenizer of single bytes."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hf_incremental import DataError
from hf_incremental.data.chat_template import ChatTemplate
from hf_incremental.data.padding import IGNORED
from hf_incremental.files.conversations import conversation_of
from hf_incremental.strategies.pseudo_rehearsal.conversations import tool_schemas
from tests.chat import tiny_chat

ENDS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "mistral_7b_v0_3": "</s>",
    "phi3_5": "<|end|>",
}
THINKERS = {"deepseek_r1_distill": "</s>", "deepseekv3": "</s>", "olmo3_think": "</s>"}


def template_of(name):
    if not (folder := Path(trl.__file__).parent / "chat_templates").is_dir():
        pytest.skip("This TRL ships no templates")
    text = (folder / f"{name}.jinja").read_text()
    core = Tokenizer(models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    marks = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "extra_special_tokens": sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", text))),
    }
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=text, **marks)
    return ChatTemplate(words, frozenset({words.convert_tokens_to_ids((ENDS | THINKERS)[name])}))


def chat(*turns, **row):
    messages = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]
    return conversation_of({"messages": messages} | row, "messages")


def learned(template, conversation):
    """The text of each run of labels."""
    found = []
    for ids, labels in template.examples(conversation):
        assert all(label in (IGNORED, token) for token, label in zip(ids, labels, strict=True))
        text = "".join("\0" if label == IGNORED else template.tokenizer.decode(label) for label in labels)
        found += [run.replace("<think>\n\n</think>", "").strip() for run in text.split("\0") if run]
    return found


TALK = [("system", "Be kind."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "So long")]


@pytest.mark.parametrize("name", ENDS)
def test_the_loss_is_on_each_reply_and_its_end(name):
    template = template_of(name)
    assert learned(template, chat(*TALK)) == [f"Hello{ENDS[name]}", f"So long{ENDS[name]}"]
    assert learned(template, chat(*TALK[:2], {"role": "assistant", "content": "No", "weight": 0}, *TALK[3:])) == [
        f"So long{ENDS[name]}"
    ]
    # Each reply follows exactly what the model is given when it is to write that reply.
    prompt = template.prompt(chat(*TALK))
    assert list(template.examples(chat(*TALK)))[-1][0][: len(prompt)] == prompt


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral_7b_v0_3"])
def test_a_tool_call_is_learned_and_its_result_is_not(name):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Bern"}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Sunny"},
    ]
    template = template_of(name)
    first, second = learned(template, chat(("user", "Weather?"), *turns, ("assistant", "Fine"), tools=tool_schemas()))
    assert '{"city": "Bern"}' in first and "Sunny" not in first and second == f"Fine{ENDS[name]}"


@pytest.mark.parametrize("name", ENDS)
def test_what_a_template_offers_is_found(name):
    template = template_of(name)
    assert template.takes(tools=tool_schemas()) == (name not in ("smollm2", "gemma3", "phi3_5"))
    assert len(template.modes()) == 1 + (name == "qwen3")


@pytest.mark.parametrize("system", [0, 1])
@pytest.mark.parametrize("name", ENDS)
def test_a_request_is_found_in_its_tokens(name, system):
    template = template_of(name)
    ids, _ = next(template.examples(chat(*TALK[1 - system : 3])))
    before, request = template.split(template.tokenizer.decode(ids))
    assert request == "Hi" and ("Be kind." in before) == bool(system)


def test_a_call_that_the_template_would_leave_out_is_refused():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "get_weather", "arguments": "{}"}}]}
    with pytest.raises(DataError, match="leaves out its call of 'get_weather'"):
        learned(template_of("smollm2"), chat(("user", "Weather?"), call))
    assert "get_weather" in learned(template_of("deepseekv3"), chat(("user", "Weather?"), call))[0]


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_is_learned_after_the_prompt_that_opens_it(name):
    template, conversation = template_of(name), chat(("user", "Why?"), ("assistant", "<think>Hmm</think>Because"))
    (ids, _), prompt = next(template.examples(conversation)), template.prompt(conversation)
    assert ids[: len(prompt)] == prompt and re.match(r"Hmm\s*</think>\s*Because", learned(template, conversation)[0])


def test_a_turn_of_weight_zero_is_not_learned_with_the_next():
    skipped = {"role": "assistant", "content": "Bad", "weight": 0}
    assert learned(template_of("smollm2"), chat(TALK[1], skipped, TALK[2])) == ["Hello<|im_end|>"]


def test_a_processor_lends_its_template_to_its_tokenizer():
    processor = SimpleNamespace(tokenizer=tiny_chat.tokenizer(None), chat_template=tiny_chat.TEMPLATE)
    assert ChatTemplate.of(tiny_chat.untrained(), processor).prompt(chat(*TALK[1:3]))[0] == 4
    assert processor.tokenizer.chat_template is None
