"""The whole pipeline, the trainer and its checkpoints."""
