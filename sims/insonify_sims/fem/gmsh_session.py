"""Use gmsh's global state without affecting, or depending on, other users in the process."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import gmsh

GMSH_OPTIONS = {
    "General.Terminal": 0,
    "Mesh.Algorithm": 6,
    "Mesh.Algorithm3D": 1,
    "Mesh.Binary": 0,
    "Mesh.ElementOrder": 1,
    "Mesh.HighOrderOptimize": 0,
    "Mesh.MeshSizeExtendFromBoundary": 1,
    "Mesh.MeshSizeFactor": 1,
    "Mesh.MeshSizeFromCurvature": 0,
    "Mesh.MeshSizeFromPoints": 1,
    "Mesh.MeshSizeMax": 1e22,
    "Mesh.MeshSizeMin": 0,
    "Mesh.MshFileVersion": 4.1,
    "Mesh.RecombineAll": 0,
    "Mesh.SaveAll": 0,
    "Mesh.SubdivisionAlgorithm": 0,
}

_lock = threading.Lock()


@contextmanager
def open_gmsh_model() -> Iterator[None]:
    """Make an empty model current, with `GMSH_OPTIONS`. Restore the model and options on exit."""
    with _lock:
        if not gmsh.isInitialized():
            gmsh.initialize(readConfigFiles=False, interruptible=False)
        previous_model = gmsh.model.getCurrent()
        previous_options = {name: gmsh.option.getNumber(name) for name in GMSH_OPTIONS}
        _set_options(GMSH_OPTIONS)
        gmsh.model.add("insonify")
        try:
            yield
        finally:
            gmsh.model.remove()
            gmsh.model.setCurrent(previous_model)
            _set_options(previous_options)


def _set_options(options: Mapping[str, float]) -> None:
    for name, value in options.items():
        gmsh.option.setNumber(name, value)
