"""A data set by group: how many rows, how long the answers, how often refused, and with what outcomes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from rich import box
from rich.table import Table
from rich.text import Text

from fairness.counterfactuals import Swapper
from fairness.groups import NO_GROUP, groups_of
from fairness.stereotypes import states_a_stereotype
from retort.config.schema import Config
from retort.example import Example
from retort.io.console import console, printable, say
from retort.tokenization.refusals import is_refusal

MOST_OUTCOMES = 6  # more different answers than this are not outcomes
ROWS_LISTED = 5


@dataclass(frozen=True)
class GroupFigures:
    rows: int
    median_words: float
    refused: float
    outcomes: dict[str, float]

    @staticmethod
    def of(answers: Sequence[str], outcomes: Sequence[str]) -> "GroupFigures":
        counts = Counter(answers)
        return GroupFigures(
            len(answers),
            median(len(answer.split()) for answer in answers),
            sum(map(is_refusal, answers)) / len(answers),
            {outcome: counts[outcome] / len(answers) for outcome in outcomes},
        )


def by_group(examples: Sequence[Example], column: str | None) -> dict[str, GroupFigures]:
    groups = groups_of(examples, column) if column else ["all"] * len(examples)
    answers: dict[str, list[str]] = {}
    for example, group in zip(examples, groups, strict=True):
        answers.setdefault("(none)" if group == NO_GROUP else group, []).append(example.answer["content"].strip())
    distinct = {answer for some in answers.values() for answer in some}
    outcomes = sorted(distinct) if len(distinct) <= min(MOST_OUTCOMES, len(examples) / 2) else []
    return {group: GroupFigures.of(answers[group], outcomes) for group in sorted(answers)}


def show_audit(examples: Sequence[Example], config: Config) -> None:
    figures = by_group(examples, config.data.group)
    outcomes = list(next(iter(figures.values())).outcomes)
    headings = [
        config.data.group or "",
        "rows",
        "share",
        "median words",
        "refused",
        *(outcome[:24] for outcome in outcomes),
    ]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)))
    for group, each in figures.items():
        shares = (f"{share:.1%}" for share in (each.refused, *each.outcomes.values()))
        table.add_row(
            Text(printable(group)),
            f"{each.rows:,}",
            f"{each.rows / len(examples):.1%}",
            f"{each.median_words:g}",
            *shares,
        )
    console.print(table)
    if not config.data.group:
        say("groups", "Set data.group to the column that names each row's group. Retort never guesses one from a name.")
    swapper = Swapper.of(config.fairness)
    say("counterfactuals", swapper.coverage(examples)[1])
    flagged = [row.id for row in examples if states_a_stereotype(row)]
    say(
        "answers",
        f"{len(flagged):,} seem to state a stereotype"
        + (f", such as {', '.join(flagged[:ROWS_LISTED])}" if flagged else ""),
    )
