"""Tune a teacher on a third of the messages, let it label the rest, and distil it into a smaller student.

python scripts/distill_banking77.py BANKING77_FOLDER OUT_FOLDER
"""

from experiment import fifteen_intents, folders, gates_of, percent, show_table

from retort.io.files import write_jsonl

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    source, out = folders(__doc__)
    (messages, test), labelled = fifteen_intents(source), out / "labelled.jsonl"
    third = len(messages) // 3
    write_jsonl(labelled, messages[:third])
    write_jsonl(out / "unlabelled.jsonl", ({"text": row["text"]} for row in messages[third:]))
    write_jsonl(out / "test.jsonl", test)
    shared = [
        f"data.test={out}/test.jsonl",
        "train.learning_rate=1e-3",
        "eval.gates.accurate={metric:exact_match,min:0.8}",
    ]
    runs = {
        "teacher": [f"model.name={TEACHER}", f"data.path={labelled}", "train.epochs=3"],
        # About as many updates as the distilled student gets.
        "third_alone": [f"model.name={STUDENT}", f"data.path={labelled}", "train.epochs=6"],
        "distilled": [
            f"model.name={STUDENT}",
            f"data.path=[{labelled},{out}/unlabelled.jsonl]",
            f"teacher.model={out}/teacher",
            "teacher.keep_answers=true",
            "eval.gates.kept_up={metric:exact_match,vs:teacher,margin:0.03}",
            f"eval.gates.worth_it={{metric:exact_match,vs:{out}/third_alone}}",
        ],
    }
    results = {name: gates_of(out / name, [*shared, *settings]) for name, settings in runs.items()}
    show_table(["Model", "Exact match"], [[name, percent(gates["accurate"])] for name, gates in results.items()])


if __name__ == "__main__":
    main()
