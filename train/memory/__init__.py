"""Fitting a training run into a device's memory: the forecast, and the autotuner."""
