"""The commands beside training, such as `retort chat`."""
