"""From the files users have to train, validation and test examples."""
