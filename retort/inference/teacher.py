"""The teacher as a Model: with its own system prompt, token limit, cache and budget."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from retort.config.schema import Config, as_plain
from retort.inference.cached_model import Budget, CachedModel
from retort.inference.models import LocalModel
from retort.inference.openai_batch import BatchModel
from retort.inference.resolve import resolve_model
from retort.io.files import digest, read_users_text
from retort.model.device import Device

TEACHER = "teacher"
OPENAI_URL = "https://api.openai.com/v1"
# These change how the answers are fetched, but not what the student learns.
INCIDENTAL = ("key_env", "concurrency", "timeout", "batch", "input_price", "output_price", "budget", "max_lost")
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
    system_file = wanted.system_file or (model.run and model.run.system_file())
    system = read_users_text("teacher.system_file", str(system_file)).strip() if system_file else ""
    if config.data.system_file and system == read_users_text("data.system_file", config.data.system_file).strip():
        system = ""  # the rows have it already
    budget = Budget(wanted.input_price, wanted.output_price, wanted.budget)
    return CachedModel(TEACHER, model, config.cache_dir, system, wanted.max_new_tokens, budget)


def teacher_identity(teacher: CachedModel, config: Config) -> dict[str, Any]:
    """Its part of a run's identity. Like the student's, it leaves out the precision that a device brings."""
    model = teacher.model
    settings = as_plain(config.teacher)
    found = {f"teacher.{key}": value for key, value in settings.items() if key not in INCIDENTAL + IN_MODEL_IDENTITY}
    itself = model.weights_identity() if isinstance(model, LocalModel) else model.identity()
    return found | {"teacher.model": itself, "teacher.system_file": teacher.system and digest(teacher.system)}
