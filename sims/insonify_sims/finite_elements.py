"""Initialize dolfinx and compile its forms, safely across many short-lived processes."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from insonify_sims.problem import InsonifyError

if TYPE_CHECKING:
    import ufl
    from dolfinx import fem
    from mpi4py import MPI

SINGLE_NODE_MPI_ENV = {"UCX_TLS": "self,sm"}
"""Without these variables MPI listens on every network interface, with no authentication."""
SHARED_SOLVES_ENV_VAR = "INSONIFY_SHARED_SOLVES"
"""Set when all ranks of `MPI.COMM_WORLD` receive the same solve requests."""


@cache
def start_dolfinx() -> None:
    """Initialize MPI and PETSc without network listeners. Call this before importing dolfinx.

    Raises:
        InsonifyError: If dolfinx or one of its dependencies is not installed.
    """
    has_mpi_launcher = "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ
    defaults = {} if has_mpi_launcher else SINGLE_NODE_MPI_ENV
    added_variables = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        importlib.import_module("mpi4py.MPI")
        importlib.import_module("petsc4py").init(["insonify", "-no_signal_handler"])
        importlib.import_module("dolfinx")
    except ModuleNotFoundError as error:
        raise InsonifyError(
            f"This needs dolfinx, and {error.name} is missing: use a conda environment with "
            "fenics-dolfinx, mpich and scikit-sparse from conda-forge, as in environment.yml."
        ) from error
    finally:
        for name in added_variables:
            del os.environ[name]


def communicator() -> MPI.Intracomm:
    """Return the MPI communicator of the ranks that share each solve, after `start_dolfinx`.

    The forward function of a `Problem` with `parallel=True` builds its mesh on this communicator,
    and returns the complete result on every rank.

    Returns:
        `MPI.COMM_WORLD` in a solver process that insonify launched with several ranks, and
        `MPI.COMM_SELF` in any other process.

    Raises:
        InsonifyError: If dolfinx or one of its dependencies is not installed.
    """
    start_dolfinx()
    from mpi4py import MPI

    return MPI.COMM_WORLD if SHARED_SOLVES_ENV_VAR in os.environ else MPI.COMM_SELF


def compile_form(form: ufl.Form) -> fem.Form:
    """Compile a form that is defined on a dolfinx mesh."""
    from dolfinx import fem
    from mpi4py import MPI

    # Only one rank holds the lock at a time, so a collective compilation would deadlock.
    with _lock_form_cache() as jit_options:
        return fem.form(form, jit_options=jit_options, jit_comm=MPI.COMM_SELF)


def compile_unbound_form(form: ufl.Form, dtype: type) -> fem.forms.CompiledForm:
    """Compile a form that `fem.create_form` can then bind to any number of meshes."""
    from dolfinx import fem
    from mpi4py import MPI

    with _lock_form_cache() as jit_options:
        return fem.compile_form(MPI.COMM_SELF, form, {"scalar_type": dtype}, jit_options)


@contextmanager
def _lock_form_cache() -> Iterator[dict[str, Path]]:
    """Yield the JIT options while holding a file lock, which is released if the process dies."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache_directory = cache_home / "insonify/forms"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / ".lock"):
        # FFCx treats a source file without its marker as a compilation that is still running.
        for source in cache_directory.glob("*.c"):
            if not source.with_suffix(".c.cached").exists():
                source.unlink()
        yield {"cache_dir": cache_directory}
