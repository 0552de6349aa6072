"""What is specific to one kind of measurement: preprocessing, derived outputs and figures.

Other layers call `registry.get_handler(description)`, and never branch on the modality.
`--help` imports `options` from this package, so this module imports nothing.
"""
