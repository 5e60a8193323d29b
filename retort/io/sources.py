"""From what a config calls its data (files, globs, dataset folders, hub datasets) to files on disk."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from retort.config.schema import DataConfig
from retort.errors import InputError, first_line, suggest
from retort.io import bundled
from retort.io.files import existing_file

TABLES = (".csv", ".tsv", ".txt")
DOCUMENTS = (".md", ".markdown", ".txt")  # a .txt file is a table, unless the objective is text
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLES, ".xlsx", ".parquet")
TRAIN_ONLY = "train_only"
KEYS = {"train": "data.path", TRAIN_ONLY: "data.train_only", "validation": "data.validation", "test": "data.test"}
# owner/name, then optionally :split or :subset:split. An ending such as .jsonl marks a file instead.
HUB_DATASET = re.compile(r"(?!.*\.[a-zA-Z]{2,7}$)\w[\w.-]*/[\w.-]+")
_NAMED_FOR_A_SPLIT = re.compile(r"(?:^|/)(?:train|validation|valid|dev|test)(?:/.*|[-_]\d.*)?\.txt$")
IN_MEMORY = "python:"  # starts the name of rows that Python code has passed
in_memory: dict[str, Path] = {}


@dataclass(frozen=True)
class Source:
    name: str  # as messages and row ids show it
    path: Path


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_sources(data: DataConfig) -> dict[str, list[Source]]:
    """The files of each part that has its own."""
    held_out = {part: [name] for part in ("validation", "test") if isinstance(name := getattr(data, part), str)}
    named = {"train": data.path, **({TRAIN_ONLY: data.train_only} if data.train_only else {}), **held_out}
    keys = KEYS | {"train": f"{data.SECTION}.path"}
    return {part: resolve_sources(keys[part], names, part.removesuffix("_only")) for part, names in named.items()}


def resolve_sources(key: str, names: Sequence[str], split: str) -> list[Source]:
    """`split` is the one that a dataset gives unless its name says otherwise."""
    sources = [source for name in names for source in _resolve(key, name, split)]
    return list({source.path.resolve(): source for source in sources}.values())


def _resolve(key: str, name: str, split: str) -> list[Source]:
    if name.startswith(IN_MEMORY):
        if name not in in_memory:
            raise InputError(f"{key}: these rows were passed from Python. Pass them again, or set {key} to a file.")
        return [Source(name, in_memory[name])]
    path, dataset = bundled.locate(name), name.partition(":")[0]
    if path.is_file():
        return [Source(name, path)]
    if (path / "manifest.json").is_file() and (path / "data").is_dir():
        return [_rows_of_run(key, name, split)]
    if Path(dataset).expanduser().is_dir():
        return _documents_in(path) or _dataset_files(key, name, split)
    if glob.has_magic(name):
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        if files := [Source(match, Path(match)) for match in matches if Path(match).is_file()]:
            return files
        raise InputError(f"{key}: no file matches {name}.")
    if HUB_DATASET.fullmatch(dataset) and not Path(dataset).parent.is_dir():
        return _hub_dataset_files(key, name, split)
    return [Source(name, existing_file(key, name))]


def _rows_of_run(key: str, name: str, split: str) -> Source:
    """Returns the rows that a run trained or was tested on, with its teacher's answers if it had one."""
    stage = "teacher" if Path(name, "teacher").expanduser().is_dir() else "data"
    file = str(Path(name, stage, f"{split}.jsonl"))
    return Source(file, existing_file(key, file))


def _documents_in(folder: Path) -> list[Source]:
    """Returns the files of a folder of Markdown and text. The datasets library would pass over some, by their names."""
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    names = [name for name in found if not any(part.startswith(".") for part in name.parts)]
    data = [name for name in names if data_suffix(name) in (*DOCUMENTS, *SUFFIXES) and name.name != "README.md"]
    if any(data_suffix(name) not in DOCUMENTS for name in data) or all(map(_NAMED_FOR_A_SPLIT.search, map(str, data))):
        return []
    return [Source(str(folder / name), folder / name) for name in names if data_suffix(name) in DOCUMENTS]


def _dataset_files(key: str, name: str, usual_split: str) -> list[Source]:
    """The datasets library says which files make up a split. It doesn't read them, since it would retype text."""
    import datasets
    from huggingface_hub import HfFileSystem, hf_hub_download

    dataset, *choices = name.split(":", 2)
    subset, split = choices[0] if len(choices) == 2 else None, choices[-1] if choices else usual_split
    try:
        splits = datasets.load_dataset_builder(str(Path(dataset).expanduser()), subset).config.data_files
        if split not in splits:
            raise InputError(f"{key}: {dataset} has no split {split}. {suggest(split, map(str, splits))}")
        if Path(dataset).expanduser().is_dir() and subset is None:
            _refuse_leftovers(key, Path(dataset).expanduser(), [f for files in splits.values() for f in files])
        sources = []
        for file in splits[split]:
            if file.startswith("hf://"):
                at: Any = HfFileSystem().resolve_path(file)
                path = hf_hub_download(at.repo_id, at.path_in_repo, repo_type="dataset", revision=at.revision)
                sources.append(Source(f"{dataset}/{at.path_in_repo}", Path(path)))
            else:
                sources.append(Source(os.path.relpath(file), Path(file)))
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{key}: {name} is not a file, and can't be opened as a dataset: {first_line(error)}"
        ) from error
    return sources


def _refuse_leftovers(key: str, folder: Path, in_a_split: Sequence[str]) -> None:
    """The library goes by files' names, and passes over the others without a word."""
    used = {Path(file).resolve() for file in in_a_split}
    files = (path for path in sorted(folder.rglob("[!.]*")) if data_suffix(path) in set(SUFFIXES) - {".txt"})
    if left := next((path for path in files if path.resolve() not in used), None):
        raise InputError(f"{key}: read as a dataset, {folder} would leave out {left}. Name its files with a glob.")


_hub_dataset_files = cache(_dataset_files)  # so that one run sees one commit
