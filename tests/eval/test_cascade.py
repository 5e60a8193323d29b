import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import retort
from eval.__main__ import main as evaluate
from eval.cascade.record import Calibration, quantiles_of
from eval.cascade.threshold import THRESHOLDS, learn_then_test, rows_needed
from retort.inference import llama_cpp
from retort.io.files import read_json, read_jsonl
from tests.distill.conftest import colour, write_teacher
from tests.support import tiny
from tests.support.chat_server import asked, serving
from train.__main__ import main as train

ROWS = tiny.colour_rows(1100)
TRAINING = ["train.max_steps=120", "train.learning_rate=3e-3", "teacher.keep_answers=true", "device=cpu"]
ACCURATE = "eval.gates.accurate={metric:exact_match,min:0.85}"


def bare(rows):
    return [{"prompt": row["prompt"]} for row in rows]


def confused(rows):
    rng, colours = random.Random(0), list(tiny.COLOURS.values())
    return [row | {"completion": rng.choice(colours)} if row["completion"] == "white" else row for row in rows]


@pytest.mark.parametrize(("margin", "needed"), [(0.05, 59), (0.02, 149), (0.01, 299)])
def test_the_rows_needed_are_the_fewest_that_can_pass(margin, needed):
    assert rows_needed(margin) == needed
    for count, expected in ((needed, max(each for each in THRESHOLDS if each <= 0.9)), (needed - 1, None)):
        assert learn_then_test(np.full(count, 0.9), np.zeros(count, bool), margin) == expected


def test_the_threshold_is_the_last_that_an_exact_binomial_test_passes():
    rng = np.random.default_rng(0)
    confidences = np.append(rng.beta(4, 1, 500), np.nan)
    is_wrong = np.append(rng.random(500) > confidences[:-1], True)
    chosen = learn_then_test(confidences, is_wrong, 0.05)
    next_row = max(each for each in THRESHOLDS if each <= confidences[confidences < chosen].max())
    losses = [int(is_wrong[confidences >= threshold].sum()) for threshold in (chosen, next_row)]
    assert [stats.binomtest(k, 501, 0.05, alternative="less").pvalue <= 0.05 for k in losses] == [True, False]


@pytest.mark.parametrize("rows", [200, 1000])
def test_the_guarantee_fails_in_at_most_one_in_twenty_calibrations(rows):
    """Confidence is uniform and the student is right that often, so the risk at threshold t is (1 - t)² / 2."""
    rng, failures = np.random.default_rng(0), 0
    for _ in range(1000):
        confidences = rng.random(rows)
        failures += (1 - (learn_then_test(confidences, rng.random(rows) > confidences, 0.02) or 1)) ** 2 / 2 > 0.02
    assert 0 < failures <= 50


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    """A student that was taught any colour for snow, with a function as its teacher."""
    folder = tmp_path_factory.mktemp("cascade")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_teacher()
        tiny.write_rows("rows.jsonl", confused(ROWS[:300]))
        tiny.write_rows("prompts.jsonl", bare([*ROWS[300:700], *ROWS[290:320]]))
        tiny.write_rows("test.jsonl", ROWS[700:900])
        job = [f"model.name={model_folder}", "data.path=rows.jsonl", "data.test=test.jsonl", *TRAINING, ACCURATE]
        job += ["teacher.model=teach.py:teach", "cascade.margin=0.05", "cascade.data=prompts.jsonl", "cache_dir=cache"]
        assert train([*job, "out=run"]) == 0
    return folder, [*job, "out=run"]


@pytest.fixture
def job(trained):
    shutil.copytree(trained[0], ".", dirs_exist_ok=True)
    return list(trained[1])


def test_the_cascade_passes_where_its_student_fails_and_its_threshold_is_learn_then_tests(job):
    found, results = read_json(Path("run/cascade.json")), read_json(Path("run/eval/gates.json"))
    assert found["rows"] == 400  # without those that it trained on, and each repeat once
    students = alone([row["prompt"] for row in ROWS[300:700]])
    confidences = np.array([answer.confidence for answer in students], dtype=float)
    is_wrong = np.array([answer.text != row["completion"] for answer, row in zip(students, ROWS[300:700], strict=True)])
    assert found["threshold"] == learn_then_test(confidences, is_wrong, 0.05)
    kept = confidences >= found["threshold"]
    assert (found["chosen"]["teacher_share"], found["chosen"]["loss"]) == (1 - kept.mean(), (kept & is_wrong).mean())
    assert 0.05 < kept.mean() < 0.95
    assert results["shown"]["student"]["other"] < 0.85 < results["gates"]["accurate"]["low"]

    tested = list(read_jsonl(Path("run/eval/predictions.jsonl")))
    by_student = [row for row in tested if row["answered_by"] == "student"]
    assert by_student == [row for row in tested if (row["confidence"] or 0) >= found["threshold"]]
    lost = sum(row["prediction"] != row["reference"] for row in by_student)
    line = f"the student answered {len(by_student) / 200:.1%}, and kept and got wrong {lost / 200:.1%}"
    assert all(line in Path("run", page).read_text() for page in ("report.html", "model/README.md"))


def alone(prompts):
    assert (
        train(["predict", "run/model", tiny.write_rows("in.jsonl", [{"prompt": p} for p in prompts]), "alone.jsonl"])
        == 0
    )
    rows = list(read_jsonl(Path("alone.jsonl")))
    assert "answered_by" not in rows[0]
    return [SimpleNamespace(text=row["prediction"], confidence=row["confidence"]) for row in rows]


def test_predict_and_the_api_decide_as_the_gates_did_and_run_the_teacher_only_if_allowed(job, capsys):
    assert train(["predict", "run", "test.jsonl", "out.jsonl"]) == 2
    assert "eval.trust_run=true" in capsys.readouterr().err
    assert train(["predict", "run", "test.jsonl", "out.jsonl", "eval.trust_run=true"]) == 0
    assert "drift" not in capsys.readouterr().out
    gated, predicted = (list(read_jsonl(Path(file))) for file in ("run/eval/predictions.jsonl", "out.jsonl"))
    expected = {row["prompt"]: (row["prediction"], row["answered_by"]) for row in gated}
    assert {row["prompt"]: (row["prediction"], row["answered_by"]) for row in predicted} == expected
    answers = retort.load_run("run", {"teacher.model": "teach.py:teach"}).predict(list(expected))
    assert [(answer.text, answer.answered_by) for answer in answers] == list(expected.values())

    assert evaluate(["eval.model=run", "eval.trust_run=true", "out=again"]) == 0
    assert evaluate(["eval.model=run/model", "out=student"]) == 3
    Path("teach.py").write_text("def teach(prompts): return ['red'] * len(prompts)")
    assert train(["predict", "run", "test.jsonl", "out.jsonl", "eval.trust_run=true"]) == 2
    assert "has changed since" in capsys.readouterr().err


def test_predict_says_when_confidences_have_drifted(job, capsys):
    tiny.write_rows(
        "new.jsonl", [{"prompt": f"What of order {at}, and {row['prompt']}"} for at, row in enumerate(ROWS[:800:4])]
    )
    assert train(["predict", "run", "new.jsonl", "out.csv", "eval.trust_run=true"]) == 0
    assert "have drifted" in capsys.readouterr().out


def test_drift_is_seldom_seen_in_rows_like_the_calibration_rows(job):
    rng, stored = np.random.default_rng(0), Calibration.stored(Path("run/cascade.json"))

    def is_seen(count, shape):
        calibration = replace(stored, rows=400, confidence_quantiles=quantiles_of(rng.beta(2, 0.2, 400)))
        return bool(calibration.drift(rng.beta(shape, 0.2, count)))

    assert sum(is_seen(count, 2) for count in (1, 30, 1000) for _ in range(50)) <= 3
    assert all(is_seen(1000, 0.4) for _ in range(10))


def test_another_margin_or_a_damaged_file_calibrates_again_without_training_or_asking(job, capsys):
    before, asked_before = read_json(Path("run/cascade.json")), Path("calls.log").read_text()
    Path("run/cascade.json").write_text(json.dumps(before | {"threshold": 0}))
    assert train(["predict", "run", "test.jsonl", "out.jsonl", "eval.trust_run=true"]) == 2
    assert train(job) == 0
    assert read_json(Path("run/cascade.json"))["threshold"] == before["threshold"]
    assert train([*job, "cascade.margin=0.02"]) == 0
    assert read_json(Path("run/cascade.json"))["threshold"] > before["threshold"]
    assert Path("calls.log").read_text() == asked_before
    assert "validate" not in capsys.readouterr().out
    assert train([each for each in job if not each.startswith("cascade")]) == 3
    assert not Path("run/cascade.json").exists()


def test_too_few_rows_are_refused_before_training_with_the_number_needed(job, capsys):
    assert train([*job, "cascade.margin=0.005", "seed=1", "out=new"]) == 2
    assert "needs at least 598 unrelated calibration rows, and there are 400" in capsys.readouterr().err
    assert not Path("new").exists()


def test_a_finished_run_is_calibrated_by_python_m_eval_and_a_mistake_of_both_is_no_loss(job):
    write_teacher("'red'")
    settings = [
        "teacher.model=teach.py:teach",
        "cascade.margin=0.2",
        f"cascade.data={tiny.write_rows('true.jsonl', ROWS[900:])}",
    ]
    assert evaluate(["eval.model=run/model", *settings, "out=new"]) == 3
    students = alone([row["prompt"] for row in ROWS[900:]])
    lost = sum(row["completion"] == "red" != answer.text for answer, row in zip(students, ROWS[900:], strict=True))
    found = read_json(Path("new/cascade.json"))
    assert (found["chosen"]["teacher_share"], found["chosen"]["loss"]) == (0, lost / 200)


def test_rows_are_split_off_for_calibration_and_a_row_too_private_to_send_stays_with_the_student(model_folder):
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', bare(ROWS[:200]))}", *TRAINING]
    with serving(colour) as server:
        job += [f"teacher.url={server.url}", "teacher.input_price=1", "teacher.output_price=2", "train.max_steps=1"]
        assert train([*job, "cascade.margin=0.1", "cascade.data=0.2", ACCURATE.replace("0.85", "0.5"), "out=run"]) == 0
        parts = [
            {row["id"] for row in read_jsonl(Path(f"run/{name}.jsonl"))}
            for name in ("data/calibration", "teacher/train", "teacher/validation", "teacher/test")
        ]
        assert (list(map(len, parts)), len(set().union(*parts))) == ([40, 120, 20, 20], 200)
        assert read_json(Path("run/cascade.json"))["chosen"]["cost"] == pytest.approx(1000 * (10 + 2 * 2) / 1e6)

        server.requests.clear()
        prompts = ["My card is 4111 1111 1111 1111 sky", "Mail jo.bloggs@gmail.com about the sky"]
        assert (
            train(["predict", "run", tiny.write_rows("in.jsonl", [{"prompt": p} for p in prompts]), "out.jsonl"]) == 0
        )
    marks = [(row["answered_by"], row["cascade_note"]) for row in read_jsonl(Path("out.jsonl"))]
    assert marks == [("student", "too private to send"), ("teacher", None)]
    assert [bool(re.search("4111|bloggs", asked(body))) for body in server.requests] == [False]


def test_a_files_rows_are_asked_with_the_system_prompt_and_kept_from_model_written_rows(model_folder):
    rows = [row | {"system": "Name the colour."} for row in ROWS[:60]]
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', rows)}", *TRAINING, ACCURATE]
    job += ["train.max_steps=1", "teacher.synthesize=1", "teacher.task=Colours.", "teacher.topics=sky", "out=run"]
    with serving(lambda body: ROWS[100]["prompt"] if "Write a" in asked(body) else colour(body)) as server:
        assert train([*job, f"teacher.url={server.url}"]) == 3
        server.requests.clear()
        file = tiny.write_rows("new.jsonl", [{"prompt": f"a {ROWS[100]['prompt']}"}, *bare(ROWS[101:141])])
        train([*job, f"teacher.url={server.url}", "cascade.margin=0.1", f"cascade.data={file}"])
    assert [body["messages"][0]["content"] for body in server.requests] == ["Name the colour."] * 40
    assert read_json(Path("run/cascade.json"))["threshold"] is None


def test_a_graded_metric_needs_a_least_score_and_a_broken_calibration_leaves_no_threshold(job, capsys):
    Path("mine.py").write_text("def near(outcome): return 0.97 if outcome.answer == outcome.reference else 0.1")
    job += [
        "eval.gates.accurate.metric=mine.py:near",
        f"cascade.recalibrate={tiny.write_rows('true.jsonl', ROWS[900:])}",
    ]
    assert train(job) == 2
    assert "cascade.min_score is not set" in capsys.readouterr().err
    assert train(["predict", "run", "test.jsonl", "out.jsonl", "eval.trust_run=true"]) == 2
    assert train([*job, "cascade.min_score=0.99"]) == 2
    assert "the teacher is right on only 0 of 200" in capsys.readouterr().err
    assert train([*job, "cascade.min_score=0.9"]) in (0, 3)
    assert 0 < read_json(Path("run/cascade.json"))["chosen"]["teacher_share"] < 1


def test_mistakes_on_a_prompt_that_recurs_are_pointed_out(job, capsys):
    answers = alone([row["prompt"] for row in ROWS[900:]])
    wrong = next(row for row, answer in zip(ROWS[900:], answers, strict=True) if answer.text != row["completion"])
    file = tiny.write_rows("hot.jsonl", bare([*ROWS[900:], *[wrong] * 200]))
    train([*job, "cascade.margin=0.4", f"cascade.recalibrate={file}"])
    found = read_json(Path("run/cascade.json"))
    assert found["loss_with_repeats"] == pytest.approx((200 * found["chosen"]["loss"] + 200) / 400)
    assert "which is over the margin" in capsys.readouterr().out
    assert "Gated as cascades" in repr(retort.compare("run", shutil.copytree("run", "copy")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["teacher.principles=teach.py"], "may break teacher.principles"),
        (["cascade.fallback=rde", "cascade.recalibrate=true.jsonl"], "Did you mean red?"),
        (["cascade.fallback=red"], "each row needs its true answer"),
        (["cascade.data=1.5"], "a fraction between 0 and 1"),
        (["eval.gates.more={metric:exact_match,vs:labels_alone}"], "needs teacher.compare_labels_alone=true"),
    ],
)
def test_a_cascade_that_cant_work_is_refused(job, changes, message, capsys):
    tiny.write_rows("true.jsonl", ROWS[900:])
    assert train([*job, *changes]) == 2
    assert message in capsys.readouterr().err


def test_a_fixed_answer_can_take_the_teachers_place(model_folder):
    job = [
        f"model.name={model_folder}",
        f"data.path={tiny.write_rows('rows.jsonl', confused(ROWS[:500]))}",
        *TRAINING[:2],
    ]
    share = "eval.gates.cheap={metric:student_share,min:0.01,interval:false}"
    assert train([*job, "cascade.margin=0.1", "cascade.data=0.3", "cascade.fallback=red", share, "out=run"]) == 0
    tested = list(read_jsonl(Path("run/eval/predictions.jsonl")))
    assert {row["prediction"] for row in tested if row["answered_by"] == "fallback"} == {"red"}
    kept = sum(row["answered_by"] == "student" for row in tested) / len(tested)
    assert read_json(Path("run/eval/gates.json"))["gates"]["cheap"]["value"] == kept < 1


@pytest.mark.llama_cpp
def test_the_documented_client_decides_as_retort_does_against_a_real_server(job):
    job += [
        f"model.name={tiny.sentencepiece_llama('llama')}",
        "export.formats=gguf",
        "export.quantization=f32",
    ]
    assert train([*job, "out=served"]) == 0
    page = (Path(__file__).parents[2] / "docs/cascade.md").read_text()
    exec(re.search(r"(?s)```python\n(import json.*?)```", page)[1], client := {})
    gated = list(read_jsonl(Path("served/eval/predictions.jsonl")))[:60]
    threshold = read_json(Path("served/cascade.json"))["threshold"]
    with llama_cpp.serving(Path("served/export/model.gguf"), None, 512, None) as server:
        from openai import OpenAI

        student = OpenAI(base_url=f"{server.url}/v1", api_key=server.endpoint.key)
        for row in (row for row in gated if abs(row["confidence"] / threshold - 1) > 0.02):
            messages = [{"role": "user", "content": row["prompt"]}]
            answer = client["students_answer"](student, "gguf", messages, "served/cascade.json")
            assert answer == (row["prediction"] if row["answered_by"] == "student" else None)
    settings = ["teacher.model=teach.py:teach", "cascade.margin=0.05", "cascade.data=prompts.jsonl", "out=gguf"]
    assert evaluate(["eval.model=served/export/model.gguf", *settings]) == 0
    assert read_json(Path("gguf/cascade.json"))["threshold"] == pytest.approx(threshold, rel=0.15)
    assert {row["answered_by"] for row in gated} == {"student", "teacher"}
