"""The first stage of an encoder, which turns y in physical units into scaled features."""
