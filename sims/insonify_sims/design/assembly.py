"""Assemble terms into sparse matrices and derivatives, on Lagrange elements of one degree.

A state vector concatenates the fields, each with one entry for every scalar degree of freedom
(dof) of the whole mesh, and ends with the single entry of the constant field. A field is unknown
only in its own subdomain, and zero elsewhere.
"""

from collections.abc import Iterable

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import create_mesh
from mpi4py import MPI
from scipy.sparse import coo_array, csr_array

from insonify_sims.design.forms import (
    CONSTANT_COUNT,
    SUBDOMAIN_ID,
    Derivative,
    compile_form,
    create_ufl_element,
)
from insonify_sims.design.mesh import Mesh
from insonify_sims.design.terms import CONSTANT_FIELD, Term
from insonify_sims.problem import Array


class Assembler:
    """Holds the dolfinx mesh, spaces and coefficients. Arrays use the numbering of `mesh`."""

    def __init__(self, mesh: Mesh, degree: int) -> None:
        self.mesh = mesh
        self.degree = degree
        geometry = ufl.Mesh(create_ufl_element(mesh.dimension, 2, vector=True))
        self._domain = create_mesh(MPI.COMM_SELF, mesh.cells, geometry, mesh.nodes)
        topology = self._domain.topology
        self._dolfinx_cells = np.argsort(topology.original_cell_index).astype(np.int32)
        topology.create_connectivity(mesh.dimension - 1, mesh.dimension)

        self.scalar_space = self._create_space(degree)
        self.vector_space = self._create_space(degree, vector=True)
        self.cell_dofs = self._get_cell_dofs(self.scalar_space)
        self.dof_count = int(self.cell_dofs.max()) + 1
        self.state_size = CONSTANT_FIELD * self.dof_count + 1
        self._vector_to_scalar_dofs = np.empty(self.dof_count, int)
        self._vector_to_scalar_dofs[self._get_cell_dofs(self.vector_space)] = self.cell_dofs

        self.stiffness = fem.Function(self._create_space(1))
        self._unit_stiffness = fem.Function(self._create_space(1))
        self._unit_stiffness.x.array[:] = 1
        self.normal = fem.Function(self.vector_space)
        self.curvature = fem.Function(self.scalar_space)
        self.pml_stretch = fem.Function(self._create_space(1, vector=True), dtype=np.complex128)
        self._velocity_space = self._create_space(2, vector=True)

    def get_entity_dofs(self, dimension: int, mask: Array) -> Array:
        """Return the scalar dofs of the masked entities, [entity, dof]."""
        local_dofs = self.mesh.create_element(self.degree).entity_closure_dofs[dimension]
        return self.cell_dofs[:, local_dofs][mask]

    def get_state_indices(self, field: int, vector: bool = False) -> Array:
        """Return the index in the state of each dof of a scalar field, or of the displacement."""
        if vector:
            offsets = self.dof_count * np.arange(self.mesh.dimension)
            return (self._vector_to_scalar_dofs[:, None] + offsets).ravel()
        if field == CONSTANT_FIELD:
            return np.full(self.dof_count, self.state_size - 1)
        return field * self.dof_count + np.arange(self.dof_count)

    def set_coordinates(self, nodes: Array) -> None:
        geometry = self._domain.geometry
        geometry.x[:, : self.mesh.dimension] = nodes[geometry.input_global_indices]

    def set_nodal_values(self, function: fem.Function, values: Array) -> None:
        """Assign `values`, [node] or [node, component], to a function of degree 1 or 2."""
        space = function.function_space
        dofs = self._get_cell_dofs(space)
        cell_values = values.reshape(len(values), -1)[self.mesh.cells[:, : dofs.shape[1]]]
        function.x.array.reshape(-1, space.dofmap.bs)[dofs] = cell_values

    def evaluate_field(self, state: Array, field: int, cell_mask: Array) -> Array:
        """Return a field's values at the nodes of the masked cells, and NaN elsewhere: [node]."""
        points = self.mesh.create_element(2).points
        basis = self.mesh.create_element(self.degree).tabulate(0, points)[0, :, :, 0]
        coefficients = state[self.get_state_indices(field)][self.cell_dofs[cell_mask]]
        values = np.full(len(self.mesh.nodes), np.nan, complex)
        values[self.mesh.cells[cell_mask]] = coefficients @ basis.T
        return values

    def assemble_matrix(self, terms: Iterable[Term]) -> csr_array:
        """Return the sum of the terms, [state, state]."""
        block_cache = {}
        values, rows, columns = [], [], []
        for term in terms:
            is_vector = term.form == "elasticity"
            key = (term.form, term.mask.tobytes(), term.constants, term.is_controlled)
            if key not in block_cache:
                space = self.vector_space if is_vector else self.scalar_space
                form = self._bind_form(term, None, [space, space])
                block_cache[key] = fem.assemble_matrix(form).to_scipy().tocoo()
            block = block_cache[key]
            values.append(term.factor * block.data)
            rows.append(self.get_state_indices(term.test_field, is_vector)[block.row])
            columns.append(self.get_state_indices(term.trial_field, is_vector)[block.col])
        indices = (np.concatenate(rows), np.concatenate(columns))
        shape = (self.state_size, self.state_size)
        return coo_array((np.concatenate(values), indices), shape).tocsr()

    def assemble_derivative(
        self, terms: Iterable[Term], derivative: Derivative, left: Array, right: Array
    ) -> Array:
        """Differentiate Re(left . assemble_matrix(terms) right). Returns [node, component]."""
        space = self.stiffness.function_space if derivative == "stiffness" else self._velocity_space
        gradient = np.zeros(space.dofmap.index_map.size_local * space.dofmap.bs)
        for term in terms:
            is_vector = term.form == "elasticity"
            state_space = self.vector_space if is_vector else self.scalar_space
            u = fem.Function(state_space)
            w = fem.Function(state_space)
            form = self._bind_form(term, derivative, [space], u=u, w=w)
            u_values = right[self.get_state_indices(term.trial_field, is_vector)]
            w_values = left[self.get_state_indices(term.test_field, is_vector)]
            # The form is real, and Re(w u) = Re(conj w) Re(u) + Im(conj w) Im(u).
            w_values = np.conj(term.factor * w_values)
            for get_part in (np.real, np.imag):
                if get_part(w_values).any() and get_part(u_values).any():
                    u.x.array[:] = get_part(u_values)
                    w.x.array[:] = get_part(w_values)
                    fem.assemble_vector(gradient, form)
        return self._get_nodal_values(space, gradient)

    def _create_space(self, degree: int, vector: bool = False) -> fem.FunctionSpace:
        element = create_ufl_element(self.mesh.dimension, degree, vector)
        return fem.functionspace(self._domain, element)

    def _get_cell_dofs(self, space: fem.FunctionSpace) -> Array:
        """Return [cell, local dof]."""
        return space.dofmap.list[self._dolfinx_cells]

    def _get_nodal_values(self, space: fem.FunctionSpace, dof_values: Array) -> Array:
        """Invert `set_nodal_values`. Returns [node, component]."""
        dofs = self._get_cell_dofs(space)
        block_size = space.dofmap.bs
        values = np.zeros((len(self.mesh.nodes), block_size))
        values[self.mesh.cells[:, : dofs.shape[1]]] = dof_values.reshape(-1, block_size)[dofs]
        return values

    def _build_subdomains(self, mask: Array) -> dict[fem.IntegralType, list[tuple[int, Array]]]:
        """Convert a cell mask or a facet mask to dolfinx's integration domains."""
        cells, *facets = np.nonzero(mask)
        entities = np.column_stack([self._dolfinx_cells[cells], *facets]).astype(np.int32)
        integral_type = fem.IntegralType.exterior_facet if facets else fem.IntegralType.cell
        return {integral_type: [(SUBDOMAIN_ID, entities.ravel())]}

    def _bind_form(
        self,
        term: Term,
        derivative: Derivative | None,
        spaces: list[fem.FunctionSpace],
        **functions: fem.Function,
    ) -> fem.Form:
        unbound = compile_form(term.form, self.mesh.dimension, self.degree, derivative)
        functions |= {
            "pml_stretch": self.pml_stretch,
            "normal": self.normal,
            "curvature": self.curvature,
            "stiffness": self.stiffness if term.is_controlled else self._unit_stiffness,
        }
        constants = np.zeros(CONSTANT_COUNT)
        constants[: len(term.constants)] = term.constants
        return fem.create_form(
            unbound.form,
            spaces,
            self._domain,
            self._build_subdomains(term.mask),
            {unbound.coefficients[name]: function for name, function in functions.items()},
            {unbound.constants: fem.Constant(self._domain, constants)},
        )
