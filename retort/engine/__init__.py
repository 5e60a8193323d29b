"""Token ids in; log-probabilities, samples and gradients out."""
