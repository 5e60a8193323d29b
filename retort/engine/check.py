"""The start-up check: the fast path against the reference path, with this model on this device.

Rounding alone makes the two differ, by an amount that depends on the model, the precision and the position. So the
check measures that noise: it runs the reference again with its embeddings changed by one rounding error. A hidden state
or a gradient that differs by several times its noise is a fault.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from retort.engine.engine import Engine, ReferenceEngine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.memory import free_bytes
from retort.engine.packing import Ids
from retort.engine.padded import PaddedEngine
from retort.engine.probes import CACHED, HIDDEN, LONG_PIECE, Probes, Quantities, local_shard
from retort.errors import RunError, first_line
from retort.io.console import say
from retort.model.architecture import has_recurrent_layers
from retort.tokenization.encoder import Encoded

NEGLIGIBLE = 1e-4  # a relative difference that needs no explaining
NOISE_FACTOR = 4
BYTES_PER_SCORE = 12  # three fp32 tensors
NOISE_DRAWS, DRAWS_FOR_A_NEAR_MISS = 6, 18  # at most, and only while a difference is unexplained


def checked(engine: FastEngine, examples: Sequence[Encoded], new_tokens: int = 0) -> Engine:
    """Drops each speed-up that fails or differs on these examples, and says so.

    Returns the reference engine if Packs themselves do.
    """
    reference = ReferenceEngine(engine.model, engine.device, **engine.options)
    sequences = [sequence.ids for example in examples for sequence in example.sequences]
    config, longest = engine.decoder.config, max(map(len, sequences)) + new_tokens
    objection: str | None = "at these lengths, this model's position embeddings depend on the longest example of a Pack"
    if not _rotary_follows_length(config, longest):
        if reason := _needs_own_rows(engine.causal_lm, max(longest, engine.pack_tokens)):
            say("speed", f"Using padded batches, since {reason}.")
            engine = PaddedEngine.like(engine)
            if not has_recurrent_layers(engine.causal_lm):  # padding a prompt would move its tokens' places too
                engine.drop(Speedup.KV_CACHE)
        with _adapters_in_effect(engine):
            objection = _drop_faulty(engine, _Comparison(reference, sequences))
    if objection:
        say("speed", f"Taking the reference path, one example at a time: {objection}.", "yellow")
    return reference if objection else engine


def _drop_faulty(engine: FastEngine, comparison: "_Comparison") -> str | None:
    """Adds the speed-ups back one by one if they fail together. Returns what is wrong even without any."""
    if not comparison.fault_of(engine):
        return None
    wanted, kept = engine.speedups, frozenset[Speedup]()
    try:
        engine.speedups = kept
        if fault := comparison.fault_of(engine):
            return f"with Packs, {fault}"
        for speedup in (speedup for speedup in Speedup if speedup in wanted):
            engine.speedups = kept | {speedup}
            if fault := comparison.fault_of(engine):
                say("speed", f"Going on without {speedup}: {fault}.", "yellow")
                engine.drop(speedup)
            kept = engine.speedups
    except torch.OutOfMemoryError:
        engine.speedups = wanted  # for the next try
        raise
    return None


def _forget_failed_pass(engine: Engine, failure: str) -> None:
    """Resets FSDP, which would else leave gradients out of all later passes. Before torch 2.13 it can't be."""
    if engine.is_sharded and not hasattr(engine.entry, "reset_iter_state"):
        raise RunError(
            f"On the fast path, {failure}, and this torch can't go on from that with a sharded model. "
            "Set train.compile=false or, if that doesn't help, train.fast_path=false."
        )
    if engine.is_sharded:
        engine.entry.reset_iter_state()


def _needs_own_rows(model: PreTrainedModel, longest_row: int) -> str | None:
    """Finds the faults of a shared row that can be too faint, or too rare, for one Pack to show."""
    config = model.config.get_text_config()
    if has_recurrent_layers(model):
        return "this model has recurrent or convolutional layers, which would mix the examples of one row"
    if getattr(config, "attn_temperature_tuning", False) and longest_row + 1 >= config.floor_scale:
        return "at these lengths, this model scales attention by a token's place in its row"
    return None


def _rotary_follows_length(config: PreTrainedConfig, longest: int) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return False
    return bool(longest > rope.get("original_max_position_embeddings", config.max_position_embeddings))


class _Comparison:
    """Holds the reference's results and their noise. All ranks make the same passes, and come to the same verdict."""

    def __init__(self, reference: Engine, sequences: Sequence[Ids]) -> None:
        # The reference's attention may hold all its scores at once, which a very long sequence leaves no memory for.
        heads = getattr(reference.causal_lm.config.get_text_config(), "num_attention_heads", 1)
        free = min(reference.group.all_gather(lambda: free_bytes(reference.device)))
        longest = max(LONG_PIECE, math.isqrt(int(max(free, 0) / 2 / (heads * BYTES_PER_SCORE))))
        self.reference, self.probes = reference, Probes([ids[:longest] for ids in sequences])
        self.expected = reference.group.everywhere(lambda: self.probes.measure(reference))
        self.sizes = {name: _norms(quantity) for name, quantity in self.expected.items()}
        self.noise = {name: torch.zeros_like(size) for name, size in self.sizes.items()}
        self.draws = 0
        self.has_experts = any("experts" in name for name, _ in reference.model.named_modules())

    def fault_of(self, engine: FastEngine) -> str | None:
        group, errors = engine.group, dict[str, Tensor]()

        def run() -> str | None:
            try:
                errors.update(self._distances(self.probes.measure(engine)))
                self.probes.try_dropout(engine)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # an architecture, a kernel or a compiler can fail in any way
                failure = f"the pass failed ({type(error).__name__}: {first_line(error)})"
                _forget_failed_pass(engine, failure)
                return failure
            return None

        if failure := next(filter(None, group.all_gather(run)), None):
            return failure
        while True:
            excess, fault = max(group.all_gather(lambda: self._unexplained(errors)))
            if not fault or self.draws >= (DRAWS_FOR_A_NEAR_MISS if excess < 1.5 else NOISE_DRAWS):
                return fault or None
            group.all_gather(self._draw_noise)

    def _distances(self, found: Quantities) -> dict[str, Tensor]:
        return {name: _norms(quantity, self.expected[name]) for name, quantity in found.items()}

    def _draw_noise(self) -> None:
        self.draws += 1
        with _rounding_error(self.reference, seed=self.draws):
            for name, distances in self._distances(self.probes.measure(self.reference)).items():
                self.noise[name] = self.noise[name].maximum(distances)

    def _typical_noise(self, name: str) -> Tensor:
        # Where rounding picks another expert, the output jumps, and no number of draws finds every such place.
        return (self.noise[name] / self.sizes[name]).nan_to_num().quantile(1.0 if self.has_experts else 0.5)

    def _unexplained(self, errors: dict[str, Tensor]) -> tuple[float, str]:
        """Returns the first fault, as a multiple of its limit and in words. Without one, those are 0 and ""."""
        for name, error in errors.items():
            size, noise = self.sizes[name], self.noise[name]
            typical = self._typical_noise(HIDDEN if name == CACHED else name)
            allowed = torch.maximum(NOISE_FACTOR * noise.maximum(typical * size), NEGLIGIBLE * size)
            # Where the reference itself overflows, as it can in fp16, there is nothing to compare with.
            if (is_off := allowed.isfinite() & ~(error <= allowed)).any():
                excess, worst = (error / allowed).where(is_off, 0).nan_to_num(torch.inf).max(0)
                share, limit = (float(x[worst] / size[worst]) for x in (error, allowed))
                fault = f"{name} differ from the reference path's by {share:.2%}, where rounding explains {limit:.2%}"
                return float(excess), fault
        return 0, ""


def _norms(quantity: Any, origin: Any = None) -> Tensor:
    """Returns the length of each row or tensor, or its distance from its counterpart in `origin`."""
    if isinstance(quantity, Tensor):
        return (quantity.float() if origin is None else quantity.float() - origin).norm(dim=1).cpu()
    parts = quantity if origin is None else map(torch.sub, quantity, origin)
    return torch.stack([part.norm() for part in parts]).cpu()


@contextmanager
def _adapters_in_effect(engine: Engine) -> Iterator[None]:
    """Adds noise to LoRA's B for the block. It starts at zero, which hides the adapter and half of its gradients."""
    generator, saved = torch.Generator().manual_seed(0), []
    with torch.no_grad():
        for layer in (module for module in engine.model.modules() if isinstance(module, LoraLayer)):
            for name, b in layer.lora_B.items():
                if b.weight.requires_grad:
                    saved.append((weight := local_shard(b.weight), weight.clone()))
                    deviation = 0.1 / (layer.scaling[name] * layer.r[name] ** 0.5)
                    weight += deviation * torch.randn(weight.shape, generator=generator).to(weight.device)
    try:
        yield
    finally:
        with torch.no_grad():
            for weight, original in saved:
                weight.copy_(original)


@contextmanager
def _rounding_error(engine: Engine, seed: int) -> Iterator[None]:
    """Moves each embedding by about one rounding error, after which every later rounding falls differently."""
    generator, error = torch.Generator().manual_seed(seed), torch.finfo(engine.device.dtype).eps / 2

    def perturb(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        factors = 1 + error * torch.randn(output.shape, generator=generator).to(output.device)
        return (output * factors).to(output.dtype)

    with engine.causal_lm.get_input_embeddings().register_forward_hook(perturb):
        yield
