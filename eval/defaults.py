"""The gates of a run that names none. They are chosen from its answers."""

from collections.abc import Iterable
from itertools import chain, islice

from data_prep.labels import answer_of, are_short, recurring
from eval.baselines import COMMONEST, SHUFFLED
from eval.gates import BASE, NamedGate, name_gate
from eval.rows import Rows
from retort.config.schema import Config, Gate
from retort.example import Example

TRAINED_ROWS_READ = 10_000
LABEL_SHARE = 0.8  # of the test rows, whose answer some other prompt has too
ROWS_FOR_STRICT_STOPS = 100  # on fewer, one answer that runs on would leave a limit of 0.9 unsettled
SANITY_CHECK = {"improved": Gate(metric="loss", vs=BASE)}  # the first release's default, which its runs keep


def default_gates(config: Config, test: Rows, trained: Iterable[Example] | None) -> list[NamedGate]:
    gates = {"stops": Gate(metric="stops", min=0.9 if len(test) >= ROWS_FOR_STRICT_STOPS else 0.8)}
    if all(example.is_text for example in test.examples):
        return _named(config, {"improved": Gate(metric="loss", vs=BASE)})
    if all(example.rejected for example in test.examples):
        return _named(config, {"preferred": Gate(metric="reward_accuracy", min=0.5)} | gates)
    rows = [example for example in test.examples if example.has_answer]
    answers, known = list(map(answer_of, rows)), recurring(chain(rows, islice(trained or (), TRAINED_ROWS_READ)))
    recurs = sum(answer in known for answer in answers) >= LABEL_SHARE * len(answers)
    if len(set(answers)) > 1 and (recurs or (trained is None and are_short(rows))):
        gates["accurate"] = Gate(metric="exact_match", vs=COMMONEST)
    else:
        gates["improved"] = Gate(metric="rouge_l", vs=BASE)
        # Learning the answers' style is enough to beat the base. Where all are the same, there is no more to learn.
        gates |= {"specific": Gate(metric="rouge_l", vs=SHUFFLED)} if len(set(answers)) > 1 else {}
    return _named(config, gates)


def sanity_check(config: Config) -> list[NamedGate]:
    return _named(config, SANITY_CHECK)


def _named(config: Config, gates: dict[str, Gate]) -> list[NamedGate]:
    return [name_gate(f"The default gate {name}", name, gate, config) for name, gate in gates.items()]
