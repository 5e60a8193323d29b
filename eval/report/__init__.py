"""Showing a verdict: in the terminal, and as one HTML page."""
