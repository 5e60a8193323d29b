"""Finding private data, and putting stand-ins in its place. docs/privacy.md describes what is found."""
