"""Whether tuning has moved a model towards the chosen answer of a pair."""

from eval.metrics.definition import Outcome, Unfit, metric


@metric(binary=True, needs="pair", setup=lambda _, config: config.dpo.length_normalized)
def reward_accuracy(outcome: Outcome, length_normalized: bool) -> bool:
    """Compares DPO's rewards. The answers' own probabilities would mostly say which is shorter."""
    if not outcome.example.rejected:
        raise Unfit("has no rejected answer")
    if not outcome.pair or not outcome.bases_pair:  # the trial before training
        return True
    gains = (ours - theirs for ours, theirs in zip(outcome.pair, outcome.bases_pair, strict=True))
    chosen, rejected = (gain.mean() if length_normalized else gain.sum() for gain in gains)
    return bool(chosen > rejected)
