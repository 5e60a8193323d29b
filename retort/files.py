"""Writing files so that they appear whole or not at all, and fingerprinting inputs."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from retort import bundled
from retort.errors import InputError

PARTIAL = ".partial"


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` once it is complete."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(partial)
    try:
        yield partial
        for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


def discard(folder: Path) -> None:
    """Delete a folder without it ever being seen half gone."""
    doomed = folder.with_name(f".{folder.name}{PARTIAL}")
    _remove(doomed)
    _remove(folder.replace(doomed))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with whole(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_jsonl(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def existing_file(key: str, name: str) -> Path:
    path = bundled.locate(name)
    if not path.is_file():
        cause = "is a folder, not a file" if path.is_dir() else "doesn't exist"
        where = "" if path.is_absolute() else f" Relative paths start from {Path.cwd()}."
        raise InputError(f"{key}: {name} {cause}.{where}")
    return path


def read_users_text(key: str, name: str) -> str:
    try:
        return existing_file(key, name).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{key}: {name} is not UTF-8 text. Save it again as UTF-8.") from error


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
