"""Going on from a run or an adapter. An adapter is trained further as itself, so the result needs only the base."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from retort.config.schema import MethodConfig, ModelConfig
from retort.errors import InputError, ModelError
from retort.io.console import say
from retort.io.files import read_json
from retort.model.base import BaseModel, Parent
from retort.model.provenance import Provenance
from retort.runs.stored import StoredRun
from retort.runs.tuned import ADAPTER_CONFIG, adapter_folder, base_of, cause_of, described_in, located
from retort.tokenization.rendering import TemplateMismatch

# MethodConfig's keys, by their names in PEFT's config.
KEPT_SETTINGS = {"r": "rank", "lora_alpha": "alpha", "use_rslora": "rslora", "use_dora": "dora"}


def starting_point(wanted: ModelConfig) -> BaseModel:
    """Resolves the model to train, and refuses a template that could only be asked."""
    try:
        path, run = located(wanted.name)
        name = str(path) if path.exists() else wanted.name
        adapter = adapter_folder(name, wanted.revision)
        base = _under_adapter(adapter, wanted) if adapter else None
    except InputError as error:
        raise (error if isinstance(error, ModelError) else ModelError("name", cause_of(error))) from error
    base = base or BaseModel.resolve(replace(wanted, name=name))
    try:
        _ = base.encoder.end_of_turn
    except TemplateMismatch as error:
        raise ModelError(f"template={wanted.template}", str(error)) from error
    provenance = Provenance.read(described_in(adapter) if adapter else path)
    if not adapter and not provenance:
        return base
    own = _described(run, path.name if path.exists() else name) | {"weights": "adapter" if adapter else "full"}
    lineage = (*(provenance.lineage if provenance else ()), own)
    parent = Parent((adapter or path).resolve(), bool(adapter), bool(provenance and provenance.nf4), lineage)
    return replace(base, parent=parent)


def method_for(base: BaseModel, method: MethodConfig) -> MethodConfig:
    """Returns the method with the shape of the parent's adapter. A setting that asks for another shape is refused."""
    if not base.adapter or method.name == "full":
        return method
    stored, usual = read_json(base.adapter / ADAPTER_CONFIG), MethodConfig()
    kept: dict[str, Any] = {key: stored.get(peft_key, getattr(usual, key)) for peft_key, key in KEPT_SETTINGS.items()}
    asked = {key: getattr(method, key) for key in kept if getattr(method, key) != getattr(usual, key)}
    differing = [key for key, value in asked.items() if value != kept[key]]
    if method.targets != usual.targets and set(method.targets) != set(stored["target_modules"] or ()):
        differing.append("targets")
    if differing:
        raise InputError(
            f"method.{differing[0]} differs from that of the adapter in model.name, which is trained further as it "
            "is. Leave the key out; or, for a new adapter, export the parent as merged and name its export/merged."
        )
    if base.parent and base.parent.nf4 and method.name != "qlora":
        say("method", "The parent's adapter was fitted to 4-bit weights, so this run is qlora too")
        kept["name"] = "qlora"
    return replace(method, **kept, embeddings=method.embeddings or bool(stored.get("modules_to_save")))


def is_in_a_run(base: BaseModel) -> bool:
    """Says whether the base's weights would go if some run's folder were deleted."""
    folder = Path(base.name)
    return not base.commit and bool(
        StoredRun.around(base.name) or (folder == StoredRun(folder.parent).base and StoredRun.is_at(folder.parent))
    )


def _under_adapter(adapter: Path, wanted: ModelConfig) -> BaseModel:
    stored = read_json(adapter / ADAPTER_CONFIG)
    changes_base = stored.get("init_lora_weights", True) not in (True, False, "gaussian")
    if stored.get("peft_type") != "LORA" or changes_base or stored.get("layer_replication"):
        raise InputError(f"{wanted.name} is not a plain LoRA adapter. Merge it into its base with PEFT, and name that.")
    described = described_in(adapter)
    as_trained = base_of(described, ModelConfig(trust_remote_code=wanted.trust_remote_code))
    base = BaseModel.resolve(
        replace(wanted, name=as_trained.name, revision=as_trained.commit),
        described if (described / "tokenizer_config.json").is_file() else None,
    )
    if stored.get("modules_to_save") and base.new_token_ids != as_trained.new_token_ids:
        raise InputError(
            f"{wanted.name} has trained embeddings of its own, so no token can be added to it. "
            "Export it as merged, and name its export/merged."
        )
    return base


def _described(run: StoredRun | None, name: str) -> dict[str, str]:
    """Holds only what never changes, since it counts in the fingerprint of a full model."""
    if not run:
        return {"name": name}
    manifest = run.manifest()
    identity = manifest["identity"]
    return {
        "name": run.settings()["name"],
        "id": manifest["id"],
        "objective": identity.get("objective", "sft"),
        "method": identity["method.name"],
    }
