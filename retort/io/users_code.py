"""A function of the user's, named as FILE.py:NAME or MODULE:NAME."""

import ast
import importlib
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from retort.errors import InputError, first_line, suggest
from retort.io.files import existing_file

OWN_PACKAGES = ("retort", "train", "distill", "eval", "fairness", "data_prep")
_folders: set[str] = set()  # of the files that have been run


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


def source_files(path: Path) -> dict[str, Path]:
    """Returns the file, and the modules in its folder that it imports in turn, by name. None of them is run."""
    folder, found, pending = path.resolve().parent, {"": path}, [(path, "")]
    while pending:
        for name in _imported(*pending.pop()):
            place = folder.joinpath(*name.split("."))
            file = next(filter(Path.is_file, [place / "__init__.py", place.with_suffix(".py")]), None)
            if file and name not in found and name.partition(".")[0] not in OWN_PACKAGES:
                found[name] = file
                pending.append((file, name if file.name == "__init__.py" else name.rpartition(".")[0]))
    return dict(sorted(found.items()))


def _imported(file: Path, package: str) -> Iterator[str]:
    """Yields every name in the file's imports that could be a module, with the packages above it."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} can't be loaded: {type(error).__name__}: {first_line(error)}") from error
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)):
        start = []
        if isinstance(node, ast.ImportFrom):
            start = [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module or ""]
        for alias in node.names:
            yield from accumulate(".".join(filter(None, [*start, alias.name])).split("."), "{}.{}".format)


def _run_file(path: Path) -> dict[str, Any]:
    """Its neighbours are imported anew. Python would keep an edited one as it was, or take another folder's."""
    _folders.add(folder := str(path.resolve().parent))
    others = [at for at, entry in enumerate(sys.path) if entry in _folders and entry != folder]
    if folder not in sys.path[: min(others, default=None)]:
        sys.path.insert(min(others, default=len(sys.path)), folder)
    for name in filter(None, source_files(path)):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "/").resolve()
        place = file.parent if file.name == "__init__.py" else file.parent / file.stem
        if any(place == Path(each, *name.split(".")) for each in _folders):
            del sys.modules[name]
            vars(sys.modules.get(name.rpartition(".")[0], ModuleType(""))).pop(name.rpartition(".")[2], None)
    importlib.invalidate_caches()
    return runpy.run_path(str(path))
