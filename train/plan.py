"""What a run is about to do."""

from retort.config import Config
from retort.console import say
from train.steps import Steps


def show_plan(config: Config, steps: Steps, trained: int, total: int) -> None:
    method, train = config.method, config.train
    adapter = "" if method.name == "full" else f", rank {method.rank}"
    say("model", f"{config.model.name}, {total:,} parameters")
    say("method", f"{method.name}{adapter}: {trained:,} trainable parameters ({trained / total:.2%})")
    epochs = f"{len(steps) / steps.per_epoch:.3g} epoch" + "s" * (len(steps) != steps.per_epoch)
    say("plan", f"{len(steps):,} updates of {train.batch_size} examples ({epochs}), rate {train.learning_rate:g}")
