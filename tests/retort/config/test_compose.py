import re
from pathlib import Path

import pytest
import yaml

import distill.__main__
import eval.__main__
import fairness.__main__
import train.__main__
from eval.gates import named_gates
from retort.cli import command as cli
from retort.config import manual
from retort.config.compose import compose
from retort.config.schema import Gate, as_plain
from retort.errors import InputError
from retort.io import bundled

JOB = ["model.name=m", "data.path=rows.jsonl"]


@pytest.mark.parametrize("name", bundled.recipes())
def test_every_recipe_composes_and_opens_with_its_command(name):
    config = compose([f"recipe={name}"])
    named_gates(config)
    assert config.name == name
    assert bundled.locate(config.data.path[0]).is_file()
    assert bundled.recipes()[name].read_text().startswith(f"# python -m train recipe={name}")


def test_qlora_llama7b_has_its_published_settings():
    config = compose(["recipe=qlora_llama7b"])
    method, train = config.method, config.train
    assert (config.model.name, config.model.template) == ("meta-llama/Llama-2-7b-hf", "llama2")
    assert (method.name, method.rank, method.alpha, method.dropout) == ("qlora", 8, 16, 0.1)
    assert (train.learning_rate, train.batch_size, train.epochs) == (2e-4, 4, 1)


@pytest.mark.parametrize("choice", ["method=full", "method.name=full"])
def test_a_method_is_chosen_as_a_group_or_by_its_name(choice):
    assert [compose(job).method.name for job in (JOB, [*JOB, choice])] == ["lora", "full"]


def test_the_command_line_beats_the_recipe():
    config = compose(["method=lora", "recipe=qlora_llama7b", "model=smollm2_135m", "method.targets=[q_proj,v_proj]"])
    assert (config.method.name, config.method.rank, config.method.targets) == ("lora", 8, ("q_proj", "v_proj"))
    assert (config.model.name, config.model.template) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "auto")


def test_gates_are_added_changed_and_removed_on_the_command_line():
    changes = ["eval.gates.accurate.min=0.9", "eval.gates.improved=null", "eval.gates.low={metric:loss,max:2}"]
    gates = {named.name: named.gate for named in named_gates(compose(["recipe=quickstart", *changes]))}
    assert gates == {"accurate": Gate(metric="exact_match", min=0.9), "low": Gate(metric="loss", max=2)}


@pytest.mark.parametrize("method", ["method: full", "method: {name: full}", "defaults: [{override /method: full}]"])
def test_a_users_recipe_saved_on_windows(method):
    text = f"\ufeff{method}\nmodel: {{name: m}}\ndata:\n  path: données.csv\n".replace("\n", "\r\n")
    Path("mine.yaml").write_bytes(text.encode())
    config = compose(["recipe=mine.yaml"])
    assert (config.name, config.data.path, config.method.name) == ("mine", ("données.csv",), "full")


def test_a_resolved_config_is_a_recipe():
    config = compose(["recipe=quickstart", "method=qlora", "data.exclude.version=[1,old]"])
    Path("config.yaml").write_text(yaml.safe_dump(as_plain(config)))
    assert compose(["recipe=config.yaml"]) == config


@pytest.mark.parametrize("path", ["tickets (1).csv", "données.csv", "logs/*.jsonl", "2024", "a=b.csv", "~/rows.csv"])
def test_paths_stay_text(path):
    assert compose(["model.name=m", f"data.path={path}"]).data.path == (path,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*JOB, "train.lerning_rate=1"], "train.lerning_rate is not a key. Did you mean learning_rate?"),
        ([*JOB, "trian.epochs=1"], "trian is not a key. Did you mean train?"),
        ([*JOB, "eval.gates.a={metric:loss,maxx:1}"], "eval.gates.a.maxx is not a key. Did you mean max?"),
        ([*JOB, "eval.gates.a.metric=loss"], "eval.gates.a: a gate takes either"),
        ([*JOB, "train.batch_size=0"], "train.batch_size is 0, but should be greater than 0"),
        ([*JOB, "train.pack_tokens=lots"], "train.pack_tokens is 'lots'"),
        ([*JOB, "train.learning_rate=nan"], "train.learning_rate is nan"),
        ([*JOB, "train.epochs=1,2"], "several values"),
        ([*JOB, "data.test=0.95"], "add up to under 1"),
        ([*JOB, "data.test=0"], "gates need test rows"),
        ([*JOB, "data.only.version=2.10"], "in quotes"),
        ([*JOB, "data.privacy.patterns.id='['"], "data.privacy.patterns.id"),
        ([*JOB, "method=qlroa"], "Did you mean qlora?"),
        ([*JOB, "method=full", "method.rank=4"], "method.rank has no effect"),
        ([*JOB, "model=org/name"], "write model.name=org/name"),
        ([*JOB, "--epochs", "3"], "Write key=value"),
        (["recipe=quikstart"], "Did you mean quickstart?"),
        (["recipe=missing.yaml"], "neither a bundled recipe nor a file"),
        (["model.name=m"], "data.path is not set"),
    ],
)
def test_a_mistake_gets_its_place_and_remedy(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compose(arguments)


@pytest.mark.parametrize("text", ["data: [", "- a\n- b", "seed: 1\nseed: 2", "just words", "out: ${nowhere}"])
def test_a_broken_recipe_is_refused(text):
    Path("mine.yaml").write_text(text)
    with pytest.raises(InputError):
        compose(["recipe=mine.yaml", *JOB])


def test_the_manual_and_the_help_come_from_the_schema(capsys):
    page = (bundled.folder("docs") / "config.md").read_text()
    assert manual.with_tables(page) == page, "run make docs"
    assert "| `train.batch_size` | 16 | Examples per update" in page
    assert train.__main__.main(["--help", "train"]) == 0
    assert re.search(r"train.batch_size +Examples per update.*Default: 16", capsys.readouterr().out)
    for command in (cli, eval.__main__, distill.__main__, fairness.__main__):
        assert all(manual.help_lines([key], 120) for key in command.KEYS)
