"""The Python API. docs/python.md is its manual.

This is an entry point, so it imports from every layer. It does so on first use, to keep `import retort` instant.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retort.errors import InputError

if TYPE_CHECKING:
    from eval.compare import RunComparison
    from eval.results import GateResult, Results, Verdict
    from retort.config.schema import Config
    from retort.tokenization.replies import Prediction
    from train.predictor import Predictor

Settings = Mapping[str, Any]
PathLike = str | os.PathLike[str]
DATA_KEYS = ("data.path", "data.validation", "data.test")


class Run:
    """A run's folder. Its verdict and gates are read from there each time."""

    def __init__(self, path: PathLike, settings: Settings | None = None) -> None:
        self.path, self._settings = Path(path).expanduser().absolute(), dict(settings or {})
        self._predictor: Predictor | None = None
        self._loaded = ExitStack()

    @property
    def verdict(self) -> Verdict | None:
        """Returns pass, fail or inconclusive, or None if the run has not reached a verdict."""
        with _as_a_library():
            from eval.results import verdict_of

            return verdict_of(self.path)

    @property
    def gates(self) -> dict[str, GateResult]:
        """Returns each gate's `verdict`, `value`, `low`, `high` and `n` by its name. gates.json has the same fields."""
        return results.gates if (results := self._results) else {}

    def predict(self, prompts: Iterable[Any]) -> list[Prediction]:
        """Answers each prompt as the gates would, in order. The model stays loaded until `close`.

        A prompt is a text, a list of messages, or a row with the training file's columns. A DataFrame or a Dataset
        of such rows works too.
        """
        with _as_a_library():
            from retort.io.in_memory import rows_of
            from train.predictor import Predictor

            if isinstance(prompts, str | Mapping):
                raise InputError("predict takes a list of prompts. For one, write predict([prompt]).")
            self._predictor = self._predictor or self._loaded.enter_context(
                Predictor.loaded(str(self.path), self._settings)
            )
            return self._predictor.predict_rows(rows_of(prompts))

    def close(self) -> None:
        """Frees the memory of the model that `predict` loaded."""
        self._predictor = None
        self._loaded.close()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        with _as_a_library():
            from eval.report.terminal import gates_text

            return f"Run({str(self.path)!r}): {self.verdict or 'no verdict'}\n{gates_text(self._results)}".rstrip()

    def _repr_html_(self) -> str:
        with _as_a_library():
            from eval.report.page import verdict_table

            return verdict_table(str(self.path), self.verdict, self._results)

    @property
    def _results(self) -> Results | None:
        with _as_a_library():
            from eval.results import results_of

            return results_of(self.path)


def train(settings: Settings | None = None, recipe: PathLike | None = None) -> Run:
    """Does what `python -m train` does. `settings` maps dotted keys to values.

    A gate that doesn't pass is no error: look at the run's verdict.
    """
    with _as_a_library(), _composed(settings or {}, recipe, training_job=True) as config:
        from retort.distributed.launch import has_peers, on_all_devices
        from retort.runs.finished import Finished

        if not has_peers() and (finished := Finished.find(config)):
            finished.show()
            return Run(finished.path, {"device": config.device})
        from train.pipeline import Job

        folders: list[Path] = []

        def work() -> Any:
            folders.append((job := Job.of(config)).folder.path)
            return job.run()

        work() if config.dry_run else on_all_devices(config, work)
        return Run(_only(folders), {"device": config.device})


def evaluate(model: PathLike, settings: Settings | None = None, recipe: PathLike | None = None) -> Run:
    """Does what `python -m eval` does, for a run, a model or a server's URL. The verdict gets a folder of its own."""
    settings = {"eval.model": os.fspath(model), **(settings or {})}
    with _as_a_library(), _composed(settings, recipe, training_job=False) as config:
        from eval.standalone import run
        from retort.distributed.launch import on_all_devices

        folders: list[Path] = []
        on_all_devices(config, lambda: run(config, folders.append))
        return Run(_only(folders))


def load_run(path: PathLike, settings: Settings | None = None) -> Run:
    """Opens a run's folder, and runs none of its code. `settings`, such as `device`, are for `predict`."""
    if not all((Path(path).expanduser() / name).is_file() for name in ("manifest.json", "config.yaml")):
        raise InputError(f"{os.fspath(path)} is not a run's folder: it lacks manifest.json or config.yaml.")
    return Run(path, settings)


def compare(*runs: PathLike) -> RunComparison:
    """Does what `retort compare` does: it sets each run beside the first."""
    with _as_a_library():
        from eval.compare import RunComparison

        return RunComparison.of([os.fspath(run) for run in runs])


def _only(folders: list[Path]) -> Path:
    if not folders:  # under torchrun, every rank runs the script and only the first has the run
        raise SystemExit(0)
    return folders[0]


@contextmanager
def _as_a_library() -> Iterator[None]:
    from retort.cli.environment import borrowed_process

    with borrowed_process():
        yield


@contextmanager
def _composed(settings: Settings, recipe: PathLike | None, *, training_job: bool) -> Iterator[Config]:
    from retort.config.compose import compose
    from retort.io.in_memory import as_source, is_rows

    with ExitStack() as stack:
        values = {
            key: stack.enter_context(as_source(key, value)) if key in DATA_KEYS and is_rows(value) else value
            for key, value in _dotted(settings).items()
        }
        arguments = [f"recipe={os.fspath(recipe)}"] if recipe else []
        yield compose(arguments, values, training_job=training_job)


def _dotted(settings: Settings) -> dict[str, Any]:
    """`{"data": {"path": rows}}` means `{"data.path": rows}`."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = "." not in key and isinstance(value, Mapping)
        found |= {f"{key}.{inner}": item for inner, item in value.items()} if is_section else {key: value}
    return found
