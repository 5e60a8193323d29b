"""Examples in, Predictions out: from local weights, a GGUF file or a server, with a cache."""
