import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.split import Group, split
from retort.errors import InputError
from tests import tiny


def prompts(part):
    return [example.prompt[-1]["content"] for example in part.examples]


def jaccard(first, second):
    first, second = ({text[i : i + 5] for i in range(len(text) - 4)} for text in (first, second))
    return len(first & second) / len(first | second)


def answered(texts):
    return [{"prompt": text, "completion": "Done"} for text in texts]


def assert_shares(data, tolerance=0.02):
    total = sum(map(len, data.parts.values()))
    assert [len(part) / total for part in data.parts.values()] == pytest.approx([0.8, 0.1, 0.1], abs=tolerance)


@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from("abc")), min_size=60, max_size=200),
    st.randoms(),
    st.integers(0, 9),
)
def test_the_split_has_the_asked_sizes_in_any_order(shapes, chance, seed):
    groups = [Group(key, size, stratum) for key, (size, stratum) in enumerate(shapes)]
    shares = {"test": 0.2, "validation": 0.1}
    parts = dict(zip(groups, split(groups, shares, seed), strict=True))
    chance.shuffle(groups)
    assert dict(zip(groups, split(groups, shares, seed), strict=True)) == parts
    assert {group.stratum for group in groups if parts[group] == "train"} == {group.stratum for group in groups}
    for part, share in shares.items():
        size = sum(group.size for group in groups if parts[group] == part)
        assert size == pytest.approx(share * sum(group.size for group in groups), abs=4)


@pytest.mark.parametrize("context", ["", "customer support"])
def test_no_held_out_prompt_has_a_twin_in_train(context, prepared):
    chance = random.Random(0)
    texts = [tiny.nonsense(chance, 8) for _ in range(150)]
    texts += (
        [text[:-1] + "?" for text in texts] + ["please " + text for text in texts] + [t.upper() for t in texts[:50]]
    )
    data = prepared([row | {"context": context} for row in answered(texts)])
    train, held_out = (
        [t.partition("\n")[0].lower() for t in p]
        for p in (prompts(data.train), prompts(data.test) + prompts(data.validation))
    )
    assert max(jaccard(held, trained) for held in held_out for trained in train) < 0.8
    assert_shares(data)


@pytest.mark.parametrize("templates", [1, 4])
def test_templated_prompts_are_compared_on_what_varies(templates, prepared):
    chance = random.Random(0)
    forms = [tiny.nonsense(chance, 40) for _ in range(templates)]
    texts = [f"{forms[index % templates]} Subject: {tiny.nonsense(chance, 7)}" for index in range(200)]
    data = prepared(answered(texts + [text + "!" for text in texts]))
    assert_shares(data)
    assert not {text.rstrip("!") for text in prompts(data.test)} & {text.rstrip("!") for text in prompts(data.train)}


def test_a_system_prompt_counts_where_it_is_what_varies(prepared):
    chance = random.Random(0)
    assert_shares(
        prepared([{"system": tiny.nonsense(chance, 9), "prompt": "Sum it up.", "completion": "Ok"} for _ in range(100)])
    )


def test_the_split_follows_the_seed_and_not_the_row_order(prepared):
    rows = tiny.colour_rows(100)
    first, shuffled, reseeded = prepared(rows), prepared(random.Random(0).sample(rows, 100)), prepared(rows, seed=1)
    assert [prompts(part) for part in first.parts.values()] == [prompts(part) for part in shuffled.parts.values()]
    assert set(prompts(first.test)) != set(prompts(reseeded.test))


def test_a_named_column_is_stratified(prepared):
    data = prepared(tiny.colour_rows(200), stratify="completion")
    assert Counter(example.messages[-1]["content"] for example in data.test.examples) == dict.fromkeys(
        tiny.COLOURS.values(), 5
    )
    assert data.report["balance"]["train"] == dict.fromkeys(tiny.COLOURS.values(), 40)
    with pytest.raises(InputError, match="coarser"):
        prepared(tiny.colour_rows(200), stratify="prompt")


def test_a_customers_rows_stay_together(prepared):
    data = prepared(
        [row | {"Customer ID": i % 50} for i, row in enumerate(tiny.colour_rows(200))], keep_together="customer_id"
    )
    customers = [{example.meta["Customer ID"] for example in part.examples} for part in data.parts.values()]
    assert list(map(len, customers)) == [40, 5, 5]


def test_a_conversation_stays_with_its_own_beginning(prepared):
    chance = random.Random(0)
    chats = [tiny.chat(*(tiny.nonsense(chance) for _ in range(4))).messages for _ in range(50)]
    data = prepared([{"messages": chat[:turns]} for chat in chats for turns in (2, 4)])
    openings = [{example.messages[0]["content"] for example in part.examples} for part in data.parts.values()]
    assert list(map(len, openings)) == [40, 5, 5]


def test_twins_of_given_files_leave_train(prepared):
    chance = random.Random(0)
    texts = [tiny.nonsense(chance, 8) for _ in range(30)]
    test = tiny.write_rows("test.jsonl", answered([texts[0], texts[1] + "?", "Something new"]))
    validation = tiny.write_rows("validation.jsonl", answered([texts[0], texts[2].upper()]))
    data = prepared(answered(texts), test=test, validation=validation)
    assert (sorted(prompts(data.train)), len(data.validation), len(data.test)) == (sorted(texts[3:]), 1, 3)
    assert data.report["rejected"] == {"twin_of_held_out": 4}


def test_stand_ins_do_not_hide_twins(prepared, filler):
    asked = "ann@acme.com, 415-867-5309"
    test = tiny.write_rows("test.jsonl", [{"prompt": asked, "completion": "Thanks"}])
    assert prepared(filler + answered([asked]), test=test).report["rejected"] == {"twin_of_held_out": 1}


def test_too_few_rows_to_split_are_refused(prepared):
    with pytest.raises(InputError, match="No test rows are left"):
        prepared(answered(["Hello there"] * 30))
