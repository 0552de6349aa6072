"""The `inclusion` solve as a plain script: mesh with gmsh, solve, then locate the pixels."""

from insonify_sims.finite_elements import start_dolfinx

start_dolfinx()

import gmsh  # noqa: E402
import numpy as np  # noqa: E402
import ufl  # noqa: E402
from dolfinx import fem, geometry, mesh  # noqa: E402
from dolfinx.fem.petsc import LinearProblem  # noqa: E402
from dolfinx.io.gmsh import model_to_mesh  # noqa: E402
from mpi4py import MPI  # noqa: E402

gmsh.initialize(interruptible=False, readConfigFiles=False)
gmsh.option.setNumber("General.Terminal", 0)
COORDINATES = (np.arange(56) + 0.5) / 56
PIXEL_CENTERS = np.array([[x, y, 0] for y in COORDINATES[::-1] for x in COORDINATES])


def build_fitted_mesh(center, cell_size, degree):
    gmsh.clear()
    occ = gmsh.model.occ
    square = occ.addRectangle(0, 0, 0, 1, 1)
    disc = occ.addDisk(*center, 0, 0.12, 0.12)
    surfaces, _ = occ.fragment([(2, square)], [(2, disc)])
    occ.synchronize()
    # The disc has the smaller area, and so gets the label 1.
    surfaces.sort(key=lambda surface: occ.getMass(*surface))
    for label, (_, tag) in enumerate(surfaces, 1):
        gmsh.model.addPhysicalGroup(2, [tag], label)
    gmsh.option.setNumber("Mesh.MeshSizeMax", cell_size)
    gmsh.model.mesh.generate(2)
    gmsh.model.mesh.setOrder(degree)
    return model_to_mesh(gmsh.model, MPI.COMM_SELF, 0, gdim=2)


def solve_plain(center, cell_size, degree):
    """Return the vertical displacement [56, 56], in cm."""
    mesh_data = build_fitted_mesh(center, cell_size, degree)
    domain = mesh_data.mesh
    space = fem.functionspace(domain, ("Lagrange", degree, (2,)))
    mu = fem.Function(fem.functionspace(domain, ("DG", 0)))
    mu.x.array[:] = 0.1
    mu.x.array[mesh_data.cell_tags.find(1)] = 1.5

    def build_dirichlet_bc(component, value, dimension, marker):
        entities = mesh.locate_entities_boundary(domain, dimension, marker)
        dofs = fem.locate_dofs_topological(space.sub(component), dimension, entities)
        return fem.dirichletbc(value, dofs, space.sub(component))

    domain.topology.create_connectivity(0, 2)
    bcs = [
        build_dirichlet_bc(1, -0.01, 1, lambda x: np.isclose(x[1], 1)),
        build_dirichlet_bc(1, 0.0, 1, lambda x: np.isclose(x[1], 0)),
        build_dirichlet_bc(0, 0.0, 0, lambda x: np.isclose(x[0] + x[1], 0)),
    ]
    u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
    strain = ufl.sym(ufl.grad(u))
    stress = 2 * mu * strain + 2 * mu * ufl.tr(strain) * ufl.Identity(2)
    solution = LinearProblem(
        ufl.inner(stress, ufl.sym(ufl.grad(v))) * ufl.dx(degree=2 * degree - 2),
        ufl.inner(fem.Constant(domain, (0.0, 0.0)), v) * ufl.dx(degree=1),
        bcs=bcs,
        petsc_options_prefix="plain_",
        petsc_options={"ksp_type": "preonly", "pc_type": "lu", "ksp_error_if_not_converged": True},
    ).solve()

    candidates = geometry.compute_collisions_points(geometry.bb_tree(domain, 2), PIXEL_CENTERS)
    hits = geometry.compute_colliding_cells(domain, candidates, PIXEL_CENTERS)
    assert np.diff(hits.offsets).all()
    return solution.eval(PIXEL_CENTERS, hits.array[hits.offsets[:-1]])[:, 1].reshape(56, 56)
