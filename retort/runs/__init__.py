"""The run folder: its stages, identity, checksums and history, and tracking it in W&B."""
