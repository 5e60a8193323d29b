"""Choosing a cascade's threshold with a guarantee, and telling when that guarantee has lapsed."""
