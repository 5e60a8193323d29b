"""Answers held to the label set."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import retort
from eval.__main__ import main as evaluate
from retort.config.compose import compose
from retort.inference.labels import LabelTokens, grammar_of
from retort.inference.models import LocalModel
from retort.io.files import read_jsonl
from retort.model.device import Device
from retort.tokenization.encoder import Encoder
from tests.support import tiny

LABELS = ["red", "red wine", "reddish", "green", "green tea", "blue", "sky blue", "白い", 'say "no" \\ now']
PROMPTS = [tiny.chat(row["prompt"], "") for row in tiny.colour_rows(12)]
HELD = ("eval.labels_only=true", "eval.gates.ends={metric:stops,min:0.5}")


def answers(run):
    return [row["prediction"] for row in read_jsonl(Path(run, "eval/predictions.jsonl"))]


@pytest.fixture(scope="module")
def sharp(base, tmp_path_factory):
    """A random model whose choices are far from even."""
    model = AutoModelForCausalLM.from_pretrained(base.name).eval()
    for parameter in model.parameters():
        parameter.data *= 4 if parameter.ndim > 1 else 1
    model.save_pretrained(folder := shutil.copytree(base.name, tmp_path_factory.mktemp("sharp") / "model"))
    return model, type(base).resolve(compose([f"model.name={folder}"], training_job=False).model)


@pytest.mark.parametrize("fast", [True, False])
def test_held_decoding_is_that_of_transformers(fast, sharp):
    stock, base = sharp
    encoder, config = base.encoder, compose([f"train.fast_path={fast}"], training_job=False)
    examples = [type(row)(str(at), row.messages) for at, row in enumerate(PROMPTS)]
    with LocalModel("", base, Device("cpu", "fp32"), labels=LABELS).load(examples, 40, config) as generator:
        ours = {answer.id: answer.text for answer in generator.generate(examples, 40)}
    whole = [[*encoder.tokenizer.encode(label), encoder.end_of_turn_id] for label in LABELS]
    for example in examples:
        prompt = encoder.prompt_ids(example)

        def allowed(_, ids, prompt=prompt):
            written = ids.tolist()[len(prompt) :]
            return [label[len(written)] for label in whole if label[: len(written)] == written]

        settings = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": encoder.end_of_turn_id}
        ids = stock.generate(torch.tensor([prompt]), prefix_allowed_tokens_fn=allowed, **settings)[0, len(prompt) : -1]
        assert ours[example.id] == encoder.decode(ids.tolist())
    assert len(set(ours.values())) > 1


def test_the_search_for_another_label_finds_what_scoring_them_all_does(sharp):
    _, base = sharp
    own, encoder = [LABELS[at % len(LABELS)] for at in range(len(PROMPTS))], base.encoder
    with LocalModel("", base, Device("cpu", "fp32")).load(PROMPTS, 0, compose([], training_job=False)) as scorer:
        found = LabelTokens(encoder, LABELS).best_others(scorer.token_losses, [*map(encoder.prompt_ids, PROMPTS)], own)
        for row, label, (other, lead) in zip(PROMPTS, own, found, strict=True):
            sequences = [encoder.encode_last_turn(row.answered(each)) for each in LABELS]
            losses = {LABELS[at]: np.sum(each) for at, each in scorer.token_losses(sequences)}
            own_loss = losses.pop(label)
            assert (other, lead) == (
                min(losses, key=losses.get),
                pytest.approx(min(losses.values()) - own_loss, abs=1e-3),
            )


def test_a_held_run_is_held_wherever_it_is_asked(train):
    run, colours = train(*HELD), set(tiny.COLOURS.values())
    assert set(answers(run)) <= colours
    assert (run / "labels.gbnf").read_text() == 'root ::= "blue" | "green" | "red" | "white"\n'
    assert retort.load_run(run).predict(["anything at all"])[0].text in colours
    assert evaluate([f"eval.model={run}", "out=held"]) == 0 and answers("held") == answers(run)
    rival = f"eval.gates.same={{metric:exact_match,vs:{run},margin:0.5}}"
    evaluate([f"eval.model={run}", "eval.labels_only=false", rival, "out=free"])
    assert not set(answers("free")) & colours
    assert [row["others"]["run"]["prediction"] for row in read_jsonl(Path("free/eval/predictions.jsonl"))] == answers(
        run
    )
    train()
    assert not (run / "labels.gbnf").exists()


def test_free_text_cannot_be_held(train, capsys):
    tiny.write_rows("rows.jsonl", [row | {"completion": row["prompt"]} for row in tiny.colour_rows()])
    train(*HELD, exits=2)
    assert "eval.labels_only needs rows" in capsys.readouterr().err


def test_a_grammar_escapes_what_would_end_its_strings():
    assert grammar_of(['a"b', "c\\d\n", "白"], None) == 'root ::= "a\\x22b" | "c\\x5cd\\x0a" | "白"\n'


def test_a_grammar_allows_the_think_block_that_was_trained():
    encoder = Encoder(tiny.tokenizer_for("qwen3"))
    assert grammar_of(["a", "b"], encoder) == 'root ::= "<think>\\x0a\\x0a</think>\\x0a\\x0a"? ("a" | "b")\n'


@pytest.mark.llama_cpp
def test_a_server_with_the_grammar_gives_labels_too(train):
    from retort.inference import llama_cpp

    tiny.sentencepiece_llama("base")
    run = train("model.name=base", "model.template=chatml", "export.formats=gguf", *HELD)
    assert evaluate([f"eval.model={run}/export/model.gguf", "out=file"]) == 0
    assert set(answers("file")) <= set(tiny.COLOURS.values())
    with llama_cpp.serving(run / "export/model.gguf", None, 256, None) as server:
        body = {"messages": PROMPTS[0].prompt, "max_tokens": 40}
        for label in LABELS:
            reply = server.call("v1/chat/completions", body | {"grammar": grammar_of([label], None)})
            assert reply["choices"][0]["message"]["content"] == label
