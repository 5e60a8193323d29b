"""Files, the sources of data, and the console."""
