"""Small design cases with closed-form solutions."""

from typing import NamedTuple

import numpy as np
from scipy import special

from insonify_sims.finite_elements import start_dolfinx

STEEL = {"youngs_modulus": 199.933e9, "poisson_ratio": 0.299954, "density": 7800}
WATER = {"bulk_modulus": 2.15e9, "density": 997}
RING_OMEGA = 8000
RING_LOAD = 100

RING_CASE = f"""
mesh = "ring.geo"
angular_frequency = {RING_OMEGA}
plane = "stress"

[solids.steel]
regions = "wall"
youngs_modulus = {STEEL["youngs_modulus"]}
poisson_ratio = {STEEL["poisson_ratio"]}
density = {STEEL["density"]}

[fluids.water]
regions = ["water", "core"]
bulk_modulus = {WATER["bulk_modulus"]}
density = {WATER["density"]}

[[loads]]
on = "loaded"
pressure = {RING_LOAD}

[objective]
quantity = "pressure"
region = "core"

[material]
control = "wall"

[shape]
interface = "wet"
"""
EXTERIOR_RING_CASE = RING_CASE.replace('["water", "core"]', '"water"\nabsorbing = "layer"').replace(
    '"core"', '"water"'
)

COLUMN_SCRIPT = """
SetFactory("OpenCASCADE");
Box(1) = {0, 0, 0, 300, 100, 100};
Box(2) = {300, 0, 0, 400, 100, 100};
Coherence;
Physical Volume("block") = {1};
Physical Volume("water") = {2};
Physical Surface("base") = Surface In BoundingBox{-1, -1, -1, 1, 101, 101};
Physical Surface("end") = Surface In BoundingBox{699, -1, -1, 701, 101, 101};
Physical Surface("y") = Surface In BoundingBox{-1, -1, -1, 301, 1, 101};
Physical Surface("y") += Surface In BoundingBox{-1, 99, -1, 301, 101, 101};
Physical Surface("z") = Surface In BoundingBox{-1, -1, -1, 301, 101, 1};
Physical Surface("z") += Surface In BoundingBox{-1, -1, 99, 301, 101, 101};
MeshSize{:} = 100;
"""
COLUMN_CASE_TEMPLATE = """
mesh = "column.geo"
mesh_unit = "mm"
frequency = 1000
solids.block = {regions = "block", youngs_modulus = 3e9, poisson_ratio = 0.3, density = 1200}
fluids.water = {regions = "water", sound_speed = 1500, density = 1000}
objective = {quantity = "displacement", region = "block", unit = 1e-18}
material.control = "block"
supports = [{on = "y", fix = "y"}, {on = "z", fix = "z"}, %s]
loads = [%s]
"""
COLUMN_OMEGA = 2000 * np.pi


class BoundaryCondition(NamedTuple):
    quantity: str
    """Either "displacement" or "stress"."""
    value: float


def build_ring_script(cell_size=0.15, exterior=False, aspect_ratio=1):
    """Return a .geo script for a ring of radii 0.75 and 1 m, with water inside or outside it."""
    radii = [2.1, 1.5, 1, 0.75] if exterior else [1, 0.75, 0.3]
    lines = ['SetFactory("OpenCASCADE");']
    for tag, radius in enumerate(radii, 1):
        lines.append(f"Disk({tag}) = {{0, 0, 0, {radius}, {radius * aspect_ratio}}};")
    for tag in range(1, len(radii)):
        operands = f"{{ Surface{{{tag}}}; Delete; }}{{ Surface{{{tag + 1}}}; }}"
        lines.append(f"BooleanDifference({10 + tag}) = {operands};")
    if exterior:
        lines.append("Delete{ Surface{4}; }")
        surfaces = {"layer": 11, "water": 12, "wall": 13}
        curves = {"loaded": "Curve In BoundingBox{-0.8, -0.8, -1, 0.8, 0.8, 1}"}
    else:
        surfaces = {"wall": 11, "water": 12, "core": 3}
        curves = {
            "loaded": "CombinedBoundary{ Surface{:}; }",
            "wet": "CombinedBoundary{ Surface{12, 3}; }",
        }
    lines.append("Coherence;")
    lines += [f'Physical Surface("{name}") = {{{tag}}};' for name, tag in surfaces.items()]
    lines += [f'Physical Curve("{name}") = {curve};' for name, curve in curves.items()]
    lines.append(f"MeshSize{{:}} = {cell_size};")
    return "\n".join(lines) + "\n"


def write_ring_case(directory, exterior=False, **geometry):
    (directory / "ring.geo").write_text(build_ring_script(exterior=exterior, **geometry))
    case_path = directory / "ring.toml"
    case_path.write_text(EXTERIOR_RING_CASE if exterior else RING_CASE)
    return case_path


def compute_ring_pressure(radius, loss_factor=0.0, exterior=False, omega=RING_OMEGA):
    """Return the exact pressure in the water, with RING_LOAD on the ring's dry surface."""
    damping = 1 - 1j * loss_factor
    mu = 7.69e10 * damping
    lambda_ = 6.59e10 * damping
    k_water = omega * np.sqrt(WATER["density"] / (WATER["bulk_modulus"] * damping))
    k_steel = omega * np.sqrt(STEEL["density"] / (lambda_ + 2 * mu))
    water_bessel = special.hankel1 if exterior else special.jv
    wet_radius, dry_radius = (1, 0.75) if exterior else (0.75, 1)
    steel_bessels = (special.jv, special.yv)

    def compute_radial_stresses(r):
        return [
            (lambda_ + 2 * mu) * k_steel * bessel(0, k_steel * r)
            - 2 * mu * bessel(1, k_steel * r) / r
            for bessel in steel_bessels
        ]

    inertia = [
        WATER["density"] * omega**2 * bessel(1, k_steel * wet_radius) for bessel in steel_bessels
    ]
    # The unknowns are the amplitudes of the two waves in the steel and the one in the water.
    matrix = [
        [*compute_radial_stresses(dry_radius), 0],
        [*compute_radial_stresses(wet_radius), water_bessel(0, k_water * wet_radius)],
        [*inertia, k_water * water_bessel(1, k_water * wet_radius)],
    ]
    amplitudes = np.linalg.solve(np.array(matrix, complex), [-RING_LOAD, 0, 0])
    return amplitudes[2] * water_bessel(0, k_water * radius)


def write_column_case(directory, support="", load=""):
    """Write a block on roller supports and a column of water, which carry plane waves along x."""
    (directory / "column.geo").write_text(COLUMN_SCRIPT)
    case_path = directory / "column.toml"
    case_path.write_text(COLUMN_CASE_TEMPLATE % (support, load))
    return case_path


def compute_column_pressure(x, base: BoundaryCondition, end: BoundaryCondition):
    """Return the exact pressure in the water, for conditions at x = 0 and x = 0.7 m."""

    def evaluate_standing_waves(x, modulus, density):
        k = COLUMN_OMEGA * np.sqrt(density / modulus)
        return {
            "displacement": np.array([np.cos(k * x), np.sin(k * x)]),
            "stress": modulus * k * np.array([-np.sin(k * x), np.cos(k * x)]),
        }

    def evaluate_block(x):
        return evaluate_standing_waves(x, modulus=3e9 * 0.7 / 1.3 / 0.4, density=1200)

    def evaluate_water(x):
        return evaluate_standing_waves(x, modulus=2.25e9, density=1000)

    matrix = [[*evaluate_block(0)[base.quantity], 0, 0], [0, 0, *evaluate_water(0.7)[end.quantity]]]
    for quantity in ("displacement", "stress"):
        matrix.append([*evaluate_block(0.3)[quantity], *-evaluate_water(0.3)[quantity]])
    amplitudes = np.linalg.solve(matrix, [base.value, end.value, 0, 0])
    return -amplitudes[2:] @ evaluate_water(x)["stress"]


def prepare_first_trial(kind, case, **settings):
    """Return the model and the optimizer."""
    start_dolfinx()
    from insonify.structural_design.case_loader import load_study
    from insonify_sims.design.p_refinement import prepare_trial

    study, _ = load_study(kind, case, settings, seed=0)
    return prepare_trial(study, study.list_trials()[0])
