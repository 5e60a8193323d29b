"""A model of real size with random weights, for measuring speed and memory where the real one can't be had.

python scripts/random_model.py CONFIG.json TOKENIZER_FOLDER OUT_FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from retort.io.files import atomic_write, is_complete, write_text
from retort.model.device import Device
from retort.tokenization.chat_template import choose_template

MARK = "RANDOM_WEIGHTS"


def is_random(model: str) -> bool:
    return Path(model, MARK).exists()


def write_random_model(config: Path, tokenizer_folder: Path, out: Path) -> None:
    if is_complete(out):
        return
    device, tokenizer = Device.choose(), AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.chat_template = tokenizer.chat_template or choose_template(tokenizer, "llama2")
    torch.manual_seed(0)
    with torch.device(device.place):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config), dtype=torch.bfloat16)
    with atomic_write(out) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        write_text(partial / MARK, "This model has learned nothing.\n")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    write_random_model(*map(Path, sys.argv[1:]))
