"""Loading weights: the base, and what a run saved."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars
from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedModel

from retort.errors import InputError, first_line
from retort.model.architecture import auto_class
from retort.model.base import BaseModel
from retort.model.device import Device

NF4: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def load_weights(
    base: BaseModel,
    device: Device,
    *,
    nf4: bool = False,
    dtype: torch.dtype | None = None,
    folder: Path | None = None,
    for_adapter: Path | None = None,
    to_shard: bool = False,
) -> PreTrainedModel:
    """The base's weights, or a full set of tuned ones from `folder`. `for_adapter` is one that will be put on them."""
    name = str(folder or base.name)
    # Before torch 2.13, FSDP takes only floats. The bits are the same.
    four_bit = nf4_settings(base) | {
        "bnb_4bit_compute_dtype": device.dtype,
        "bnb_4bit_quant_storage": "float32" if to_shard else None,
    }
    # Some releases of transformers choose SDPA for these, which leaves their soft-capping out.
    attention = "eager" if getattr(base.config.get_text_config(), "attn_logit_softcapping", None) else None
    transformers.logging.disable_progress_bar()
    enable_progress_bars()  # the hub's, for downloads, which the line above took with it
    try:
        model, report = auto_class(base.config, folder or for_adapter).from_pretrained(
            name,
            revision=None if folder else base.commit,
            config=None if folder else copy.deepcopy(base.config),
            trust_remote_code=base.trust_remote_code,
            dtype=dtype or device.dtype,
            attn_implementation=attention,
            device_map=device.place,
            quantization_config=BitsAndBytesConfig(**four_bit) if nf4 else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, in words that don't point to a silenced log
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights of {name} can't be loaded: {first_line(error)}") from error
    if missing := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise InputError(f"{name} lacks {len(missing)} of the weights that its config describes, such as {missing[0]}.")
    for module in model.modules():
        # Else, on such CPUs, the first evaluation repacks 4-bit weights into a form that can't be trained.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if base.new_token_ids and not folder:
        _embed_new_tokens(model, base)
    model.generation_config = greedy_decoding(base)
    return model


def nf4_settings(base: BaseModel) -> dict[str, Any]:
    """Gemma 3n clamps the weights of its AltUp layers in place, which 4 bits can't take."""
    has_altup = hasattr(base.config.get_text_config(), "altup_num_inputs")
    return NF4 | ({"llm_int8_skip_modules": ["lm_head", r".*\.altup\..*"]} if has_altup else {})


def load_tuned(base: BaseModel, device: Device, folder: Path, *, nf4: bool) -> PreTrainedModel | PeftModel:
    if (folder / "adapter_config.json").is_file():
        model = with_adapter(load_weights(base, device, nf4=nf4, for_adapter=folder), folder, device)
        merge_token_rows(model)  # it is exact, and saves a copy of the table in every pass
        return model
    return load_weights(base, device, folder=folder)


def merge_token_rows(model: PeftModel) -> None:
    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):
            module.merge()


def with_adapter(model: PreTrainedModel, folder: Path, device: Device) -> PeftModel:
    """PEFT only warns of weights that match nothing, and would then run the base."""
    try:
        if getattr(config := PeftConfig.from_pretrained(folder), "megatron_config", None):
            raise ValueError("it is for Megatron")  # and PEFT would import whatever module it names
        adapted = get_peft_model(model, config)
        loaded = adapted.load_adapter(folder, "default", torch_device=device.place)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"The adapter in {folder} doesn't fit its base: {first_line(error)}") from error
    if adapted.active_peft_config.is_prompt_learning:
        raise InputError(f"The adapter in {folder} is a learned prompt, which Retort can't run.")
    if stray := [*loaded.unexpected_keys, *loaded.missing_keys]:
        raise InputError(f"The adapter in {folder} doesn't fit its base: {len(stray)} weights, such as {stray[0]}.")
    return adapted


@torch.no_grad()
def _embed_new_tokens(model: PreTrainedModel, base: BaseModel) -> None:
    """Each starts as the mean token, so that every load gives the same model and old predictions barely move."""
    new, known = list(base.new_token_ids), min(base.new_token_ids)
    sizes = {name: len(layer.weight) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Embedding)}
    model.resize_token_embeddings(base.vocabulary, mean_resizing=False)
    # Gemma 4 has a further table, for its layers' own inputs.
    grown = [layer for name, size in sizes.items() if len((layer := model.get_submodule(name)).weight) > size]
    for layer in {model.get_input_embeddings(), model.get_output_embeddings(), *grown}:
        for table in layer.parameters():
            table[new] = table[:known].mean(0, dtype=torch.float32).to(table.dtype)


def own_stop_tokens(base: BaseModel) -> list[int]:
    """Returns the tokens that the model's makers stop on."""
    try:
        stops = GenerationConfig.from_pretrained(base.name, revision=base.commit).eos_token_id
    except OSError:  # the file is optional
        stops = GenerationConfig.from_model_config(base.config).eos_token_id
    return [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop is not None]


def greedy_decoding(base: BaseModel) -> GenerationConfig:
    """Decoding as the gates do it: greedy, and stopping on the token that training taught."""
    tokenizer = base.encoder.tokenizer
    trained = tokenizer.convert_tokens_to_ids(base.encoder.renderer.stop_tokens)
    found = [*trained, tokenizer.eos_token_id, *own_stop_tokens(base)]
    stops = [stop for stop in dict.fromkeys(found) if stop is not None]
    return GenerationConfig(
        do_sample=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stops,
        pad_token_id=next(iter(stops), None) if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
