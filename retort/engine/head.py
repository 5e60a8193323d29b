"""The output head and the loss, a chunk at a time, so that logits never exist for a whole Pack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from retort.engine.attention import without_autocast
from retort.engine.packing import Pack

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**26}  # fewer would make the head's matrix products slower


class Chunk(NamedTuple):
    """Some of a Pack's supervised tokens, while their logits exist."""

    rows: slice  # which of the Pack's they are
    logits: Tensor
    logprobs: Tensor  # of the tokens themselves
    weights: Tensor


ChunkLoss = Callable[[Chunk], Tensor]


class PackLoss(NamedTuple):
    """A loss that is no sum over tokens, as DPO's isn't. It is a function of all a Pack's log-probabilities."""

    of: Callable[[Tensor], Tensor]


# Given a Pack, a loss returns the function that sums over one of that Pack's chunks, or one of the whole Pack.
Loss = Callable[[Pack], ChunkLoss | PackLoss]


def cross_entropy(_: Pack) -> ChunkLoss:
    return lambda chunk: -(chunk.logprobs * chunk.weights).sum()


class Head:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        self.linear = model.get_output_embeddings()
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.vocabulary = config.vocab_size

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.linear(hidden).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def loss(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, loss: ChunkLoss | PackLoss
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss, to differentiate, and each target's log-probability."""
        trained = [parameter for parameter in self.linear.parameters() if parameter.requires_grad]
        if not isinstance(loss, PackLoss):
            return _EagerGradient.apply(self, loss, targets, weights, hidden, *trained)
        logprobs = (self._recomputed_logprobs if trained else self._frozen_logprobs)(hidden, targets)
        with without_autocast(hidden):
            return loss.of(logprobs), logprobs.detach()

    def _frozen_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each depends on its own hidden state alone, so its gradient can be taken now and scaled later."""
        states, ones = hidden.detach().requires_grad_(), torch.ones_like(targets, dtype=torch.float32)
        total, logprobs = self.loss(states, targets, ones, lambda chunk: chunk.logprobs.sum())
        linear = (hidden.float() * torch.autograd.grad(total, states)[0]).sum(1)
        return logprobs + (linear - linear.detach())

    def _recomputed_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The head's own gradient sums over the tokens, so the backward pass makes each chunk's logits again."""

        def of_chunk(states: Tensor, ids: Tensor) -> Tensor:
            return -functional.cross_entropy(self.logits(states), ids, reduction="none")

        size = self.chunks(hidden)[0].stop
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def chunks(self, hidden: Tensor) -> list[slice]:
        most = max(1, CHUNK_LOGITS["cpu" if hidden.is_cpu else "cuda"] // self.vocabulary)
        return [slice(start, start + most) for start in range(0, len(hidden), most)]


class _LogProbs(torch.autograd.Function):
    """Gives the targets' log-probabilities. Its gradient overwrites what it kept, where autograd's makes two more."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        ctx.save_for_backward(logprobs, targets[:, None])
        return logprobs.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None]:
        (logprobs, targets), gradient = ctx.saved_tensors, outer[0][:, None]
        return logprobs.exp_().mul_(-gradient).scatter_add_(1, targets, gradient), None


class _EagerGradient(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so they are neither kept nor computed again."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, loss: ChunkLoss, targets: Tensor, weights: Tensor, hidden: Tensor, *trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs, total = torch.empty_like(weights), weights.new_zeros(())
        gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (hidden, *trained)]
        for rows in head.chunks(hidden):
            with torch.enable_grad():
                states = hidden[rows].detach().requires_grad_()
                logits = head.logits(states)
                chunk = Chunk(rows, logits, _LogProbs.apply(logits, targets[rows]), weights[rows])
                with without_autocast(hidden):
                    part = loss(chunk)
                    logprobs[rows], total = chunk.logprobs.detach(), total + part.detach()
                    del chunk, logits
                    found = torch.autograd.grad(part, [states, *trained])
            for gradient, addend in zip([gradients[0][rows], *gradients[1:]], found, strict=True):
                gradient += addend
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * outer[0] for gradient in ctx.saved_tensors)
