"""What every command does around its job: help, config, quiet libraries and the exit code."""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from retort import __version__
from retort.cli.environment import configure_torch, quiet_libraries
from retort.config.compose import compose, multirun
from retort.config.manual import help_lines
from retort.config.schema import Config
from retort.distributed import signals
from retort.distributed.launch import has_peers, is_worker, on_all_devices
from retort.errors import Exit, RetortError, Stopped
from retort.io import bundled
from retort.io.console import complain, console, say
from retort.io.files import explaining_full_disk
from retort.io.sources import data_sources
from retort.runs.finished import Finished

MULTIRUN = {"-m", "--multirun"}
KEYS = (
    *("data.path", "data.prompt", "data.completion", "model.name", "method.name", "teacher.model", "fairness.name"),
    *("replay.path", "train.epochs", "train.learning_rate", "eval.gates.NAME.metric", "eval.gates.NAME.min"),
    *("export.formats", "out", "devices", "dry_run"),
)
EXIT_CODES = (
    "Exit codes: 0 passed, 1 the run broke, 2 bad config or input, 3 a gate didn't pass, 75 stopped by a signal."
)


def run_command(
    name: str,
    purpose: str,
    job: Callable[[Config], Exit],
    arguments: Sequence[str] | None,
    *,
    keys: Sequence[str] = KEYS,
    training_job: bool = True,
    runs_models: bool = True,
    sweep: Callable[[Mapping[str, Config]], Exit] | None = None,
    may_have_finished: bool = False,
) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        asked = help_lines([argument for argument in arguments if "=" not in argument], console.width)
        console.print("\n".join(asked) or _help(name, purpose, keys), soft_wrap=True)
        return Exit.DONE if arguments else Exit.BAD_INPUT
    if "--version" in arguments:
        console.print(f"retort {__version__}")
        return Exit.DONE

    def composed_job() -> Exit:
        if sweep and MULTIRUN & set(arguments):
            runs = multirun([argument for argument in arguments if argument not in MULTIRUN])
            configs = {label: compose(settings) for label, settings in runs.items()}
            config, work = next(iter(configs.values())), partial(sweep, configs)
        else:
            config = compose(arguments, training_job=training_job)
            work = partial(job, config)
            if may_have_finished and not has_peers() and (finished := Finished.find(config)):
                return finished.show()
        if not is_worker():
            say("retort", f"{__version__}, loading its libraries")  # which takes seconds
        if not has_peers():
            data_sources(config.data)  # a missing file shouldn't wait for torch to load
        if runs_models and not config.dry_run:
            return on_all_devices(config, work)
        return Exit.DONE if is_worker() else work()

    return exit_code_of(composed_job)


def run_with_operands(
    usage: str,
    job: Callable[[Sequence[str], Sequence[str]], Exit],
    arguments: Sequence[str],
    count: int,
    takes_more: bool = False,
) -> int:
    """Runs a command that takes `count` names, such as a run's folder, and then key=value settings."""
    rest = arguments[count:]
    more = [each for each in rest if takes_more and ("=" not in each or Path(each).exists())]
    if (wants_help := bool({"-h", "--help"} & set(arguments))) or len(arguments) < count:
        console.print(usage, soft_wrap=True)
        return Exit.DONE if wants_help else Exit.BAD_INPUT
    return exit_code_of(lambda: job([*arguments[:count], *more], [each for each in rest if each not in more]))


def exit_code_of(job: Callable[[], Exit]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log that isn't UTF-8 must not break a run
    with signals.interrupting():
        try:
            configure_torch()
            quiet_libraries()
            with explaining_full_disk():
                return job()
        except (RetortError, KeyboardInterrupt) as error:
            ending = error if isinstance(error, RetortError) else Stopped()
            complain(str(ending))
            return ending.exit_code


def _help(name: str, purpose: str, keys: Sequence[str]) -> str:
    # A recipe opens with two comment lines: its command, then what it does.
    recipes = [
        f"  {recipe:<18}{path.read_text(encoding='utf-8').splitlines()[1].removeprefix('# ')}"
        for recipe, path in bundled.recipes().items()
    ]
    usage = f"Usage: python -m {name} [recipe=NAME or FILE] [key=value ...]"
    common = ["Common keys (--help SECTION lists all of one, such as data or train):", *help_lines(keys, console.width)]
    return "\n".join([purpose, "", usage, "", "Recipes:", *recipes, "", *common, "", EXIT_CODES])
