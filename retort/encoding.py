"""The one encoder: training, generation and scoring all get their token ids here."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from retort.errors import InputError, first_line
from retort.example import Example, strings

_PROBE = "Zq7probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """A run of tokens that the model reads from the start. weights[i] is the loss weight of predicting ids[i]."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    scale: float = 1  # of all its weights; at 0 its predictions are made, for a loss term to use, and not trained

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

    @property
    def length(self) -> int:
        return max(map(len, self.sequences))

    @property
    def supervised_tokens(self) -> int:
        return sum(sequence.supervised_tokens for sequence in self.sequences)

    def scaled(self, scale: float) -> "Encoded":
        return Encoded(self.id, tuple(replace(sequence, scale=scale) for sequence in self.sequences))


class TemplateMismatch(InputError):
    """The template can't render these messages faithfully."""

    def __init__(self, cause: str, remedy: str = "Choose another with model.template, such as plain") -> None:
        super().__init__(f"the chat template {cause}. {remedy}.")


class Encoder:
    """Needs no markers in the template: an answer is what rendering it adds to its prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        control = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        control |= set(tokenizer.all_special_tokens)
        self._control = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)")

        probe = Example("", [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}])
        self._opening, found, closing = self._render_turn(probe)[1].partition(_PROBE)
        end = self._control.search(closing)
        if not found or end is None:
            raise TemplateMismatch("doesn't end an answer with a special token, so the model couldn't learn to stop")
        self.end_of_turn: str = end[0]
        self.end_of_turn_id: int = tokenizer.convert_tokens_to_ids(end[0])
        try:
            self._renders_tools = _PROBE in self._render(replace(probe, tools=[_PROBE_TOOL]), for_generation=True)
        except TemplateMismatch:
            self._renders_tools = False

    def holds_control_token(self, example: Example) -> bool:
        """Typed into a row, a token such as <|im_end|> would forge a turn."""
        return any(self._control.search(text) for text in strings([example.messages, example.tools]))

    def prompt_text(self, example: Example) -> str:
        return self._render(example, for_generation=True)

    def prompt_ids(self, example: Example) -> list[int]:
        return self._tokenize(self.prompt_text(example))

    def answer_text(self, example: Example) -> str:
        """The last answer as the template writes it, with the token that ends it."""
        return "".join(self._split_turn(example)[1:])

    def encode(self, example: Example) -> Encoded:
        sequences: list[TokenSequence] = []
        for sequence in map(self.encode_last_turn, example.turns()):
            if sequences and np.array_equal(sequences[-1].ids, sequence.ids[: len(sequences[-1])]):
                earlier = sequences.pop()
                sequence.weights[: len(earlier)] = earlier.weights
            sequences.append(sequence)
        return Encoded(example.id, tuple(sequences))

    def encode_last_turn(self, example: Example) -> TokenSequence:
        prompt, answer, end = self._split_turn(example)
        self._refuse_omissions(example, prompt, answer)
        prompt_ids = self._tokenize(prompt)
        ids = np.array(prompt_ids + self._continuation(prompt, answer + end), dtype=np.int32)
        return TokenSequence(ids, (np.arange(len(ids)) >= len(prompt_ids)).astype(np.float32))

    def reference(self, example: Example) -> str:
        """The last answer as the model should write it, tool calls included."""
        return self.visible(self._split_turn(example)[1])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def visible(self, answer: str) -> str:
        """An answer without what the template puts before every answer, such as Qwen 3's think block."""
        opening = self._opening.split()
        return (answer.rpartition(opening[-1])[2] if opening else answer).strip()

    def _split_turn(self, example: Example) -> tuple[str, str, str]:
        """The prompt, the answer, and the token that ends it."""
        prompt, rest = self._render_turn(example)
        end = self.end_of_turn
        if end not in rest and example.messages[-1].get("tool_calls"):  # some templates hand over with another token
            end = (self._control.findall(rest) or [end])[-1]
        if end not in rest:
            raise TemplateMismatch(f"doesn't end this answer with {end}")
        return prompt, rest.rpartition(end)[0], end

    def _refuse_omissions(self, example: Example, prompt: str, answer: str) -> None:
        last = example.messages[-1]
        calls_shown = all(call["function"]["name"] in answer for call in last.get("tool_calls", ()))
        if not calls_shown or (example.tools and not self._renders_tools):
            raise TemplateMismatch("can't render tools", "Use a model whose template does, or a Jinja file that does")
        # Earlier answers are the template's to shorten.
        given = [(m["role"], m["content"].strip(), prompt) for m in example.prompt if m["role"] != "assistant"]
        for role, text, rendered in [*given, ("assistant", self.visible(last["content"]), answer)]:
            if text not in rendered and json.dumps(text, ensure_ascii=False)[1:-1] not in rendered:
                raise TemplateMismatch(f"leaves out or alters the {role} message")

    def _continuation(self, prompt: str, answer: str) -> list[int]:
        # Tokenizers cut at special tokens first, so only the text since the last one can affect the answer.
        tail = prompt[max((token.start() for token in self._control.finditer(prompt)), default=0) :]
        tail_ids, together = self._tokenize(tail), self._tokenize(tail + answer)
        if together[: len(tail_ids)] == tail_ids:
            return together[len(tail_ids) :]
        # A token spans the prompt's end, which inference can't produce. Some tokenizers put a space before
        # text that stands alone, so look for a lead-in after which the answer reads the same.
        for lead in ("", "\n", self.end_of_turn):
            ids = self._tokenize(lead + answer)[len(self._tokenize(lead)) :]
            if self.decode(tail_ids + ids) == self.decode(together):
                return ids
        raise TemplateMismatch("ends its prompt in the middle of a token")

    def _render_turn(self, example: Example) -> tuple[str, str]:
        """The prompt of the last message, and the text that this message adds to it."""
        prompt = self._render(example, for_generation=True)
        both = self._render(example, for_generation=False)
        if not both.startswith(prompt):
            raise TemplateMismatch("starts an answer differently in training than at inference")
        return prompt, both[len(prompt) :]

    def _render(self, example: Example, for_generation: bool) -> str:
        messages = example.prompt if for_generation else example.messages
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=example.tools, tokenize=False, add_generation_prompt=for_generation
            )
        except (TemplateError, TypeError) as error:
            raise TemplateMismatch(f"says: {first_line(error).rstrip('.')}") from error
        return text

    def _tokenize(self, text: str) -> list[int]:
        # The template has already placed BOS.
        return list(self.tokenizer.encode(text, add_special_tokens=False))
