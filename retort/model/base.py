"""What can be known of a base model without its weights, and the refusals that follow from it."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file

from retort.config.schema import ModelConfig
from retort.errors import InputError, ModelError, first_line
from retort.io.files import digest, file_digest, read_json, write_json
from retort.model.architecture import auto_class
from retort.tokenization.chat_template import add_tokens, choose_template
from retort.tokenization.encoder import Encoder
from retort.tokenization.rendering import TemplateMismatch

MODEL_FILES = {".safetensors", ".bin", ".json", ".model", ".txt", ".jinja", ".py"}
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
NOISE_KEYS = ("dropout", "pdrop", "layerdrop", "jitter_noise")


@dataclass(frozen=True)
class Parent:
    """Tuned weights that a run goes on from."""

    folder: Path
    is_adapter: bool
    nf4: bool  # it was trained on a base in 4 bits
    lineage: tuple[dict[str, str], ...]  # the oldest ancestor first, and this one last


@dataclass(frozen=True)
class BaseModel:
    name: str  # a hub id or an absolute folder
    commit: str | None
    trust_remote_code: bool
    config: PreTrainedConfig
    encoder: Encoder
    new_token_ids: tuple[int, ...] = ()  # those that the weights were never trained on
    parent: Parent | None = None
    kept_at: str | None = None  # where the run will have its own copy, which its adapter then names

    @property
    def adapter(self) -> Path | None:
        """The adapter on this base that training starts from."""
        return self.parent.folder if self.parent and self.parent.is_adapter else None

    @property
    def lasting_name(self) -> str:
        return self.kept_at or self.name

    @staticmethod
    def resolve(wanted: ModelConfig, tuned: Path | None = None) -> "BaseModel":
        """With `tuned`, the base takes the tokenizer that was saved there, which must extend its own."""
        folder = Path(wanted.name).expanduser()
        if folder.suffix.lower() == ".gguf":
            raise _quantized(wanted.name, "GGUF")
        is_local = folder.is_dir()
        config_file = _local_config(folder) if is_local else _hub_config(wanted)
        name, commit = (str(folder.resolve()), None) if is_local else (wanted.name, config_file.parent.name)
        source = {"revision": commit, "trust_remote_code": wanted.trust_remote_code}
        try:
            _refuse_quantized(wanted.name, read_json(config_file))
            config = _without_dropout(AutoConfig.from_pretrained(name, **source))
            tokenizer = AutoTokenizer.from_pretrained(name, **source)
            own_tokens = tokenizer.get_vocab()
            if tuned:
                tokenizer = AutoTokenizer.from_pretrained(tuned, trust_remote_code=wanted.trust_remote_code)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise ModelError(
                    "name",
                    f"{wanted.name} runs code from its own repository. "
                    "If you trust that code, set model.trust_remote_code=true.",
                ) from error
            raise ModelError("name", f"{wanted.name} can't be loaded: {first_line(error)}") from error
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError("name", f"{wanted.name} has no tokenizer files. Save the tokenizer beside the model.")
        if not tokenizer.chat_template and (kept := _find_file(name, commit, "chat_template.json")):
            tokenizer.chat_template = read_json(kept)["chat_template"]  # some multimodal models' only copy
        tokenizer.chat_template = choose_template(tokenizer, wanted.template, wanted.template_args)
        add_tokens(tokenizer, wanted.template, wanted.new_tokens)
        tokens = tokenizer.get_vocab()
        if not own_tokens.items() <= tokens.items():
            raise InputError(f"The tokenizer in {tuned} is not that of its base, {wanted.name}, or an extension of it.")
        new_token_ids = tuple(sorted(tokens[token] for token in tokens.keys() - own_tokens.keys()))
        try:
            return BaseModel(name, commit, wanted.trust_remote_code, config, Encoder(tokenizer), new_token_ids)
        except TemplateMismatch as error:
            raise ModelError(f"template={wanted.template}", error.message(model="")) from error

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary(self) -> int:
        """The rows of the embeddings, once the new tokens have theirs."""
        return int(max(self.config.get_text_config().vocab_size, max(self.new_token_ids, default=0) + 1))

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the weights or the tokenizer do."""
        if self.commit:
            return self.commit
        files = sorted(path for path in Path(self.name).iterdir() if path.suffix in MODEL_FILES and path.is_file())
        return digest({path.name: file_digest(path) for path in files})

    def find_file(self, name: str) -> Path | None:
        return _find_file(self.name, self.commit, name)

    def copy_processor_files(self, folder: Path) -> None:
        """A server needs these to load a multimodal model, even for text. The template stays the tokenizer's."""
        for name in PROCESSOR_FILES if self.config.get_text_config() is not self.config else ():
            if found := self.find_file(name):
                write_json(folder / name, {k: v for k, v in read_json(found).items() if k != "chat_template"})

    def meta_model(self) -> PreTrainedModel:
        """The model's shapes, with no weights behind them."""
        refusal = f"{self.name} is a {self.config.model_type} model, not a causal language model."
        if _reads_ahead(self.config):
            raise ModelError("name", refusal)
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = self.vocabulary
        try:
            with torch.device("meta"):
                return auto_class(config).from_config(config, trust_remote_code=self.trust_remote_code)
        except ValueError as error:
            raise ModelError("name", refusal) from error


def _reads_ahead(config: PreTrainedConfig) -> bool:
    """BERT and embedding models load as causal ones, and would then see the answer that they are to predict."""
    text = config.get_text_config()
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return is_encoder or getattr(text, "use_bidirectional_attention", None) in (True, "all")


def _find_file(model: str, commit: str | None, name: str) -> Path | None:
    with suppress(OSError):
        if found := cached_file(model, name, revision=commit):
            return Path(found)
    return None


def _local_config(folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise _no_config(str(folder), [path.name for path in folder.iterdir()])
    return folder / "config.json"


def _hub_config(wanted: ModelConfig) -> Path:
    name = wanted.name
    access = (
        f"If it is gated or private, ask for access at https://huggingface.co/{name}, "
        "then run `hf auth login` or set HF_TOKEN."
    )
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=wanted.revision))
    except hub_errors.HFValidationError as error:
        raise ModelError("name", f"{name} is neither a folder nor a hub id.") from error
    except hub_errors.GatedRepoError as error:
        raise ModelError("name", f"you have no access to {name}. {access}") from error
    except hub_errors.RevisionNotFoundError as error:
        raise ModelError("revision", f"{name} has no branch, tag or commit {wanted.revision}.") from error
    except hub_errors.RemoteEntryNotFoundError as error:
        raise _no_config(name, _hub_files(wanted)) from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        raise ModelError(
            "name",
            f"{name} is not a folder, and the hub didn't hand it over. Check the name and the network. " + access,
        ) from error


def _hub_files(wanted: ModelConfig) -> list[str]:
    try:
        return huggingface_hub.list_repo_files(wanted.name, revision=wanted.revision)
    except hub_errors.HfHubHTTPError:
        return []


def _no_config(name: str, files: list[str]) -> InputError:
    if any(file.lower().endswith(".gguf") for file in files):
        return _quantized(name, "GGUF")
    if "adapter_config.json" in files:
        return ModelError("name", f"{name} is an adapter. Name its base model.")
    return ModelError("name", f"{name} has no config.json, so it is not a transformers model.")


def _refuse_quantized(name: str, config: dict[str, Any]) -> None:
    for part in (config, config.get("text_config") or {}):
        if quantization := part.get("quantization_config") or part.get("quantization"):
            flagged = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
            raise _quantized(name, quantization.get("quant_method") or ("bitsandbytes" if flagged else "low-bit"))


def _quantized(name: str, method: str) -> InputError:
    return ModelError(
        "name",
        f"{name} was saved quantized ({method}). Its weights are already rounded, so it can't be tuned "
        "in full or merged without loss. Name the original 16-bit model; method=qlora quantizes it at load.",
    )


def _without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    text = config.get_text_config()
    for key, value in text.to_dict().items():
        if any(word in key for word in NOISE_KEYS) and isinstance(value, float):
            setattr(text, key, 0.0)
    return config
