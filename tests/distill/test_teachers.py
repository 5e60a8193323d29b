"""Functions as teachers, labels, what a teacher is told, the trial, and the rival tuned on the labels alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from distill.__main__ import main
from eval.__main__ import main as evaluate
from eval.teacher import briefed
from retort.config.compose import compose
from retort.example import Example
from retort.inference.briefing import Briefing
from retort.inference.teacher import find_teacher
from retort.io.files import read_json
from retort.model.device import Device
from retort.tokenization.replies import Prediction
from tests.distill.conftest import PROMPTS, colour, rows_of, write_teacher
from tests.support import tiny
from tests.support.chat_server import asked
from tests.support.runs import metrics, same, weights
from train.__main__ import main as train

LABELLED = tiny.colour_rows(100)


@pytest.fixture
def by_function(model_folder):
    return [f"model.name={model_folder}", "data.path=rows.jsonl", "teacher.model=teach.py:teach", "device=cpu"]


def taught(run="run"):
    return {row["messages"][-2]["content"]: row["messages"][-1] for row in rows_of(f"{run}/teacher/train.jsonl")}


def calls():
    return [json.loads(line) for line in Path("calls.log").read_text().splitlines()]


def test_a_function_gets_batches_and_is_asked_again_only_when_its_code_or_revision_changes(by_function):
    tiny.write_rows("rows.jsonl", [{"prompt": row["prompt"]} for row in tiny.colour_rows(200)])
    Path("helper.py").write_text(f"COLOURS = {tiny.COLOURS}")
    write_teacher("helper.COLOURS[prompt.split()[-1]]", imports="helper")
    assert main([*by_function, "out=run"]) == 0
    assert all(answer["content"] == tiny.COLOURS[prompt.split()[-1]] for prompt, answer in taught().items())
    assert list(map(len, calls())) == [20, 64, 64, 52]

    Path("unrelated.py").write_text("pass")
    assert main([*by_function, "seed=1", "out=other"]) == 0
    assert sum(map(len, calls())) == 200
    assert main([*by_function, "teacher.revision=2", "out=revised"]) == 0
    assert sum(map(len, calls())) == 400
    Path("helper.py").write_text("from tables.more import COLOURS")
    Path("tables").mkdir()
    Path("tables/more.py").write_text(f"COLOURS = dict.fromkeys({list(tiny.COLOURS)}, 'pink')")
    assert main([*by_function, "out=run"]) == 2
    assert main([*by_function, "out=edited"]) == 0
    assert {answer["content"] for answer in taught("edited").values()} == {"pink"}
    Path("tables/more.py").write_text(f"COLOURS = dict.fromkeys({list(tiny.COLOURS)}, 'purple')")
    assert main([*by_function, "out=again"]) == 0
    assert {answer["content"] for answer in taught("again").values()} == {"purple"}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("prompt.messages[0]['content'] + prompt.messages[-1]['role']", "Be brief.user"),
        ("numpy.int64(3)", "3"),
        ("numpy.str_('red')", "red"),
        ("{'colour': 'é'}", '{"colour": "é"}'),
        ("{'role': 'assistant', 'content': '<think>Hm.</think>red'}", "red"),
    ],
)
def test_a_function_sees_the_conversation_and_may_return_other_things_than_text(by_function, answer, expected):
    tiny.write_rows("rows.jsonl", [row | {"system": "Be brief."} for row in PROMPTS])
    write_teacher(answer, imports="numpy")
    assert main([*by_function, "out=run"]) == 0
    assert {each["content"] for each in taught().values()} == {expected}


@pytest.mark.parametrize(
    ("code", "exits", "message"),
    [
        ("def teach(prompts):\n    return 1 / 0", 1, "failed on line 2: ZeroDivisionError"),
        ("def teach(prompts):\n    raise SystemExit(0)", 1, "failed on line 2: SystemExit"),
        ("def teach(prompts): return prompts[1:]", 2, "returned 5 answers for 6 prompts"),
        ("def teach(prompts): return 'abcdef'", 2, "returned a str for 6 prompts"),
        ("def teach(prompts): return [object() for _ in prompts]", 2, "neither text nor JSON"),
        ("def teach(prompts): return [None for _ in prompts]", 1, "the function returned None"),
        ("def tech(prompts): pass", 2, "Did you mean tech?"),
        ("def teach(:", 2, "SyntaxError"),
        ("import missing_module", 2, "ModuleNotFoundError"),
    ],
)
def test_a_faulty_function_gets_one_clear_message(by_function, code, exits, message, capsys):
    tiny.write_rows("rows.jsonl", PROMPTS)
    Path("teach.py").write_text(code)
    assert main([*by_function, "out=run"]) == exits
    said = capsys.readouterr().err
    assert message in said
    assert "Traceback" not in said
    assert not Path("run/teacher").exists()


def test_a_stored_runs_function_runs_only_if_the_command_allows_it(by_function, capsys):
    tiny.write_rows("rows.jsonl", LABELLED)
    write_teacher()
    gate = "eval.gates.kept={metric:exact_match,vs:teacher,margin:1}"
    assert train([*by_function, gate, "train.max_steps=1", "out=run"]) in (0, 3)
    shutil.rmtree(".cache")
    Path("calls.log").unlink()
    assert evaluate(["eval.model=run", "out=again"]) == 2
    assert "teacher.model, which runs the code teach.py:teach" in capsys.readouterr().err
    assert not Path("calls.log").exists()
    assert evaluate(["eval.model=run", "out=again", "eval.trust_run=true"]) in (0, 3)
    assert read_json(Path("again/eval/gates.json"))["gates"]["kept"]["other"] == 1


def test_an_answer_that_is_no_label_is_never_taught_and_another_spelling_is_mended(distill, teacher):
    tiny.write_rows("prompts.jsonl", [*LABELLED[:60], *({"prompt": row["prompt"]} for row in LABELLED[60:])])
    odd = {row["prompt"] for row in LABELLED[60:65]}
    teacher.reply = lambda body: "purple" if asked(body) in odd else f"**{colour(body).upper()}**."
    report = read_json(distill("teacher.keep_answers=true") / "report.json")
    assert {answer["content"] for answer in taught().values()} == set(tiny.COLOURS.values())
    held_out = {row["messages"][0]["content"] for row in rows_of("run/data/test.jsonl")}
    assert report["rejected"] == {"no_label": len(odd - held_out)}
    assert report["trial"]["value"] == 1

    distill("teacher.keep_answers=true", "teacher.labels=false", "teacher.trial_rows=0", out="any")
    assert {"purple", "**BLUE**."} <= {answer["content"] for answer in taught("any").values()}


@pytest.mark.parametrize(
    ("answers", "changes", "expected"),
    [
        (["yes", "no"] * 10, [], ["no", "yes"]),
        (["yes", "no"] * 10, ["eval.gates.right={metric:final_answer,min:0.5}"], []),
        ([str(number % 30) for number in range(90)], [], []),
        ([f"town {'abcdefghij'[number % 10]}" for number in range(20)] + ["x", "y", "z"], [], []),
        (["It is a long and wordy answer indeed.", "And here is another one of those."] * 10, [], []),
        (["yes"] * 20, ["teacher.labels=[yes,maybe]"], ["yes", "maybe"]),
    ],
)
def test_labels_are_inferred_only_where_the_rows_show_all_of_them(answers, changes, expected):
    config = compose(["teacher.url=http://localhost:1/v1", "teacher.model=m", *changes], training_job=False)
    rows = [tiny.chat(f"Question {at}", answer) for at, answer in enumerate(answers)]
    assert briefed(find_teacher(config, Device("cpu", "fp32")), config, rows).briefing.labels == expected


def test_labels_that_differ_only_by_a_sign_or_by_case_are_not_confused():
    briefing = Briefing(["A+", "A-", "a", "A", "card_arrival", "-1", "1"])
    written = ["a+", "A-.", "A.", "Card arrival", "card-arrival!", "-1.", "1.", "A*"]
    found = [briefing.with_label(Prediction("", text, True, 1)).text for text in written]
    assert found == ["A+", "A-", "A.", "card_arrival", "card_arrival", "-1", "1", "A*"]


def test_a_teacher_sees_the_labels_and_the_most_similar_training_rows_and_never_a_held_out_one(distill, teacher):
    tiny.write_rows("prompts.jsonl", LABELLED)
    Path("labels.txt").write_bytes("\ufeffblue\r\ngreen\r\n\r\nred\r\nwhite\r\n".encode())
    distill("teacher.examples=3", "teacher.show_labels=true", "teacher.labels=labels.txt")
    trained = {row["messages"][0]["content"]: row["messages"][1]["content"] for row in rows_of("run/data/train.jsonl")}
    closest = 0
    for body in teacher.requests:
        system, *turns, _ = (message["content"] for message in body["messages"])
        assert system.endswith("\nblue\ngreen\nred\nwhite")
        assert len(turns) == 6
        assert dict(zip(turns[::2], turns[1::2], strict=True)).items() <= trained.items()
        assert asked(body) not in turns
        closest += turns[-1] == colour(body)
    assert closest >= 0.9 * len(teacher.requests)
    assert all(len(row["messages"]) == 2 for row in rows_of("run/teacher/train.jsonl"))


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_local_teacher_chooses_the_label_that_stock_transformers_finds_likeliest(is_tuned, finished_run, base):
    name, labels = finished_run if is_tuned else base.name, [*tiny.COLOURS.values(), "blue green"]
    settings = {"teacher.model": str(name), "teacher.labels": labels, "teacher.choose_label": True}
    config = compose([], settings, training_job=False)
    teacher = briefed(find_teacher(config, Device("cpu", "fp32")), config, ())
    rows = [Example(str(at), tiny.chat(row["prompt"], "").messages) for at, row in enumerate(tiny.colour_rows(12))]
    with teacher.load(rows, 0, config) as generator:
        chosen = {answer.id: answer for answer in generator.generate(rows, 0)}
    plain = transformers.AutoModelForCausalLM.from_pretrained(finished_run / "model" if is_tuned else name)
    for row in rows:
        sequences = [base.encoder.encode_last_turn(row.answered(label)) for label in labels]
        logprobs = torch.stack([-tiny.stock_loss(plain, [each]) * each.supervised_tokens for each in sequences])
        assert chosen[row.id].text == labels[logprobs.argmax()]
        assert chosen[row.id].confidence == pytest.approx(logprobs.max().exp().item(), rel=1e-3)


@pytest.mark.parametrize("reply", [lambda _: "red", lambda body: list(tiny.COLOURS.values())[ord(asked(body)[0]) % 4]])
def test_a_teacher_no_better_than_the_commonest_answer_stops_the_run_after_the_trial(distill, teacher, reply, capsys):
    tiny.write_rows("prompts.jsonl", tiny.colour_rows(400))
    teacher.reply = reply
    distill(exits=2)
    assert "no better than always giving the commonest answer" in capsys.readouterr().err
    tested = {row["messages"][0]["content"] for row in rows_of("run/data/test.jsonl")}
    assert len(teacher.requests) == 100
    assert not tested & set(map(asked, teacher.requests))
    distill("teacher.trial_rows=0")
    assert len(teacher.requests) == 400


def test_a_middling_teacher_goes_on_with_its_score_and_the_cost_of_the_rest(distill, teacher, capsys):
    tiny.write_rows("prompts.jsonl", tiny.colour_rows(400))
    teacher.reply = lambda body: colour(body) if asked(body) < "n" else "red"
    trial = read_json(distill("teacher.input_price=1000", "teacher.output_price=1000") / "report.json")["trial"]
    right = sum(teacher.reply(body) == colour(body) for body in teacher.requests[:100])
    assert (trial["n"], trial["value"]) == (100, right / 100)
    after = capsys.readouterr().out.partition(f"It scores exact_match {right / 100:.3f}")[2]
    assert "400 answers, of which 100 are cached" in after
    assert "cost: about" in after


def test_the_rival_is_what_a_plain_run_on_the_labels_gives_in_as_many_updates(by_function, model_folder, capsys):
    labelled, rest = tiny.colour_rows(260)[:12], tiny.colour_rows(260)[12:]
    tiny.write_rows("labelled.jsonl", labelled)
    tiny.write_rows("rows.jsonl", [*labelled, *({"prompt": row["prompt"]} for row in rest[:160])])
    write_teacher()
    shared = [f"data.test={tiny.write_rows('test.jsonl', rest[160:])}", "data.validation=0", "train.learning_rate=3e-3"]
    job = [*by_function, *shared, "train.epochs=10", "teacher.keep_answers=true", "teacher.compare_labels_alone=true"]
    assert train([*job, "eval.gates.adds={metric:exact_match,vs:labels_alone}", "out=run"]) == 0
    assert "the teacher added: +" in capsys.readouterr().out
    plain = [f"model.name={model_folder}", "data.path=labelled.jsonl", f"train.max_steps={len(metrics(Path('run')))}"]
    assert train([*plain, *shared, "eval.gates.right={metric:exact_match,min:0}", "out=plain"]) == 0
    assert same(weights(Path("run/labels-alone/model")), weights(Path("plain/model")))
    gates = [read_json(Path(run, "eval/gates.json"))["gates"] for run in ("run", "plain")]
    assert gates[0]["adds"]["other"] == gates[1]["right"]["value"]
    assert evaluate(["eval.model=run", "out=again", "eval.trust_run=true"]) == 0
