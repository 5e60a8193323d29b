"""How a run ends: the closing table, the model card, and the same figures for W&B."""

import re
from pathlib import Path
from typing import Any

import yaml
from rich import box
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from eval.gates import GateResult
from eval.stage import Report
from retort.base_model import BaseModel
from retort.config import Config
from retort.console import console, printable, say
from retort.device import Device
from retort.files import write_text
from retort.loading import NF4
from train.history import History

STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
HEADINGS = ("gate", "needs", "value", "95% interval", "rows", "verdict")
SANITY_NOTE = "No gates were named, so this is only a sanity check. Set eval.gates to what the model must do."


def loading_code(config: Config, base: BaseModel, device: Device, folder: Path) -> str:
    """Stock code for the model exactly as it was gated."""
    full, quantized = config.method.name == "full", config.method.name == "qlora"
    remote = ["trust_remote_code=True"] if base.trust_remote_code else []
    arguments = ["path"] if full else [repr(base.name), *([f"revision={base.commit!r}"] if base.commit else [])]
    arguments += [f"dtype={device.dtype}", f"device_map={device.place!r}", *remote]
    if quantized:
        settings = [f"{key}={value!r}" for key, value in NF4.items()] + [f"bnb_4bit_compute_dtype={device.dtype}"]
        arguments.append(
            "quantization_config=BitsAndBytesConfig(\n" + "".join(f"        {s},\n" for s in settings) + "    )"
        )
    classes = [
        "AutoModelForCausalLM",
        "AutoTokenizer",
        *["BitsAndBytesConfig"] * quantized,
        *["GenerationConfig"] * (not full),
    ]
    lines = [
        "import torch",
        *["from peft import PeftModel"] * (not full),
        f"from transformers import {', '.join(classes)}",
        "",
        f"path = {str(folder)!r}",
        f"tokenizer = AutoTokenizer.from_pretrained({', '.join(['path', *remote])})",
        "model = AutoModelForCausalLM.from_pretrained(",
        *(f"    {argument}," for argument in arguments),
        ")",
    ]
    if not full:
        lines += ["model.generation_config = GenerationConfig.from_pretrained(path)"]
        lines += ["model = PeftModel.from_pretrained(model, path)"]
    return "\n".join(lines)


def show_verdict(report: Report, history: History, folder: Path, code: str) -> None:
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, result in report.gates.items():
        *cells, verdict = _cells(name, result)
        table.add_row(*(Text(printable(cell)) for cell in cells), Text(verdict, STYLES[verdict]))
    console.print(table)
    say("verdict", report.verdict.upper(), STYLES[report.verdict])
    if report.sanity_check_only:
        say("", SANITY_NOTE, "yellow")
    if report.verdict == "inconclusive":
        say("", "An interval lies on both sides of its limit. More test rows would narrow it.")
    say("trained", _training(history))
    say("run", str(folder))
    console.print("\nTo load the model as it was gated:\n")
    console.print(Syntax(code, "python", theme="ansi_dark").highlight(code), soft_wrap=True)


def write_model_card(
    config: Config, base: BaseModel, report: Report, history: History, folder: Path, code: str
) -> None:
    header = {
        "library_name": "transformers" if config.method.name == "full" else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["retort", config.method.name],
    } | ({"base_model": base.name} if base.commit else {})
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(_cells(name, result) for name, result in report.gates.items())]
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_markdown(config.name)}",
        f"{_markdown(config.model.name)}, tuned by Retort with method={config.method.name}: {_training(history)}.",
        f"## Verdict: {report.verdict}",
        "\n".join(f"| {' | '.join(map(_markdown, row))} |" for row in rows),
        *[SANITY_NOTE] * report.sanity_check_only,
        "## Loading it as it was gated",
        f"```python\n{code}\n```\n",
    ]
    write_text(folder / "README.md", "\n\n".join(sections))


def figures(report: Report, history: History) -> dict[str, Any]:
    gates = {
        f"gates/{name}/{key}": getattr(result, key)
        for name, result in report.gates.items()
        for key in ("verdict", "value", "low", "high")
    }
    best = history.best
    return {"verdict": report.verdict, **gates} | ({"validation/best_step": best["step"]} if best else {})


def _cells(name: str, result: GateResult) -> list[str]:
    sign = "" if result.base is None else "+"
    value = "none" if result.value is None else f"{result.value:{sign}.3f}"
    if result.base is not None:
        value += f"\n({result.base:.3f} → {result.model:.3f})"
    bounded = result.low is not None and result.low != result.high
    interval = f"{result.low:{sign}.3f} to {result.high:{sign}.3f}" if bounded else "none"
    return [name, f"{result.metric}\n{result.requirement}", value, interval, f"{result.n:,}", result.verdict]


def _training(history: History) -> str:
    best = history.best
    kept = f"; kept step {best['step']:,}, with validation loss {best['validation_loss']:.4f}" if best else ""
    return f"{len(history.rows):,} steps at {history.tokens_per_second():,.0f} tokens/s{kept}"


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))
