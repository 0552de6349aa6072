"""`tune`: hyperparameter search for a model's samplers or its training."""
