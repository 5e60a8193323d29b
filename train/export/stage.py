"""The export stage. An export appears only once it has matched the trained model, or passed the gates itself."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from data_prep.prepared import Prepared
from eval.results import Results, Verdict
from eval.stage import Evaluation
from retort.config.schema import Config, ModelConfig
from retort.errors import InputError, RunError
from retort.example import usual_system_prompt
from retort.inference.cascade import Cascade
from retort.inference.models import GgufModel, LocalModel
from retort.io.console import say
from retort.io.files import PARTIAL, digest, move, read_json, write_json, write_text
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.model.provenance import FILE as PROVENANCE
from retort.model.provenance import Provenance
from retort.runs.folder import RunFolder
from train.export.compare import Comparison, Original
from train.export.merged import write_merged
from train.export.modelfile import fits_a_modelfile, modelfile

PLACES = {"merged": "merged", "gguf": "model.gguf"}
RECORD = "exports.json"
LOSSLESS = 1e-3  # the largest difference in a log-probability
BROKEN = 0.5  # a mean difference that rounding to 16 bits can't explain


@dataclass(frozen=True)
class Export:
    format: str
    precision: str
    comparison: Comparison
    results: Results | None  # of the gates, if it is lossy

    @property
    def verdict(self) -> Verdict:
        return self.results.verdict if self.results else "pass"

    @property
    def summary(self) -> str:
        found = self.comparison
        return (
            f"Same prompt ids and stop token on {found.rows} held-out rows; log-probabilities differ by at most "
            f"{found.largest_difference:.2g} (mean {found.mean_difference:.2g})"
            + (", so it was gated again." if self.results else ".")
        )


def check_tools(config: Config) -> None:
    if "gguf" in config.export.formats:
        from train.export import gguf

        gguf.check_tools(config.export)


def drop_damaged(folder: RunFolder, wanted: Sequence[str]) -> None:
    """Withdraws the exports that have a damaged file. One that won't be made again is set aside, not deleted."""
    checksums, merged = folder.checksums, folder.export / PLACES["merged"]
    if not folder.export.is_dir():
        return
    if merged.is_dir() and not _has_provenance(merged):  # it has no checksum, since users may edit it
        write_json(merged / PROVENANCE, read_json(folder.model / PROVENANCE))
    damage = checksums.damage(folder.export) | (checksums.damage(merged) if merged.is_dir() else {})
    if not damage:
        if not checksums.has(folder.export):
            _record(folder, _made(folder))
        return
    folder.set_aside(damage)
    names = {Path(name).parts[1] for name in damage}
    formats = [name for name in PLACES if names & {PLACES[name], RECORD, *["Modelfile"] * (name == "gguf")}]
    withdraw(folder, formats, "is damaged", keep=[name for name in formats if name not in wanted])


def _has_provenance(folder: Path) -> bool:
    with suppress(InputError):
        return bool(Provenance.read(folder))
    return False


def withdraw(
    folder: RunFolder, formats: Sequence[str] = tuple(PLACES), why: str = "no longer passes", keep: Sequence[str] = ()
) -> None:
    """Only what Retort put there is deleted."""
    folder.checksums.forget(folder.export)
    for name in formats:
        if (path := folder.export / PLACES[name]).exists():
            folder.delete(path, keep=name in keep)
            say("export", f"Withdrew {path}, which {why}.", "yellow")
    if "gguf" in formats:
        (folder.export / "Modelfile").unlink(missing_ok=True)
    _record(folder, {name: made for name, made in _made(folder).items() if name not in formats})


class Exporter:
    def __init__(
        self,
        config: Config,
        trained: LocalModel,
        data: Prepared,
        evaluation: Evaluation,
        folder: RunFolder,
        cascade: Cascade | None = None,
    ) -> None:
        """With a cascade, an export is gated in its student's place."""
        self.cascade, self.labels, trained = cascade, trained.labels, replace(trained, labels=())
        self.config, self.trained, self.data, self.evaluation, self.folder = config, trained, data, evaluation, folder
        self.original = Original(trained, data.test.examples, config)
        self.precision = trained.device.precision if config.export.precision == "auto" else config.export.precision

    def run(self) -> list[Export]:
        """Exports that an earlier command made stay, and must pass today's gates too."""
        folder, made = self.folder, _made(self.folder)
        if not self.config.export.formats and not made:
            return []
        weights = digest(self.trained.identity())
        precisions = {"merged": self.precision, "gguf": self.config.export.quantization.lower()}
        wanted = {name: {"precision": precisions[name], "weights": weights} for name in self.config.export.formats}
        new = [name for name in wanted if made.get(name) != wanted[name]]
        for name in set(new) & set(made):  # it stays if its successor fails, so it too must pass
            if self._check(name, made[name], folder.export / PLACES[name]).verdict != "pass":
                withdraw(folder, [name])
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(PARTIAL, ".export-", folder.path)))
            self._build(new, scratch)
            exports = [
                self._check(name, (made | wanted)[name], (scratch if name in new else folder.export) / PLACES[name])
                for name in PLACES
                if name in made | wanted
            ]
            failed = [export.format for export in exports if export.verdict != "pass"]
            if failed:
                withdraw(folder, [name for name in failed if name not in new])
            elif new:
                self._publish(new, scratch, made | wanted)
        return exports

    def _build(self, formats: Sequence[str], scratch: Path) -> None:
        if formats:
            say("export", f"Writing {' and '.join(formats)}")
            write_merged(self.trained, self.precision, scratch / PLACES["merged"])
        if "gguf" in formats:
            from train.export.gguf import write_gguf

            merged, path = (scratch / PLACES[name] for name in ("merged", "gguf"))
            write_gguf(merged, self.trained.encoder, self.config.export, self.config.name, path)

    def _check(self, name: str, made: dict[str, str], path: Path) -> Export:
        """What was found is kept under eval/, and so goes when the gates change."""
        findings, precision = self.folder.eval / f"export-{name}", made["precision"]
        record = findings / "comparison.json"
        if record.is_file() and self.folder.is_sound(findings) and (stored := read_json(record)).pop("of") == made:
            results = Results.read(findings) if (findings / "gates.json").is_file() else None
            if not results or results.is_complete:
                return Export(name, precision, Comparison(**stored), results)
        self.folder.delete(findings)
        model = self._model(name, precision, path)
        comparison = self.original.compare(model)
        if comparison.mean_difference > BROKEN and not precision.startswith(("q", "iq", "tq", "mx")):
            raise RunError(
                f"The {name} export is not the trained model: its log-probabilities differ by "
                f"{comparison.mean_difference:.2g} on average. Nothing was exported."
            )
        model = replace(model, labels=self.labels)
        gated = replace(self.cascade, student=model) if self.cascade else model
        results = self.evaluation.run(gated, findings, name) if comparison.largest_difference > LOSSLESS else None
        write_json(record, asdict(comparison) | {"of": made})
        self.folder.checksums.record(findings)
        return Export(name, precision, comparison, results)

    def _model(self, name: str, precision: str, path: Path) -> LocalModel | GgufModel:
        trained = self.trained
        if name == "gguf":
            return GgufModel(name, path.resolve(), self.config.export.llama_cpp, trained.encoder, trained.run)
        base = BaseModel.resolve(ModelConfig(name=str(path), trust_remote_code=trained.base.trust_remote_code))
        device = replace(trained.device, precision=precision)
        size = sum(file.stat().st_size for file in path.glob("*.safetensors"))
        if device.kind == "cuda" and size > 0.8 * torch.cuda.mem_get_info()[0]:
            say("export", "The merged model doesn't fit this GPU, so it is checked on the CPU, slowly.", "yellow")
            device = Device("cpu", precision)
        return LocalModel(name, base, device, run=trained.run)

    def _publish(self, formats: Sequence[str], scratch: Path, made: dict[str, dict[str, str]]) -> None:
        export = self.folder.export
        _record(self.folder, {name: settings for name, settings in made.items() if name not in formats})
        self.folder.checksums.forget(export)
        export.mkdir(exist_ok=True)
        for name in formats:
            if (export / PLACES[name]).exists():
                self.folder.delete(export / PLACES[name])
            move(scratch / PLACES[name], export / PLACES[name])
        if "gguf" in formats:
            self._write_modelfile()
        _record(self.folder, made)

    def _write_modelfile(self) -> None:
        system, longest = usual_system_prompt(self.data.train.examples), max(self.data.train.lengths)
        if text := modelfile(self.trained.encoder, PLACES["gguf"], self.original.prompts, system, longest):
            write_text(self.folder.export / "Modelfile", text)
            if self.labels:
                say("export", "Ollama takes no grammar, so its answers are not held to the labels.", "yellow")
            if not fits_a_modelfile(system):
                note = "A Modelfile's SYSTEM line can't quote this system prompt, so send it with each request."
                say("export", note, "yellow")
        else:
            say(
                "export",
                "No Modelfile: Ollama's templates can't give these prompts exactly. Use llama-server.",
                "yellow",
            )


def _made(folder: RunFolder) -> dict[str, dict[str, str]]:
    """The exports that are there, each with its precision and the weights it came from."""
    path = folder.export / RECORD
    return {
        name: made
        for name, made in (read_json(path) if path.exists() else {}).items()
        if (folder.export / PLACES[name]).exists()
    }


def _record(folder: RunFolder, made: dict[str, dict[str, str]]) -> None:
    if made:
        write_json(folder.export / RECORD, made)
        folder.checksums.record(folder.export)
        if "merged" in made:
            folder.checksums.record(folder.export / PLACES["merged"])
        return
    (folder.export / RECORD).unlink(missing_ok=True)
    if folder.export.is_dir() and not any(folder.export.iterdir()):
        folder.export.rmdir()
