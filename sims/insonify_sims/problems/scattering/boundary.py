"""The outer boundary of a union of ellipses, divided into quadratic edges for meshing."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from insonify_sims.problem import Array, SolveError
from insonify_sims.problems.scattering.ellipse import Ellipse

MAX_PARAMETER_STEP = 0.5
"""Of t along one edge. A quadratic edge then deviates by 1e-4 of the major axis."""
MAX_TURNING_ANGLE = 0.7
MAX_SAGITTA_FRACTION = 0.12
"""Limit on an edge's distance from its chord, relative to its distance to another ellipse."""
MAX_LENGTH_NEAR_SENSOR = 1.5
"""Limit on an edge's length, relative to its distance to the nearest sensor."""
MIN_ARC_ANGLE = 1e-6
MAX_BISECTIONS = 10


class Loop(NamedTuple):
    """Edge i runs counterclockwise from vertices[i] through midpoints[i] to vertices[i + 1]."""

    vertices: Array
    midpoints: Array


class _Arc(NamedTuple):
    vertices: Array
    midpoints: Array
    end: complex


def discretize_boundary(
    ellipses: Sequence[Ellipse], sensors: Array, cell_size: float, refinement: float
) -> list[Loop]:
    """Return one loop per connected body. Enclosed cavities carry no sound, and are omitted."""
    distinct = _remove_duplicates(ellipses)
    arcs = []
    for ellipse in distinct:
        others = [other for other in distinct if other is not ellipse]
        for interval in _find_exposed_intervals(ellipse, others):
            t = _subdivide_interval(ellipse, others, interval, sensors, cell_size, refinement)
            points = ellipse.compute_points(t)
            midpoints = ellipse.compute_points((t[1:] + t[:-1]) / 2)
            arcs.append(_Arc(points[:-1], midpoints, points[-1]))
    loops = _join_arcs(arcs)
    bodies = [loop for loop in loops if _compute_signed_area(loop) > 0]
    cavities = [loop for loop in loops if _compute_signed_area(loop) < 0]
    return [
        body
        for body in bodies
        if not any(_contains_point(cavity, body.vertices[0]) for cavity in cavities)
    ]


def _remove_duplicates(ellipses: Sequence[Ellipse]) -> list[Ellipse]:
    return [
        ellipse
        for index, ellipse in enumerate(ellipses)
        if not any(_are_coincident(ellipse, earlier) for earlier in ellipses[:index])
    ]


def _are_coincident(first: Ellipse, second: Ellipse) -> bool:
    # Five points determine a conic.
    radii = second.compute_normalized_radius(first.compute_points(np.arange(5.0)))
    return np.allclose(radii, 1, rtol=0, atol=1e-7)


def _find_exposed_intervals(
    ellipse: Ellipse, others: Sequence[Ellipse]
) -> list[tuple[float, float]]:
    """Return the intervals of t in which the ellipse lies outside all `others`."""
    breakpoints = sorted(t for other in others for t in ellipse.find_intersections(other)) or [0.0]
    intervals = []
    for start, stop in itertools.pairwise([*breakpoints, breakpoints[0] + 2 * np.pi]):
        midpoint = ellipse.compute_points(np.array((start + stop) / 2))
        is_exposed = all(other.compute_normalized_radius(midpoint) > 1 for other in others)
        if is_exposed and stop - start > MIN_ARC_ANGLE:
            intervals.append((start, stop))
    return intervals


def _subdivide_interval(
    ellipse: Ellipse,
    others: Sequence[Ellipse],
    interval: tuple[float, float],
    sensors: Array,
    cell_size: float,
    refinement: float,
) -> Array:
    """Return uniform values of t, bisected at high curvature, in narrow gaps and near sensors."""
    start, stop = interval
    step = min(MAX_PARAMETER_STEP, cell_size / ellipse.semi_major) / refinement
    t = np.linspace(start, stop, 1 + int(np.ceil((stop - start) / step)))
    for _ in range(MAX_BISECTIONS):
        t_mid = (t[1:] + t[:-1]) / 2
        midpoints = ellipse.compute_points(t_mid)
        lengths = np.abs(np.diff(ellipse.compute_points(t)))
        tangents = ellipse.compute_tangents(t)
        turning_angles = np.angle(tangents[1:] / tangents[:-1])
        sagittas = lengths * turning_angles / 8
        normals = -1j * np.sign(ellipse.compute_tangents(t_mid))
        ray_lengths = [other.cast_rays(midpoints, normals) for other in others]
        clearances = np.min(ray_lengths, axis=0, initial=np.inf)
        sensor_distances = np.abs(midpoints[:, None] - sensors).min(axis=1)
        is_too_coarse = (
            (turning_angles > MAX_TURNING_ANGLE / refinement)
            | (sagittas > MAX_SAGITTA_FRACTION * clearances / refinement)
            | (lengths > MAX_LENGTH_NEAR_SENSOR * sensor_distances)
        )
        if not is_too_coarse.any():
            break
        t = np.sort(np.concatenate([t, t_mid[is_too_coarse]]))
    return t


def _join_arcs(arcs: list[_Arc]) -> list[Loop]:
    """Chain the arcs into loops: the successor of an arc starts where that arc ends."""
    start_points = np.array([arc.vertices[0] for arc in arcs])
    successors = [int(np.abs(start_points - arc.end).argmin()) for arc in arcs]
    if len(set(successors)) < len(arcs):
        raise SolveError("The boundaries of two ellipses touch without crossing: move one of them.")
    loops = []
    remaining = list(range(len(arcs)))
    while remaining:
        chain = [remaining[0]]
        while successors[chain[-1]] != chain[0]:
            chain.append(successors[chain[-1]])
        remaining = [index for index in remaining if index not in chain]
        vertices = np.concatenate([arcs[index].vertices for index in chain])
        midpoints = np.concatenate([arcs[index].midpoints for index in chain])
        loops.append(Loop(vertices, midpoints))
    return loops


def _compute_signed_area(loop: Loop) -> float:
    points = np.column_stack([loop.vertices, loop.midpoints]).ravel()
    return float((points.conj() * np.roll(points, -1)).imag.sum() / 2)


def _contains_point(loop: Loop, point: complex) -> bool:
    offsets = loop.vertices - point
    winding_angle = np.angle(np.roll(offsets, -1) / offsets).sum()
    return bool(abs(winding_angle) > np.pi)
