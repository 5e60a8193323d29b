"""From what a config calls a model (hub id, folder, adapter, run, GGUF file or URL) to a Model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from transformers import AutoTokenizer

from retort.config.schema import Config, ModelConfig, ModelSource, is_url
from retort.errors import InputError, ModelError
from retort.inference.function import FunctionModel
from retort.inference.models import GgufModel, LocalModel, Model, ServedModel
from retort.io.console import say
from retort.io.files import is_complete, read_json
from retort.io.users_code import names_a_function
from retort.model.base import BaseModel
from retort.model.device import DTYPES, Device
from retort.model.provenance import Provenance
from retort.runs.stored import StoredRun
from retort.tokenization.encoder import Encoder

ADAPTER_CONFIG = "adapter_config.json"


def resolve_model(
    key: str, source: ModelSource, config: Config, device: Device, base_name: str = ""
) -> LocalModel | GgufModel | ServedModel | FunctionModel:
    """No weights are loaded. `base_name` says where an adapter's base is now, if not where it was."""
    try:
        return _resolve(source, config, device, base_name)
    except InputError as error:
        raise InputError(f"{key}: {_cause(error)}") from error


def device_for(name: str, config: Config) -> Device:
    """A run's model is asked at the precision that it was gated at, unless the command sets one."""
    device, run = Device.choose(config.device, config.model.precision), StoredRun.around(name)
    precision = run.manifest().get("precision") if run and config.model.precision == "auto" else None
    if (device.kind, precision) == ("cpu", "fp16"):
        say("device", "The run was gated in fp16, which needs a GPU. In fp32, its answers may differ.", "yellow")
        return device
    return replace(device, precision=precision) if precision in DTYPES else device


def untuned(model: Model, config: Config, device: Device) -> LocalModel | None:
    """What `vs: base` means for a model that this command didn't train."""
    if isinstance(model, LocalModel) and model.tuned:
        return LocalModel("base", model.base, device, nf4=model.nf4)
    folder = Path(model.base.name) if isinstance(model, LocalModel) else model.run and model.run.model
    if folder and (provenance := Provenance.read(folder)):
        return LocalModel("base", _base_of(folder, config, config.model.name), device, nf4=provenance.nf4)
    if config.model.name:
        return LocalModel("base", BaseModel.resolve(config.model), device, nf4=config.method.name == "qlora")
    return None


def _resolve(
    source: ModelSource, config: Config, device: Device, base_name: str
) -> LocalModel | GgufModel | ServedModel | FunctionModel:
    if source.url or is_url(source.model or ""):
        return _served(source if source.url else replace(source, model=None, url=source.model))
    if not (name := source.model):
        raise InputError("it names no model. Give a hub id, a folder, a run or a URL.")
    if names_a_function(name):
        (model := FunctionModel(name, name, source.revision)).identity()  # a missing file or a syntax error shows here
        return model
    path, run = Path(name).expanduser(), StoredRun.around(name)
    remote = config.model.trust_remote_code
    if run and path.resolve() == run.path and not is_complete(path := path / "model"):
        raise InputError(f"the run in {name} has no finished model. Run its training command again.")
    if not run and (path / "manifest.json").is_file() and (path / "model").is_dir():
        raise InputError(f"the run in {name} has lost its data/. Name its model, {path / 'model'}, and give it gates.")
    if run and is_complete(run.model):
        run.checked(run.model)
    if run and path.resolve().is_relative_to(run.export):
        run.checked(run.export, path.name) if path.is_file() else run.checked(path.resolve())
    if path.suffix.lower() == ".gguf":
        if not path.is_file():
            raise InputError(f"{name} doesn't exist.")
        if source.template_args:
            raise InputError("template_args doesn't reach a GGUF file's template. Serve the file, and give its url.")
        encoder = _saved_encoder(run.model, remote) if run else None
        return GgufModel(name, path, config.export.llama_cpp, encoder, run)
    if adapter := _adapter_folder(path, source):
        described = run.model if run and is_complete(run.model) else adapter  # checkpoints hold less
        provenance = Provenance.read(described)
        if run and not provenance:
            raise InputError(f"the run in {run.path} has no finished model. Run its training command again.")
        base = _base_of(described, config, base_name, source)
        return LocalModel(name, base, device, adapter, source.four_bit or bool(provenance and provenance.nf4), run)
    wanted = ModelConfig(
        name=str(path) if path.is_dir() else name,
        revision=source.revision,
        template=source.template,
        template_args=source.template_args,
        trust_remote_code=remote,
    )
    return LocalModel(name, BaseModel.resolve(wanted), device, nf4=source.four_bit, run=run)


def _served(source: ModelSource) -> ServedModel:
    from retort.inference.openai import Endpoint, only_model

    source = replace(source, model=source.model or only_model(Endpoint.of(source)))
    return ServedModel(f"{source.model} at {source.url}", source)


def _adapter_folder(path: Path, source: ModelSource) -> Path | None:
    if path.exists():
        return path if (path / ADAPTER_CONFIG).is_file() else None
    # Whatever else is wrong with the name, resolving it as a whole model explains.
    with suppress(hub_errors.HFValidationError, hub_errors.HfHubHTTPError, hub_errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(str(source.model), ADAPTER_CONFIG, revision=source.revision)
        needed = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt", "*.npy"]
        return Path(
            huggingface_hub.snapshot_download(str(source.model), revision=source.revision, allow_patterns=needed)
        )
    return None


def _base_of(folder: Path, config: Config, base_name: str, source: ModelSource | None = None) -> BaseModel:
    """The base that these tuned weights were trained on, with their tokenizer; any other is refused."""
    if provenance := Provenance.read(folder):
        name, revision = provenance.base, provenance.revision
    else:
        described = read_json(folder / ADAPTER_CONFIG)
        name, revision = described.get("base_model_name_or_path") or base_name, described.get("revision")
        if base_name and Path(base_name).expanduser().resolve() != Path(name).resolve():
            raise InputError(f"{folder} was trained on {name}, not on {base_name}.")
    wanted = ModelConfig(
        name=base_name or name,
        revision=(config.model.revision if base_name else None) or revision,
        template=source.template if source else "auto",
        template_args=source.template_args if source else {},
        trust_remote_code=config.model.trust_remote_code,
    )
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    try:
        base = BaseModel.resolve(wanted, folder if has_tokenizer else None)
    except InputError as error:
        remedy = "If the base has moved, set base in its retort.json, or for eval.model set model.name."
        raise InputError(f"{folder} needs its base. {_cause(error)} {remedy}") from error
    if provenance:
        provenance.refuse_other(base, folder)
    return base


def _cause(error: InputError) -> str:
    """Returns the message without the `model.` section, which is not where this model's keys are."""
    if isinstance(error, ModelError):
        return error.cause if error.key == "name" else f"{error.key}: {error.cause}"
    return str(error)


def _saved_encoder(folder: Path, trust_remote_code: bool) -> Encoder:
    return Encoder(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))
