"""OpenAI Batch files: requests are written for the user to upload, and results are read back by custom_id."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from retort.config.schema import Config
from retort.engine.sampling import GREEDY
from retort.errors import InputError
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
from retort.inference.local import Generator, Samplings
from retort.inference.models import ServedModel
from retort.inference.scrubbed import ScrubbedGenerator
from retort.io.files import digest, write_text
from retort.tokenization.replies import Prediction

REQUESTS = "requests-{}.jsonl"
MOST_REQUESTS, MOST_BYTES = 50_000, 190_000_000  # in a file
TRIES = 2


@dataclass(frozen=True, kw_only=True)
class BatchModel(ServedModel):
    """It has the identity of the same model served live, so the two share their cached answers."""

    folder: Path

    @contextmanager
    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> Iterator[Generator]:
        yield ScrubbedGenerator(self, config)

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        # A custom_id is the request's key, the model's, and the token limit.
        model = digest(self.identity())[:8]
        waiting = {f"{example.id}-{model}": example for example in examples}
        failures: dict[str, dict[Any, Refusal]] = {}
        changes = self._usual_changes()

        def body(request: str, changes: dict[str, Any]) -> dict[str, Any]:
            sampling = (samplings or {}).get(waiting[request].id, GREEDY)
            return request_body(self.source, waiting[request], max_new_tokens, sampling, changes)

        for line in self._results():
            request, _, limit = line["custom_id"].rpartition("-")
            if request not in waiting or not limit.isdecimal():
                continue
            result = _result(waiting[request].id, line, int(limit))
            if isinstance(result, Prediction) and result.serves(max_new_tokens, asked_with=int(limit)):
                del waiting[request]
                yield replace(result, share_of_time=0)
            elif isinstance(result, Refusal) and int(limit) == max_new_tokens:
                failures.setdefault(request, {})[str(line.get("id"))] = result
        for request in [request for request in failures if request in waiting]:
            refusals = list(failures[request].values())
            asked_for = [each.changes(body(request, {}), self.source) for each in refusals]
            lasting = [each for each, change in zip(refusals, asked_for, strict=True) if not change]
            # A refusal that names a field is worth one more try without it.
            final = [each for each in lasting if 400 <= each.status < 500] or lasting[TRIES - 1 :]
            if final := final or refusals[TRIES:]:
                reason = final[0].reason(body(request, changes))
                yield Prediction.failed(waiting.pop(request).id, reason)
                continue
            for change in asked_for:
                announce_changes(self.source, change, changes)
                changes |= change
        bodies = {f"{request}-{max_new_tokens}": body(request, changes) for request in waiting}
        files = self._write_requests(bodies)
        if waiting:
            raise InputError(
                f"teacher.batch: {len(waiting):,} requests have no result yet. Unless you have already, upload "
                f"{', '.join(map(str, files))} as a batch. Then save its output and error files in {self.folder} "
                "as .jsonl, and run the same command."
            )

    def _usual_changes(self) -> dict[str, Any]:
        """A refusal costs a whole upload here, and OpenAI's models refuse a temperature whenever they reason."""
        source = self.source
        reasons = source.request.get("reasoning_effort") != "none" and not re.match("(ft:)?gpt-[34]", str(source.model))
        changes = {"temperature": None} if is_openai(source) and reasons and "temperature" not in source.request else {}
        announce_changes(source, changes, {})
        return changes

    def _results(self) -> Iterator[dict[str, Any]]:
        for path in sorted(set(self.folder.glob("*.jsonl")) - set(self._request_files())):
            with path.open("rb") as file:
                for number, text in enumerate(file, 1):
                    try:
                        line = json.loads(text) if text.strip() else {"custom_id": ""}
                    except (ValueError, RecursionError):
                        line = None
                    if not isinstance(line, dict) or not isinstance(line.get("custom_id"), str):
                        raise InputError(
                            f"teacher.batch: {path}:{number} is not a batch result. Download the file again."
                        )
                    yield line

    def _request_files(self) -> list[Path]:
        return [path for path in self.folder.glob(REQUESTS.format("*")) if path.stem.partition("-")[2].isdecimal()]

    def _write_requests(self, bodies: dict[str, dict[str, Any]]) -> list[Path]:
        """Only those still unanswered, so that uploading what is there never pays for an answer twice."""
        for path in self._request_files():
            path.unlink()
        requests = (
            {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}
            for id, body in bodies.items()
        )
        files = []
        for number, lines in enumerate(_filled(json.dumps(request) + "\n" for request in requests), 1):
            files.append(self.folder / REQUESTS.format(number))
            write_text(files[-1], "".join(lines))
        return files


def _result(id: str, line: dict[str, Any], limit: int) -> Prediction | Refusal | None:
    """Returns None for a batch that expired or hit a rate limit, which says nothing of the prompt."""
    response, error = line.get("response"), line.get("error")
    if not response and isinstance(error, dict) and not re.search("expired|cancel|limit", str(error.get("code"))):
        return Refusal.of(0, error)
    if not isinstance(response, dict) or not isinstance(status := response.get("status_code", 200), int):
        return None
    if status != 200:
        refusal = Refusal.of(status, response.get("body"))
        if refusal.is_out_of_tokens:
            return Prediction(id, "", stopped=False, tokens=limit)
        return None if status == 429 else refusal
    try:
        reply = json.dumps(response.get("body"))
        if len(reply) > most_reply_bytes(limit):
            return Refusal(status, "the reply is too large")
        answer = read_completion(id, reply)
    except (Malformed, RecursionError):
        return Refusal(status, "the reply is not a chat completion")
    return Refusal(status, "the reply is empty") if answer.is_empty else answer


def _filled(lines: Iterable[str]) -> Iterator[list[str]]:
    chosen: list[str] = []
    size = 0
    for line in lines:
        if chosen and (len(chosen) == MOST_REQUESTS or size + len(line) > MOST_BYTES):
            yield chosen
            chosen, size = [], 0
        chosen.append(line)
        size += len(line)
    if chosen:
        yield chosen
