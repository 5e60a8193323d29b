"""Multimodal and hybrid models, from a folder to an export that stock code loads."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from eval.__main__ import main as evaluate
from retort.config.schema import ModelConfig
from retort.io.files import read_json, read_jsonl
from retort.model.base import BaseModel
from tests.support import runs, tiny

SANE = "eval.gates.improved={metric:loss,vs:base,interval:false}"
PROCESSOR = {"processor_class": "AnyProcessor", "image_seq_length": 4}


def card_code(folder):
    return re.search(r"```python\n(.*)\n```", (folder / "README.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    ("kind", "method"),
    [*((kind, "lora") for kind in tiny.MULTIMODAL), ("gemma3", "full"), ("qwen3_5", "full"), ("llama4", "qlora")],
)
def test_a_multimodal_model_trains_gates_and_exports_as_published(kind, method, train, capsys):
    base = tiny.save(Path("base"), kind)
    (base / "processor_config.json").write_text(json.dumps(PROCESSOR | {"chat_template": "an old one"}))
    Path("system.txt").write_text('Name the """colour""".\n```')
    settings = [f"method={method}", "data.system_file=system.txt", "export.formats=merged", "train.max_steps=12"]
    run = train("model.name=base", SANE, *settings)
    shown = capsys.readouterr().out
    assert "reference path," not in shown and "Going on without" not in shown and "gated again" not in shown

    merged, published = run / "export/merged", runs.weights(base)
    assert read_json(merged / "config.json")["architectures"] == read_json(base / "config.json")["architectures"]
    assert read_json(merged / "processor_config.json") == PROCESSOR
    exported = runs.weights(merged)
    assert exported.keys() == published.keys()
    changed = [name for name in published if not torch.equal(published[name], exported[name])]
    assert changed and (method == "qlora" or all("language_model" in name or "lm_head" in name for name in changed))
    if method != "full":
        modules = dict(tiny.model(kind).named_modules())
        adapted = {name.removeprefix("base_model.model.").split(".lora_")[0] for name in runs.weights(run / "model")}
        assert all(name in modules and "language_model" in name for name in adapted)

    row, answers = next(read_jsonl(run / "data/test.jsonl")), []
    for folder in (run / "model", merged):
        code = card_code(folder).replace("Your prompt", row["messages"][1]["content"]).replace("=256", "=4")
        exec(code, card := {})
        assert card["messages"] == row["messages"][:2]
        answers.append(card["output"].tolist())
    assert answers[0] == answers[1]


def test_an_adapter_for_the_text_part_alone_still_loads(job):
    tiny.save(Path("base"), "qwen3_5")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(Path("base").resolve())
    get_peft_model(text_only, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).save_pretrained("adapter")
    assert all(".model.layers." in name for name in runs.weights(Path("adapter")))
    assert evaluate(["eval.model=adapter", "data.test=rows.jsonl", "eval.gates.any={metric:loss,max:50}"]) == 0


def test_a_template_that_only_the_processor_has_is_used():
    base = tiny.save(Path("base"), "mistral3", words=tiny.tokenizer())
    template = tiny.template_path("qwen2_5").read_text()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert BaseModel.resolve(ModelConfig(name="base")).encoder.tokenizer.chat_template == template


def test_gemma_4s_further_table_gets_the_same_new_rows_in_stock_code(train):
    tiny.save(Path("base"), "gemma4", words=tiny.tokenizer(("<s>", "</s>")))
    run = train(
        "model.name=base",
        "model.template=chatml",
        "export.formats=merged",
        "eval.gates.a={metric:loss,max:9,interval:false}",
    )
    assert read_json(run / "eval/export-merged/comparison.json")["largest_difference"] < 1e-4
    logits = []
    for folder in (run / "model", run / "export/merged"):
        exec(card_code(folder).replace("=256", "=1"), card := {})
        logits.append(card["model"](input_ids=card["inputs"]).logits)
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_gemma_3n_takes_qlora(train):
    shape = tiny.MULTIMODAL["gemma4"][0] | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "laurel_rank": 4}
    tiny.save(Path("base"), "gemma3n_text", **shape)
    run = train("model.name=base", "method=qlora", "eval.gates.a={metric:loss,max:9,interval:false}")
    assert runs.metrics(run)[-1]["loss"] < runs.metrics(run)[0]["loss"]
