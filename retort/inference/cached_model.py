"""A model that is asked only what the cache can't answer, and only as far as a budget allows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retort.config.schema import Config
from retort.engine.packing import Ids
from retort.engine.sampling import GREEDY
from retort.errors import RunError
from retort.example import Example
from retort.inference.briefing import Briefing, LabelChooser
from retort.inference.cache import AnswerCache, request_key
from retort.inference.local import Samplings, clocked
from retort.inference.models import LocalModel, Model
from retort.runs.stored import StoredRun
from retort.tokenization.encoder import Encoder, TokenSequence
from retort.tokenization.replies import Prediction


@dataclass
class Budget:
    """What a job's answers cost, whichever command paid for them. Prices are per million tokens."""

    input_price: float = 0
    output_price: float = 0
    limit: float | None = None
    costs: dict[str, float] = field(default_factory=dict)

    @property
    def spent(self) -> float:
        return sum(self.costs.values())

    def price(self, prompt_tokens: float, answer_tokens: float) -> float:
        return (prompt_tokens * self.input_price + answer_tokens * self.output_price) / 1e6

    def note(self, request: Example, answer: Prediction, limit: int) -> None:
        tokens = answer.prompt_tokens or _most_tokens(request), limit if answer.tokens is None else answer.tokens
        self.costs[request.id] = (
            0 if str(answer.error).startswith("HTTP") else self.price(*tokens)
        )  # others may be billed

    def affordable(self, requests: Sequence[Example], limit: int) -> Sequence[Example]:
        """The first of these, as many as could all run to the token limit within the budget."""
        if self.limit is None:
            return requests
        worst = np.cumsum([self.price(_most_tokens(request), limit) for request in requests])
        if not (count := int(np.searchsorted(worst, self.limit - self.spent, side="right"))):
            raise RunError(
                f"teacher.budget: {self.spent:.4g} of {self.limit:g} is spent, and {len(requests):,} answers are still "
                "to come. Those so far are kept: raise the budget and run the same command."
            )
        return requests[:count]


@dataclass(frozen=True)
class CachedModel:
    name: str
    model: Model
    cache_dir: str | None
    system: str = ""  # goes before each row's own system prompt
    limit: int | None = None  # on an answer's tokens, whatever the caller's
    budget: Budget = field(default_factory=Budget)
    briefing: Briefing = field(default_factory=Briefing)
    has_no_system_role: bool = False  # so its instructions open the first message

    @property
    def encoder(self) -> Encoder | None:
        """None where it adds to the prompt, which token ids from a caller would lack."""
        return None if self.system or self.briefing.identity() else self.model.encoder

    @property
    def run(self) -> StoredRun | None:
        return self.model.run

    @cached_property
    def cache(self) -> AnswerCache:
        identity, briefing = self.model.identity(), self.briefing
        return AnswerCache(self.cache_dir, [identity, list(briefing.labels)] if briefing.chooses_label else identity)

    def identity(self) -> Any:
        return [self.cache.folder.name, self.system, self.limit, *self.briefing.identity()]

    def portable_identity(self) -> Any:
        """Leaves out the precision that a device brings."""
        itself = self.model.weights_identity() if isinstance(self.model, LocalModel) else self.model.identity()
        return [itself, self.system, self.limit, *self.briefing.identity()]

    def check(self) -> None:
        """Its answers may all be cached, so a server is not asked until one is missing."""

    def as_asked(self, example: Example) -> Example:
        if not self.system and not self.briefing.changes_prompts:
            return example
        own = [message["content"] for message in example.messages[:1] if message["role"] == "system"]
        system = "\n\n".join([*filter(None, [self.system, self.briefing.instruction]), *own])
        messages = [*self.briefing.turns_before(example), *example.messages[len(own) :]]
        if self.has_no_system_role and system:
            first, *rest = messages
            return replace(example, messages=[first | {"content": f"{system}\n\n{first['content']}"}, *rest])
        return replace(example, messages=messages).with_system(system)

    @contextmanager
    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> Iterator["CachedGenerator"]:
        with ExitStack() as stack:
            yield CachedGenerator(self, list(map(self.as_asked, examples)), self.limit or new_tokens, config, stack)


class CachedGenerator:
    def __init__(
        self, owner: CachedModel, examples: Sequence[Example], limit: int, config: Config, stack: ExitStack
    ) -> None:
        self.owner, self.examples, self.limit, self.config, self.stack = owner, examples, limit, config, stack

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        """A prompt that recurs is asked once."""
        owner, limit = self.owner, self.owner.limit or max_new_tokens
        askers: dict[str, list[str]] = {}
        requests, chosen = {}, {}
        for example in map(owner.as_asked, examples):
            sampling = (samplings or {}).get(example.id, GREEDY)
            key = request_key(example, sampling)
            askers.setdefault(key, []).append(example.id)
            requests[key], chosen[key] = replace(example, id=key), sampling

        def deliver(answer: Prediction) -> Iterator[Prediction]:
            owner.budget.note(requests.pop(answer.id), answer, limit)
            answer = owner.briefing.with_label(answer)
            return (replace(answer, id=id) for id in askers[answer.id])

        for answer in owner.cache.find(requests, limit).values():
            yield from deliver(answer)
        while requests:
            some = owner.budget.affordable(list(requests.values()), limit)
            for answer in owner.cache.storing(clocked(self._loaded.generate(some, limit, chosen)), limit):
                yield from deliver(answer)

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        return iter(self._loaded.continue_prompts(prompts, max_new_tokens))

    def token_losses(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        return iter(self._loaded.token_losses(sequences))

    def unload(self) -> None:
        """Frees the model's memory until it is next asked."""
        vars(self).pop("_loaded", None)
        self.stack.close()

    @cached_property
    def _loaded(self) -> Any:
        model, briefing = self.owner.model, self.owner.briefing
        loaded: Any = self.stack.enter_context(model.load(self.examples, self.limit, self.config))
        return (
            LabelChooser(loaded, model.encoder, briefing.labels) if briefing.chooses_label and model.encoder else loaded
        )


def _most_tokens(request: Example) -> int:
    """No token is shorter than a byte, and JSON's punctuation covers the template's."""
    return len(json.dumps([request.prompt, request.tools], ensure_ascii=False).encode())
