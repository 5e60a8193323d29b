"""A GGUF file, made from the merged model by the user's llama.cpp."""

import os
import re
import subprocess
import sys
from pathlib import Path

from retort.config.schema import ExportConfig
from retort.errors import InputError, RunError, suggest
from retort.inference.llama_cpp import find_program, last_lines
from retort.io.files import read_json, write_json
from retort.tokenization.encoder import Encoder

CONVERTER = "convert_hf_to_gguf.py"
CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
TOKENIZER_CONFIG = "tokenizer_config.json"


def check_tools(config: ExportConfig) -> None:
    find_program("llama-server", config.llama_cpp)
    find_program(CONVERTER, config.llama_cpp)
    if (kind := config.quantization.lower()) not in CONVERTER_TYPES:
        usage = subprocess.run(
            [find_program("llama-quantize", config.llama_cpp), "--help"], capture_output=True, text=True
        )
        known = re.findall(r"^ *\d+ +or +(\w+)", (usage.stdout + usage.stderr).lower(), re.MULTILINE)
        if known and kind not in known:
            raise InputError(f"export.quantization: llama.cpp has no type {kind}. {suggest(kind, known)}")


def write_gguf(merged: Path, encoder: Encoder, config: ExportConfig, name: str, path: Path) -> None:
    """Files along the way are left beside `path`."""
    kind, source = config.quantization.lower(), path.with_name("for-converter")
    _as_converter_expects(merged, encoder, source)
    converted, first = (path, kind) if kind in CONVERTER_TYPES else (path.with_name("unquantized.gguf"), "auto")
    options = [f"--outfile={converted}", f"--outtype={first}", f"--model-name={name}"]
    _run(CONVERTER, sys.executable, find_program(CONVERTER, config.llama_cpp), source.resolve(), *options)
    if converted != path:
        _run(
            "llama-quantize",
            find_program("llama-quantize", config.llama_cpp),
            converted.resolve(),
            path.resolve(),
            kind,
        )


def _as_converter_expects(merged: Path, encoder: Encoder, folder: Path) -> None:
    """For a SentencePiece tokenizer, it reads settings that transformers has stopped writing or means otherwise."""
    folder.mkdir()
    for file in merged.iterdir():
        if file.name != TOKENIZER_CONFIG:
            (folder / file.name).symlink_to(file.resolve())
    tokenizer, settings = encoder.tokenizer, read_json(merged / TOKENIZER_CONFIG)
    added = tokenizer.added_tokens_decoder.items()
    settings["added_tokens_decoder"] = {id: {"content": token.content, "special": token.special} for id, token in added}
    # llama.cpp puts that space after every control token too, and transformers usually doesn't.
    after_control = tokenizer.tokenize(encoder.end_of_turn + "a")[1]
    write_json(folder / TOKENIZER_CONFIG, settings | {"add_prefix_space": after_control.startswith("▁")})


def _run(name: str, *command: str | Path) -> None:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=environment)
    if done.returncode:
        raise RunError(f"llama.cpp's {name} failed, so nothing was exported:\n{last_lines(done.stdout)}")
