"""One model over several ranks: a copy on each (DDP), or a shard of every layer on each (FSDP2)."""

from collections.abc import Callable, Mapping
from operator import call
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from retort.distributed.process_group import ProcessGroup
from retort.errors import InputError
from retort.model.device import Device


class Entry(nn.Module):
    """DDP and FSDP act around a module's forward, so every pass through the model is made inside this one's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()


def spread(model: nn.Module, device: Device, group: ProcessGroup, shard: bool) -> Callable[..., Any]:
    if shard:
        return _sharded(Entry(model), device, group)
    if group.size == 1:
        return call
    # Every rank has loaded the same weights. An expert that gets no token goes unused.
    return DistributedDataParallel(Entry(model), broadcast_buffers=False, init_sync=False, find_unused_parameters=True)


def refuse_idle_sharding(group: ProcessGroup) -> None:
    if group.size == 1:
        raise InputError("train.shard=true, but this run has one device. Give it more, or set train.shard=false.")


def _sharded(entry: Entry, device: Device, group: ProcessGroup) -> Entry:
    mesh = init_device_mesh(device.kind, (group.size,))
    kinds = {name for module in entry.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    layers = [module for module in entry.modules() if type(module).__name__ in kinds and list(module.children())]
    for module in entry.modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            module.quant_state = state  # FSDP hands a 4-bit layer a plain tensor, and bitsandbytes then looks here
    # In full tuning, autocast would else keep a 16-bit copy of every gathered layer for the backward pass.
    is_full = not isinstance(entry.model, PeftModel)
    policy = MixedPrecisionPolicy(device.dtype if is_full else None, torch.float32, cast_forward_inputs=False)
    for layer in reversed(layers):  # inner ones first
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    # The head is used a chunk at a time, and as often as each rank needs, so it must stay gathered.
    fully_shard(entry, mesh=mesh, reshard_after_forward=False)
    if not layers or not all(isinstance(parameter, DTensor) for parameter in entry.parameters()):
        raise InputError("train.shard=true, but this model's layers can't be sharded. Set train.shard=false.")
    return entry


def whole_tensors(tensors: Mapping[Any, Any], group: ProcessGroup) -> dict[Any, Any]:
    """Shards are put together in rank 0's host memory, one tensor at a time. Tied weights stay tied."""
    gathered: dict[int, Tensor | None] = {}
    for tensor in tensors.values():
        if isinstance(tensor, DTensor) and id(tensor) not in gathered:
            whole = plain(tensor)
            gathered[id(tensor)] = whole.cpu() if group.is_main else None
    return {name: gathered.get(id(tensor), tensor) for name, tensor in tensors.items()}


def own_part(whole: Tensor, parameter: Tensor) -> Tensor:
    """Of a tensor that goes with this parameter."""
    if isinstance(parameter, DTensor) and whole.ndim:
        return distribute_tensor(whole.clone(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole.to(parameter.device, copy=True)


@torch.no_grad()
def plain(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
