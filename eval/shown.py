"""What every report shows without being asked: each group's own score, forgetting, and the teacher's lead."""

import math
from collections.abc import Sequence
from dataclasses import replace

from data_prep.labels import is_short
from data_prep.readers.records import cell
from eval.gates import BASE, NamedGate, name_gate
from eval.rows import REPLAY, Rows
from retort.config.schema import Config, Gate
from retort.example import Example
from retort.inference.cascade import STUDENT
from retort.inference.teacher import TEACHER
from retort.reasoning import split_reasoning

FORGETTING, LABELS_ALONE, CASCADE, LENGTH = "forgetting", "labels_alone", "cascade", "length"


def shown_gates(config: Config, gates: Sequence[NamedGate], test: Rows) -> list[NamedGate]:
    shown = {other: replace(_quality(gates, test), vs=other) for other in (TEACHER, BASE) if config.teacher.is_set}
    if config.teacher.compare_labels_alone:
        shown[LABELS_ALONE] = replace(_quality(gates, test), vs=LABELS_ALONE)
    if config.cascade.margin:
        shown |= cascade_gates(config, gates, test)
    if config.objective == "dpo":  # longer answers are the usual way to game preferences
        shown[LENGTH] = Gate(metric="tokens", vs=BASE)
    if config.replay.is_on:
        shown[FORGETTING] = Gate(metric="loss", data=REPLAY, vs=BASE)
    return [
        *(name_gate("data.test", name, gate, config) for name, gate in shown.items()),
        *groups_own_scores(config, gates, test),
    ]


def cascade_gates(config: Config, gates: Sequence[NamedGate], test: Rows) -> dict[str, Gate]:
    """Sets a cascade beside its student, and row by row beside its teacher."""
    rival = TEACHER if config.teacher.is_set and not config.cascade.fallback else STUDENT
    by_row = replace(row_quality(config, gates, test.examples).gate, vs=rival)
    return {STUDENT: replace(_quality(gates, test), vs=STUDENT), CASCADE: by_row}


def row_quality(config: Config, gates: Sequence[NamedGate], rows: Sequence[Example]) -> NamedGate:
    """Returns the metric that says how good one answer is, with no judge: a gate's if one fits."""
    fitting = [named for named in gates if named.metric.needs in ("answer", "turns") and not named.metric.aggregate]
    fitting = [named for named in fitting if not named.judging and math.isfinite(named.metric.bounds[1])]
    return name_gate("eval.gates", "quality", _quality(fitting, Rows("", rows)), config)


def groups_own_scores(config: Config, gates: Sequence[NamedGate], test: Rows) -> list[NamedGate]:
    """A gap can be closed by serving everyone worse, so these go beside any gap."""
    columns = [named.gate.by for named in gates if named.gate.max_gap is not None and not named.gate.data]
    if config.data.group and any(cell(row.meta, config.data.group) for row in test.examples):
        columns.append((config.data.group,))
    quality = _quality(gates, test)
    return [
        name_gate("data.group", f"by {' / '.join(by)}", replace(quality, by=by), config)
        for by in dict.fromkeys(columns)
    ]


def _quality(gates: Sequence[NamedGate], test: Rows) -> Gate:
    """Against the base, by the gates' own metric of the test rows' answers, or else by one that suits those."""
    fitting = [named for named in gates if named.reads_reference and named.higher_is_better and not named.gate.data]
    if fitting:
        gate = min(fitting, key=lambda named: named.gate.vs != TEACHER).gate
        return Gate(metric=gate.metric, fields=gate.fields, pattern=gate.pattern, vs=BASE)
    if any(row.is_text for row in test.examples):
        return Gate(metric="loss", vs=BASE)
    are_labels = all(is_short(split_reasoning(row.answer["content"])[1]) for row in test.examples)
    return Gate(metric="exact_match" if are_labels else "chrf", vs=BASE)
