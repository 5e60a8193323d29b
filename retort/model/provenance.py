"""retort.json, saved beside tuned weights: what they were trained on top of."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from retort.errors import InputError
from retort.io.files import digest, read_json, write_json
from retort.model.base import BaseModel
from retort.tokenization.encoder import Encoder

FILE = "retort.json"


@dataclass(frozen=True)
class Provenance:
    base: str
    revision: str | None
    base_fingerprint: str
    tokenizer_fingerprint: str
    nf4: bool
    lineage: Sequence[dict[str, str]] = ()  # the runs and adapters that it went on from, the oldest first

    @staticmethod
    def of(base: BaseModel, *, nf4: bool) -> "Provenance":
        lineage = base.parent.lineage if base.parent else ()
        return Provenance(base.lasting_name, base.commit, base.fingerprint, _fingerprint(base.encoder), nf4, lineage)

    @staticmethod
    def read(folder: Path) -> "Provenance | None":
        try:
            return Provenance(**read_json(folder / FILE)) if (folder / FILE).is_file() else None
        except (ValueError, TypeError):
            raise InputError(f"{folder / FILE} is damaged. Run its training command again, or restore it.") from None

    def write(self, folder: Path) -> None:
        """The file counts in a full model's fingerprint, so it never gains a lineage that it was written without."""
        fields = asdict(self)
        with suppress(InputError):
            fields |= {"lineage": stored.lineage} if (stored := Provenance.read(folder)) else {}
        write_json(folder / FILE, {key: value for key, value in fields.items() if key != "lineage" or value})

    @property
    def parent_is_adapter(self) -> bool:
        return bool(self.lineage) and self.lineage[-1].get("weights") == "adapter"

    def refuse_other(self, base: BaseModel, folder: Path) -> None:
        if base.fingerprint != self.base_fingerprint:
            raise InputError(
                f"{folder} was trained on {self.base} as it was then, and {base.name} holds other weights or files. "
                "Set model.name to a copy of the base that it was trained on."
            )
        if _fingerprint(base.encoder) != self.tokenizer_fingerprint:
            raise InputError(f"The tokenizer or chat template in {folder} is not the one that it was trained with.")


def _fingerprint(encoder: Encoder) -> str:
    return digest([encoder.tokenizer.get_vocab(), encoder.tokenizer.chat_template])
