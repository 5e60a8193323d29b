import shutil
from pathlib import Path

import numpy as np
import pytest

import retort
from eval.intervals import Sample
from retort.io.files import read_jsonl
from train.__main__ import main

GATES = [f"eval.gates.{name}={{metric:{name},min:0}}" for name in ("exact_match", "corpus_chrf")]


def test_runs_are_paired_where_their_rows_are_the_same(train, capsys):
    shutil.copy("rows.jsonl", "moved.jsonl")
    weak = train(*GATES, "eval.max_new_tokens=6", out="weak")
    strong = train(*GATES, "train.max_steps=60", "data.path=moved.jsonl", "data.privacy.allow=jo@gmail.com", out="<b>")
    other = train(*GATES, "eval.max_new_tokens=6", "seed=1", out="other")
    comparison = retort.compare(weak, strong, other)
    assert comparison.settings["train.max_steps"] == [6, 60, 6]
    assert "data.path (contents)" not in comparison.settings

    first, second = (
        [row["scores"]["exact_match"] for row in read_jsonl(run / "eval/predictions.jsonl")] for run in (weak, strong)
    )
    expected = Sample(np.subtract(second, first), np.arange(12), (-1, 1), binary=True, paired=True).estimate()
    _, paired, unpaired = comparison.gates["exact_match"]
    assert (paired.difference.value, paired.difference.low) == pytest.approx((expected.value, expected.low))
    assert (unpaired.difference, unpaired.why_unpaired) == (None, "other rows")
    before, after, _ = comparison.gates["corpus_chrf"]
    assert after.difference.value == pytest.approx(after.score - before.score) != 0

    assert main(["compare", "weak", "<b>", "other", "out=page.html"]) == 0
    page = Path("page.html").read_text()
    assert paired.difference.interval_text in capsys.readouterr().out and paired.difference.interval_text in page
    assert (page.count("<polyline"), "&lt;b&gt;" in page, "gmail" in page) == (6, True, False)
    assert main(["compare", "weak"]) == main(["compare", "weak", "."]) == main(["compare", "weak", "other", "a=1"]) == 2
