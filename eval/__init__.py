"""Metrics, their intervals, and the gates that judge them."""
