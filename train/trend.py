"""What a run's validation curve shows: that it was still improving at its end, or that it overfitted early."""

from dataclasses import dataclass
from statistics import fmean

from retort.runs.history import LOSS, RECENT_STEPS, History

LAST_PART = 0.6  # the schedule flattens the very end of any curve, so the fall is measured from this share of the run
EARLY = 0.4  # of the planned updates
CLEAR_SHARE, CLEAR_CHANGE = 0.05, 0.02  # a clear change is at least both


@dataclass(frozen=True)
class Trend:
    is_improving: bool
    overfitted: bool
    text: str
    epochs: float  # that were planned

    @staticmethod
    def of(history: History, planned: int) -> "Trend | None":
        """Returns None where the curve shows neither."""
        if not (best := history.best) or history.keeps_last:
            return None
        key, last = history.criterion, history.validated[-1]
        key = key if last[key] < 0.5 else LOSS  # an error near 1 hardly moves while the model learns
        name, epochs = key.replace("_", " "), last["epoch"] * planned / last["step"]
        earlier = [row for row in history.validated if row["step"] <= LAST_PART * planned]
        if best is last and earlier and _is_clearly_above(earlier[-1][key], last[key]):
            fall = f"fell from {earlier[-1][key]:.3f} at step {earlier[-1]['step']:,} to {last[key]:.3f}"
            return Trend(True, False, f"It was still improving at its end: the {name} {fall}.", epochs)
        then, now = (fmean(row["loss"] for row in history.rows[:end][-RECENT_STEPS:]) for end in (best["step"], None))
        if best["step"] <= EARLY * planned and now < then and _is_clearly_above(last[LOSS], best[LOSS]):
            rise = (
                f"the validation loss then rose from {best[LOSS]:.3f} to {last[LOSS]:.3f} while the training loss fell"
            )
            return Trend(
                False, True, f"It overfitted early: step {best['step']:,} of {planned:,} was best, and {rise}.", epochs
            )
        return None

    def __str__(self) -> str:
        return self.text


def _is_clearly_above(higher: float, lower: float) -> bool:
    return higher - lower >= max(CLEAR_SHARE * lower, CLEAR_CHANGE)
