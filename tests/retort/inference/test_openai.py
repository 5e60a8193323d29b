import asyncio
import gzip
import json
import re
import threading
import time
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest
from openai.types.shared import chat_model

from retort.config.compose import compose
from retort.config.schema import ModelSource
from retort.engine.sampling import Sampling
from retort.errors import InputError, RunError
from retort.inference import openai as served
from retort.inference.completions import request_body
from retort.inference.openai import QUOTA_SECONDS, Endpoint, ServedGenerator, only_model
from tests.support import tiny
from tests.support.chat_server import asked, completion, error, serving

PROMPTS = [replace(tiny.chat(f"prompt {at}", ""), id=str(at)) for at in range(12)]
KEY = "sk-very-secret"


def answers(server, prompts=PROMPTS, samplings=None, **settings):
    generator = ServedGenerator(Endpoint.of(ModelSource(model="served", url=server.url, **settings)))
    return {prediction.id: prediction for prediction in generator.generate(prompts, 20, samplings)}


def test_no_more_requests_fly_than_allowed():
    flying, seen, together = set(), [], threading.Barrier(3, timeout=20)

    def reply(body):
        flying.add(asked(body))
        together.wait()
        seen.append(len(flying))
        flying.remove(asked(body))
        return asked(body)

    with serving(reply) as server:
        found = answers(server, concurrency=3)
    assert {id: answer.text for id, answer in found.items()} == {p.id: f"prompt {p.id}" for p in PROMPTS}
    assert max(seen) == 3


@pytest.mark.parametrize(
    "fault", [error(429), error(500), b"<html>", {"choices": []}, "stall"], ids=lambda f: str(f)[:4]
)
def test_a_passing_fault_is_retried(fault):
    tries = Counter()

    def reply(body):
        tries[asked(body)] += 1
        if tries[asked(body)] > 1:
            return "fine"
        time.sleep(2 * (fault == "stall"))
        return fault

    with serving(reply) as server:
        assert [answer.text for answer in answers(server, PROMPTS[:2], timeout=1).values()] == ["fine"] * 2


@pytest.mark.parametrize(
    "fault",
    [error(400, "too long: prompt 3"), error(500), b"{", completion("", "content_filter")],
    ids=lambda f: str(f)[:4],
)
def test_a_lasting_fault_on_one_prompt_is_that_prompts_alone(fault):
    with serving(lambda body: fault if asked(body) == "prompt 3" else "fine") as server:
        (failed,) = [answer for answer in answers(server).values() if answer.error]
    assert failed.id == "3"
    assert "prompt" not in failed.error


@pytest.mark.parametrize(
    ("status", "ending"), [(401, InputError), (404, InputError), (400, InputError), (429, RunError), (503, RunError)]
)
def test_a_fault_on_every_prompt_ends_the_run_without_showing_the_key(status, ending, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    with serving(lambda _: error(status, f"bad {KEY}"), greets=False) as server, pytest.raises(ending) as raised:
        answers(server, PROMPTS * 50, key_env="MY_KEY")
    assert KEY not in str(raised.value)
    assert len(set(map(asked, server.requests))) < 20


def test_openais_key_and_headers_go_to_openai_alone(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Mine: {KEY}")
    with serving(lambda _: "fine") as server:
        answers(server, PROMPTS[:1])
        answers(server, PROMPTS[:1], key_env="OPENAI_API_KEY")
    assert [str(headers).count(KEY) for headers in server.headers] == [0, 1]
    urls = ("https://api.openai.com/v1", "http://api.openai.com/v1", "https://api.openai.com.example/v1")
    assert [Endpoint.of(ModelSource(url=url)).key for url in urls] == [KEY, None, None]


@pytest.mark.parametrize(
    "setting", [f"eval.key_env={KEY}", f"eval.url=https://me:{KEY}@host/v1", f"eval.url='https://host/v1?key={KEY}'"]
)
def test_a_key_in_the_config_is_refused_and_not_repeated(setting):
    with pytest.raises(InputError, match="key_env") as raised:
        compose([setting], training_job=False)
    assert KEY not in str(raised.value)


def test_reasoning_is_kept_apart_from_the_answer():
    replies = {"prompt 0": "<think>Hm.</think>\n\nYes", "prompt 1": completion("Yes", reasoning_content="Hm.")}
    with serving(lambda body: replies[asked(body)]) as server:
        assert {(answer.reasoning, answer.text) for answer in answers(server, PROMPTS[:2]).values()} == {("Hm.", "Yes")}


def test_request_settings_override_and_remove_fields():
    source = ModelSource(model="m", url="https://api.openai.com/v1", request={"temperature": None, "seed": 1})
    body = request_body(source, PROMPTS[0], 9)
    assert body == {"model": "m", "messages": PROMPTS[0].prompt, "max_completion_tokens": 9, "seed": 1}


def test_a_server_with_several_models_needs_a_name():
    with serving(None, models=("first", "second")) as server, pytest.raises(InputError, match="first, second"):
        only_model(Endpoint(ModelSource(url=server.url)))


def test_the_models_that_retort_names_are_listed_and_have_no_shutdown_date():
    root = Path(__file__).parents[3]
    files = [*root.glob("configs/*/*.yaml"), *root.glob("recipes/*.yaml"), *root.glob("docs/*.md"), root / "README.md"]
    named = {name for file in files for name in re.findall(r"\bgpt-\d[\w.-]*\w", file.read_text())}
    deprecated = Path(chat_model.__file__).read_text().partition("Deprecated values")[2]
    assert named and named <= set(get_args(chat_model.ChatModel))
    assert not [name for name in named if f'"{name}"' in deprecated]


def reasoning_model(body):
    """Refuses what OpenAI's reasoning models refuse."""
    if "max_tokens" in body:
        return error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    if "temperature" in body:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if "tools" in body and body.get("reasoning_effort") != "none":
        return error(400, "Function tools with reasoning_effort are not supported. Set reasoning_effort to 'none'.")
    if body["max_completion_tokens"] < 18 or asked(body) == "prompt 3":
        return error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    return "fine"


def test_a_reasoning_model_needs_no_settings(capsys):
    tools = [{"type": "function", "function": {"name": "look"}}]
    with serving(reasoning_model, greets=False) as server:
        ServedGenerator(Endpoint.of(ModelSource(model="served", url=server.url))).check()
        server.requests.clear()
        found = answers(server, [*PROMPTS, replace(PROMPTS[0], id="calls", tools=tools)], concurrency=1)
        assert len(server.requests) == len(found) + 3  # each refusal is met once
        with pytest.raises(InputError, match="does not support 0"):
            answers(server, request={"temperature": 0})
    assert Counter((a.text, a.stopped, a.error) for a in found.values()) == {
        ("fine", True, None): 12,
        ("", False, None): 1,
    }
    assert capsys.readouterr().out.count("refuses a temperature") == 1


def test_a_refusal_that_only_mentions_the_temperature_leaves_it_on():
    with serving(lambda body: error(400, "temperature=0, too long") if asked(body) == "prompt 0" else "fine") as server:
        answers(server, concurrency=1)
    assert [body.get("temperature") for body in server.requests[2:]] == [0] * 11


def test_top_p_is_sent_only_when_set_and_a_refusal_of_it_ends_the_run():
    def reply(body):
        return error(400, "top_p is not allowed") if "top_p" in body else "fine"

    with serving(reply, greets=False) as server:
        assert answers(server, PROMPTS[:1], {"0": Sampling(0.8, 1, 7)})["0"].text == "fine"
        with pytest.raises(InputError, match="top_p is not allowed"):
            answers(server, PROMPTS[:1], {"0": Sampling(0.8, 0.9, 7)})


def test_content_may_come_in_parts():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    reply = completion("")
    reply["choices"][0]["message"]["content"] = [thought, {"type": "text", "text": "Ye"}, {"type": "text", "text": "s"}]
    with serving(lambda _: reply) as server:
        (answer,) = answers(server, PROMPTS[:1]).values()
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: {"error": {"message": text}},
        lambda text: {"error": text},
        lambda text: {"detail": text},
        lambda text: [{"error": {"message": text}}],
        str.encode,
    ],
)
def test_a_refusal_gives_the_servers_reason_without_the_row_the_key_or_private_data(wrap, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    prompt = replace(tiny.chat("My merger plan is a closely held secret", ""), id="0")
    said = "Context is 512 tokens: 'merger plan is a closely held' from jo.smith@gmail.com with sk-very***cret"
    with serving(lambda _: (400, wrap(said), {})) as server:
        reason = answers(server, [prompt], key_env="MY_KEY")["0"].error
    assert reason.startswith("HTTP 400: Context is 512 tokens")
    assert not re.search("merger|gmail|sk-very", reason)


def test_a_rate_limit_with_no_retry_after_is_outlasted(monkeypatch):
    """The clock runs a hundred times as fast."""
    sleep, started = asyncio.sleep, time.monotonic()
    monkeypatch.setattr("anyio.sleep", lambda seconds: sleep(seconds / 100))
    limited = (429, {"error": {"message": "Slow down"}}, {})
    with (
        serving(lambda _: limited if time.monotonic() - started < 0.65 else "fine") as server,
        mock.patch.multiple(served, QUOTA_SECONDS=QUOTA_SECONDS / 20, QUOTA_PAUSE=0.1),
    ):
        assert {answer.text for answer in answers(server).values()} == {"fine"}
        server.reply, server.requests[:] = lambda _: (429, {"error": {"code": "insufficient_quota"}}, {}), []
        with pytest.raises(RunError, match="429"):
            answers(server, PROMPTS[:1])
    assert QUOTA_SECONDS > 120 and len(server.requests) == 2


def with_usage(count):
    return json.dumps(completion("fine")).replace('"completion_tokens": 2', f'"completion_tokens": {count}').encode()


@pytest.mark.parametrize(
    "reply",
    [
        lambda: (200, gzip.compress(b" " * 2**26, 1), {"Content-Encoding": "gzip"}),
        lambda: (500, gzip.compress(b" " * 2**26, 1), {"Content-Encoding": "gzip"}),
        lambda: completion("word " * 10**6),
        lambda: b"[" * 10**5,
        lambda: (400, b"[" * 10**5, {}),
        *(lambda count=count: with_usage(count) for count in ("NaN", "Infinity", "1e999", "9" * 400)),
    ],
)
def test_a_huge_deep_or_non_finite_reply_is_a_failed_request(reply):
    reply = reply()
    with serving(lambda body: reply if asked(body) == "prompt 1" else "fine") as server:
        answers(server, PROMPTS[:1])
        tracemalloc.start()
        found = answers(server, PROMPTS[:2])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (found["0"].text, bool(found["1"].error), peak < 2**25) == ("fine", True, True)


@pytest.mark.parametrize(
    "arguments", ['{"x": NaN}', '{"x": 1e999}', '{"x": "\\ud800"}', '{"x":' * 500 + "1" + "}" * 500]
)
def test_arguments_that_no_tool_could_take_are_unreadable(arguments):
    reply = completion(None, tool_calls=[{"function": {"name": "look", "arguments": arguments}}])
    with serving(lambda _: reply) as server:
        assert answers(server, PROMPTS[:1])["0"].tool_calls[0].arguments is None


def test_a_request_too_large_for_the_quota_and_a_gateways_error_fail_that_prompt_alone():
    odd = {
        "prompt 0": error(429, "Request too large for tokens per min"),
        "prompt 1": {"error": {"message": "Provider overloaded"}},
        "prompt 2": completion("fine", "END_TURN") | {"usage": {"completion_tokens": -1}},
    }
    with serving(lambda body: odd[asked(body)]) as server:
        found = answers(server, PROMPTS[:3])
    assert [found[id].error for id in "012"] == [
        "HTTP 429: Request too large for tokens per min",
        "HTTP 200: Provider overloaded",
        None,
    ]
