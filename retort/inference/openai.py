"""Answers from an OpenAI-compatible server."""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from retort.config.schema import ModelSource
from retort.engine.sampling import GREEDY, Sampling
from retort.errors import InputError, RunError, first_line
from retort.example import Example
from retort.inference.completions import (
    Malformed,
    Refusal,
    announce_changes,
    is_openai,
    most_reply_bytes,
    read_completion,
    request_body,
)
from retort.inference.local import Samplings
from retort.io.console import say
from retort.tokenization.replies import Prediction

LOOPBACK = ("localhost", "127.0.0.1", "::1")
RETRIES = 5  # the client backs off between them, and honours Retry-After
MALFORMED_RETRIES = 2
QUOTA_SECONDS = 180  # with no answer to any request, before a rate limit ends the run
QUOTA_PAUSE = 10
GREETING = Example("", [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": ""}])
# A small context may refuse the second limit, and a model that reasons the first.
GREETING_TOKENS = (16, 4096)


class _Unreadable(openai.OpenAIError, Malformed):
    """The client passes on its own kind of error without asking again."""


@dataclass(frozen=True)
class Endpoint:
    """`source.url` is set. The key stays in this object: it is in no config, message or file."""

    source: ModelSource
    key: str | None = field(default=None, repr=False)

    @staticmethod
    def of(source: ModelSource) -> "Endpoint":
        name = source.key_env or ("OPENAI_API_KEY" if is_openai(source) else None)
        if name and not os.environ.get(name, "").strip():
            raise InputError(f"{source.url} needs a key, and the environment variable {name} is not set.")
        if name and not re.fullmatch(r"[!-~]+", os.environ[name].strip()):
            raise InputError(f"The key in {name} has a space, a line break or an invisible character. Copy it again.")
        return Endpoint(source, os.environ[name].strip() if name else None)

    def client(self, limit: int) -> openai.AsyncOpenAI:
        """`limit` is on an answer's tokens, and so bounds the size of a reply."""
        source = self.source
        hooks: dict[str, list[Any]] = {"response": [partial(_read_within, most_reply_bytes(limit), source.timeout)]}
        with _hiding_openai_variables(not is_openai(source)):
            return openai.AsyncOpenAI(
                base_url=source.url,
                api_key=self.key or "none",
                max_retries=RETRIES,
                timeout=openai.Timeout(source.timeout, connect=min(source.timeout, 5)),
                http_client=openai.DefaultAsyncHttpxClient(
                    trust_env=urlsplit(source.url or "").hostname not in LOOPBACK, event_hooks=hooks
                ),
            )

    def describe(self, error: BaseException, example: Example = GREETING) -> str:
        if refusal := _refusal(error):
            return refusal.reason({"messages": example.prompt}, self.key)
        return first_line(error).lower().rstrip(".")

    def failure(self, error: BaseException, example: Example = GREETING) -> InputError | RunError:
        url, status, reason = self.source.url, getattr(error, "status_code", 500), self.describe(error, example)
        if status in (401, 403):
            remedy = "Check the key" if self.key else "Name the variable that holds its key with key_env"
            return InputError(f"{url} refused the request ({reason}). {remedy}.")
        if status < 500 and status not in (408, 429):
            return InputError(f"{url} refused the request ({reason}). Check the URL and the model's settings.")
        return RunError(f"{url} is not answering ({reason}). Run the same command once it is.")


class ServedGenerator:
    """A prompt that fails is that prompt's fault only if the server then answers a greeting. Else the run ends."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._changes: dict[str, Any] = {}  # to requests, as the server's refusals have asked
        self._limited_since: float | None = None
        self._was_limited = False

    def check(self) -> None:
        with self._connected(max(GREETING_TOKENS)) as (portal, client):
            portal.call(self._greet, client, GREETING_TOKENS, GREEDY)

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        waiting = iter(examples)
        flying: set[Future[Prediction]] = set()
        with self._connected(max_new_tokens) as (portal, client):
            try:
                while True:
                    # Topped up only here, so that a kill loses no more than `concurrency` answers.
                    for example in islice(waiting, self.endpoint.source.concurrency - len(flying)):
                        sampling = (samplings or {}).get(example.id, GREEDY)
                        flying.add(portal.start_task_soon(self._answer, client, example, max_new_tokens, sampling))
                    if not flying:
                        return
                    done, flying = wait(flying, return_when=FIRST_COMPLETED)
                    yield from (task.result() for task in sorted(done, key=lambda task: bool(task.exception())))
            finally:
                for task in flying:
                    task.cancel()

    @contextmanager
    def _connected(self, limit: int) -> Iterator[tuple[BlockingPortal, openai.AsyncOpenAI]]:
        """Requests get an event loop in another thread, since the caller may be inside one, as a notebook is."""
        with start_blocking_portal() as portal:
            client = self.endpoint.client(limit)
            try:
                yield portal, client
            finally:
                portal.call(client.close)

    async def _answer(self, client: openai.AsyncOpenAI, example: Example, limit: int, sampling: Sampling) -> Prediction:
        try:
            return await self._ask(client, example, limit, sampling)
        except (openai.APIError, Malformed) as error:
            if (refusal := _refusal(error)) and refusal.status in (401, 404, 429) and not refusal.is_too_large:
                raise self.endpoint.failure(error, example) from None
            # With the same settings, so that one which the server refuses ends the run.
            await self._greet(client.with_options(max_retries=1), [limit], sampling)
            return Prediction.failed(example.id, self.endpoint.describe(error, example))

    async def _greet(self, client: openai.AsyncOpenAI, limits: Sequence[int], sampling: Sampling) -> None:
        for limit in limits:
            try:
                await self._ask(client, GREETING, limit, sampling)
                return
            except (openai.APIError, Malformed) as error:
                if limit == limits[-1] or getattr(error, "status_code", None) not in (400, 422):
                    raise self.endpoint.failure(error) from None

    async def _ask(self, client: openai.AsyncOpenAI, example: Example, limit: int, sampling: Sampling) -> Prediction:
        """A change to the request is kept for later ones only once it has brought an answer."""
        source, changes, malformed = self.endpoint.source, dict(self._changes), 0
        while True:
            body, started = request_body(source, example, limit, sampling, changes), time.perf_counter()
            try:
                answer = read_completion(example.id, await client.post("/chat/completions", body=body, cast_to=str))
            except Malformed:
                if (malformed := malformed + 1) > MALFORMED_RETRIES:
                    raise
            except openai.RateLimitError as error:
                await self._wait_for_quota(error)
            except openai.APIStatusError as error:
                refusal = Refusal.of(error.status_code, error.body)
                if refusal.is_out_of_tokens:
                    return Prediction(example.id, "", stopped=False, tokens=limit)
                if not (asked_for := refusal.changes(body, source)):
                    raise
                changes |= asked_for
            else:
                announce_changes(source, changes, self._changes)
                self._changes, self._limited_since = self._changes | changes, None
                return replace(answer, seconds=time.perf_counter() - started)

    async def _wait_for_quota(self, error: openai.RateLimitError) -> None:
        self._limited_since = self._limited_since or time.monotonic()
        is_hopeless = error.code == "insufficient_quota" or Refusal.of(429, error.body).is_too_large
        if is_hopeless or time.monotonic() - self._limited_since > QUOTA_SECONDS:
            raise error
        if not self._was_limited:
            say("server", f"{self.endpoint.source.url} is limiting the rate of requests. Waiting for it.", "yellow")
        self._was_limited = True
        await asyncio.sleep(QUOTA_PAUSE * random.uniform(0.5, 1))


def only_model(endpoint: Endpoint) -> str:
    """The name of the one model that a server offers."""

    async def names() -> list[str]:
        async with endpoint.client(max(GREETING_TOKENS)) as client:
            return [str(model["id"]) for model in json.loads(await client.get("/models", cast_to=str))["data"]]

    try:
        with start_blocking_portal() as portal:
            served = portal.call(names)
    except openai.APIError as error:
        raise endpoint.failure(error) from None
    except (ValueError, LookupError, TypeError, RecursionError, Malformed):
        served = []
    if len(served) != 1:
        offered = f" It offers: {', '.join(served[:20])}." if served else ""
        raise InputError(f"Name the model to ask at {endpoint.source.url}, with model beside url.{offered}")
    return served[0]


def _refusal(error: BaseException) -> Refusal | None:
    if isinstance(error, openai.APIStatusError):
        return Refusal.of(error.status_code, error.body)
    return next((argument for argument in error.args if isinstance(argument, Refusal)), None)


async def _read_within(most_bytes: int, seconds: float, response: Any) -> None:
    """Reads a reply's body before the client does, which would take one of any size and for any time."""
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > most_bytes:
                    raise _Unreadable("the reply is too large")
    except TimeoutError:
        raise _Unreadable("the reply didn't end in time") from None
    response._content = bytes(body)  # where the response keeps what it has read


@contextmanager
def _hiding_openai_variables(hide: bool) -> Iterator[None]:
    """The client would send OpenAI's organisation, project and custom headers to any server."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if hide and name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
