"""What a run is about to do, and whether it fits."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from retort.base_model import BaseModel
from retort.config import Config, MethodConfig
from retort.console import say
from retort.device import Device
from retort.footprint import Footprint
from retort.memory import GIB, Lengths, MemoryPlan, free_room, gib_for, plan_memory, room_in
from train.methods import count_parameters
from train.steps import Steps

SHORTEST_ADVISED = 128
MORE_RANKS = (2, 4, 8, 16, 32, 64)


def show_plan(config: Config, steps: Steps, trained: int, total: int) -> None:
    method, train = config.method, config.train
    adapter = "" if method.name == "full" else f", rank {method.rank}"
    say("model", f"{config.model.name}, {total:,} parameters")
    say("method", f"{method.name}{adapter}: {trained:,} trainable parameters ({trained / total:.2%})")
    epochs = f"{len(steps) / steps.per_epoch:.3g} epoch" + "s" * (len(steps) != steps.per_epoch)
    say("plan", f"{len(steps):,} updates of {train.batch_size} examples ({epochs}), rate {train.learning_rate:g}")


@dataclass(frozen=True)
class Forecast:
    """The memory plan of a run that hasn't loaded its model."""

    base: BaseModel
    method: MethodConfig
    lengths: Lengths
    device: Device
    room: float
    ranks: int = 1
    shard: bool = False
    pack_tokens: int | str = "auto"

    @staticmethod
    def of(config: Config, base: BaseModel, lengths: Lengths) -> "Forecast":
        """For this machine, or for GPUs of train.memory_gib."""
        gib, precision = config.train.memory_gib, config.model.precision
        if gib and config.device != "cpu":
            device = Device("cuda", "bf16" if precision == "auto" else precision)
        else:
            device = Device.choose(config.device, precision)
        ranks = (
            max(1, torch.cuda.device_count() if device.kind == "cuda" else 1)
            if config.devices == "auto"
            else config.devices
        )
        room = room_in(gib, device) if gib else free_room(device)
        return Forecast(base, config.method, lengths, device, room, ranks, config.train.shard, config.train.pack_tokens)

    def footprint(self) -> Footprint:
        trained = count_parameters(self.base, self.method)[0]
        return Footprint.of(self.base.skeleton(), self.method, trained, self.device, self.ranks, self.shard)

    def plan(self, footprint: Footprint) -> tuple[MemoryPlan, float]:
        """With its peak."""
        width = self.base.config.get_text_config().hidden_size
        plan = plan_memory(footprint, self.lengths, self.room, self.device, width, self.pack_tokens)
        return plan, plan.peak(footprint, self.lengths)

    def show(self) -> None:
        footprint, device = self.footprint(), self.device
        plan, peak = self.plan(footprint)
        place = f"{self.ranks} × " * (self.ranks > 1) + ("GPU" if device.kind == "cuda" else "CPU")
        say("memory", f"For {place} with {gib_for(self.room, device):.3g} GiB free, in {device.precision}: {plan}")
        parts = {"weights": footprint.weights, "gradients and optimizer": footprint.training}
        parts["activations"] = peak - sum(parts.values())
        say("", f"peak {peak / GIB:.1f} GiB: " + ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items()))
        if footprint.loaded > self.room and self.shard:
            say("", f"The gates load the whole model on each device, which takes {footprint.loaded / GIB:.1f} GiB.")
        if not self._fits(footprint):
            needed = gib_for(max(peak, footprint.loaded), device)
            options = [*self._what_would_fit(footprint), f"{math.ceil(needed)} GiB a device"]
            say("", f"That doesn't fit. Any one of these would: {'; '.join(options)}.", "yellow")

    def _fits(self, footprint: Footprint | None = None) -> bool:
        footprint = footprint or self.footprint()
        return max(self.plan(footprint)[1], footprint.loaded) <= self.room

    def _what_would_fit(self, footprint: Footprint) -> Iterator[str]:
        if self.pack_tokens != "auto" and replace(self, pack_tokens="auto")._fits(footprint):
            yield "train.pack_tokens=auto"
        lighter = {"full": ("lora", "qlora"), "lora": ("qlora",), "qlora": ()}[self.method.name]
        methods = (replace(self.method, name=name) for name in lighter)  # type: ignore[arg-type]
        if method := next((method for method in methods if replace(self, method=method)._fits()), None):
            yield f"method={method.name}"

        def is_too_long(longest: int) -> bool:
            return not replace(self, lengths=replace(self.lengths, longest=longest))._fits(footprint)

        lengths = range(self.lengths.shared + SHORTEST_ADVISED, self.lengths.longest, 64)
        if fitting := bisect_right(lengths, False, key=is_too_long):
            yield f"rows of at most {lengths[fitting - 1]:,} tokens"
        sharded = (count for count in MORE_RANKS if replace(self, ranks=count, shard=True)._fits())
        if self.device.kind == "cuda" and (count := next(sharded, None)):
            yield f"train.shard=true on {count} GPUs"
