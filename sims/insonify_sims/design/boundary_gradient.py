"""The thesis's shape gradient: an integral over the interface, with its normal and curvature."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from insonify_sims.design.assembly import Assembler
from insonify_sims.design.coupled_solver import Solution
from insonify_sims.design.factorization import factorize_matrix
from insonify_sims.design.interface import Interface
from insonify_sims.design.terms import PRESSURE_FIELD, Term
from insonify_sims.problem import Array

BAND_HALF_WIDTH = 4
"""Of the auxiliary domain around the interface, in mean edge lengths."""


class ExtendedNormal(NamedTuple):
    """Coefficients of fields near the interface; zero outside the auxiliary domain."""

    normal: Array
    """Pointing out of the solid, [dof, axis]."""
    curvature: Array
    """The divergence of `normal`, [dof]."""


def compute_extended_normal(
    assembler: Assembler, interface: Interface, solid_mask: Array
) -> ExtendedNormal:
    """Differentiate a harmonic level-set function that is zero on the interface.

    This follows Eqs. 3.27 to 3.32, where the function is a temperature. Its value on the auxiliary
    domain's jagged boundary is the signed distance; a constant would pollute the curvature.
    """
    cell_dofs = assembler.cell_dofs
    points = assembler.scalar_space.tabulate_dof_coordinates()[:, :2]
    interface_dofs = assembler.get_entity_dofs(1, interface.solid_facets).ravel()
    distances, _ = KDTree(points[interface_dofs]).query(points)
    band_mask = distances[cell_dofs].min(axis=1) < BAND_HALF_WIDTH * interface.mean_edge_length
    band_dofs = np.unique(cell_dofs[band_mask])

    def assemble_on_band(term: Term) -> csr_array:
        return assembler.assemble_matrix([term])[band_dofs][:, band_dofs]

    laplace = assemble_on_band(Term("laplace", band_mask))
    mass = assemble_on_band(Term("mass", band_mask))
    derivatives = [
        assemble_on_band(Term("advection", band_mask, constants=(0, *axis))) for axis in np.eye(2)
    ]

    solid_dofs = cell_dofs[solid_mask]
    distances[solid_dofs] = -abs(distances[solid_dofs])
    boundary_facets = band_mask[:, None] & ~assembler.mesh.get_neighbor_values(band_mask)
    boundary_dofs = assembler.get_entity_dofs(1, boundary_facets).ravel()
    is_free = ~np.isin(band_dofs, np.append(boundary_dofs, interface_dofs))
    level_set = np.where(is_free, 0, distances[band_dofs])
    rhs = -(laplace @ level_set)[is_free]
    level_set[is_free] = factorize_matrix(laplace[is_free][:, is_free]).solve(rhs)

    weak_gradient = np.column_stack([derivative @ level_set for derivative in derivatives])
    gradient = factorize_matrix(mass).solve(weak_gradient)
    normal = np.zeros((assembler.dof_count, 2))
    normal[band_dofs] = gradient / np.sqrt(np.sum(gradient**2, axis=1, keepdims=True) + 1e-12)

    weak_divergence = derivatives[0] @ normal[band_dofs, 0] + derivatives[1] @ normal[band_dofs, 1]
    smoother = factorize_matrix(mass + (interface.mean_edge_length / 3) ** 2 * laplace)
    curvature = np.zeros(assembler.dof_count)
    curvature[band_dofs] = smoother.solve(weak_divergence)
    return ExtendedNormal(normal, curvature)


def compute_boundary_gradient(solution: Solution, interface: Interface) -> Array:
    """Evaluate Eq. 3.23 for an interface that carries no load. Returns [node, axis]."""
    assembler = solution.system.assembler
    solid_mask = solution.system.model.solid_mask
    adjoint, state = solution.adjoint, solution.state
    normal, curvature = compute_extended_normal(assembler, interface, solid_mask)
    assembler.normal.x.array[:] = normal.T.ravel()[assembler.get_state_indices(0, vector=True)]
    assembler.curvature.x.array[:] = curvature

    gradient = np.zeros_like(assembler.mesh.nodes)
    for term in solution.list_system_terms():
        if term.form != "surface":
            facet_term = term._replace(mask=interface.facets & term.mask[:, None])
            gradient += assembler.assemble_derivative([facet_term], "boundary", adjoint, state)
            continue
        coupling_facets = interface.solid_facets & term.mask
        if not coupling_facets.any():
            continue
        # The coupling forms take the pressure as the test field, so transpose the other terms.
        if term.test_field == PRESSURE_FIELD:
            left, right = adjoint, state
            displacement_field = term.trial_field
        else:
            left, right = state, adjoint
            displacement_field = term.test_field
        solid_term = term._replace(
            mask=coupling_facets, test_field=PRESSURE_FIELD, trial_field=displacement_field
        )
        fluid_term = solid_term._replace(
            form="fluid surface", mask=interface.facets & ~solid_mask[:, None]
        )
        gradient += assembler.assemble_derivative([solid_term, fluid_term], "boundary", left, right)
    return gradient
