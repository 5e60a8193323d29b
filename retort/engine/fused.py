"""Fused forward passes for layers that are not compiled: the same sums, with fewer tensors made and kept.

Each is chosen by what a layer does, and not by its model's family. They stand in only while the fast path runs.
"""

import copy
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn import functional

from retort.engine.attention import without_autocast
from retort.engine.engine import Overrides

GATED = {"gate_proj", "up_proj", "act_fn", "down_proj"}


def fused_layers(model: nn.Module, dtype: torch.dtype) -> Overrides:
    """`dtype` is that of the matrix products."""
    found: Overrides = {}
    plain_norms: dict[type, bool] = {}
    for module in model.modules():
        if _is_plain_lora(module):
            found[module, "forward"] = partial(_lora, module, dtype)
        elif isinstance(module, TrainableTokensLayer):
            tokens = torch.tensor(module.token_indices["default"], device=module.base_layer.weight.device)
            found[module, "forward_adapters"] = partial(_with_token_rows, module, tokens)
        elif _is_gated(module) and _is_plain_lora(module.down_proj) and not _dropout(module.down_proj):
            found[module, "forward"] = partial(_gated, module, dtype)
        elif (kind := type(module)).__name__.endswith("RMSNorm"):
            plain_norms[kind] = plain_norms[kind] if kind in plain_norms else _is_plain_norm(module)
            if plain_norms[kind] and getattr(module, "weight", None) is not None:
                found[module, "forward"] = partial(_norm, module)
    return found


def unpacked_weights(model: nn.Module, dtype: torch.dtype) -> Overrides:
    """Gives each 4-bit layer a stand-in, whose weight is unpacked once to the values that each use would unpack."""
    return {place: _UnpackedLinear(layer, dtype) for place, layer in four_bit_layers(model).items()}


def four_bit_layers(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """Finds them by their parent and name. PEFT's wrapper of such a layer has the same class name, and is left out."""
    return {
        (parent, name): layer
        for parent in model.modules()
        for name, layer in parent.named_children()
        if _is_four_bit(layer) and not isinstance(layer, LoraLayer)
    }


def _is_four_bit(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit"


class _UnpackedLinear(nn.Module):
    """A module, since the compiler would make a graph for every layer whose `forward` is replaced by a function."""

    def __init__(self, packed: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(_weight(packed, dtype), requires_grad=False), packed.bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, _bias(self, self.weight.dtype)).to(x.dtype)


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
    """Runs PyTorch's own kernel, which keeps no fp32 copy of its input."""
    weight = module.weight
    with without_autocast(x):
        if weight.dtype == torch.float32:
            return functional.rms_norm(x.float(), weight.shape, weight, _epsilon(module))
        # The models round to 16 bits before they apply the weight. Skipping that moves hidden states by up to 6%.
        return weight * functional.rms_norm(x.to(weight.dtype), weight.shape, None, _epsilon(module))


def _with_token_rows(layer: Any, tokens: Tensor, x: Tensor, _: Any = None) -> Tensor:
    """Applies the trained tokens' rows alone. PEFT copies the whole table for them, and takes its whole gradient."""
    base, rows = layer.base_layer, layer.trainable_tokens_delta["default"].to(layer.base_layer.weight.dtype)
    output: Tensor = base(x)
    if isinstance(base, nn.Linear):
        own = functional.linear(x, rows, None if base.bias is None else base.bias[tokens])
        return output.index_copy(-1, tokens, own.to(output.dtype))
    matches = x[..., None] == tokens
    own, scale = rows[matches.int().argmax(-1)], layer._get_embed_scale()
    return torch.where(matches.any(-1, keepdim=True), own if scale is None else own * scale.to(own.dtype), output)


def _lora(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    x = x.to(dtype)
    if (rate := _dropout(layer)) and layer.lora_dropout["default"].training:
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
    """x Wᵀ + scale · x Aᵀ Bᵀ, with the sum made inside a matrix product, on the way back too.

    The base's product comes second, since it is slow enough to hide the reading of the adapter's.

    With an activation, x is activation(first) · second, which is made again in place of being kept. With none, x is
    `first`, and the adapter reads `second` if there is one: x after dropout.
    """

    @staticmethod
    def forward(
        ctx: Any, base: Any, scale: float, activation: Any, a: Tensor, b: Tensor, first: Tensor, second: Tensor | None
    ) -> Tensor:
        x = first
        if activation:
            with without_autocast(first):  # as it will be made again
                x = activation(first) * second
        read = x if activation or second is None else second
        a, b = a.to(x.dtype), _scaled(b, scale, x.dtype)
        low = functional.linear(read, a)
        output = functional.linear(low, b, _bias(base, x.dtype))
        _rows(output).addmm_(_rows(x), _weight(base, x.dtype).T)
        ctx.settings = base, scale, activation, read is not x
        ctx.save_for_backward(a, b, low, *((first, second) if activation else (read,)))
        return output

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, low, *inputs), gradient = ctx.saved_tensors, _rows(outer[0])
        (base, scale, activation, has_dropout), read = ctx.settings, inputs[0]
        if activation:
            with torch.enable_grad():
                activated = activation(gate := inputs[0].detach().requires_grad_())
            read = activated * inputs[1]
        d_low = torch.mm(gradient, b)
        d_adapter = torch.mm(d_low.T, _rows(read)), _scaled(torch.mm(gradient.T, _rows(low)), scale, torch.float32)
        shape, d_first, d_second = read.shape, None, None
        del read
        if any(ctx.needs_input_grad[5:]):
            d_read, weight = torch.mm(d_low, a), _weight(base, gradient.dtype)
            if has_dropout:
                d_first, d_second = torch.mm(gradient, weight).view(shape), d_read.view(shape)
            else:
                d_first = d_read.addmm_(gradient, weight).view(shape)
            if activation:
                d_second = d_first * activated
                (d_first,) = torch.autograd.grad(activated, gate, d_first.mul_(inputs[1]))
        return None, None, None, *d_adapter, d_first, d_second


def _scaled(tensor: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Multiplies and casts in one kernel."""
    return torch.mul(tensor, scale, out=torch.empty_like(tensor, dtype=dtype))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _bias(base: Any, dtype: torch.dtype) -> Tensor | None:
    return None if base.bias is None else base.bias.to(dtype)


def _weight(base: Any, dtype: torch.dtype) -> Tensor:
    """A 4-bit weight is unpacked for each use, and never kept."""
    if not _is_four_bit(base):
        return base.weight.to(dtype)
    from bitsandbytes.functional import dequantize_4bit

    return torch.as_tensor(
        dequantize_4bit(base.weight.data, getattr(base.weight, "quant_state", base.quant_state)), dtype=dtype
    )
