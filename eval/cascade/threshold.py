"""Learn-then-Test (Angelopoulos et al., 2021): keeping the most rows at a risk shown to be within a margin."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

MISS = 0.05  # the chance that the guarantee fails
# From strict to lax, and fixed without the rows. Even steps in log-odds suit confidences that crowd near 1.
_LOG_ODDS = np.concatenate([np.arange(120, -60, -1) / 10, np.arange(-6, -40, -0.5)])  # long answers lie far down
THRESHOLDS = [*(float(f"{each:.7g}") for each in special.expit(_LOG_ODDS)), 0.0]


def rows_needed(margin: float) -> int:
    """Returns the fewest rows that can show a risk within the margin, which takes no loss among them."""
    return math.ceil(math.log(MISS) / math.log1p(-margin))


def learn_then_test(confidences: NDArray[np.float64], is_wrong: NDArray[np.bool_], margin: float) -> float | None:
    """Returns None if no threshold that keeps a row can be shown to be safe. A confidence of NaN is never kept.

    The tests go in a fixed order and end at the first that fails, so they need no correction for their number.
    """
    chosen, kept = None, 0
    for threshold in THRESHOLDS:
        losses = np.count_nonzero(is_wrong & (confidences >= threshold))
        if special.bdtr(losses, len(confidences), margin) > MISS:
            break
        # Going lower for no further row would only trust prompts that are stranger than any seen.
        if (count := int(np.count_nonzero(confidences >= threshold))) > kept:
            chosen, kept = threshold, count
    return chosen
