"""What the fairness settings do to a run: its training rows, their order, and its loss term."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain

from data_prep import dedup
from data_prep.prepared import Part, Prepared
from data_prep.readers.records import cell
from fairness.counterfactuals import Swapper
from fairness.groups import NO_GROUP, groups_of, refuse_small_steps
from fairness.losses.group import GroupTerm
from fairness.losses.paired import PairedTerm
from fairness.stereotypes import states_a_stereotype
from retort.config.schema import Config
from retort.engine.step import Term
from retort.errors import InputError
from retort.example import Example
from retort.model.base import BaseModel
from train.objectives import CrossEntropy

FEWEST_COUNTERFACTUALS = 0.05  # of the training rows


@dataclass(frozen=True)
class Fair:
    data: Prepared  # only its training rows differ
    groups: list[str] | None = None  # of the training rows, if Steps are to mix them
    terms: list[Term] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def cross_entropy(self) -> CrossEntropy:
        return CrossEntropy(terms=self.terms, are_labels=bool(self.data.train.labels))

    @staticmethod
    def of(config: Config, base: BaseModel, data: Prepared) -> "Fair":
        wanted, notes, terms = config.fairness, [], list[Term]()
        if wanted.drop_stereotypes:
            kept = [at for at, row in enumerate(data.train.examples) if not states_a_stereotype(row)]
            notes.append(f"training rows left out for stating a stereotype: {len(data.train) - len(kept):,}")
            if not kept:
                raise InputError("fairness.drop_stereotypes leaves no training rows.")
            data = replace(data, train=data.train.only(kept))
        if wanted.swaps:
            swapper = Swapper.of(wanted)
            swappable, coverage = swapper.coverage(data.train.examples)
            if swappable < FEWEST_COUNTERFACTUALS * len(data.train):
                raise InputError(
                    f"fairness: there would be next to no counterfactuals: {coverage}. One needs a name, "
                    "pronoun or title in the prompt. List your data's names in fairness.words."
                )
            notes.append(f"in training, {coverage}")
            if wanted.augment:
                data = replace(data, train=_with_counterfactuals(config, base, data, swapper))
            if wanted.name == "paired":
                terms.append(PairedTerm(swapper, base, wanted.weight))

        rows, groups = data.train.examples, None
        if config.data.group:
            groups = groups_of(rows, config.data.group)
            notes.append(
                ", ".join(f"{count:,} {name or 'with no group'}" for name, count in Counter(groups).most_common(12))
            )
        if groups and wanted.name == "group":
            refuse_small_steps(groups, config, 1 - config.replay.ratio * config.replay.is_on)
            terms.append(GroupTerm(_cells(config, data.train, groups), wanted.weight))
        return Fair(data, groups if wanted.name == "group" or wanted.balance else None, terms, notes)


def _with_counterfactuals(config: Config, base: BaseModel, data: Prepared, swapper: Swapper) -> Part:
    """A counterfactual has no group, since nobody said what it is. One that resembles a held-out prompt is left out."""
    found = [
        counterfactual for row in data.train.examples if (counterfactual := swapper.counterfactual(row, config.seed))
    ]
    related = dedup.among(found, [*data.validation.examples, *data.test.examples])
    column = config.data.weight
    added = (
        replace(counterfactual, meta={column: cell(counterfactual.meta, column)} if column else {})
        for at, counterfactual in enumerate(found)
        if at not in related
    )
    part = Part.of_encoded(chain(data.train, Part.of(map(Example.as_row, added), base.encoder)))
    return part.only([at for at, length in enumerate(part.lengths) if length <= (base.context_length or length)])


def _cells(config: Config, rows: Part, groups: list[str]) -> list[tuple[str, str]]:
    within = config.fairness.within_label
    cells = [
        (row.answer["content"].strip() if within else "", group)
        for row, group in zip(rows.examples, groups, strict=True)
    ]
    # A label counts in a Step only where two groups each have two examples of it.
    usual = [
        cell
        for cell, count in Counter(cells).items()
        if count * config.train.batch_size >= len(cells) and cell[1] != NO_GROUP
    ]
    if (
        within
        and max(Counter(label for label, _ in usual).values(), default=0) < 2
        and all(row.has_answer for row in rows.examples)
    ):
        raise InputError(
            "fairness.within_label: no answer is common enough in two groups for them to meet in a Step. "
            "It suits tasks with a few labels; raise train.batch_size, or turn it off."
        )
    return cells
