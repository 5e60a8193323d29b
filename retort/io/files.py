"""Writing files so that they appear whole or not at all, and fingerprinting inputs.

Each is written under a partial name, and then renamed. A bucket moves a folder one file at a time, so a folder counts
as whole only once its temporary folder is gone.
"""

import codecs
import errno
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import webencodings
import xxhash

from retort.errors import InputError, RunError
from retort.io import bundled

PARTIAL = ".partial"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or a new folder, which becomes `path` once it is complete."""
    if is_complete(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    partial = _partial(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _abandon(path)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        move(partial, path)
        sync(path.parent)
    finally:
        _abandon(path)


def is_complete(folder: Path) -> bool:
    return folder.is_dir() and not _partial(folder).exists()


def move(source: Path, destination: Path) -> None:
    try:
        source.replace(destination)
    except OSError:
        if not source.is_dir():
            raise
        destination.mkdir(exist_ok=True)
        for child in list(source.iterdir()):
            move(child, destination / child.name)
        shutil.rmtree(source, ignore_errors=True)  # in a bucket, it may have gone with its last file


def discard(path: Path) -> None:
    """Delete a file or folder without it ever being seen half gone."""
    doomed = _partial(path)
    _remove(doomed)
    move(path, doomed)
    _remove(doomed)


def clear_unfinished(folder: Path) -> None:
    """Of what a killed process was writing or deleting."""
    for partial in folder.glob(f".*{PARTIAL}"):
        _abandon(partial.with_name(partial.name[1:].removesuffix(PARTIAL)))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems can't sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def explaining_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries wrap the OSError, or keep only its words.
        causes = [cause for cause in (error, error.__context__) if cause]
        if not (words := next((w for w in map(os.strerror, NO_ROOM) if any(w in str(c) for c in causes)), None)):
            raise
        place = next((f" for {name}" for cause in causes if (name := getattr(cause, "filename", None))), "")
        raise RunError(
            f"The disk is full{place} ({words}). All that was saved is unharmed. Free some space where out, "
            "cache_dir and TMPDIR point, and run the same command."
        ) from None


def unwritable(key: str, path: Path, error: OSError) -> Exception:
    """A full disk is no mistake in the config, and keeps its own error."""
    return error if error.errno in NO_ROOM else InputError(f"{key}: {path} can't be written: {error.strerror}.")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _abandon(path: Path) -> None:
    if _partial(path).is_dir() and path.is_dir():
        _remove(path)
    _remove(_partial(path))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8") as file:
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


def decoded(file: IO[bytes], encoding: str | None = None) -> Iterator[str]:
    """Yields a file's text in chunks, with every line end as \\n. A byte-order mark overrules `encoding`."""
    codec = webencodings.Encoding(encoding or "utf-8", codecs.lookup(encoding or "utf-8"))
    chunks, _ = webencodings.iter_decode(iter(lambda: file.read(2**20), b""), codec, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(newlines.decode, chunks)
    yield newlines.decode("", final=True)


def read_users_text(key: str, name: str) -> str:
    try:
        with existing_file(key, name).open("rb") as file:
            return "".join(decoded(file))
    except UnicodeDecodeError as error:
        raise InputError(f"{key}: {name} is not UTF-8 text. Save it again as UTF-8.") from error


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
