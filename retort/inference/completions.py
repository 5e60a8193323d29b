"""OpenAI's chat completions format: requests, replies and refusals, for a live server and for Batch files."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import from_json

from retort.config.schema import LIMIT_KEYS, ModelSource, PrivacyConfig
from retort.engine.sampling import GREEDY, Sampling
from retort.example import Example, Message, strings, with_call_ids
from retort.io.console import say
from retort.privacy.outgoing import shareable
from retort.privacy.scrub import Scrubber
from retort.reasoning import split_reasoning
from retort.tokenization.replies import Prediction, calls_of

OPENAI_HOST = "api.openai.com"
STOPPED = ("stop", "tool_calls", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use")
CUT_OFF = ("length", "max_tokens", "model_length")
MOST_TOKENS = 10**8
REASON_CHARACTERS = 300
QUOTE_CHARACTERS = 16  # a run this long that a refusal shares with the prompt is a quote
_OUT_OF_TOKENS = re.compile(r"(?i)could not finish the message|output limit was reached")


class Malformed(Exception):
    """The reply is not a chat completion that can be used. Its argument is why, or the server's Refusal."""


@dataclass(frozen=True)
class Refusal:
    """A reply with an error. Its status is 0 where a Batch file gives none."""

    status: int
    message: str

    @staticmethod
    def of(status: int, body: Any) -> "Refusal":
        """Finds the message wherever OpenAI, vLLM, Ollama, FastAPI and Gemini put it."""
        for _ in range(4):
            if isinstance(body, list) and body:
                body = body[0]
            elif isinstance(body, dict):
                place = f"{body['loc']}: " if "loc" in body else ""
                body = next(filter(None, map(body.get, ("message", "error", "detail", "msg"))), "")
                body = place + body if isinstance(body, str) else body
        text = re.sub(r"<[^<>]*>", " ", body[:4000]) if isinstance(body, str) and body.startswith("<") else body
        return Refusal(status, " ".join(text[:4000].split()) if isinstance(text, str) else "")

    @property
    def is_out_of_tokens(self) -> bool:
        """OpenAI refuses a request whose reasoning used up the token limit, where others cut the answer off."""
        return self.status == 400 and bool(_OUT_OF_TOKENS.search(self.message))

    @property
    def is_too_large(self) -> bool:
        """A request that is larger than a minute's whole quota would never be let through."""
        return self.status == 429 and "request too large" in self.message.lower()

    def changes(self, body: Mapping[str, Any], source: ModelSource) -> dict[str, Any]:
        """Returns the fields to change so that the server takes `body`. What `request` sets is never changed."""
        named = set(re.findall(r"\w+", self.reason(body).lower())) if self.status in (400, 422) else set()
        found: dict[str, Any] = {key: None for key in ("temperature", "seed") if key in named and key in body}
        if "max_tokens" in body and named >= {*LIMIT_KEYS, "supported"}:
            found |= {"max_tokens": None, "max_completion_tokens": "limit"}
        if "tools" in body and "reasoning_effort" not in body and named >= {"tools", "reasoning_effort", "none"}:
            found["reasoning_effort"] = "none"
        return {key: value for key, value in found.items() if key not in source.request}

    def reason(self, body: Mapping[str, Any], key: str | None = None) -> str:
        """Returns the status and the message, without the key, private data, or what it quotes of the prompt."""
        text = self.message
        for part in (key, key[:7], key[-4:]) if key else ():  # servers quote a key's two ends
            text = " ".join("***" if part in word else word for word in text.split())
        text = shareable(text, Scrubber(PrivacyConfig(), "cpu"))[:REASON_CHARACTERS]
        said = [" ".join(text.split()) for m in body.get("messages", ()) for text in strings(m.get("content"))]
        return f"{f'HTTP {self.status}' if self.status else 'failed'}: {_without_quotes(text, said)}".rstrip(": .")


def _without_quotes(text: str, said: list[str]) -> str:
    prompt, is_quoted = "\n".join(said), [False] * len(text)
    for start in range(len(text) - QUOTE_CHARACTERS + 1):
        if text[start : start + QUOTE_CHARACTERS] in prompt:
            is_quoted[start : start + QUOTE_CHARACTERS] = [True] * QUOTE_CHARACTERS
    text = "".join("…" if hidden else character for character, hidden in zip(text, is_quoted, strict=True))
    for short in (each for each in said if " " in each and len(each) < QUOTE_CHARACTERS):
        text = text.replace(short, "…")
    return re.sub("…+", "…", text)


def announce_changes(source: ModelSource, changes: dict[str, Any], known: dict[str, Any]) -> None:
    """Names each new change that can alter the answers."""
    notes = {
        "temperature": "refuses a temperature, so it samples at its own default",
        "reasoning_effort": "takes tools only with reasoning_effort none, so it answers without reasoning",
    }
    for key in notes.keys() & changes.keys() - known.keys():
        say("server", f"{source.model} {notes[key]}.", "yellow")


def is_openai(source: ModelSource) -> bool:
    address = urlsplit(source.url or "")
    return address.hostname == OPENAI_HOST and address.scheme == "https"


def request_body(
    source: ModelSource,
    example: Example,
    limit: int,
    sampling: Sampling = GREEDY,
    changes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`changes` are those that the server has asked for, in the form of `source.request`."""
    # OpenAI's newer models take only the new name of the limit, and many other servers only the old one.
    limit_key = "max_completion_tokens" if is_openai(source) else "max_tokens"
    body = {"model": source.model, **chat_fields(example), limit_key: limit, "temperature": sampling.temperature}
    if sampling.temperature:
        body |= {"top_p": sampling.top_p if sampling.top_p < 1 else None, "seed": sampling.seed}
    request = dict(changes or {}) | source.request_fields
    renamed = {key: limit for key in LIMIT_KEYS if request.get(key)}
    body |= request | ({limit_key: None} | renamed if renamed else {})
    return {key: value for key, value in body.items() if value is not None}


def chat_fields(example: Example) -> dict[str, Any]:
    """The prompt in OpenAI's form, where each call has an id that its result repeats."""
    messages: list[Message] = []
    for given in with_call_ids(example.prompt):
        message: Message = {key: given[key] for key in ("role", "content", "name") if key in given}
        for call in given.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call["id"], "type": "function", "function": function})
        if given["role"] == "tool":
            message["tool_call_id"] = given["tool_call_id"]
        messages.append(message)
    return {"messages": messages} | ({"tools": example.tools} if example.tools else {})


def most_reply_bytes(limit: int) -> int:
    """Leaves room for each token's log-probabilities, which `request` may ask for."""
    return 2**20 + 2**11 * limit


def read_completion(id: str, reply: str | bytes) -> Prediction:
    """Raises Malformed. The parser refuses NaN, half a surrogate pair, and nesting past 200 levels."""
    try:
        return _prediction(id, from_json(reply, allow_inf_nan=False))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise Malformed("the reply is not a chat completion") from None


def _prediction(id: str, reply: dict[str, Any]) -> Prediction:
    if reply.get("error") and not reply.get("choices"):  # as gateways report a provider's failure
        raise Malformed(Refusal.of(200, reply))
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message, ending = choice["message"], str(choice["finish_reason"]).lower()
    tokens, prompt_tokens = (_count(usage.get(key)) for key in ("completion_tokens", "prompt_tokens"))
    if ending not in (*STOPPED, *CUT_OFF, "content_filter"):
        raise Malformed("the reply's finish_reason doesn't say whether the answer is whole")
    if ending == "content_filter":  # billed all the same
        return replace(
            Prediction.failed(id, "the server's content filter"), tokens=tokens or 0, prompt_tokens=prompt_tokens
        )
    content = message.get("content")
    refusal = message.get("refusal") or _text(content, "refusal")
    inline, text = split_reasoning(_text(content, "text") or refusal)
    apart = _text(message.get("reasoning_content") or message.get("reasoning"), "text")
    reasoning = (apart or _text(content, "thinking") or _text(content, "reasoning") or inline).strip()
    answer = Prediction(id, text, ending in STOPPED, tokens, calls_of(message), reasoning, prompt_tokens=prompt_tokens)
    return replace(answer, flagged_as_refusal=bool(refusal), confidence=_confidence(choice) if answer.stopped else None)


def _confidence(choice: dict[str, Any]) -> float | None:
    """Returns the probability of the whole answer, if the server gave its tokens' in OpenAI's form."""
    with suppress(LookupError, TypeError):
        if tokens := choice["logprobs"]["content"]:
            return math.exp(min(0, sum(token["logprob"] for token in tokens)))
    return None


def _count(value: Any) -> int | None:
    """Some servers give -1 for a count that they don't know."""
    if value is not None and int(value) > MOST_TOKENS:
        raise ValueError(value)
    return None if value is None or int(value) < 0 else int(value)


def _text(content: Any, kind: str) -> str:
    """Joins the parts of one kind. Content that is a string is all text."""
    if content is None or isinstance(content, str):
        return content or "" if kind == "text" else ""
    if not isinstance(content, list):
        raise TypeError(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    chosen = [part for part in parts if part.get("type", "text").removeprefix("output_") == kind]
    return "".join(_text(part.get(kind) or part.get("text"), "text") for part in chosen)
