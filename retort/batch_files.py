"""OpenAI Batch files: requests are written for the user to upload, and results are read back by custom_id."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from retort.config import Config
from retort.engine.sampling import GREEDY
from retort.errors import InputError
from retort.example import Example
from retort.files import digest, write_text
from retort.generation import Generator, Samplings
from retort.models import ServedModel
from retort.privacy.outgoing import ScrubbedGenerator
from retort.replies import Prediction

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
        from retort.served import Endpoint, read_completion, request_body

        # A custom_id is the request's key, the model's, and the token limit.
        model = digest(self.identity())[:8]
        waiting = {f"{example.id}-{model}": example for example in examples}
        failures: dict[str, set[tuple[int, Any]]] = {}
        for line in self._results():
            request, _, limit = line["custom_id"].rpartition("-")
            if request not in waiting:
                continue
            response, is_same_limit = line.get("response") or {}, limit == str(max_new_tokens)
            try:
                answer = read_completion(waiting[request].id, response["body"])
            except (ValueError, LookupError, TypeError, AttributeError):
                # A batch that expired or hit a rate limit says nothing of the prompt.
                if is_same_limit and isinstance(status := response.get("status_code"), int) and status != 429:
                    failures.setdefault(request, set()).add((status, line.get("id")))
                continue
            if limit.isdecimal() and answer.serves(max_new_tokens, asked_with=int(limit)):
                del waiting[request]
                yield replace(answer, share_of_time=0)
        for request, tries in failures.items():
            status = min(status for status, _ in tries)
            if request in waiting and (400 <= status < 500 or len(tries) >= TRIES):
                yield Prediction.failed(waiting.pop(request).id, f"HTTP {status}")
        endpoint, chosen = Endpoint(self.source), samplings or {}
        bodies = {
            f"{request}-{max_new_tokens}": request_body(
                endpoint, example, max_new_tokens, chosen.get(example.id, GREEDY)
            )
            for request, example in waiting.items()
        }
        files = self._write_requests(bodies)
        if waiting:
            raise InputError(
                f"teacher.batch: {len(waiting):,} requests have no result yet. Unless you have already, upload "
                f"{', '.join(map(str, files))} as a batch. Then save its output and error files in {self.folder} "
                "as .jsonl, and run the same command."
            )

    def _results(self) -> Iterator[dict[str, Any]]:
        for path in sorted(set(self.folder.glob("*.jsonl")) - set(self._request_files())):
            with path.open("rb") as file:
                for number, text in enumerate(file, 1):
                    try:
                        line = json.loads(text) if text.strip() else {"custom_id": ""}
                    except ValueError:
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
