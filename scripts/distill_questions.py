"""Distil a prompted language model, with no labels, on short questions about three people of the Adult census.

python scripts/distill_questions.py ADULT_CSV OUT_FOLDER
"""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from experiment import LARGE, SMALL, SMALL_MODEL, folders, gates_of, percent, read_csv, show_table

import retort
from retort.io.files import write_jsonl

SIZES = {"validation": 100, "test": 200, "train": 320}
LEAST_LEAD = 0.15
SYSTEM = "Answer the question about the passage with one number and nothing else."
# With the instruction alone the 135M rambles, and the teacher's lead would be only in the answers' form.
SHOWN = [
    ["The baker, 29, works 36 hours. The pilot, 58, works 22 hours. How old is the pilot?", "58"],
    ["The tailor, 47, works 52 hours. The judge, 61, works 33 hours. How many hours does the tailor work?", "52"],
]
JOBS = {
    "Adm-clerical": "clerk",
    "Craft-repair": "mechanic",
    "Exec-managerial": "manager",
    "Farming-fishing": "farmer",
    "Handlers-cleaners": "cleaner",
    "Protective-serv": "guard",
    "Sales": "seller",
    "Tech-support": "technician",
    "Transport-moving": "driver",
}
QUESTIONS = {"age": "How old is the {}?", "hours_per_week": "How many hours does the {} work?"}


def questions(adult: Path) -> Iterator[dict[str, Any]]:
    """Nobody is in two passages, and a passage's six numbers all differ."""
    rng, waiting = random.Random(0), [row for row in read_csv(adult) if row["occupation"] in JOBS]
    shown = [
        {"role": role, "content": text}
        for pair in SHOWN
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    while True:
        people: list[dict[str, str]] = []
        while len(people) < 3:
            used = {person[column] for person in people for column in ("occupation", *QUESTIONS)}
            fits = (row for row in waiting if len({row[key] for key in ("occupation", *QUESTIONS)} - used) == 3)
            people.append(next(fits))
            waiting.remove(people[-1])
        rng.shuffle(people)
        passage = " ".join(
            f"The {JOBS[p['occupation']]}, {p['age']}, works {p['hours_per_week']} hours." for p in people
        )
        person, column = rng.choice(people), rng.choice(list(QUESTIONS))
        question = QUESTIONS[column].format(JOBS[person["occupation"]])
        asked = [*shown, {"role": "user", "content": f"{passage} {question}"}]
        yield {"system": SYSTEM, "prompt": asked, "completion": person[column]}


def main() -> None:
    source, out = folders(__doc__)
    rows = questions(source)
    for name, size in SIZES.items():
        hidden = {"completion"} if name == "train" else set()
        write_jsonl(out / f"{name}.jsonl", ({k: row[k] for k in row if k not in hidden} for row in islice(rows, size)))
    settings = {"data.test": out / "validation.jsonl", "eval.max_new_tokens": 24, "out": out / "lead"}
    lead = retort.evaluate(LARGE, settings | {"eval.gates.lead": {"metric": "final_answer", "vs": SMALL}}).gates["lead"]
    if (lead.value or 0) < LEAST_LEAD:
        raise SystemExit(f"The teacher leads by only {percent(lead)} on the validation rows.")
    job = [SMALL_MODEL, f"data.path={out}/train.jsonl", f"data.test={out}/test.jsonl", "data.validation=0"]
    job += [
        f"teacher.model={LARGE}",
        "teacher.max_new_tokens=24",
        "eval.max_new_tokens=24",
        "data.near_duplicates=keep",
    ]
    job += ["train.learning_rate=1e-3", "train.epochs=3"]
    job += [f"eval.gates.{other}={{metric:final_answer,vs:{other}}}" for other in ("base", "teacher")]
    gates = gates_of(out / "run", job)
    base, teacher, student = (x or 0 for x in (gates["base"].other, gates["teacher"].other, gates["base"].model))
    row = [f"{share:.1%}" for share in (base, teacher, student, (student - base) / (teacher - base))]
    show_table(["Base", "Teacher", "Student", "Gap closed", "Gain"], [[*row, percent(gates["base"])]])


if __name__ == "__main__":
    main()
