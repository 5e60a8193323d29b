"""The user's llama.cpp: finding its programs, and running a GGUF file in its server."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retort.config.schema import ModelSource
from retort.engine.packing import Ids
from retort.errors import InputError, RunError
from retort.example import Example
from retort.inference.completions import chat_fields
from retort.inference.openai import Endpoint, ServedGenerator
from retort.tokenization.encoder import TokenSequence

SLOTS = 4
PATIENCE_SECONDS = 900
# The server gives only the likeliest tokens' probabilities, so a rare token takes a longer list.
LIST_LENGTHS = (16, 1024, 2**20)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_program(name: str, checkout: str | None) -> Path:
    """In export.llama_cpp or $LLAMA_CPP, then on the PATH."""
    folder = checkout or os.environ.get("LLAMA_CPP")
    places = [Path(folder).expanduser() / place / name for place in (".", "build/bin", "bin")] if folder else []
    found = next((place for place in places if place.is_file()), None) or shutil.which(name)
    if not found:
        where = f"neither in {folder} nor" if folder else "not"
        raise InputError(
            f"GGUF needs llama.cpp's {name}, which is {where} on the PATH. "
            "Set export.llama_cpp to a built checkout of llama.cpp."
        )
    return Path(found)


def last_lines(log: str) -> str:
    return "\n".join(f"  {line[:200]}" for line in log.strip().splitlines()[-6:])


class LlamaServer(ServedGenerator):
    """Chats as any endpoint does, and also takes token ids."""

    def __init__(self, url: str, key: str, end_of_turn: int | None, grammar: str = "") -> None:
        source = ModelSource(
            model="gguf",
            url=f"{url}/v1",
            concurrency=SLOTS,
            timeout=PATIENCE_SECONDS,
            request={"logprobs": True, "top_logprobs": 1} | ({"grammar": grammar} if grammar else {}),
        )
        super().__init__(Endpoint(source, key))
        self.url, self.end_of_turn = url, end_of_turn

    def prompt_ids(self, example: Example) -> list[int]:
        text = self.call("apply-template", chat_fields(example))["prompt"]
        return list(self.call("tokenize", {"content": text, "add_special": True})["tokens"])

    def stops_on_end_of_turn(self, prompt: Sequence[int]) -> bool:
        return bool(self._forced_end(prompt, 1)["stop_type"] == "eos")

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        for index, prompt in enumerate(prompts):
            ids: list[int] = []
            while len(ids) < max_new_tokens and self.end_of_turn not in ids:
                ids += self._likeliest([*prompt.tolist(), *ids], 1)
            yield index, ids

    def token_losses(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        for index, sequence in enumerate(sequences):
            ids = sequence.ids.tolist()
            yield (
                index,
                np.array([self._loss(ids[:at], ids[at]) for at in np.flatnonzero(sequence.weights)], np.float32),
            )

    def is_ready(self) -> bool:
        with suppress(RunError):
            return bool(self.call("health", None)["status"] == "ok")
        return False

    def _loss(self, before: Sequence[int], token: int) -> float:
        found = (self._likeliest(before, length).get(token) for length in LIST_LENGTHS)
        return -next((logprob for logprob in found if logprob is not None), -np.inf)

    def _likeliest(self, before: Sequence[int], count: int) -> dict[int, float]:
        (step,) = self._forced_end(before, count)["completion_probabilities"]
        return {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}

    def _forced_end(self, before: Sequence[int], count: int) -> Any:
        """The probabilities come from before the forcing. Left to write part of a character, the server gives none."""
        forcing = {"temperature": 0, "logit_bias": [[self.end_of_turn, 1e6]]}
        return self.call("completion", {"prompt": before, "n_predict": 1, "n_probs": count, **forcing})

    def call(self, path: str, body: dict[str, Any] | None) -> Any:
        headers = {"Authorization": f"Bearer {self.endpoint.key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body).encode() if body else None, headers)
        try:
            with _DIRECT.open(request, timeout=PATIENCE_SECONDS) as reply:
                return json.load(reply)
        except OSError as error:
            raise RunError(f"llama-server failed on /{path}: {error}.") from error


@contextmanager
def serving(
    gguf: Path,
    checkout: str | None,
    context: int,
    end_of_turn: int | None,
    slots: int = SLOTS,
    grammar: str = "",
) -> Iterator[LlamaServer]:
    """On loopback, behind a key of its own, since the machine may be shared."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex(16)
    settings = {
        "--model": gguf,
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": slots,
        "--ctx-size": slots * context,
    }
    command = [str(find_program("llama-server", checkout)), "--jinja", "--offline"]
    command += [str(part) for setting in settings.items() for part in setting]
    # LLAMA_ARG_ variables could swap the template or the sampler.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment | {"LLAMA_API_KEY": key}) as process,
    ):
        try:
            server = LlamaServer(f"http://127.0.0.1:{port}", key, end_of_turn, grammar)
            deadline = time.time() + PATIENCE_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.time() > deadline:
                    log.seek(0)
                    raise RunError(f"llama-server can't load {gguf}:\n{last_lines(log.read())}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
