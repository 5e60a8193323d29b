import pytest

from retort.example import Example
from retort.tokenization.chat_template import choose_template
from retort.tokenization.encoder import Encoder
from retort.tokenization.replies import UNREADABLE_CALL, ReplyReader, ToolCall
from tests.support import tiny

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": SCHEMA}}]
CALL = {"name": "forecast", "arguments": {"city": "75001", "days": 2}}
ANSWER = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
EXAMPLE = Example("row", [{"role": "user", "content": "Rain?"}, ANSWER], TOOLS)
LLAMA_3 = ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")


def encoder_for(name):
    tokenizer = tiny.tokenizer(LLAMA_3 if name.startswith("llama") else tiny.CHATML)
    tokenizer.chat_template = choose_template(tokenizer, name if name == "chatml" else str(tiny.template_path(name)))
    return Encoder(tokenizer)


def written(encoder, example):
    sequence = encoder.encode_last_turn(example)
    return sequence.ids[sequence.weights > 0].tolist()


@pytest.mark.parametrize("template", ["chatml", "qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "llama3_2"])
def test_the_calls_that_are_trained_read_back_as_they_were(template):
    encoder = encoder_for(template)
    text, _, calls = ReplyReader(encoder).read(EXAMPLE, written(encoder, EXAMPLE), stopped=True)
    assert (text, calls) == ("", (ToolCall(**CALL),))


@pytest.mark.parametrize(
    ("answer", "calls"),
    [
        ("No need.", ()),
        ('<tool_call>{"name": "forecast", </tool_call>', (UNREADABLE_CALL,)),
        ("<tool_call>[1]</tool_call>", (UNREADABLE_CALL,)),
    ],
)
def test_prose_is_no_call_and_a_broken_call_is_marked(answer, calls):
    encoder = encoder_for("chatml")
    assert ReplyReader(encoder).read(EXAMPLE, written(encoder, EXAMPLE.answered(answer)), stopped=True)[2] == calls


def test_a_think_block_is_reasoning():
    encoder, example = encoder_for("qwen3"), tiny.chat("Why?", "<think>\nHm.\n</think>\n\nBecause.")
    assert ReplyReader(encoder).read(example, written(encoder, example), stopped=True) == ("Because.", "Hm.", ())
