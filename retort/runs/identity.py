"""A run's identity: the settings and contents that decide its weights."""

from collections.abc import Mapping
from typing import Any

from retort.config.schema import Config, as_plain
from retort.errors import InputError
from retort.io.files import digest, existing_file, file_digest
from retort.io.sources import KEYS, data_sources, resolve_sources
from retort.model.base import BaseModel
from retort.runs.stored import StoredRun

# These change how a run is computed or stored, but not what it learns.
INCIDENTAL = ("save_every", "save_minutes", "pack_tokens", "memory_gib", "fast_path", "compile", "shard")
VERSION = 2
ADDED_IN_2 = ("data.system=false", "teacher.judges")
JUDGE_KEYS = ("model", "revision", "template", "template_args", "four_bit", "url", "request")


def identity_of(config: Config, base: BaseModel) -> dict[str, Any]:
    """Files count by their contents, so that they can move."""
    sections = {"method": config.method, "data": config.data, "train": config.train}
    identity = {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in as_plain(section).items()
        if key not in INCIDENTAL and not (name == "method" and config.method.name == "full" and key != "name")
    }
    for part, sources in data_sources(config.data).items():
        identity[KEYS[part]] = [file_digest(source.path) for source in sources]
    if config.data.system_file:
        identity["data.system_file"] = file_digest(existing_file("data.system_file", config.data.system_file))
    if file := config.train.signal_words_file:
        identity["train.signal_words"] = file_digest(existing_file("train.signal_words", file))
    identity["data.drop"] = [file_digest(existing_file("data.drop", file)) for file in config.data.drop]
    identity["train.best_by"] = config.train.best_by == "auto" and "auto"
    identity["objective"] = config.objective in ("dpo", "text") and config.objective
    identity |= {f"dpo.{key}": value for key, value in config.dpo.changed.items()}
    identity["model.adapter"] = base.adapter and [
        file_digest(file) for file in sorted(base.adapter.glob("adapter_model.*"))
    ]
    identity |= _fairness_identity(config) | _replay_identity(config)
    if config.data.privacy.level == "standard":
        del identity["data.privacy"]["level"]
    identity["data.reasoning"] = config.data.reasoning == "remove" and "remove"
    identity |= _added_in_2(as_plain(config))
    identity["cascade.data"] = config.cascade.share
    identity["model.new_tokens"] = list(config.model.new_tokens)
    # Leaving out what is switched off lets later releases add keys without renaming runs.
    identity = {key: value for key, value in identity.items() if value}
    template = digest(base.encoder.tokenizer.chat_template)
    return {"model.name": base.fingerprint, "model.template": template, "seed": config.seed, **identity}


def _fairness_identity(config: Config) -> dict[str, Any]:
    """Settings that only the gates use are left out."""
    fairness = config.fairness
    words = file_digest(existing_file("fairness.words", fairness.words)) if fairness.words else None
    settings = as_plain(fairness) | {"name": fairness.name != "none" and fairness.name, "words": words}
    settings |= {"swap": fairness.swap != "gender" and fairness.swap}
    settings |= {} if fairness.swaps else {"words": None, "opt_out": None, "swap": None}
    group = config.data.group if fairness.name == "group" or fairness.balance else None
    return {f"fairness.{key}": value for key, value in settings.items()} | {"data.group": group}


def _replay_identity(config: Config) -> dict[str, Any]:
    if not config.replay.is_on:
        return {}
    files = [file_digest(source.path) for source in resolve_sources("replay.path", config.replay.sources, "train")]
    return {f"replay.{key}": value for key, value in (as_plain(config.replay) | {"path": files}).items()}


def upgraded(manifest: Mapping[str, Any], run: StoredRun) -> dict[str, Any]:
    """Returns a stored run's identity, with the keys that its release left out."""
    identity = dict(manifest["identity"])
    if manifest.get("identity_version", 1) >= VERSION or "model.name" not in identity:
        return identity
    try:
        added = _added_in_2(run.settings())
        # The config is the last command's, which may have set this to no effect.
        if any("system prompts from" in columns for columns in run.data_report()["columns"]):
            added["data.system=false"] = False
    except InputError:  # nothing was stored yet, or the stage that reads it will name the damage
        return identity
    return identity | {key: value for key, value in added.items() if value}


def _added_in_2(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A filter's judge counts by what its name under eval.models stands for."""
    named, filters = settings["eval"]["models"], filter(None, settings["teacher"]["filters"].values())
    names = [name for gate in filters for name in gate["judges"] or settings["eval"]["judges"] if name in named]
    judges = {name: {key: value for key in JUDGE_KEYS if (value := named[name].get(key))} for name in names}
    return {"data.system=false": settings["data"]["system"] is False, "teacher.judges": judges}
