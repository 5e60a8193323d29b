"""Weights on a device: resolving a base model, and loading it with what a run saved."""
