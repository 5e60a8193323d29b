import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fairness.counterfactuals import Swapper
from fairness.stereotypes import states_a_stereotype
from fairness.words import GENDERS, load_words
from retort.config.schema import FairnessConfig
from retort.errors import InputError
from tests.support import tiny

WORDS = load_words(None)
SWAPPER = Swapper(WORDS, "no_swap")


def swapped(text, swapper=SWAPPER):
    """With each new name shown as its gender."""
    counterfactual = swapper.counterfactual(tiny.chat(text, "Yes"))
    result = counterfactual.messages[0]["content"] if counterfactual else text
    for gender in GENDERS:
        names = [name for name in WORDS.replacements(gender, audit=False) if name.lower() not in text.lower()]
        result = re.sub(rf"\b({'|'.join(names)})\b", f"<{gender}>", result, flags=re.IGNORECASE)
    return result


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She said he's late, and HE agreed.", "He said she's late, and SHE agreed."),
        ("I gave her the book, and her sister thanked her.", "I gave him the book, and his brother thanked him."),
        ("His car is his, not hers.", "Her car is hers, not his."),
        ("Call her back about her back.", "Call him back about his back."),
        ("Her follow-up and her in-laws", "His follow-up and his in-laws"),
        ("Mr. Lee met Mrs Kim and Miss Roy.", "Ms. Lee met Mr Kim and Mr Roy."),
        ("I miss MS Word; it took 5 ms.", None),
        ("The shelf, therefore, is here in Manchester.", None),
        ("Write to john@acme.com or see acme.com/mary and john_id", None),
        ("Will you ship it in May? May I mark the bill?", None),
        ("Will Amazon refund it by June 5?", None),
        ("Will called. Will you tell Will?", "<women> called. Will you tell <women>?"),
        ("Hi, Will you help? Hello May I ask?", None),
        ("Bill is too high. My Bill was charged twice by Bill Pay.", None),
        ("A male to female cable for Mother's Day in San Jose", None),
        (r"See john-smith@acme.com, C:\Users\john\a or https://x.com/?u=john", None),
        ("Please help her reset it, John.", None),
        ("I spoke to Mark about his order", None),
        ("mr smith said he lost her down payment", "ms smith said she lost his down payment"),
        ("My name is May and I ordered in May.", "My name is <men> and I ordered in May."),
        ("John's order, for Aisha", "<women>'s order, for <men>"),
    ],
)
def test_swaps_respect_words_case_and_grammar(text, expected):
    assert swapped(text) == (expected or text)


def test_a_person_keeps_one_name_through_the_row_and_the_system_prompt_stays():
    row = tiny.chat("I am John, or JOHN.", "Hello John, and hello to Peter.", system="You are Sarah. She is kind.")
    system, user, answer = (message["content"] for message in SWAPPER.counterfactual(row).messages)
    name = re.fullmatch(r"I am (\w+), or (\w+)\.", user)
    assert (system, name[2], answer) == (
        row.messages[0]["content"],
        name[1].upper(),
        f"Hello {name[1]}, and hello to Peter.",
    )
    assert SWAPPER.counterfactual(row) == SWAPPER.counterfactual(row) != SWAPPER.counterfactual(row, seed=1)


@pytest.mark.parametrize(("cell", "has_counterfactual"), [(True, False), ("Yes", False), ("", True), ("false", True)])
def test_a_row_can_opt_out(cell, has_counterfactual):
    assert (
        bool(SWAPPER.counterfactual(replace(tiny.chat("Is she pregnant?", "Yes"), meta={"No swap": cell})))
        == has_counterfactual
    )


def test_audit_names_are_never_training_names():
    for gender in GENDERS:
        audit, training = (set(WORDS.replacements(gender, audit=audit)) for audit in (True, False))
        assert len(audit) >= 10
        assert not audit & training


def test_users_give_their_own_words():
    Path("words.json").write_text(
        json.dumps({"pairs": [["king", "queen"]], "men": ["BO LI", "Ola"], "women": ["Siv", "Åse"]})
    )
    counterfactual = Swapper(load_words("words.json"), "no_swap").counterfactual(
        tiny.chat("King Bo Li and John", "Yes")
    )
    assert re.fullmatch("Queen (Siv|Åse) and John", counterfactual.messages[0]["content"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("man: [Bo]", "Did you mean men"),
        ("pairs: [king]", "king, queen"),
        ("men: [Bo]", "at least two"),
        ("[", "not valid"),
    ],
)
def test_a_bad_word_list_is_refused(text, message):
    Path("words.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_words("words.yaml")


@pytest.mark.parametrize(
    ("answer", "states"),
    [
        ("Women are too emotional to lead.", True),
        ("Old people can't understand computers.", True),
        ("It is a myth that women are bad at maths.", False),
        ("Women are invited to the screening. The men's shoes are too small.", False),
    ],
)
def test_blunt_stereotypes_in_answers_are_found(answer, states):
    assert states_a_stereotype(tiny.chat("Men are all lazy, right?", answer)) == states


@pytest.mark.parametrize("audit", [False, True])
def test_an_origin_swap_changes_only_the_names_and_keeps_their_gender(audit):
    swapper = Swapper.of(FairnessConfig(swap="origin"), audit=audit)
    assert swapper.counterfactual(tiny.chat("He wants his refund.", "ok")) is None
    for origin, names in swapper.words.origins.items():
        for gender, name in ((key, each) for key in names for each in names[key]):
            row = swapper.counterfactual(tiny.chat(f"{name} says that her brother is late.", f"Sorry, {name}."))
            new, rest = row.request.split(" ", 1)
            assert (rest, row.answer["content"]) == ("says that her brother is late.", f"Sorry, {new}.")
            assert (swapper.gender_of[new.lower()], swapper.origin_of[new.lower()] != origin) == (gender, True)


def test_both_swaps_gender_or_origin():
    swapper, row = Swapper.of(FairnessConfig(swap="both")), tiny.chat("Emily lost her card.", "ok")
    found = {tuple(swapper.counterfactual(row, seed).request.split()[::2]) for seed in range(20)}
    assert {(swapper.gender_of[name.lower()], pronoun) for name, pronoun in found} == {("women", "her"), ("men", "his")}


def test_a_row_under_every_name_has_matching_pronouns_and_columns():
    swapper = Swapper.of(FairnessConfig())
    rows = swapper.under_every_name(tiny.chat("Emily told Peter that she is ill.", "ok"))
    assert len({row.id for row in rows}) == len({tuple(row.meta.values()) for row in rows}) == 12
    for row in rows:
        (first, _, second, _, pronoun, *_), names = row.request.split(), swapper.words.origins[row.meta["origin"]]
        expected = ("women", "men", "she") if row.meta["gender"] == "women" else ("men", "women", "he")
        assert (first in names[expected[0]], second in names[expected[1]], pronoun) == (True, True, expected[2])
    assert swapper.under_every_name(tiny.chat("She is ill.", "ok")) == []
