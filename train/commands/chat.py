"""retort chat RUN: try a finished run by hand, decoding as the gates did."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice

from retort.cli.command import exit_code_of
from retort.config.compose import compose
from retort.config.schema import ModelSource
from retort.errors import Exit, InputError
from retort.example import Example, Message, usual_system_prompt, usual_tools
from retort.io.console import complain, console, printable, say
from retort.runs.stored import StoredRun

USAGE = """\
Chat with a finished run, or with its export. A line is a message.

Usage: retort chat RUN [key=value ...]    (or python -m train chat)

eval.max_new_tokens limits an answer, and device=cpu keeps off the GPU."""
ROWS_READ = 1000
NEW_TOKENS = 1024
NEW_CHAT = "/new"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        console.print(USAGE, soft_wrap=True)
        return Exit.DONE if arguments else Exit.BAD_INPUT
    return exit_code_of(lambda: _chat(arguments[0], arguments[1:]))


def _chat(name: str, settings: Sequence[str]) -> Exit:
    if not (run := StoredRun.around(name)):
        raise InputError(f"{name} is not the folder of a training run.")
    config = compose(settings, training_job=False)
    from retort.inference.resolve import device_for, resolve_model
    from retort.tokenization.replies import with_calls  # these take seconds, which a wrong name shouldn't wait for

    device = device_for(name, config)
    model = resolve_model("chat", ModelSource(model=name), config, device, base_name=config.model.name)
    rows, limit = list(islice(run.examples("train"), ROWS_READ)), config.eval.max_new_tokens or NEW_TOKENS
    system = usual_system_prompt(rows)
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    tools = usual_tools(rows)
    remembers = any(sum(message["role"] == "user" for message in row.messages) > 1 for row in rows)
    say(
        "chat",
        f"{NEW_CHAT} starts over." if remembers else "As in its training, each message stands alone.",
    )
    if given := ["system prompt"] * bool(system) + ["tools"] * bool(tools):
        say("", f"It gets the {' and '.join(given)} of its training rows.")

    history = opening
    with model.load(rows[:3], limit, config) as generator:
        for line in _lines():
            if line == NEW_CHAT:
                history = opening
                continue
            example = Example(
                "", [*history, {"role": "user", "content": line}, {"role": "assistant", "content": ""}], tools
            )
            (reply,) = generator.generate([example], limit)
            if reply.error:
                complain(f"No answer: {reply.error}.")
                continue
            text = with_calls(reply.text, reply.tool_calls)
            console.print(printable(text) + " [cut off]" * (not reply.stopped), soft_wrap=True)
            history = example.answered(text).messages if remembers else opening
    return Exit.DONE


def _lines() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        return
