"""Briefing a teacher on a run's labelled rows. Gates and cascades then ask it just as distillation did."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from data_prep.labels import label_counts
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import Example
from retort.inference.briefing import Briefing
from retort.inference.cached_model import CachedModel
from retort.inference.teacher import find_teacher
from retort.io.files import read_users_text
from retort.model.device import Device
from retort.runs.stored import StoredRun

LABELLED_ROWS_READ = 20_000


def briefed(teacher: CachedModel, config: Config, training_rows: Iterable[Example]) -> CachedModel:
    wanted = config.teacher
    labelled = list(islice((row for row in training_rows if row.has_answer), LABELLED_ROWS_READ))
    labels = [] if wanted.labels is False else _given_labels(config) or _labels_among(labelled, config)
    if not labels and (wanted.show_labels or wanted.choose_label):
        key = "teacher.show_labels" if wanted.show_labels else "teacher.choose_label"
        raise InputError(f"{key} needs the labels, and the rows' answers don't show them. List them in teacher.labels.")
    shown = [row for row in labelled if row.is_single_turn and not row.answer.get("tool_calls")]
    if wanted.examples and not shown:
        raise InputError("teacher.examples needs training rows with one message and its answer, and there are none.")
    briefing = Briefing(labels, wanted.show_labels, wanted.choose_label, shown * bool(wanted.examples), wanted.examples)
    return replace(teacher, briefing=briefing)


def stored_teacher(config: Config, device: Device, run: StoredRun | None) -> CachedModel | None:
    teacher = find_teacher(config, device)
    return teacher and briefed(teacher, config, run.prepared_rows("train") if run else ())


def _given_labels(config: Config) -> list[str]:
    if not (file := config.teacher.labels_file):
        return list(dict.fromkeys(label.strip() for label in config.teacher.labels or ()))
    text = read_users_text("teacher.labels", file)
    try:
        labels = json.loads(text) if file.lower().endswith(".json") else text.splitlines()
    except ValueError as error:
        raise InputError(f"teacher.labels: {file} is not valid JSON: {error}.") from error
    is_list = isinstance(labels, list) and all(isinstance(label, str) for label in labels)
    if not is_list or len(distinct := list(dict.fromkeys(filter(None, map(str.strip, labels))))) < 2:
        raise InputError(f"teacher.labels: {file} must hold two labels or more, one a line or as a JSON list of texts.")
    return distinct


def _labels_among(rows: Sequence[Example], config: Config) -> list[str]:
    shows_working = config.teacher.vote_on or any(gate.metric == "final_answer" for gate in config.gates_and_filters)
    return [] if shows_working else sorted(label_counts(rows))
