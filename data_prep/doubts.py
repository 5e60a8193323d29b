"""What no single row can show: whether a column is a verdict on the answers, and whether JSON is a log's wrapper."""

from data_prep import marks
from data_prep.logs import AS_WRITTEN
from retort.errors import InputError

FEW = 4  # values of a column, or answers that go with one value


class VerdictTally:
    """Stops the run where a column may be a thumbs up or down, or may be a count, a measure or the answers' class."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[str, set[int]]] = {}  # a few for each value of each column
        self.honoured: dict[str, str] = {}  # the columns that set rows aside, each with a value that did

    def add(self, verdicts: dict[str, str], answer: int) -> None:
        for column, word in verdicts.items():
            by_value = self._answers.setdefault(column, {})
            if marks.reason_to_set_aside(column, word):
                self.honoured[column] = word
            if word and (word in by_value or len(by_value) <= FEW):
                seen = by_value.setdefault(word, set())
                seen.update([answer] if len(seen) < FEW else [])

    def refuse_doubtful(self) -> None:
        for column, by_value in self._answers.items():
            counts, poor = list(map(len, by_value.values())), by_value.keys() & marks.POOR
            is_class = len(counts) > 1 and max(counts) < FEW and sum(counts) == len(set().union(*by_value.values()))
            is_two_sided = by_value.keys() <= marks.GOOD | marks.POOR
            if column in self.honoured:
                is_doubtful = is_class or not is_two_sided
            else:
                is_doubtful = marks.kind_of_mark(column) == "label" and is_two_sided and bool(poor) and not is_class
            if is_doubtful:
                name = column.rpartition(".")[2]
                raise InputError(
                    f"The column {column} may be a thumbs up or down on each answer, or may mean something else. "
                    f"To leave out the poor answers, list their values as written, as in "
                    f"'data.exclude={{{name}:[\"{self.honoured.get(column) or min(poor)}\"]}}'. "
                    f"To train on every row, set data.ignore={name}."
                )


class WrapperTally:
    """Stops the run where a column holds messages in some rows and other JSON in others, such as errors."""

    def __init__(self) -> None:
        self._unwrapped: set[tuple[str, str]] = set()
        self._left: dict[tuple[str, str], list[int]] = {}

    def add(self, file: str, line: int, unwrapped: dict[str, bool]) -> None:
        """`unwrapped` has the row's columns that hold JSON, and whether messages were found in each."""
        for column, has_messages in unwrapped.items():
            if has_messages:
                self._unwrapped.add((file, column))
            else:
                self._left.setdefault((file, column), []).append(line)

    def unreadable(self, skips: bool) -> set[tuple[str, int]]:
        """Returns the files and lines of the rows whose JSON stands among messages, if the user `skips` such rows."""
        mixed = {place: lines for place, lines in self._left.items() if place in self._unwrapped}
        for (file, column), lines in () if skips else mixed.items():
            raise InputError(
                f"{file}:{lines[0]}: {column} holds JSON that is not a message, here and in {len(lines) - 1:,} more "
                f"rows, but in other rows it holds messages. {AS_WRITTEN}. To leave these rows out, set "
                "data.skip_unreadable=true."
            )
        return {(file, line) for (file, _), lines in mixed.items() for line in lines}
