"""A model that can be asked: weights in this process, a GGUF file in llama.cpp, or a server."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from retort.config.schema import Config, ModelSource
from retort.distributed import process_group
from retort.engine.inference import inference_engine
from retort.example import Example
from retort.inference.labels import grammar_of
from retort.inference.local import Generator, LocalGenerator, TokenGenerator
from retort.inference.multi_device import on_every_rank
from retort.inference.scrubbed import ScrubbedGenerator
from retort.io.console import say
from retort.io.files import digest, file_digest
from retort.model.base import BaseModel
from retort.model.device import Device, release_memory
from retort.model.loading import load_tuned, load_weights
from retort.runs.stored import StoredRun
from retort.tokenization.encoder import HELLO, Encoded, Encoder

TEMPLATE_ALLOWANCE = 512  # tokens that an unknown template may add to a prompt


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def encoder(self) -> Encoder | None:
        """None if it takes only messages, not token ids."""

    @property
    def run(self) -> StoredRun | None:
        """The run that trained it."""

    def identity(self) -> Any:
        """All that decides its answers."""

    def check(self) -> None:
        """Raises now if loading it later would."""

    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> AbstractContextManager[Generator]:
        """Ready for these examples. Its weights leave memory with the block."""


@dataclass(frozen=True)
class LocalModel:
    name: str
    base: BaseModel
    device: Device
    tuned: Path | None = None  # an adapter for the base, or weights to take its place
    nf4: bool = False
    run: StoredRun | None = None
    labels: Sequence[str] = ()  # that its answers are held to

    @property
    def encoder(self) -> Encoder:
        return self.base.encoder

    def identity(self) -> Any:
        return [*self.weights_identity(), self.device.precision, *self.labels]

    def weights_identity(self) -> list[Any]:
        weights = sorted(self.tuned.glob("*.safetensors")) + sorted(self.tuned.glob("*.bin")) if self.tuned else []
        return [
            self.base.fingerprint,
            *map(file_digest, weights),
            digest(self.encoder.tokenizer.chat_template),
            self.nf4,
        ]

    def check(self) -> None:
        self.base.meta_model()

    def load(
        self, examples: Sequence[Example], new_tokens: int, config: Config
    ) -> AbstractContextManager[TokenGenerator]:
        say("loading", self.name)
        load = partial(self.load_here, self.probes(examples), new_tokens, config, len(examples))
        return on_every_rank(load) if process_group.current().size > 1 else load()

    @contextmanager
    def load_here(
        self, probes: Sequence[Encoded], new_tokens: int, config: Config, prompts: int = 0
    ) -> Iterator[LocalGenerator]:
        """Loads it on this rank's device alone, to write up to `new_tokens` for so many prompts."""
        base, device = self.base, self.device
        model = (
            load_tuned(base, device, self.tuned, nf4=self.nf4)
            if self.tuned
            else load_weights(base, device, nf4=self.nf4)
        )
        generator = LocalGenerator(
            inference_engine(model, device, config.train, probes, prompts, new_tokens), self.encoder, self.labels
        )
        del model
        try:
            yield generator
        finally:
            del generator.engine  # the caller may still hold the generator
            release_memory()

    def probes(self, examples: Sequence[Example]) -> list[Encoded]:
        """A few short rows and the longest, for the fast path's check."""
        by_size = sorted(examples, key=_size)
        *probes, fallback = (
            Encoded(row.id, (self.encoder.approximate(row),)) for row in [*by_size[:2], *by_size[-1:], HELLO]
        )
        fitting = [probe for probe in probes if probe.length <= (self.base.context_length or probe.length)]
        return fitting or [fallback]


@dataclass(frozen=True)
class GgufModel:
    name: str
    path: Path
    checkout: str | None
    encoder: Encoder | None = None  # known where Retort made the file
    run: StoredRun | None = None
    labels: Sequence[str] = ()  # that its answers are held to

    def identity(self) -> Any:
        return [file_digest(self.path), *self.labels] if self.labels else file_digest(self.path)

    def check(self) -> None:
        from retort.inference.llama_cpp import find_program

        find_program("llama-server", self.checkout)

    @contextmanager
    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> Iterator[Any]:
        from retort.inference.llama_cpp import serving

        longest, encoder = max(examples, key=_size), self.encoder
        # The longest in bytes may not be the longest in tokens.
        tokens = 2 * len(encoder.approximate(longest)) if encoder else _size(longest) // 2
        context = tokens + TEMPLATE_ALLOWANCE + new_tokens
        end_of_turn = encoder.end_of_turn_id if encoder else None
        grammar = grammar_of(self.labels, encoder) if self.labels else ""
        with serving(self.path, self.checkout, context, end_of_turn, grammar=grammar) as server:
            yield server


@dataclass(frozen=True)
class ServedModel:
    name: str
    source: ModelSource
    encoder: None = None
    run: None = None

    def identity(self) -> Any:
        return [str(self.source.url).rstrip("/"), self.source.model, self.source.request_fields]

    def check(self) -> None:
        self._generator().check()

    @contextmanager
    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> Iterator[Generator]:
        yield ScrubbedGenerator(self._generator(), config)

    def _generator(self) -> Any:
        from retort.inference.openai import (
            Endpoint,  # the client takes a second to import
            ServedGenerator,
        )

        return ServedGenerator(Endpoint.of(self.source))


def _size(example: Example) -> int:
    return len(json.dumps([example.messages, example.tools], ensure_ascii=False).encode())
