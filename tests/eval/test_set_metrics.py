"""Metrics of the whole set, several references, final answers and default gates, mostly through python -m eval."""

import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from scipy import stats
from sklearn.metrics import f1_score

from eval.bootstrap import SetSample
from eval.metrics.registry import METRICS
from retort.io import bundled
from retort.io.files import read_jsonl
from retort.tokenization.final_answer import final_answer
from tests.support import tiny
from tests.support.chat_server import asked, completion, serving

SENTENCES = [row["completion"] for row in read_jsonl(bundled.locate("bundled:support_answers.jsonl"))]


def reworded(text, rng):
    return " ".join(word for word in text.replace("'", "’").split() if rng.random() < 0.85)


def any_value(*metrics, **options):
    return {metric: {"metric": metric, "min": 0, **options} for metric in metrics}


def test_rows_with_one_prompt_are_one_case_and_scores_are_sacrebleus(evaluate, rows):
    rng = random.Random(0)
    cases = {
        row["prompt"]: [reworded(text, rng) for _ in range(1 + at % 3)]
        for at, (row, text) in enumerate(zip(rows, SENTENCES, strict=False))
    }
    answers = {prompt: reworded(text, rng) for prompt, text in zip(cases, SENTENCES, strict=False)}
    test = [{"prompt": prompt, "completion": text} for prompt in cases for text in cases[prompt]]
    rng.shuffle(test)
    cut_off = rows[0]["prompt"]
    with serving(
        lambda body: completion(answers[asked(body)], "length" if asked(body) == cut_off else "stop")
    ) as server:
        gates = evaluate(server, any_value("corpus_bleu", "corpus_chrf", "bleu", "stops"), test=test)
    written = ["" if prompt == cut_off else answer for prompt, answer in answers.items()]
    streams = [[(texts + [None] * 2)[at] for texts in cases.values()] for at in range(3)]
    expected = {
        "corpus_bleu": sacrebleu.corpus_bleu(written, streams).score,
        "corpus_chrf": sacrebleu.corpus_chrf(written, streams).score,
        "bleu": np.mean([sacrebleu.sentence_bleu(*pair).score for pair in zip(written, cases.values(), strict=True)]),
    }
    for name, score in expected.items():
        assert (gates[name]["value"], gates[name]["n"]) == (pytest.approx(score / 100, abs=1e-9), 40)
        assert gates[name]["low"] < gates[name]["value"] < gates[name]["high"]
    assert gates["stops"]["n"] == len(list(read_jsonl(Path("out/eval/predictions.jsonl")))) == len(test)


@pytest.mark.parametrize("answer", ["one two", "a b c d e", "cat the sat on mat", ""])
def test_corpus_scores_are_sacrebleus_where_some_order_has_no_match(answer, evaluate):
    test = [{"prompt": "Say it", "completion": "the cat sat on the mat one two"}]
    with serving(lambda _: answer) as server:
        gates = evaluate(server, any_value("corpus_bleu", "corpus_chrf", interval=False), test=test)
    for name in gates:
        expected = getattr(sacrebleu, name)([answer], [[test[0]["completion"]]]).score / 100
        assert gates[name]["value"] == pytest.approx(expected)


def test_labels_that_conflict_stay_apart(evaluate):
    test = [{"prompt": "Stop it", "completion": "upgrade" if at == 0 else "cancel"} for at in range(20)]
    with serving(lambda _: "upgrade") as server:
        gate = evaluate(server, any_value("exact_match"), test=test)["exact_match"]
    assert (gate["value"], gate["n"]) == (0.05, 20)


def test_macro_f1_is_scikit_learns_alone_by_slice_and_against_a_rival(evaluate, rows):
    rng, labels = random.Random(1), ["a", "a", "a", "b", "b", "c"]
    test = [row | {"completion": rng.choice(labels)} for row in rows]
    said = {row["prompt"]: rng.choice([row["completion"]] * 9 + [*labels, "no idea"]) for row in test}

    def expected(some, given=said.get):
        true = [row["completion"] for row in some]
        return f1_score(true, [given(row["prompt"]) for row in some], labels=sorted(set(true)), average="macro")

    gates = any_value("macro_f1") | {"sides": {"metric": "macro_f1", "by": "side", "min": 0}}
    with serving(lambda body: said[asked(body)]) as server:
        found = evaluate(server, gates | {"lead": {"metric": "macro_f1", "vs": "commonest", "margin": 1}}, test=test)
    assert found["macro_f1"]["value"] == pytest.approx(expected(test))
    assert found["sides"]["slices"]["b"]["value"] == pytest.approx(expected(test[1::2]))
    assert found["lead"]["value"] == pytest.approx(expected(test) - expected(test, lambda _: "a"))


def f1_sample(true, given, groups=None):
    counts = [
        {("true", a): 1, ("given", b): 1, ("right", a): a == b}
        for a, b in zip(true.tolist(), given.tolist(), strict=True)
    ]
    return SetSample([counts], np.arange(len(true)) if groups is None else groups, METRICS["macro_f1"].aggregate)


def test_the_interval_is_close_to_scipys_bootstrap_and_copies_add_no_certainty():
    rng = np.random.default_rng(0)
    true = rng.integers(3, size=1500)
    given = np.where(rng.random(1500) < 0.7, true, 0)

    def f1(true, given):
        return np.mean([2 * np.sum((true == x) & (given == x)) / np.sum([true == x, given == x]) for x in range(3)])

    expected = stats.bootstrap((true, given), f1, paired=True, n_resamples=1000, method="percentile", random_state=0)
    plain = f1_sample(true, given).estimate()
    copied = f1_sample(true.repeat(4), given.repeat(4), np.arange(1500).repeat(4)).estimate()
    for estimate in (plain, copied):
        assert (estimate.low, estimate.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.005)


@pytest.mark.parametrize(("habit", "exits"), [("right", 0), ("stuck", 3), ("wandering", 3)])
def test_the_entropy_of_tool_choice_stands_beside_the_references(habit, exits, evaluate):
    rng, names = random.Random(0), ["find", "cancel", "refund", "rate", "call", "mail"]
    tools = [{"name": name, "parameters": {"type": "object"}} for name in names]
    wanted = {tiny.nonsense(rng): names[at % 3 == 0] for at in range(90)}
    made = {prompt: {"right": name, "stuck": "find"}.get(habit) or rng.choice(names) for prompt, name in wanted.items()}

    def calls(name):
        return [{"type": "function", "function": {"name": name, "arguments": "{}"}}]

    test = [
        {
            "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "tool_calls": calls(name)}],
            "tools": tools,
        }
        for prompt, name in wanted.items()
    ]
    with serving(lambda body: completion(None, tool_calls=calls(made[asked(body)]))) as server:
        gate = evaluate(server, {"a": {"metric": "tool_entropy", "min": -0.4, "max": 0.4}}, test=test, exits=exits)["a"]
    ours, theirs = (stats.entropy(list(Counter(side.values()).values()), base=2) for side in (made, wanted))
    assert (gate["model"], gate["other"], gate["value"]) == pytest.approx((ours, theirs, ours - theirs))
    assert gate["verdict"] == ("fail" if exits else "pass")


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("1200", ["1,200", "So 3 × 400 = 1200.", "It is $1200.00", r"\boxed{1{,}200} for 3", "#### 1200", "1.2e3"]),
        ("1200", [r"$\boxed{\$1,200 \text{ dollars}}$", "**1,200** apples", "900-1200", "答案是1200。"]),
        ("-5", ["It falls to -5°C", "\N{MINUS SIGN}5", "–5", "x = -5.0", "a loss of -$5"]),
        ("3/4", ["0.75", ".75", "So 3/4.", r"\boxed{\dfrac{3}{4}}", r"\boxed{6/8}"]),
        ("3", ["1,2,3", "5 - 3", "5-3", "3 m^2", "3 litres of H2O", "3rd", "3 cm^{2}", r"\boxed{3 cm}"]),
        ("3/2", ["1 1/2", r"\boxed{1\frac12}", r"\frac32", "1.5"]),
        ("1024", ["2^10", r"\boxed{2^{10}}"]),
        ("x^{2}+1", [r"\boxed{1} or rather \boxed{x^{2} + 1}"]),
        ("b", [r"\boxed{\text{B}}"]),
        ("12345678901234567891", ["12,345,678,901,234,567,891"]),
        (None, ["No idea", r"\boxed{}", ""]),
    ],
)
def test_a_final_answer_is_found_and_numbers_count_by_value(expected, texts):
    assert [final_answer(text) for text in texts] == [expected] * len(texts)


def test_a_pattern_gives_the_final_answer_of_answers_and_of_worked_references(evaluate):
    assert final_answer("Total: 7. Total: 1,200.50 in 3 parts", re.compile(r"Total: (\S+)")) == final_answer("1200.5")
    said = {"a": "Answer: 1,200 (from 3)", "b": "Answer: (B)", "c": "1200", "d": "Answer: 900"}
    references = {"a": "Answer: 1200.00", "b": "b", "c": "1200", "d": "1200"}
    test = [{"prompt": prompt, "completion": text} for prompt, text in references.items()]
    gates = any_value("final_answer") | {
        "own": {"metric": "final_answer", "pattern": r"Answer: \(?([\w,.]+)", "min": 0}
    }
    with serving(lambda body: said[asked(body)]) as server:
        found = evaluate(server, gates, test=test)
    assert (found["final_answer"]["value"], found["own"]["value"]) == (0.25, 0.5)
    assert found["own"]["reasons"] == {"no final answer": 1}


@pytest.mark.parametrize(
    ("count", "reply", "verdicts"),
    [
        (60, lambda label: label, ["pass", "pass"]),
        (60, lambda _: "no", ["pass", "inconclusive"]),
        (60, lambda label: completion(label, "length"), ["fail", "fail"]),
        (8, lambda label: label, ["inconclusive", "inconclusive"]),
    ],
    ids=["right", "always the commonest", "never stops", "too few rows"],
)
def test_the_default_gates_for_labels(count, reply, verdicts, evaluate):
    rng = random.Random(0)
    labels = {tiny.nonsense(rng): "no" if at % 6 else "yes" for at in range(count)}
    test = [{"prompt": prompt, "completion": label} for prompt, label in labels.items()]
    with serving(lambda body: reply(labels[asked(body)])) as server:
        gates = evaluate(server, {}, test=test, exits=0 if set(verdicts) == {"pass"} else 3)
    assert [gates[name]["verdict"] for name in ("stops", "accurate")] == verdicts


def test_by_default_other_answers_must_beat_the_base_and_depend_on_the_prompt(evaluate, rows, capsys):
    answers = {
        row["prompt"]: f"Thank you for writing to us. {text}" for row, text in zip(rows, SENTENCES, strict=False)
    }
    test = [{"prompt": prompt, "completion": text} for prompt, text in answers.items()]
    mixed_up = {row["prompt"]: row["completion"] for row in tiny.shuffled(test, seed=0)}
    with serving(lambda body: answers[asked(body)]) as model, serving(lambda _: "Hello") as base:
        assert list(evaluate(model, {}, test=test, models={"base": base.url})) == ["stops", "improved", "specific"]
        evaluate(model, {}, test=test, models={"base": model.url}, exits=3)
        evaluate(model, {}, test=test, exits=2)
        assert "No gate is named" in capsys.readouterr().err
        for model.reply in (lambda _: test[0]["completion"], lambda body: mixed_up[asked(body)]):
            gates = evaluate(model, {}, test=test, models={"base": base.url}, exits=3)
            assert (gates["improved"]["verdict"], gates["specific"]["verdict"]) == ("pass", "inconclusive")


def test_prose_is_pooled_in_any_script_and_labels_beside_it_are_not(evaluate, rows):
    prompts = [row["prompt"] for row in rows[:20]]
    test = [{"prompt": prompt, "completion": label} for prompt in prompts[:2] for label in ("yes", "no")]
    test += [{"prompt": p, "completion": f"{p[:5]}今天的天气非常好{end}"} for p in prompts[2:] for end in "啊呢"]
    with serving(
        lambda body: "yes" if asked(body) in prompts[:2] else f"{asked(body)[:5]}今天的天气非常好呢"
    ) as server:
        gate = evaluate(server, any_value("exact_match"), test=test)["exact_match"]
    assert (gate["value"], gate["n"]) == (pytest.approx(20 / 22), 22)


def test_with_few_rows_a_label_the_interval_still_holds_the_true_f1():
    rng, held = np.random.default_rng(0), 0
    for _ in range(20):
        true = rng.integers(77, size=300)
        given = np.where(rng.random(300) < 0.8, true, (true + rng.integers(1, 77, size=300)) % 77)
        estimate = f1_sample(true, given).estimate()
        held += estimate.low < 0.8 < estimate.high
    assert held >= 19
