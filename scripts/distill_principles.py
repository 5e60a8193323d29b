"""How often a student breaks three rules that a program can check, with and without revision of its teacher's answers.

python scripts/distill_principles.py BITEXT_CSV OUT_FOLDER
"""

import random

from experiment import distillation_job, folders, gates_of, percent, read_csv, show_table

import retort
from retort.io.files import write_json, write_jsonl

PROMPTS, TEST_ROWS, UPDATES, NEW_TOKENS = 160, 100, 24, 96
SYSTEM = "You are the support agent of an online shop. Reply briefly."
RULES = [
    {"name": "never apologize", "must_not_include": ["sorry", "apolog"]},
    {"name": "never say unfortunately", "must_not_include": ["unfortunately"]},
    {"name": "use at most 40 words", "max_words": 40},
]


def main() -> None:
    source, out = folders(__doc__)
    prompts = sorted({row["instruction"] for row in read_csv(source)})
    rows = [{"system": SYSTEM, "prompt": prompt} for prompt in random.Random(0).sample(prompts, PROMPTS + TEST_ROWS)]
    write_jsonl(out / "train.jsonl", rows[:PROMPTS])
    write_jsonl(out / "test.jsonl", rows[PROMPTS:])
    write_json(out / "rules.json", RULES)
    job = distillation_job(out, NEW_TOKENS, 1e-3, UPDATES)
    job += [f"eval.gates.rules={{metric:rules,rules:{out}/rules.json,min:0.5}}"]
    runs = {"as_answered": [], "revised": [f"teacher.principles={out}/rules.json"]}
    results = {name: gates_of(out / name, [*job, *settings])["rules"] for name, settings in runs.items()}
    print(retort.compare(*(out / name for name in runs)))
    table = [[name, percent(gate), str(gate.reasons)] for name, gate in results.items()]
    show_table(["Student", "Answers that keep every rule", "Breaches"], table)


if __name__ == "__main__":
    main()
