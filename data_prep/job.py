"""What a job's config leaves open: the weights that it starts from, its objective, its learning rate and its folder."""

from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from data_prep.intake import PROBLEMS_SHOWN, records_of
from data_prep.readers.columns import find_columns
from data_prep.readers.formats import read_row
from data_prep.readers.records import BadRow, SetAside
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import ObjectiveName
from retort.io.console import say
from retort.io.sources import DOCUMENTS, data_sources, data_suffix
from retort.model.base import BaseModel
from retort.runs.folder import RunFolder
from retort.runs.parent import method_for, starting_point

# LoRA's best rate falls with the model's width, and is about ten times that of full tuning.
RATE, RATE_WIDTH, RATE_EXPONENT, HIGHEST_RATE = 2e-4, 4096, 0.8, 1e-3
FIRST_DEFAULTS = {"epochs": 2.0, "best_by": "loss"}  # with a rate that ignored the width
FIRST_RECIPES_RATE = 1e-3  # which the first release's recipes for the 135M set


def resolve_job(config: Config) -> tuple[Config, BaseModel]:
    """Returns the config with all but the folder filled in, and the model to train."""
    base = starting_point(config.model)
    objective = _objective_of(config) if config.objective == "auto" else config.objective
    config = replace(config, method=method_for(base, config.method), objective=objective)
    rate = config.train.learning_rate or default_rate(config, base.config.get_text_config().hidden_size)
    config = replace(config, train=replace(config.train, learning_rate=rate))
    _refuse_unfit_settings(config)
    return config, base


def default_rate(config: Config, width: int) -> float:
    rate = min(HIGHEST_RATE, RATE * min(1, width / RATE_WIDTH) ** -RATE_EXPONENT)
    return float(f"{rate / 10 ** ((config.method.name == 'full') + (config.objective == 'dpo')):.0e}")


def locate_job(
    command: Config, config: Config, base: BaseModel, teacher: dict[str, Any] | None = None
) -> tuple[Config, RunFolder]:
    """Returns the config as the run stores it, and its folder. `config` is what `resolve_job` made of `command`.

    If the first release began a run with this command, that run goes on with the defaults that it had.
    """
    given = command.train.learning_rate
    for rate in [given] if given else [default_rate(config, RATE_WIDTH), FIRST_RECIPES_RATE]:
        first: dict[str, Any] = FIRST_DEFAULTS | {"learning_rate": rate}
        left_open = {key: value for key, value in first.items() if getattr(command.train, key) in (None, "auto")}
        as_begun = replace(config, train=replace(config.train, **left_open))
        with suppress(InputError):  # as where there is no such run
            if left_open and "defaults_version" not in (folder := RunFolder.locate(as_begun, base, teacher)).manifest():
                kept = ", ".join(f"train.{key}={value}" for key, value in left_open.items())
                say("run", f"{folder.path} keeps the defaults that it began with: {kept}")
                return as_begun, folder
    return config, RunFolder.locate(config, base, teacher)


def _objective_of(config: Config) -> ObjectiveName:
    """Goes by the first row that can be read. A later row of another kind is then an error."""
    if config.teacher.is_set:
        return "sft"
    suffixes = {data_suffix(source.path) for source in data_sources(config.data)["train"]}
    if suffixes & set(DOCUMENTS) - {".txt"}:
        return "text"
    with closing(records_of(config.data, True, "auto")) as records:
        for _, _, record in islice(records, PROBLEMS_SHOWN):
            with suppress(BadRow, SetAside):
                if isinstance(fields := record.fields, dict):
                    columns = find_columns(list(fields), config.data, objective="auto")
                    return "dpo" if columns.rejected else read_row("", fields, columns).columns.objective
    return "dpo" if config.data.rejected else "sft"


def _refuse_unfit_settings(config: Config) -> None:
    fairness, objective = config.fairness, config.objective
    is_set = {
        "teacher.model": (config.teacher.is_set, ["sft"]),
        "cascade.margin": (config.cascade.margin, ["sft"]),
        f"fairness={fairness.name}": (fairness.name != "none", ["sft"]),
        "fairness.augment": (fairness.augment, ["sft"]),
        "data.system_file": (config.data.system_file, ["sft", "dpo"]),
        "train.signal_words": (config.train.signal_words, ["sft", "dpo"]),
        "data.rejected": (config.data.rejected, ["dpo"]),
        **{f"dpo.{key}": (True, ["dpo"]) for key in config.dpo.changed},
    }
    for key, (value, objectives) in is_set.items():
        if value and objective not in objectives:
            raise InputError(f"{key} goes with objective={' or '.join(objectives)}, and this job's is {objective}.")
