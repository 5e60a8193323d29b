"""The stock code that loads a run's model."""

from pathlib import Path

from retort.base_model import BaseModel
from retort.config import Config
from retort.device import Device
from retort.loading import NF4


def loading_code(config: Config, base: BaseModel, device: Device, folder: Path) -> str:
    """Stock code for the model exactly as it was gated."""
    full, quantized = config.method.name == "full", config.method.name == "qlora"
    remote = ["trust_remote_code=True"] if base.trust_remote_code else []
    arguments = ["path"] if full else [repr(base.name), *([f"revision={base.commit!r}"] if base.commit else [])]
    arguments += [f"dtype={device.dtype}", f"device_map={device.place!r}", *remote]
    if quantized:
        settings = [f"{key}={value!r}" for key, value in NF4.items()] + [f"bnb_4bit_compute_dtype={device.dtype}"]
        arguments.append(
            "quantization_config=BitsAndBytesConfig(\n" + "".join(f"        {s},\n" for s in settings) + "    )"
        )
    classes = [
        "AutoModelForCausalLM",
        "AutoTokenizer",
        *["BitsAndBytesConfig"] * quantized,
        *["GenerationConfig"] * (not full),
    ]
    lines = [
        "import torch",
        *["from peft import PeftModel"] * (not full),
        f"from transformers import {', '.join(classes)}",
        "",
        f"path = {str(folder)!r}",
        f"tokenizer = AutoTokenizer.from_pretrained({', '.join(['path', *remote])})",
        "model = AutoModelForCausalLM.from_pretrained(",
        *(f"    {argument}," for argument in arguments),
        ")",
    ]
    if not full and base.vocabulary > base.config.get_text_config().vocab_size:
        lines += [f"model.resize_token_embeddings({base.vocabulary})  # the adapter holds the new tokens' rows"]
    if not full:
        lines += ["model.generation_config = GenerationConfig.from_pretrained(path)"]
        lines += ["model = PeftModel.from_pretrained(model, path)"]
    return "\n".join(lines)
