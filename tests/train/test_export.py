import io
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from eval.__main__ import main as evaluate
from retort.io.files import read_json, read_jsonl
from retort.tokenization.chat_template import choose_template
from retort.tokenization.encoder import Encoder
from tests.support import tiny
from tests.support.chat_server import dead_url
from train.__main__ import main
from train.export import merged, modelfile, stage

MERGED, GGUF = "export.formats=merged", "export.formats=gguf"
ACCURATE = "eval.gates.accurate={metric:exact_match,min:0.6}"
ANY_LOSS = "eval.gates.any={metric:loss,max:50,interval:false}"


def log_probabilities(model, ids):
    with torch.no_grad():
        return model(input_ids=ids).logits.log_softmax(-1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("method", "kind", "tied", "new_tokens"),
    [
        ("lora", "llama", False, False),
        ("qlora", "llama", False, False),
        ("qlora", "gpt2", True, False),
        ("lora", "llama", True, True),
        ("lora", "llama", False, True),
        ("qlora", "llama", True, True),
        ("qlora", "llama", False, True),
        ("full", "llama", True, True),
    ],
)
def test_a_merged_model_matches_the_adapter_under_stock_code(method, kind, tied, new_tokens, device, train, capsys):
    tiny.save(Path("base"), kind, words=tiny.tokenizer(("<s>", "</s>")), tie_word_embeddings=tied)
    adding = ["model.template=chatml", "model.new_tokens=grass"] * new_tokens
    settings = [f"method={method}", f"device={device}", "model.precision=fp32", "train.max_steps=25"]
    run = train("model.name=base", *settings, *adding, MERGED, ANY_LOSS)
    shown = capsys.readouterr().out
    exec(shown.partition("as it was gated:")[2], trained := {})
    exported = transformers.AutoModelForCausalLM.from_pretrained(run / "export/merged", device_map=device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "export/merged")

    assert len(tokenizer) == tiny.VOCABULARY + 3 * new_tokens
    assert tokenizer.eos_token == ("<|im_end|>" if new_tokens else "</s>")
    assert tokenizer.eos_token_id in exported.generation_config.eos_token_id
    for row, gated in zip(read_jsonl(run / "data/test.jsonl"), read_jsonl(run / "eval/predictions.jsonl"), strict=True):
        ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"].to(device)
        assert ids.tolist() == [trained["tokenizer"].apply_chat_template(row["messages"])["input_ids"]]
        assert (log_probabilities(exported, ids) - log_probabilities(trained["model"], ids)).abs().max() < 1e-3
        assert gated["scores"]["loss"] < 6  # it has learned something, so there was something to lose
    assert "gated again" not in shown
    trainable = sum(p.numel() for name, p in trained["model"].named_parameters() if re.search("lora_|_delta", name))
    assert method == "full" or f"{trainable:,} trainable" in shown


def test_lora_learns_to_stop_on_a_new_token(train):
    tiny.save(Path("base"), words=tiny.tokenizer(("<s>", "</s>")))
    assert train("model.name=base", "model.template=chatml", "train.max_steps=120", ACCURATE).exists()


def test_merging_qlora_into_the_original_weights_would_be_noticed(train, monkeypatch):
    monkeypatch.setattr(merged, "_round_as_trained", lambda *_: None)
    run = train("method=qlora", MERGED, ANY_LOSS)
    assert read_json(run / "eval/export-merged/comparison.json")["largest_difference"] > 0.05
    assert (run / "eval/export-merged/gates.json").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("chat_template.jinja", "helpful", "useful", "as other tokens"),
        ("generation_config.json", "    1\n", "    5\n", "doesn't stop on"),
        ("config.json", '"silu"', '"sigmoid"', "is not the trained model"),
    ],
)
def test_an_export_that_differs_is_not_published(file, old, new, message, train, monkeypatch, capsys):
    def write_and_spoil(trained, precision, folder):
        merged.write_merged(trained, precision, folder)
        (folder / file).write_text((folder / file).read_text().replace(old, new))

    monkeypatch.setattr(stage, "write_merged", write_and_spoil)
    run = train(MERGED, "train.max_steps=30", exits=1)
    assert message in capsys.readouterr().err
    assert not list(run.glob("*export*"))
    assert (run / "report.html").exists()


def test_an_export_follows_the_gates(train, capsys):
    run = train(MERGED, ACCURATE, exits=3)
    assert not (run / "export").exists()
    weights = train(MERGED) / "export/merged/model.safetensors"
    written = weights.stat().st_mtime_ns
    (run / "export/notes.txt").write_text("mine")
    train(MERGED, ANY_LOSS)
    train()
    assert weights.stat().st_mtime_ns == written
    train(ACCURATE, exits=3)
    assert [path.name for path in (run / "export").iterdir()] == ["notes.txt"]
    assert "Withdrew" in capsys.readouterr().out


def test_a_lossy_export_is_gated_again_and_can_fail(train):
    run = train(MERGED, "export.precision=bf16")
    model, export = (read_json(run / "eval" / at / "gates.json")["gates"]["improved"] for at in (".", "export-merged"))
    assert export["other"] == model["other"]
    assert 0 < abs(export["model"] - model["model"]) < 0.05

    exactly = f"eval.gates.exact={{metric:loss,min:{model['model'] - 1e-6},max:{model['model'] + 1e-6},interval:false}}"
    train(exactly, exits=3)
    assert not (run / "export").exists()
    train(MERGED, "export.precision=bf16")
    train(exactly, MERGED, "export.precision=fp16", exits=3)
    assert not (run / "export").exists()
    assert read_json(run / "status.json")["state"] == "fail"
    assert "<h1>fail" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "exits", "message"),
    [
        (GGUF, 2, "export.llama_cpp"),
        ("eval.gates.a={metric:exact_match,by:topic,min:0.5}", 2, "no row has a column topic"),
        ("eval.gates.a={metric:exact_match,data:rows.jsonl,min:0.5}", 2, "trained on 96 of its 120"),
        ("eval.gates.a={metric:memorization,max:0.1}", 2, "there are none"),
        ("eval.gates.a={metric:tool_calls,min:0.5}", 2, "can't be read"),
        ("eval.gates.a={metric:exact_match,vs:old}", 1, "is not answering"),
    ],
)
def test_what_would_fail_after_training_is_refused_before(change, exits, message, train, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    with dead_url() as url:
        assert not train(change, f"eval.models.old={{model:old,url:'{url}'}}", exits=exits).exists()
    assert message in capsys.readouterr().err


def test_editing_a_gates_file_reruns_the_gates(train):
    gate = "eval.gates.golden={metric:rules,data:golden.jsonl,min:1,interval:false}"
    for phrase, exits in (("blue", 0), ("green", 3)):
        tiny.write_rows("golden.jsonl", [{"prompt": "abcde fghij sky", "must_include": phrase}])
        assert train(gate, "train.max_steps=120", exits=exits).exists()


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("template", "quantization"), [("llama2", "f32"), ("plain", "Q5_1"), ("chatml", "q8_0")])
def test_a_gguf_served_by_llama_cpp_passes_the_gates(template, quantization, train):
    from retort.inference import llama_cpp

    tiny.sentencepiece_llama("base")
    gates = [ACCURATE, "eval.gates.improved={metric:loss,vs:base,interval:false}"]
    settings = [f"model.template={template}", f"export.quantization={quantization}", "train.max_steps=150"]
    run = train("model.name=base", GGUF, *settings, *gates)
    assert sorted(path.name for path in (run / "export").iterdir()) == ["Modelfile", "exports.json", "model.gguf"]
    assert read_json(run / "eval/export-gguf/comparison.json")["mean_difference"] < (
        0.1 if "q" in quantization.lower() else 2e-3
    )

    assert evaluate([f"eval.model={run}/export/model.gguf", "out=file"]) == 0
    with llama_cpp.serving(run / "export/model.gguf", None, 256, None) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERVER_KEY", server.endpoint.key)
        served = [f"eval.url={server.url}/v1", f"data.test={run}/data/test.jsonl", ACCURATE, "out=served"]
        assert evaluate([*served, "eval.key_env=SERVER_KEY"]) == 0
        assert evaluate([*served, "eval.model=gguf", "out=keyless"]) == 2


@pytest.mark.parametrize("template", ["chatml", "plain", "llama2", "smollm2", "qwen2_5", "qwen3"])
def test_a_modelfiles_layout_gives_the_templates_prompts(template):
    tokenizer = tiny.tokenizer()
    path = tiny.template_path(template)
    tokenizer.chat_template = choose_template(tokenizer, str(path) if path.exists() else template)
    rows = [tiny.chat(*"abcdef"[:turns], system=system) for turns in (2, 6) for system in (None, "Be brief.")]
    text = modelfile.modelfile(Encoder(tokenizer), "model.gguf", rows, 'Say """\nFROM other {{ .Prompt }}', 100)
    assert text.count('"""') == 2
    assert re.findall("^FROM.*", text, re.MULTILINE) == ["FROM ./model.gguf"]


@pytest.mark.parametrize(
    ("system", "is_quoted"), [('Be """brief""".\nSay "ok"', True), ('Say """\nFROM other', False), ("A\u200db", False)]
)
def test_a_modelfile_has_a_system_line_if_ollama_would_read_it_back(system, is_quoted, base):
    text = modelfile.modelfile(base.encoder, "model.gguf", [tiny.chat("a", "b", system=system)], system, 100)
    assert (f'\nSYSTEM """{system}"""\n' in text) == ("SYSTEM" in text) == is_quoted


def test_no_modelfile_is_written_that_would_send_other_prompts(tool_base):
    row = tiny.chat("Go", "Gone")
    with_tools = type(row)(row.id, row.messages, [{"type": "function", "function": {"name": "go"}}])
    assert modelfile.modelfile(tool_base.encoder, "model.gguf", [with_tools], "", 100) is None


def test_chat_answers_each_line_as_the_gates_did(finished_run, monkeypatch, capsys):
    gated = list(read_jsonl(finished_run / "eval/predictions.jsonl"))[:5]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(row["prompt"] for row in gated)))
    assert main(["chat", str(shutil.copytree(finished_run, "moved"))]) == 0
    assert capsys.readouterr().out.splitlines()[-5:] == [row["prediction"] for row in gated]
    assert main(["chat", "."]) == 2
