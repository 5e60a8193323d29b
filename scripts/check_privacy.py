"""The scrub's recall and precision on labelled spans, and how many harmless rows it changes.

    python scripts/check_privacy.py DATA [standard] [strict]

DATA holds pii/spans.json, dolly/dolly.jsonl, bitext/support.csv and medquad/neurology.jsonl. docs/figures.md says
where they come from, and has the figures.
"""

import ast
import csv
import random
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from retort.cli.environment import quiet_libraries
from retort.config.schema import PrivacyConfig
from retort.example import Example
from retort.io.files import read_json, read_jsonl
from retort.privacy.scrub import Scrubber

KINDS = {
    "PERSON": "name",
    "STREET_ADDRESS": "address",
    "EMAIL_ADDRESS": "email",
    "CREDIT_CARD": "card",
    "IBAN_CODE": "iban",
    "US_SSN": "national_id",
    "PHONE_NUMBER": "phone",
}
FUNCTIONS = 2000


def check_detection(scrubber: Scrubber, title: str, rows: Sequence[dict[str, Any]]) -> None:
    """A span is recalled if each of its letters and digits lies in a finding."""
    wanted, found, flagged, right = (Counter[str]() for _ in range(4))
    scrubber.expect(row["full_text"] for row in rows)
    for row in rows:
        (text,) = scrubber.scan([("user", row["full_text"])])
        findings = [(finding.kind, *text.view.place(finding.start, finding.end)) for finding in text.findings]
        spans = [(KINDS.get(s["entity_type"], ""), s["start_position"], s["end_position"]) for s in row["spans"]]
        for kind, start, end in spans:
            covered = {at for _, first, last in findings for at in range(first, last)}
            wanted[kind] += 1
            found[kind] += all(at in covered for at in range(start, end) if text.written[at].isalnum())
        for own, first, last in findings:
            flagged[own] += 1
            right[own] += any(own == kind and first < end and start < last for kind, start, end in spans)
    for kind in KINDS.values():
        print(f"{title}, {kind}: recall {found[kind]}/{wanted[kind]}, precision {right[kind]}/{flagged[kind]}")


def check_changes(scrubber: Scrubber, title: str, rows: Sequence[tuple[str, str]]) -> None:
    started = time.perf_counter()
    scrubber.expect(text for row in rows for text in row)
    chats = ([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}] for prompt, answer in rows)
    results = [scrubber.scrub(Example("", messages)) for messages in chats]
    rate = len(rows) / (time.perf_counter() - started)
    touched = [result.kinds or (result.set_aside,) for result in results if result.kinds or result.set_aside]
    kinds = dict(Counter(kind for own in touched for kind in own))
    print(f"{title}: {len(touched)} of {len(rows)} rows ({len(touched) / len(rows):.2%}), {kinds}; {rate:.1f} rows/s")


def library_functions() -> Iterator[tuple[str, str]]:
    """Yields the name and source of each function in Python's own library, apart from its tests."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if {"site-packages", "test", "tests", "idle_test"}.isdisjoint(path.relative_to(library).parts):
            source = path.read_text(encoding="utf-8")
            lines = source.split("\n")
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.FunctionDef):
                    yield f"Write {node.name}.", "\n".join(lines[node.lineno - 1 : node.end_lineno])


def main(data: Path, levels: Sequence[Any]) -> None:
    quiet_libraries()
    spans = read_json(data / "pii/spans.json")
    medical = [(row["question"], row["answer"]) for row in read_jsonl(data / "medquad/neurology.jsonl")]
    dolly = [(f"{r['instruction']}\n\n{r['context']}", r["response"]) for r in read_jsonl(data / "dolly/dolly.jsonl")]
    with (data / "bitext/support.csv").open(encoding="utf-8", newline="") as file:
        support = [(row["instruction"], row["response"]) for row in csv.DictReader(file)]
    code = random.Random(0).sample(list(library_functions()), FUNCTIONS)
    for level in levels:
        scrubber = Scrubber(PrivacyConfig(level=level))
        for parity, half in enumerate(("even", "odd")):
            check_detection(
                scrubber, f"{level}, {half} templates", [r for r in spans if r["template_id"] % 2 == parity]
            )
        others = {"Dolly": dolly, "Bitext": support, "functions": code} if level == "standard" else {}
        for name, rows in {"medical": medical, **others}.items():
            check_changes(scrubber, f"{level}, {name}", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["standard", "strict"])
