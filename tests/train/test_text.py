import os
import signal
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel

from eval.__main__ import main as evaluate
from retort.example import Example
from retort.io.files import read_json, read_jsonl
from retort.tokenization.encoder import Encoder
from retort.tokenization.windows import windows_of
from tests.support import tiny
from tests.support.runs import at_step, metrics, same, weights
from train.__main__ import main

WINDOW = "data.max_length=48"


def encoder_with(**options):
    words = tiny.tokenizer(**options)
    words.chat_template = tiny.template_path("smollm2").read_text()
    return Encoder(words)


ENCODERS = [encoder_with(), encoder_with(sentencepiece=True, add_bos=True)]


@given(
    st.lists(st.sampled_from(["order ", "your", "\n\n", "  ", "語", "🙂", "é", "x" * 30]), min_size=1, max_size=90).map(
        "".join
    ),
    st.integers(16, 40),
    st.sampled_from(ENCODERS),
)
def test_windows_fit_add_up_to_the_document_and_end_it_once(text, length, encoder):
    windows = windows_of(Example.of_text("a#b.txt:1", text), encoder, length)
    assert "".join(window.answer["content"] for window in windows) == text
    assert {window.source_id for window in windows} == {"a#b.txt:1"}
    assert len({window.id for window in windows}) == len(windows)
    for window in windows:
        (sequence,) = encoder.encode(window).sequences
        ending = [encoder.tokenizer.eos_token_id] * (window is windows[-1])
        assert sequence.ids.tolist() == encoder.tokenizer.encode(window.answer["content"]) + ending
        assert sequence.weights.tolist() == [0] + [1] * (len(sequence) - 1)
        assert 1 < len(sequence) <= length


def stock_losses(model, tokenizer, rows):
    """Returns each window's mean loss and its count of predicted tokens, from transformers' own loss."""
    for (message,) in (row["messages"] for row in rows):
        ids = torch.tensor(
            [tokenizer.encode(message["content"]) + [tokenizer.eos_token_id] * ("continues" not in message)]
        )
        yield model(ids, labels=ids).loss.item(), ids.shape[1] - 1


def test_text_is_learned_window_by_window_as_stock_code_scores_it(model_folder, base, capsys):
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('docs.jsonl', tiny.documents(60))}", WINDOW]
    job += [
        "train.learning_rate=3e-3",
        "train.batch_size=1000",
        "train.max_steps=4",
        "export.formats=merged",
        "data.test=0.35",
    ]
    assert main([*job, "out=run"]) == 0
    run, tokenizer = Path("run"), base.encoder.tokenizer
    parts = {name: list(read_jsonl(run / f"data/{name}.jsonl")) for name in ("train", "validation", "test")}
    owners = [{row["id"].partition("#")[0] for row in rows} for rows in parts.values()]
    assert [len(each) for each in owners] == [33, 6, 21]
    assert len(set.union(*owners)) == 60
    assert len(parts["train"]) > 2 * 33

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    losses = list(stock_losses(model, tokenizer, parts["train"]))
    assert metrics(run)[0]["loss"] == pytest.approx(sum(a * b for a, b in losses) / sum(b for _, b in losses), rel=1e-5)
    expected = [
        loss for loss, _ in stock_losses(PeftModel.from_pretrained(model, run / "model"), tokenizer, parts["test"])
    ]
    assert [row["scores"]["loss"] for row in read_jsonl(run / "eval/predictions.jsonl")] == pytest.approx(
        expected, rel=1e-4
    )
    (gate,) = read_json(run / "eval/gates.json")["gates"].values()
    assert (gate["value"] < 0, gate["twin_groups"]) == (True, 21)

    new = tiny.write_rows("new.jsonl", tiny.documents(81)[60:])
    for rows in (f"data.test={new}", f"eval.gates.own={{metric:loss,vs:base,data:{new}}}"):
        assert evaluate(["eval.model=run", rows, f"out={rows[:4]}"]) == 0
        (gate,) = read_json(Path(rows[:4], "eval/gates.json"))["gates"].values()
        assert gate["n"] > gate["twin_groups"] == 21
    assert evaluate(["eval.model=run", "data.test=docs.jsonl"]) == 2
    assert "trained on" in capsys.readouterr().err


@pytest.mark.parametrize(("suffix", "source", "settings"), [("md", "docs", []), ("txt", "docs", ["objective=text"])])
def test_each_file_is_a_document_however_it_was_saved(suffix, source, settings, train):
    texts = [row["text"].replace(". ", ".\n\n") + " Café, 3,5\n" for row in tiny.documents(20)]
    Path("docs").mkdir()
    for at, text in enumerate(texts):
        Path(f"docs/{('test', 'training', 'manual')[at % 3]}-{at}.{suffix}").write_text(
            text, encoding=["utf-8", "utf-8-sig", "utf-16"][at % 3], newline="\r\n"
        )
    Path(f"docs/blank.{suffix}").write_text("\n")
    run = train(f"data.path={source}", "train.max_steps=1", *settings)
    rows = [row for part in ("train", "validation", "test") for row in read_jsonl(run / f"data/{part}.jsonl")]
    assert sorted(row["messages"][0]["content"] for row in rows) == sorted(texts)
    assert read_json(run / "data/report.json")["rejected"] == {"empty_text": 1}


def test_documents_are_scrubbed_and_near_copies_stay_together(train):
    rows = tiny.documents(40)
    rows += [{"text": row["text"] + " Write to jo.bloggs@gmail.com."} for row in rows[7::8][:4]]
    rows += [{"text": "Patient: John Whitaker, phone 020 7946 0958. He lives at 14 Elm Street, Springfield, IL 62704."}]
    run = train(f"data.path={tiny.write_rows('docs.jsonl', rows)}", "data.test=0.4", "train.max_steps=1")
    parts = [(run / f"data/{part}.jsonl").read_text() for part in ("train", "validation", "test")]
    assert [word for word in ("bloggs", "John Whitaker", "7946 0958", "14 Elm") if word in "".join(parts)] == []
    for row in rows[7::8][:4]:
        assert sorted(part.count(row["text"]) for part in parts) == [0, 0, 2]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"text": "Good", "mood": "glad"}], [], "for raw text set objective=text"),
        (tiny.documents(1), [], "A document stays whole"),
        (tiny.colour_rows(), ["objective=text"], "Name the document's column"),
        (tiny.documents(), ["eval.gates.a={metric:stops,min:0.5}"], "its rows are raw text"),
        ([*tiny.colour_rows(), *tiny.documents(1)], [], "docs.jsonl:121: its columns are text"),
    ],
)
def test_what_is_not_plainly_text_is_refused(rows, settings, message, train, capsys):
    train(f"data.path={tiny.write_rows('docs.jsonl', rows)}", *settings, exits=2)
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("tied", "precision"), [(True, "fp32"), (False, "bf16")])
def test_embeddings_train_beside_lora_resume_and_load_in_peft(tied, precision, train, monkeypatch):
    job = [f"model.name={tiny.save(Path('base'), tie_word_embeddings=tied)}", "method.embeddings=true", WINDOW]
    job += [
        f"data.path={tiny.write_rows('docs.jsonl', tiny.documents())}",
        "replay.path=rows.jsonl",
        "replay.max_length=200",
    ]
    job += [f"model.precision={precision}", "export.formats=merged", "train.max_steps=4"]
    unbroken = train(*job, out="unbroken")
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        train(*job, exits=75)
    run = train(*job)
    assert same(weights(run / "model"), weights(unbroken / "model"))
    assert {tensor.dtype for tensor in weights(run / "model").values()} == {torch.float32}
    assert "forgetting" in read_json(run / "eval/gates.json")["shown"]

    before, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(f, dtype="float32") for f in ("base", run / "export/merged")
    )
    for table in ("get_input_embeddings", "get_output_embeddings"):
        assert (getattr(before, table)().weight - getattr(merged, table)().weight).abs().max() > 3e-3
    assert torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight) == tied
    tokenizer, rows = (
        transformers.AutoTokenizer.from_pretrained(run / "model"),
        list(read_jsonl(run / "data/test.jsonl")),
    )
    gated = [row["scores"]["loss"] for row in read_jsonl(run / "eval/predictions.jsonl") if row["data"] == "test"]
    for model in (merged, PeftModel.from_pretrained(before, run / "model")):
        assert [loss for loss, _ in stock_losses(model, tokenizer, rows)] == pytest.approx(
            gated, rel=1e-4 if tied else 2e-2
        )
