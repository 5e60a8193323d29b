import sys
from collections.abc import Sequence
from dataclasses import replace

from retort.cli.command import run_command
from retort.config.schema import Config, Gate
from retort.errors import Exit, InputError

KEYS = ("data.path", "data.group", "eval.model", "eval.url", "fairness.words")
STEADY = Gate(metric="flip_rate", max=0.05)


def _job(config: Config) -> Exit:
    has_model = bool(config.eval.model or config.eval.url)
    if not config.data.path and not has_model:
        raise InputError("Set data.path to audit data, eval.model to audit a model, or both.")
    # These take seconds, which --help and config errors shouldn't wait for.
    from data_prep.readers.as_is import read_as_is
    from fairness.audit import show_audit

    if config.data.path:
        show_audit(read_as_is("data.path", config.data.path, config.data).examples, config)
    if not has_model:
        return Exit.DONE
    from eval.standalone import run

    gates = config.eval.gates
    if not any(gate and gate.metric == STEADY.metric for gate in gates.values()):
        gates = gates | {"steady": STEADY}
    return run(replace(config, eval=replace(config.eval, gates=gates)))


def main(arguments: Sequence[str] | None = None) -> int:
    purpose = "Audit a data set by group, and a model by swapping names."
    return run_command("fairness", purpose, _job, arguments, keys=KEYS, training_job=False)


if __name__ == "__main__":
    sys.exit(main())
