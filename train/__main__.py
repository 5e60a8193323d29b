import sys
from collections.abc import Mapping, Sequence

from retort.cli.command import run_command
from retort.config.schema import Config
from retort.errors import Exit
from train.commands import chat

PURPOSE = """\
From a data file to a tuned, gated model.
  retort --multirun key=a,b ...   a sweep, ranked on validation rows
  retort download ...             fetch a job's models, for nodes with no network
  retort chat RUN                 try a finished model"""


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


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    match arguments:
        case ["chat", *rest]:
            return chat.main(rest)
        case ["download", *rest]:
            purpose = "Fetch the models and data sets that this job takes from the hub."
            return run_command("train download", purpose, _download, rest, runs_models=False)
    return run_command("train", PURPOSE, _job, arguments, sweep=_sweep)


if __name__ == "__main__":
    sys.exit(main())
