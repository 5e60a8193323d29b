"""Answers from an OpenAI-compatible server."""

import asyncio
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import openai

from retort.config import LIMIT_KEYS, ModelSource
from retort.engine.sampling import GREEDY, Sampling
from retort.errors import InputError, RunError, first_line
from retort.example import Example, Message, with_call_ids
from retort.generation import Samplings
from retort.reasoning import split_reasoning
from retort.replies import Prediction, calls_of

OPENAI_HOST = "api.openai.com"
LOOPBACK = ("localhost", "127.0.0.1", "::1")
RETRIES = 5  # the client backs off between them, and honours Retry-After
MALFORMED_RETRIES = 2
GREETING = Example("", [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": ""}])
GREETING_TOKENS = 16


class _Malformed(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    """`source.url` is set. The key stays in this object: it is in no config, message or file."""

    source: ModelSource
    key: str | None = field(default=None, repr=False)

    @staticmethod
    def of(source: ModelSource) -> "Endpoint":
        endpoint = Endpoint(source)
        name = source.key_env or ("OPENAI_API_KEY" if endpoint.is_openai else None)
        if name and not os.environ.get(name, "").strip():
            raise InputError(f"{source.url} needs a key, and the environment variable {name} is not set.")
        if name and not re.fullmatch(r"[!-~]+", os.environ[name].strip()):
            raise InputError(f"The key in {name} has a space, a line break or an invisible character. Copy it again.")
        return replace(endpoint, key=os.environ[name].strip()) if name else endpoint

    @property
    def host(self) -> str:
        return urlsplit(self.source.url or "").hostname or ""

    @property
    def is_openai(self) -> bool:
        return self.host == OPENAI_HOST and str(self.source.url).startswith("https:")

    def client(self) -> openai.AsyncOpenAI:
        with _hiding_openai_variables(not self.is_openai):
            return openai.AsyncOpenAI(
                base_url=self.source.url,
                api_key=self.key or "none",
                max_retries=RETRIES,
                timeout=openai.Timeout(self.source.timeout, connect=min(self.source.timeout, 5)),
                http_client=openai.DefaultAsyncHttpxClient(trust_env=self.host not in LOOPBACK),
            )

    def describe(self, error: BaseException) -> str:
        body = getattr(error, "body", None)
        said = body.get("message") if isinstance(body, dict) else None
        text = (
            f"HTTP {error.status_code}: {said or ''}" if isinstance(error, openai.APIStatusError) else first_line(error)
        )
        return (text.replace(self.key, "***") if self.key else text)[:300].rstrip(": .")

    def failure(self, error: BaseException) -> InputError | RunError:
        url, status = self.source.url, getattr(error, "status_code", 500)
        if status in (401, 403):  # the body of these quotes part of the key
            remedy = "Check the key" if self.key else "Name the variable that holds its key with key_env"
            return InputError(f"{url} refused the request (HTTP {status}). {remedy}.")
        if status < 500 and status not in (408, 429):
            return InputError(
                f"{url} refused the request ({self.describe(error)}). Check the URL and the model's name."
            )
        return RunError(f"{url} is not answering ({self.describe(error)}). Run the same command once it is.")


class ServedGenerator:
    """A prompt that fails is that prompt's fault only if the server then answers a greeting. Else the run ends."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def check(self) -> None:
        for prediction in self.generate([GREETING], GREETING_TOKENS):
            assert prediction.error is None  # a failed greeting has raised

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        waiting = iter(examples)
        flying: set[asyncio.Task[Prediction]] = set()
        with asyncio.Runner() as runner:
            client = self.endpoint.client()
            try:
                while True:
                    # Topped up only here, so that a kill loses no more than `concurrency` answers.
                    for example in islice(waiting, self.endpoint.source.concurrency - len(flying)):
                        body = request_body(
                            self.endpoint, example, max_new_tokens, (samplings or {}).get(example.id, GREEDY)
                        )
                        flying.add(runner.get_loop().create_task(self._answer(client, example, body)))
                    if not flying:
                        return
                    done, flying = runner.run(asyncio.wait(flying, return_when=asyncio.FIRST_COMPLETED))
                    yield from (task.result() for task in sorted(done, key=lambda task: bool(task.exception())))
            finally:
                runner.run(_close(client, flying))

    async def _answer(self, client: openai.AsyncOpenAI, example: Example, body: dict[str, Any]) -> Prediction:
        try:
            return await self._ask(client, example, body)
        except (openai.APIError, _Malformed) as error:
            if example is GREETING or getattr(error, "status_code", None) in (401, 404, 429):
                raise self.endpoint.failure(error) from None
            await self._answer(
                client.with_options(max_retries=1), GREETING, request_body(self.endpoint, GREETING, GREETING_TOKENS)
            )
            status = getattr(error, "status_code", None)  # its message might quote the row
            return Prediction.failed(example.id, f"HTTP {status}" if status else self.endpoint.describe(error).lower())

    async def _ask(self, client: openai.AsyncOpenAI, example: Example, body: dict[str, Any]) -> Prediction:
        for _ in range(MALFORMED_RETRIES + 1):
            started = time.perf_counter()
            reply = await client.post("/chat/completions", body=body, cast_to=str)
            try:
                return replace(read_completion(example.id, json.loads(reply)), seconds=time.perf_counter() - started)
            except (ValueError, LookupError, TypeError, AttributeError):
                continue
        raise _Malformed("the reply is not a chat completion")


def only_model(endpoint: Endpoint) -> str:
    """The name of the one model that a server offers."""

    async def names() -> list[str]:
        async with endpoint.client() as client:
            return [model["id"] for model in json.loads(await client.get("/models", cast_to=str))["data"]]

    try:
        served = asyncio.run(names())
    except openai.APIError as error:
        raise endpoint.failure(error) from None
    except (ValueError, LookupError, TypeError):
        served = []
    if len(served) != 1:
        offered = f" It offers: {', '.join(served[:20])}." if served else ""
        raise InputError(f"Name the model to ask at {endpoint.source.url}, with model beside url.{offered}")
    return served[0]


def request_body(endpoint: Endpoint, example: Example, limit: int, sampling: Sampling = GREEDY) -> dict[str, Any]:
    # OpenAI's newer models take only the new name of the limit, and many other servers only the old one.
    limit_key = "max_completion_tokens" if endpoint.is_openai else "max_tokens"
    body = {
        "model": endpoint.source.model,
        **chat_fields(example),
        limit_key: limit,
        "temperature": sampling.temperature,
    }
    body |= {"top_p": sampling.top_p, "seed": sampling.seed} if sampling.temperature else {}
    request = endpoint.source.request_fields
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


def read_completion(id: str, reply: dict[str, Any]) -> Prediction:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message, ending = choice["message"], choice["finish_reason"]
    if ending not in ("stop", "tool_calls", "length", "content_filter", "eos", "eos_token", "stop_sequence"):
        raise ValueError(ending)
    tokens, prompt_tokens = (usage.get(key) and int(usage[key]) for key in ("completion_tokens", "prompt_tokens"))
    if ending == "content_filter":  # billed all the same
        return replace(
            Prediction.failed(id, "the server's content filter"), tokens=tokens or 0, prompt_tokens=prompt_tokens
        )
    inline, text = split_reasoning((message.get("content") or message.get("refusal") or "").encode().decode())
    reasoning = (message.get("reasoning_content") or message.get("reasoning") or inline).strip()
    answer = Prediction(id, text, ending != "length", tokens, calls_of(message), reasoning, prompt_tokens=prompt_tokens)
    return replace(answer, flagged_as_refusal=bool(message.get("refusal")))


async def _close(client: openai.AsyncOpenAI, flying: set[asyncio.Task[Prediction]]) -> None:
    for task in flying:
        task.cancel()
    await asyncio.gather(*flying, return_exceptions=True)
    await client.close()


@contextmanager
def _hiding_openai_variables(hide: bool) -> Iterator[None]:
    """The client would send OpenAI's organisation, project and custom headers to any server."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if hide and name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
