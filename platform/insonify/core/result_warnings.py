"""The Python warning for a result that may mislead."""

import warnings
from pathlib import Path


class PosteriorWarning(UserWarning):
    """The `warning` of a posterior or of a classical estimate."""


def emit_warning(message: str) -> None:
    """Warn at the first line outside this package, unless the message is empty."""
    if message:
        package = f"{Path(__file__).parents[1]}/"
        warnings.warn(message, PosteriorWarning, stacklevel=2, skip_file_prefixes=(package,))
