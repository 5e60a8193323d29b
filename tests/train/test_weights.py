from pathlib import Path

import pytest

from data_prep.weights import row_weights
from retort.config.compose import compose
from retort.io.files import read_json, read_jsonl
from tests.support import tiny
from tests.support.runs import metrics


@pytest.mark.parametrize("settings", [[], ["teacher.kl_weight=1"]])
def test_a_weight_counts_as_that_many_copies_of_its_row(settings, train, model_folder, base):
    rows = [row | {"Weight": ["", 2, "1.0", 0][at % 4]} for at, row in enumerate(tiny.colour_rows(40))]
    tiny.write_rows("rows.jsonl", rows)
    job = ["train.batch_size=500", "train.max_steps=1", "data.validation=0", *settings]
    if settings:
        job += [f"teacher.model={tiny.save(Path('teacher'), 'qwen3')}", "teacher.keep_answers=true"]
        job += ["teacher.trial_rows=0", "teacher.max_lost=0.99", "teacher.max_new_tokens=2", "eval.max_new_tokens=2"]
    job += [f"data.test={tiny.write_rows('test.jsonl', tiny.colour_rows(60)[40:])}"]
    run = train(*job, "data.weight=weight", "train.signal_words=[SKY,grass]")
    assert read_json(run / "data/report.json")["rejected"] == {"zero_weight": 10}

    copies = {"blue": 3, "green": 6, "red": 1}
    repeated = [row for row in tiny.colour_rows(40) for _ in range(copies.get(row["completion"], 0))]
    tiny.write_rows("repeated.jsonl", repeated)
    expected = train(*job, "data.path=repeated.jsonl", "data.deduplicate=false", out="repeated")
    for key in ("loss", "grad_norm", *["kl"] * bool(settings)):
        assert metrics(run)[0][key] == pytest.approx(metrics(expected)[0][key], rel=1e-4)


def test_a_signal_word_is_a_whole_word_or_phrase_of_the_user_in_any_script():
    Path("words.txt").write_text("\ufeffprove\r\n\r\nStep by  step\r\nC++\r\n証明\r\ndon't\r\n", encoding="utf-8")
    config = compose(["train.signal_words=words.txt"], training_job=False)
    found = ["Prove it.", "go STEP BY\nstep", "in c++?", "これを証明して", "I don’t know"]
    others = ["improve it", "proven", "in C", "by step"]
    rows = [tiny.chat(text, "prove", system="prove") for text in found + others]
    assert row_weights(rows, config).tolist() == [3] * len(found) + [1] * len(others)


@pytest.mark.parametrize("value", [-1, "1,5", "heavy", "inf", True, 1e9, [1]])
def test_what_is_no_weight_is_refused(value, train, capsys):
    tiny.write_rows("rows.jsonl", [row | {"w": value if at == 4 else 1} for at, row in enumerate(tiny.colour_rows())])
    train("data.weight=w", exits=2)
    assert "rows.jsonl:5: its w is not a weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "message"),
    [("data.weight=w", "no row has a column w"), ("train.signal_words=sea", "no training prompt")],
)
def test_weights_that_would_do_nothing_are_refused(setting, message, train, capsys):
    train(setting, exits=2)
    assert message in capsys.readouterr().err


def test_rows_that_only_train_need_not_share_the_columns_or_the_filters(train):
    tiny.write_rows("rows.jsonl", [{"q": r["prompt"], "a": r["completion"], "ok": "y"} for r in tiny.colour_rows(100)])
    extra = tiny.write_rows("extra.jsonl", tiny.colour_rows(160)[100:])
    run = train("data.prompt=q", "data.completion=a", "data.only={ok:y}", f"data.train_only={extra}")
    files = {part: [row["id"][:5] for row in read_jsonl(run / f"data/{part}.jsonl")] for part in ("train", "test")}
    assert (files["train"].count("extra"), files["test"]) == (60, ["rows."] * 10)


def test_a_signal_word_matches_however_its_accents_are_stored():
    config = compose(["train.signal_words='cafe\u0301'"], training_job=False)
    assert row_weights([tiny.chat("Un café", "a"), tiny.chat("Un cafe", "a")], config).tolist() == [3, 1]
