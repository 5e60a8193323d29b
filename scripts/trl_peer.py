"""TRL's trainers, set up to take the same updates as Retort, or with `packing` updates of as many tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset, disable_progress_bars
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedTokenizerBase, PrinterCallback
from trl import DPOConfig, DPOTrainer, SFTTrainer, pack_dataset
from workloads import LENGTH

from retort.engine.step import Step
from retort.model.device import Device
from train.trainer import OneDeviceConfig

LEARNING_RATE = 2e-4
VARLEN = "varlen"
GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


@dataclass(frozen=True)
class TrlSetting:
    batch: int  # rows per forward pass
    flat: bool = False  # padding-free
    recompute: bool = False
    varlen: bool = False
    liger: bool = False
    packing: bool = False
    precompute: bool = False  # DPO's reference log-probabilities

    def __str__(self) -> str:
        extras = {
            "padding-free": self.flat,
            "varlen": self.varlen,
            "Liger": self.liger,
            "checkpointing": self.recompute,
            "reference beforehand": self.precompute,
        }
        rows = "packing" if self.packing else f"{self.batch} a pass"
        return ", ".join(["TRL", rows, *(name for name, is_on in extras.items() if is_on)])


def trl_trainer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    device: Device,
    steps: Sequence[Step],
    setting: TrlSetting,
    folder: str,
) -> tuple[SFTTrainer, list[int]]:
    """Returns the trainer, and the tokens of each of its updates."""
    # Sorting within each update keeps TRL's padding to the least possible, and changes no gradient.
    sequences = [sequence for step in steps for sequence in sorted(step.sequences, key=len)]
    rows = [{"input_ids": s.ids.tolist(), "labels": np.where(s.weights > 0, s.ids, -100).tolist()} for s in sequences]
    batch, passes = setting.batch, len(steps[0].examples) // setting.batch
    if setting.packing:  # with as many tokens in a pass, and in an update, as without it
        packed = pack_dataset(Dataset.from_list(rows), LENGTH).to_list()
        batch = max(1, round(len(packed) / len(steps) / passes))
        passes = max(1, round(len(packed) / len(steps) / batch))
        rows = list(islice(cycle(packed), len(steps) * batch * passes))
    if setting.varlen:
        model.config._attn_implementation = VARLEN
    arguments = OneDeviceConfig(
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=passes,
        padding_free=setting.flat or setting.packing,
        dataset_kwargs={"skip_prepare_dataset": True},
        **_shared_arguments(device, len(steps), setting, folder),
    )
    trainer = SFTTrainer(model, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer, np.reshape([len(row["input_ids"]) for row in rows], (len(steps), -1)).sum(1).tolist()


class TokenizedDpoTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset


class OneDeviceDpoConfig(DPOConfig):
    @property
    def n_gpu(self) -> int:
        return min(int(super().n_gpu), 1)


def trl_dpo_trainer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    device: Device,
    steps: Sequence[Step],
    setting: TrlSetting,
    folder: str,
) -> DPOTrainer:
    """With `precompute`, the reference's pass is made here."""
    rows = [
        {"prompt_ids": chosen.ids[chosen.weights == 0].tolist()}
        | {"chosen_ids": chosen.answers()[0].tolist(), "rejected_ids": rejected.answers()[0].tolist()}
        for step in steps
        for chosen, rejected in (pair.with_rejected for pair in sorted(step.examples, key=lambda pair: pair.length))
    ]
    arguments = OneDeviceDpoConfig(
        per_device_train_batch_size=setting.batch,
        gradient_accumulation_steps=len(steps[0].examples) // setting.batch,
        precompute_ref_log_probs=setting.precompute,
        **_shared_arguments(device, len(steps), setting, folder),
    )
    disable_progress_bars()
    Dataset.from_list(rows).save_to_disk(f"{folder}/pairs")  # the reference's results are cached beside it
    trainer = TokenizedDpoTrainer(
        model, args=arguments, train_dataset=Dataset.load_from_disk(f"{folder}/pairs"), processing_class=tokenizer
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _shared_arguments(device: Device, updates: int, setting: TrlSetting, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "max_steps": updates,
        "use_liger_kernel": setting.liger,
        "pad_to_multiple_of": None if device.kind == "cpu" else "auto",
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": setting.recompute,
        "use_cpu": device.kind == "cpu",
        "bf16": device.precision == "bf16",
        "fp16": device.precision == "fp16",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _varlen_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    """Does what `flash_attention_2` does for a padding-free batch, with the copy of that kernel that PyTorch ships."""
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    ends, longest, window = given["cu_seq_lens_q"], given["max_length_q"], (given.get("sliding_window") or 0) - 1
    output: Any = varlen_attn(
        query, key, value, ends, ends, longest, longest, scale=scaling, window_size=(window, 0), **GROUPED_HEADS
    )
    return output[None], None


AttentionInterface.register(VARLEN, _varlen_attention)
AttentionMaskInterface.register(VARLEN, lambda **_: None)
