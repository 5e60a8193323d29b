"""Having a model write new prompts, spread over the labels or topics. They are only ever trained on."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice

from data_prep import dedup
from data_prep.prepared import EncodedRow
from data_prep.readers.records import BadRow
from data_prep.screen import Screened, Screener
from distill.generate import Question, ask
from eval.metrics.form import is_looping
from retort.config.schema import Config
from retort.engine.sampling import Sampling
from retort.errors import InputError
from retort.example import Example, Message, usual_system_prompt, usual_tools
from retort.inference.cached_model import CachedModel
from retort.io.console import counted, say
from retort.io.files import digest
from retort.privacy.scrub import texts_of
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction

FILE = "synthetic"  # in the rows' ids, where a file's name would be
MARK = "model_written"
ROWS_READ = 20_000
EXAMPLES_SHOWN = 5
REQUESTS_ALIKE = 8  # show the same examples, so that a local writer computes them once
MOST_TRIES = 3  # for each prompt that is wanted
SYSTEM = (
    "You write messages that a user might send, to train a model for this task:\n{task}\n\n"
    "Each message is realistic, and differs from the earlier ones in its wording and its details. "
    "Reply with the message alone, and never answer it."
)


@dataclass
class Synthesized:
    rows: list[EncodedRow] = field(default_factory=list)  # one that was written for a label has that as its answer
    dropped: Counter[str] = field(default_factory=Counter)


def is_synthetic(example: Example) -> bool:
    return example.id.startswith(f"{FILE}:") and MARK in example.meta


class Synthesizer:
    def __init__(self, config: Config, writer: CachedModel, labels: Sequence[str], trained: Sequence[Example]) -> None:
        """`trained` are the real training rows. No other row is ever shown to the writer."""
        self.config, self.wanted, self.writer, self.trained = config, config.teacher, writer, trained
        rows = list(islice(trained, ROWS_READ))
        self.system, self.tools = usual_system_prompt(rows), usual_tools(rows)
        self.is_by_label = bool(labels) and not self.wanted.topics
        self.subjects = list(self.wanted.topics or labels) or [""]
        self.examples: dict[str, list[str]] = {subject: [] for subject in self.subjects}
        for row in (row for row in rows if row.is_single_turn):
            for subject in {row.answer["content"]} & self.examples.keys() if self.is_by_label else self.subjects:
                self.examples[subject].append(row.request)

    def first_requests(self) -> list[Question]:
        """Returns what is asked if every prompt turns out usable."""
        return [self._request(*slot) for slot in self._next(Counter(), Counter())]

    def run(self, screener: Screener, held_out: Sequence[Example]) -> Synthesized:
        """Asks in rounds, each for the subjects that are still short of their share."""
        found, tried, kept = Synthesized(), Counter[int](), Counter[int]()
        with self.writer.load([each.example for each in self.first_requests()], 0, self.config) as generator:
            while slots := self._next(tried, kept):
                answers = [each for (each,) in ask(generator, self.writer, [self._request(*slot) for slot in slots])]
                drafts = [self._row(*slot, answer) for slot, answer in zip(slots, answers, strict=True)]
                screener.scrubber.expect(
                    text for row in drafts if not isinstance(row, str) for _, text in texts_of(row)
                )
                screened = [_screened(row, screener) for row in drafts]
                known = [*self.trained, *(example for example, _ in found.rows)]
                for (subject, _), row in zip(slots, _without_repeats(screened, known, held_out), strict=True):
                    tried[subject] += 1
                    if isinstance(row, str):
                        found.dropped[row] += 1
                    else:
                        found.rows.append(row)
                        kept[subject] += 1
        dropped = counted(dict(found.dropped.most_common()))
        if not found.rows:
            raise InputError(f"teacher.synthesize: the writer gave no usable prompt: {dropped}.")
        style = "yellow" if len(found.rows) < self.wanted.synthesize else ""
        note = f"{len(found.rows):,} of the {self.wanted.synthesize:,} prompts wanted were written"
        say("writer", note + f"; dropped: {dropped}" * bool(dropped), style)
        return found

    def _next(self, tried: Counter[int], kept: Counter[int]) -> list[tuple[int, int]]:
        """Returns each request as its subject and its number there. Wanting more prompts changes none of them."""
        slots = []
        for subject in range(len(self.subjects)):
            share = len(range(subject, self.wanted.synthesize, len(self.subjects)))
            missing = min(share - kept[subject], MOST_TRIES * share - tried[subject])
            slots += [(subject, number) for number in islice(count(tried[subject]), missing)]
        return slots

    def _request(self, subject: int, number: int) -> Question:
        """The examples are the writer's own earlier replies, which holds even a small model to their form."""
        name, seed = self.subjects[subject], self.config.seed
        about = f' whose label is "{name}"' if self.is_by_label else f" about this topic: {name}" if name else ""
        pool, rng = self.examples[name], random.Random(digest([seed, name, number // REQUESTS_ALIKE]))
        messages: list[Message] = [{"role": "system", "content": SYSTEM.format(task=self.wanted.task)}]
        for at, text in enumerate([*rng.sample(pool, min(EXAMPLES_SHOWN, len(pool))), ""]):
            request = f"Write {'another' if at else 'a'} message{about}."
            messages += [{"role": "user", "content": request}, {"role": "assistant", "content": text}]
        return Question(Example("", messages), (Sampling(1, 0.95, int(digest([seed, name, number])[:7], 16)),))

    def _row(self, subject: int, number: int, answer: Prediction) -> Example | str:
        text = re.sub(r'(?s)\A["“]([^"“”]*)["”]\Z', r"\1", answer.text).strip()
        faults = {
            "no_answer": answer.error,
            "cut_off": not answer.stopped,
            "empty": not text,
            "refusal": answer.flagged_as_refusal,
            "looping": is_looping(text),
        }
        if fault := next((name for name, is_found in faults.items() if is_found), None):
            return fault
        label = self.subjects[subject] if self.is_by_label else ""
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": label}]
        id = f"{FILE}:{number * len(self.subjects) + subject + 1}"
        return replace(Example(id, messages, self.tools).with_system(self.system), meta={MARK: True})


def _screened(row: Example | str, screener: Screener) -> EncodedRow | str:
    try:
        vetted = row if isinstance(row, str) else screener.vet(row, Screened("", "", 0), screener.scrubber.scrub)
    except (TemplateMismatch, BadRow):
        return "template"
    return vetted if isinstance(vetted, str) else vetted[:2]


def _without_repeats(
    rows: Sequence[EncodedRow | str], known: Sequence[Example], held_out: Sequence[Example]
) -> Iterator[EncodedRow | str]:
    new = [row[0] for row in rows if not isinstance(row, str)]
    groups = dedup.groups_by_request([*new, *held_out, *known])
    taken = dict.fromkeys(groups[len(new) + len(held_out) :], "duplicate")
    taken |= dict.fromkeys(groups[len(new) : len(new) + len(held_out)], "twin_of_held_out")
    own = iter(groups)
    for row in rows:
        if isinstance(row, str):
            yield row
        else:
            yield taken.get(group := next(own), row)
            taken.setdefault(group, "duplicate")
