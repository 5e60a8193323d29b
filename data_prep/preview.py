"""Examples as the model will read them, with the trained tokens coloured."""

from itertools import groupby, islice

from rich.text import Text

from data_prep.prepared import Part
from retort.io.console import console, printable, say
from retort.tokenization.encoder import Encoder, TokenSequence

EXAMPLES_SHOWN = 2
SHOWN_CHARACTERS = 600


def show_examples(part: Part, encoder: Encoder) -> None:
    for row in islice(part.encoded, EXAMPLES_SHOWN):
        console.print()
        say("example", f"{row.id}, with the trained tokens in ⟦ ⟧")
        for sequence in row.sequences:
            console.print(_coloured(sequence, encoder), soft_wrap=True)
        if row.rejected:
            say("rejected", "the same prompt, with the answer to move away from")
            console.print(_coloured(row.rejected, encoder), soft_wrap=True)
    console.print()


def _coloured(sequence: TokenSequence, encoder: Encoder) -> Text:
    text, end, shown = Text(), 0, ""
    for trained, run in groupby(sequence.weights > 0):
        end += len(list(run))
        # Decoding from the start keeps the spaces that some tokenizers drop from a piece on its own.
        piece = encoder.decode(sequence.ids[:end].tolist())[len(shown) :]
        shown += piece
        if len(piece) > SHOWN_CHARACTERS:
            piece = f"{piece[: SHOWN_CHARACTERS // 2]} […] {piece[-SHOWN_CHARACTERS // 2 :]}"
        text.append(printable(f"⟦{piece}⟧" if trained else piece), "bold green" if trained else "dim")
    return text
