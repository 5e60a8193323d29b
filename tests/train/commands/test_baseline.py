"""retort baseline, and `vs: prompted`."""

import json
from pathlib import Path

import pytest

from eval.__main__ import main as evaluate
from retort.io.files import read_json, read_jsonl
from tests.support import tiny
from tests.support.chat_server import serving
from train.__main__ import main


@pytest.fixture
def colours(model_folder):
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows(200))
    gates = ["eval.gates.accurate={metric:exact_match,min:0.7}", "eval.gates.improved={metric:loss,vs:base}"]
    return [f"model.name={model_folder}", f"data.path={rows}", "device=cpu", "out=run", *gates]


def written(name):
    return next(Path().glob("run-baseline-*")) / name


def knows_colours(body):
    return tiny.COLOURS[body["messages"][-1]["content"].split()[-1]].upper()


def test_a_base_that_cannot_do_the_task_should_be_tuned(colours, capsys):
    assert main(["baseline", *colours]) == 3
    shown = capsys.readouterr().out
    assert "Tune: prompting is not enough" in shown and "are left out: improved" in shown
    assert {row["prediction"] for row in read_jsonl(written("eval/predictions.jsonl"))} <= {*tiny.COLOURS.values()}
    assert not Path("run").exists() and not list(Path().rglob("*.safetensors"))


def test_a_model_that_can_gets_the_labels_and_training_rows_and_needs_no_tuning(colours, capsys):
    with serving(knows_colours) as server:
        assert main(["baseline", *colours, f"eval.url={server.url}", "eval.model=a", "eval.examples=4"]) == 0
    assert "Don't tune: prompting already passes" in capsys.readouterr().out
    system, *turns = opening = read_json(written("prompt.json"))[:-1]
    assert all(body["messages"][:-1] == opening for body in server.requests[-20:])
    assert (
        system["content"].split()[-4:]
        == sorted(turn["content"] for turn in turns[1::2])
        == sorted(tiny.COLOURS.values())
    )

    assert main([*colours, "train.max_steps=1"]) == 3
    trained, tested = (
        {row["messages"][0]["content"] for row in read_jsonl(Path(f"run/data/{part}.jsonl"))}
        for part in ("train", "test")
    )
    assert {turn["content"] for turn in turns[::2]} <= trained
    assert {body["messages"][-1]["content"] for body in server.requests[-20:]} == tested


def test_too_few_rows_give_no_advice_either_way(colours, capsys):
    with serving(knows_colours) as server:
        assert main(["baseline", *colours, f"eval.url={server.url}", "eval.model=a", "data.test=0.02"]) == 3
        assert "Too few test rows to say" in capsys.readouterr().out
        assert main(["baseline", *colours, f"eval.url={server.url}", "eval.model=a"]) == 0
    assert server.requests[-1]["max_tokens"] == 1024  # it may reason first


def test_json_answers_are_asked_for_by_their_keys(colours):
    rows = [row | {"completion": json.dumps({"colour": row["completion"]})} for row in tiny.colour_rows(60)]
    tiny.write_rows("rows.jsonl", rows)
    assert main(["baseline", *colours, "eval.max_new_tokens=4"]) == 3
    assert (
        read_json(written("prompt.json"))[0]["content"] == 'Answer with JSON and nothing else. Its keys are "colour".'
    )


def test_beating_the_commonest_label_is_not_good_enough(colours, capsys):
    def mostly_right(body):
        return knows_colours(body) if "snow" not in body["messages"][-1]["content"] else "red"

    with serving(mostly_right) as server:
        assert main(["baseline", *colours[:4], f"eval.url={server.url}", "eval.model=a", "data.test=0.4"]) == 3
    assert "Tune:" in capsys.readouterr().out


def test_free_text_needs_a_gate_with_a_level(colours, capsys):
    tiny.write_rows(
        "rows.jsonl", [row | {"completion": f"It is {row['prompt']}, of course."} for row in tiny.colour_rows()]
    )
    assert main(["baseline", *colours[:4]]) == 2
    assert "how good is good enough" in capsys.readouterr().err


def test_vs_prompted_is_that_baseline_in_a_run_and_in_eval(colours):
    gate = "eval.gates.improved={metric:exact_match,vs:prompted}"
    assert main(["baseline", *colours]) == 3
    assert main([*colours, gate, "train.max_steps=120", "train.learning_rate=3e-3"]) == 0
    assert evaluate(["eval.model=run", "out=again"]) == 0
    alone = [row["prediction"] for row in read_jsonl(written("eval/predictions.jsonl"))]
    for run in ("run", "again"):
        assert [
            row["others"]["prompted"]["prediction"] for row in read_jsonl(Path(run, "eval/predictions.jsonl"))
        ] == alone


def test_vs_prompted_takes_no_loss(colours, capsys):
    assert main([*colours, "eval.gates.improved.vs=prompted"]) == 2
    assert "Use vs: base" in capsys.readouterr().err


def test_a_gate_on_form_alone_does_not_stand_for_one_that_was_left_out(colours, capsys):
    form = "eval.gates.accurate={metric:rules,rules:[{must_not_include:sorry}]}"
    with serving(lambda _: "red") as server:
        assert main(["baseline", *colours, form, f"eval.url={server.url}", "eval.model=a"]) == 3
    assert "Tune:" in capsys.readouterr().out


def test_a_template_with_no_system_role_gets_the_labels_in_its_first_message(colours):
    template = "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    Path("t.jinja").write_text(template + "{{ m.content }}<|im_end|>{% endfor %}")
    assert main(["baseline", *colours, "model.template=t.jinja"]) == 3
    first = read_json(written("prompt.json"))[0]
    assert first["role"] == "user" and first["content"].startswith("Answer with one of these labels")
