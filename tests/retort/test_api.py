import asyncio
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import hydra
import pandas
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import retort
from retort.io.files import read_jsonl
from tests.support import tiny
from tests.support.chat_server import asked, serving
from tests.support.runs import same, weights
from train.__main__ import main

GATE = {"metric": "loss", "vs": "base", "interval": False}


@pytest.fixture
def settings(model_folder):
    return {"model.name": model_folder, "device": "cpu", "train.max_steps": 3, "eval.gates.improved": GATE}


def test_rows_in_memory_train_the_weights_that_their_file_does(settings, model_folder):
    rows, labels = tiny.colour_rows(40), datasets.ClassLabel(names=list(tiny.COLOURS.values()))
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', rows)}", "train.max_steps=3"]
    assert main([*job, "method=full", "out=file"]) == 3
    frame = pandas.DataFrame(rows).assign(note=pandas.NA, when=pandas.NaT)
    for given in (
        rows,
        frame,
        datasets.Dataset.from_list(rows[::-1]).cast_column("completion", labels).shuffle(seed=0),
    ):
        run = retort.train(settings | {"data.path": given, "method": "full"})
        assert same(weights(run.path / "model"), weights(Path("file/model")))
        assert (run.verdict, run.gates["improved"].n) == ("pass", 4)
    assert retort.train(settings | {"data": {"path": rows}, "method": "full"}).path in Path("runs").absolute().iterdir()
    assert len(list(Path("runs").iterdir())) == 3
    assert main([f"recipe={run.path}/config.yaml"]) == 2  # the rows were never written out as they came


def test_a_call_leaves_the_process_as_it_was_in_a_thread_an_event_loop_or_a_hydra_program(settings, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr(logging.root.manager, "disable", logging.NOTSET)
    prompts = [{"prompt": row["prompt"]} for row in tiny.colour_rows(30)]

    def state():
        return dict(os.environ), [signal.getsignal(number) for number in (2, 10, 15)], logging.root.manager.disable

    async def distil():
        return retort.train(settings | {"data.path": prompts, "teacher.url": teacher.url, "eval.max_new_tokens": 3})

    with (
        serving(lambda body: tiny.COLOURS[asked(body).split()[-1]]) as teacher,
        hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"),
    ):
        before = state()
        run = asyncio.run(distil())
        with ThreadPoolExecutor() as pool:
            judged = pool.submit(retort.evaluate, run).result()
        assert state() == before
        assert hydra.compose(overrides=["+mine=1"]).mine == 1
    assert judged.gates["improved"].value == run.gates["improved"].value


def test_settings_are_values_and_mistakes_are_raised(settings):
    rule = {"metric": "rules", "rules": [{"must_not_include": ["${name}, [a]'\""]}], "min": 1, "interval": False}
    settings |= {"data.path": tiny.colour_rows(20), "eval.max_new_tokens": 2}
    run = retort.train(settings | {"eval.gates.<b>": rule})
    assert run.verdict == "fail"  # its answers are cut off
    assert "${name}, [a]" in (run.path / "config.yaml").read_text()
    assert "&lt;b&gt;" in run._repr_html_()
    assert "better than base" in repr(run)
    for mistake, message in [
        ({"train.epoch": 1}, "Did you mean epochs"),
        ({"seed": object()}, "can't be"),
        ({"data.path": []}, "no rows|No "),
    ]:
        with pytest.raises(retort.InputError, match=message):
            retort.train(settings | mistake)
    with pytest.raises(retort.InputError, match="not a run"):
        retort.load_run(".")


def test_a_prediction_has_the_gates_answer_and_its_probability(finished_run, model_folder):
    run, gated = retort.load_run(finished_run), list(read_jsonl(finished_run / "eval/predictions.jsonl"))
    prompts = [row["prompt"] for row in gated]
    answers = run.predict([*prompts, "", [{"role": "user", "content": prompts[0]}], {"prompt": prompts[0], "id": 1}])
    assert [answer.text for answer in answers[:-3]] == [row["prediction"] for row in gated]
    assert (answers[-3].error, answers[-2].text, answers[-1].text) == ("its prompt is empty", *[answers[0].text] * 2)
    assert run.predict(pandas.DataFrame({"prompt": prompts[:1]}))[0].text == answers[0].text
    run.close()

    tokenizer = AutoTokenizer.from_pretrained(finished_run / "model")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), finished_run / "model")
    asked_ids = tokenizer.apply_chat_template(tiny.chat(prompts[0], "").prompt, add_generation_prompt=True)["input_ids"]
    answer_ids = tokenizer.encode(answers[0].text + "<|im_end|>")
    logits = model(torch.tensor([asked_ids + answer_ids])).logits[0, len(asked_ids) - 1 : -1]
    expected = logits.softmax(-1)[range(len(answer_ids)), answer_ids].prod().item()
    assert answers[0].confidence == pytest.approx(expected, rel=1e-4)


def test_a_script_named_train_can_use_it_and_importing_it_loads_no_torch(finished_run):
    Path("eval.py").write_text("raise SystemExit('shadowed')")
    Path("train.py").write_text(
        f"import sys, retort\nprint(retort.load_run({str(finished_run)!r}).verdict, 'torch' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(retort.__file__).parents[1])}
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.stderr) == ("pass False\n", "")
