"""Compression of the specimen in incompressible plane stress, on a mesh fitted to the disc."""

import threading
from abc import ABC, abstractmethod

import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.fem import petsc
from mpi4py import MPI
from petsc4py import PETSc
from scipy.sparse import csc_array
from sksparse.cholmod import CholeskyFactor

from insonify_sims.fem.sparsity import number_entries
from insonify_sims.finite_elements import compile_form
from insonify_sims.problem import Array
from insonify_sims.problems.inclusion.mesh_mapping import BOUNDARY_RING, DISC_RING, MeshMapping
from insonify_sims.problems.inclusion.reference_mesh import ReferenceMesh
from insonify_sims.problems.inclusion.settings import Settings

DEGREE = 3


class Solver(ABC):
    """Reuses the mesh, the compiled form and the symbolic factorization across solves."""

    def __init__(self, settings: Settings, comm: MPI.Intracomm) -> None:
        self.settings = settings
        self.lock = threading.Lock()
        self.pixel_centers = settings.x_quantity.pixel_centres().reshape(2, -1)
        self.reference_mesh = ReferenceMesh(settings.refinement, DEGREE, comm)
        self.space = fem.functionspace(self.reference_mesh.mesh, self.reference_mesh.element)
        self.form = compile_form(self._build_stiffness_form())
        self.free_dofs, self.prescribed_values = self._build_boundary_conditions()

    def compute_displacement(self, center: Array) -> Array:
        """Return the upward displacement at the pixel centers [rows, columns], in cm."""
        mapping = MeshMapping(center, self.settings.radius, self.settings.size)
        with self.lock:
            self.reference_mesh.move_nodes(mapping.to_physical(self.reference_mesh.nodes))
            u = self._solve_system()
        points = mapping.to_reference(self.pixel_centers)
        vertical = self.reference_mesh.evaluate_field(self.space, u[1::2], points)
        return vertical.reshape(self.settings.pixels, self.settings.pixels)

    @abstractmethod
    def _solve_system(self) -> Array:
        """Assemble on the current geometry, and return the displacement at this rank's DOFs."""

    def _build_stiffness_form(self) -> ufl.Form:
        mu = fem.Function(fem.functionspace(self.reference_mesh.mesh, ("DG", 0)))
        in_disc = np.abs(self.reference_mesh.centroids).max(axis=0) < DISC_RING
        mu.x.array[mu.function_space.dofmap.list[:, 0]] = np.where(
            in_disc, self.settings.inclusion_modulus, self.settings.background_modulus
        )
        u, v = ufl.TrialFunction(self.space), ufl.TestFunction(self.space)
        # An incompressible sheet in plane stress has lambda = 2 mu.
        stress = 2 * mu * (ufl.sym(ufl.grad(u)) + ufl.div(u) * ufl.Identity(2))
        return ufl.inner(stress, ufl.grad(v)) * ufl.dx(degree=2 * DEGREE - 2)

    def _build_boundary_conditions(self) -> tuple[Array, Array]:
        """Return the free DOFs, and a displacement vector that is nonzero only on the top edge."""
        node_x, node_y, _ = self.space.tabulate_dof_coordinates().T
        on_top = np.isclose(node_y, BOUNDARY_RING)
        on_bottom = np.isclose(node_y, -BOUNDARY_RING)
        at_bottom_left = on_bottom & np.isclose(node_x, -BOUNDARY_RING)
        is_fixed = np.stack([at_bottom_left, on_top | on_bottom], axis=1)
        prescribed_values = np.zeros(is_fixed.shape)
        prescribed_values[on_top, 1] = -self.settings.compression
        return np.flatnonzero(~is_fixed), prescribed_values.ravel()


class CholmodSolver(Solver):
    """A serial solver, which is faster than MUMPS on the coarsest mesh."""

    def __init__(self, settings: Settings, comm: MPI.Intracomm) -> None:
        super().__init__(settings, comm)
        self.matrix = fem.assemble_matrix(self.form)
        free_rows = number_entries(self.matrix)[self.free_dofs]
        self.free_block = csc_array(free_rows[:, self.free_dofs])
        self.free_block.sort_indices()
        self.free_entry_indices = self.free_block.data.astype(int) - 1
        self.coupling_block = free_rows[:, np.flatnonzero(self.prescribed_values)]
        self.coupling_entry_indices = self.coupling_block.data.astype(int) - 1
        self.factor = CholeskyFactor(self.free_block)

    def _solve_system(self) -> Array:
        self.matrix.data[:] = 0
        fem.assemble_matrix(self.matrix, self.form)
        self.free_block.data[:] = self.matrix.data[self.free_entry_indices]
        self.coupling_block.data[:] = self.matrix.data[self.coupling_entry_indices]

        self.factor.factorize(self.free_block)
        u = self.prescribed_values.copy()
        u[self.free_dofs] = self.factor.solve(-(self.coupling_block @ u[u != 0]))
        return u


class MumpsSolver(Solver):
    """A parallel solver: each rank assembles its partition, and MUMPS factorizes across ranks."""

    def __init__(self, settings: Settings, comm: MPI.Intracomm) -> None:
        super().__init__(settings, comm)
        boundary_values = fem.Function(self.space)
        boundary_values.x.array[:] = self.prescribed_values
        all_dofs = np.arange(len(self.prescribed_values), dtype=np.int32)
        fixed_dofs = np.setdiff1d(all_dofs, self.free_dofs)
        # A pair of DOF lists maps the space onto itself, and constrains single components.
        self.bcs = [fem.dirichletbc(boundary_values, [fixed_dofs, fixed_dofs], self.space)]
        self.u = fem.Function(self.space)
        self.load = fem.Function(self.space)
        self.matrix = petsc.create_matrix(self.form)
        self.matrix.setOption(PETSc.Mat.Option.SPD, True)
        self.ksp = PETSc.KSP().create(self.matrix.getComm())
        self.ksp.setOperators(self.matrix)
        self.ksp.setType("preonly")
        self.ksp.setErrorIfNotConverged(True)
        self.ksp.getPC().setType("cholesky")
        self.ksp.getPC().setFactorSolverType("mumps")

    def _solve_system(self) -> Array:
        self.matrix.zeroEntries()
        petsc.assemble_matrix(self.matrix, self.form, bcs=self.bcs).assemble()
        load = self.load.x
        load.array[:] = 0
        fem.apply_lifting(load.array, [self.form], [self.bcs])
        load.scatter_reverse(la.InsertMode.add)
        self.bcs[0].set(load.array)
        self.ksp.solve(load.petsc_vec, self.u.x.petsc_vec)
        self.u.x.scatter_forward()
        return self.u.x.array.copy()
