"""Networks that run for each sample and step."""
