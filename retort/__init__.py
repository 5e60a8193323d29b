"""Retort: from a data file to a tuned, gated language model. docs/python.md is the manual for these names."""

from retort.api import Run, compare, evaluate, load_run, train
from retort.errors import InputError, RetortError, RunError

__all__ = ["InputError", "RetortError", "Run", "RunError", "compare", "evaluate", "load_run", "train"]
__version__ = "0.1.0"
