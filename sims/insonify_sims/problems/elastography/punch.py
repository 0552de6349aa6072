"""A rigid probe on a homogeneous, incompressible 3-D body: the displacement in the image's plane.

x runs to the right from the image's center, z down from the surface, and y across the plane. The
result is the sum of two exact solutions. In the first, the body is a layer between frictionless
walls, and each Fourier mode of the contact pressure decays with depth in closed form. The second is
the squeeze flow of a body whose sides are free to bulge.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import j0, jv

from insonify_sims.problem import Array

PRESSURE_ORDERS = np.arange(8)
"""Of the Chebyshev polynomials that expand the pressure along x."""
MAX_SCALED_WAVENUMBER = 3.5
"""Times the edge's radius."""
TIP_FRACTION = 0.3
"""The thickness of the contact's rounded ends, relative to its middle's."""
TABLE_SIZE = 64
BASE_FRICTION = 4.0


class Body(NamedTuple):
    """Lengths are in any one unit."""

    contact_width: float
    contact_thickness: float
    edge_radius: float
    """Over which the pressure's singularity at the contact's edges is smoothed."""
    depth: float
    wall_distance: float
    """From the contact's edges."""
    top_slip: float
    bottom_slip: float


def compute_confined_displacement(body: Body, x: Array, z: Array) -> Array:
    """Return [load, rightward or downward, z, x] for four loads on the contact.

    Under the first the contact moves down by 1, and under the second by x. Across the plane, their
    pressure is a long strip's. The third leaves the contact in place, and concentrates a force as
    large as the first's near the plane, at the contact's ends: a probe's corners are rounded.
    The fourth is a rightward traction, distributed as the first's pressure.
    """
    half_sizes = np.array([body.contact_width, body.contact_thickness]) / 2
    max_wavenumber = MAX_SCALED_WAVENUMBER / body.edge_radius
    kx, ky = (np.arange(0, max_wavenumber, math.pi / (a + body.wall_distance)) for a in half_sizes)
    table = np.geomspace(min(kx[1], ky[1]), 1.5 * max_wavenumber, TABLE_SIZE)
    profiles = j0(np.outer((1, TIP_FRACTION), ky) * half_sizes[1]) * np.where(ky, 2, 1)
    weights = np.where(kx, 2, 1)[:, None] * profiles[:, None]
    # A uniform pressure does not compress a confined, incompressible layer.
    weights[:, 0, 0] = 0
    weights = _bin_by_wavenumber(weights, np.hypot(kx[:, None], ky), table)
    depths = np.append(0, z.clip(0, body.depth))
    (deflections, shear_deflections), (slopes, shear_slopes) = _solve_layer(body, table, depths)

    # Galerkin's method finds the pressure, T_n(x / a) / sqrt(1 - (x / a)^2), for a flat contact.
    spectra = (-1j) ** PRESSURE_ORDERS * jv(PRESSURE_ORDERS, kx[:, None] * half_sizes[0])
    compliance, tip_compliance = (
        (spectra.conj().T * surface @ spectra).real for surface in weights @ deflections[:, 0]
    )
    motions = np.eye(len(PRESSURE_ORDERS), 3) * (1, half_sizes[0] / 2, 0)
    pressures = np.zeros((2, *motions.shape))  # [strip or tip, order, load]
    pressures[1, [0, 2], 2] = np.linalg.solve(compliance, motions)[0, 0]
    pressures[0] = np.linalg.solve(compliance, motions - tip_compliance @ pressures[1])

    weights *= np.exp(-((table * body.edge_radius) ** 2) / 2)
    k, kx = table[:, None], kx[:, None]
    # [strip or tip, load, kx, x]
    waves = (spectra @ pressures).mT[..., None] * np.exp(1j * kx * x)
    rightward = (kx * weights @ (-slopes / k**2)).mT[:, None] @ waves.imag.copy()
    downward = (weights @ deflections).mT[:, None] @ waves.real.copy()
    pressed = np.stack([rightward, downward], axis=2).sum(axis=0)

    # A traction has a part along the wave vector, and one across it that only shears the layer.
    transverse = (np.exp(-k * depths) - np.exp(-k * (2 * body.depth - depths))) / k
    transverse /= 1 + np.exp(-2 * k * body.depth)
    lateral = weights[0] @ transverse - kx**2 * weights[0] @ (
        shear_slopes / k**3 + transverse / k**2
    )
    axial = kx * weights[0] @ (shear_deflections / k)
    dragged = [lateral.T @ waves[0, 0].real, -axial.T @ waves[0, 0].imag]
    return np.concatenate([pressed, [dragged]])[:, :, 1:]


def compute_squeeze_displacement(body: Body, x: Array, z: Array, lateral_fraction: float) -> Array:
    """Return [rightward or downward, z, x] when the whole surface moves down by 1.

    The strain is a parabola in z, which friction lowers at each end. `lateral_fraction` of the
    displaced volume moves along x, and the rest along y.
    """
    top, bottom = body.top_slip, body.bottom_slip
    curvature = 4 - 2 * (top + bottom)
    strain = np.polynomial.Polynomial([top, bottom - top + curvature, -curvature])
    strain /= strain.integ()(1)
    depths = (z / body.depth).clip(0, 1)
    rightward = lateral_fraction * np.outer(strain(depths) / body.depth, x)
    return np.stack([rightward, np.outer(1 - strain.integ()(depths), np.ones_like(x))])


def _bin_by_wavenumber(weights: Array, wavenumbers: Array, table: Array) -> Array:
    """Sum `weights` [profile, kx, ky] into [profile, kx, table], linearly in log wavenumber."""
    positions = np.log(wavenumbers.clip(table[0]) / table[0]) / math.log(table[1] / table[0])
    fractions, indices = np.modf(positions)
    shape = (*weights.shape[:2], len(table))
    size = math.prod(shape)
    offsets = (indices.astype(int) + np.arange(0, size, len(table)).reshape(*shape[:2], 1)).ravel()
    lower = np.bincount(offsets, (weights * (1 - fractions)).ravel(), size)
    return (lower + np.bincount(offsets + 1, (weights * fractions).ravel(), size)).reshape(shape)


def _solve_layer(body: Body, k: Array, z: Array) -> tuple[Array, Array]:
    """Return the deflection w and dw / dz, as [pressure or traction, k, z], for unit modes.

    w solves (D^2 - k^2)^2 w = 0, for a unit shear modulus.
    """

    def evaluate_basis(depths: Array, order: int) -> Array:
        """Return [k, depth, function]: derivatives of e^-s and s e^-s, from both faces, over k."""
        columns = []
        for sign, s in ((-1, np.outer(k, depths)), (1, np.outer(k, body.depth - depths))):
            decay = sign**order * np.exp(-s)
            columns += [decay, (s - order) * decay]
        return np.stack(columns, axis=-1)

    ends = np.array([0, body.depth])
    top, base = np.array([evaluate_basis(ends, order) for order in range(4)]).transpose(2, 0, 1, 3)
    friction = BASE_FRICTION * (1 - body.bottom_slip) / (k[:, None] * body.depth)
    conditions = [
        top[3] - 3 * top[1],  # The pressure, over k.
        top[2] + top[0],  # The traction along the wave vector, over k.
        base[0],
        body.bottom_slip * base[2] + friction * base[1],
    ]
    coefficients = np.linalg.inv(np.stack(conditions, axis=1))[..., :2]
    deflections, slopes = (
        np.moveaxis(evaluate_basis(z, order) @ coefficients, -1, 0) for order in (0, 1)
    )
    return deflections / k[:, None], slopes
