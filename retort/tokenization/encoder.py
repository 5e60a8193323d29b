"""The one encoder: training, generation and scoring all get their token ids here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from retort.example import CONTINUES, Example, strings
from retort.tokenization.omissions import OmissionCheck
from retort.tokenization.rendering import Renderer, TemplateMismatch, any_of

HELLO = Example("", [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello."}])


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """A run of tokens that the model reads from the start. weights[i] is the loss weight of predicting ids[i]."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    scale: float = 1  # of all its weights; at 0 its predictions are made, for a loss term to use, and not trained
    joins_previous: bool = False  # it goes into the same Pack as the sequence before it

    @staticmethod
    def answered(prompt: ArrayLike, answer: ArrayLike) -> "TokenSequence":
        """Returns the prompt and then the answer, with only the answer supervised."""
        prompt, answer = np.asarray(prompt, np.int32), np.asarray(answer, np.int32)
        weights = np.zeros(len(prompt) + len(answer), dtype=np.float32)
        weights[len(prompt) :] = 1
        return TokenSequence(np.concatenate([prompt, answer]), weights)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.weights))

    def answers(self) -> list[NDArray[np.int32]]:
        """Each run of supervised tokens, with the one that ends it."""
        trained = np.flatnonzero(self.weights)
        return np.split(self.ids[trained], np.flatnonzero(np.diff(trained) > 1) + 1)


@dataclass(frozen=True, slots=True)
class Encoded:
    """An example's tokens: one sequence, or several where the template rewrites earlier turns as the chat goes on."""

    id: str
    sequences: tuple[TokenSequence, ...]
    rejected: TokenSequence | None = None  # of a pair. It is kept apart so that only DPO ever trains on it

    @property
    def with_rejected(self) -> tuple[TokenSequence, ...]:
        return (*self.sequences, self.rejected) if self.rejected else self.sequences

    @property
    def length(self) -> int:
        return max(map(len, self.with_rejected))

    @property
    def tokens_in_one_pack(self) -> int:
        """The most tokens that can't be parted: a sequence, or a pair with its prompt counted once."""
        return len(self.sequences[0]) + self.rejected.supervised_tokens if self.rejected else self.length

    @property
    def supervised_tokens(self) -> int:
        return sum(sequence.supervised_tokens for sequence in self.sequences)

    def scaled(self, scale: float) -> "Encoded":
        return replace(self, sequences=tuple(replace(sequence, scale=scale) for sequence in self.sequences))


class Encoder:
    """Turns Examples into token ids. A prompt's ids are always those that inference sends."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.renderer = tokenizer, Renderer(tokenizer)
        self._omissions = OmissionCheck(self.renderer)
        self._control = any_of(self.renderer.control_tokens)
        self._last_tail: tuple[str, list[int]] = ("", [])

    @cached_property
    def end_of_turn(self) -> str:
        """The token that ends an answer. Raises TemplateMismatch if the template can't be trained on."""
        return self.renderer.turn(HELLO).end

    @property
    def end_of_turn_id(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(self.end_of_turn))

    def holds_control_token(self, example: Example) -> bool:
        """Typed into a row, a token such as <|im_end|> would forge a turn."""
        messages = list(map(self.renderer.with_reasoning_apart, filter(None, [*example.messages, example.rejected])))
        return any(self._control.search(text) for text in strings([messages, example.tools]))

    def prompt_text(self, example: Example) -> str:
        return self.renderer.prompt(example)

    def prompt_ids(self, example: Example) -> list[int]:
        return self._tokenize(self.prompt_text(example))

    def check_prompt(self, example: Example) -> None:
        """Raises TemplateMismatch if a model that is asked this wouldn't see all of it."""
        if not example.is_text:
            self._omissions.check(example, self.prompt_text(example))

    def encode(self, example: Example) -> Encoded:
        sequences: list[TokenSequence] = []
        for sequence in map(self.encode_last_turn, example.turns()):
            if sequences and np.array_equal(sequences[-1].ids, sequence.ids[: len(sequences[-1])]):
                earlier = sequences.pop()
                sequence.weights[: len(earlier)] = earlier.weights
            sequences.append(sequence)
        rejected = self.encode_last_turn(example.sides()[1]) if example.rejected else None
        return Encoded(example.id, tuple(sequences), rejected)

    def encode_last_turn(self, example: Example) -> TokenSequence:
        if example.is_text:
            return self._encode_text(example.answer["content"], ends=not example.answer.get(CONTINUES))
        turn = self.renderer.turn(example)
        self._omissions.check(example, turn.prompt, turn.answer)
        return TokenSequence.answered(
            self._tokenize(turn.prompt), self._continuation(turn.prompt, turn.answer + turn.end)
        )

    def approximate(self, example: Example) -> TokenSequence:
        """Encodes the last turn for sizing and for probes, even where the template couldn't train it."""
        example = example if example.has_answer else example.answered("Hello.")
        try:
            return self.encode_last_turn(example)
        except TemplateMismatch:
            return TokenSequence.answered(self.prompt_ids(example), self._tokenize(" ".join(strings(example.answer))))

    def reference(self, example: Example) -> str:
        """The last answer as the model should write it, with its tool calls and without its reasoning."""
        return self.renderer.split_reply(example, self.renderer.turn(example).answer)[1]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _encode_text(self, text: str, *, ends: bool) -> TokenSequence:
        """As in pre-training: no template, BOS if the tokenizer adds one, and EOS where the document ends."""
        end = self.end_of_turn_id if (eos := self.tokenizer.eos_token_id) is None else eos
        ids = [*self._text_opening, *self._tokenize(text), *[end] * ends]
        return TokenSequence.answered(ids[:1], ids[1:])

    @cached_property
    def _text_opening(self) -> list[int]:
        return [first] if (first := self.tokenizer.encode("a")[0]) == self.tokenizer.bos_token_id else []

    def _continuation(self, prompt: str, answer: str) -> list[int]:
        # Tokenizers cut at special tokens first, so only the text since the last one can affect the answer.
        tail = prompt[max((token.start() for token in self._control.finditer(prompt)), default=0) :]
        if tail != self._last_tail[0]:  # with most templates, it is the same for every row
            self._last_tail = tail, self._tokenize(tail)
        tail_ids, together = self._last_tail[1], self._tokenize(tail + answer)
        if together[: len(tail_ids)] == tail_ids:
            return together[len(tail_ids) :]
        # A token spans the prompt's end, which inference can't produce. Some tokenizers put a space before
        # text that stands alone, so look for a lead-in after which the answer reads the same.
        for lead in ("", "\n", self.end_of_turn):
            ids = self._tokenize(lead + answer)[len(self._tokenize(lead)) :]
            if self.decode(tail_ids + ids) == self.decode(together):
                return ids
        raise TemplateMismatch("ends its prompt in the middle of a token")

    def _tokenize(self, text: str) -> list[int]:
        # The template has already placed BOS.
        backend = self._backend
        # Asking it directly saves a third of the time. The wrapper's call turns off any truncation that it came with.
        if backend and not (backend.truncation or backend.padding):
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def _backend(self) -> Any:
        """Returns the Rust tokenizer, unless the tokenizer's class does something of its own on the way there."""
        kind = type(self.tokenizer)
        is_plain = all(getattr(kind, name) is getattr(TokenizersBackend, name) for name in ("encode", "_encode_plus"))
        return self.tokenizer.backend_tokenizer if is_plain and not self.tokenizer.split_special_tokens else None
