"""Running a model on a Pack: by the fast path, or by the stock forward pass where that one can't be trusted."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import call
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import PeftModel
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from retort.device import Device
from retort.encoding import TokenSequence
from retort.engine.attention import IMPLEMENTATION, Layout, TreeAttention
from retort.engine.fused import fused_forwards
from retort.engine.head import Head, TokenTerm
from retort.engine.packing import Pack, packs_for_rank
from retort.team import SOLO, Team

# cuDNN is left out because it keeps a graph for every input shape, and here nearly every input has its own.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Runner:
    """A model with the way to run it. The model itself stays as stock code expects to find it."""

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        device: Device,
        *,
        fast: bool,
        autocast: bool,
        team: Team = SOLO,
        entry: Any = call,
    ) -> None:
        """The team's ranks share the work of each pass, and `entry` makes it, as DDP or FSDP need it made."""
        self.model, self.team, self.entry = model, team, entry
        self.causal_lm: PreTrainedModel = model.get_base_model() if isinstance(model, PeftModel) else model
        self.device = device
        self.fast = fast
        self.autocast = autocast
        self.head = Head(self.causal_lm)
        # Only in training. The gates and teachers run each layer's own code, as whoever serves the model will.
        self.lean = fused_forwards(self.causal_lm, device.dtype) if autocast else {}
        # The class's own forward, whatever a trainer later sets on the instance.
        self._stock_forward = type(self.causal_lm).forward

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device.place, non_blocking=True)  # so as not to wait for the GPU

    def precision(self) -> AbstractContextManager[Any]:
        return self.device.autocast() if self.autocast else nullcontext()

    @contextmanager
    def on_path(self) -> Iterator[None]:
        """Sets the model up for this runner's path. Hold it through the backward pass too, since recomputed
        layers run again in it."""
        config = self.causal_lm.config.get_text_config()
        previous = config._attn_implementation
        if previous == IMPLEMENTATION:
            yield
            return
        config._attn_implementation, lean = (IMPLEMENTATION, self.lean) if self.fast else (previous, {})
        for module, forward in lean.items():
            vars(module)["forward"] = forward
        try:
            with sdpa_kernel(BACKENDS):
                yield
        finally:
            config._attn_implementation = previous
            for module in lean:
                del vars(module)["forward"]

    def hidden_states(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        with self.on_path():
            output = self.causal_lm.base_model(
                input_ids=ids[None],
                position_ids=positions[None],
                # With a mask present, transformers adds no rule of its own for restarting positions.
                attention_mask=torch.ones_like(ids[None]),
                use_cache=False,
                layout=layout,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def cross_entropy(self, pack: Pack, terms: Sequence[TokenTerm] = ()) -> tuple[Tensor, Tensor]:
        """The weighted sum of the Pack's token losses with any terms, and each supervised token's cross-entropy."""
        found: tuple[Tensor, Tensor] = self.entry(lambda: self._cross_entropy(pack, terms))
        return found

    def _cross_entropy(self, pack: Pack, terms: Sequence[TokenTerm]) -> tuple[Tensor, Tensor]:
        targets, weights = self.tensor(pack.targets), self.tensor(pack.weights)
        states = self._states(pack)
        if self.fast:
            with self.precision():
                return self.head.cross_entropy(states, targets, weights, terms)
        losses = functional.cross_entropy(states, targets, reduction="none")
        return sum((term(states, slice(None)) for term in terms), losses @ weights), losses.detach()

    @torch.no_grad()
    def supervised_states(self, sequences: Sequence[TokenSequence], pack_tokens: int) -> Tensor:
        """A row for each supervised token, in order, that `logits` can turn into its logits later."""
        ends = np.cumsum([0, *(sequence.supervised_tokens for sequence in sequences)])
        found = None
        for pack in self.share(sequences, pack_tokens):
            states = self.states(pack)
            found = states.new_zeros(ends[-1], states.shape[1]) if found is None else found
            if pack.members:
                found[self.tensor(np.concatenate([np.arange(*ends[at : at + 2]) for at in pack.members]))] = states
        assert found is not None
        return self.team.total(found)

    def logits(self, states: Tensor) -> Tensor:
        with self.precision():
            return self.head.logits(states) if self.fast else states

    def share(self, sequences: Sequence[TokenSequence], pack_tokens: int) -> list[Pack]:
        """This rank's Packs of these sequences. The stock path takes one sequence at a time."""
        return packs_for_rank(sequences, pack_tokens if self.fast else 0, self.team.rank, self.team.size)

    @torch.no_grad()
    def token_losses(
        self, sequences: Sequence[TokenSequence], pack_tokens: int
    ) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """As each of this rank's sequences is finished: its index, and the loss of each of its supervised tokens."""
        self.model.eval()
        for pack in self.share(sequences, pack_tokens):
            losses = self.cross_entropy(pack)[1].cpu().numpy()
            ends = np.cumsum([sequence.supervised_tokens for sequence in pack.sequences])
            yield from zip(pack.members, np.split(losses, ends[:-1]), strict=bool(pack.members))

    def states(self, pack: Pack) -> Tensor:
        """At the places that predict supervised tokens: the hidden states, or on the stock path the logits."""
        states: Tensor = self.entry(lambda: self._states(pack))
        return states

    def _states(self, pack: Pack) -> Tensor:
        with self.precision(), self.on_path():
            if not self.fast:
                return torch.cat([self._stock_logits(sequence) for sequence in pack.sequences])
            layout = TreeAttention(pack.tree, torch.device(self.device.place))
            hidden = self.hidden_states(self.tensor(pack.tree.ids), self.tensor(pack.tree.positions), layout)
            return hidden[self.tensor(pack.sources)]

    def _stock_logits(self, sequence: TokenSequence) -> Tensor:
        ids = self.tensor(sequence.ids.astype(np.int64))
        supervised = self.tensor(np.flatnonzero(sequence.weights))
        # Counted from the end, which is right whether or not the model honours logits_to_keep.
        kept = len(sequence) - int(np.flatnonzero(sequence.weights)[0]) + 1
        output = self._stock_forward(self.causal_lm, input_ids=ids[None], use_cache=False, logits_to_keep=kept)
        logits: Tensor = output.logits[0, supervised - 1 - len(sequence)]
        return logits.float()
