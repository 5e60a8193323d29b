"""The class that loads a model, and where its text decoder is. A multimodal model is trained on text alone."""

from pathlib import Path
from typing import Any

from peft import load_peft_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention"}


def auto_class(config: PreTrainedConfig, tuned: Path | None = None) -> Any:
    """Returns the class that builds the published architecture, whose weights have the names that servers expect.

    Weights that were tuned on a multimodal model's text part alone get the class that they were tuned in.
    """
    if not _is_multimodal(config):
        return AutoModelForCausalLM
    if tuned and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and _is_text_only(tuned):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the part that turns token ids into hidden states. `get_decoder` may include a head or a vision tower."""
    embeddings = model.get_input_embeddings()
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(part for part in reversed(parts) if any(module is embeddings for module in part.modules()))


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the modules that text never passes through, such as a vision tower and its projector, by name."""
    if not _is_multimodal(model.config):
        return {}
    decoder, head = text_decoder(model), model.get_output_embeddings()

    def beside_the_text(parent: nn.Module, prefix: str) -> dict[str, nn.Module]:
        found = {}
        for name, child in parent.named_children():
            if not {decoder, head} & set(child.modules()):
                found[prefix + name] = child
            elif child not in (decoder, head):
                found |= beside_the_text(child, f"{prefix}{name}.")
        return found

    return beside_the_text(model, "")


def has_recurrent_layers(model: PreTrainedModel) -> bool:
    """Says whether any layer, recurrent or convolutional, passes a state along its row whatever the attention mask."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return bool(getattr(model, "_is_stateful", False) or kinds - ATTENTION_ONLY)


def attention_widths(config: PreTrainedConfig) -> tuple[int, int]:
    """Returns the numbers in a token's queries and in its keys, for the layers with the most."""

    def widths(layer: PreTrainedConfig) -> tuple[int, int]:
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        return heads * width, (getattr(layer, "num_key_value_heads", None) or heads) * width

    queries, keys = zip(*map(widths, config.per_layer_config), strict=True)
    return max(queries), max(keys)


def _is_multimodal(config: PreTrainedConfig) -> bool:
    is_composite = config.get_text_config() is not config and not getattr(config, "is_encoder_decoder", False)
    return is_composite and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _is_text_only(tuned: Path) -> bool:
    if (tuned / "adapter_config.json").is_file():
        return not any(".language_model." in name for name in load_peft_weights(str(tuned), device="cpu"))
    return (tuned / "config.json").is_file() and not _is_multimodal(AutoConfig.from_pretrained(tuned))
