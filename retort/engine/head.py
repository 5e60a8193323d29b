"""The output head and its cross-entropy, a chunk at a time, so that logits never exist for a whole Pack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

# Logits per chunk. A CPU is fastest on what its allocator reuses; a GPU on large products.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**26}


# A further loss: from some supervised tokens' logits, and which of a Pack's they are, to their weighted sum.
TokenTerm = Callable[[Tensor, slice], Tensor]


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

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, terms: Sequence[TokenTerm] = ()
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the tokens' losses with any terms, to differentiate, and each token's cross-entropy."""
        if torch.is_grad_enabled():
            trained = [parameter for parameter in self.linear.parameters() if parameter.requires_grad]
            return _EagerGradient.apply(self, terms, targets, weights, hidden, *trained)
        losses = torch.cat([self.losses(hidden[rows], targets[rows]) for rows in self.chunks(hidden)])
        return (losses * weights).sum(), losses

    def losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(hidden), targets, reduction="none")

    def chunks(self, hidden: Tensor) -> list[slice]:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // self.vocabulary)
        return [slice(start, start + size) for start in range(0, len(hidden), size)]


class _EagerGradient(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so they are neither kept nor computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        terms: Sequence[TokenTerm],
        targets: Tensor,
        weights: Tensor,
        hidden: Tensor,
        *trained: Tensor,
    ) -> tuple[Tensor, Tensor]:
        losses, loss = torch.empty_like(weights), weights.new_zeros(())
        gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (hidden, *trained)]
        for rows in head.chunks(hidden):
            with torch.enable_grad():
                chunk = hidden[rows].detach().requires_grad_()
                logits = head.logits(chunk)
                chunk_losses = functional.cross_entropy(logits, targets[rows], reduction="none")
                with torch.autocast(hidden.device.type, enabled=False):
                    chunk_total = sum((term(logits, rows) for term in terms), chunk_losses @ weights[rows])
            with torch.autocast(hidden.device.type, enabled=False):
                parts = torch.autograd.grad(chunk_total, [chunk, *trained])
            losses[rows], loss = chunk_losses, loss + chunk_total
            for total, part in zip([gradients[0][rows], *gradients[1:]], parts, strict=True):
                total += part
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(losses)
        return loss, losses

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * outer[0] for gradient in ctx.saved_tensors)
