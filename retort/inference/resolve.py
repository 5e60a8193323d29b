"""From what a config calls a model (hub id, folder, adapter, run, GGUF file or URL) to a Model."""

from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from retort.config.schema import Config, MethodConfig, ModelConfig, ModelSource, is_url
from retort.errors import InputError
from retort.inference.function import FunctionModel
from retort.inference.models import GgufModel, LocalModel, Model, ServedModel
from retort.io.console import say
from retort.io.users_code import names_a_function
from retort.model.base import BaseModel
from retort.model.device import DTYPES, Device
from retort.model.provenance import Provenance
from retort.runs.parent import starting_point
from retort.runs.stored import StoredRun
from retort.runs.tuned import adapter_folder, base_of, cause_of, described_in, is_adapter, located
from retort.tokenization.encoder import Encoder


def resolve_model(
    key: str, source: ModelSource, config: Config, device: Device, base_name: str = ""
) -> LocalModel | GgufModel | ServedModel | FunctionModel:
    """No weights are loaded. `base_name` says where an adapter's base is now, if not where it was."""
    try:
        return _resolve(source, config, device, base_name)
    except InputError as error:
        raise InputError(f"{key}: {cause_of(error)}") from error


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
    folder = (model.tuned or Path(model.base.name)) if isinstance(model, LocalModel) else model.run and model.run.model
    provenance = Provenance.read(folder) if folder else None
    if provenance and provenance.parent_is_adapter and not model.run:  # only its run has the parent
        return _named_base(config, device)
    if isinstance(model, LocalModel) and model.tuned:
        base, nf4 = model.base, model.nf4
    elif folder and provenance:
        base, nf4 = base_of(folder, _moved(config, config.model.name)), provenance.nf4
    else:
        return _named_base(config, device)
    if not model.run or "model.adapter" not in model.run.manifest()["identity"]:
        return LocalModel("base", base, device, nf4=nf4)
    parent = Provenance.read(adapter := model.run.checked(model.run.parent))
    return LocalModel("base", base, device, adapter, nf4 or bool(parent and parent.nf4))


def _named_base(config: Config, device: Device) -> LocalModel | None:
    if config.model.name:
        return as_started(starting_point(config.model), config.method, device)
    return None


def as_started(base: BaseModel, method: MethodConfig, device: Device) -> LocalModel:
    """Returns the model that a run starts from, which is its parent if it has one."""
    nf4 = method.name == "qlora" or bool(base.adapter and base.parent and base.parent.nf4)
    return LocalModel("base", base, device, base.adapter, nf4)


def _moved(config: Config, base_name: str) -> ModelConfig:
    """Returns where the command says that an adapter's base is now. A job's model.name may be its parent instead."""
    is_base = bool(base_name) and not is_adapter(located(base_name)[0])
    return ModelConfig(
        name=base_name if is_base else "",
        revision=config.model.revision if is_base else None,
        trust_remote_code=config.model.trust_remote_code,
    )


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
    (path, run), remote = located(name), config.model.trust_remote_code
    if path.suffix.lower() == ".gguf":
        if not path.is_file():
            raise InputError(f"{name} doesn't exist.")
        if source.template_args:
            raise InputError("template_args doesn't reach a GGUF file's template. Serve the file, and give its url.")
        encoder = _saved_encoder(run.model, remote) if run else None
        return GgufModel(name, path, config.export.llama_cpp, encoder, run)
    if adapter := adapter_folder(name if not path.exists() else str(path), source.revision):
        provenance = Provenance.read(described := described_in(adapter))
        wanted = replace(_moved(config, base_name), template=source.template, template_args=source.template_args)
        base = base_of(described, wanted)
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


def _saved_encoder(folder: Path, trust_remote_code: bool) -> Encoder:
    return Encoder(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))
