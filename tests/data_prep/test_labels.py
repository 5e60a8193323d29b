"""Telling labels from other answers, and what the data report says of them."""

from pathlib import Path

import pytest

from data_prep.__main__ import main
from data_prep.labels import label_counts, look_alikes, rare_labels
from retort.io.files import read_json
from tests.support import tiny


@pytest.mark.parametrize(
    ("rare", "usual"),
    [
        ("Billing", "billing"),
        ("biling", "billing"),
        ("billnig", "billing"),
        ("bulling", "billing"),
        ("billing.", "billing"),
        ("card arrival", "card_arrival"),
        ("card_arival", "card_arrival"),
        ("Возврт", "Возврат"),
    ],
)
def test_labels_that_differ_by_case_spacing_or_a_letter_are_paired(rare, usual):
    assert look_alikes({usual: 40, "other": 40, rare: 2}) == [(rare, usual)]


@pytest.mark.parametrize(
    "labels",
    [
        ("type_a", "type_b"),
        ("class_1", "class_2"),
        ("A+", "A-"),
        ("male", "female"),
        ("east", "west"),
        ("1", "-1"),
        ("退款申请", "退货申请"),
    ],
)
def test_labels_that_are_meant_to_be_close_are_not(labels):
    assert not look_alikes(dict.fromkeys(labels, 9))


def test_a_label_is_rare_only_beside_commoner_ones():
    assert rare_labels({"a": 90, "b": 80, "c": 5, "d": 4}) == ["d"]
    assert rare_labels({"a": 4, "b": 3, "c": 3}) == []


def test_only_short_answers_from_a_closed_set_are_labels():
    def counts(answers):
        return label_counts([tiny.chat(f"question {at}", answer) for at, answer in enumerate(answers)])

    assert list(counts(["no"] * 4 + ["yes"] * 8).items()) == [("yes", 8), ("no", 4)]
    assert not counts([f"city {letter}" for letter in "abcdefghijkl"])
    assert not counts(["Thank you very much for your order.", "We are sorry to hear about that."] * 8)
    assert not counts(["yes"] * 12)


def test_the_report_lists_the_labels_and_points_out_odd_ones(model_folder, capsys):
    rows = tiny.colour_rows(200)
    tiny.write_rows("rows.jsonl", rows)
    tiny.write_rows("odd.jsonl", [{"prompt": "one odd", "completion": "Blue"}, {"prompt": "two", "completion": "gren"}])
    assert main([f"model.name={model_folder}", "data.path=rows.jsonl", "data.train_only=odd.jsonl", "out=run"]) == 0
    report = read_json((run := Path("run")) / "data/report.json")
    trained = (run / "data/train.jsonl").read_text()
    assert report["labels"] == {
        label: trained.count(f'"content": "{label}"') for label in [*tiny.COLOURS.values(), "Blue", "gren"]
    }
    shown = capsys.readouterr().out
    assert '"Blue" (1) and "blue"' in shown and '"gren" (1) and "green"' in shown
    assert "too few rows to learn: 1 Blue, 1 gren" in shown
