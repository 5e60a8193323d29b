"""Full, LoRA and QLoRA: which weights are trained. Those are always held in fp32."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils import ModulesToSaveWrapper
from torch import Tensor
from transformers import PreTrainedModel, set_seed
from transformers.pytorch_utils import Conv1D

from retort.config.schema import MethodConfig
from retort.errors import InputError, first_line, suggest
from retort.inference.models import LocalModel
from retort.io.console import say
from retort.model.architecture import towers
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.model.loading import load_weights, merge_token_rows, with_adapter
from train.export.merged import merged_weights
from train.tokens import UntrainedTokens, token_tables, tokens_of

ADAPTERS_OWN = r"\.lora_|\.modules_to_save\."  # in the names of its weights, apart from single tokens' rows


def load_for_training(
    base: BaseModel,
    method: MethodConfig,
    device: Device,
    seed: int,
    checkpoint: Path | None = None,
    to_shard: bool = False,
    untrained: UntrainedTokens | None = None,
) -> PreTrainedModel | PeftModel:
    # Sharding moves it from the host a layer at a time. Quantizing needs the device, for its rounding and its speed.
    place = replace(device, kind="cpu") if to_shard and method.name != "qlora" else device
    if method.name == "full" and base.adapter and base.parent and not checkpoint:
        start = LocalModel("", base, device, base.adapter, base.parent.nf4)
        model = merged_weights(start, "fp32").to(place.place).requires_grad_()
    elif method.name == "full":
        model = load_weights(base, place, dtype=torch.float32, folder=checkpoint)
    else:
        adapter = checkpoint or base.adapter
        model = load_weights(base, place, nf4=method.name == "qlora", for_adapter=adapter, to_shard=to_shard)
        model.name_or_path = base.lasting_name  # PEFT writes this into the adapter's config
    if method.name == "qlora" and any(p.ndim == 3 for name, p in model.named_parameters() if "experts" in name):
        say("memory", "bitsandbytes can't quantize this model's experts, so QLoRA saves little here.", "yellow")
    inherited: dict[str, Tensor] = {}
    if base.adapter and method.name != "full" and not checkpoint:
        model, inherited = _take_adapter(model, base.adapter, place)
    untrained = untrained or UntrainedTokens(base)
    untrained.find(model, checkpoint)
    set_seed(seed)
    if checkpoint and method.name != "full":  # the checkpoint says which layers it adapts
        adapted = get_peft_model(model, replace(LoraConfig.from_pretrained(checkpoint), inference_mode=False))
        _hold_tables_in_fp32(adapted, device)
        adapted.load_adapter(checkpoint, "default", is_trainable=True, torch_device="cpu")
        return adapted
    adapted = with_adapters(model, method, base.commit, untrained.ids, base.adapter)
    if isinstance(adapted, PeftModel):
        _hold_tables_in_fp32(adapted, device)
    if stray := adapted.load_state_dict(inherited, strict=False).unexpected_keys if inherited else None:
        raise InputError(f"The adapter in {base.adapter} can't be trained further: {stray[0]} has no place.")
    return adapted


def _take_adapter(model: PreTrainedModel, folder: Path, device: Device) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """Returns the model with the adapter's token rows in its tables, and the adapter's other weights by name.

    A new adapter then takes those over, since it may have to train the embeddings of further tokens.
    """
    adapted = with_adapter(model, folder, device)
    weights = {name: p.detach().clone() for name, p in adapted.named_parameters() if re.search(ADAPTERS_OWN, name)}
    merge_token_rows(adapted)
    return adapted.unload(), weights


def _hold_tables_in_fp32(adapted: PeftModel, device: Device) -> None:
    for module in adapted.modules():
        if isinstance(module, ModulesToSaveWrapper):
            module.modules_to_save.float()
            if isinstance(module.original_module, torch.nn.Embedding):  # or every layer would pass on fp32
                module.register_forward_hook(lambda _, __, output: output.to(device.dtype))


def count_parameters(base: BaseModel, method: MethodConfig) -> tuple[int, int]:
    """The trained parameters and the base's, counted without loading weights."""
    meta_model = base.meta_model()
    total = meta_model.num_parameters()
    with torch.device("meta"):
        model = with_adapters(meta_model, method, parent=base.adapter, with_token_rows=False)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if method.name != "full" and not method.embeddings:  # PEFT can't adapt single tokens of weightless embeddings
        trained += len(base.new_token_ids) * sum(layer.weight.shape[1] for layer in token_tables(meta_model))
    return trained, total


def with_adapters(
    model: PreTrainedModel,
    method: MethodConfig,
    commit: str | None = None,
    new_tokens: Sequence[int] = (),
    parent: Path | None = None,
    with_token_rows: bool = True,
) -> PreTrainedModel | PeftModel:
    """Marks what is trained. Towers that text never reaches are left alone. `parent` is an adapter to match."""
    unused = towers(model)
    if method.name == "full":
        for tower in unused.values():
            tower.requires_grad_(False)
        return model
    bypassed = map(re.escape, _unfit_for_lora(model))
    skipped = "|".join([*(rf"{re.escape(name)}(\..*)?" for name in unused), *bypassed])
    modules = {name: module for name, module in model.named_modules() if not (skipped and re.fullmatch(skipped, name))}
    layers = sorted({name.rpartition(".")[2] for name, module in modules.items() if _is_adaptable(module, model)})
    tables = [name for name, module in modules.items() if module in token_tables(model)]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=method.rank,
        lora_alpha=method.alpha,
        lora_dropout=method.dropout,
        target_modules="all-linear" if method.targets == ("all-linear",) else list(method.targets),
        exclude_modules=skipped or None,
        use_rslora=method.rslora,
        use_dora=method.dora,
    )
    if parent:
        config = replace(LoraConfig.from_pretrained(parent), inference_mode=False, lora_dropout=method.dropout)
        config.base_model_name_or_path = None
    # The new tokens come last, where `UntrainedTokens` looks for their rows.
    tokens = [*(token for token in tokens_of(config) if token not in new_tokens), *new_tokens] * with_token_rows
    config.trainable_token_indices = dict.fromkeys(tables, tokens) if tokens and not method.embeddings else None
    if method.embeddings and not config.modules_to_save:
        config.modules_to_save, config.ensure_weight_tying = tables, len(tables) == 1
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


def _unfit_for_lora(model: PreTrainedModel) -> Iterator[str]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and type(module).__name__.endswith("Router"):
            yield name  # Llama 4's returns two tensors
        elif all(hasattr(module, part) for part in ("A_log", "D", "out_proj")):
            yield from (f"{name}.out_proj", f"{name}.dt_proj")  # Mamba's kernels read these, and never call them


def _is_adaptable(module: torch.nn.Module, model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return isinstance(module, torch.nn.Linear | Conv1D) and module is not getattr(head, "base_layer", head)
