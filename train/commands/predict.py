"""retort predict RUN INPUT OUTPUT: a finished run's answer to every row of a file."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_prep import writers
from data_prep.readers.as_is import records_as_is
from data_prep.readers.records import column_key
from retort.config.schema import Config
from retort.errors import Exit, InputError, Stopped
from retort.example import Example
from retort.inference.cascade import CascadePrediction
from retort.inference.local import prompt_key
from retort.io.console import counted, progress, say
from retort.io.files import atomic_write, digest, read_jsonl, unwritable
from retort.io.sources import Source, resolve_sources
from retort.tokenization.replies import Prediction, with_calls
from train.predictor import LOOK_AHEAD, Predictor

ADDED: dict[str, set[type]] = {"prediction": {str}, "confidence": {float}}
ADDED_BY_CASCADE: dict[str, set[type]] = {"answered_by": {str}, "cascade_note": {str}}
FIRST_ROWS = 64  # answered by themselves, so that progress shows soon and an early stop loses little


def predict(run: str, given: str, output: Path, config: Config) -> Exit:
    """The input is read three times, so that memory doesn't grow with it: to check it, to answer it, and to copy it."""
    sources, suffix = resolve_sources("INPUT", [given], "test"), output.suffix.lower()
    if suffix not in writers.SUFFIXES or output.is_dir():
        raise InputError(f"OUTPUT: {output} must be a file that ends in {', '.join(writers.SUFFIXES)}.")
    if output.exists() and any(output.samefile(source.path) for source in sources):
        raise InputError(f"OUTPUT: {output} is the input. Name another file.")
    predictor, answers = Predictor.of(run, config), output.with_name(f".{output.name}.answers")
    new_columns = ADDED | (ADDED_BY_CASCADE if predictor.calibration else {})
    count, columns = _survey(sources, predictor, new_columns)
    try:
        _answer(sources, predictor, answers, count)
    except KeyboardInterrupt:
        raise Stopped("Stopped. The answers so far are kept: run the same command to go on.") from None

    added = ({name: line.get(name) for name in new_columns} for line in read_jsonl(answers))
    with atomic_write(output) as partial:
        if [source.path.suffix.lower() for source in sources] == [suffix] == [".parquet"]:
            writers.extend_parquet(sources[0].path, added, new_columns, partial)
        else:
            rows = (fields | more for (_, fields), more in zip(_rows(sources, config), added, strict=True))
            writers.write_rows(rows, columns | new_columns, partial, suffix)
    _show_problems(answers)
    if predictor.calibration:
        _show_routing(answers)
        predictor.warn_of_drift(line["confidence"] for line in read_jsonl(answers) if "answered_by" in line)
    answers.unlink()
    say("predict", f"Wrote {count:,} rows to {output}")
    return Exit.DONE


def _rows(sources: Sequence[Source], config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    return records_as_is("INPUT", sources, config.data, config.data.encoding)


def _survey(
    sources: Sequence[Source], predictor: Predictor, new_columns: Collection[str]
) -> tuple[int, dict[str, set[type]]]:
    """Returns the number of rows and their columns. What would stop the command later stops it here."""
    count, columns, first_problem, can_be_asked = 0, dict[str, set[type]](), "", False
    for place, fields in _rows(sources, predictor.config):
        count += 1
        writers.note_types(fields, columns)
        if not can_be_asked and not (can_be_asked := isinstance(example := predictor.example(place, fields), Example)):
            first_problem = first_problem or f" {place}: {example}."
    if not can_be_asked:
        raise InputError(f"INPUT has no row that can be asked.{first_problem}")
    if taken := next((name for name in columns if column_key(name) in new_columns), None):
        raise InputError(f"INPUT already has a column {taken}, and the output would have two. Rename it.")
    return count, columns


def _answer(sources: Sequence[Source], predictor: Predictor, path: Path, count: int) -> None:
    """Keeps a line for each row in `path`. An earlier command's lines stay as far as their prompts are the same."""
    identity = predictor.identity
    examples = ((place, predictor.example(place, fields)) for place, fields in _rows(sources, predictor.config))
    rows = (
        (place, row, digest([identity, prompt_key(row) if isinstance(row, Example) else row]))
        for place, row in examples
    )
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            file = stack.enter_context(path.open("r+b"))
        except OSError as error:
            raise unwritable("OUTPUT", path.parent, error) from None
        done, end, pending = 0, 0, []
        for row in rows:
            if _key_of(line := file.readline()) != row[2]:
                pending = [row]
                break
            done, end = done + 1, end + len(line)
        file.truncate(end)
        file.seek(end)
        if done:
            say("predict", f"Resuming after row {done:,} of {count:,}")
        if not pending:
            return
        remaining = chain(pending, rows)
        ahead = list(islice(remaining, LOOK_AHEAD))
        loaded = stack.enter_context(predictor.load([row[1] for row in ahead if isinstance(row[1], Example)]))
        advance = stack.enter_context(progress("predict", count, done))
        later = iter(lambda: list(islice(remaining, LOOK_AHEAD)), [])
        for chunk in chain([ahead[:FIRST_ROWS], ahead[FIRST_ROWS:]], later):
            answers = loaded.predict([example for _, example, _ in chunk], lambda rows: advance(rows, "rows"))
            file.writelines(_line(place, key, answer) for (place, _, key), answer in zip(chunk, answers, strict=True))
            file.flush()


def _key_of(line: bytes) -> str | None:
    with suppress(ValueError, KeyError, TypeError):  # a kill may have cut the line short
        return str(json.loads(line)["key"]) if line.endswith(b"\n") else None
    return None


def _line(place: str, key: str, answer: Prediction) -> bytes:
    text = None if answer.error else with_calls(answer.text, answer.tool_calls)
    problem = answer.error or (None if answer.stopped else "cut off at the token limit")
    line = {"key": key, "prediction": text, "confidence": answer.confidence}
    if isinstance(answer, CascadePrediction):
        line |= {"answered_by": answer.answered_by, "cascade_note": answer.note}
    return json.dumps(line | ({"problem": problem, "place": place} if problem else {})).encode() + b"\n"


def _show_routing(answers: Path) -> None:
    routes = Counter(
        (line["answered_by"], line["cascade_note"]) for line in read_jsonl(answers) if "answered_by" in line
    )
    named = {f"by the {who}" + f" as {note}" * bool(note): count for (who, note), count in routes.most_common()}
    say("cascade", f"Rows answered: {counted(named)}")


def _show_problems(answers: Path) -> None:
    problems, first = Counter[str](), None
    for line in (line for line in read_jsonl(answers) if "problem" in line):
        problems[line["problem"]] += 1
        first = first or line["place"]
    if problems:
        note = f"{problems.total():,} rows have no whole answer, and so no confidence. The first is {first}."
        say("predict", f"{note} Why: {counted(dict(problems.most_common(5)))}.", "yellow")
