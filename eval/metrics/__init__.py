"""Metrics: each turns what a model did with one example into one score."""

from eval.metrics.definition import Metric, Outcome, Score, Unfit, metric

__all__ = ["Metric", "Outcome", "Score", "Unfit", "metric"]
