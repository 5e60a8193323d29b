import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from retort.compose import compose
from retort.config import ModelSource
from retort.errors import InputError, RunError
from retort.served import Endpoint, ServedGenerator, only_model, request_body
from tests import tiny
from tests.chat_server import asked, completion, error, serving

PROMPTS = [replace(tiny.chat(f"prompt {at}", ""), id=str(at)) for at in range(12)]
KEY = "sk-very-secret"


def answers(server, prompts=PROMPTS, **settings):
    generator = ServedGenerator(Endpoint.of(ModelSource(model="served", url=server.url, **settings)))
    return {prediction.id: prediction for prediction in generator.generate(prompts, 20)}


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
    assert len(server.requests) < 50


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
    body = request_body(Endpoint(source), PROMPTS[0], 9)
    assert body == {"model": "m", "messages": PROMPTS[0].prompt, "max_completion_tokens": 9, "seed": 1}


def test_a_server_with_several_models_needs_a_name():
    with serving(None, models=("first", "second")) as server, pytest.raises(InputError, match="first, second"):
        only_model(Endpoint(ModelSource(url=server.url)))
