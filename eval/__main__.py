import sys
from collections.abc import Sequence

from retort.cli.command import run_command
from retort.config.schema import Config
from retort.errors import Exit, InputError

KEYS = (
    "eval.model",
    "eval.url",
    "eval.key_env",
    "data.test",
    "eval.gates.NAME.metric",
    "eval.gates.NAME.min",
    "eval.gates.NAME.vs",
    "eval.trust_run",
    "out",
    "dry_run",
)


def _job(config: Config) -> Exit:
    if not (config.eval.model or config.eval.url):
        raise InputError("eval.model is not set. Set it to a run folder, an adapter or a model, or set eval.url.")
    from eval.standalone import run  # takes seconds, which --help and config errors shouldn't wait for

    return run(config)


def main(arguments: Sequence[str] | None = None) -> int:
    purpose = "Judge any model, adapter, run folder or endpoint by the gates."
    return run_command("eval", purpose, _job, arguments, keys=KEYS, training_job=False)


if __name__ == "__main__":
    sys.exit(main())
