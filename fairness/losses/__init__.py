"""The fairness terms that are added to the training loss."""
