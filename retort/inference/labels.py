"""A label set as tokens: holding answers to it, and searching it for the likeliest label."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from retort.tokenization.encoder import HELLO, Encoder, TokenSequence

Prefix = tuple[int, ...]
TokenLosses = Callable[[Sequence[TokenSequence]], Iterator[tuple[int, NDArray[np.float32]]]]


class LabelTokens:
    """Each label's tokens as it is trained, with the one that ends the turn."""

    def __init__(self, encoder: Encoder, labels: Iterable[str]) -> None:
        self.ids = {label: tuple(encoder.approximate(HELLO.answered(label)).answers()[-1].tolist()) for label in labels}
        following: dict[Prefix, set[int]] = defaultdict(set)
        for ids in self.ids.values():
            for at, token in enumerate(ids):
                following[ids[:at]].add(token)
        self.following = {prefix: sorted(tokens) for prefix, tokens in following.items()}

    def best_others(
        self, token_losses: TokenLosses, prompts: Sequence[Sequence[int]], own: Sequence[str]
    ) -> list[tuple[str, float]]:
        """Returns for each prompt the likeliest label other than its own, and its own one's lead in log-probability.

        The search is exact. It scores one label at a time, with every token that branches off it, which costs the
        layers nothing more. It ends once no label's known beginning is likelier than the best whole one.
        """
        known: list[dict[Prefix, float]] = [{} for _ in prompts]  # the loss of each prefix's last token
        best = dict(enumerate(own))
        while asked := [(at, p) for at, label in best.items() for p in self._branches(label) if p not in known[at]]:
            sequences = [TokenSequence.answered([*prompts[at], *prefix[:-1]], prefix[-1:]) for at, prefix in asked]
            for index, losses in token_losses(sequences):
                known[asked[index][0]][asked[index][1]] = float(losses[0])
            for at in {at for at, _ in asked}:
                others = (label for label in self.ids if label != own[at])
                best[at] = min(others, key=lambda label: self._least_loss(label, known[at]))
        return [
            (label, self._least_loss(label, known[at]) - self._least_loss(own[at], known[at]))
            for at, label in best.items()
        ]

    def _branches(self, label: str) -> Iterator[Prefix]:
        ids = self.ids[label]
        return ((*ids[:at], token) for at in range(len(ids)) for token in self.following[ids[:at]])

    def _least_loss(self, label: str, known: dict[Prefix, float]) -> float:
        ids = self.ids[label]
        return sum(map(known.__getitem__, takewhile(known.__contains__, (ids[: at + 1] for at in range(len(ids))))))


def grammar_of(labels: Iterable[str], encoder: Encoder | None) -> str:
    """Returns the label set in GBNF, the grammar format of llama.cpp.

    It allows what the template puts before an answer, such as a space or an empty think block.
    """
    opening = encoder.renderer.turn(HELLO).answer.rpartition(HELLO.answer["content"])[0] if encoder else ""
    choices = " | ".join(map(_quoted, labels))
    return f"root ::= {_quoted(opening)}? ({choices})\n" if opening else f"root ::= {choices}\n"


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda found: rf"\x{ord(found[0]):02x}", text) + '"'
