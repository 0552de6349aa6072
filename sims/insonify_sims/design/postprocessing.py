"""Compute a design's nodal fields and frequency response, and export them for ParaView."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from dolfinx import fem, io
from mpi4py import MPI

from insonify_sims.design.assembly import Assembler
from insonify_sims.design.coupled_solver import CoupledSystem
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.frequency_response import FrequencyResponse, KrylovExpansion
from insonify_sims.design.mesh import Mesh
from insonify_sims.design.terms import PRESSURE_FIELD, Design
from insonify_sims.problem import Array


class NodalFields(NamedTuple):
    """A design's solution at the mesh nodes. Complex values are amplitudes of exp(-i omega t)."""

    nodes: Array
    """Coordinates in m, [node, axis]."""
    displacement: Array
    """In m, complex, [node, axis]. NaN outside the solids."""
    pressure: Array
    """In Pa, complex, [node]. NaN in the solids and the absorbing layer."""
    stiffness: Array
    """The factor on the moduli, [node]. NaN outside the control region."""
    response: FrequencyResponse | None
    """The objective at nearby frequencies; None in a static case."""


def compute_nodal_fields(
    system: CoupledSystem, design: Design, response_half_width: float
) -> NodalFields:
    """Solve at the case's frequency. `response_half_width` is relative to that frequency."""
    model, assembler = system.model, system.assembler
    solution = system.solve(design)
    displacement = [
        assembler.evaluate_field(solution.state, axis, model.solid_mask) for axis in model.axes
    ]
    # The stiffness is piecewise linear: interpolate it to the edge midpoints.
    stiffness = design.stiffness.copy()
    edges = model.mesh.get_entity_nodes(1).reshape(-1, 3)
    stiffness[edges[:, 2]] = stiffness[edges[:, :2]].mean(axis=1)
    response = None
    if solution.omega:
        response = KrylovExpansion(solution, response_half_width).compute_response()
    return NodalFields(
        nodes=design.nodes,
        displacement=np.column_stack(displacement),
        pressure=assembler.evaluate_field(solution.state, PRESSURE_FIELD, model.fluid_mask),
        stiffness=np.where(model.mesh.get_node_mask(model.control_mask), stiffness, np.nan),
        response=response,
    )


def write_paraview_files(
    model: FiniteElementModel, fields: NodalFields, output_directory: Path, prefix: str
) -> None:
    """Write PREFIX-solid.pvd, PREFIX-fluid.pvd and PREFIX-control.pvd, skipping empty regions."""
    regions = {
        "solid": (model.solid_mask, _split_complex_field("displacement", fields.displacement)),
        "fluid": (model.fluid_mask, _split_complex_field("pressure", fields.pressure)),
        "control": (model.control_mask, {"stiffness": fields.stiffness}),
    }
    for region, (cell_mask, arrays) in regions.items():
        if not cell_mask.any():
            continue
        node_indices, cells = np.unique(model.mesh.cells[cell_mask], return_inverse=True)
        assembler = Assembler(Mesh(fields.nodes[node_indices], cells, groups={}), degree=2)
        functions = []
        for name, values in arrays.items():
            space = assembler.vector_space if values.ndim == 2 else assembler.scalar_space
            function = fem.Function(space, name=name)
            assembler.set_nodal_values(function, values[node_indices])
            functions.append(function)
        with io.VTKFile(MPI.COMM_SELF, output_directory / f"{prefix}-{region}.pvd", "w") as file:
            file.write_function(functions)


def _split_complex_field(name: str, values: Array) -> dict[str, Array]:
    return {
        f"{name}_real": values.real,
        f"{name}_imag": values.imag,
        f"{name}_amplitude": np.linalg.norm(values.reshape(len(values), -1), axis=1),
    }
