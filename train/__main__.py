import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from retort.cli.command import run_command, run_with_operands
from retort.config.compose import compose_for_run, refuse_unset_job
from retort.config.schema import Config
from retort.distributed.launch import on_all_devices
from retort.errors import Exit, InputError
from retort.io.console import console, say
from retort.io.files import digest

PURPOSE = """\
From a data file to a tuned, gated model.
  retort --multirun key=a,b ...     a sweep, ranked on validation rows
  retort baseline ...               see whether prompting alone passes the gates
  retort download ...               fetch a job's models, for nodes with no network
  retort chat RUN                   try a finished model
  retort predict RUN INPUT OUTPUT   answer every row of a file
  retort compare RUN RUN ...        set runs beside each other
  retort push RUN REPO              upload a passed model to the Hugging Face Hub"""
BASELINE = """\
Run a job's gates on its base with a fair prompt, and advise whether to tune. Nothing is trained.
It takes the job's settings. eval.model or eval.url names another model to try, and eval.examples the rows shown."""
CHAT = """\
Chat with a finished run, or with its export. A line is a message.

Usage: retort chat RUN [key=value ...]

eval.max_new_tokens limits an answer, and device=cpu keeps off the GPU."""
PREDICT = """\
Answer every row of a file with a finished run, or with its export. The same command again resumes.

Usage: retort predict RUN INPUT OUTPUT [key=value ...]

INPUT is in any format that training reads. OUTPUT is .jsonl, .csv or .parquet, and has the input's rows and columns
with prediction and confidence. data.prompt=COLUMN names the prompt's column, and eval.max_new_tokens limits
an answer."""
COMPARE = """\
Set runs beside the first: the settings that differ, each gate's paired difference, time and size.

Usage: retort compare RUN RUN ... [out=PAGE.html]"""
PUSH = """\
Upload a passed run's model and its card to the Hugging Face Hub. No row is uploaded.

Usage: retort push RUN REPO [private=false]

RUN/export/merged uploads the merged model. Log in first with `hf auth login`, or set HF_TOKEN."""


# Each import below takes seconds, which --help and config errors shouldn't wait for.
def _job(config: Config) -> Exit:
    from train.pipeline import Job

    return Job.of(config).run()


def _sweep(configs: Mapping[str, Config]) -> Exit:
    from train.commands.sweep import sweep

    return sweep(configs)


def _download(config: Config) -> Exit:
    from train.commands.download import download

    return download(config)


def _baseline(arguments: Sequence[str], config: Config) -> Exit:
    refuse_unset_job(config)
    from train.commands.baseline import baseline

    return baseline(config, arguments)


def _chat(operands: Sequence[str], settings: Sequence[str]) -> Exit:
    config = compose_for_run(operands[0], settings)
    from train.commands.chat import chat

    return chat(operands[0], config)


def _predict(operands: Sequence[str], settings: Sequence[str]) -> Exit:
    run, given, output = operands
    config = compose_for_run(run, settings)
    say("predict", f"Answering {given} with {run}")
    from train.commands.predict import predict

    return on_all_devices(config, lambda: predict(run, given, Path(output).expanduser(), config))


def _compare(runs: Sequence[str], settings: Sequence[str]) -> Exit:
    page = _only_setting(settings, "out") or f"runs/comparison-{digest(runs)[:8]}.html"
    if not page.lower().endswith((".html", ".htm")):
        raise InputError(f"out: {page} must end in .html.")
    from eval.compare import RunComparison
    from eval.report.comparison import tables

    comparison = RunComparison.of(runs)
    console.print(*tables(comparison))
    say("page", str(comparison.save(page)))
    return Exit.DONE


def _push(operands: Sequence[str], settings: Sequence[str]) -> Exit:
    if (private := (_only_setting(settings, "private") or "true").lower()) not in ("true", "false"):
        raise InputError(f"private is {private!r}, but should be true or false.")
    from train.commands.push import push

    return push(operands[0], operands[1], private=private == "true")


def _only_setting(settings: Sequence[str], key: str) -> str | None:
    if other := next((setting for setting in settings if not setting.startswith(f"{key}=")), None):
        raise InputError(f"{other} is not a setting of this command, which takes only {key}.")
    return settings[-1].partition("=")[2] if settings else None


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    match arguments:
        case ["chat", *rest]:
            return run_with_operands(CHAT, _chat, rest, 1)
        case ["predict", *rest]:
            return run_with_operands(PREDICT, _predict, rest, 3)
        case ["compare", *rest]:
            return run_with_operands(COMPARE, _compare, rest, 2, takes_more=True)
        case ["push", *rest]:
            return run_with_operands(PUSH, _push, rest, 2)
        case ["baseline", *rest]:
            return run_command("train baseline", BASELINE, partial(_baseline, rest), rest, training_job=False)
        case ["download", *rest]:
            purpose = "Fetch the models and data sets that this job takes from the hub."
            return run_command("train download", purpose, _download, rest, runs_models=False)
    return run_command("train", PURPOSE, _job, arguments, sweep=_sweep, may_have_finished=True)


if __name__ == "__main__":
    sys.exit(main())
