from dataclasses import replace
from functools import cache
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retort.example import Example
from retort.tokenization.chat_template import BUILT_IN, choose_template
from retort.tokenization.encoder import Encoder
from retort.tokenization.rendering import TemplateMismatch
from tests.support import tiny

LLAMA3 = ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>")
GEMMA = ("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>")
PHI = ("<s>", "<|endoftext|>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>")
SENTENCEPIECE = {"sentencepiece": True, "add_bos": True}
# The tokenizer's special tokens and kind, and what is trained for the answer X.
FAMILIES = {
    "smollm2": (tiny.CHATML, {}, "X<|im_end|>"),
    "chatml": (tiny.CHATML, {}, "X<|im_end|>"),
    "llama2": (("<s>", "</s>"), SENTENCEPIECE, " X </s>"),
    "llama3": (LLAMA3, {"add_bos": True}, "X<|eot_id|>"),
    "llama3_1": (LLAMA3, {"add_bos": True}, "X<|eot_id|>"),
    "llama3_2": (LLAMA3, {"add_bos": True}, "X<|eot_id|>"),
    "qwen2_5": (tiny.CHATML, {}, "X<|im_end|>"),
    "qwen3": (tiny.CHATML, {}, "<think>\n\n</think>\n\nX<|im_end|>"),
    "gemma": (GEMMA, SENTENCEPIECE, "X<end_of_turn>"),
    "gemma3": (GEMMA, SENTENCEPIECE, "X<end_of_turn>"),
    "phi3": (PHI, {"sentencepiece": True}, "X<|end|>"),
    "phi3_5": (PHI, {"sentencepiece": True}, "X<|end|>"),
    "phi4": ((*tiny.CHATML, "<|im_sep|>"), {}, "X<|im_end|>"),
    "auto": (("<s>", "</s>"), SENTENCEPIECE, " X</s>"),  # a base model with no template
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
WITH_TOOLS = Example(
    "row",
    [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"degrees": -3}'},
        {"role": "assistant", "content": "Yes."},
    ],
    [TOOL],
)


@cache
def encoder_for(family):
    special, options, _ = FAMILIES[family]
    tokenizer = tiny.tokenizer(special, **options)
    choice = family if family in ("auto", *BUILT_IN) else str(tiny.template_path(family))
    tokenizer.chat_template = choose_template(tokenizer, choice)
    return Encoder(tokenizer)


def answers(encoder, encoded):
    """Each trained run of tokens, as (the ids before it, its text)."""
    found = []
    for sequence in encoded.sequences:
        end = 0
        for trained, run in groupby(sequence.weights):
            start, end = end, end + len(list(run))
            before = sequence.ids[:start].tolist()
            if trained:
                found.append((before, encoder.decode(sequence.ids[:end].tolist())[len(encoder.decode(before)) :]))
    return found


def sent_at_inference(encoder, example):
    turns = [turn for turn, message in enumerate(example.messages) if message["role"] == "assistant"]
    apply = encoder.tokenizer.apply_chat_template
    return [apply(example.messages[:t], tools=example.tools, add_generation_prompt=True)["input_ids"] for t in turns]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_loss_falls_on_each_answer_after_the_ids_that_inference_sends(family, turns, system):
    encoder, said = encoder_for(family), ["Yes, you can.", "007", "Grüße 🙂"][:turns]
    example = tiny.chat(*(text for answer in said for text in ("Can I return it?", answer)), system=system)
    if system and family == "gemma":
        with pytest.raises(TemplateMismatch, match="System role not supported"):
            encoder.encode(example)
        return
    encoded = encoder.encode(example)
    expected = [FAMILIES[family][2].replace("X", answer) for answer in said]
    assert answers(encoder, encoded) == list(zip(sent_at_inference(encoder, example), expected, strict=True))
    assert len(encoded.sequences) == (turns if family == "qwen3" else 1)
    assert all(sequence.ids[-1] == encoder.end_of_turn_id for sequence in encoded.sequences)
    assert encoded.sequences[0].ids[:2].tolist() != [encoder.tokenizer.bos_token_id] * 2
    assert encoder.reference(example) == said[-1]


TEXT = st.text(st.sampled_from("ab :\n\t.é中'\"\\{}%"), min_size=1, max_size=12).filter(str.strip)


@given(st.sampled_from(["smollm2", "qwen2_5", "phi3", "auto"]), st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
def test_any_text_is_trained_exactly_as_written(family, turns):
    encoder, example = encoder_for(family), tiny.chat(*(text for turn in turns for text in turn))
    expected = [FAMILIES[family][2].replace("X", answer) for _, answer in turns]
    found = answers(encoder, encoder.encode(example))
    assert found == list(zip(sent_at_inference(encoder, example), expected, strict=True))


@pytest.mark.parametrize("family", ["smollm2", "phi3"])
def test_no_token_spans_the_end_of_the_prompt(family):
    encoder, example = encoder_for(family), tiny.chat("Hi", "\n\nHello")
    (prompt,) = sent_at_inference(encoder, example)
    assert encoder.tokenizer.apply_chat_template(example.messages)["input_ids"][: len(prompt)] != prompt
    assert answers(encoder, encoder.encode(example)) == [(prompt, FAMILIES[family][2].replace("X", "\n\nHello"))]


def test_llama2_is_written_as_meta_writes_it():
    encoder = encoder_for("llama2")
    (sequence,) = encoder.encode(tiny.chat("Hi", "Hello", "Bye", "Ciao", system="Be kind.")).sequences
    expected = "<s>[INST] <<SYS>>\nBe kind.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] Bye [/INST] Ciao </s>"
    assert encoder.decode(sequence.ids.tolist()) == expected


def test_the_plain_template_starts_with_bos_only_where_the_model_expects_it():
    for add_bos in (True, False):
        tokenizer = tiny.tokenizer(add_bos=add_bos)
        tokenizer.chat_template = choose_template(tokenizer, "auto")
        encoder = Encoder(tokenizer)
        assert (
            encoder.decode(encoder.prompt_ids(tiny.chat("Hi", "x")))
            == "<|endoftext|>" * add_bos + "User: Hi\nAssistant:"
        )


def test_todays_date_stays_out_of_the_prompt():
    encoder = encoder_for("llama3_2")
    assert "Today Date: 26 Jul 2024" in encoder.decode(encoder.prompt_ids(tiny.chat("Hi", "Hello")))


def test_qwen3_learns_reasoning_in_its_own_turn_and_never_sees_it_later():
    encoder = encoder_for("qwen3")
    encoded = encoder.encode(tiny.chat("One?", "<think>\nhmm\n</think>\n\n1", "Two?", "2"))
    first, second = answers(encoder, encoded)
    assert first[1] == "<think>\nhmm\n</think>\n\n1<|im_end|>"
    assert "hmm" not in encoder.decode(second[0])


def test_an_answer_of_weight_0_is_context():
    encoder, example = encoder_for("smollm2"), tiny.chat("Hi", "Go away", "Rude!", "Sorry")
    example.messages[1]["weight"] = 0
    assert answers(encoder, encoder.encode(example)) == [(sent_at_inference(encoder, example)[1], "Sorry<|im_end|>")]


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
def test_tool_calls_are_trained_and_their_results_are_not(family):
    encoder = encoder_for(family)
    call, reply = answers(encoder, encoder.encode(WITH_TOOLS))
    assert [call[0], reply[0]] == sent_at_inference(encoder, WITH_TOOLS)
    assert '{"city": "Oslo"}' in call[1]
    assert reply[1] == FAMILIES[family][2].replace("X", "Yes.")


@pytest.mark.parametrize("example", [replace(tiny.chat("Hi", "Hello"), tools=[TOOL]), replace(WITH_TOOLS, tools=None)])
@pytest.mark.parametrize("family", ["smollm2", "auto"])
def test_tools_are_refused_where_the_template_would_drop_them(family, example):
    with pytest.raises(TemplateMismatch, match="can't render tools"):
        encoder_for(family).encode(example)


def test_a_dropped_system_prompt_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(TemplateMismatch, match="leaves out the system message"):
        Encoder(tokenizer).encode(tiny.chat("Hi", "Hello", system="Be brief."))


def test_a_template_that_never_stops_can_be_asked_and_not_trained():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    encoder, example = Encoder(tokenizer), tiny.chat("Hi", "Hello")
    encoder.check_prompt(example)
    assert encoder.prompt_text(example) == "Hi\n"
    with pytest.raises(TemplateMismatch, match="learn to stop"):
        encoder.encode(example)
