"""The teacher as a Model: with its own system prompt, token limit, cache and budget."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from retort.config.schema import Config, as_plain
from retort.errors import InputError
from retort.inference.cached_model import Budget, CachedModel
from retort.inference.models import LocalModel
from retort.inference.openai_batch import BatchModel
from retort.inference.resolve import resolve_model
from retort.io.files import digest, read_users_text
from retort.model.device import Device

TEACHER = "teacher"
OPENAI_URL = "https://api.openai.com/v1"
# These change how the answers are fetched, but not what the student learns.
INCIDENTAL = (
    "key_env",
    "concurrency",
    "timeout",
    "batch",
    "input_price",
    "output_price",
    "budget",
    "max_lost",
    "trial_rows",
    "compare_labels_alone",
    "writer",
)
# Stored runs have none of these, so each counts only where it is not at its default.
LATER = {"labels": None, "revisions": 2, "on_policy_beta": 1, "cross_entropy": True}
IN_MODEL_IDENTITY = ("model", "revision", "template", "template_args", "four_bit", "url", "request", "system_file")


def find_teacher(config: Config, device: Device) -> CachedModel | None:
    wanted = config.teacher
    if not wanted.is_set:
        return None
    if wanted.batch:
        source = replace(wanted, url=wanted.url or OPENAI_URL)
        model: Any = BatchModel(str(wanted.model), source, folder=Path(wanted.batch).expanduser())
    else:
        model = resolve_model("teacher.model", wanted, config, device)
    if wanted.choose_label and not isinstance(model, LocalModel):
        raise InputError("teacher.choose_label needs each label's probability, so a model that runs in this process.")
    system_file = wanted.system_file or (model.run and model.run.system_file())
    system = read_users_text("teacher.system_file", str(system_file)).strip() if system_file else ""
    if config.data.system_file and system == read_users_text("data.system_file", config.data.system_file).strip():
        system = ""  # the rows have it already
    budget = Budget(wanted.input_price, wanted.output_price, wanted.budget)
    return CachedModel(TEACHER, model, config.cache_dir, system, wanted.max_new_tokens, budget)


def teacher_identity(teacher: CachedModel, config: Config) -> dict[str, Any]:
    """Its part of a run's identity. Like the student's, it leaves out the precision that a device brings."""
    wanted, settings = config.teacher, as_plain(config.teacher)
    settings |= {key: settings[key] != default and [settings[key]] for key, default in LATER.items()}
    for key, file in {"labels": wanted.labels_file, "principles": wanted.principles}.items():
        settings[key] = digest(read_users_text(f"teacher.{key}", file)) if file else settings[key]
    found = {f"teacher.{key}": value for key, value in settings.items() if key not in INCIDENTAL + IN_MODEL_IDENTITY}
    system = teacher.system and digest(teacher.system)
    return found | {"teacher.model": teacher.portable_identity()[0], "teacher.system_file": system}
