import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from eval.report.charts import LossChart
from eval.report.terminal import show_gates
from eval.results import Cost, Results
from retort.runs.history import History
from tests.support.chat_server import asked, serving

HOSTILE = '<script>document.title="ran"</script><img src="x.png" onerror="document.title=1">{{ 7 * 7 }}'


@pytest.fixture
def hostile_report(evaluate, good_server, rows):
    test = [row | {"prompt": f"{HOSTILE} {row['prompt']}", "side": HOSTILE + row["side"]} for row in rows]
    with serving(lambda body: HOSTILE if rows[3]["prompt"] in asked(body) else asked(body).split()[-1]) as server:
        gates = {HOSTILE: {"metric": "exact_match", "vs": "production", "by": "side", "margin": 0.01}}
        evaluate(server, gates, models={"production": good_server.url}, test=test, exits=3)
    return Path("out/report.html").resolve()


def test_a_regression_is_shown_beside_the_other_answer_as_text(hostile_report, rows):
    page = hostile_report.read_text()
    assert "<script" not in page
    assert "<img" not in page
    worst = page.partition("Worst rows")[2]
    assert "worse than production on 1 row" in worst
    assert worst.count(rows[3]["completion"]) == 3  # in the prompt, as the reference, and as production's answer


@pytest.mark.parametrize(("speed", "shown"), [(None, "p99 3\n"), (0.4, "p99 3; 0.4 tokens/s\n")])
def test_an_unknown_or_low_speed_is_not_shown_as_zero(speed, shown, finished_run, capsys):
    show_gates(replace(Results.read(finished_run / "eval"), cost={"model": Cost(9, 0, 1, 2, 3, speed)}))
    assert capsys.readouterr().out.endswith(shown)


def test_a_training_report_has_the_verdict_first_and_then_the_rest(finished_run):
    page = (finished_run / "report.html").read_text()
    parts = ("<h1>pass", "<h2>Gates", "<h2>Loss", "<h2>Slices", "<h2>Cost", "<h2>Data", "160 train")
    places = [page.index(part) for part in parts]
    assert places == sorted(places)


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [
        *flags.split(),
        "disable-sync",
        f"user-data-dir={tmp_path}/profile",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.chromium
def test_chromium_opens_reports_with_no_errors_requests_or_scripts(browser, hostile_report, finished_run):
    for page, verdict in ((finished_run / "report.html", "Pass"), (hostile_report, "Inconclusive")):
        browser.get(page.as_uri())
        events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
        assert [each["request"]["url"] for each in sent if each["documentURL"] == page.as_uri()] == [page.as_uri()]
        assert browser.get_log("browser") == []
        assert browser.title.startswith(verdict)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.find_element("tag name", "body").text.count(HOSTILE) >= 4


@pytest.mark.parametrize(("term", "ringed"), [({}, 1), ({"fairness": 0.1}, 2)])
def test_the_ring_marks_the_step_that_was_kept(term, ringed):
    rows = [{"step": step, "loss": 1, "validation_loss": loss, **term} for step, loss in enumerate([3, 1, 2], 1)]
    chart = LossChart.of(History(Path(), rows))
    assert chart.kept == chart.validation[ringed]
