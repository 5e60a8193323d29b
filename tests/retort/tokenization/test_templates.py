"""Every template that TRL ships from a model's maker, against apply_chat_template and the makers' own formats."""

import re
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from retort.config.schema import ModelConfig
from retort.errors import InputError
from retort.example import Example
from retort.model.base import BaseModel
from retort.reasoning import split_reasoning
from retort.tokenization.chat_template import choose_template
from retort.tokenization.encoder import Encoder
from retort.tokenization.rendering import CALL_PROBE, TemplateMismatch
from retort.tokenization.replies import ReplyReader, calls_of
from tests.support import tiny

MAKERS = sorted(path.stem for path in tiny.template_path("any").parent.glob("*.jinja") if "training" not in path.stem)
TAKE_ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
TAKE_NO_SYSTEM = ("gemma", "mistral_v3")


def reasoned(example, reasoning="Two and two."):
    return replace(example, messages=[*example.prompt, example.answer | {"reasoning_content": reasoning}])


def calling(*words, text=""):
    calls = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": "probe", "arguments": {"word": word}}}
        for at, word in enumerate(words)
    ]
    answer = {"role": "assistant", "content": text, "tool_calls": calls}
    return Example("row", [{"role": "user", "content": "Look it up."}, answer], CALL_PROBE.tools)


ROWS = {
    "single": tiny.chat("Sum?", "Four."),
    "system": tiny.chat("Sum?", "Four.", system="Be brief."),
    "multi": tiny.chat("Ready?", "Yes.", "Sum?", "Four."),
    "reasoning": reasoned(tiny.chat("Sum?", "Four.")),
}


def trained_text(encoder, example):
    return encoder.decode(encoder.encode_last_turn(example).answers()[0].tolist())


def inference_ids(name, messages, **arguments):
    if name in TAKE_ONLY_PARTS:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tiny.tokenizer_for(name).apply_chat_template(messages, add_generation_prompt=True, **arguments)["input_ids"]


@pytest.mark.parametrize("name", MAKERS)
def test_each_answer_follows_the_prompt_that_inference_sends_and_reads_back(name):
    for kind, row in ROWS.items():
        encoder, arguments = Encoder(tiny.tokenizer_for(name)), {}
        if kind == "system" and name in TAKE_NO_SYSTEM:
            with pytest.raises(TemplateMismatch, match="takes no system message"):
                encoder.encode(row)
            continue
        if kind == "reasoning" and encoder.prompt_text(row).rstrip().endswith(("</think>", "<channel|>")):
            with pytest.raises(TemplateMismatch, match="closes the think block") as refusal:
                encoder.encode(row)
            arguments = {re.search(r"model\.template_args\.(\w+)=true", str(refusal.value))[1]: True}
            encoder = Encoder(tiny.tokenizer_for(name, **arguments))
        found = [
            (sequence.ids[: list(sequence.weights).index(1)].tolist(), sequence.answers()[0].tolist())
            for sequence in map(encoder.encode_last_turn, row.turns())
        ]
        for turn, (prompt, answer) in zip(row.turns(), found, strict=True):
            assert prompt == inference_ids(name, turn.prompt, **arguments)
            expected = (turn.answer["content"], turn.answer.get("reasoning_content", ""), ())
            assert ReplyReader(encoder).read(turn, answer, stopped=True) == expected
            assert answer.index(encoder.end_of_turn_id) == len(answer) - 1
        assert [ids.tolist() for s in encoder.encode(row).sequences for ids in s.answers()] == [a for _, a in found]


@pytest.mark.parametrize(
    ("name", "arguments", "plain", "with_reasoning"),
    [
        ("deepseek_r1_distill", {}, "\n</think>\n\nA<｜end▁of▁sentence｜>", "R\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("glm5", {}, "</think>A<|user|>", "R</think>A<|user|>"),
        ("nemotron_3_nano", {}, "\n</think>\nA<|im_end|>", "R\n</think>\nA<|im_end|>"),
        ("olmo3_think", {}, "\n</think>\n\nA</s>", "R\n</think>\n\nA</s>"),
        ("gemma4_v9", {"enable_thinking": True}, "A<turn|>", "<|channel>thought\nR\n<channel|>A<turn|>"),
        ("smollm2", {}, "A<|im_end|>", "<think>\nR\n</think>\n\nA<|im_end|>"),
        (
            "gptoss",
            {},
            "<|channel|>final<|message|>A<|return|>",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_the_models_own_form(name, arguments, plain, with_reasoning):
    encoder = Encoder(tiny.tokenizer_for(name, **arguments))
    assert trained_text(encoder, tiny.chat("Q", "A")) == plain
    assert trained_text(encoder, reasoned(tiny.chat("Q", "A"), "R")) == with_reasoning
    assert trained_text(encoder, tiny.chat("Q", "<think>\nR\n</think>\n\nA")) == with_reasoning
    assert trained_text(encoder, reasoned(tiny.chat("Q", "<think>R</think>A"), "R")) == with_reasoning


@pytest.mark.parametrize(
    ("reply", "stopped", "expected"),
    [("Hm.\n</think>\n\nA", True, ("Hm.", "A")), ("Hm, and", False, ("Hm, and", "")), ("A", True, ("", "A"))],
)
def test_a_reply_to_an_open_think_block_is_split_at_its_closing_tag(reply, stopped, expected):
    renderer = Encoder(tiny.tokenizer_for("deepseek_r1_distill")).renderer
    assert renderer.split_reply(ROWS["single"], reply, stopped) == expected


def test_a_served_reply_may_have_only_the_closing_tag():
    assert split_reasoning("Hm.</think>A") == ("Hm.", "A")


@pytest.mark.parametrize("name", ["smollm2", "gptoss", "gemma4_v9"])
@pytest.mark.parametrize(
    "text", ["End it with </think>.", 'reply.split("</think>")[-1]', "<thought>Go.</thought> Stop"]
)
def test_other_tags_and_quoted_ones_are_the_authors_text(name, text):
    encoder, row = Encoder(tiny.tokenizer_for(name)), tiny.chat("How?", text)
    assert text in trained_text(encoder, row)
    assert ReplyReader(encoder).expected(row) == (text, ())


def test_an_earlier_think_block_stays_out_of_a_prompt_that_has_other_tags():
    row = tiny.chat("One?", "<think>\nHm.\n</think>\n\n1", "Two?", "2")
    expected = inference_ids("gptoss", tiny.chat("One?", "1", "Two?", "2").prompt)
    assert Encoder(tiny.tokenizer_for("gptoss")).prompt_ids(row) == expected


@pytest.mark.parametrize(("given", "written"), [({}, "call00100"), ({"id": "call_Ab12Cd34Ef56"}, "2Cd34Ef56")])
def test_mistral_gets_call_ids_of_the_length_that_it_takes(given, written):
    asked, answer = calling("a").messages
    call = {key: value for key, value in answer["tool_calls"][0].items() if key != "id"} | given
    result = {"role": "tool", "content": "Found"} | ({"tool_call_id": given["id"]} if given else {})
    row = Example("", [asked, answer | {"tool_calls": [call]}, result, ROWS["single"].answer], CALL_PROBE.tools)
    encoder = Encoder(tiny.tokenizer_for("mistral_7b_v0_3"))
    assert encoder.decode(encoder.encode(row).sequences[-1].ids.tolist()).count(written) == 2


@pytest.mark.parametrize("name", ["gemma4_v9", "glm5", "laguna_v4", "nemotron_3_nano", "olmo3_instruct", "qwen3_6"])
def test_several_calls_read_back(name):
    encoder, row = Encoder(tiny.tokenizer_for(name)), calling("first", "second")
    ids = encoder.encode_last_turn(row).answers()[0].tolist()
    assert ReplyReader(encoder).read(row, ids, stopped=True) == ("", "", calls_of(row.answer))
    assert encoder.decode(ids[-1:]) in encoder.renderer.stop_tokens


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("gptoss", calling("same", "same"), "leaves out tool call 2 of the 2 in one turn"),
        ("llama3_1", calling("a", text="Let me look."), "leaves out the text beside a tool call"),
        ("deepseekv3", calling("a"), "can't render tools"),
        ("gemma3", calling("a"), "can't render tools"),
        ("gemma", ROWS["system"], "takes no system message"),
        ("deepseek_r1_distill", tiny.chat("How?", "End it with </think>."), "alters the text of the assistant message"),
    ],
)
def test_a_refusal_names_what_is_lost_and_a_template_that_keeps_it(name, row, cause):
    tokenizer = tiny.tokenizer_for(name)
    with pytest.raises(TemplateMismatch, match=cause) as refusal:
        Encoder(tokenizer).encode(row)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = choose_template(tokenizer, re.search(r"such as (\w+)", str(refusal.value))[1])
    assert Encoder(tokenizer).encode(row).supervised_tokens


def test_dropped_arguments_are_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = choose_template(tokenizer, "chatml").replace("call.function.arguments", "''")
    with pytest.raises(TemplateMismatch, match="leaves out an argument of the tool call"):
        Encoder(tokenizer).encode(calling("a"))


def test_a_model_that_is_asked_must_see_every_earlier_call():
    row = calling("a", "b")
    results = [{"role": "tool", "content": "Found"}] * 2
    row = replace(row, messages=[*row.messages, *results, {"role": "assistant", "content": ""}])
    Encoder(tiny.tokenizer_for("qwen3")).check_prompt(row)
    with pytest.raises(TemplateMismatch, match="tool call 2"):
        Encoder(tiny.tokenizer_for("gptoss")).check_prompt(row)


def test_template_arguments_travel_with_the_saved_tokenizer(tmp_path):
    folder = str(tiny.save(tmp_path / "model", words=tiny.tokenizer_for("qwen3")))
    base = BaseModel.resolve(ModelConfig(name=folder, template_args={"enable_thinking": False}))
    base.encoder.tokenizer.save_pretrained(folder)
    asked = ROWS["single"].prompt
    served = AutoTokenizer.from_pretrained(folder).apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert served == base.encoder.prompt_ids(ROWS["single"]) == inference_ids("qwen3", asked, enable_thinking=False)
    assert trained_text(base.encoder, ROWS["single"]) == "Four.<|im_end|>"

    again = BaseModel.resolve(ModelConfig(name=folder, template_args={"enable_thinking": True}))
    assert again.encoder.prompt_ids(ROWS["single"]) == inference_ids("qwen3", asked)
    with pytest.raises(InputError, match="doesn't read enable_thinkng"):
        BaseModel.resolve(ModelConfig(name=folder, template_args={"enable_thinkng": False}))
