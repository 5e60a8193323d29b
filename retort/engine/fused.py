"""Leaner forward passes for the layers that a profile shows: the same sums, with fewer tensors made and kept.

Each is chosen by what a layer does, and not by its model's family. They stand in only while the fast path runs.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional

GATED = {"gate_proj", "up_proj", "act_fn", "down_proj"}
Forwards = dict[nn.Module, Callable[..., Tensor]]


def fused_forwards(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """`dtype` is that of the matrix products."""
    found: Forwards = {}
    plain_norms: dict[type, bool] = {}
    for module in model.modules():
        if _is_plain_lora(module):
            found[module] = partial(_lora, module, dtype)
        elif _is_gated(module) and _is_plain_lora(module.down_proj) and not _dropout(module.down_proj):
            found[module] = partial(_gated, module, dtype)
        elif (kind := type(module)).__name__.endswith("RMSNorm"):
            plain_norms[kind] = plain_norms[kind] if kind in plain_norms else _is_plain_norm(module)
            if plain_norms[kind] and getattr(module, "weight", None) is not None:
                found[module] = partial(_norm, module)
    return found


def _is_plain_lora(module: Any) -> bool:
    return (
        isinstance(module, LoraLayer)
        and not module.lora_variant
        and type(module.base_layer).__name__ in ("Linear", "Linear4bit")
    )


def _dropout(layer: Any) -> float:
    return float(getattr(layer.lora_dropout["default"], "p", 0))


def _is_gated(module: Any) -> bool:
    """Its forward touches those four and nothing else."""
    code = getattr(type(module).forward, "__code__", None)
    return bool(code and set(code.co_names) == GATED and code.co_argcount == 2)


def _epsilon(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


@torch.no_grad()
def _is_plain_norm(module: nn.Module) -> bool:
    """Some add one to their weight, or take a gate."""
    trial, x = copy.copy(module), torch.linspace(-1, 2, 16).view(2, 8)
    trial._parameters = {"weight": nn.Parameter(x[1].clone())}
    try:
        return torch.allclose(type(module).forward(trial, x), _norm(trial, x), atol=1e-5)
    except (TypeError, AttributeError, RuntimeError):
        return False


def _norm(module: Any, x: Tensor) -> Tensor:
    """One kernel on a GPU, which keeps no fp32 copy of its input."""
    weight = module.weight
    with torch.autocast(x.device.type, enabled=False):
        return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, _epsilon(module))


def _lora(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    x = x.to(dtype)
    if layer.training and (rate := _dropout(layer)):
        return _adapted(layer, None, x, functional.dropout(x, rate))
    return _adapted(layer, None, x, None)


def _gated(mlp: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    x = x.to(dtype)
    return _adapted(mlp.down_proj, mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x))


def _adapted(layer: Any, activation: Any, first: Tensor, second: Tensor | None) -> Tensor:
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    output: Tensor = _Adapted.apply(layer.base_layer, layer.scaling["default"], activation, a, b, first, second)
    return output


class _Adapted(torch.autograd.Function):
    """x Wᵀ + scale · x Aᵀ Bᵀ, with the adapter's part added inside a matrix product, on the way back too.

    With an activation, x is activation(first) · second, which is made again in place of being kept. With none, x is
    `first`, and the adapter reads `second` if there is one: x after dropout.
    """

    @staticmethod
    def forward(
        ctx: Any, base: Any, scale: float, activation: Any, a: Tensor, b: Tensor, first: Tensor, second: Tensor | None
    ) -> Tensor:
        with torch.autocast(first.device.type, enabled=False):
            x = activation(first) * second if activation else first
            read = x if activation or second is None else second
            a, b = (a * scale).to(x.dtype), b.to(x.dtype)
            low = _rows(read) @ a.T
            output = functional.linear(x, _weight(base, x.dtype), None if base.bias is None else base.bias.to(x.dtype))
            _rows(output).addmm_(low, b.T)
        ctx.base, ctx.scale, ctx.activation, ctx.has_dropout = base, scale, activation, read is not x
        ctx.save_for_backward(a, b, low, *((first, second) if activation else (read,)))
        return output

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, low, *inputs), gradient = ctx.saved_tensors, _rows(outer[0])
        read = inputs[0]
        if ctx.activation:
            with torch.enable_grad():
                activated = ctx.activation(gate := inputs[0].detach().requires_grad_())
            read = activated * inputs[1]
        d_low = gradient @ b
        d_adapter = (d_low.T @ _rows(read)).float().mul_(ctx.scale), (gradient.T @ low).float()
        shape, d_first, d_second = read.shape, None, None
        del read
        if any(ctx.needs_input_grad[5:]):
            d_first = (gradient @ _weight(ctx.base, gradient.dtype)).view(shape)
            if ctx.has_dropout:
                d_second = (d_low @ a).view(shape)
            else:
                _rows(d_first).addmm_(d_low, a)
            if ctx.activation:
                d_second = d_first * activated
                (d_first,) = torch.autograd.grad(activated, gate, d_first.mul_(inputs[1]))
        return None, None, None, *d_adapter, d_first, d_second


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _weight(base: Any, dtype: torch.dtype) -> Tensor:
    """A 4-bit weight is unpacked for each use, and never kept."""
    if type(base).__name__ == "Linear":
        return torch.as_tensor(base.weight, dtype=dtype)
    from bitsandbytes.functional import dequantize_4bit

    return torch.as_tensor(
        dequantize_4bit(base.weight.data, getattr(base.weight, "quant_state", base.quant_state)), dtype=dtype
    )
