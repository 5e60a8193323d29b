"""Loading an export as its users will, and comparing it with the trained model on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import GenerationConfig

from retort.config.schema import Config
from retort.errors import RunError
from retort.example import Example
from retort.inference.local import TokenGenerator
from retort.inference.models import GgufModel, LocalModel
from retort.io.files import digest
from retort.tokenization.encoder import HELLO, TokenSequence

ROWS = 16
TOKENS_A_ROW = 32  # of the answer's start, and its stop token


@dataclass(frozen=True)
class Comparison:
    """The prompts' ids and the stop token matched, or there would be none."""

    rows: int
    tokens: int
    largest_difference: float  # of a token's log-probability
    mean_difference: float


class Original:
    """The trained model's side of every comparison."""

    def __init__(self, trained: LocalModel, held_out: Sequence[Example], config: Config) -> None:
        self.trained, self.config = trained, config
        shuffled = sorted(held_out, key=lambda row: digest(row.messages))
        # The rows likeliest to be rendered or tokenized differently come first.
        odd = [max(shuffled, key=key) for key in (_turns, _tools, _non_ascii)]
        self.rows = list({row.id: row for row in [*odd, *shuffled]}.values())[:ROWS]
        self.prompts = [row for row in self.rows if not row.is_text] or [HELLO]
        self.sequences = [_opening_and_end(trained.encoder.encode_last_turn(row)) for row in self.rows]

    @cached_property
    def losses(self) -> NDArray[np.float32]:
        with self.trained.load(self.rows, 0, self.config) as generator:
            return self._losses(generator)

    def compare(self, export: LocalModel | GgufModel) -> Comparison:
        expected, encoder = self.losses, self.trained.encoder
        with export.load(self.rows, 1, self.config) as loaded:
            sender: Any = export.encoder if isinstance(export, LocalModel) else loaded
            for row in self.prompts:
                self._refuse_other_ids(export.name, row, encoder.prompt_ids(row), sender.prompt_ids(row))
            if isinstance(export, LocalModel):
                stops = encoder.end_of_turn_id in np.ravel(
                    GenerationConfig.from_pretrained(Path(export.base.name)).eos_token_id
                )
            else:
                stops = sender.stops_on_end_of_turn(encoder.prompt_ids(self.prompts[0]))
            if not stops:
                raise RunError(
                    f"The {export.name} export doesn't stop on {encoder.end_of_turn}, so nothing was exported."
                )
            differences = np.abs(self._losses(loaded) - expected)
        if not np.isfinite(differences).all():
            raise RunError(
                f"The {export.name} export gives probabilities that are not finite, so nothing was exported."
            )
        return Comparison(len(self.rows), len(differences), float(differences.max()), float(differences.mean()))

    def _losses(self, generator: TokenGenerator) -> NDArray[np.float32]:
        found = dict(generator.token_losses(self.sequences))
        return np.concatenate([found[index] for index in range(len(self.sequences))])

    def _refuse_other_ids(self, name: str, row: Example, trained: list[int], sent: list[int]) -> None:
        if trained == sent:
            return
        at = next(
            (at for at, pair in enumerate(zip(trained, sent, strict=False)) if pair[0] != pair[1]),
            min(len(trained), len(sent)),
        )
        ours, theirs = (
            self.trained.encoder.tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (trained, sent)
        )
        raise RunError(
            f"The {name} export reads {row.id} as other tokens than the model was trained on: from token {at}, "
            f"{theirs} instead of {ours}. Nothing was exported."
        )


def _opening_and_end(sequence: TokenSequence) -> TokenSequence:
    weights = sequence.weights.copy()
    weights[np.flatnonzero(weights)[TOKENS_A_ROW:-1]] = 0
    return TokenSequence(sequence.ids, weights)


def _turns(row: Example) -> int:
    return len(row.messages)


def _tools(row: Example) -> int:
    return len(row.tools or ())


def _non_ascii(row: Example) -> int:
    return len({character for message in row.prompt for character in message["content"] if not character.isascii()})
