import sys
from collections.abc import Sequence

from retort.cli import run_command
from retort.config import Config
from retort.errors import Exit
from train import chat


def _job(config: Config) -> Exit:
    from train.pipeline import run  # takes seconds, which --help and config errors shouldn't wait for

    return run(config)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:1]) == ["chat"]:
        return chat.main(arguments[1:])
    purpose = "From a data file to a tuned, gated model. To try a finished one: retort chat RUN"
    return run_command("train", purpose, _job, arguments)


if __name__ == "__main__":
    sys.exit(main())
