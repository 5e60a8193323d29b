"""The seeded split."""

from collections.abc import Mapping, Sequence

from retort.example import Example
from retort.files import digest


def prompt_key(example: Example) -> str:
    """Equal for examples that ask the same thing, whatever their case, spacing or system prompt."""
    asked = (message["content"] for message in example.prompt if message["role"] != "system")
    return digest([" ".join(text.casefold().split()) for text in asked])


def split(keys: Sequence[str], shares: Mapping[str, float], seed: int) -> list[str]:
    """The part that each row goes to. Rows with one key stay together, and the rows' order doesn't matter."""
    groups: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    room = {part: max(1, round(share * len(keys))) for part, share in shares.items() if share}
    parts = ["train"] * len(keys)
    for key in sorted(groups, key=lambda key: digest([seed, key])):
        part = next((part for part, left in room.items() if left >= len(groups[key])), None)
        if part is not None:
            room[part] -= len(groups[key])
            for index in groups[key]:
                parts[index] = part
    return parts
