"""A function of the user's, named as FILE.py:NAME or MODULE:NAME."""

import importlib
import re
import runpy
import sys
from collections.abc import Callable
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from retort.errors import InputError, first_line, suggest
from retort.io.files import existing_file


def names_a_function(name: str | None) -> bool:
    return bool(re.fullmatch(r"(?!https?://).+\.py:\w+", name or ""))


def load_function(key: str, name: str, is_wanted: Callable[[Any], bool] = callable) -> Any:
    """Runs the file or imports the module, and returns what it calls by that name."""
    place, _, function = name.rpartition(":")
    try:
        names = _run_file(existing_file(key, place)) if place.endswith(".py") else vars(importlib.import_module(place))
    except InputError:
        raise
    except Exception as error:  # the user's code can fail in any way
        raise InputError(f"{key}: {place} can't be loaded: {type(error).__name__}: {first_line(error)}") from error
    if not is_wanted(found := names.get(function)):
        offered = [name for name, value in names.items() if is_wanted(value) and not isinstance(value, type)]
        raise InputError(f"{key}: {place} has no function {function}. {suggest(function, offered)}")
    return found


def source_files(path: Path) -> list[Path]:
    """Returns the file, and the modules in its folder that it imports in turn. None of them is run."""
    finder = ModuleFinder([str(path.resolve().parent)])
    try:
        finder.run_script(str(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} can't be loaded: {type(error).__name__}: {first_line(error)}") from error
    return [Path(file) for _, module in sorted(finder.modules.items()) if (file := vars(module)["__file__"])]


def _run_file(path: Path) -> dict[str, Any]:
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours
    return runpy.run_path(str(path))
