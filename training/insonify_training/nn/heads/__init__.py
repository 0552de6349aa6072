"""Output distributions that turn features into a denoised estimate."""
