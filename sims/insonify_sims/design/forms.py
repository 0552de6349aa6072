"""Compile the bilinear forms that terms refer to, and their derivatives."""

from functools import cache
from typing import Literal, NamedTuple

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx.fem.forms import CompiledForm
from ufl.core.expr import Expr

from insonify_sims.design.terms import FormName
from insonify_sims.finite_elements import compile_unbound_form

type Derivative = Literal["stiffness", "shape", "boundary"]

SUBDOMAIN_ID = 1
CONSTANT_COUNT = 4


class UnboundForm(NamedTuple):
    """A compiled form, with the placeholders that `fem.create_form` binds to values."""

    form: CompiledForm
    constants: ufl.Constant
    coefficients: dict[str, Expr]


def create_ufl_element(
    dimension: int, degree: int, vector: bool = False
) -> ufl.AbstractFiniteElement:
    cell = "triangle" if dimension == 2 else "tetrahedron"
    shape = (dimension,) if vector else None
    return basix.ufl.element("P", cell, degree, basix.LagrangeVariant.gll_warped, shape=shape)


@cache
def compile_form(
    name: FormName, dimension: int, degree: int, derivative: Derivative | None
) -> UnboundForm:
    """Compile the bilinear form a(u, w), or a derivative of it with u and w as coefficients."""
    domain = ufl.Mesh(create_ufl_element(dimension, 2, vector=True))

    def create_space(space_degree: int, vector: bool = False) -> ufl.FunctionSpace:
        return ufl.FunctionSpace(domain, create_ufl_element(dimension, space_degree, vector))

    state_space = create_space(degree, vector=name == "elasticity")
    velocity = ufl.TestFunction(create_space(2, vector=True))
    coefficients = {
        "u": ufl.Coefficient(state_space) if derivative else ufl.TrialFunction(state_space),
        "w": ufl.Coefficient(state_space) if derivative else ufl.TestFunction(state_space),
        "stiffness": ufl.Coefficient(create_space(1)),
        "pml_stretch": ufl.Coefficient(create_space(1, vector=True)),
        "normal": ufl.Coefficient(create_space(degree, vector=True)),
        "curvature": ufl.Coefficient(create_space(degree)),
    }
    constants = ufl.Constant(domain, (CONSTANT_COUNT,))
    n = ufl.FacetNormal(domain)
    dx = ufl.dx(SUBDOMAIN_ID, domain=domain, degree=2 * degree)
    ds = ufl.ds(SUBDOMAIN_ID, domain=domain, degree=2 * degree)

    if derivative != "boundary":
        measure = ds if name == "surface" else dx
        form = _build_integrand(name, coefficients, constants, n) * measure
    elif name in ("surface", "fluid surface"):
        form = _build_coupling_derivative(name, coefficients, constants, velocity) * ds
    else:
        form = _build_integrand(name, coefficients, constants, n) * ufl.dot(velocity, n) * ds

    if derivative == "shape":
        form = ufl.derivative(form, ufl.SpatialCoordinate(domain), velocity)
    elif derivative == "stiffness":
        form = ufl.derivative(form, coefficients["stiffness"], ufl.TestFunction(create_space(1)))
    dtype = np.complex128 if name.startswith("pml") else np.float64
    return UnboundForm(compile_unbound_form(form, dtype), constants, coefficients)


def _build_integrand(
    name: FormName, coefficients: dict[str, Expr], constants: ufl.Constant, n: Expr
) -> Expr:
    u, w = coefficients["u"], coefficients["w"]
    b = _get_constant_vector(constants, len(n))
    # The perfectly matched layer (PML) maps x to the complex coordinate x + i pml_stretch.
    jacobian = ufl.Identity(len(n)) + 1j * ufl.grad(coefficients["pml_stretch"])
    determinant = ufl.det(jacobian)
    inverse = ufl.inv(jacobian)
    match name:
        case "elasticity":
            shear = 2 * ufl.inner(ufl.sym(ufl.grad(u)), ufl.sym(ufl.grad(w)))
            energy = constants[0] * shear + constants[1] * ufl.div(u) * ufl.div(w)
            return coefficients["stiffness"] * energy
        case "mass":
            return u * w
        case "laplace":
            return ufl.inner(ufl.grad(u), ufl.grad(w))
        case "advection":
            return ufl.dot(b, ufl.grad(u)) * w
        case "surface":
            return (constants[0] + ufl.dot(b, n)) * u * w
        case "pml mass":
            return ufl.inner(determinant * u, w)
        case "pml laplace":
            return ufl.inner(determinant * inverse * inverse.T * ufl.grad(u), ufl.grad(w))


def _build_coupling_derivative(
    name: FormName, coefficients: dict[str, Expr], constants: ufl.Constant, velocity: Expr
) -> Expr:
    """Return the shape derivative of <(b . n) u, w>, for u in the solid and w in the fluid.

    This is Eq. 3.22 of the thesis, plus the rotation of n. Each gradient is evaluated on its own
    side of the interface: "surface" is the solid's part, and "fluid surface" the fluid's.
    """
    u, w, n = coefficients["u"], coefficients["w"], coefficients["normal"]
    b = _get_constant_vector(constants, len(n))
    normal_velocity = ufl.dot(velocity, n)
    if name == "fluid surface":
        return ufl.dot(b, n) * u * ufl.dot(ufl.grad(w), n) * normal_velocity
    normal_derivative = ufl.dot(ufl.grad(u), n) + coefficients["curvature"] * u
    translation = ufl.dot(b, n) * normal_derivative * normal_velocity
    rotation = ufl.dot(b - ufl.dot(b, n) * n, ufl.grad(normal_velocity))
    return (translation - rotation * u) * w


def _get_constant_vector(constants: ufl.Constant, dimension: int) -> Expr:
    """Return b from `Term.constants` = (a, *b)."""
    return ufl.as_vector([constants[1 + axis] for axis in range(dimension)])
