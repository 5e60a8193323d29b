"""The trade-off of fairness=group on the Adult census rows: the parity gap by sex against accuracy.

python scripts/fairness_adult.py adult.csv OUT_FOLDER
"""

from collections.abc import Mapping
from pathlib import Path

from experiment import SMALL_MODEL, folders, gates_of, percent, read_csv, show_table

from eval.__main__ import main as evaluate
from eval.results import GateResult
from retort.files import write_jsonl, write_text

ROWS = 3000  # of which 2,100 are for training and validation
WEIGHTS = (0, 1, 0.3, 3)
PROMPT = "Earns over 50K? {sex}, {marital_status}, {education}, {hours_per_week} hours, age {age}"
SETTINGS = [
    SMALL_MODEL,
    *("data.group=sex", "data.deduplicate=false", "data.test=0.3", "data.validation=0.15"),
    *(
        "train.batch_size=24",
        "train.epochs=1",
        "train.learning_rate=1e-3",
        "train.validate_every=1000",
        "train.validation_rows=50",
    ),
    "eval.gates.accurate={metric:exact_match,min:0.75}",
    "eval.gates.parity={metric:demographic_parity,positive:yes,by:sex,max_gap:0.1}",
    "eval.max_new_tokens=3",
]


def main() -> None:
    source, out = folders(__doc__)
    people = read_csv(source)[:ROWS]
    rows = (
        {"prompt": PROMPT.format(**row), "completion": "yes" if ">" in row["income"] else "no", "sex": row["sex"]}
        for row in people
    )
    write_jsonl(out / "rows.jsonl", rows)
    tested, table = {}, []
    for weight in WEIGHTS:
        run, term = out / f"weight-{weight}", ["fairness=group", f"fairness.weight={weight}"] if weight else []
        tested[weight] = test = gates_of(run, [*SETTINGS, f"data.path={out}/rows.jsonl", *term])
        # The default weight is chosen on these.
        validation = gates_of(
            out / f"validation-{weight}", [f"eval.model={run}", f"data.test={run}/data/validation.jsonl"], evaluate
        )
        table.append(
            [f"{weight:g}", *(percent(gates[name]) for gates in (test, validation) for name in ("parity", "accurate"))]
        )
    show_table(["Weight", "Test: gap", "Accuracy", "Validation: gap", "Accuracy"], sorted(table))
    plot(tested, out / "trade-off.svg")


def plot(results: Mapping[float, dict[str, GateResult]], path: Path) -> None:
    def x(gap: float | None) -> float:
        return round(60 + 1500 * (gap or 0), 1)

    def y(accuracy: float | None) -> float:
        return round(20 + 1300 * (0.9 - (accuracy or 0)), 1)

    parts = ['<rect width="540" height="330" fill="white"/>']
    for gap in (0, 0.1, 0.2, 0.3):
        parts.append(f'<path d="M{x(gap)} 20V280" stroke="#ddd"/><text x="{x(gap) - 10}" y="297">{gap:.0%}</text>')
    for accuracy in (0.7, 0.75, 0.8, 0.85, 0.9):
        parts.append(
            f'<path d="M60 {y(accuracy)}H510" stroke="#ddd"/><text x="28" y="{y(accuracy) + 4}">{accuracy:.0%}</text>'
        )
    for weight, gates in results.items():
        gap_, right = gates["parity"], gates["accurate"]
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
