"""Setting up the engine of a model that is only asked: a teacher, a judge, or the model under test."""

import math
from collections.abc import Sequence

from peft import PeftModel
from transformers import PreTrainedModel

from retort.config.schema import TrainConfig
from retort.engine.check import checked
from retort.engine.compiling import seconds_saved_in_decoding, should_compile
from retort.engine.decoding import MOST_ANSWERS
from retort.engine.engine import Engine, ReferenceEngine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.fused import four_bit_layers
from retort.engine.memory import Lengths, free_bytes, reading_pack_tokens
from retort.model.device import Device
from retort.tokenization.encoder import Encoded

USUAL_ANSWER = 256  # tokens; only for telling how long generation will take


def inference_engine(
    model: PreTrainedModel | PeftModel,
    device: Device,
    config: TrainConfig,
    probes: Sequence[Encoded],
    prompts: int,
    new_tokens: int,
) -> Engine:
    """Returns a checked engine. It has no fused layers: each layer runs its own code, as it will when it is served."""
    model.requires_grad_(False).eval()
    if not config.fast_path:
        return ReferenceEngine(model, device)
    shape, free = model.config.get_text_config(), free_bytes(device)
    unpacked = (
        sum(layer.in_features * layer.out_features for layer in four_bit_layers(model).values()) * device.dtype.itemsize
    )
    steps = math.ceil(prompts / MOST_ANSWERS[device.kind]) * min(new_tokens, USUAL_ANSWER)
    saved = seconds_saved_in_decoding(steps, shape.num_hidden_layers)
    wanted = {
        Speedup.ATTENTION_KERNEL: True,
        Speedup.UNPACKED_WEIGHTS: 0 < unpacked <= free / 3,
        Speedup.KV_CACHE: new_tokens > 0,
        Speedup.COMPILED_LAYERS: new_tokens > 0 and should_compile(config.compile, device, saved),
    }
    free -= unpacked * wanted[Speedup.UNPACKED_WEIGHTS]
    tokens = (
        reading_pack_tokens(shape, device, Lengths.of(probes), free)
        if config.pack_tokens == "auto"
        else config.pack_tokens
    )
    engine = FastEngine(model, device, list(filter(wanted.get, wanted)), pack_tokens=tokens)
    return checked(engine, probes, new_tokens)
