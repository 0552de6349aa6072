"""Sparse LU factorization of structurally symmetric matrices."""

from typing import Literal, Protocol

from scipy.sparse import csc_array, csr_array
from scipy.sparse.linalg import splu
from sksparse.umfpack import umf_factor

from insonify_sims.problem import Array


class Factorization(Protocol):
    def solve(self, rhs: Array, /, *, trans: Literal["N", "H"] = "N") -> Array: ...


def factorize_matrix(matrix: csr_array | csc_array, dimension: int = 2) -> Factorization:
    """Choose the solver by mesh dimension: SuperLU is 2x faster in 2-D, and UMFPACK 5x in 3-D."""
    matrix = matrix.tocsc()
    if dimension == 3:
        matrix.indices = matrix.indices.astype(int)
        matrix.indptr = matrix.indptr.astype(int)
        return umf_factor(matrix, strategy="symmetric", ordering_method="metis", ir_steps=0)
    return splu(
        matrix,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.001,
        relax=1,
        panel_size=1,
        options={"SymmetricMode": True},
    )
