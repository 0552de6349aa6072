"""The conductivity of a plate, from 32 thermometers on its edge, as heat crosses it two ways."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

from insonify import Description, GaussianNoise, Problem, Quantity


def problem(pixels: int = 16, noise: float = 0.002):
    plate = mesh.create_unit_square(MPI.COMM_SELF, pixels, pixels, mesh.CellType.quadrilateral)
    space, cells = (fem.functionspace(plate, kind) for kind in (("Lagrange", 2), ("DG", 0)))
    # k is the conductivity of each cell, and heading the direction of the applied heat flux.
    k, heading = fem.Function(cells), fem.Constant(plate, (0.0, 0.0))
    u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
    heat = LinearProblem(
        k * ufl.dot(ufl.grad(u), ufl.grad(v)) * ufl.dx + 0.5 * u * v * ufl.ds,
        ufl.dot(heading, ufl.FacetNormal(plate)) * v * ufl.ds,
        petsc_options={"ksp_type": "preonly", "pc_type": "lu", "ksp_error_if_not_converged": True},
        petsc_options_prefix="heat",
    )
    # Each cell's pixel indices; level counts from the bottom, and image rows from the top.
    column, level = (cells.tabulate_dof_coordinates()[:, :2] * pixels).astype(int).T
    # Eight sensors on each edge, as complex coordinates, each read at its nearest node.
    bottom = (np.arange(8) - 3.5) / 8 - 0.5j
    sensors = np.outer(1j ** np.arange(4), bottom).ravel() + 0.5 + 0.5j
    nodes = abs(space.tabulate_dof_coordinates() @ [1, 1j, 0] - sensors[:, None]).argmin(axis=1)
    # A cosine basis with decaying amplitudes, for the log conductivity.
    waves = np.cos(np.pi * np.outer((np.arange(pixels) + 0.5) / pixels, range(6)))
    waves /= 1 + (np.arange(6) / 3) ** 2

    def prior(random):
        return np.exp(0.25 * waves @ random.normal(size=(6, 6)) @ waves.T)

    def temperatures(direction):
        heading.value = direction
        return heat.solve().x.array[nodes]

    def forward(x):
        k.x.array[:] = x[pixels - 1 - level, column]
        return [temperatures((1, 0)), temperatures((0, 1))]

    description = Description(
        "heat",
        Quantity("conductivity", "W/(m K)", (pixels, pixels), extent=(0, 1, 0, 1), length_unit="m"),
        Quantity("temperature", "K", (2, 32), channels=("heated on the right", "heated on top")),
        GaussianNoise(noise),
    )
    return Problem(description, prior, forward)
