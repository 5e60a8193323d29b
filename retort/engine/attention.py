"""Retort's attention, plugged into transformers with no code per model family.

The model hands each mask rule (causal, sliding window, chunked) to `_bind_rule`, and each layer's queries, keys and
values to `_attend`, which passes them to the backend of the current pass. To the compiler, attention is one opaque
operator, so the same graph serves every Pack and every backend.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

IMPLEMENTATION = "retort"


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Which earlier positions a layer may attend to."""

    function: Callable[..., Tensor]
    window: int | None

    def allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        zero = query_positions.new_zeros(())
        return self.function(zero, zero, query_positions, key_positions)

    def is_causal(self, length: int) -> bool:
        """Says whether, in a sequence of this length, every token sees all the tokens before it."""
        return self.function is causal_mask_function or (self.window is not None and length <= self.window)

    @cached_property
    def is_sliding(self) -> bool:
        """Chunked attention has a window too, but there the first token of a chunk sees only itself."""
        if self.window is None:
            return False
        keys = torch.arange(self.window + 2)
        return torch.equal(self.allows(torch.tensor(self.window), keys), (keys > 0) & (keys <= self.window))


@dataclass(frozen=True)
class ScoreModifier:
    """How a layer turns query-key products into attention scores."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # one more score for each head, which takes weight and has no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def scores(self, products: Tensor) -> Tensor:
        scores = products * self.scale
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Inputs(NamedTuple):
    """One layer's call. The tensors are [tokens, heads, width], and keys and values may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    rule: MaskRule
    modifier: ScoreModifier


class AttentionBackend:
    """Computes attention for every layer of one pass. Autograd doesn't look inside it."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Returns the output and, if `backward` needs it, the scores' log-sum-exp as [heads, tokens]."""
        raise NotImplementedError

    def backward(self, inputs: Inputs, output: Tensor, logsumexp: Tensor, gradient: Tensor) -> list[Tensor]:
        """Returns the gradients of the queries, the keys, the values and any sinks."""
        raise NotImplementedError


def without_autocast(tensor: Tensor) -> torch.autocast:
    """Turns autocast off for this tensor's device. `meta` has none."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def to_device(array: NDArray[Any], device: torch.device | str) -> Tensor:
    """Copies an array without waiting for the work that a GPU has queued."""
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass(frozen=True)
class _Handle:
    """Stands in for the attention mask. An operator takes only tensors and numbers, so it is a key of `_bound`."""

    key: Tensor

    def __getitem__(self, slices: tuple[slice, ...]) -> "_Handle":
        """Gemma 4 slices its masks even when it keeps every query."""
        if any(part.start or part.stop is not None for part in slices):
            raise NotImplementedError("this model attends with only some of its queries")
        return self


_keys = count()
_bound: dict[int, tuple[AttentionBackend, MaskRule]] = {}
_current: ContextVar[tuple[AttentionBackend, list[int]]] = ContextVar("attention")


@contextmanager
def attending_with(backend: AttentionBackend) -> Iterator[None]:
    """Makes this the backend of the passes in the block. Their backward passes must be in the block too."""
    keys: list[int] = []
    token = _current.set((backend, keys))
    try:
        yield
    finally:
        _current.reset(token)
        for key in keys:
            del _bound[key]


def _bind_rule(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Handle:
    backend, keys = _current.get()
    keys.append(key := next(_keys))
    _bound[key] = backend, MaskRule(mask_function, local_size)
    return _Handle(torch.tensor([key], device="cpu"))


def _forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, handle: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    backend, rule = _bound[handle.tolist()[0]]
    # Some models' query-key products are in the thousands, where autocast would lose the differences that matter.
    with without_autocast(query):
        output, logsumexp = backend.forward(Inputs(query, key, value, rule, ScoreModifier(scale, softcap, sinks)))
    return output.contiguous(), _empty_logsumexp(query) if logsumexp is None else logsumexp.contiguous()


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    gradient: Tensor,
    scale: float,
    softcap: float | None,
) -> list[Tensor]:
    backend, rule = _bound[handle.tolist()[0]]
    inputs = Inputs(query, key, value, rule, ScoreModifier(scale, softcap, sinks))
    with without_autocast(query):
        return [part.contiguous() for part in backend.backward(inputs, output, logsumexp, gradient)]


def _empty_logsumexp(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[2]), _empty_logsumexp(query)


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:4] if tensor is not None]


def _operator(name: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Registers an operator without `custom_op`, whose autograd wrapper would add to the time of every call."""
    torch.library.define(f"retort::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"retort::{name}", "default", function)
    torch.library.register_fake(f"retort::{name}", shapes)
    return getattr(torch.ops.retort, name).default


_forward_operator = _operator("attention", _forward, _forward_shapes)
_backward_operator = _operator("attention_backward", _backward, _backward_shapes)


class _Attention(torch.autograd.Function):
    """Outside the compiler it skips the operators, whose dispatch takes time."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        handle: Tensor,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        forward: Any = _forward_operator if torch.compiler.is_compiling() else _forward
        output, logsumexp = forward(query, key, value, sinks, handle, scale, softcap)
        ctx.save_for_backward(query, key, value, sinks, handle, output, logsumexp)
        ctx.scale, ctx.softcap = scale, softcap
        return output

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        backward: Any = _backward_operator if torch.compiler.is_compiling() else _backward
        gradients = backward(*ctx.saved_tensors, outer[0].contiguous(), ctx.scale, ctx.softcap)
        return *gradients, *[None] * (7 - len(gradients))


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Handle,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, rotary embeddings hand back queries and keys in fp32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    return _Attention.apply(query, key, value, s_aux, attention_mask.key, scale, softcap).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _bind_rule)
