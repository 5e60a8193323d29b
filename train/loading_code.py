"""The stock code that loads a run's model, and asks it."""

from collections.abc import Sequence
from pathlib import Path

from retort.config.schema import Config
from retort.example import Example, usual_system_prompt, usual_tools
from retort.model.architecture import auto_class
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.model.loading import nf4_settings


def loading_code(config: Config, base: BaseModel, device: Device, folder: Path, merged: bool = False) -> str:
    """Returns stock code for the model in `folder`, exactly as it was gated."""
    full, quantized = merged or config.method.name == "full", not merged and config.method.name == "qlora"
    loader = auto_class(base.config, folder).__name__
    remote = ["trust_remote_code=True"] if base.trust_remote_code else []
    arguments = ["path"] if full else [repr(base.lasting_name), *([f"revision={base.commit!r}"] if base.commit else [])]
    arguments += [f"dtype={repr('auto') if merged else device.dtype}", f"device_map={device.place!r}", *remote]
    if quantized:
        settings = [f"{key}={value!r}" for key, value in nf4_settings(base).items()]
        settings += [f"bnb_4bit_compute_dtype={device.dtype}"]
        arguments.append(
            "quantization_config=BitsAndBytesConfig(\n" + "".join(f"        {s},\n" for s in settings) + "    )"
        )
    classes = [
        loader,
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
        f"model = {loader}.from_pretrained(",
        *(f"    {argument}," for argument in arguments),
        ")",
    ]
    if not full and base.vocabulary > base.config.get_text_config().vocab_size:
        lines += [f"model.resize_token_embeddings({base.vocabulary})  # the adapter holds the new tokens' rows"]
    if not full:
        lines += ["model.generation_config = GenerationConfig.from_pretrained(path)"]
        lines += ["model = PeftModel.from_pretrained(model, path)"]
    return "\n".join(lines)


def asking_code(trained_on: Sequence[Example]) -> str:
    """Returns stock code that asks the loaded model, with the system prompt and tools that its rows share."""
    system, tools = usual_system_prompt(trained_on), usual_tools(trained_on)
    lines = [
        "messages = [",
        *[f'    {{"role": "system", "content": {system!r}}},  # as in training'] * bool(system),
        '    {"role": "user", "content": "Your prompt"},',
        "]",
        *[f"tools = {tools!r}"] * bool(tools),
        "inputs = tokenizer.apply_chat_template(",
        f'    messages, {"tools=tools, " * bool(tools)}add_generation_prompt=True, return_tensors="pt"',
        ').to(model.device)["input_ids"]',
        "output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=256)",
        "print(tokenizer.decode(output[0, inputs.shape[1] :], skip_special_tokens=True))",
    ]
    return "\n".join(lines)
