"""Metrics, their intervals, the gates that judge them, and the report."""
