import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.split import Group, split
from data_prep.stage import prepare_anew
from retort.config.schema import DataConfig
from retort.errors import InputError
from tests.support import tiny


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
def test_the_split_has_the_asked_sizes_in_any_order(shapes, rng, seed):
    groups = [Group(key, size, stratum) for key, (size, stratum) in enumerate(shapes)]
    shares = {"test": 0.2, "validation": 0.1}
    parts = dict(zip(groups, split(groups, shares, seed), strict=True))
    rng.shuffle(groups)
    assert dict(zip(groups, split(groups, shares, seed), strict=True)) == parts
    assert {group.stratum for group in groups if parts[group] == "train"} == {group.stratum for group in groups}
    for part, share in shares.items():
        size = sum(group.size for group in groups if parts[group] == part)
        assert size == pytest.approx(share * sum(group.size for group in groups), abs=4)


@pytest.mark.parametrize("context", ["", "customer support"])
def test_no_held_out_prompt_has_a_near_duplicate_in_train(context, prepared):
    rng = random.Random(0)
    texts = [tiny.nonsense(rng, 8) for _ in range(150)]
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
    rng = random.Random(0)
    forms = [tiny.nonsense(rng, 40) for _ in range(templates)]
    texts = [f"{forms[index % templates]} Subject: {tiny.nonsense(rng, 7)}" for index in range(200)]
    data = prepared(answered(texts + [text + "!" for text in texts]))
    assert_shares(data)
    assert not {text.rstrip("!") for text in prompts(data.test)} & {text.rstrip("!") for text in prompts(data.train)}


def test_a_system_prompt_counts_where_it_is_what_varies(prepared):
    rng = random.Random(0)
    assert_shares(
        prepared([{"system": tiny.nonsense(rng, 9), "prompt": "Sum it up.", "completion": "Ok"} for _ in range(100)])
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
    rng = random.Random(0)
    chats = [tiny.chat(*(tiny.nonsense(rng) for _ in range(4))).messages for _ in range(50)]
    data = prepared([{"messages": chat[:turns]} for chat in chats for turns in (2, 4)])
    openings = [{example.messages[0]["content"] for example in part.examples} for part in data.parts.values()]
    assert list(map(len, openings)) == [40, 5, 5]


def test_near_duplicates_of_given_files_leave_train(prepared):
    rng = random.Random(0)
    texts = [tiny.nonsense(rng, 8) for _ in range(30)]
    test = tiny.write_rows("test.jsonl", answered([texts[0], texts[1] + "?", "Something new"]))
    validation = tiny.write_rows("validation.jsonl", answered([texts[0], texts[2].upper()]))
    data = prepared(answered(texts), test=test, validation=validation, near_duplicates="drop")
    assert (sorted(prompts(data.train)), len(data.validation), len(data.test)) == (sorted(texts[3:]), 1, 3)
    assert [(r.file, r.line, r.reason, r.matches) for r in data.rejected] == [
        ("rows.jsonl", 1, "twin_of_held_out", "test.jsonl:1"),
        ("rows.jsonl", 2, "twin_of_held_out", "test.jsonl:2"),
        ("rows.jsonl", 3, "twin_of_held_out", "validation.jsonl:2"),
        ("validation.jsonl", 1, "twin_of_held_out", "test.jsonl:1"),
    ]


def test_losing_over_a_twentieth_to_a_given_file_stops_and_asks(prepared):
    rows = tiny.colour_rows(100)
    assert len(prepared(rows, test=tiny.write_rows("test.jsonl", rows[:5])).rejected) == 5
    test = tiny.write_rows("test.jsonl", rows[:6])
    with pytest.raises(InputError, match=r"6 of 100 rows.*rows.jsonl:1 is of test.jsonl:1.*data.near_duplicates=drop"):
        prepared(rows, test=test)
    assert [len(prepared(rows, test=test, near_duplicates=choice).rejected) for choice in ("drop", "keep")] == [6, 0]


PASSAGE = tiny.nonsense(random.Random(1), 60)
SENTENCE = "my new card has still not arrived at the address that I gave when I opened the account"


@pytest.mark.parametrize(
    ("trained", "held_out", "is_dropped"),
    [
        (
            (f"Who wrote it?\n\n{PASSAGE}", "Ann did, in her youth."),
            (f"When was it?\n\n{PASSAGE}", "Long ago, it says."),
            False,
        ),
        ((f"{PASSAGE} Is the author still alive?", "yes"), (f"{PASSAGE} Was this printed in Rome?", "yes"), False),
        ((f"{PASSAGE} What is 31 * 34?", ""), (f"{PASSAGE} What is 31 * 35?", ""), False),
        ((f"{PASSAGE} What is 31 * 34?", "1054"), (f"{PASSAGE} What is 31 - 34?", "-3"), False),
        ((f"{PASSAGE} Capital of Austria?", "Vienna"), (f"{PASSAGE} Capital of Australia?", "Canberra"), False),
        (("Hi, help!!! (Lost: card...)", "a"), ("hi help lost card", "a"), True),
        ((f"{PASSAGE}. Was Rollo French?", "no"), (f"{PASSAGE}. Was Charles Danish?", "no"), False),
        ((f"{SENTENCE}, aged 21", "low"), (f"{SENTENCE}, aged 39", "low"), False),
        (("What is 5!", "120"), ("What is 5?", "5"), False),
        ((f"{SENTENCE}: activate it", "It is now ready."), (f"{SENTENCE}: deactivate it", "It is now blocked."), False),
        (("Order #1,000", "a"), ("Please: order 1000", "a"), True),
        (("I can’t top-up", "a"), ("I cant top up?", "a"), True),
        (
            (SENTENCE, "It is on its way to you."),
            (f"Please, {SENTENCE.replace('address', 'adress')}", "We will post another one."),
            True,
        ),
        ((SENTENCE, "card_arrival"), (SENTENCE.replace("gave", "provided"), "card_arrival"), True),
    ],
)
def test_near_duplicates_differ_only_in_what_doesnt_matter(trained, held_out, is_dropped, base, filler):
    rows = tiny.write_rows("rows.jsonl", [*filler, dict(zip(("prompt", "completion"), trained, strict=True))])
    test = tiny.write_rows("test.jsonl", [dict(zip(("prompt", "completion"), held_out, strict=True))])
    data = prepare_anew(DataConfig(path=rows, test=test), base, 0, needs_answers=False)
    assert [rejection.matches for rejection in data.rejected] == ["test.jsonl:1"] * is_dropped


def test_a_prompt_typed_otherwise_counts_for_the_proportions(prepared, filler):
    rows = [{"prompt": "cancel it", "completion": "cancel"}] * 9 + [{"prompt": "Cancel it. ", "completion": "upgrade"}]
    assert not prepared(rows + filler).rejected


def test_a_template_with_few_rows_each_makes_no_near_duplicates(prepared):
    rng = random.Random(0)
    forms = [tiny.nonsense(rng, 30) for _ in range(20)]
    rows = answered([f"{form} Subject: {tiny.nonsense(rng, 1)}" for _ in range(8) for form in forms])
    data = prepared(rows[20:] + rows[:1], test=tiny.write_rows("test.jsonl", rows[:20]))
    assert [(rejection.line, rejection.matches) for rejection in data.rejected] == [(141, "test.jsonl:1")]


@pytest.mark.parametrize(("counts", "kept"), [((27, 1), (27, 1)), ((6, 4), (3, 2)), ((5,), (1,)), ((3, 3), (1, 1))])
def test_removing_duplicates_keeps_the_proportions_among_answers(counts, kept, prepared, filler):
    rows = [{"prompt": "Cancel it", "completion": f"way {way}"} for way, n in enumerate(counts) for _ in range(n)]
    data = prepared(rows + filler)
    answers = Counter(row.answer["content"] for part in data.parts.values() for row in part.examples)
    assert tuple(answers[f"way {way}"] for way in range(len(counts))) == kept


def test_stand_ins_do_not_hide_near_duplicates(prepared, filler):
    asked = "ann@acme.com, 415-867-5309"
    test = tiny.write_rows("test.jsonl", [{"prompt": asked, "completion": "Thanks"}])
    assert prepared(filler + answered([asked]), test=test).report["rejected"] == {"twin_of_held_out": 1}


def test_too_few_rows_to_split_are_refused(prepared):
    with pytest.raises(InputError, match="No test rows are left"):
        prepared(answered(["Hello there"] * 30))
