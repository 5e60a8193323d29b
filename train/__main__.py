import sys
from collections.abc import Sequence

from retort.cli import run_command
from retort.config import Config
from retort.errors import Exit


def _job(config: Config) -> Exit:
    from train.pipeline import run  # takes seconds, which --help and config errors shouldn't wait for

    return run(config)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("train", "From a data file to a tuned, gated model.", _job, arguments)


if __name__ == "__main__":
    sys.exit(main())
