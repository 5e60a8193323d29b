"""Several devices: starting a rank for each, their process group, and signals."""
