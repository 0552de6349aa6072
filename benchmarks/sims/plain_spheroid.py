"""The `spheroid` solve as a plain script: fit a mesh with gmsh, solve, then locate the pixels."""

from insonify_sims.finite_elements import start_dolfinx

start_dolfinx()

import itertools  # noqa: E402

import gmsh  # noqa: E402
import numpy as np  # noqa: E402
import ufl  # noqa: E402
from dolfinx import fem, geometry, mesh  # noqa: E402
from dolfinx.fem.petsc import LinearProblem  # noqa: E402
from dolfinx.io.gmsh import model_to_mesh  # noqa: E402
from mpi4py import MPI  # noqa: E402

gmsh.initialize(interruptible=False, readConfigFiles=False)
gmsh.option.setNumber("General.Terminal", 0)
COORDINATES = np.arange(256) - 127.5
PIXEL_CENTERS = np.array([[x, y, 0] for y in COORDINATES[::-1] for x in COORDINATES])
POISSON = 0.49


def find_cell_boundaries(params):
    """Yield the end points of the power diagram's edges, clipped to the ellipse."""
    cells = np.array(params["cells"])
    center = np.array(params["centre"])
    semi_axes = np.array([params["width"], params["height"]]) / 2
    sites = cells[:, :2]
    lifted_heights = (sites**2).sum(axis=1) - cells[:, 2] ** 2
    for i, j in itertools.combinations(range(len(cells)), 2):
        # Cell i is the intersection of the half-planes normals @ point <= offsets.
        normals = 2 * (sites - sites[i])
        offsets = lifted_heights - lifted_heights[i]
        origin = normals[j] * offsets[j] / (normals[j] @ normals[j])
        direction = np.array([-normals[j, 1], normals[j, 0]]) / np.linalg.norm(normals[j])
        p = (origin - center) / semi_axes
        d = direction / semi_axes
        discriminant = (p @ d) ** 2 - (d @ d) * (p @ p - 1)
        if discriminant <= 0:
            continue
        low, high = (-(p @ d) + np.array([-1, 1]) * np.sqrt(discriminant)) / (d @ d)
        rates = np.delete(normals @ direction, [i, j])
        slack = np.delete(offsets - normals @ origin, [i, j])
        low = (slack[rates < 0] / rates[rates < 0]).max(initial=low)
        high = (slack[rates > 0] / rates[rates > 0]).min(initial=high)
        if high > low:
            yield origin + low * direction, origin + high * direction


def evaluate_modulus(params, points):
    cells = np.array(params["cells"])
    semi_axes = np.array([params["width"], params["height"]]) / 2
    powers = ((points[:, None] - cells[:, :2]) ** 2).sum(axis=2) - cells[:, 2] ** 2
    cell_modulus = cells[powers.argmin(axis=1), np.where(powers.min(axis=1) < 0, 3, 4)]
    in_spheroid = (((points - params["centre"]) / semi_axes) ** 2).sum(axis=1) < 1
    return np.where(in_spheroid, cell_modulus, params["hydrogel"])


def build_fitted_mesh(params, cell_size, degree):
    gmsh.clear()
    occ = gmsh.model.occ
    square = occ.addRectangle(-400, -400, 0, 800, 800)
    tools = [(2, occ.addDisk(*params["centre"], 0, params["width"] / 2, params["height"] / 2))]
    tools += [(2, occ.addDisk(x, y, 0, radius, radius)) for x, y, radius, *_ in params["cells"]]
    for start, end in find_cell_boundaries(params):
        tools.append((1, occ.addLine(occ.addPoint(*start, 0), occ.addPoint(*end, 0))))
    occ.fragment([(2, square)], tools)
    occ.synchronize()
    for _, tag in gmsh.model.getEntities(2):
        gmsh.model.addPhysicalGroup(2, [tag], tag)
    for point in gmsh.model.getEntities(0):
        is_corner = abs(gmsh.model.getValue(*point, [])[0]) > 399
        gmsh.model.mesh.setSize([point], min(15 * cell_size, 270) if is_corner else cell_size)
    gmsh.model.mesh.generate(2)
    gmsh.model.mesh.setOrder(degree)
    return model_to_mesh(gmsh.model, MPI.COMM_SELF, 0, gdim=2)


def solve_plain(params, cell_size, degree, curved=True):
    """Return the displacement, in um, as a dolfinx function."""
    mesh_data = build_fitted_mesh(params, cell_size, degree if curved else 1)
    domain = mesh_data.mesh
    tags = mesh_data.cell_tags
    space = fem.functionspace(domain, ("Lagrange", degree, (2,)))
    modulus = fem.Function(fem.functionspace(domain, ("DG", 0)))
    cell_centers = modulus.function_space.tabulate_dof_coordinates()[:, :2]
    cell_moduli = evaluate_modulus(params, cell_centers)
    for tag in np.unique(tags.values):
        modulus.x.array[tags.find(tag)] = np.median(cell_moduli[tags.find(tag)])

    def build_dirichlet_bc(component, value, dimension, marker):
        entities = mesh.locate_entities_boundary(domain, dimension, marker)
        dofs = fem.locate_dofs_topological(space.sub(component), dimension, entities)
        return fem.dirichletbc(value, dofs, space.sub(component))

    domain.topology.create_connectivity(0, 2)
    bcs = [
        build_dirichlet_bc(1, -params["compression"], 1, lambda x: np.isclose(x[1], 400)),
        build_dirichlet_bc(1, 0.0, 1, lambda x: np.isclose(x[1], -400)),
        build_dirichlet_bc(0, 0.0, 0, lambda x: np.isclose(x[0] + x[1], -800)),
    ]
    u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
    strain = ufl.sym(ufl.grad(u))
    stress = strain + POISSON / (1 - 2 * POISSON) * ufl.tr(strain) * ufl.Identity(2)
    return LinearProblem(
        modulus / (1 + POISSON) * ufl.inner(stress, ufl.grad(v)) * ufl.dx(degree=2 * degree - 1),
        ufl.inner(fem.Constant(domain, (0.0, 0.0)), v) * ufl.dx(degree=1),
        bcs=bcs,
        petsc_options_prefix="plain_",
        petsc_options={"ksp_type": "preonly", "pc_type": "lu", "ksp_error_if_not_converged": True},
    ).solve()


def evaluate_phase(solution):
    """Return the unwrapped phase at the pixel centers, [256, 256]."""
    domain = solution.function_space.mesh
    tree = geometry.bb_tree(domain, 2, padding=1e-6)
    hits = geometry.compute_colliding_cells(
        domain, geometry.compute_collisions_points(tree, PIXEL_CENTERS), PIXEL_CENTERS
    )
    assert np.diff(hits.offsets).all()
    upward = solution.eval(PIXEL_CENTERS, hits.array[hits.offsets[:-1]], tol=1e-3, maxit=200)[:, 1]
    return 4 * np.pi * 1.4 / 0.8 * upward.reshape(256, 256)
