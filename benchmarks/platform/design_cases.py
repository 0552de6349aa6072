"""Run every built-in design, and verify it on a uniformly refined mesh.

Arguments select cases by their 1-based index.
"""

import sys
import time
from dataclasses import replace

import numpy as np

import insonify
from insonify.core.workspace import get_workspace
from insonify_sims.design.mesh import Mesh, label_rows
from insonify_sims.design.terms import Design

TWO_MATERIALS = {"layout": "two-material"}
LONG_RUN = {"starts": 2, "iterations": 600, "regularisation": 1e-7, "binary_penalty": 0.02}
DAMPED_BAND = {"band": 0.02, "loss_factor": 0.01}
CASES = [
    ("material", "sound", {}),
    ("material", "sound", TWO_MATERIALS | LONG_RUN),
    ("material", "sound", DAMPED_BAND | {"starts": 2, "regularisation": 1e-4}),
    ("material", "vibration", {}),
    ("material", "vibration", TWO_MATERIALS),
    ("shape", "sound", {}),
    ("shape", "plate", {}),
]

# Local node indices of quadratic elements.
SUBTRIANGLES = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2], [3, 4, 5]])
SUBEDGES = np.array([[0, 2], [2, 1]])
TRIANGLE_EDGES = np.array([[1, 2], [0, 2], [0, 1]])


def refine_uniformly(mesh, design):
    """Split each triangle into four, and return the new mesh and the design interpolated on it."""
    element = mesh.create_element(2)
    vertices = mesh.cells[:, SUBTRIANGLES].reshape(-1, 3)
    reference_points = element.points[SUBTRIANGLES[:, TRIANGLE_EDGES]].mean(axis=2).reshape(-1, 2)
    midpoints = element.tabulate(0, reference_points)[0, :, :, 0] @ design.nodes[mesh.cells]
    edge_ids = label_rows(np.sort(vertices[:, TRIANGLE_EDGES].reshape(-1, 2)))
    midpoint_indices = len(design.nodes) + edge_ids
    nodes = np.concatenate([design.nodes, np.empty((edge_ids.max() + 1, 2))])
    nodes[midpoint_indices] = midpoints.reshape(-1, 2)
    cells = np.hstack([vertices, midpoint_indices.reshape(-1, 3)])

    groups = dict(mesh.groups)
    for dimension, name in mesh.groups:
        if dimension > 0:
            entities = mesh.get_entity_nodes(dimension)[mesh.find_group(name, [dimension]).mask]
            children = entities[:, SUBTRIANGLES if dimension == 2 else SUBEDGES]
            groups[dimension, name] = np.sort(children.reshape(-1, dimension + 1))

    edges = mesh.get_entity_nodes(1).reshape(-1, 3)
    stiffness = np.ones(len(nodes))
    stiffness[edges[:, :2]] = design.stiffness[edges[:, :2]]
    stiffness[edges[:, 2]] = design.stiffness[edges[:, :2]].mean(axis=1)
    return Mesh(nodes, cells, groups), Design(nodes, stiffness)


def compute_refined_reduction(result):
    # Imported late, because `insonify.design` must start dolfinx first.
    from insonify_sims.design.coupled_solver import CoupledSystem

    study = result.study
    mesh, design = refine_uniformly(study.mesh, result.selected.design)
    model = replace(study, mesh=mesh).build_model()
    system = CoupledSystem(model, min(5, result.selected.degree), study.settings.band)
    return result.initial / system.evaluate(design).value


def print_radius_error(result):
    mesh = result.study.mesh
    hole_nodes = result.after.nodes[mesh.get_node_mask(mesh.find_facets(["hole"]))]
    errors = np.linalg.norm(hole_nodes, axis=1) / np.sqrt(0.5 / np.pi) - 1
    print(f"radius {errors.min():+.3%} to {errors.max():+.3%} of the circle's")


def format_reduction(trial_result):
    suffix = "" if trial_result.holds else "?"
    return f"{trial_result.reduction:.4g}{suffix}"


def main():
    for index in map(int, sys.argv[1:] or range(1, len(CASES) + 1)):
        kind, case, settings = CASES[index - 1]
        start_time = time.perf_counter()
        result = insonify.design(kind, case, get_workspace() / f"case-{index}", settings=settings)
        selected = result.selected
        print(f"{index}. {kind} {case} {settings}: {time.perf_counter() - start_time:.0f} s")
        print(result.verdict)
        print(f"initial {result.initial:.5g}, degree {selected.degree}, {selected.metrics}")
        print("trials:", *map(format_reduction, result.trials))
        print(f"on a finer mesh: {compute_refined_reduction(result):.5g}")
        if case == "plate":
            print_radius_error(result)


if __name__ == "__main__":
    main()
