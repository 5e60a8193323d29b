"""The data report: where every row went, and what deserves a look before training."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_prep.intake import Intake
from data_prep.labels import look_alikes, rare_labels
from data_prep.screen import Row
from data_prep.styles import PLAIN
from retort.config.schema import DataConfig
from retort.io.console import counted, say
from retort.privacy.findings import scope

FEW_ROWS = 50
FEW_EXAMPLES = 10
SHARE_TOLERANCE = 0.02
VALUES_SHOWN, LABELS_SHOWN = 6, 10
CONFLICTS_LISTED = 20


def build_report(intake: Intake, parts: Mapping[str, Sequence[Row]], labels: Mapping[str, int]) -> dict[str, Any]:
    data, kept = intake.data, [row for rows in parts.values() for row in rows]
    conflicts = _conflicts(kept) if intake.objective != "dpo" else []  # several pairs for a prompt are usual
    report = {
        "read": intake.read,
        "rows": {name: len(rows) for name, rows in parts.items()},
        "rejected": _counted(rejection.reason for rejection in intake.rejected),
        "columns": list(intake.columns),
        "answer_columns": sorted(intake.answer_columns),
        "unused_columns": [name for name in intake.unused if name not in intake.verdicts.honoured],
        "verdict_columns": list(intake.verdicts.honoured),
        "rows_with_reasoning": intake.with_reasoning,
        "max_length": intake.max_length,
        "tokens": _lengths(kept),
        "privacy": {
            "enabled": data.privacy.enabled,
            "rows_with_stand_ins": sum(bool(row.replaced) for row in kept),
            "stand_ins": _counted(kind for row in kept for kind in row.replaced),
            **scope(data.privacy),
            "contacts_kept_from_system_prompts": len(intake.contacts.from_system),
        },
        "balance": data.stratify
        and {"column": data.stratify} | {n: _counted(r.stratum for r in p) for n, p in parts.items()},
        "prompt_styles": _counted(row.style for row in kept),
        "answer_formats": _counted(row.answer_format for row in parts["train"]),
        "conflicts": {"prompts": len(conflicts), "rows": conflicts[:CONFLICTS_LISTED]},
    }
    if any(row.windows for row in kept):
        report["windows"] = {name: sum(len(row.windows) or 1 for row in rows) for name, rows in parts.items()}
    if labels:
        report["labels"] = dict(labels)
    only = {"train_only": [row.trains_only for row in kept], "inherited": [row.is_inherited for row in kept]}
    report |= {name: sum(flags) for name, flags in only.items() if any(flags)}
    return report | {"notes": list(_notes(report, data, kept))}


def show_report(report: Mapping[str, Any]) -> None:
    rejected, tokens, privacy = report["rejected"], report["tokens"], report["privacy"]
    parts = " + ".join(f"{count:,} {name}" for name, count in report["rows"].items())
    say("data", f"{report['read']:,} rows = {parts} + {sum(rejected.values()):,} set aside")
    if rejected:
        say("", f"set aside: {counted(rejected)}")
    say("", "; ".join(report["columns"]))
    if windows := report.get("windows"):
        say("", f"cut into windows of up to {report['max_length']:,} tokens: {counted(windows)}")
    if extra := report.get("train_only"):
        say("", f"{extra:,} of the training rows are from data.train_only")
    if inherited := report.get("inherited"):
        say("", f"the weights in model.name were trained on {inherited:,} of the rows, so none of those is held out")
    if unused := report.get("unused_columns"):
        say("", f"not trained on: {', '.join(unused)}")
    for column in report.get("verdict_columns", ()):
        say("", f"{column} marks answers not to learn; if it means something else, set data.ignore={column}")
    if reasoned := report.get("rows_with_reasoning"):
        say("", f"reasoning is trained in {reasoned:,} rows; data.reasoning=remove leaves it out")
    lengths = ", ".join(f"{name} {tokens[name]:,}" for name in ("median", "p95", "p99", "longest"))
    say("tokens", f"a row: {lengths}; {tokens['trained_share']:.0%} are trained on")
    if "looked_for" in privacy:
        say("privacy", f"looked for {privacy['looked_for']}")
        say("", f"not for {privacy['not_looked_for']}")
    if replaced := privacy["rows_with_stand_ins"]:
        kinds = f" ({counted(privacy['stand_ins'])}); scrubbed.jsonl lists them" if "stand_ins" in privacy else ""
        say("privacy", f"{replaced:,} of the rows have stand-ins{kinds}")
    if kept := privacy["contacts_kept_from_system_prompts"]:
        say("privacy", f"contacts and names kept because a system prompt gives them: {kept:,}")
    if labels := report.get("labels"):
        say("labels", f"{len(labels):,} in train: {counted(labels, LABELS_SHOWN)}")
    if (balance := report["balance"]) and not (labels and balance["column"] in report["answer_columns"]):
        say("balance", f"{balance['column']} in train: {counted(balance['train'], VALUES_SHOWN)}")
    for note in report["notes"]:
        say("note", note, "yellow")


def _notes(report: Mapping[str, Any], data: DataConfig, kept: Sequence[Row]) -> Iterator[str]:
    rows, styles, formats = report["rows"], report["prompt_styles"], report["answer_formats"]
    if report.get("windows", rows)["train"] < FEW_ROWS:
        yield f"Only {rows['train']} training rows. Fewer than {FEW_ROWS} seldom teach a model much."
    labelled = sum(count for style, count in styles.items() if style != PLAIN)
    if len(styles) > 1 and labelled >= 0.02 * len(kept):
        yield f"Prompts mix styles: {counted(styles, VALUES_SHOWN)}. Write them as you will at inference."
    if len(formats) > 1 and (rare := {name: count for name, count in formats.items() if count < FEW_EXAMPLES}):
        yield f"Answer formats with too few examples to learn: {counted(rare, VALUES_SHOWN)}."
    if labels := report.get("labels"):
        if pairs := look_alikes(labels):
            yield f"Labels that differ only by case, spacing or a letter: {described_pairs(pairs, labels)}."
        if few := {label: labels[label] for label in rare_labels(labels)}:
            yield f"Labels with too few rows to learn: {counted(few, VALUES_SHOWN)}."
    if conflicts := report["conflicts"]["rows"]:
        example = " and ".join(conflicts[0][:2])
        yield f"Prompts with conflicting answers: {report['conflicts']['prompts']:,}, such as {example}."
    if data.system_file and (own := sum(row.own_system for row in kept)):
        yield f"Rows that keep their own system prompt instead of data.system_file: {own:,}."
    pool = rows["train"] + rows.get("calibration", 0) + sum(rows[part] for part in data.shares)
    pool -= report.get("train_only", 0)
    for part, share in () if "inherited" in report else reversed(data.shares.items()):
        if abs(rows[part] - share * pool) > max(1, SHARE_TOLERANCE * pool):
            yield f"{part} has {rows[part] / pool:.0%} of the rows, not {share:.0%}, as related rows stay together."


def described_pairs(pairs: Sequence[tuple[str, str]], counts: Mapping[str, int]) -> str:
    shown = (" and ".join(f'"{label}" ({counts[label]:,})' for label in pair) for pair in pairs[:VALUES_SHOWN])
    return "; ".join(shown) + "; …" * (len(pairs) > VALUES_SHOWN)


def _lengths(rows: Sequence[Row]) -> dict[str, float]:
    quantiles = np.percentile([row.length for row in rows], [50, 95, 99, 100], method="higher").tolist()
    share = sum(row.supervised_tokens for row in rows) / sum(row.tokens for row in rows)
    return dict(zip(("median", "p95", "p99", "longest"), quantiles, strict=True)) | {"trained_share": share}


def _conflicts(rows: Sequence[Row]) -> list[list[str]]:
    """For each prompt with several answers, one row of each."""
    repeated = {key for key, count in Counter(row.prompt_key for row in rows).items() if count > 1}
    answers: dict[int, dict[int, str]] = {}
    for row in sorted((row for row in rows if row.prompt_key in repeated), key=lambda row: row.index):
        answers.setdefault(row.prompt_key, {}).setdefault(row.content_key, f"{row.file}:{row.line}")
    return [list(places.values())[:CONFLICTS_LISTED] for places in answers.values() if len(places) > 1]


def _counted(values: Iterator[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())
