"""Validate a case against its mesh, and express it as the terms of (K - omega^2 M) x = 0.

With n pointing out of the solid, and the fluid's equation scaled so that the system is symmetric
at the case's frequency:

    (sigma(u), grad w) - rho omega^2 (u, w) + <p, w.n> = <h, w>
    (grad p, grad q) / rho - omega^2 ((p, q) / kappa - <u.n, q>) = <acceleration, q>
"""

from collections.abc import Sequence

import numpy as np

from insonify_sims.design.case import Case, Fluid, Load, Solid, Support, list_group_names
from insonify_sims.design.mesh import ENTITY_NAMES, Mesh
from insonify_sims.design.model_validation import (
    require_no_rigid_body_modes,
    require_outermost_pml,
    require_resolved_waves,
)
from insonify_sims.design.pml import compute_pml_stretch
from insonify_sims.design.terms import CONSTANT_FIELD, PRESSURE_FIELD, DirichletCondition, Term
from insonify_sims.problem import Array, InputError, require

LIGHT_DAMPING_THRESHOLD = 0.002


class FiniteElementModel:
    """The weak form of a case, for elements of any degree. Masks are over cells."""

    def __init__(
        self, case: Case, mesh: Mesh, loss_factor: float = 0.0, control: Sequence[str] = ()
    ) -> None:
        """`loss_factor` is the materials' default; `control` names the regions to optimize."""
        self.case = case
        self.mesh = mesh
        self.axes = range(mesh.dimension)
        self._default_loss_factor = loss_factor
        self._validate_plane()

        self.material_indices = self._assign_materials()
        """Each cell's index in the list of the solids followed by the fluids."""
        self.solid_mask = self.material_indices < len(case.solids)
        coupling_facets = self.solid_mask[:, None] & mesh.get_neighbor_values(~self.solid_mask)
        require(
            coupling_facets.any() or not case.fluids,
            "No fluid shares a facet with a solid: join them in gmsh, with BooleanFragments.",
        )
        self.control_mask = mesh.find_cells(control, "control")
        require(
            self.solid_mask[self.control_mask].all(),
            f"control must lie in a solid, but {list(control)} includes fluid cells.",
        )

        self.stiffness_terms: list[Term] = []
        self.mass_terms: list[Term] = []
        self.load_terms: list[Term] = []
        self.dirichlet_conditions: list[DirichletCondition] = []
        self.pml_mask = np.zeros(len(mesh.cells), bool)
        self.pml_stretch = np.zeros_like(mesh.nodes)
        """The imaginary part of the coordinates, for an attenuation of one neper in the PML."""
        for index, solid in enumerate(case.solids.values()):
            self._add_solid(solid, self.material_indices == index)
        for index, (name, fluid) in enumerate(case.fluids.items(), len(case.solids)):
            self._add_fluid(fluid, self.material_indices == index, f"fluids.{name}")
        if case.fluids:
            self._add_coupling(coupling_facets)
        for load in case.loads:
            self._add_load(load)
        for support in case.supports:
            for name in list_group_names(support.on):
                self._add_support(support, name)
        self.stiffness_terms += [term._replace(factor=-term.factor) for term in self.load_terms]

        require(
            any(term.factor for term in self.load_terms) or self._has_nonzero_dirichlet_value,
            "The case has no excitation: give a nonzero load, or a support with a displacement.",
        )
        if not case.omega:
            require_no_rigid_body_modes(mesh, self.dirichlet_conditions)
        regions = list_group_names(case.objective.region)
        self.objective_mask = mesh.find_cells(regions, "objective.region")
        self.objective_terms = self._build_objective_terms()

    @property
    def fluid_mask(self) -> Array:
        """The fluid cells outside the PML."""
        return ~self.solid_mask & ~self.pml_mask

    @property
    def is_lightly_damped(self) -> bool:
        """Whether the case is dynamic and its solids have sharp resonances."""
        loss_factors = [self._get_loss_factor(solid) for solid in self.case.solids.values()]
        return self.case.omega > 0 and max(loss_factors) < LIGHT_DAMPING_THRESHOLD

    def count_unknowns(self, degree: int) -> int:
        """Count the dofs on elements of this degree, including the constrained ones."""
        count = 0
        for dimension, entity_dofs in enumerate(self.mesh.create_element(degree).entity_dofs):
            entity_ids = self.mesh.label_entities(dimension)
            solid_count = len(np.unique(entity_ids[self.solid_mask]))
            fluid_count = len(np.unique(entity_ids[~self.solid_mask]))
            count += len(entity_dofs[0]) * (len(self.axes) * solid_count + fluid_count)
        return count

    @property
    def _has_nonzero_dirichlet_value(self) -> bool:
        return any(condition.value for condition in self.dirichlet_conditions)

    def _get_loss_factor(self, material: Solid | Fluid) -> float:
        return self._default_loss_factor if material.loss_factor is None else material.loss_factor

    def _compute_damping_factor(self, material: Solid | Fluid) -> complex:
        """Return the factor on the moduli, for the time dependence exp(-i omega t)."""
        loss_factor = self._get_loss_factor(material)
        if loss_factor and self.case.omega:
            return 1 - 1j * loss_factor
        return 1.0  # A real factor keeps the matrices real.

    def _validate_plane(self) -> None:
        plane = self.case.plane
        if self.mesh.dimension == 3:
            require(plane is None, f'A 3-D mesh takes no plane: remove plane = "{plane}".')
        else:
            require(
                plane is not None,
                'A 2-D mesh needs plane = "strain" (a long body) or "stress" (a thin sheet).',
            )

    def _assign_materials(self) -> Array:
        mesh = self.mesh
        regions = {}
        for name, solid in self.case.solids.items():
            regions[f"solids.{name}"] = list_group_names(solid.regions)
        for name, fluid in self.case.fluids.items():
            absorbing_regions = list_group_names(fluid.absorbing)
            regions[f"fluids.{name}"] = list_group_names(fluid.regions) + absorbing_regions
        masks = {key: mesh.find_cells(names, key) for key, names in regions.items()}
        for key, mask in masks.items():
            require(mask.any(), f"{key}.regions is empty: name a physical group.")

        material_counts = np.sum(list(masks.values()), axis=0)
        if material_counts.max() > 1:
            keys = [key for key, mask in masks.items() if mask[material_counts.argmax()]]
            raise InputError(f"Some cells belong to both {' and '.join(keys)}.")
        if not material_counts.all():
            unassigned_groups = [
                repr(name)
                for dimension, name in mesh.groups
                if dimension == mesh.dimension
                and not material_counts[mesh.find_cells([name])].all()
            ]
            untagged = f"a {ENTITY_NAMES[mesh.dimension]} with no physical group"
            raise InputError(
                f"The cells of {', '.join(unassigned_groups) or untagged} have no material: "
                "add them to the regions of a solid or a fluid."
            )
        return np.argmax(list(masks.values()), axis=0)

    def _add_solid(self, solid: Solid, cell_mask: Array) -> None:
        mu, lambda_ = solid.compute_lame_parameters(plane_stress=self.case.plane == "stress")
        require_resolved_waves(self.mesh, cell_mask, self.case.omega, np.sqrt(mu / solid.density))
        for is_controlled in np.unique(self.control_mask[cell_mask]):
            term = Term(
                "elasticity",
                cell_mask & (self.control_mask == is_controlled),
                factor=self._compute_damping_factor(solid),
                constants=(mu, lambda_),
                is_controlled=bool(is_controlled),
            )
            self.stiffness_terms.append(term)
        for axis in self.axes:
            self.mass_terms.append(Term("mass", cell_mask, axis, axis, solid.density))

    def _add_fluid(self, fluid: Fluid, cell_mask: Array, key: str) -> None:
        omega = self.case.omega
        sound_speed = np.sqrt(fluid.modulus / fluid.density)
        pml_mask = self.mesh.find_cells(list_group_names(fluid.absorbing), key)
        interior_mask = cell_mask & ~pml_mask
        require_resolved_waves(self.mesh, cell_mask, omega, sound_speed)

        scale = 1 / omega**2
        laplace_factor = scale / fluid.density
        mass_factor = scale / fluid.modulus / self._compute_damping_factor(fluid)
        laplace = Term("laplace", interior_mask, PRESSURE_FIELD, PRESSURE_FIELD, laplace_factor)
        mass = Term("mass", interior_mask, PRESSURE_FIELD, PRESSURE_FIELD, mass_factor)
        self.stiffness_terms.append(laplace)
        self.mass_terms.append(mass)
        if not pml_mask.any():
            return

        require_outermost_pml(self.mesh, pml_mask, self.solid_mask, key)
        self.stiffness_terms.append(laplace._replace(form="pml laplace", mask=pml_mask))
        self.mass_terms.append(mass._replace(form="pml mass", mask=pml_mask))
        node_mask, stretch = compute_pml_stretch(self.mesh, pml_mask, omega / sound_speed)
        self.pml_stretch[node_mask] = stretch
        self.pml_mask |= pml_mask

    def _add_coupling(self, facet_mask: Array) -> None:
        self.stiffness_terms += self._build_normal_terms(facet_mask, PRESSURE_FIELD, 1)
        for term in self._build_normal_terms(facet_mask, PRESSURE_FIELD, -1 / self.case.omega**2):
            transpose = term._replace(test_field=term.trial_field, trial_field=term.test_field)
            self.mass_terms.append(transpose)

    def _add_load(self, load: Load) -> None:
        mesh = self.mesh
        names = list_group_names(load.on)
        label = ", ".join(names)
        require(label, "loads.on is empty: name a boundary.")
        # A load between two cells acts once: on the solid, or else on the cell of lower index.
        cell_count = len(mesh.cells)
        priorities = np.arange(cell_count) - cell_count * self.solid_mask
        facets = mesh.find_facets(names, "loads.on")
        facets &= priorities[:, None] < mesh.get_neighbor_values(priorities, cell_count)
        solid_facets = facets & self.solid_mask[:, None]
        fluid_facets = facets & ~self.solid_mask[:, None]

        if load.traction is not None:
            require(not fluid_facets.any(), f"traction needs a solid, but {label!r} is on a fluid.")
            self._require_vector(load.traction, f"traction on {label!r}")
            for axis, component in enumerate(load.traction):
                term = Term("surface", solid_facets, axis, CONSTANT_FIELD, component, (1,))
                self.load_terms.append(term)
        elif load.acceleration is not None:
            require(
                not solid_facets.any(), f"acceleration needs a fluid, but {label!r} is on a solid."
            )
            displacement = load.acceleration / self.case.omega**2
            term = Term("surface", fluid_facets, PRESSURE_FIELD, CONSTANT_FIELD, displacement, (1,))
            self.load_terms.append(term)
        elif load.pressure is not None:
            require(
                not (solid_facets & mesh.get_neighbor_values(self.solid_mask)).any(),
                f"pressure on {label!r} has no direction, as it lies inside a solid: use traction.",
            )
            if solid_facets.any():
                terms = self._build_normal_terms(solid_facets, CONSTANT_FIELD, -load.pressure)
                self.load_terms += terms
            if fluid_facets.any():
                self.dirichlet_conditions.append(
                    DirichletCondition(
                        PRESSURE_FIELD, mesh.dimension - 1, fluid_facets, load.pressure
                    )
                )

    def _add_support(self, support: Support, name: str) -> None:
        group = self.mesh.find_group(name, list(reversed(self.axes)), "supports.on")
        mask = group.mask & self.solid_mask[:, None]
        require(mask.any(), f"supports.on must lie on a solid, but {name!r} does not.")
        displacement = support.displacement or [0.0] * len(self.axes)
        self._require_vector(displacement, f"displacement on {name!r}")
        fixed_axes = list(self.axes)
        if support.fix is not None:
            fixed_axes = ["xyz".index(axis) for axis in support.fix]
        require(
            fixed_axes and max(fixed_axes) in self.axes,
            f"fix on {name!r} must name axes of the {len(self.axes)}-D mesh, got {support.fix!r}.",
        )
        require(
            not np.delete(displacement, fixed_axes).any(),
            f"displacement on {name!r} must be 0 along the axes that are not in "
            f"fix = {support.fix!r}, got {displacement}.",
        )
        for axis in fixed_axes:
            condition = DirichletCondition(axis, group.dimension, mask, displacement[axis])
            self.dirichlet_conditions.append(condition)

    def _build_normal_terms(self, facet_mask: Array, trial_field: int, factor: float) -> list[Term]:
        """Return factor * <trial_field, w.n>, as one term for each component of w."""
        return [
            Term("surface", facet_mask, axis, trial_field, factor, (0, *np.eye(3)[axis]))
            for axis in self.axes
        ]

    def _require_vector(self, values: list[float], label: str) -> None:
        dimension = self.mesh.dimension
        require(len(values) == dimension, f"{label} needs {dimension} components, got {values}.")

    def _build_objective_terms(self) -> list[Term]:
        objective = self.case.objective
        scale = 1 / objective.unit
        if objective.quantity == "compliance":
            require(
                not self._has_nonzero_dirichlet_value,
                'quantity = "compliance" is the work of the loads: remove the supports\' '
                "displacement.",
            )
            return [term._replace(factor=term.factor * scale) for term in self.load_terms]

        is_displacement = objective.quantity == "displacement"
        medium = "solid" if is_displacement else "fluid"
        medium_mask = self.solid_mask if is_displacement else self.fluid_mask
        require(
            medium_mask[self.objective_mask].all(),
            f"objective.region must lie in a {medium}, outside any absorbing layer, for "
            f'quantity = "{objective.quantity}"; got {objective.region!r}.',
        )
        fields = self.axes if is_displacement else [PRESSURE_FIELD]
        return [Term("mass", self.objective_mask, field, field, scale) for field in fields]
