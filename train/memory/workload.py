"""What a run will ask of a device, as far as that is known before its model loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from retort.config.schema import Config
from retort.engine.compiling import seconds_saved_in_training, should_compile
from retort.engine.memory import Lengths
from retort.model.architecture import has_recurrent_layers
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.tokenization.encoder import Encoded
from train.objectives import Objective
from train.sampler import Steps


@dataclass(frozen=True)
class Workload:
    probes: Sequence[Encoded]  # a Step's examples, and the longest of all
    lengths: Lengths
    compiled: bool

    @staticmethod
    def of(
        config: Config, base: BaseModel, device: Device, steps: Steps, longest: Encoded, objective: Objective
    ) -> "Workload":
        replayed = [max(steps.mix.replay, key=lambda row: row.length)] if steps.mix.replay else []
        probes = [*steps[0].examples, longest, *replayed]
        lengths = Lengths.of(probes, objective.most_examples(config.train.batch_size))
        longest_sample = min(
            lengths.longest + objective.new_tokens, config.data.max_length or base.context_length or math.inf
        )
        lengths = replace(lengths, longest=max(lengths.longest, int(longest_sample)))
        if has_recurrent_layers(base.meta_model()):
            lengths = replace(lengths, shared=0, most_shared=0)
        return Workload(probes, lengths, compiles(config, base, device, steps))


def compiles(config: Config, base: BaseModel, device: Device, steps: Steps) -> bool:
    """Says whether training compiles its layers. It looks at the whole run, so a resumed run decides the same."""
    meta_model, layers = base.meta_model(), base.config.get_text_config().num_hidden_layers
    saved = seconds_saved_in_training(len(steps), steps.usual_tokens, meta_model.num_parameters(), layers)
    is_packed = config.train.fast_path and not has_recurrent_layers(meta_model)
    return is_packed and should_compile(config.train.compile, device, saved)
