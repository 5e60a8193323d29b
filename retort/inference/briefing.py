"""What a model is told of the task beside each prompt: the labels, and some labelled rows as examples."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from retort.engine.sampling import GREEDY
from retort.example import Example, Message
from retort.inference.local import Samplings, TokenGenerator
from retort.io.files import digest
from retort.tokenization.encoder import Encoder
from retort.tokenization.replies import Prediction

PROMPTS_SCORED_TOGETHER = 32


@dataclass(frozen=True)
class Briefing:
    labels: Sequence[str] = ()  # empty where the answers are not labels
    shows_labels: bool = False
    chooses_label: bool = False
    rows: Sequence[Example] = ()  # labelled training rows
    rows_shown: int = 0
    is_fixed: bool = False  # every prompt is shown all the rows, in their order
    _found: dict[str, list[int]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def changes_prompts(self) -> bool:
        return self.shows_labels or bool(self.rows_shown)

    def identity(self) -> list[Any]:
        """Is empty unless the teacher is asked differently, so that stored verdicts stand."""
        if not self.changes_prompts and not self.chooses_label:
            return []
        rows = digest([row.messages for row in self.rows])
        return [
            list(self.labels),
            self.shows_labels,
            self.chooses_label,
            self.rows_shown,
            rows,
            *[True] * self.is_fixed,
        ]

    @property
    def instruction(self) -> str:
        return "\n".join(["Answer with one of these labels, and nothing else:", *self.labels]) * self.shows_labels

    def turns_before(self, example: Example) -> list[Message]:
        """Returns the fixed rows as earlier turns, or else the most similar ones, closest last and never its own."""
        rows = self.rows if self.is_fixed else reversed(self._nearest(example.request))
        return [
            {"role": role, "content": content}
            for row in rows
            for role, content in (("user", row.request), ("assistant", row.answer["content"]))
        ]

    def _nearest(self, request: str) -> list[Example]:
        if self.rows_shown and request not in self._found:
            vectorizer, vectors = self._index
            similarity = (vectors @ vectorizer.transform([request]).T).toarray()[:, 0]
            ranked = (int(at) for at in np.argsort(-similarity, kind="stable") if similarity[at] < 1 - 1e-9)
            self._found[request] = [at for at, _ in zip(ranked, range(self.rows_shown), strict=False)]
        return [self.rows[at] for at in self._found.get(request, ())]

    def with_label(self, answer: Prediction) -> Prediction:
        """Spells a label as the data does, where the teacher wrote it in another case or with other punctuation."""
        if not self.labels or answer.text in self.labels:
            return answer
        return replace(answer, text=self._spellings.get(_folded(answer.text), answer.text))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        counts = Counter(map(_folded, self.labels))
        return {key: label for label in self.labels if (key := _folded(label)) and counts[key] == 1}

    @cached_property
    def _index(self) -> tuple[Any, Any]:
        from sklearn.feature_extraction.text import TfidfVectorizer

        # Pieces of words match across typos and endings, and in scripts with no spaces.
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        return vectorizer, vectorizer.fit_transform([row.request for row in self.rows])


class LabelChooser:
    """Answers with the label that the model finds likeliest."""

    def __init__(self, generator: TokenGenerator, encoder: Encoder, labels: Sequence[str]) -> None:
        self.generator, self.encoder, self.labels = generator, encoder, labels

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        longest = max(self.encoder.approximate(examples[0].answered(label)).supervised_tokens for label in self.labels)
        for start in range(0, len(examples), 8 * PROMPTS_SCORED_TOGETHER):
            asked = {example.id: example for example in examples[start : start + 8 * PROMPTS_SCORED_TOGETHER]}
            unsure = []
            for answer in self.generator.generate(list(asked.values()), longest, dict.fromkeys(asked, GREEDY)):
                # No other label can beat one that has over half of the probability, so most prompts need no scoring.
                if answer.error or (answer.text in self.labels and (answer.confidence or 0) > 0.5):
                    yield answer
                else:
                    unsure.append(asked[answer.id])
            for first in range(0, len(unsure), PROMPTS_SCORED_TOGETHER):
                yield from self._scored(unsure[first : first + PROMPTS_SCORED_TOGETHER])

    def _scored(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        """A prompt is computed once for all the labels, as their shared prefix."""
        sequences = [self.encoder.approximate(row.answered(label)) for row in examples for label in self.labels]
        losses = np.empty(len(sequences))
        for at, token_losses in self.generator.token_losses(sequences):
            losses[at] = token_losses.sum()
        for row, best in enumerate(losses.reshape(len(examples), -1).argmin(1).tolist()):
            sequence = sequences[at := row * len(self.labels) + best]
            tokens, confidence = sequence.supervised_tokens, float(np.exp(-losses[at]))
            answer = Prediction(examples[row].id, self.labels[best], True, tokens, confidence=confidence)
            yield replace(answer, prompt_tokens=len(sequence) - tokens)


def _folded(text: str) -> str:
    """A sign or a symbol can be all that tells two labels apart, as in A+ and A-, so those stay."""
    text = unicodedata.normalize("NFKC", text).casefold().strip(" \n.!?\"'`*“”。")
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", "", text)
