"""Rendering a conversation as text: the prompt that inference sends, and what the model should write after it."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from retort.errors import InputError, first_line
from retort.example import Example, Message, with_call_ids
from retort.reasoning import KNOWN_TAGS, THINK, ThinkTags, split_reasoning
from retort.tokenization.chat_template import with_arguments

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one or more of them
THINKING_SWITCHES = ("enable_thinking", "thinking")
LONGEST_PREFILL = 100  # characters

_ASKED, _THOUGHT, _ANSWER = "Zq7asked", "Zq7thought", "Zq7answer"
_USER = {"role": "user", "content": _ASKED}
_PROBE = Example("", [_USER, {"role": "assistant", "content": _ANSWER}])
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"word": "yes", "count": 2}}}
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}, "count": {"type": "integer"}}}
CALL_PROBE = Example(
    "",
    [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}],
    [{"type": "function", "function": {"name": "probe", "description": "", "parameters": _SCHEMA}}],
)


class TemplateMismatch(InputError):
    """The template can't render these messages faithfully."""

    def __init__(self, cause: str, example: Example = _PROBE, remedy: str = "") -> None:
        """In `remedy`, {model} and {data} stand for the sections that hold the keys."""
        super().__init__(cause)
        has_tools = example.tools or any(message.get("tool_calls") for message in example.messages)
        self.cause = cause
        self.remedy = remedy or "Choose another with {model}template, such as " + ("chatml" if has_tools else "plain")

    def __str__(self) -> str:
        return self.message()

    def message(self, model: str = "model.", data: str = "data.") -> str:
        return f"the chat template {self.cause}. {self.remedy.format(model=model, data=data)}."


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str
    answer: str
    end: str  # the token that ends the answer


class Renderer:
    """Learns a template's habits from probes, so it needs no markers in the template and no list of models.

    A template that can't be trained on can still be asked: only `turn` refuses it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self.control_tokens = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._control = any_of(self.control_tokens)

        self._takes_system = self._takes_calls = True
        self._takes_parts = self._needs_short_ids = self._has_other_tags = False
        if _ASKED not in self._try_render(_PROBE.prompt):  # some multimodal templates take only lists of parts
            self._takes_parts = True
            self._takes_parts = _ASKED in self._try_render(_PROBE.prompt)
        self.prompt(_PROBE)
        self._takes_system = bool(self._try_render([{"role": "system", "content": _ASKED}, _USER]))
        self._takes_calls = bool(self._try_render(CALL_PROBE.messages))
        long_id = CALL_PROBE.answer | {"tool_calls": [_CALL | {"id": "call_0123456789"}]}
        self._needs_short_ids = self._takes_calls and not self._try_render([_USER, long_id])

        self._named_tags = next((tags for tags in KNOWN_TAGS if tags.appear_in(tokenizer.chat_template)), None)
        tags = self._named_tags or THINK
        opening, closing = re.escape(tags.opening.strip()), re.escape(tags.closing.strip())
        self._prefill = re.compile(rf"(?:{opening}\s*)?(?:(?P<closed>{closing})\s*)?\Z")
        self._empty_block = re.compile(rf"\A\s*(?:{opening})?\s*{closing}\s*")

        self._own_tags: ThinkTags | None = None  # where the template itself renders a message's reasoning
        self._before_answer = self._after_answer = ""
        self.end_of_turn: str | None = None
        self._ends_with_next_turn = False
        with suppress(TemplateMismatch):
            self._learn_layout()
        self._tags = self._own_tags or self._named_tags or THINK
        self._has_other_tags = THINK.closing.strip() not in self._tags.closing

    @property
    def stop_tokens(self) -> list[str]:
        """The token that ends an answer, and the one that hands over to a tool."""
        with suppress(TemplateMismatch):
            return [self.turn(_PROBE).end, self.turn(CALL_PROBE).end]
        return [self.end_of_turn] if self.end_of_turn else []

    def prompt(self, example: Example) -> str:
        return self._render(example, for_generation=True)

    def turn(self, example: Example) -> Turn:
        """Renders the last message as what follows its inference prompt."""
        prompt, last = self.prompt(example), self.with_reasoning_apart(example.answer)
        reasoning = last.get("reasoning_content", "").strip()
        prefill = self._prefill_of(prompt)
        if reasoning and prefill["closed"]:
            cause = "closes the think block in its prompt, so the model can't write this row's reasoning"
            raise TemplateMismatch(cause, example, self._how_to_think(example))
        text = self._message_text(example, prompt, last | {"reasoning_content": _THOUGHT} if reasoning else last)
        if not text.startswith(prefill[0]) or (reasoning and _THOUGHT not in text):
            text = self._with_think_block(text, prefill, bool(reasoning))
        answer, end = self._cut_at_end(text[len(prefill[0]) :], example)
        return Turn(prompt, answer.replace(_THOUGHT, reasoning), end)

    def with_reasoning_apart(self, message: Message) -> Message:
        """Moves a think block out of an answer's text, if the template or the message has its own place for one."""
        if message["role"] != "assistant" or not (self._own_tags or self._named_tags or "reasoning_content" in message):
            return message
        reasoning, answer = (self._named_tags or THINK).split(message["content"]) or split_reasoning(message["content"])
        if answer == message["content"].strip():
            return message
        reasoning = "\n\n".join(filter(None, dict.fromkeys([message.get("reasoning_content", "").strip(), reasoning])))
        return message | {"content": answer, "reasoning_content": reasoning}

    def split_reply(self, example: Example, reply: str, stopped: bool = True) -> tuple[str, str]:
        """Returns the reasoning and the answer in what a model wrote, without the template's markup."""
        prefill = self._prefill_of(self.prompt(example)) if self._named_tags else None
        if prefill and prefill[0] and not prefill["closed"] and (self._tags.closing.strip() in reply or not stopped):
            reply = self._tags.opening + reply
        reasoning, answer = self._tags.split(reply) or split_reasoning(reply)
        answer = answer.removeprefix(self._before_answer.strip()).removesuffix(self._after_answer.strip())
        return reasoning, answer.strip()

    def _learn_layout(self) -> None:
        prompt = self.prompt(_PROBE)
        plain = self._message_text(_PROBE, prompt, _PROBE.answer)
        self._before_answer, _, after = self._empty_block.sub("", plain).partition(_ANSWER)
        reasoned = self._message_text(_PROBE, prompt, _PROBE.answer | {"reasoning_content": _THOUGHT})
        if around := re.match(rf"(.*\S.*){_THOUGHT}(.*\S.*){_ANSWER}", reasoned, re.DOTALL):
            self._own_tags = ThinkTags(*around.groups())

        # A token that also ends the reasoning would stop the model before its answer.
        inner = self._own_tags.closing if self._own_tags else ""
        ends = [token for token in self._control.findall(after) if token not in inner]
        ends = ends or any_of(set(self.tokenizer.get_added_vocab())).findall(after.strip())
        if ends := [token for token in ends if token.strip()]:
            self.end_of_turn, self._after_answer = ends[0], after.partition(ends[0])[0]
        elif not after.strip():  # GLM's models stop by opening the next turn
            following = self._try_render([*_PROBE.messages, _USER]).partition(_ANSWER)[2].lstrip()
            if opener := self._control.match(following):
                self.end_of_turn, self._ends_with_next_turn = opener[0], True
        self.control_tokens |= {self.end_of_turn} if self.end_of_turn else set()

    def _prefill_of(self, prompt: str) -> re.Match[str]:
        """Finds the think tags that the prompt ends with. The match is empty where it has none."""
        found = self._prefill.search(prompt[-LONGEST_PREFILL:])
        assert found
        return found

    def _message_text(self, example: Example, prompt: str, last: Message) -> str:
        """Returns what the template writes for `last` after the turn's header, the prefill included."""
        # Mistral moves the system prompt once a turn is answered. The answer itself reads the same in any chat.
        for is_alone in (False, True):
            chat = replace(example, messages=[*([_USER] if is_alone else example.prompt), last])
            sent = self.prompt(chat) if is_alone else prompt
            header = sent.removesuffix(self._prefill_of(sent)[0])
            if (whole := self._render(chat, for_generation=False)).startswith(header):
                return whole[len(header) :]
        raise TemplateMismatch("starts an answer differently in training than at inference", example)

    def _with_think_block(self, text: str, prefill: re.Match[str], has_reasoning: bool) -> str:
        """Writes the think block that the template leaves out of a finished turn, or writes unlike its prompt."""
        answer, thought = self._empty_block.sub("", text), _THOUGHT * has_reasoning
        if _THOUGHT in text:
            answer = text.partition(self._tags.closing.strip())[2].lstrip()
        if prefill["closed"]:
            return prefill[0] + answer
        if prefill[0]:
            return prefill[0] + thought + self._tags.closing + answer
        if self._own_tags and not self._named_tags:  # a channel can't be pieced together; the omission is reported
            return text
        indent = answer[: len(answer) - len(answer.lstrip())]
        return indent + self._tags.opening + thought + self._tags.closing + answer.lstrip()

    def _cut_at_end(self, text: str, example: Example) -> tuple[str, str]:
        end, has_calls = self.end_of_turn, bool(example.answer.get("tool_calls"))
        if end is None:
            raise TemplateMismatch("doesn't end an answer with a special token, so the model couldn't learn to stop")
        if self._ends_with_next_turn:
            return text, (self._tool_turn_opener() if has_calls else None) or end
        if end not in text and has_calls:  # some templates hand over with another token
            end = (self._control.findall(text) or [end])[-1]
        if end not in text:
            raise TemplateMismatch(f"doesn't end this answer with {end}", example)
        return text.rpartition(end)[0], end

    def _tool_turn_opener(self) -> str | None:
        result = {"role": "tool", "content": _ASKED, "tool_call_id": _CALL["id"]}
        called, answered = (self._try_render([*CALL_PROBE.messages, *more]) for more in ([], [result]))
        opener = self._control.match(answered.removeprefix(called).lstrip()) if answered.startswith(called) else None
        return opener[0] if opener else None

    def _how_to_think(self, example: Example) -> str:
        drop = "{data}reasoning=remove to train on the answers alone"
        for switch in THINKING_SWITCHES:
            template = with_arguments(self.tokenizer.chat_template, {switch: True})
            if not self._prefill_of(self._render(example, for_generation=True, template=template))["closed"]:
                return f"Set {{model}}template_args.{switch}=true, or {drop}"
        return f"Set {drop}"

    def _try_render(self, messages: list[Message]) -> str:
        with suppress(TemplateMismatch):
            return self._render(Example("", messages), for_generation=False)
        return ""

    def _render(self, example: Example, for_generation: bool, template: str | None = None) -> str:
        messages = example.prompt if for_generation else example.messages
        messages = list(map(self._as_template_reads, _with_short_ids(messages) if self._needs_short_ids else messages))
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, example.tools, chat_template=template, tokenize=False, add_generation_prompt=for_generation
            )
        except (TemplateError, TypeError) as error:
            cause = f"says: {first_line(error).rstrip('.')}"
            if not self._takes_system and any(message["role"] == "system" for message in messages):
                cause = f"takes no system message, and {cause}"
            elif not self._takes_calls and any(message.get("tool_calls") for message in messages):
                cause = f"can't render tools, and {cause}"
            raise TemplateMismatch(cause, example) from error
        return text

    def _as_template_reads(self, message: Message) -> Message:
        if self._has_other_tags:  # this model never wrote the <think> block of an earlier answer
            message = self.with_reasoning_apart(message)
        if reasoning := message.get("reasoning_content"):
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._takes_parts else message


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits. Servers keep the end of a longer one."""

    def short(id: object) -> str:
        return re.sub(r"[^A-Za-z0-9]", "", str(id))[-9:].rjust(9, "0")

    found = [dict(message) for message in with_call_ids(messages)]
    for message in found:
        if "tool_call_id" in message:
            message["tool_call_id"] = short(message["tool_call_id"])
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": short(call["id"])} for call in message["tool_calls"]]
    return found


def any_of(tokens: set[str]) -> re.Pattern[str]:
    """Compiles a pattern that finds any of these tokens, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
