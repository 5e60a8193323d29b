"""On-policy against sequence-level distillation, from SmolLM2-360M to the 135M on Dolly's prompts, at equal updates.

python scripts/distill_on_policy.py DOLLY_JSONL OUT_FOLDER
"""

from experiment import distillation_job, folders, gates_of, show_table

import retort
from retort.io.files import read_jsonl, write_jsonl

PROMPTS, TEST_ROWS, UPDATES, NEW_TOKENS = 480, 160, 30, 80
LONGEST = 100  # characters of a prompt, to keep this within reach of a CPU
SYSTEM = "Answer in one short sentence."
METRICS = ("rouge_l", "chrf", "loss")


def main() -> None:
    source, out = folders(__doc__)
    short = (row for row in read_jsonl(source) if not row["context"] and len(row["instruction"]) <= LONGEST)
    prompts = {row["instruction"].strip().casefold(): row["instruction"] for row in short}  # Dolly repeats some
    rows = [{"system": SYSTEM, "prompt": prompt} for prompt in prompts.values()]
    write_jsonl(out / "train.jsonl", rows[:PROMPTS])
    write_jsonl(out / "test.jsonl", rows[-TEST_ROWS:])
    job = distillation_job(out, NEW_TOKENS, 5e-4, UPDATES)
    job += [f"eval.gates.{metric}={{metric:{metric},vs:base}}" for metric in METRICS]
    runs = {"sequence_level": [], "on_policy": ["teacher.on_policy=1"]}
    results = {name: gates_of(out / name, [*job, *settings]) for name, settings in runs.items()}
    print(retort.compare(*(out / name for name in runs)))
    table = [[name, *(gates[metric].change_text for metric in METRICS)] for name, gates in results.items()]
    show_table(["Student", *METRICS], table)


if __name__ == "__main__":
    main()
