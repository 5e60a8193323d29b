"""Each kind of next step comes from a run that needs it, and its command works."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from retort.io.files import read_json, read_jsonl
from retort.runs.history import History
from tests.support import tiny
from tests.support.chat_server import asked, completion, serving
from tests.support.runs import metrics
from train.__main__ import main
from train.trend import Trend

ACCURATE = "eval.gates.accurate={metric:exact_match,min:0.7}"


@pytest.fixture
def steps(job, capsys):
    """Runs the job on these rows, and returns each next step's command by its action."""

    def run(rows, *settings):
        tiny.write_rows("rows.jsonl", rows)
        gates = [ACCURATE] * (not any(each.startswith("eval.gates") for each in settings))
        assert main([*job, "train.max_steps=120", "eval.gates.improved=null", *gates, *settings, "out=my run"]) in (
            0,
            3,
        )
        return shown_steps(capsys)

    return run


def shown_steps(capsys):
    found = re.findall(r"^(?:next)? +\d\. (.+?)\. .*\n +python -m train (.*)", capsys.readouterr().out, re.MULTILINE)
    return {action: shlex.split(command) for action, command in found}


def relabelled(rows, places, label):
    return [row | {"completion": label(row)} if at in places else row for at, row in enumerate(rows)]


def test_a_healthy_run_has_no_next_step(steps):
    assert steps(tiny.colour_rows(200)) == {}
    page = Path("my run/report.html").read_text()
    assert "Next step" not in page and "Typical rows" in page
    assert re.search(r"Seed</dt><dd>0<.*Date</dt><dd>20\d\d-", page) and "rate 0.003, batch 16" in page


def test_a_misspelt_label_comes_first(steps):
    found = steps(relabelled(tiny.colour_rows(200), {1, 5, 9}, lambda _: "gren"))
    assert next(iter(found)) == "Check these labels for a misspelling, and correct it in the data file"
    assert "&#34;gren&#34;" in Path("my run/report.html").read_text().partition("</header>")[0]


def test_flipped_labels_lead_to_a_run_without_them(steps, capsys):
    rows = relabelled(tiny.colour_rows(300), range(0, 300, 11), lambda _: "red")
    command = steps(rows, "method=full", "eval.gates.a={metric:exact_match,min:0.5}")
    assert main(command["Read the suspect rows, and correct them or leave them out"]) == 0
    assert "listed_in_data_drop" in (shown := capsys.readouterr().out) and "Read the suspect rows" not in shown


def test_a_weak_label_shows_beside_a_pass(steps):
    """Coal looks like blood to the model, since no training row has it."""
    rows = tiny.colour_rows(320)
    coal = [
        row | {"prompt": row["prompt"].replace("blood", "coal blood"), "completion": "white"} for row in rows[202::4]
    ]
    tiny.write_rows("test.jsonl", [row for row in rows[200:] if row["completion"] in ("blue", "green")] + coal[:8])
    found = steps(rows[:200], "data.test=test.jsonl")
    results = read_json(Path("my run/eval/gates.json"))
    assert (results["verdict"], list(results["breakdown"]["weak"])) == ("pass", ["white"])
    assert list(found) == ["Add training rows for the weakest slices"]
    page = Path("my run/report.html").read_text()
    assert "white 0.000 (8 rows)" in page.partition("</header>")[0]
    assert re.search(r"<td>white</td><td>red</td><td>8 of 8</td>.*coal blood", page)


def test_answers_that_are_no_label_lead_to_holding_them(steps, capsys):
    command = steps(tiny.colour_rows(200), "train.max_steps=4")["Hold the answers to the labels"]
    assert main(command) == 3
    assert "Hold the answers to the labels" not in shown_steps(capsys)
    answers = {row["prediction"] for row in read_jsonl(Path("my run/eval/predictions.jsonl"))}
    assert answers <= set(tiny.COLOURS.values())


def test_a_gate_that_fails_within_its_limit_says_why_and_how_to_mend_it(steps, capsys):
    rows = relabelled(tiny.colour_rows(200), range(200), lambda _: "Thank you very much for your order.")
    found = steps(rows, "eval.gates.no_pii={metric:pii,max:0,interval:false}", "eval.max_new_tokens=3")
    assert list(found) == ["Give the answers more room, and gate again"]
    assert "It fails although its value is within the limit. On 20 of 20 rows" in Path("my run/report.html").read_text()
    assert main(*found.values()) == 0


def test_references_that_the_teacher_never_finished_lead_to_more_room_for_it(steps):
    def reply(body):
        thing = asked(body).split()[-1]
        return completion(tiny.COLOURS[thing], "length" if thing == "snow" else "stop")

    with serving(reply) as teacher:
        served = "teacher.model=served", f"teacher.url={teacher.url}", "teacher.max_lost=0.5"
        gate = "eval.gates.a={metric:rules,min:0.5,rules:[{must_not_include:sorry}]}"
        found = steps([{"prompt": row["prompt"]} for row in tiny.colour_rows(200)], *served, gate)
    assert list(found) == ["Give the teacher more room"]
    assert "the rule" not in Path("my run/report.html").read_text()


def test_an_unsettled_gate_leads_to_enough_test_rows(steps, capsys):
    found = steps(tiny.colour_rows(300), "eval.gates.a={metric:exact_match,min:0.9}", "data.test=0.05")
    assert list(found) == ["Hold out more test rows"]
    assert "test rows would settle it" in Path("my run/report.html").read_text()
    assert main(*found.values()) == 0


def test_a_run_cut_short_is_told_to_train_for_longer(steps):
    found = steps(
        tiny.colour_rows(200),
        "train.max_steps=30",
        "method=full",
        "train.validate_every=5",
        "eval.labels_only=true",
        "eval.gates.a={metric:loss,max:0.1}",
    )
    assert "train.max_steps=60" in found["Train for longer"]


def test_broken_rules_are_worded_as_breaches(steps):
    gate = "eval.gates.polite={metric:rules,min:0.5,rules:[{name:disclaimer,must_include:doctor}]}"
    assert list(steps(tiny.colour_rows(200), gate)) == ["Add training rows that show what polite asks for"]
    assert "20 answers break the rule: disclaimer" in Path("my run/report.html").read_text()


def test_a_model_that_learns_nothing_is_sent_to_the_learning_curve(steps, capsys):
    rows = tiny.shuffled(tiny.colour_rows(120), seed=0)
    found = steps(
        rows, "method=full", "train.max_steps=200", "train.best_by=loss", "data.validation=0.2", "data.test=0.2"
    )
    assert list(found)[-2:] == ["Train more gently", "Find out whether more rows would help"]
    assert "train.learning_rate=0.001" in found["Train more gently"]
    before = metrics(Path("my run"))
    assert main(found["Find out whether more rows would help"]) == 3
    assert list(shown_steps(capsys))[-1] == "Draw the learning curve on more validation rows"
    assert metrics(Path("my run")) == before


def test_a_flat_curve_leads_to_a_larger_model_and_a_rising_one_to_more_rows(steps):
    settings = "eval.labels_only=true", "data.validation=0.4", "train.validate_every=999"
    flat = steps(
        tiny.colour_rows(400), *settings, "eval.learning_curve=0.5", "train.learning_rate=1e-9", "train.max_steps=1"
    )
    assert "eval.learning_curve=false" in flat["Try a larger model"]
    shutil.rmtree("my run")
    rows = relabelled(tiny.colour_rows(400), range(0, 400, 7), lambda _: "red")
    assert "Add training rows" in steps(
        rows, *settings, "eval.learning_curve=0.01", "eval.gates.a={metric:exact_match,min:0.99}"
    )


def test_forgetting_leads_to_replay_and_a_long_label_is_not_a_weak_one(steps, finished_run):
    rows = relabelled(tiny.colour_rows(400), range(0, 400, 4), lambda _: "deep_and_very_dark_navy_blue")[200:]
    forgets = f"eval.gates.a={{metric:exact_match,data:{finished_run}/data/test.jsonl,vs:base,margin:0,interval:false}}"
    found = steps(
        rows,
        f"model.name={finished_run}",
        "method=full",
        forgets,
        "eval.gates.b={metric:tokens,max:90}",
        "data.test=0.3",
    )
    assert list(found) == ["Replay general rows against forgetting"]


def test_labels_that_are_people_get_stand_ins_in_the_report_and_the_card(steps):
    people = {"blue": "Maria Gonzalez", "green": "John Whitfield", "red": "Priya Raman", "white": "Sarah Okafor"}
    rows = relabelled(tiny.colour_rows(200), range(200), lambda row: people[row["completion"]])
    steps(relabelled(rows, {0, 4}, lambda _: "Maria Gonzales"), "train.max_steps=4", "eval.labels_only=true")
    shared = Path("my run/report.html").read_text() + Path("my run/model/README.md").read_text()
    assert "Taken for" in shared and not re.search("Gonzale|Whitfield|Raman|Okafor", shared)


def test_a_model_no_better_than_its_prompted_base_is_sent_to_the_baseline(steps, finished_run):
    rows = tiny.colour_rows(400)[200:]
    shutil.copytree(finished_run, "parent")
    gate = "eval.gates.a={metric:stops,vs:prompted}"  # held to the labels, the prompted model always stops
    found = steps(rows, "model.name=parent", "train.max_steps=1", "train.learning_rate=1e-9", gate)
    assert main([*found["See whether prompting alone would do"], "dry_run=true"]) == 0


@pytest.mark.parametrize(
    ("validation", "expected"),
    [
        ([2, 1.5, 1.2, 1, 0.9], "It was still improving"),
        ([2, 1.2, 1.01, 1, 0.999], None),
        ([1, 1.1, 1.3, 1.6, 1.8], "It overfitted early: step 20 of 100"),
        ([2, 1.5, 1, 1.1, 1.3], None),
    ],
)
def test_the_validation_curve_is_read(validation, expected):
    rows = [{"step": step, "epoch": step / 50, "loss": 100 / step} for step in range(1, 101)]
    for row, loss in zip(rows[19::20], validation, strict=True):
        row["validation_loss"] = loss
    trend = Trend.of(History(Path(), rows), 100)
    assert str(trend).startswith(expected) if expected else trend is None
