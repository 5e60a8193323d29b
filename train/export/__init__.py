"""Exports, each loaded again and compared with the trained model before it appears."""
