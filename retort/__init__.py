"""What Retort's stages share: config, examples, encoding, models, the packed forward pass and the run folder."""

__version__ = "0.1.0"
