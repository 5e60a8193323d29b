"""The start-up check: the fast path against the reference path, with this model on this device.

Rounding alone makes the two differ, by an amount that depends on the model, the precision and the position. So the
check measures that noise: it runs the reference again with its embeddings changed by one rounding error. A hidden state
or a gradient that differs by several times its noise is a fault.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from retort.console import say
from retort.encoding import Encoded, TokenSequence
from retort.engine.decoding import Decoder
from retort.engine.engine import Engine, ReferenceEngine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.head import cross_entropy
from retort.engine.packing import Ids, Pack, in_order
from retort.engine.sampling import Request
from retort.errors import RunError, first_line
from retort.memory import free_bytes

ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention"}
# Of the pieces that get logits and a backward pass. The longer one spans several of a kernel's tiles.
SHORT_PIECE, LONG_PIECE, SUPERVISED_TOKENS = 40, 320, 12
NEGLIGIBLE = 1e-4  # a relative difference that needs no explaining
NOISE_FACTOR = 4
BYTES_PER_SCORE = 12  # three fp32 tensors
NOISE_DRAWS, DRAWS_FOR_A_NEAR_MISS = 6, 18  # at most, and only while a difference is unexplained
HIDDEN, CACHED = "hidden states", "hidden states in generation"
LOGPROBS, GRADIENTS = "log-probabilities", "gradients"
# Each quantity is a matrix with a row for each position, or a list with a tensor for each trained weight.
Quantities = dict[str, Any]


def checked(engine: FastEngine, examples: Sequence[Encoded], new_tokens: int = 0) -> Engine:
    """Drops each speed-up that fails or differs on these examples, and says so.

    Returns the reference engine if Packs themselves do.
    """
    reference = ReferenceEngine(
        engine.model, engine.device, autocast=engine.autocast, team=engine.team, entry=engine.entry
    )
    reference.pack_tokens, reference.recomputed_layers = engine.pack_tokens, engine.recomputed_layers
    sequences = [sequence.ids for example in examples for sequence in example.sequences]
    if not (objection := _unfit_architecture(engine.causal_lm, max(map(len, sequences)) + new_tokens)):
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


def _unfit_architecture(model: PreTrainedModel, longest: int) -> str | None:
    """Finds the faults that can be too faint, or too rare, for one Pack to show."""
    config = model.config.get_text_config()
    if getattr(model, "_is_stateful", False) or set(getattr(config, "layer_types", None) or ()) - ATTENTION_ONLY:
        return "this model has recurrent or convolutional layers, which would mix the examples of a Pack"
    if _rotary_follows_length(config, longest):
        return "at these lengths, this model's position embeddings depend on the longest example of a Pack"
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
        free = min(reference.team.each(lambda: free_bytes(reference.device)))
        longest = max(LONG_PIECE, math.isqrt(int(max(free, 0) / 2 / (heads * BYTES_PER_SCORE))))
        self.reference, self.probes = reference, _Probes([ids[:longest] for ids in sequences])
        self.expected = reference.team.everywhere(lambda: self.probes.measure(reference))
        self.sizes = {name: _norms(quantity) for name, quantity in self.expected.items()}
        self.noise = {name: torch.zeros_like(size) for name, size in self.sizes.items()}
        self.draws = 0
        self.has_experts = any("experts" in name for name, _ in reference.model.named_modules())

    def fault_of(self, engine: FastEngine) -> str | None:
        team, errors = engine.team, dict[str, Tensor]()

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

        if failure := next(filter(None, team.each(run)), None):
            return failure
        while True:
            excess, fault = max(team.each(lambda: self._unexplained(errors)))
            if not fault or self.draws >= (DRAWS_FOR_A_NEAR_MISS if excess < 1.5 else NOISE_DRAWS):
                return fault or None
            team.each(self._draw_noise)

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


class _Probes:
    """The shortest and the longest sequence for hidden states, and pieces for all that takes more memory."""

    def __init__(self, sequences: Sequence[Ids]) -> None:
        by_length = sorted(sequences, key=len)
        shortest, middle, longest = by_length[0], by_length[len(by_length) // 2], by_length[-1]
        half = SHORT_PIECE // 2
        # The two ends keep a shared prefix and a difference. The last piece shares nothing, so a leak shows most in it.
        pieces = [np.concatenate([ids[:half], ids[half:][-half:]]) for ids in (shortest, middle)]
        pieces += [np.concatenate([longest[:half], longest[half:][half - LONG_PIECE :]]), longest[-half:]]
        self.pieces = [_supervised(ids, SUPERVISED_TOKENS) for ids in pieces]
        whole = [shortest, longest, *pieces]
        self.pack = Pack.of([_supervised(ids, len(ids)) for ids in whole], in_order(whole)[0])
        # For generation, each sequence but the last piece is a prompt and a few given tokens. These are their rows.
        ends = np.cumsum([sequence.supervised_tokens for sequence in self.pack.sequences])
        self.answers = [
            (whole[member], np.arange(end - min(3 + member % 3, len(whole[member]) - 1), end))
            for member, end in zip(self.pack.members, ends, strict=True)
            if member < len(whole) - 1
        ]

    def measure(self, engine: Engine) -> Quantities:
        with engine.alone():
            with engine.mode(training=False):
                found: Quantities = {HIDDEN: engine.hidden_states(self.pack)}
                if not isinstance(engine, FastEngine):
                    found[CACHED] = found[HIDDEN][engine.tensor(np.concatenate([rows for _, rows in self.answers]))]
                elif Speedup.KV_CACHE in engine.speedups:
                    found[CACHED] = _GivenTokens(engine).hidden_states([(ids, len(rows)) for ids, rows in self.answers])
                if not _trained(engine):
                    logprobs = dict(engine.logprobs(self.pieces))
                    return found | {
                        LOGPROBS: [torch.from_numpy(np.concatenate([logprobs[at] for at in sorted(logprobs)]))]
                    }
            with engine.mode(training=True), _without_dropout(engine.model):
                return found | self._backward(engine)

    def try_dropout(self, engine: FastEngine) -> None:
        """Layers with dropout get a graph of their own, whose results can't be compared. It must at least run."""
        if Speedup.COMPILED_LAYERS in engine.speedups and _trained(engine) and _with_dropout(engine.model):
            with engine.alone():
                self._backward(engine)

    def _backward(self, engine: Engine) -> Quantities:
        passes = engine.forward_backward(self.pieces, cross_entropy, lambda loss: (loss / SUPERVISED_TOKENS).backward())
        logprobs = {
            member: part
            for pack, found in passes
            for member, part in zip(
                pack.members, found.split([s.supervised_tokens for s in pack.sequences]), strict=True
            )
        }
        engine.release_gathered()
        gradients = [_local(torch.zeros_like(p) if p.grad is None else p.grad) for p in _trained(engine)]
        return {LOGPROBS: [torch.cat([logprobs[at] for at in sorted(logprobs)])], GRADIENTS: gradients}


class _GivenTokens(Decoder):
    """Writes given tokens instead of choosing them, so that the reference's hidden states are the expected ones."""

    def __init__(self, engine: FastEngine) -> None:
        super().__init__(engine, stops=(), most_answers=3, cache_tokens=2**30)  # so that some prompts have to wait

    def hidden_states(self, answers: Sequence[tuple[Ids, int]]) -> Tensor:
        """Takes each sequence with the count of its last tokens to write, and returns the states that predict those."""
        self.sequences, self.found = [ids for ids, _ in answers], [list[Tensor]() for _ in answers]
        list(self.run([Request(at, ids[:-count], count) for at, (ids, count) in enumerate(answers)]))
        return torch.stack([state for states in self.found for state in states])

    def extend(self, requests: Sequence[Request], hidden: Tensor) -> None:
        for request, state in zip(requests, hidden, strict=True):
            self.found[request.index].append(state)
            request.ids.append(int(self.sequences[request.index][len(request.tokens)]))


def _supervised(ids: Ids, last: int) -> TokenSequence:
    return TokenSequence(ids, (np.arange(len(ids)) >= max(1, len(ids) - last)).astype(np.float32))


def _trained(engine: Engine) -> list[nn.Parameter]:
    return [parameter for parameter in engine.model.parameters() if parameter.requires_grad]


def _local(tensor: Any) -> Tensor:
    """Returns this rank's shard of a sharded tensor, or else the tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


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
                    saved.append((weight := _local(b.weight), weight.clone()))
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


def _with_dropout(model: nn.Module) -> list[nn.Module]:
    def has_dropout(module: nn.Module) -> bool:
        rates = (
            value
            for name, value in vars(module).items()
            if "dropout" in name or "jitter" in name or "layerdrop" in name
        )
        return (
            module.p > 0 if isinstance(module, nn.Dropout) else any(isinstance(rate, float) and rate for rate in rates)
        )

    return list(filter(has_dropout, model.modules()))


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Leaves the other modules in train mode, so that the graph that is checked is the one that will train."""
    modules = _with_dropout(model)
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True
