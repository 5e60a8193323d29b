import sys
from collections.abc import Sequence

from retort.cli.command import run_command
from retort.config.schema import Config
from retort.errors import Exit, InputError
from retort.io.console import say

KEYS = (
    "data.path",
    "model.name",
    "teacher.model",
    "teacher.url",
    "teacher.key_env",
    "teacher.system_file",
    "teacher.budget",
    "dry_run",
)


def _job(config: Config) -> Exit:
    if not config.teacher.is_set:
        raise InputError("teacher.model is not set. Set it to a hub id, a folder or a run, or set teacher.url.")
    # These take seconds, which --help and config errors shouldn't wait for.
    from data_prep.job import locate_job, resolve_job
    from data_prep.stage import prepare
    from distill.stage import Distillation
    from retort.model.device import Device, explaining_exhaustion

    config, base = resolve_job(command := config)
    distillation = Distillation.of(config, base, Device.choose(config.device, config.model.precision))
    assert distillation
    config, folder = locate_job(command, config, base, distillation.identity)
    data = prepare(config, base, folder)
    distillation = distillation.briefed_on(data)
    distillation.show_plan(data)
    if config.dry_run:
        say("dry run", f"Nothing was written. The answers would go to {folder.teacher}")
        return Exit.DONE
    if distillation.has_work(folder):
        with folder.open(config), explaining_exhaustion():
            folder.store(folder.data, data.write)
            distillation.taught(data, folder)
            folder.record_status("answered", Exit.DONE)
    say("run", f"The answers are in {folder.teacher}. With the same settings, python -m train goes on from here.")
    return Exit.DONE


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("distill", "Prepare prompts and have a teacher answer them.", _job, arguments, keys=KEYS)


if __name__ == "__main__":
    sys.exit(main())
