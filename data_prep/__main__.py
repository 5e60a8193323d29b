import sys
from collections.abc import Sequence

from retort.cli.command import run_command
from retort.config.schema import Config
from retort.errors import Exit
from retort.io.console import say


def _job(config: Config) -> Exit:
    # These take seconds, which --help and config errors shouldn't wait for.
    from data_prep.job import locate_job, resolve_job
    from data_prep.preview import show_examples
    from data_prep.stage import prepare
    from distill.stage import Distillation
    from retort.model.device import Device

    config, base = resolve_job(command := config)
    distillation = Distillation.of(config, base, Device.choose())
    config, folder = locate_job(command, config, base, distillation.identity if distillation else None)
    data = prepare(config, base, folder)
    show_examples(data.train, base.encoder)
    if config.dry_run:
        say("dry run", f"Nothing was written. The data would go to {folder.data}")
        return Exit.DONE
    if not folder.is_sound(folder.data):
        with folder.open(config):
            folder.store(folder.data, data.write)
            folder.record_status("prepared", Exit.DONE)
    say("run", f"The data is in {folder.data}. With the same settings, python -m train goes on from here.")
    return Exit.DONE


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(
        "data_prep", "Read, clean, scrub and split data, without training.", _job, arguments, runs_models=False
    )


if __name__ == "__main__":
    sys.exit(main())
