"""Compiling each decoder layer as transformers and PEFT wrote it. Layers of one kind share a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config
from torch._functorch import config as autograd_config
from torch.fx.experimental import _config as shape_config

from retort.engine.engine import Overrides
from retort.model.device import Device

# For `auto`. These are estimates for a recent GPU and its host.
COMPILE_SECONDS = 60
HOST_SECONDS_SAVED = {"training": 1.5e-3, "decoding": 0.3e-3}  # in each layer of each pass
DEVICE_SHARE_SAVED, OPERATIONS_PER_SECOND = 0.15, 5e14
MOST_GRAPHS = 64  # in a process, for all its models; a model in training takes up to five
OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # round where the model's own code does, as it will when it is served
    "size_asserts": False,  # they add to the host's time for every call
}


def should_compile(setting: bool | Literal["auto"], device: Device, seconds_saved: float) -> bool:
    return device.kind == "cuda" and seconds_saved > COMPILE_SECONDS if setting == "auto" else setting


def seconds_saved_in_training(updates: int, tokens_each: float, parameters: int, layers: int) -> float:
    """An update waits for the host or for the device, whichever is slower, and compiling speeds up both."""
    on_device = 4 * parameters * tokens_each / OPERATIONS_PER_SECOND
    return updates * max(layers * HOST_SECONDS_SAVED["training"], DEVICE_SHARE_SAVED * on_device)


def seconds_saved_in_decoding(steps: float, layers: int) -> float:
    return steps * layers * HOST_SECONDS_SAVED["decoding"]


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Hold these around the passes through compiled layers, any of which may compile."""
    with (
        # Each layer is a graph already, so DDP gains nothing from having it cut further.
        dynamo_config.patch(specialize_float=True, recompile_limit=MOST_GRAPHS, optimize_ddp=False),
        # Else a first Pack with as many tokens as a layer is wide would fix the graph to that size.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        autograd_config.patch(autograd_cache_allow_custom_autograd_functions=True),
    ):
        yield


def compiled_layers(layers: Sequence[nn.Module]) -> Overrides:
    if not layers:
        raise NotImplementedError("this model has no decoder layers of transformers' usual kind")
    compiled = torch.compile(_forward, dynamic=True, options=OPTIONS)
    overrides: Overrides = {
        (parent, name): _Uncompiled(module)
        for layer in layers
        for parent in layer.modules()
        for name, module in parent.named_children()
        if "experts" in dict(module.named_children())
    }
    return overrides | {(layer, "forward"): partial(_call, compiled, layer) for layer in layers}


class _Uncompiled(nn.Module):
    """Wraps a mixture of experts, which routes by the data, and which PEFT adapts by changing its weights in place."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)


def _forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return type(layer).forward(layer, *arguments, **keywords)


def _call(compiled: Callable[..., Any], layer: nn.Module, hidden: Tensor, *rest: Any, **keywords: Any) -> Any:
    if torch.is_grad_enabled() and not hidden.requires_grad:  # else the first layer would get its own graph
        hidden = hidden.detach().requires_grad_()
    return compiled(layer, hidden, *rest, **keywords)
