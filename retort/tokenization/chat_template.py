"""Choosing the chat template that a model is trained, gated and served with."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase

from retort.errors import ModelError, suggest
from retort.io import bundled
from retort.io.files import read_users_text

BUILT_IN = ("llama2", "chatml", "plain")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
PINNED_DATE = date(2024, 7, 26)  # what Llama 3's templates fall back on
_SET_HERE = "{# from template_args #}"


def choose_template(tokenizer: PreTrainedTokenizerBase, choice: str, arguments: Mapping[str, Any] | None = None) -> str:
    if choice == "auto" and tokenizer.chat_template:
        template = tokenizer.get_chat_template()
    elif choice == "auto" or choice in BUILT_IN:
        template = _built_in(tokenizer, "plain" if choice == "auto" else choice)
    elif Path(choice).suffix or bundled.locate(choice).is_file():
        template = read_users_text("the chat template", choice)
    else:
        raise ModelError("template", f"{choice} is unknown. {suggest(choice, ['auto', *BUILT_IN])}")
    for name in arguments or {}:
        if not re.search(rf"(?<![\w.'\"]){name}(?![\w'\"])", "".join(re.findall(r"(?s)\{[{%].*?[}%]\}", template))):
            raise ModelError("template_args", f"the chat template doesn't read {name}, so it would do nothing.")
    return with_arguments(_pin_date(template), arguments or {})


def with_arguments(template: str, arguments: Mapping[str, Any]) -> str:
    """Sets the arguments in the template itself, so that whatever serves it renders what was trained."""
    for name, value in sorted(arguments.items()):
        earlier = rf"(?m)^\{{%- set {name} = .*{re.escape(_SET_HERE)}\n"
        template = f"{{%- set {name} = {value!r} %}}{_SET_HERE}\n" + re.sub(earlier, "", template)
    return template


def add_tokens(tokenizer: PreTrainedTokenizerBase, choice: str, wanted: Sequence[str]) -> None:
    """Those that the template uses become control tokens. The others are words, which rows may hold."""
    for token in dict.fromkeys([*(CHATML_TOKENS if choice == "chatml" else ()), *wanted]):
        if token not in tokenizer.get_added_vocab():
            is_control = token in tokenizer.chat_template
            tokenizer.add_tokens([AddedToken(token, special=is_control, normalized=False)], special_tokens=is_control)


def _built_in(tokenizer: PreTrainedTokenizerBase, name: str) -> str:
    template = (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    expects_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return "{{- bos_token -}}\n" + template if expects_bos and "bos_token" not in template else template


def _pin_date(template: str) -> str:
    """A template that prints today's date would serve other tokens tomorrow than it was trained on."""
    return re.sub(
        r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(PINNED_DATE.strftime(call[2])), template
    )
