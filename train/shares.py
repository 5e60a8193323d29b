"""eval.learning_curve: training on nested shares of the rows, and scoring each model on the validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep import seen
from data_prep.prepared import Prepared
from eval.gates import NamedGate, name_gate
from eval.learning_curve import LearningCurve
from eval.plan import Candidate, Planner
from eval.results import Figure, Results
from eval.rows import Rows
from eval.shown import row_quality
from eval.stage import Evaluation
from retort.config.schema import Config, Gate
from retort.errors import InputError
from retort.inference.models import LocalModel
from retort.io.console import say
from retort.io.files import digest, is_complete, read_jsonl
from retort.runs.folder import RunFolder
from train.fair import Fair
from train.objectives import Objective
from train.sampler import Steps
from train.stage import steps_of, tune_inside

FEWEST_VALIDATION_ROWS = 10
# Their limits decide nothing.
BY_OBJECTIVE = {"text": Gate(metric="loss", max=1e9), "dpo": Gate(metric="reward_accuracy", min=0)}


@dataclass(frozen=True)
class Shares:
    """Each share takes as many updates as the whole run, so that only the number of rows differs."""

    config: Config
    data: Prepared
    replay: Prepared | None
    sizes: list[int]
    evaluation: Evaluation
    target: float | None

    @staticmethod
    def of(
        config: Config,
        data: Prepared,
        replay: Prepared | None,
        gates: Sequence[NamedGate],
        planner: Planner,
        model: LocalModel,
    ) -> "Shares":
        """Refuses now what could not be measured after training."""
        if len(data.validation) < FEWEST_VALIDATION_ROWS:
            raise InputError(
                f"eval.learning_curve needs {FEWEST_VALIDATION_ROWS} validation rows. Raise data.validation."
            )
        if (
            not (
                sizes := sorted(
                    {round(share * len(data.train)) for share in config.eval.learning_curve} - {len(data.train)}
                )
            )
            or not sizes[0]
        ):
            raise InputError(f"eval.learning_curve: with {len(data.train):,} training rows, a share has none or all.")
        examples = sorted(data.validation.examples, key=lambda row: digest(row.messages))
        rows = Rows("validation", examples[: config.train.validation_rows])
        if not (gate := BY_OBJECTIVE.get(config.objective)):
            quality = row_quality(config, gates, rows.examples)
            gate = replace(quality.gate, vs=None, min=quality.metric.bounds[0])
        named = name_gate("eval.learning_curve", "curve", gate, config)
        candidate = Candidate(model, rows, None, lambda: seen.NONE)
        limits = [
            each.gate.min for each in gates if each.gate.metric == gate.metric and not (each.gate.data or each.gate.by)
        ]
        evaluation = Evaluation(config, planner.plan([named], candidate))
        return Shares(config, data, replay, sizes, evaluation, max(filter(None, limits), default=None))

    def curve(
        self,
        base: LocalModel,
        trained: LocalModel,
        folder: RunFolder,
        updates: int,
        objective: Callable[[Fair, Steps, RunFolder], Objective],
    ) -> LearningCurve:
        config, train = replace(self.config, train=replace(self.config.train, max_steps=updates)), self.data.train
        order = np.random.RandomState(config.seed).permutation(len(train)).tolist()
        points, scores = {}, []
        for size in [*self.sizes, len(train)]:
            own, model = replace(folder, path=folder.curve / f"rows-{size}"), trained
            if size < len(train):
                fair = Fair.of(config, base.base, replace(self.data, train=train.only(sorted(order[:size]))))
                steps, model = steps_of(config, fair, self.replay), replace(trained, tuned=own.model)
                if not is_complete(own.model):
                    say("curve", f"Tuning on {size:,} of the {len(train):,} rows, for up to {updates:,} updates")
                tune_inside(config, base, fair, steps, lambda: objective(fair, steps, own), own)  # noqa: B023
            points[size], found = self._scored(replace(model, name=f"the model of {size:,} rows"), own)
            scores.append(found)
        named = self.evaluation.gates[0].named
        best, table = named.metric.bounds[named.higher_is_better], np.array(scores, np.float64)
        errors = abs(best - table[:, np.isfinite(table).all(0)])
        return LearningCurve.of(named.gate.metric, points, errors, self.target, best)

    def _scored(self, model: LocalModel, own: RunFolder) -> tuple[Figure, list[float | None]]:
        fingerprint, results = self.evaluation.fingerprint(model), Results.stored(own.eval)
        if not (results and results.fingerprint == fingerprint and own.is_sound(own.eval)):
            own.path.mkdir(parents=True, exist_ok=True)
            own.delete(own.eval)
            results = self.evaluation.run(model, own.eval, "curve", fingerprint)
            own.checksums.record(own.eval)
        (gate,) = results.gates.values()
        return gate, [row["scores"][gate.score_key] for row in read_jsonl(own.eval / "predictions.jsonl")]
