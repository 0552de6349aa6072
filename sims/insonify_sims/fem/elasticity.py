"""The weak form of nearly incompressible plane elasticity, on bilinear elements."""

from typing import Literal

import ufl
from dolfinx import fem

SPRING_SCALE = 4.0
SLIP_EPSILON = 1e-7


def build_stiffness_form(
    space: fem.FunctionSpace,
    modulus: fem.Function,
    poisson: float,
    plane: Literal["strain", "stress"],
    dx: ufl.Measure = ufl.dx,
) -> ufl.Form:
    """Return the bilinear form for Young's modulus `modulus` and Poisson's ratio `poisson`.

    The volumetric term uses one quadrature point per cell, which prevents locking.
    """
    lame = poisson / (1 + poisson) / (1 - poisson * (2 if plane == "strain" else 1))
    mu = 1 / (2 + 2 * poisson)
    shear = fem.Constant(space.mesh, 2 * mu)
    bulk = fem.Constant(space.mesh, lame + mu)
    u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
    deviatoric = shear * ufl.inner(ufl.dev(ufl.sym(ufl.grad(u))), ufl.grad(v))
    volumetric = bulk * ufl.div(u) * ufl.div(v)
    return modulus * deviatoric * dx(degree=2) + modulus * volumetric * dx(degree=0)


def compute_friction(slip: float) -> float:
    """Return the stiffness of the lateral springs along a whole edge, in Young's moduli.

    A `slip` of 0 is bonded, and 1 is frictionless.
    """
    slip = min(max(slip, SLIP_EPSILON), 1 - SLIP_EPSILON)
    return SPRING_SCALE * (1 - slip) / slip
