"""Think blocks: the tags that models put around their reasoning."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkTags:
    """What comes before reasoning and what comes after it, with the usual spacing."""

    opening: str
    closing: str

    def appear_in(self, template: str) -> bool:
        return self.opening.strip() in template or self.closing.strip() in template

    def split(self, text: str) -> tuple[str, str] | None:
        """Returns the reasoning and the answer, if the text starts with this opening tag."""
        if not text.lstrip().startswith(self.opening.strip()):
            return None
        reasoning, _, answer = text.lstrip().removeprefix(self.opening.strip()).partition(self.closing.strip())
        return reasoning.strip(), answer.strip()


THINK = ThinkTags("<think>\n", "\n</think>\n\n")
KNOWN_TAGS = (
    THINK,
    ThinkTags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    ThinkTags("[THINK]", "[/THINK]"),  # Mistral
    ThinkTags("<seed:think>", "</seed:think>"),
    ThinkTags("<thought>\n", "\n</thought>\n\n"),  # EXAONE Deep
)
# After a space, a quote or a bracket, the tag is being talked about.
_ONLY_CLOSED = re.compile(r"""(?<![ `'"(\[=>])</think>(?![`'"])""")


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning in a leading <think> block, and the answer. Other tags count only in their own template.

    Where the prompt opened the block, as R1's does, a reply has only the closing tag.
    """
    if found := THINK.split(text):
        return found
    if (closing := _ONLY_CLOSED.search(text)) and "<think>" not in text[: closing.start()]:
        return text[: closing.start()].strip(), text[closing.end() :].strip()
    return "", text.strip()
