"""Views and symmetries, which index y as a table of rows and columns."""

from dataclasses import dataclass

import numpy as np

from insonify_sims.problem.quantity import Array

FULL_VIEW = "full"


@dataclass(frozen=True)
class Mirror:
    """A reflection symmetry of the prior and the physics, used for data augmentation.

    A pair (x, y) stays valid when `x_axis` is flipped and the columns of y are permuted.
    """

    x_axis: int = -1
    """The axis of x that is flipped."""
    y_columns: tuple[int, ...] = ()
    """The permutation of the columns of y's table. If empty, they are reversed."""


@dataclass(frozen=True)
class View:
    """A subset of the rows and columns of y's table, on which a model can be trained alone."""

    rows: tuple[int, ...]
    """The indices of the selected rows."""
    columns: tuple[int, ...]
    """The indices of the selected columns."""
    shape: tuple[int, ...]
    """The shape of one measurement of this view."""

    def crop(self, batch: Array) -> Array:
        """Select this view from full measurements [batch, row, ...]; return [batch, *shape]."""
        table = batch.reshape(*batch.shape[:2], -1)
        return table[:, *np.ix_(self.rows, self.columns)].reshape(-1, *self.shape)
