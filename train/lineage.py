"""Keeping in a run's folder what it needs of its parent, so that it outlives the parent's folder."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from data_prep import seen
from retort.config.schema import MethodConfig
from retort.model.base import MODEL_FILES, BaseModel
from retort.model.provenance import FILE as PROVENANCE
from retort.runs.folder import RunFolder
from retort.runs.parent import is_in_a_run
from retort.runs.tuned import described_in


def with_own_copy(base: BaseModel, method: MethodConfig, folder: RunFolder) -> BaseModel:
    """An adapter is of no use without its base. Full weights need nothing, so their base isn't copied."""
    return replace(base, kept_at=str(folder.base.resolve())) if method.name != "full" and is_in_a_run(base) else base


def keep_parent(base: BaseModel, folder: RunFolder) -> None:
    if base.kept_at:
        files = [file for file in Path(base.name).iterdir() if file.suffix in MODEL_FILES and file.is_file()]
        folder.store(folder.base, partial(_copy, Path(base.name), files))
    if adapter := base.adapter:
        files = [*adapter.glob("adapter_*"), *described_in(adapter).glob(PROVENANCE)]
        folder.store(folder.parent, partial(_copy, adapter, files))


def lineage_of(base: BaseModel) -> list[str]:
    """Returns a line for each ancestor, the oldest first."""
    ancestors = base.parent.lineage if base.parent else ()
    return [
        each["name"] + (f" ({each['objective']}, {each['method']}, run {each['id']})" if "id" in each else "")
        for each in ancestors
    ]


def _copy(source: Path, files: list[Path], destination: Path) -> None:
    for file in files:
        shutil.copyfile(file, destination / file.name)
    seen.write(seen.of_folder(source), destination)
