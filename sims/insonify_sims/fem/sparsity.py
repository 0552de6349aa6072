"""Index the entries of a matrix that is reassembled with a fixed sparsity pattern."""

import numpy as np
from dolfinx import la
from scipy.sparse import csr_matrix


def number_entries(matrix: la.MatrixCSR) -> csr_matrix:
    """Return a copy in which each stored entry holds 1 + its index in `matrix.data`.

    Slicing the copy once gives the indices that gather a submatrix after every assembly.
    """
    numbered = matrix.to_scipy().copy()
    numbered.data[...] = 1 + np.arange(numbered.data.size).reshape(numbered.data.shape)
    return numbered.tocsr()
