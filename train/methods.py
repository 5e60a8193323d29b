"""Full, LoRA and QLoRA: which weights are trained. Those are always held in fp32."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, set_seed
from transformers.pytorch_utils import Conv1D

from retort.base_model import BaseModel
from retort.config import MethodConfig
from retort.console import say
from retort.device import Device
from retort.errors import InputError, first_line, suggest
from retort.loading import load_weights


def load_for_training(
    base: BaseModel,
    method: MethodConfig,
    device: Device,
    seed: int,
    checkpoint: Path | None = None,
    to_shard: bool = False,
) -> PreTrainedModel | PeftModel:
    # Sharding moves it from the host a layer at a time. Quantizing needs the device, for its rounding and its speed.
    place = replace(device, kind="cpu") if to_shard and method.name != "qlora" else device
    if method.name == "full":
        return load_weights(base, place, dtype=torch.float32, folder=checkpoint)
    model = load_weights(base, place, nf4=method.name == "qlora", to_shard=to_shard)
    if method.name == "qlora" and any(p.ndim == 3 for name, p in model.named_parameters() if "experts" in name):
        say("memory", "bitsandbytes can't quantize this model's experts, so QLoRA saves little here.", "yellow")
    set_seed(seed)
    adapted = with_adapters(model, method, base.commit, base.new_token_ids)
    if checkpoint:
        adapted.load_adapter(checkpoint, "default", is_trainable=True, torch_device="cpu")
    return adapted


def count_parameters(base: BaseModel, method: MethodConfig) -> tuple[int, int]:
    """The trained parameters and the base's, counted without loading weights."""
    skeleton = base.skeleton()
    total = skeleton.num_parameters()
    with torch.device("meta"):
        model = with_adapters(skeleton, method)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if method.name != "full":  # PEFT can't adapt single tokens of weightless embeddings
        trained += len(base.new_token_ids) * sum(layer.weight.shape[1] for layer in _token_tables(skeleton))
    return trained, total


def with_adapters(
    model: PreTrainedModel, method: MethodConfig, commit: str | None = None, new_tokens: Sequence[int] = ()
) -> PreTrainedModel | PeftModel:
    if method.name == "full":
        return model
    modules = dict(model.named_modules())
    layers = sorted({name.rpartition(".")[2] for name, module in modules.items() if _is_adaptable(module, model)})
    tables = [name for name, module in modules.items() if module in _token_tables(model)]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=method.rank,
        lora_alpha=method.alpha,
        lora_dropout=method.dropout,
        target_modules="all-linear" if method.targets == ("all-linear",) else list(method.targets),
        use_rslora=method.rslora,
        use_dora=method.dora,
        trainable_token_indices={name: list(new_tokens) for name in tables} if new_tokens else None,
    )
    try:
        adapted = get_peft_model(model, config, revision=commit)
    except ValueError as error:
        raise InputError(f"method: {first_line(error)} This model's linear layers: {', '.join(layers)}.") from error
    # PEFT is content if any one target matches. Those that it turned into expert weights have left the list.
    for target in set(method.targets) & set(adapted.active_peft_config.target_modules or ()):
        matched = [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]
        if not matched or not all(_is_adaptable(module, model) for module in matched):
            raise InputError(f"method.targets: {target} is not a layer that LoRA can adapt. {suggest(target, layers)}")
    return adapted


def _token_tables(model: PreTrainedModel) -> list[Any]:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embeddings] if head.weight is embeddings.weight else [embeddings, head]


def _is_adaptable(module: torch.nn.Module, model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return isinstance(module, torch.nn.Linear | Conv1D) and module is not getattr(head, "base_layer", head)
