"""What no single row can show: whether a column is a verdict or JSON a log's wrapper, and whose a contact is."""

from collections import Counter

from data_prep.readers import marks
from data_prep.readers.logs import AS_WRITTEN
from retort.config.schema import PrivacyConfig
from retort.errors import InputError
from retort.privacy.values import canonical

FEW = 4  # values of a column, or answers that go with one value
RECURRING_ANSWERS = 5  # or one row in a thousand, if that is more
SYSTEM_CONTACTS = 10  # more than this are hardly the organisation's own
LISTED = 10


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


class ContactTally:
    """Stops the run where only the user can tell whose a contact is."""

    def __init__(self, config: PrivacyConfig) -> None:
        self.config = config
        self.volunteered: Counter[str] = Counter()
        self.from_system: set[str] = set()

    def refuse_doubtful(self, rows: int) -> None:
        decided = set(map(canonical, self.config.replace))
        recurring = [
            f"  {contact} in {count:,} answers"
            for contact, count in self.volunteered.most_common()
            if count >= max(RECURRING_ANSWERS, rows / 1000) and not decided & {contact, "@" + contact.partition("@")[2]}
        ]
        if recurring:
            raise InputError(
                "\n".join(
                    ["These contacts recur, and may be your organisation's or an employee's:", *recurring[:LISTED]]
                )
                + "\nList each under data.privacy.allow=[…] to train on it, or data.privacy.replace=[…] for a stand-in."
            )
        if self.config.system_contacts == "auto" and len(self.from_system) > SYSTEM_CONTACTS:
            raise InputError(
                f"The system prompts give {len(self.from_system):,} different contacts and names, which may be "
                "customers'. Set data.privacy.system_contacts=replace for stand-ins, or =keep to train on them."
            )
