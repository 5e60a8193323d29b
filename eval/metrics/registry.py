"""Finding a metric by its name: a built-in one, or a user's function as FILE.py:NAME or MODULE:NAME."""

import importlib
import inspect
import pkgutil
from pathlib import Path

from eval.metrics.definition import Metric
from retort.errors import InputError, suggest
from retort.io.users_code import load_function
from retort.runs.stored import RENAMED_METRICS

METRICS: dict[str, Metric] = {
    name: value
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], "eval.metrics.")
    for name, value in list(vars(importlib.import_module(module.name)).items())
    if isinstance(value, Metric)
}


def find_metric(key: str, name: str) -> Metric:
    if name in METRICS:
        return METRICS[name]
    if name in RENAMED_METRICS:
        raise InputError(
            f"{key}: recall is now called memorization. For a classifier's recall of each label, "
            "use exact_match with by: answer."
        )
    if ":" not in name:
        raise InputError(f"{key}: {name} is unknown. {suggest(name, METRICS)} For your own, write FILE.py:FUNCTION.")
    found = load_function(key, name, lambda value: isinstance(value, Metric) or callable(value))
    return found if isinstance(found, Metric) else Metric(found, either_way=True)


def source_file(metric: Metric) -> Path | None:
    """Of a user's metric, so that editing it reruns the gates."""
    code = getattr(inspect.unwrap(metric.score), "__code__", None)
    return Path(code.co_filename) if code and metric not in METRICS.values() else None
