"""Showing a figure once: in a window, or in a notebook."""

import matplotlib
from matplotlib.figure import Figure

NOTEBOOK_BACKENDS = ("inline", "ipympl", "widget")


def show_figure(figure: Figure) -> None:
    """Show a pyplot figure that the caller also returns to the user."""
    from matplotlib import pyplot

    if not any(name in matplotlib.get_backend() for name in NOTEBOOK_BACKENDS):
        pyplot.show()
        return

    # A notebook displays a cell's value, and then every figure that is still open.
    def close_when_displayed(**_: object) -> dict[str, object]:
        pyplot.close(figure)
        return {}

    figure._repr_mimebundle_ = close_when_displayed  # type: ignore[attr-defined]
