"""The start-up comparison that decides whether a model takes the fast path."""

import copy
from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from retort.console import say
from retort.encoding import Encoded
from retort.engine.engine import Runner
from retort.engine.packing import Pack
from retort.errors import first_line

PROBE_SEQUENCES = 3
ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention"}
# The mean difference between the two paths' token losses that rounding can explain.
TOLERANCE = {"fp32": 2e-4, "fp16": 0.02, "bf16": 0.1}


def checked(runner: Runner, examples: Sequence[Encoded], new_tokens: int = 0) -> Runner:
    """The runner if it agrees with the stock path on these examples; else the stock one, with a line on why."""
    if not runner.fast:
        return runner
    stock = copy.copy(runner)
    stock.fast = False
    longest = max(example.length for example in examples) + new_tokens
    own = _unfit_architecture(runner.causal_lm, longest) or _disagreement(runner, stock, _probe(examples))
    if not (objection := next(filter(None, runner.team.each(lambda: own)), None)):
        return runner
    say("speed", f"Taking the stock forward pass, one example at a time: {objection}.", "yellow")
    return stock


def _unfit_architecture(model: PreTrainedModel, longest: int) -> str | None:
    """Faults that can be too faint, or too rare, for one Pack to show."""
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


def _probe(examples: Sequence[Encoded]) -> Pack:
    """A few short sequences, then the longest: it is the one that windows and position limits touch."""
    sequences = sorted((sequence for example in examples for sequence in example.sequences), key=len)
    chosen = [*sequences[:-1][: PROBE_SEQUENCES - 1], sequences[-1]]
    return Pack.of(chosen, range(len(chosen)))


@torch.no_grad()
def _disagreement(fast: Runner, stock: Runner, pack: Pack) -> str | None:
    fast.model.eval()
    expected = stock.cross_entropy(pack)[1]
    try:
        difference = (fast.cross_entropy(pack)[1] - expected).abs().mean().item()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an architecture or a kernel can fail in any way
        return f"the fast path failed here ({type(error).__name__}: {first_line(error)})"
    if not difference <= TOLERANCE[fast.device.precision]:
        return f"the fast path's token losses differ from it by {difference:.2g}"
    return None
