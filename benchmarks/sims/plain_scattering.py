"""The `scattering` solve as a plain script: quadratic elements over the whole domain, with one
assembly and one LU factorization for each frequency."""

from insonify_sims.finite_elements import start_dolfinx

start_dolfinx()

import gmsh  # noqa: E402
import numpy as np  # noqa: E402
import ufl  # noqa: E402
from dolfinx import fem, geometry  # noqa: E402
from dolfinx.io.gmsh import model_to_mesh  # noqa: E402
from mpi4py import MPI  # noqa: E402
from scipy.sparse.linalg import splu  # noqa: E402

gmsh.initialize(interruptible=False, readConfigFiles=False)
gmsh.option.setNumber("General.Terminal", 0)
ABSORPTION = 5.0
"""Integral of the damping across the PML. It equals that of c0 = 120 over the thesis's 0.5 m."""


def build_fitted_mesh(ellipses, cell_size, pml_width):
    gmsh.clear()
    occ = gmsh.model.occ
    discs = []
    for ellipse in ellipses:
        semi_major = ellipse["major"] / 2
        semi_minor = semi_major * ellipse["aspect"]
        angle = ellipse["angle"]
        axes = {"zAxis": [0, 0, 1], "xAxis": [np.cos(angle), np.sin(angle), 0]}
        discs.append((2, occ.addDisk(*ellipse["centre"], 0, semi_major, semi_minor, **axes)))
    half_side = 1 + pml_width
    square = occ.addRectangle(-half_side, -half_side, 0, 2 * half_side, 2 * half_side)
    fluid, _ = occ.cut([(2, square)], discs)
    occ.synchronize()
    gmsh.model.addPhysicalGroup(2, [tag for _, tag in fluid], 1)
    gmsh.option.setNumber("Mesh.MeshSizeMax", cell_size)
    gmsh.model.mesh.generate(2)
    gmsh.model.mesh.setOrder(2)
    return model_to_mesh(gmsh.model, MPI.COMM_SELF, 0, gdim=2).mesh


def solve_plain(params, array, cell_size, pml_width):
    """Return the scattered pressure [frequency, sensor]."""
    domain = build_fitted_mesh(params["ellipses"], cell_size, pml_width)
    space = fem.functionspace(domain, ("Lagrange", 2))
    p, q = ufl.TrialFunction(space), ufl.TestFunction(space)
    x = ufl.SpatialCoordinate(domain)
    k = fem.Constant(domain, complex(1))
    strength = fem.Constant(domain, complex(3 * ABSORPTION / pml_width**3))
    depths = [(abs(abs(x[i]) - 1) + abs(x[i]) - 1) / 2 for i in range(2)]
    sx, sy = (1 + 1j * strength * depth**2 / k for depth in depths)
    flux = ufl.as_vector([sy / sx * p.dx(0), sx / sy * p.dx(1)])
    bilinear = (ufl.inner(flux, ufl.grad(q)) - k**2 * sx * sy * ufl.inner(p, q)) * ufl.dx(degree=4)
    on_scatterer = ufl.conditional(ufl.real(depths[0] + depths[1]) > 0, 0, 1)
    normal = ufl.FacetNormal(domain)
    normal_derivative = on_scatterer * 1j * k * ufl.exp(-1j * k * x[0]) * normal[0]
    linear = ufl.inner(normal_derivative, q) * ufl.ds(degree=6)
    matrix_form, load_form = fem.form([bilinear, linear], dtype=np.complex128)

    sensors = np.pad(array.positions, ((0, 0), (0, 1)))
    candidates = geometry.compute_collisions_points(geometry.bb_tree(domain, 2), sensors)
    hits = geometry.compute_colliding_cells(domain, candidates, sensors)
    assert np.diff(hits.offsets).all()
    pressure = fem.Function(space, dtype=np.complex128)
    rows = []
    for wavenumber in array.wavenumbers:
        k.value = wavenumber
        matrix = fem.assemble_matrix(matrix_form).to_scipy().tocsc()
        # The same tuned options as insonify's own factorizations.
        options = {"relax": 1, "panel_size": 1, "options": {"SymmetricMode": True}}
        factor = splu(matrix, "MMD_AT_PLUS_A", 0.01, **options)
        pressure.x.array[:] = factor.solve(fem.assemble_vector(load_form).array)
        rows.append(pressure.eval(sensors, hits.array[hits.offsets[:-1]])[:, 0])
    return np.array(rows)
