"""The Helmholtz equation outside rigid bodies, solved for all frequencies on one mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import create_mesh
from mpi4py import MPI

from insonify_sims.finite_elements import compile_unbound_form
from insonify_sims.frequency_sweep import SparseMatrix, sweep
from insonify_sims.problem import Array
from insonify_sims.problems.scattering.ellipse import Ellipse
from insonify_sims.problems.scattering.meshing import Mesh, build_mesh
from insonify_sims.problems.scattering.radiation import RadiationIntegral
from insonify_sims.problems.scattering.settings import Settings

DEGREE = 4
SWEEP_TOLERANCE = 3e-3

GEOMETRY_ELEMENT = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
STRETCH_ELEMENT = basix.ufl.element("Lagrange", "triangle", 1, shape=(2,))
# The Gauss-Lobatto nodes of each edge are also the quadrature points of the boundary integral.
PRESSURE_ELEMENT = basix.ufl.element(
    "Lagrange", "triangle", DEGREE, basix.LagrangeVariant.gll_warped
)


class AssembledSystem(NamedTuple):
    stiffness: SparseMatrix
    mass: SparseMatrix
    boundary_dofs: Array
    """The degrees of freedom on the scatterers' boundary."""
    boundary_points: Array
    """Their positions, as x + i y."""
    boundary_normals: Array
    """Their normals into the fluid, multiplied by the quadrature weights."""


class Solver:
    """Reuses the compiled forms and the radiation table. Each solve has its own mesh."""

    def __init__(self, settings: Settings) -> None:
        array = settings.sensor_array
        self.wavenumbers = np.array(array.wavenumbers)
        self.sensors = array.complex_positions
        self.direction = complex(*array.direction)
        self.radiation = RadiationIntegral(self.sensors, self.wavenumbers, settings.size)

        domain = ufl.Mesh(GEOMETRY_ELEMENT)
        space = ufl.FunctionSpace(domain, PRESSURE_ELEMENT)
        p, q = ufl.TrialFunction(space), ufl.TestFunction(space)
        n = ufl.FacetNormal(domain)
        self.stretch = ufl.Coefficient(ufl.FunctionSpace(domain, STRETCH_ELEMENT))
        jacobian = ufl.Identity(2) + 1j * ufl.grad(self.stretch)
        determinant = ufl.det(jacobian)
        inverse = ufl.inv(jacobian)
        outside_pml = ufl.conditional(ufl.real(ufl.dot(self.stretch, self.stretch)) > 1e-24, 0, 1)
        dx, ds = ufl.dx(degree=2 * DEGREE), ufl.ds(degree=2 * DEGREE)
        stiffness = ufl.inner(determinant * inverse * inverse.T * ufl.grad(p), ufl.grad(q)) * dx
        mass = ufl.inner(determinant * p, q) * dx
        normals = ufl.inner(-outside_pml * (n[0] + 1j * n[1]), q) * ds
        self.stiffness_form = compile_unbound_form(stiffness, np.complex128)
        self.mass_form = compile_unbound_form(mass, np.complex128)
        self.normal_form = compile_unbound_form(normals, np.complex128)

    def compute_scattered_pressure(self, ellipses: Sequence[Ellipse], refinement: float) -> Array:
        """Return the scattered pressure [frequency, sensor] for a plane wave of amplitude 1."""
        k = self.wavenumbers
        system = self._assemble_system(build_mesh(ellipses, self.sensors, k, refinement))
        incident = np.exp(1j * np.outer((system.boundary_points / self.direction).real, k))
        # On a rigid boundary, the scattered wave cancels the incident wave's normal derivative.
        normal_components = (system.boundary_normals / self.direction).real
        loads = np.zeros((system.mass.shape[0], len(k)), complex)
        loads[system.boundary_dofs] = 1j * np.outer(normal_components, k) * incident
        result = sweep(system.stiffness, system.mass, k, loads, SWEEP_TOLERANCE / refinement**4)
        total_pressure = result.solutions[system.boundary_dofs] + incident
        return self.radiation(system.boundary_points, system.boundary_normals, total_pressure)

    def _assemble_system(self, mesh: Mesh) -> AssembledSystem:
        nodes = np.column_stack([mesh.nodes.real, mesh.nodes.imag])
        domain = create_mesh(MPI.COMM_SELF, mesh.cells, ufl.Mesh(GEOMETRY_ELEMENT), nodes)
        space = fem.functionspace(domain, PRESSURE_ELEMENT)
        stretch = fem.Function(fem.functionspace(domain, STRETCH_ELEMENT), dtype=np.complex128)
        cell_vertices = domain.geometry.input_global_indices[domain.geometry.dofmaps[0][:, :3]]
        cell_stretch = mesh.stretch[cell_vertices]
        stretch.x.array.reshape(-1, 2)[stretch.function_space.dofmap.list] = np.stack(
            [cell_stretch.real, cell_stretch.imag], axis=-1
        )

        def bind_form(form: fem.forms.CompiledForm, rank: int) -> fem.Form:
            return fem.create_form(form, [space] * rank, domain, {}, {self.stretch: stretch}, {})

        normals = fem.assemble_vector(bind_form(self.normal_form, 1)).array
        boundary_dofs = np.flatnonzero(np.abs(normals) > 1e-10 * np.abs(normals).max())
        return AssembledSystem(
            stiffness=fem.assemble_matrix(bind_form(self.stiffness_form, 2)).to_scipy().copy(),
            mass=fem.assemble_matrix(bind_form(self.mass_form, 2)).to_scipy().copy(),
            boundary_dofs=boundary_dofs,
            boundary_points=space.tabulate_dof_coordinates()[boundary_dofs] @ [1, 1j, 0],
            boundary_normals=normals[boundary_dofs],
        )
