"""Finding a metric by its name: a built-in one, or a user's function as FILE.py:NAME or MODULE:NAME."""

import importlib
import inspect
import runpy
import sys
from pathlib import Path

from eval.metrics import corpus, cost, fair, form, judged, privacy, reference, rules, tools
from eval.metrics.definition import Metric
from retort.errors import InputError, first_line, suggest
from retort.io.files import existing_file
from retort.runs.stored import RENAMED_METRICS

METRICS: dict[str, Metric] = {
    name: value
    for module in (reference, corpus, form, rules, tools, judged, privacy, fair, cost)
    for name, value in vars(module).items()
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
    place, colon, function = name.rpartition(":")
    if not colon:
        raise InputError(f"{key}: {name} is unknown. {suggest(name, METRICS)} For your own, write FILE.py:FUNCTION.")
    try:
        names = _run_file(existing_file(key, place)) if place.endswith(".py") else vars(importlib.import_module(place))
    except InputError:
        raise
    except Exception as error:  # the user's code can fail in any way
        raise InputError(f"{key}: {place} can't be loaded: {type(error).__name__}: {first_line(error)}") from error
    found = names.get(function)
    if isinstance(found, Metric):
        return found
    if not callable(found):
        offered = [name for name, value in names.items() if isinstance(value, Metric) or inspect.isfunction(value)]
        raise InputError(f"{key}: {place} has no function {function}. {suggest(function, offered)}")
    return Metric(found, either_way=True)


def source_file(metric: Metric) -> Path | None:
    """Of a user's metric, so that editing it reruns the gates."""
    code = getattr(inspect.unwrap(metric.score), "__code__", None)
    return Path(code.co_filename) if code and metric not in METRICS.values() else None


def _run_file(path: Path) -> dict[str, object]:
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
    return runpy.run_path(str(path))
