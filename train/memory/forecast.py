"""What a run is about to do, and whether it fits."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from retort.config.schema import Config, MethodConfig
from retort.distributed.launch import planned_ranks
from retort.engine.footprint import Footprint
from retort.engine.memory import GIB, SMALLEST_PACK, Lengths, MemoryPlan, free_bytes, gib_for, plan_memory, usable_bytes
from retort.io.console import say
from retort.model.base import BaseModel
from retort.model.device import Device
from train.memory.workload import Workload
from train.methods import count_parameters
from train.sampler import Steps

SHORTEST_ADVISED = 128
MORE_RANKS = (2, 4, 8, 16, 32, 64)


def show_plan(config: Config, steps: Steps, trained: int, total: int) -> None:
    method, train, device = config.method, config.train, planned_device(config)
    adapter = "" if method.name == "full" else f", rank {method.rank}"
    say("model", f"{config.model.name}, {total:,} parameters")
    say("method", f"{method.name}{adapter}: {trained:,} trainable parameters ({trained / total:.2%})")
    epochs = f"{len(steps) / steps.per_epoch:.3g} epoch" + "s" * (len(steps) != steps.per_epoch)
    say("plan", f"{len(steps):,} updates of {train.batch_size} examples ({epochs}), rate {train.peak_rate:g}")
    if advice := batch_advice(train.batch_size, steps.usual_tokens, planned_ranks(config, device.kind), device):
        say("", advice, "yellow")


def planned_device(config: Config) -> Device:
    """Returns this machine's device or, in a dry run with train.memory_gib, the GPU that is planned for."""
    precision = config.model.precision
    if config.dry_run and config.train.memory_gib and config.device != "cpu":
        return Device("cuda", "bf16" if precision == "auto" else precision)
    return Device.choose(config.device, precision)


def batch_advice(batch_size: int, tokens: float, ranks: int, device: Device) -> str | None:
    """Says when an update of so many examples and tokens is too small to keep the ranks busy, and what would do."""
    each = math.ceil(SMALLEST_PACK[device.kind] / (tokens / batch_size))
    if ranks == 1 or batch_size >= max(ranks, ranks * each / 2):
        return None
    if batch_size < ranks:
        effect = f"leaves {ranks - batch_size} of {ranks} ranks idle"
    else:
        effect = f"gives each of {ranks} ranks only about {tokens / ranks:,.0f} tokens"
    return f"A batch of {batch_size} {effect}. train.batch_size={ranks * each} would keep them busy, in fewer updates."


@dataclass(frozen=True)
class Forecast:
    """The memory plan of a run that hasn't loaded its model."""

    base: BaseModel
    method: MethodConfig
    lengths: Lengths
    device: Device
    free: float  # in bytes
    ranks: int = 1
    shard: bool = False
    pack_tokens: int | str = "auto"
    compiled: bool = False

    @staticmethod
    def of(config: Config, base: BaseModel, workload: Workload) -> "Forecast":
        train, device = config.train, planned_device(config)
        free = usable_bytes(train.memory_gib, device) if train.memory_gib else free_bytes(device)
        ranks, lengths, compiled = planned_ranks(config, device.kind), workload.lengths, workload.compiled
        return Forecast(base, config.method, lengths, device, free, ranks, train.shard, train.pack_tokens, compiled)

    def footprint(self) -> Footprint:
        trained = count_parameters(self.base, self.method)[0]
        return Footprint.of(
            self.base.meta_model(), self.method, trained, self.device, self.ranks, self.shard, self.compiled
        )

    def plan(self, footprint: Footprint) -> tuple[MemoryPlan, float]:
        """With its peak."""
        plan = plan_memory(footprint, self.lengths, self.free, self.pack_tokens)
        return plan, plan.peak(footprint, self.lengths)

    def show(self) -> None:
        footprint, device = self.footprint(), self.device
        plan, peak = self.plan(footprint)
        compiled = ", compiled" * self.compiled
        place = f"{self.ranks} × " * (self.ranks > 1) + ("GPU" if device.kind == "cuda" else "CPU")
        say(
            "memory",
            f"For {place} with {gib_for(self.free, device):.3g} GiB free, in {device.precision}{compiled}: {plan}",
        )
        parts = {
            "weights": footprint.weights + footprint.unpacked * plan.unpacked,
            "gradients and optimizer": footprint.training,
        }
        parts["activations"] = peak - sum(parts.values())
        say("", f"peak {peak / GIB:.1f} GiB: " + ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items()))
        if footprint.loaded > self.free and self.shard:
            say("", f"The gates load the whole model on each device, which takes {footprint.loaded / GIB:.1f} GiB.")
        if not self._fits(footprint):
            needed = gib_for(max(peak, footprint.loaded), device)
            options = [*self._what_would_fit(footprint), f"{math.ceil(needed)} GiB a device"]
            say("", f"That doesn't fit. Any one of these would: {'; '.join(options)}.", "yellow")

    def _fits(self, footprint: Footprint | None = None) -> bool:
        footprint = footprint or self.footprint()
        return max(self.plan(footprint)[1], footprint.loaded) <= self.free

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
