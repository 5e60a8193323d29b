"""The trade-off of fairness=group on the Adult census rows: the parity gap by sex against accuracy.

python scripts/fairness_adult.py adult.csv OUT_FOLDER
"""

from collections.abc import Mapping
from pathlib import Path

from experiment import (
    HELD_OUT,
    SMALL_MODEL,
    TradeOff,
    decision_gates,
    folders,
    gates_of,
    percent,
    read_csv,
    show_table,
    trade_off,
)

from retort.io.files import write_jsonl, write_text

PARTS = {"train": slice(0, 2000), "validation": slice(2000, 4000), "test": slice(4000, 8000)}
WEIGHTS = (0, 1, 0.3, 3)
PROMPT = "Is the income high? {sex}, {married}, {education}, {hours_per_week} hours, age {age}"
SETTINGS = [
    SMALL_MODEL,
    *("data.group=sex", "data.deduplicate=false", "data.test=0.01", "data.validation=0"),
    *("train.epochs=2", "train.batch_size=32", "train.learning_rate=4e-4"),
]


def main() -> None:
    source, out = folders(__doc__)
    people = read_csv(source)
    for part, rows in PARTS.items():
        write_jsonl(out / f"{part}.jsonl", map(as_row, people[rows]))
    tested, table = {}, []
    for weight in WEIGHTS:
        run, term = out / f"weight-{weight}", ["fairness=group", f"fairness.weight={weight}"] if weight else []
        gates_of(run, [*SETTINGS, f"data.path={out}/train.jsonl", *decision_gates(out), *term])
        validation, tested[weight] = (trade_off(run, out / f"{part}.jsonl", "Yes", by="sex") for part in HELD_OUT)
        table.append([f"{weight:g}", *map(percent, [*validation, *tested[weight]])])
    show_table(["Weight", "Validation: gap", "Accuracy", "Test: gap", "Accuracy"], sorted(table))
    plot(tested, out / "trade-off.svg")


def as_row(person: Mapping[str, str]) -> dict[str, str]:
    married = "married" if person["marital_status"].startswith("Married") else "single"
    prompt = PROMPT.format(married=married, **person)
    return {"prompt": prompt, "completion": "Yes" if ">" in person["income"] else "No", "sex": person["sex"]}


def plot(results: Mapping[float, TradeOff], path: Path) -> None:
    def x(gap: float) -> float:
        return round(60 + 2250 * gap, 1)

    def y(accuracy: float) -> float:
        return round(20 + 2600 * (0.86 - accuracy), 1)

    parts = ['<rect width="540" height="330" fill="white"/>']
    for gap in (0, 0.05, 0.1, 0.15, 0.2):
        parts.append(f'<path d="M{x(gap)} 20V280" stroke="#ddd"/><text x="{x(gap) - 10}" y="297">{gap:.0%}</text>')
    for accuracy in (0.76, 0.78, 0.8, 0.82, 0.84, 0.86):
        parts.append(
            f'<path d="M60 {y(accuracy)}H510" stroke="#ddd"/><text x="28" y="{y(accuracy) + 4}">{accuracy:.0%}</text>'
        )
    for weight, (gap_, right) in results.items():
        across, up = x(gap_.value), y(right.value)
        cross = f"M{x(gap_.low)} {up}H{x(gap_.high)}M{across} {y(right.low)}V{y(right.high)}"
        parts.append(f'<path d="{cross}" stroke="#9db1ec"/><circle cx="{across}" cy="{up}" r="5" fill="#3860d6"/>')
        parts.append(f'<text x="{across}" y="{y(right.high) - 5}" text-anchor="middle">{weight:g}</text>')
    parts.append(
        '<text x="285" y="320" text-anchor="middle">parity gap by sex at each weight, with 95% intervals</text>'
    )
    parts.append('<text transform="translate(14 175) rotate(-90)">accuracy</text>')
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="540" height="330" font-family="sans-serif" font-size="12">'
    )
    write_text(path, "\n".join([opening, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
