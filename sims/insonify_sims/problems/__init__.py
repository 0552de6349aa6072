"""The built-in problems. Each package exposes a `Settings` dataclass and `build(settings)`.

The packages use the same module names for the same responsibilities:

- `__init__`: assembles the `Problem`. Its docstring is the summary that users see.
- `settings`: `Settings` and its validation. The attribute docstrings are shown to users.
- `prior`: draws parameters, and validates those that a user provides.
- `forward`: maps parameters to x and y, and predicts y from a sampled x.
- `solver`: the numerical solver. If it needs dolfinx, `forward` imports it on first use.
- `baseline`: a classical inversion that is specific to the problem, if it has one.
"""

import importlib
import pkgutil
from types import ModuleType


def list_problem_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def import_problem_module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
