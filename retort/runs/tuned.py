"""Finding tuned weights by a run's name, a folder or a hub id, and the base that an adapter belongs on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from retort.config.schema import ModelConfig
from retort.errors import InputError, ModelError
from retort.io.files import is_complete, read_json
from retort.model.base import BaseModel
from retort.model.provenance import Provenance
from retort.runs.stored import StoredRun

ADAPTER_CONFIG = "adapter_config.json"


def located(name: str) -> tuple[Path, StoredRun | None]:
    """Returns the path that a name stands for, which for a run is its model/, and the run around it, undamaged."""
    path, run = Path(name).expanduser(), StoredRun.around(name)
    if run and path.resolve() == run.path and not is_complete(path := path / "model"):
        raise InputError(f"the run in {name} has no finished model. Run its training command again.")
    if not run and (path / "manifest.json").is_file() and (path / "model").is_dir():
        raise InputError(f"the run in {name} has lost its data/. Name its model, {path / 'model'}, and give it gates.")
    if run and is_complete(run.model):
        run.checked(run.model)
    if run and path.resolve().is_relative_to(run.export):
        run.checked(run.export, path.name) if path.is_file() else run.checked(path.resolve())
    return path, run


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def adapter_folder(name: str, revision: str | None) -> Path | None:
    """Returns the folder of an adapter, fetched from the hub if need be, or None for anything else."""
    if (path := Path(name)).exists():
        return path if is_adapter(path) else None
    # Whatever else is wrong with the name, resolving it as a whole model explains.
    with suppress(hub_errors.HFValidationError, hub_errors.HfHubHTTPError, hub_errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
        needed = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt", "*.npy"]
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=needed))
    return None


def described_in(adapter: Path) -> Path:
    """Returns the folder with an adapter's tokenizer and provenance. A checkpoint's are in its run's model/."""
    if not (run := StoredRun.around(str(adapter))):
        return adapter
    if not is_complete(run.model) or not Provenance.read(run.model):
        raise InputError(f"the run in {run.path} has no finished model. Run its training command again.")
    return run.model


def base_of(folder: Path, wanted: ModelConfig) -> BaseModel:
    """Returns the base that these tuned weights were trained on, with their tokenizer. Any other is refused.

    `wanted` has a name only where the base has moved.
    """
    if provenance := Provenance.read(folder):
        name, revision, run = provenance.base, provenance.revision, StoredRun.around(str(folder))
        name = str(run.base) if run and is_complete(run.base) else name  # the run may have moved
    else:
        described = read_json(folder / ADAPTER_CONFIG)
        name, revision = described.get("base_model_name_or_path") or wanted.name, described.get("revision")
        if wanted.name and Path(wanted.name).expanduser().resolve() != Path(name).resolve():
            raise InputError(f"{folder} was trained on {name}, not on {wanted.name}.")
    name = (
        str(located(wanted.name)[0]) if wanted.name and Path(wanted.name).expanduser().exists() else wanted.name or name
    )
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    try:
        base = BaseModel.resolve(
            replace(wanted, name=name, revision=wanted.revision or revision), folder if has_tokenizer else None
        )
    except InputError as error:
        remedy = "If the base has moved, set base in its retort.json, or for eval.model set model.name."
        raise InputError(f"{folder} needs its base. {cause_of(error)} {remedy}") from error
    if provenance:
        provenance.refuse_other(base, folder)
    return base


def cause_of(error: InputError) -> str:
    """Returns the message without the `model.` section, which is not where this model's keys are."""
    if isinstance(error, ModelError):
        return error.cause if error.key == "name" else f"{error.key}: {error.cause}"
    return str(error)
