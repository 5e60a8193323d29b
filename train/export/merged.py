"""The tuned model as one ordinary transformers folder."""

import copy
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from data_prep import seen
from retort.inference.models import LocalModel
from retort.model.device import Device, release_memory
from retort.model.loading import load_weights, with_adapter
from retort.model.provenance import FILE as PROVENANCE
from retort.runs.tuned import is_adapter


def merged_weights(trained: LocalModel, precision: str) -> PreTrainedModel:
    """The work is done in the host's memory, since a GPU that fits a 4-bit model may not fit it in 16 bits."""
    assert trained.tuned
    base, host = trained.base, Device("cpu", precision)
    if not is_adapter(trained.tuned):
        return load_weights(base, host, folder=trained.tuned)
    # First at the precision that it was trained at, whose rounding the adapter was fitted to.
    model = load_weights(base, replace(host, precision=trained.device.precision), for_adapter=trained.tuned)
    if trained.nf4:
        _round_as_trained(model, trained)
    return with_adapter(model.to(host.dtype), trained.tuned, host).merge_and_unload(safe_merge=True)


def write_merged(trained: LocalModel, precision: str, folder: Path) -> None:
    assert trained.tuned
    base, model = trained.base, merged_weights(trained, precision)
    tokenizer = copy.deepcopy(base.encoder.tokenizer)
    if "eos_token" not in tokenizer.chat_template:  # some servers stop only on this one
        tokenizer.eos_token = base.encoder.end_of_turn
        model.config.get_text_config().eos_token_id = base.encoder.end_of_turn_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    base.copy_processor_files(folder)
    # transformers no longer saves this file, and without its scores llama.cpp cuts words differently.
    if sentencepiece := base.find_file("tokenizer.model"):
        shutil.copyfile(sentencepiece, folder / "tokenizer.model")
    with suppress(FileNotFoundError):
        shutil.copy(trained.tuned / PROVENANCE, folder)
    seen.write(seen.of_folder(trained.tuned), folder)
    del model
    release_memory()


@torch.no_grad()
def _round_as_trained(model: PreTrainedModel, trained: LocalModel) -> None:
    """A QLoRA adapter corrects the 4-bit weights. Added to the original ones, it would give another model."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    for name, layer in load_weights(trained.base, trained.device, nf4=True, for_adapter=trained.tuned).named_modules():
        if isinstance(layer, Linear4bit):
            rounded, plain = dequantize_4bit(layer.weight.data, layer.weight.quant_state), model.get_submodule(name)
            plain.weight.copy_(rounded.T if isinstance(plain, Conv1D) else rounded)
