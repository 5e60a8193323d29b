"""What a run is about to do: its opening lines, and the fuller picture of a dry run."""

from itertools import groupby

import numpy as np
from rich.table import Table
from rich.text import Text

from data_prep.prepare import Prepared
from retort.config import Config
from retort.console import console, printable, say
from retort.encoding import Encoder, Thread
from train.steps import Steps

EXAMPLES_SHOWN = 2
SHOWN_CHARACTERS = 600


def show_plan(config: Config, data: Prepared, trained: int, total: int) -> None:
    method, train = config.method, config.train
    adapter = "" if method.name == "full" else f", rank {method.rank}"
    say("model", f"{config.model.name}, {total:,} parameters")
    say("method", f"{method.name}{adapter}: {trained:,} trainable parameters ({trained / total:.2%})")
    steps = Steps(data.train.encoded, train, config.seed)
    epochs = len(steps) / steps.per_epoch
    say("plan", f"{len(steps):,} updates of {train.batch_size} examples, epochs: {epochs:.3g}, rate {train.learning_rate:g}")


def show_tokens(data: Prepared, encoder: Encoder) -> None:
    table = Table("tokens per row", box=None, padding=(0, 1), pad_edge=False)
    for heading in ("rows", "median", "p95", "p99", "longest", "trained"):
        table.add_column(heading, justify="right")
    for name, part in data.parts.items():
        if lengths := [row.length for row in part.encoded]:
            share = sum(row.supervised_tokens for row in part.encoded) / sum(len(t) for r in part.encoded for t in r.threads)
            quantiles = np.percentile(lengths, [50, 95, 99, 100], method="higher")
            table.add_row(name, *(f"{figure:,}" for figure in (len(part), *quantiles)), f"{share:.0%}")
    console.print("", table, "")
    for row in data.train.encoded[:EXAMPLES_SHOWN]:
        say("example", f"{row.id}, with the trained tokens in ⟦ ⟧")
        for thread in row.threads:
            console.print(_coloured(thread, encoder), "", sep="\n", soft_wrap=True)


def _coloured(thread: Thread, encoder: Encoder) -> Text:
    text, end, shown = Text(), 0, ""
    for trained, run in groupby(thread.weights > 0):
        end += len(list(run))
        # Decoding from the start keeps the spaces that some tokenizers drop from a piece on its own.
        piece = encoder.decode(thread.ids[:end].tolist())[len(shown) :]
        shown += piece
        if len(piece) > SHOWN_CHARACTERS:
            piece = f"{piece[: SHOWN_CHARACTERS // 2]} […] {piece[-SHOWN_CHARACTERS // 2 :]}"
        text.append(printable(f"⟦{piece}⟧" if trained else piece), "bold green" if trained else "dim")
    return text
