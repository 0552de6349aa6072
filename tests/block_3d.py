"""A probe on a 3-D block, by plain finite elements: the reference for `loading=probe`.

Lengths are in mm. x runs to the right from the probe's center, y across the image's plane, and z
down. The block is symmetric in y, and bonded to its base.
"""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import RectBivariateSpline
from scipy.sparse import csc_array
from sksparse.cholmod import cho_solve

from insonify_sims.finite_elements import compile_form, start_dolfinx

POISSON = 0.495
GROWTH = 1.5


@dataclass(frozen=True)
class Block:
    size: tuple[float, float, float] = (100.0, 70.0, 70.0)
    contact: tuple[float, float] = (45.6, 14.4)
    is_confined: bool = False
    """Whether its sides slide along walls. Otherwise they are free."""
    is_sticking: bool = False
    tilt: float = 0.0
    """How much farther the probe moves at x = 20 mm than at its center, as a fraction."""
    cell_size: float = 1.2
    """Under the probe, down to 42 mm."""

    def compute_displacement(self, compute_modulus):
        """Return splines (z, x) of the (downward, rightward) motion relative to the probe.

        The probe moves down by 1. `compute_modulus(x, y, z)` takes arrays.
        """
        start_dolfinx()
        import ufl
        from dolfinx import fem, mesh
        from mpi4py import MPI

        half_x = self._grade_nodes(self.contact[0] / 2, self.size[0] / 2)
        axes = [
            np.append(-half_x[:0:-1], half_x),
            self._grade_nodes(self.contact[1] / 2, self.size[1] / 2, max_count=5),
            self._grade_nodes(42, self.size[2]),
        ]
        counts = [len(axis) - 1 for axis in axes]
        domain = mesh.create_box(
            MPI.COMM_SELF, [(0, 0, 0), counts], counts, mesh.CellType.hexahedron
        )
        for axis, nodes in enumerate(axes):
            domain.geometry.x[:, axis] = nodes[np.rint(domain.geometry.x[:, axis]).astype(int)]
        space = fem.functionspace(domain, ("Lagrange", 1, (3,)))
        modulus = fem.Function(fem.functionspace(domain, ("DG", 0)))
        centers = modulus.function_space.tabulate_dof_coordinates()
        offsets = (np.array([*np.ndindex(2, 2, 2)]) - 0.5) * self.cell_size / 2
        samples = [compute_modulus(*(centers + offset).T) for offset in offsets]
        modulus.x.array[:] = np.exp(np.log(samples).mean(axis=0))
        u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
        shear = ufl.inner(ufl.dev(ufl.sym(ufl.grad(u))), ufl.grad(v)) / (1 + POISSON)
        bulk = ufl.div(u) * ufl.div(v) / (3 - 6 * POISSON)
        form = modulus * shear * ufl.dx(degree=2) + modulus * bulk * ufl.dx(degree=0)
        matrix = fem.assemble_matrix(compile_form(form)).to_scipy().tocsr()

        x, y, z = space.tabulate_dof_coordinates().T.round(6)
        is_touched = (z == 0) & (abs(x) <= self.contact[0] / 2) & (y <= self.contact[1] / 2)
        is_fixed = np.column_stack([abs(x) == x.max(), y == y.max(), z < 0]) & self.is_confined
        is_fixed[y == 0, 1] = is_fixed[is_touched, 2] = is_fixed[z == z.max()] = True
        is_fixed[is_touched] |= self.is_sticking
        slope = self.tilt / 20
        values = np.zeros((len(x), 3))
        values[is_touched, 2] = 1 + slope * x[is_touched]
        is_free = ~is_fixed.ravel()
        load = -(matrix @ values.ravel())[is_free]
        values.ravel()[is_free] = cho_solve(csc_array(matrix[is_free][:, is_free]), load)

        order = np.lexsort((x, z, y))[: len(axes[0]) * len(axes[2])]
        relative = values[:, 2] - 1 - slope * x, values[:, 0] + slope * z
        return [
            RectBivariateSpline(axes[2], axes[0], field[order].reshape(len(axes[2]), -1))
            for field in relative
        ]

    def _grade_nodes(self, fine_length, length, max_count=100):
        """Return nodes that are even up to `fine_length`, and then ever farther apart."""
        fine = np.linspace(0, fine_length, 1 + min(max_count, round(fine_length / self.cell_size)))
        count = np.log1p((length - fine_length) / fine[1] * (GROWTH - 1)) / np.log(GROWTH)
        steps = np.cumsum(GROWTH ** np.arange(max(1, round(count))))
        return np.append(fine, fine_length + (length - fine_length) * steps / steps[-1])
