"""What a job's config leaves open: the weights that it starts from, its objective and its learning rate."""

from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

from data_prep.intake import PROBLEMS_SHOWN, records_of
from data_prep.readers.columns import find_columns
from data_prep.readers.formats import read_row
from data_prep.readers.records import BadRow, SetAside
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import ObjectiveName
from retort.io.sources import DOCUMENTS, data_sources, data_suffix
from retort.model.base import BaseModel
from retort.runs.parent import method_for, starting_point

LEARNING_RATES = {"full": 2e-5, "lora": 2e-4, "qlora": 2e-4}
DPO_LEARNING_RATES = {"full": 2e-6, "lora": 2e-5, "qlora": 2e-5}


def resolve_job(config: Config) -> tuple[Config, BaseModel]:
    """Returns the config with those filled in, as the run stores it, and the model to train."""
    base = starting_point(config.model)
    method = method_for(base, config.method)
    objective = _objective_of(config) if config.objective == "auto" else config.objective
    rate = config.train.learning_rate or (DPO_LEARNING_RATES if objective == "dpo" else LEARNING_RATES)[method.name]
    config = replace(config, method=method, objective=objective, train=replace(config.train, learning_rate=rate))
    _refuse_unfit_settings(config)
    return config, base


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
