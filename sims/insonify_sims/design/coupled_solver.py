"""The coupled solver. One factorization serves the state, the adjoint and nearby frequencies."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array, diags_array

from insonify_sims.design.assembly import Assembler
from insonify_sims.design.factorization import factorize_matrix
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.terms import PRESSURE_FIELD, Design, Term
from insonify_sims.problem import Array, SolveError

BAND_QUADRATURE_DENSITY = 175
"""Gives nine frequencies at degree 2 for band=0.02, which resolve peaks with loss_factor=0.01."""

type GradientFunction = Callable[[Solution], Array]
"""Maps a solution to the objective's gradient with respect to the design variables."""


class ObjectiveValue(NamedTuple):
    value: float
    gradient: Array
    """A scalar 0 if no gradient was requested."""


class ObjectiveFunction(Protocol):
    def evaluate(
        self, design: Design, compute_gradient: GradientFunction | None = None
    ) -> ObjectiveValue: ...


class SystemMatrices(NamedTuple):
    stiffness: csr_array
    mass: csr_array
    objective: csr_array
    """Q in the objective Re(conj(x) . Q x)."""


class CoupledSystem:
    """A model discretized with elements of one degree."""

    def __init__(self, model: FiniteElementModel, degree: int, band: float = 0.0) -> None:
        """`band` is the relative half-width of the frequency band to average the objective over."""
        self.model = model
        self.assembler = assembler = Assembler(model.mesh, degree)

        # The band's quadrature and the PML's attenuation are refined with the degree, so that a
        # comparison of two degrees also reveals their errors.
        point_count = math.ceil((1 + BAND_QUADRATURE_DENSITY * band) * degree) if band else 1
        points, weights = np.polynomial.legendre.leggauss(point_count)
        self._band_omegas = model.case.omega * (1 + band * points)
        self._band_weights = weights / 2
        assembler.set_nodal_values(assembler.pml_stretch, (2 + degree) * model.pml_stretch)

        is_free = np.zeros(assembler.state_size, bool)
        for field in (*model.axes, PRESSURE_FIELD):
            cell_mask = ~model.solid_mask if field == PRESSURE_FIELD else model.solid_mask
            is_free[assembler.get_state_indices(field)[assembler.cell_dofs[cell_mask]]] = True
        self.prescribed_values = np.zeros(assembler.state_size)
        for condition in model.dirichlet_conditions:
            dofs = assembler.get_entity_dofs(condition.dimension, condition.mask)
            indices = assembler.get_state_indices(condition.field)[dofs]
            is_free[indices] = False
            self.prescribed_values[indices] = condition.value
        self.prescribed_values[-1] = 1  # The constant field.
        self.free_indices = np.flatnonzero(is_free)

        self.controlled_terms = [term for term in model.stiffness_terms if term.is_controlled]
        self.nodes: Array = np.empty(0)
        """The coordinates of the most recently assembled design."""

    def assemble_matrices(self, design: Design) -> SystemMatrices:
        """Terms outside the control region are cached while `design.nodes` is the same object."""
        model, assembler = self.model, self.assembler
        if design.nodes is not self.nodes:
            assembler.set_coordinates(design.nodes)
            fixed_terms = [term for term in model.stiffness_terms if not term.is_controlled]
            self._fixed_matrices = SystemMatrices(
                stiffness=assembler.assemble_matrix(fixed_terms),
                mass=assembler.assemble_matrix(model.mass_terms),
                objective=assembler.assemble_matrix(model.objective_terms),
            )
            self.nodes = design.nodes
        matrices = self._fixed_matrices
        if not self.controlled_terms:
            return matrices
        assembler.set_nodal_values(assembler.stiffness, design.stiffness)
        controlled_stiffness = assembler.assemble_matrix(self.controlled_terms)
        return matrices._replace(stiffness=matrices.stiffness + controlled_stiffness)

    def solve(self, design: Design, omega: float | None = None) -> Solution:
        """Solve at `omega` in rad/s, by default the case's."""
        return Solution(self, self.assemble_matrices(design), omega or self.model.case.omega)

    def evaluate(
        self, design: Design, compute_gradient: GradientFunction | None = None
    ) -> ObjectiveValue:
        """Average the objective, and optionally its gradient, over the frequency band."""
        matrices = self.assemble_matrices(design)
        value = 0.0
        gradient = np.zeros(())
        for omega, weight in zip(self._band_omegas, self._band_weights, strict=True):
            solution = Solution(self, matrices, omega)
            value += weight * solution.objective
            if compute_gradient:
                gradient = gradient + weight * compute_gradient(solution)
        return ObjectiveValue(value, gradient)


class Solution:
    """The factorized system, its state and its objective at one frequency."""

    def __init__(self, system: CoupledSystem, matrices: SystemMatrices, omega: float) -> None:
        self.system = system
        self.matrices = matrices
        self.omega = omega
        free_indices = system.free_indices
        free_rows = (matrices.stiffness - omega**2 * matrices.mass)[free_indices]
        # Diagonal scaling, since displacements and pressures differ by eleven orders of magnitude.
        self.scales = np.abs(matrices.stiffness.diagonal()[free_indices]) ** -0.5
        scaling = diags_array(self.scales)
        self._factorization = factorize_matrix(
            scaling @ free_rows[:, free_indices] @ scaling, system.model.mesh.dimension
        )
        rhs = np.zeros(len(system.prescribed_values), free_rows.dtype)
        rhs[free_indices] = -(free_rows @ system.prescribed_values)
        self.state = system.prescribed_values + self.solve(rhs)
        self.objective = float(np.vdot(self.state, matrices.objective @ self.state).real)
        if not np.isfinite(self.objective):
            raise SolveError(
                f"The system is singular at {omega:g} rad/s, an undamped resonance: "
                "set a loss_factor."
            )

    def solve(self, rhs: Array, transpose: bool = False) -> Array:
        """Solve for a right-hand side, [state], with homogeneous Dirichlet conditions."""
        free_indices = self.system.free_indices
        scaled_rhs = self.scales * rhs[free_indices]
        if transpose:
            # UMFPACK offers only the conjugate transpose.
            scaled_solution = self._factorization.solve(scaled_rhs.conj(), trans="H").conj()
        else:
            scaled_solution = self._factorization.solve(scaled_rhs)
        solution = np.zeros_like(rhs)
        solution[free_indices] = self.scales * scaled_solution
        return solution

    @cached_property
    def adjoint(self) -> Array:
        """A perturbation dA of the system changes the objective by Re(adjoint . dA state)."""
        objective_matrix = self.matrices.objective
        conjugate_state = self.state.conj()
        rhs = objective_matrix @ conjugate_state + conjugate_state @ objective_matrix
        return -self.solve(rhs, transpose=True)

    def list_system_terms(self) -> list[Term]:
        """Return the nonzero terms of K - omega^2 M outside the PML, which never moves."""
        model = self.system.model
        inertia_terms = [
            term._replace(factor=-(self.omega**2) * term.factor) for term in model.mass_terms
        ]
        terms = model.stiffness_terms + inertia_terms
        return [term for term in terms if term.factor and not term.form.startswith("pml")]

    def compute_stiffness_gradient(self) -> Array:
        """Differentiate the objective with respect to `Design.stiffness`. Returns [node]."""
        gradient = self.system.assembler.assemble_derivative(
            self.system.controlled_terms, "stiffness", self.adjoint, self.state
        )
        return gradient[:, 0]

    def compute_shape_gradient(self) -> Array:
        """Return the exact derivative of the discrete objective by `Design.nodes`, [node, axis]."""
        assembler = self.system.assembler
        explicit_part = assembler.assemble_derivative(
            self.system.model.objective_terms, "shape", self.state.conj(), self.state
        )
        adjoint_part = assembler.assemble_derivative(
            self.list_system_terms(), "shape", self.adjoint, self.state
        )
        return explicit_part + adjoint_part
