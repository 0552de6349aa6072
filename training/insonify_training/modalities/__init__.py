"""Networks, masks and detectors that are specific to one kind of measurement."""
