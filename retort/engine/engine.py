"""The Engine contract, and the reference path: transformers' own forward pass, one sequence at a time."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import call
from types import MethodType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import PeftModel
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from retort.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from retort.engine.attention import to_device, without_autocast
from retort.engine.head import Chunk, ChunkLoss, Head, Loss, PackLoss
from retort.engine.packing import Pack, packs_for_rank
from retort.engine.sampling import Request, extend
from retort.model.architecture import text_decoder
from retort.model.device import Device
from retort.tokenization.encoder import TokenSequence

# cuDNN is left out because it keeps a graph for every input shape, and here nearly every input has its own.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Attributes, such as `forward`, that stand in for modules' own during a pass.
Overrides = dict[tuple[nn.Module, str], Any]


class Engine(ABC):
    """A model in training, a teacher or a reference, with the way to run it.

    Every method leaves the model as other code expects to find it, in train or eval mode as it was. Every rank of the
    process group calls it with the same arguments, and computes its own shard.
    """

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        device: Device,
        *,
        autocast: bool = False,
        pack_tokens: int = 1024,
        recomputed_layers: int = 0,
        group: ProcessGroup = SINGLE_PROCESS,
        entry: Any = call,
    ) -> None:
        """`entry` is the DDP or FSDP module through which each pass is made."""
        self.model, self.device, self.autocast, self.group, self.entry = model, device, autocast, group, entry
        self.pack_tokens, self.recomputed_layers = pack_tokens, recomputed_layers
        self.causal_lm: PreTrainedModel = model.get_base_model() if isinstance(model, PeftModel) else model
        self.place = torch.device(device.place)
        self.head = Head(self.causal_lm)
        self._own_forward = MethodType(type(self.causal_lm).forward, self.causal_lm)  # whatever a trainer sets on it
        self.decoder = text_decoder(self.causal_lm)
        self.layers = [module for module in self.decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
        model.train(model.training)  # PEFT leaves new modules in train mode beside a base in eval mode

    def logprobs(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yields this rank's sequences by index, with the log-probabilities of their supervised tokens in eval mode."""
        with self.mode(training=False):
            for pack in self.packs(sequences):
                yield from pack.by_member(self.pack_logprobs(pack).cpu().numpy())

    def sample(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Writes each request's tokens and their log-probabilities, in eval mode, and yields it when it ends."""
        own = requests[self.group.rank :: self.group.size]
        with self.mode(training=False):
            if self.is_sharded:  # the ranks go through its layers in step, so each has to write all the answers
                yield from filter(set(own).__contains__, list(self._sample(requests)))
            else:
                yield from self._sample(own)

    def forward_backward(
        self, batch: Sequence[TokenSequence], loss: Loss, backward: Callable[[Tensor], Any] = Tensor.backward
    ) -> list[tuple[Pack, Tensor]]:
        """Adds the loss's gradients to the model's, in train mode. `backward` may scale each Pack's loss first.

        Returns this rank's Packs, each with the log-probabilities of its supervised tokens.
        """
        packs, found = sorted(self.packs(batch), key=self.computed_tokens, reverse=True), []
        with self.mode(training=True), torch.enable_grad():
            for pack in packs:
                chunk_loss = loss(pack)
                with nullcontext() if pack is packs[-1] else self._keeping_gradients(), self._running(pack):
                    total, logprobs = self._enter(self._loss, pack, chunk_loss)
                    backward(total)
                found.append((pack, logprobs))
        return found

    @torch.no_grad()
    def states(self, pack: Pack) -> Tensor:
        """Returns a row for each supervised token, which `logits` turns into the logits that predict it."""
        with self._running(pack):
            return self._enter(self._states, pack)

    @torch.no_grad()
    def pack_logprobs(self, pack: Pack) -> Tensor:
        """Returns the log-probability of each of a Pack's supervised tokens."""
        states, targets = self.states(pack), self.tensor(pack.targets)
        chunks = ((self.logits(states[rows]), targets[rows]) for rows in self.head.chunks(states))
        return -torch.cat([functional.cross_entropy(*chunk, reduction="none") for chunk in chunks])

    @torch.no_grad()
    def hidden_states(self, pack: Pack) -> Tensor:
        """Returns the last layer's output at the places that predict supervised tokens."""
        with self._running(pack):
            return self._enter(self._hidden_states, pack)

    def all_states(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Returns the `states` of all these sequences, in their order and on every rank."""
        ends = np.cumsum([0, *(sequence.supervised_tokens for sequence in sequences)])
        found = None
        for pack in self.packs(sequences):
            states = self.states(pack)
            found = states.new_zeros(ends[-1], states.shape[1]) if found is None else found
            if pack.members:
                found[self.tensor(np.concatenate([np.arange(*ends[at : at + 2]) for at in pack.members]))] = states
        assert found is not None
        return self.group.all_reduce(found)

    @abstractmethod
    def packs(self, sequences: Sequence[TokenSequence]) -> list[Pack]:
        """Returns this rank's Packs of these sequences."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def _states(self, pack: Pack) -> Tensor: ...

    @abstractmethod
    def _hidden_states(self, pack: Pack) -> Tensor: ...

    @abstractmethod
    def _loss(self, pack: Pack, loss: ChunkLoss | PackLoss) -> tuple[Tensor, Tensor]:
        """Returns the Pack's loss, and the log-probabilities of its supervised tokens."""

    @abstractmethod
    def _sample(self, requests: Sequence[Request]) -> Iterator[Request]: ...

    def computed_tokens(self, pack: Pack) -> int:
        return len(pack.tree)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that set another engine up as this one is."""
        names = ("autocast", "pack_tokens", "recomputed_layers", "group", "entry")
        return {name: getattr(self, name) for name in names}

    @property
    def stops(self) -> list[int]:
        return [stop for stop in np.ravel(self.causal_lm.generation_config.eos_token_id).tolist() if stop is not None]

    @property
    def is_sharded(self) -> bool:
        return hasattr(self.entry, "reshard")

    def release_gathered(self) -> None:
        """After a pass with no backward, a sharded model still shows its gathered weights, not the trained ones."""
        if self.is_sharded:
            self.entry.reshard()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For trial passes: this rank computes every sequence, DDP exchanges nothing, and no gradient is left."""
        group, self.group = self.group, SINGLE_PROCESS
        try:
            with self._keeping_gradients():
                yield
        finally:
            self.group = group
            self.release_gathered()
            self.model.zero_grad()

    def _keeping_gradients(self) -> AbstractContextManager[Any]:
        """DDP need not send gradients until a Step's last Pack. FSDP sends them at once, having no room for them."""
        return getattr(self.entry, "no_sync", nullcontext)()

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return to_device(array, self.place)

    @contextmanager
    def mode(self, *, training: bool) -> Iterator[None]:
        if self.model.training == training:  # switching walks every module
            yield
            return
        self.model.train(training)
        try:
            yield
        finally:
            self.model.train(not training)

    def _precision(self) -> AbstractContextManager[Any]:
        return self.device.autocast() if self.autocast else nullcontext()

    def _enter(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._precision():
            return self.entry(partial(function, *arguments))

    def _running(self, pack: Pack) -> AbstractContextManager[Any]:
        """Sets the model up for a Pack. The backward pass needs that too, since recomputed layers run again in it."""
        return self._overriding({})

    @contextmanager
    def _overriding(self, overrides: Overrides) -> Iterator[None]:
        if torch.is_grad_enabled() and self.causal_lm.supports_gradient_checkpointing:
            keys = [(layer, "forward") for layer in self.layers[: self.recomputed_layers]]
            overrides = overrides | {key: partial(_recomputed, overrides.get(key, key[0].forward)) for key in keys}
        before = {(module, name): vars(module)[name] for module, name in overrides if name in vars(module)}
        for (module, name), value in overrides.items():
            vars(module)[name] = value
        try:
            with sdpa_kernel(SDPA_BACKENDS):
                yield
        finally:
            for module, name in overrides:
                del vars(module)[name]
            for (module, name), value in before.items():
                vars(module)[name] = value

    def _generate_singly(self, requests: Sequence[Request]) -> Iterator[Request]:
        return (self.generate([request], self.stops)[0] for request in requests)

    def generate(
        self,
        requests: Sequence[Request],
        stops: Sequence[int],
        add: Callable[[Sequence[Request], Tensor], None] = extend,
    ) -> Sequence[Request]:
        """Writes a batch of answers with transformers' `generate`, which only runs the model. `add` picks tokens."""

        def is_open(request: Request) -> bool:
            return not request.ids or (len(request.ids) < request.limit and request.ids[-1] not in stops)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            if rows := [row for row, request in enumerate(requests) if is_open(request)]:
                add([requests[row] for row in rows], logits[rows])
            tokens = torch.tensor([request.ids[-1] for request in requests])
            return functional.one_hot(tokens, logits.shape[1]).to(logits)

        def have_ended(*_: Any, **__: Any) -> Tensor:
            return self.tensor(np.array([not is_open(request) for request in requests]))

        ids = np.full((len(requests), max(len(request.prompt) for request in requests)), -1)
        for row, request in enumerate(requests):
            ids[row, -len(request.prompt) :], request.started = request.prompt, time.perf_counter()
        inputs = {"input_ids": self.tensor(ids.clip(0)), "attention_mask": self.tensor((ids >= 0).astype(np.int64))}
        longest = max(request.limit for request in requests)
        settings = {"max_new_tokens": longest, "eos_token_id": None, "synced_gpus": False}
        hooks = {"logits_processor": [choose], "stopping_criteria": [have_ended]}
        overrides = self._layer_overrides(0) | {(self.causal_lm, "forward"): self._own_forward}
        with torch.no_grad(), self._overriding(overrides):
            self._enter(partial(self.model.generate, **hooks, **inputs, **settings))
        return requests

    def _layer_overrides(self, tokens: int) -> Overrides:
        """Returns the stand-ins for a pass over a row of so many tokens."""
        return {}


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


class ReferenceEngine(Engine):
    """Runs nothing but the model's own code. Its states are the logits themselves."""

    def packs(self, sequences: Sequence[TokenSequence]) -> list[Pack]:
        return packs_for_rank(sequences, 0, self.group.rank, self.group.size)

    def logits(self, states: Tensor) -> Tensor:
        return states

    def _states(self, pack: Pack) -> Tensor:
        found = []
        for ids, places in map(self._inputs, pack.sequences):
            logits = self._own_forward(input_ids=ids, use_cache=False, logits_to_keep=places).logits[0]
            found.append(logits if len(logits) == len(places) else logits[places])  # some ignore logits_to_keep
        return torch.cat(found).float()

    def _hidden_states(self, pack: Pack) -> Tensor:
        inputs = map(self._inputs, pack.sequences)
        return torch.cat([self.decoder(input_ids=ids, use_cache=False)[0][0, at] for ids, at in inputs])

    def _loss(self, pack: Pack, loss: ChunkLoss | PackLoss) -> tuple[Tensor, Tensor]:
        logits = self._states(pack)
        logprobs = -functional.cross_entropy(logits, self.tensor(pack.targets), reduction="none")
        with without_autocast(logits):
            if isinstance(loss, PackLoss):
                return loss.of(logprobs), logprobs.detach()
            return loss(Chunk(slice(None), logits, logprobs, self.tensor(pack.weights))), logprobs.detach()

    def _sample(self, requests: Sequence[Request]) -> Iterator[Request]:
        return self._generate_singly(requests)

    def _inputs(self, sequence: TokenSequence) -> tuple[Tensor, Tensor]:
        """Returns the ids as a batch of one, and the places that predict the supervised ones."""
        return self.tensor(sequence.ids.astype(np.int64))[None], self.tensor(np.flatnonzero(sequence.weights) - 1)
