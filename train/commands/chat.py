"""retort chat RUN: try a finished run, decoding as the gates did."""

import sys
from collections.abc import Iterator

from retort.config.schema import Config
from retort.errors import Exit
from retort.example import Example, Message
from retort.inference.cascade import CascadePrediction
from retort.io.console import complain, console, printable, say
from retort.tokenization.replies import with_calls
from train.predictor import Predictor

NEW_CHAT = "/new"


def chat(name: str, config: Config) -> Exit:
    predictor = Predictor.of(name, config)
    opening: list[Message] = [{"role": "system", "content": predictor.system}] if predictor.system else []
    remembers = any(sum(message["role"] == "user" for message in row.messages) > 1 for row in predictor.trained)
    say("chat", f"{NEW_CHAT} starts over." if remembers else "As in its training, each message stands alone.")
    if given := ["system prompt"] * bool(opening) + ["tools"] * bool(predictor.tools):
        say("", f"It gets the {' and '.join(given)} of its training rows.")

    history = opening
    with predictor.load(predictor.trained[:3]) as loaded:
        for line in _lines():
            if line == NEW_CHAT:
                history = opening
                continue
            turn = [{"role": "user", "content": line}, {"role": "assistant", "content": ""}]
            (reply,) = loaded.predict([example := Example("", [*history, *turn], predictor.tools)])
            if reply.error:
                complain(f"No answer: {reply.error}.")
                continue
            text = with_calls(reply.text, reply.tool_calls)
            console.print(printable(text) + " [cut off]" * (not reply.stopped), soft_wrap=True)
            if isinstance(reply, CascadePrediction):
                say("", f"answered by the {reply.answered_by}" + f", as it is {reply.note}" * bool(reply.note), "dim")
            history = example.answered(text).messages if remembers else opening
    return Exit.DONE


def _lines() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        return
