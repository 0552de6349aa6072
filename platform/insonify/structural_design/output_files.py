"""Write a design's mesh, fields and frequency response."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from insonify.structural_design.result import DesignResult
from insonify_sims.design.case import METERS_PER_UNIT
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.frequency_response import FrequencyResponse
from insonify_sims.design.mesh_io import write_mesh
from insonify_sims.design.postprocessing import write_paraview_files

MESH_FILE = "design.msh"
ARRAYS_FILE = "design.npz"
RESPONSE_FILE = "response.csv"
PARAVIEW_DIRECTORY = "paraview"
PARAVIEW_SUFFIXES = (".pvd", "000000.pvtu", "_p0_000000.vtu")


def remove_stale_files(output_directory: Path) -> None:
    """Remove the outputs that only some cases have, which an earlier design may have left."""
    names = [RESPONSE_FILE, "response.png"]
    for prefix, region, suffix in product(
        ("before", "after"), ("fluid", "control"), PARAVIEW_SUFFIXES
    ):
        names.append(f"{PARAVIEW_DIRECTORY}/{prefix}-{region}{suffix}")
    for name in names:
        (output_directory / name).unlink(missing_ok=True)


def write_data_files(
    result: DesignResult, model: FiniteElementModel, output_directory: Path
) -> list[Path]:
    """Return the written paths, except those of the ParaView files."""
    study, before, after = result.study, result.before, result.after
    paraview_directory = output_directory / PARAVIEW_DIRECTORY
    paraview_directory.mkdir(exist_ok=True)
    write_paraview_files(model, before, paraview_directory, "before")
    write_paraview_files(model, after, paraview_directory, "after")

    mesh_path = output_directory / MESH_FILE
    moved_mesh = replace(study.mesh, nodes=after.nodes)
    write_mesh(moved_mesh, mesh_path, METERS_PER_UNIT[study.case.mesh_unit])
    arrays_path = output_directory / ARRAYS_FILE
    np.savez(
        arrays_path,
        cells=study.mesh.cells,
        control=model.control_mask,
        nodes=after.nodes,
        displacement=after.displacement,
        pressure=after.pressure,
        stiffness=after.stiffness,
    )
    if before.response is None or after.response is None:
        return [mesh_path, arrays_path]
    response_path = output_directory / RESPONSE_FILE
    _write_response(before.response, after.response, response_path)
    return [mesh_path, arrays_path, response_path]


def _write_response(before: FrequencyResponse, after: FrequencyResponse, path: Path) -> None:
    omega = np.union1d(before.omega, after.omega)
    table = np.column_stack([omega / math.tau, before.interpolate(omega), after.interpolate(omega)])
    header = "frequency (Hz),before,after"
    np.savetxt(path, table, fmt="%.10g", delimiter=",", header=header, comments="")
