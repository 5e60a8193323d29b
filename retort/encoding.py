"""The one encoder: training, generation and scoring all get their token ids here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from retort.errors import InputError, first_line
from retort.example import Example, Message

_PROBE = "Zq7probe"


@dataclass(frozen=True, slots=True)
class Thread:
    """A run of tokens that the model reads from the start. weights[i] is the loss weight of predicting ids[i]."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, slots=True)
class Encoded:
    """An example's tokens: one thread, or several where the template rewrites earlier turns as the chat goes on."""

    id: str
    threads: tuple[Thread, ...]

    @property
    def length(self) -> int:
        return max(map(len, self.threads))

    @property
    def supervised_tokens(self) -> int:
        return sum(int(np.count_nonzero(thread.weights)) for thread in self.threads)


class TemplateMismatch(InputError):
    """The template can't render these messages faithfully."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template {cause}. Choose another with model.template, such as plain.")


class Encoder:
    """Needs no markers in the template: an answer is what rendering it adds to its prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        control = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        control |= set(tokenizer.all_special_tokens)
        self._control = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)")

        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        self._opening, found, closing = self._render_turn(probe)[1].partition(_PROBE)
        end = self._control.search(closing)
        if not found or end is None:
            raise TemplateMismatch("doesn't end an answer with a special token, so the model couldn't learn to stop")
        self.end_of_turn: str = end[0]
        self.end_of_turn_id: int = tokenizer.convert_tokens_to_ids(end[0])

    def holds_control_token(self, example: Example) -> bool:
        """Typed into a row, a token such as <|im_end|> would forge a turn."""
        return any(self._control.search(message["content"]) for message in example.messages)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._tokenize(self._render(messages, for_generation=True))

    def encode(self, example: Example) -> Encoded:
        threads: list[Thread] = []
        for turn, message in enumerate(example.messages):
            if message["role"] == "assistant":
                thread = self._encode_turn(example.messages[: turn + 1])
                if threads and np.array_equal(threads[-1].ids, thread.ids[: len(threads[-1])]):
                    earlier = threads.pop()
                    thread.weights[: len(earlier)] = earlier.weights
                threads.append(thread)
        return Encoded(example.id, tuple(threads))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def visible(self, answer: str) -> str:
        """An answer without what the template puts before every answer, such as Qwen 3's think block."""
        opening = self._opening.split()
        return (answer.rpartition(opening[-1])[2] if opening else answer).strip()

    def _encode_turn(self, messages: Sequence[Message]) -> Thread:
        prompt, rest = self._render_turn(messages)
        answer, end, _ = rest.rpartition(self.end_of_turn)
        if not end:
            raise TemplateMismatch(f"doesn't end this answer with {self.end_of_turn}")
        for message in messages:
            if message["role"] != "assistant" and message["content"].strip() not in prompt:
                raise TemplateMismatch(f"leaves out or alters the {message['role']} message")
        prompt_ids = self._tokenize(prompt)
        ids = np.array(prompt_ids + self._continuation(prompt, prompt_ids, answer + end), dtype=np.int32)
        return Thread(ids, (np.arange(len(ids)) >= len(prompt_ids)).astype(np.float32))

    def _continuation(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        together = self._tokenize(prompt + answer)
        if together[: len(prompt_ids)] == prompt_ids:
            return together[len(prompt_ids) :]
        # A token spans the prompt's end, which inference can't produce. Some tokenizers put a space before
        # text that stands alone, so look for a lead-in after which the answer reads the same.
        for lead in ("", "\n", self.end_of_turn):
            ids = self._tokenize(lead + answer)[len(self._tokenize(lead)) :]
            if self.decode(prompt_ids + ids) == self.decode(together):
                return ids
        raise TemplateMismatch("ends its prompt in the middle of a token")

    def _render_turn(self, messages: Sequence[Message]) -> tuple[str, str]:
        """The prompt of the last message, and the text that this message adds to it."""
        prompt = self._render(messages[:-1], for_generation=True)
        both = self._render(messages, for_generation=False)
        if not both.startswith(prompt):
            raise TemplateMismatch("starts an answer differently in training than at inference")
        return prompt, both[len(prompt) :]

    def _render(self, messages: Sequence[Message], for_generation: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=for_generation)
            )
        except (TemplateError, TypeError) as error:
            raise TemplateMismatch(f"says: {first_line(error).rstrip('.')}") from error

    def _tokenize(self, text: str) -> list[int]:
        # The template has already placed BOS.
        return list(self.tokenizer.encode(text, add_special_tokens=False))
