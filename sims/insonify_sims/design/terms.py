"""Terms of a weak form, boundary conditions and designs, independent of the element degree."""

from typing import Literal, NamedTuple

import numpy as np

from insonify_sims.design.mesh import Mesh
from insonify_sims.problem import Array

type FormName = Literal[
    "elasticity",
    "mass",
    "laplace",
    "advection",
    "surface",
    "fluid surface",
    "pml mass",
    "pml laplace",
]

# Field indices. Fields 0 to 2 are the displacement components.
PRESSURE_FIELD = 3
CONSTANT_FIELD = 4
"""Equals 1 everywhere, so that a load is a bilinear term too."""


class Term(NamedTuple):
    """factor * form(trial_field, test_field), integrated over masked cells or facets.

    The form "elasticity" acts on the whole displacement vector, and ignores the two fields.
    """

    form: FormName
    mask: Array
    test_field: int = 0
    trial_field: int = 0
    factor: complex = 1.0
    constants: tuple[float, ...] = ()
    """(mu, lambda) for "elasticity". (a, *b) for "surface", which has the weight a + b . n, and
    for "advection", which is b . grad."""
    is_controlled: bool = False
    """Whether `Design.stiffness` multiplies the term."""


class DirichletCondition(NamedTuple):
    field: int
    dimension: int
    """Of the constrained entities."""
    mask: Array
    """[cell, local entity]."""
    value: float


class Design(NamedTuple):
    nodes: Array
    """[node, axis], in m."""
    stiffness: Array
    """The factor on the material's moduli, [node]. Only vertices of the control region are read."""

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> Design:
        """Return the unmodified structure."""
        return cls(mesh.nodes, np.ones(len(mesh.nodes)))
