"""Extend interface displacements to the mesh by linear elasticity, stiffest in the worst cells."""

import numpy as np

from insonify_sims.design.assembly import Assembler
from insonify_sims.design.factorization import factorize_matrix
from insonify_sims.design.interface import Interface
from insonify_sims.design.terms import Term
from insonify_sims.problem import Array


class MeshMotion:
    """The linear extension operator. Call `set_reference_configuration` before applying it."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._assembler = assembler = Assembler(interface.mesh, degree=2)
        node_dofs = np.empty(len(interface.mesh.nodes), int)
        node_dofs[interface.mesh.cells] = assembler.cell_dofs
        state_indices = np.column_stack(
            [assembler.get_state_indices(axis)[node_dofs] for axis in range(2)]
        )
        self._interface_indices = state_indices[interface.moving_nodes].ravel()
        self._interior_indices = state_indices[interface.interior_mask].ravel()

    def set_reference_configuration(self, nodes: Array) -> None:
        """Assemble and factorize the elasticity problem with `nodes` as the undeformed mesh."""
        mesh, assembler = self._interface.mesh, self._assembler
        cell_sizes = abs(mesh.compute_jacobians(nodes)).mean(axis=1)
        qualities = self._interface.compute_cell_qualities(nodes)
        cell_stiffness = cell_sizes.mean() / cell_sizes / qualities
        stiffness = np.zeros(len(nodes))
        np.maximum.at(stiffness, mesh.cell_vertices, cell_stiffness[:, None])
        assembler.set_coordinates(nodes)
        assembler.set_nodal_values(assembler.stiffness, stiffness)
        all_cells = np.ones(len(mesh.cells), bool)
        term = Term("elasticity", all_cells, constants=(1, 0), is_controlled=True)
        interior_rows = assembler.assemble_matrix([term])[self._interior_indices]
        self._factorization = factorize_matrix(interior_rows[:, self._interior_indices])
        self._coupling = -interior_rows[:, self._interface_indices]

    def extend_displacement(self, step: Array) -> Array:
        """Map a displacement [moving node, axis] to that of the whole mesh, [node, axis]."""
        interface = self._interface
        displacement = np.zeros_like(interface.mesh.nodes)
        displacement[interface.moving_nodes] = step
        interior_displacement = self._factorization.solve(self._coupling @ step.ravel())
        displacement[interface.interior_mask] = interior_displacement.reshape(-1, 2)
        return displacement

    def pull_back_gradient(self, gradient: Array) -> Array:
        """Apply the transpose of `extend_displacement`."""
        interface = self._interface
        adjoint = self._factorization.solve(gradient[interface.interior_mask].ravel())
        return gradient[interface.moving_nodes] + (adjoint @ self._coupling).reshape(-1, 2)
