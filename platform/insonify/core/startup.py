"""Shorten startup: run the garbage collector less often, and import in the background."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

FULL_GC_THRESHOLD = 100
"""The oldest generation's threshold. A full collection traverses every imported module."""


@contextmanager
def defer_full_gc() -> Iterator[None]:
    """Make full collections rare within the block, in a process that belongs to the user."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], max(thresholds[2], FULL_GC_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def configure_gc() -> None:
    """Make full collections rare and skip the one at exit, in a process that insonify owns."""
    gc.set_threshold(*gc.get_threshold()[:2], FULL_GC_THRESHOLD)
    atexit.register(_freeze_gc)


def _freeze_gc() -> None:
    # Triton, which PyTorch's optimizers import, would report its uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


@contextmanager
def import_in_background(*module_names: str) -> Iterator[None]:
    """Import modules in a thread while the block waits. The block must not import them itself."""
    from concurrent.futures import ThreadPoolExecutor

    with defer_full_gc(), ThreadPoolExecutor(1) as executor:
        modules = executor.map(import_module, module_names)
        yield
        # Raises any error of the imports.
        list(modules)
