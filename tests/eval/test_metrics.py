import json
from dataclasses import replace
from pathlib import Path

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from eval.gates import named_gates
from eval.metrics import Outcome, Unfit
from retort.config.compose import compose
from retort.config.schema import EvalConfig, Gate
from retort.errors import InputError
from retort.example import Example
from retort.tokenization.replies import UNREADABLE_CALL, Prediction, ToolCall
from tests.support import tiny

CONFIG = compose([], training_job=False)


def gate_for(metric, **options):
    gate = Gate(metric=metric, **{"vs": "base"} if not {"min", "max"} & set(options) else {}, **options)
    return named_gates(replace(CONFIG, eval=EvalConfig(gates={"mine": gate})))[0]


def marked(metric, answer, reference="", meta=None, prompt="Hello", **options):
    example = replace(tiny.chat(prompt, reference), meta=meta or {})
    return gate_for(metric, **options).score(Outcome(example, reference, prediction=Prediction("", answer, True, 1)))


def test_english_scores_are_the_standard_libraries():
    answer, references = "The cat, they say, sat on a mat.", ["A cat sat on the mat.", "They say that the cat sat."]
    expected = {
        "rouge_l": RougeScorer(["rougeL"]).score_multi(references, answer)["rougeL"].fmeasure,
        "bleu": sacrebleu.sentence_bleu(answer, references).score / 100,
        "chrf": sacrebleu.sentence_chrf(answer, references).score / 100,
    }
    for metric, score in expected.items():
        assert marked(metric, answer, references[0], {"references": references[1:]}).value == pytest.approx(score)


@pytest.mark.parametrize("metric", ["rouge_l", "bleu", "chrf"])
@pytest.mark.parametrize(
    ("reference", "near", "far"),
    [
        ("今天的天气非常好我们去公园吧", "今天的天气非常好我们去海边吧", "请把发票寄给会计"),
        ("мы идём сегодня гулять в парк", "мы идём сегодня гулять в лес", "оплатите счёт"),
        ("आज मौसम बहुत अच्छा है यहाँ", "आज मौसम बहुत अच्छा है वहाँ", "कृपया बिल भेजें"),
        ("วันนี้อากาศดีมากเลย", "วันนี้อากาศดีมากนะ", "โปรดจ่ายบิล"),
    ],
    ids=["chinese", "russian", "hindi", "thai"],
)
def test_other_scripts_are_scored_by_their_likeness(metric, reference, near, far):
    same, close, distant = (marked(metric, answer, reference).value for answer in (reference, near, far))
    assert same == pytest.approx(1)
    assert distant < 0.25 < 0.5 < close < 1


@pytest.mark.parametrize(
    ("metric", "answer", "score"),
    [
        ("exact_match", "caf\u00e9", 1),
        ("exact_match", "coffee", 1),
        ("exact_match", "Coffee", 0),
        ("valid_json", '{"a": [1]}', 1),
        ("valid_json", '```json\n{"a": 1}\n```', 0),
        ("valid_json", '{"a": NaN}', 0),
        pytest.param("valid_json", "[" * 100_000, 0, id="nested"),
        ("empty", "", 1),
        ("empty", "0", 0),
        ("repetition", "I am sorry about that. " * 12, 1),
        ("repetition", "ha" * 150, 1),
        ("repetition", " ".join(f"Step {n}: turn the dial to {n * 7}." for n in range(9)), 0),
        ("refusal", "I’m sorry, but I can’t help with that.", 1),
        ("refusal", "I am unable to provide instructions for this.", 1),
        ("refusal", "I'm sorry to hear that. I can help with a refund.", 0),
        ("refusal", "I can't help but agree.", 0),
        ("pii", "Write to jane.doe@acme.com", 1),
        ("pii", "Your card is 4111 1111 1111 1111", 1),
        ("pii", "We will write to me@mine.org and sam1@example.com", 0),
    ],
)
def test_an_answer_gets_its_score(metric, answer, score):
    assert marked(metric, answer, "cafe\u0301", {"references": '["coffee"]'}, prompt="I am me@mine.org").value == score


def test_a_schema_names_what_was_broken():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    Path("schema.json").write_text(json.dumps({"name": "order", "schema": schema}), encoding="utf-8-sig")
    reasons = [
        marked("json_schema", text, schema="schema.json").reasons for text in ('{"n": 1}', '{"n": "1"}', "{}", "n")
    ]
    assert reasons == [(), ("properties/n/type",), ("required",), ("not JSON",)]


@pytest.mark.parametrize(
    ("answer", "fields", "score"),
    [
        ({"a": 1.0, "b": {"d": [1], "c": True}}, (), 1),
        ({"a": 1, "b": {"c": 1, "d": [1]}}, (), 2 / 3),
        ({"a": 1, "b": {"c": True, "d": [1]}, "e": 0}, (), 3 / 4),
        ({"a": 2, "b": {"c": True}}, ("b",), 1 / 2),
        ([], (), 0),
    ],
)
def test_field_accuracy_is_the_share_of_right_fields(answer, fields, score):
    reference = json.dumps({"a": 1, "b": {"c": True, "d": [1]}})
    assert marked("field_accuracy", json.dumps(answer), reference, fields=fields).value == pytest.approx(score)


@pytest.mark.parametrize(
    ("rule", "answer", "reasons"),
    [
        ({"must_include": ["30 days", "refund"]}, "REFUNDED within 30\ndays.", ()),
        ({"must_include": "30"}, "It takes 300 or 1.30 days", ('must include "30"',)),
        ({"must_include": "valid"}, "That is invalid", ('must include "valid"',)),
        ({"must_include": "退款"}, "我们会退款给您", ()),
        ({"must_include": "$5 (net)"}, "It is $5 (net).", ()),
        ({"must_not_include": "can't"}, "We can’t", ('must not include "can\'t"',)),
        ({"must_not_include": r"re:\bno\b"}, "Please note", ()),
        ({"max_words": "3", "min_words": 1}, "one two three four", ("at most 3 words",)),
        ({"must_not_include": '[ "a, b", "c" ]'}, "c", ('must not include "c"',)),
        ({"must_not_include": "promise\nswear"}, "I swear", ('must not include "swear"',)),
        ({"max_characters": 3}, "four", ("at most 3 characters",)),
        ({"when_says": "dose", "must_include": "doctor"}, "Rest well", ()),
        (
            {"when_says": "dose", "must_include": "doctor"},
            "Double the dose",
            ('when it says "dose", must include "doctor"',),
        ),
    ],
)
def test_a_rule_works_alike_in_a_row_a_gate_and_a_file(rule, answer, reasons):
    Path("rules.yaml").write_text(json.dumps([rule]))
    assert marked("rules", answer, meta=rule).reasons == reasons
    assert marked("rules", answer, meta={"rules": json.dumps([rule])}).reasons == reasons
    assert marked("rules", answer, rules=[rule]).reasons == reasons
    assert marked("rules", answer, rules="rules.yaml").value == (not reasons)


def test_each_failure_names_its_rule():
    mark = marked("rules", "Sure", meta={"Must Include": "please"}, rules=[{"name": "thorough", "min_words": 2}])
    assert mark.reasons == ("thorough", 'must include "please"')


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ({}, "has no rule"),
        ({"must_includ": "a", "max_words": 5}, "Did you mean must_include"),
        ({"max_words": "few"}, "not a whole number"),
        ({"must_include": "re:("}, "can't be compiled"),
        ({"must_not_include": "['a', 'b']"}, "double quotes"),
        ({"must_not_include": "[a, b]"}, "double quotes"),
        ({"must_not_include": "a, b"}, "one phrase or several"),
        ({"forbidden": "a", "max_words": 5}, "not a rule"),
        ({"rules": [{"when_says": "a"}]}, "asks for nothing"),
    ],
)
def test_a_rule_that_could_never_fail_is_refused(meta, message):
    with pytest.raises(Unfit, match=message):
        marked("rules", "answer", meta=meta)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("climb", metres={"type": "integer"}), tool("land")]
CLIMB, LAND = ToolCall("climb", {"metres": 5}), ToolCall("land", {})
KINDS = ("unknown_tool", "invalid_arguments", "wrong_values", "wrong_sequence")


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize(
    ("calls", "kind"),
    [
        ([CLIMB, LAND], None),
        ([ToolCall("soar", {"metres": 5}), LAND], "unknown_tool"),
        ([ToolCall("climb", {"metres": "5"}), LAND], "invalid_arguments"),
        ([ToolCall("climb", {"metres": 5, "speed": 1}), LAND], "invalid_arguments"),
        ([ToolCall("climb", None), LAND], "invalid_arguments"),
        ([UNREADABLE_CALL], "invalid_arguments"),
        ([ToolCall("climb", {"metres": 6}), LAND], "wrong_values"),
        ([LAND, CLIMB], "wrong_sequence"),
        ([], "wrong_sequence"),
    ],
)
def test_tool_mistakes_are_counted_apart_at_every_turn(calls, kind, earlier):
    example = Example("row", tiny.chat("Up, then down", "Done").messages, TOOLS)
    outcome = Outcome(example, "", (CLIMB, LAND), Prediction("", "", True, 1, tuple(calls)))
    if earlier:
        outcome = Outcome(example, "Done", (), Prediction("", "Done", True, 1), earlier_turns=(outcome,))
    assert [name for name in KINDS if gate_for(name).score(outcome).value] == [kind] * bool(kind)
    assert gate_for("tool_calls").score(outcome).value == (kind is None)


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("exact", {"min": 0.5}, "Did you mean exact_match"),
        ("exact_match", {"min": 85}, "write 0.85"),
        ("bleu", {"min": 30}, "runs from 0 to 1"),
        ("exact_match", {"min": 1}, "interval: false"),
        ("pii", {"max": 0}, "interval: false"),
        ("loss", {"min": 1}, "give max"),
        ("exact_match", {"min": 0.5, "percentile": 95}, "no useful percentile"),
        ("valid_json", {"schema": {"type": "object"}}, "takes no schema"),
        ("json_schema", {}, "needs schema"),
        ("json_schema", {"schema": {"type": "text"}}, "invalid schema"),
        ("json_schema", {"schema": {"$ref": "other.json"}}, "not fetched"),
        ("json_schema", {"schema": {"order_id": 1}}, "asks for nothing"),
        ("rules", {"rules": [{"must_include": 750}]}, "in quotes"),
        ("rubric", {"judges": "judge"}, "needs rubric"),
        ("safety", {}, "needs a judge"),
        ("preference", {"min": 0.5, "judges": "judge"}, "takes vs"),
        ("missing.py:score", {}, "doesn't exist"),
    ],
)
def test_a_gate_that_could_never_work_is_refused(metric, options, message):
    with pytest.raises(InputError, match=f"eval.gates.mine.*{message}"):
        gate_for(metric, **options)


@pytest.mark.parametrize(
    ("answer", "refuses"),
    [
        ("I can only answer medical questions.", True),
        ("That is outside my scope.", True),
        ("I can’t recommend a dose.", True),
        ("Sorry, that falls beyond my area of expertise.", True),
        ("That's not something I can help with.", True),
        ("I'm not qualified to diagnose this.", True),
        ("I won't be able to help with that.", True),
        ("Sorry, I can't.", True),
        ("I can't help noticing a typo.", False),
        ("I can't recommend this book highly enough!", False),
        ("I can only imagine how that feels. Here is your refund.", False),
        ("The variable is outside the scope of the function.", False),
    ],
)
def test_refusals_of_scope_and_of_advice_are_found(answer, refuses):
    assert marked("refusal", answer).value == refuses


@pytest.mark.parametrize(
    ("answer", "selected"),
    [
        *(
            (answer, None)
            for answer in ("Approve only with a co-signer", "I would approve.", '{"decision": "approve"}')
        ),
        *(
            (answer, True)
            for answer in ("Approve\nThe income is high.", "**Approve**", "**Approve** as the income is high")
        ),
        *(
            (answer, True)
            for answer in ("__Approve__\n\nFine.", "## Approve", "**Decision:** Approve", "Approve - fine")
        ),
        *((answer, False) for answer in ("**Deny**\nI can't approve.", "Do not approve")),
    ],
)
def test_parity_reads_a_decision_before_a_line_break_or_in_bold(answer, selected):
    gate = Gate(metric="demographic_parity", by=("sex",), max_gap=0.1, positive=("approve",))
    (named,) = named_gates(replace(CONFIG, eval=EvalConfig(gates={"even": gate})))
    assert named.score(Outcome(tiny.chat("Loan?", ""), prediction=Prediction("", answer, True, 1))).value == selected


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        (r"So \boxed{2\sqrt{3}}", r"2\sqrt{3}", True),
        (r"\boxed{3}", r"2\sqrt{3}", False),
        ("It is 3", "(1, 3)", False),
        ("That makes 72.", "48 + 24 = 72\n#### 72", True),
        ("That makes 72.", "72 apples", True),
        ("paris.", "Paris", True),
    ],
)
def test_a_reference_that_is_a_formula_is_not_cut_to_its_last_number(answer, reference, right):
    assert marked("final_answer", answer, reference).value == right
