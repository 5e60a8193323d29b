"""The config: its schema, and composing one from recipes and overrides."""
