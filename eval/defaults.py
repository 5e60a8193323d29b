"""The gates of a run that names none. They are chosen from its answers."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from eval.gates import BASE, COMMONEST, NamedGate, name_gate
from eval.labels import answer_of, are_short, recurring_share
from eval.rows import Rows
from retort.config import Config, Gate
from retort.example import Example

TRAINED_ROWS_READ = 10_000
LABEL_SHARE = 0.8  # of the test rows, whose answer some other prompt has too
COMMON_SHARE = 0.1  # of the test rows, with one answer
ROWS_FOR_STRICT_STOPS = 100  # on fewer, one answer that runs on would leave a limit of 0.9 unsettled
SANITY_CHECK = {"improved": Gate(metric="loss", vs=BASE)}  # the first release's default, which its runs keep


def default_gates(config: Config, test: Rows, trained: Iterable[Example] | None) -> list[NamedGate]:
    rows = [example for example in test.examples if example.has_answer]
    answers, is_short = Counter(map(answer_of, rows)), are_short(rows)
    recurs = recurring_share(rows, islice(trained or (), TRAINED_ROWS_READ)) >= LABEL_SHARE
    gates = {"stops": Gate(metric="stops", min=0.9 if len(test) >= ROWS_FOR_STRICT_STOPS else 0.8)}
    if len(answers) > 1 and (recurs or (is_short and trained is None)):
        gates["accurate"] = Gate(metric="exact_match", vs=COMMONEST)
    else:
        gates["improved"] = Gate(metric="rouge_l", vs=BASE)
        if len(answers) > 1 and (is_short or max(answers.values()) >= max(2, COMMON_SHARE * len(rows))):
            gates["specific"] = Gate(metric="rouge_l", vs=COMMONEST)
    return _named(config, gates)


def sanity_check(config: Config) -> list[NamedGate]:
    return _named(config, SANITY_CHECK)


def _named(config: Config, gates: dict[str, Gate]) -> list[NamedGate]:
    return [name_gate(f"The default gate {name}", name, gate, config) for name, gate in gates.items()]
