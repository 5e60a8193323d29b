"""How a run ends: the same figures in the terminal, the report, the model card and W&B."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import yaml
from rich.syntax import Syntax

from data_prep.prepared import Prepared
from distill.comparison import Comparison
from eval.cascade.stored import cascade_lines
from eval.learning_curve import LearningCurve
from eval.mistakes import Mistakes
from eval.report import terminal
from eval.report.findings import Findings
from eval.report.page import write_report
from eval.report.terminal import markdown
from eval.results import Results, Verdict, overall
from retort.config.schema import Config
from retort.inference.models import LocalModel
from retort.io.console import console, say
from retort.io.files import write_text
from retort.runs.folder import RunFolder
from retort.runs.history import History, described_validation
from train.export.stage import PLACES, Export
from train.lineage import lineage_of
from train.loading_code import asking_code, loading_code
from train.next_steps import Advisor
from train.suspects import stored_suspects
from train.trend import Trend


@dataclass(frozen=True)
class RunResult:
    config: Config
    model: LocalModel
    folder: RunFolder
    results: Results
    quality_gates: Collection[str]
    data: Prepared
    updates: int  # that were planned
    comparison: Comparison | None = None
    curve: LearningCurve | None = None
    exports: Sequence[Export] = ()

    @property
    def verdict(self) -> Verdict:
        return overall([self.results.verdict, *(export.verdict for export in self.exports)])

    @property
    def is_complete(self) -> bool:
        """False where a gate went unpassed for want of answers, which the same command would ask for again."""
        return all(
            results.is_complete for results in (self.results, *(each.results for each in self.exports)) if results
        )

    def write(self) -> None:
        config = self.config
        facts = {"Base": config.model.name, "Method": self._method, "Settings": self._settings}
        facts |= {"Seed": str(config.seed), "Training": self._training}
        facts |= {"Went on from": ", then ".join(lineage)} if (lineage := lineage_of(self.model.base)) else {}
        more = self.exports, self.verdict, self._compared
        write_report(self.folder, config, config.name, self.results, facts, self._findings, *more)
        write_text(self.folder.model / "README.md", self._card(adapter=config.method.name != "full", code=self._code))
        if (merged := self.folder.merged).is_dir():
            code = loading_code(config, self.model.base, self.model.device, merged, merged=True)
            write_text(merged / "README.md", self._card(adapter=False, code=code))

    def show(self) -> None:
        terminal.show_gates(self.results)
        terminal.show_findings(self._findings, self.folder)
        for export in self.exports:
            say("export", f"{export.format}, {export.precision}: {export.summary}")
            if export.results:
                terminal.show_gates(export.results)
        for line in cascade_lines(self.folder, self.results):
            say("cascade", line)
        terminal.show_verdict(self.verdict, self.results.note)
        if self.verdict != self.results.verdict:
            say(
                "", "The model passed, but an export of it didn't. Try a finer export.quantization or export.precision."
            )
        elif self.verdict != "pass" and self.config.export.formats:
            say("", "Nothing was exported.")
        terminal.show_steps(self._findings.steps)
        for name, fact in self._compared.items():
            say("student", f"{name[0].lower()}{name[1:]}: {fact}")
        say("trained", self._training)
        say("run", str(self.folder.path))
        say("report", str(self.folder.report))
        for export in self.exports if self.verdict == "pass" else ():
            say("export", str(self.folder.export / PLACES[export.format]))
        if self.model.labels:
            say("grammar", f"{self.folder.grammar} holds a server's answers to the labels, as the gates' were")
        say("try it", f"retort chat {shlex.quote(str(self.folder.path))}")
        say("card", f"{self.folder.model / 'README.md'} has code that asks it as it was trained")
        console.print("\nTo load the model as it was gated:\n")
        console.print(Syntax(self._code, "python", theme="ansi_dark").highlight(self._code), soft_wrap=True)

    def figures(self) -> dict[str, Any]:
        found = terminal.figures(self.results) | {"verdict": self.verdict}
        for export in self.exports:
            prefix = f"export/{export.format}/"
            found |= {
                f"{prefix}verdict": export.verdict,
                f"{prefix}largest_difference": export.comparison.largest_difference,
            }
            found |= terminal.figures(export.results, prefix) if export.results else {}
        found |= {f"distill/{name}": value for name, value in vars(self.comparison).items()} if self.comparison else {}
        best = self._history.best
        return found | ({"validation/best_step": best["step"]} if best else {})

    @cached_property
    def _findings(self) -> Findings:
        config, folder, trend = self.config, self.folder, Trend.of(self._history, self.updates)
        mistakes = Mistakes.stored(folder, config, self.data.train.labels)
        findings = Findings((), mistakes, stored_suspects(folder), str(trend or ""), self.curve, self.data.train.labels)
        advisor = Advisor(config, folder, self.results, self.quality_gates, self.data, findings, trend, self.updates)
        return replace(findings, steps=advisor.steps())

    @property
    def _settings(self) -> str:
        method, train, epochs = self.config.method, self.config.train, self._history.rows[-1]["epoch"]
        rank = f", rank {method.rank}" * (method.name != "full")
        return f"rate {train.peak_rate:g}, batch {train.batch_size}, {epochs:.3g} epoch{'s' * (epochs != 1)}{rank}"

    @property
    def _method(self) -> str:
        return self.config.method.name + f", objective={self.config.objective}" * (self.config.objective != "sft")

    @property
    def _compared(self) -> dict[str, str]:
        return self.comparison.facts() if self.comparison else {}

    @cached_property
    def _history(self) -> History:
        return History.read(self.folder.metrics)

    @property
    def _code(self) -> str:
        return loading_code(self.config, self.model.base, self.model.device, self.folder.model)

    @cached_property
    def _asking_code(self) -> str:
        return asking_code(self.data.train.examples)

    @property
    def _training(self) -> str:
        history, best = self._history, self._history.best
        kept = f"; kept step {best['step']:,}, with validation {described_validation(best)}" if best else ""
        return f"{len(history.rows):,} steps at {history.tokens_per_second():,.0f} tokens/s{kept}"

    def _card(self, adapter: bool, code: str) -> str:
        config, base = self.config, self.model.base
        header = {
            "library_name": "peft" if adapter else "transformers",
            "pipeline_tag": "text-generation",
            "tags": ["retort", config.method.name],
        } | ({"base_model": base.name} if base.commit else {})
        sections = [
            f"---\n{yaml.safe_dump(header)}---",
            f"# {markdown(config.name)}",
            f"{markdown(config.model.name)}, tuned by Retort with method={self._method}: {self._training}.",
            f"## Verdict: {self.results.verdict}",
            terminal.markdown_table(self.results),
        ]
        if lineage := lineage_of(base):
            steps = [*lineage, f"{config.name} ({config.objective}, {config.method.name}), which is this model"]
            sections += ["## Lineage", "\n".join(f"{at}. {markdown(step)}" for at, step in enumerate(steps, 1))]
            sections += ["In the gates, base means the one before the last."]
        if lines := cascade_lines(self.folder, self.results):
            note = "The verdict is the cascade's, not this model's alone. cascade.json has the threshold."
            sections += ["## Cascade", " ".join([note, *lines])]
        if self._compared:
            sections += [
                "## Beside its teacher",
                "\n".join(f"- {markdown(f'{k}: {v}')}" for k, v in self._compared.items()),
            ]
        for export in self.exports:
            sections += [f"## Export as {export.format}, {export.precision}: {export.verdict}", export.summary]
            sections += [terminal.markdown_table(export.results)] if export.results else []
        if self.model.labels:
            sections += [
                "## Labels",
                "The gates held its answers to the labels, as the run's labels.gbnf holds a server's.",
            ]
        sections += ["## Using it as it was gated", f"```python\n{code}\n\n{self._asking_code}\n```"]
        return "\n\n".join(sections) + "\n"
