"""Load a `Problem` from a user's `FILE.py:NAME`, in a form that workers can unpickle."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, make_dataclass, replace
from pathlib import Path
from typing import Any

from insonify.core.config import Settings, validate_settings
from insonify.simulation.user_code import (
    CodeBundle,
    UserObject,
    create_bundle,
    enter_script_directory,
    import_object,
    parse_reference,
)
from insonify_sims.problem import Problem, require
from insonify_sims.problem.random_state import preserve_random_state

FUNCTION_FIELDS = ("prior", "forward", "safer_forward", "noise", "predict")

_problems_by_bundle: dict[str, Problem] = {}


@dataclass(frozen=True)
class BundledFunction:
    """A proxy for a function of a user's problem, which is pickled as the problem's files."""

    bundle: CodeBundle
    settings: Mapping[str, object]
    field_name: str
    """The `Problem` field that holds the function."""
    inversion_name: str = ""
    """The function's key, if the field is `inversions`."""

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        function = self.__wrapped__
        with enter_script_directory(self.bundle.load().directory):
            return function(*arguments, **keywords)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's function, which is imported on this process's first use."""
        if self.bundle.id not in _problems_by_bundle:
            user_object = self.bundle.load()
            settings = _resolve_settings(user_object, self.settings)
            _problems_by_bundle[self.bundle.id] = _build_problem(user_object, settings)
        function = getattr(_problems_by_bundle[self.bundle.id], self.field_name)
        return function[self.inversion_name] if self.inversion_name else function


def load_problem(reference: str | Path, settings: Settings) -> Problem:
    """Load a `Problem`, or call a factory of one with `settings` as its keyword arguments."""
    # A script may seed the global generators as it is imported.
    with preserve_random_state():
        user_object = import_object(parse_reference(reference, "problem"), (Problem,))
        resolved_settings = _resolve_settings(user_object, settings)
        problem = _build_problem(user_object, resolved_settings)
    is_single_path = isinstance(problem.files, str | Path)
    bundle = create_bundle(user_object, [str(problem.files)] if is_single_path else problem.files)
    _problems_by_bundle[bundle.id] = problem

    functions: dict[str, Any] = {
        name: BundledFunction(bundle, resolved_settings, name)
        for name in FUNCTION_FIELDS
        if getattr(problem, name)
    }
    inversions = {
        name: BundledFunction(bundle, resolved_settings, "inversions", name)
        for name in problem.inversions
    }
    description = replace(
        problem.description, settings=resolved_settings, digest=bundle.digest, origin="own"
    )
    return replace(problem, description=description, inversions=inversions, **functions)


def get_bundle(problem: Problem) -> CodeBundle | None:
    """Return the problem's files, or None if it was not loaded from a file."""
    return problem.prior.bundle if isinstance(problem.prior, BundledFunction) else None


def _resolve_settings(user_object: UserObject, settings: Settings) -> dict[str, Any]:
    """Validate `settings` against the factory's signature, and fill in its defaults."""
    object_name = user_object.reference.object_name
    if callable(user_object.value):
        return asdict(
            validate_settings(_make_settings_class(user_object.value, object_name), settings)
        )
    require(
        not settings, f"{object_name} has no settings: make it a function with keyword arguments."
    )
    return {}


def _build_problem(user_object: UserObject, settings: Mapping[str, object]) -> Problem:
    problem = user_object.call(**settings) if callable(user_object.value) else user_object.value
    path, object_name = user_object.reference
    require(
        isinstance(problem, Problem),
        f"{object_name} in {path.name} must be a Problem, or a function that returns one; got "
        f"{type(problem).__name__}.",
    )
    return problem


def _make_settings_class(factory: Callable[..., object], factory_name: str) -> type:
    """Return a dataclass with a field for each of the factory's parameters."""
    fields = []
    for parameter in inspect.signature(factory, eval_str=True).parameters.values():
        require(
            parameter.default is not parameter.empty,
            f"{factory_name} must be a Problem, or a function that returns one and has a default "
            f"for each parameter; {parameter.name} has none.",
        )
        fields.append((parameter.name, _infer_type(parameter), _make_field(parameter.default)))
    return make_dataclass("Settings", fields)


def _infer_type(parameter: inspect.Parameter) -> object:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    # A numeric default does not determine a type: `1` may stand for any float.
    default_type = type(parameter.default)
    return default_type if default_type in (bool, str) else Any


def _make_field(default: object) -> object:
    # A dataclass accepts a mutable default only from a factory.
    return field(default_factory=lambda: default)
