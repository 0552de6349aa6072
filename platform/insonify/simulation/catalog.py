"""Resolve references to problems, and list the built-in ones."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from insonify.core.config import (
    Settings,
    describe_settings,
    expand_ranges,
    require_known,
    validate_settings,
)
from insonify.simulation.problem_loader import load_problem
from insonify.simulation.user_code import is_file_reference, parse_reference
from insonify_sims import problems as built_in
from insonify_sims.problem import (
    FULL_VIEW,
    Description,
    ModelError,
    Problem,
    encode_description,
    require,
)
from insonify_sims.problem.adaptation import adopt_inferred_fields

type ProblemLike = str | Path | Problem
"""A built-in problem's name, `FILE.py:NAME`, or a `Problem`."""


def resolve_problem(problem: ProblemLike, settings: Settings = None) -> Problem:
    """Return the `Problem` that a name or a file reference stands for, built with `settings`."""
    if isinstance(problem, Problem):
        require(
            not settings,
            "settings apply only if problem is a name or FILE.py:NAME; got a built Problem.",
        )
        return problem
    require(
        isinstance(problem, str | Path),
        f"problem must be a name, FILE.py:NAME or a Problem, got {type(problem).__name__}.",
    )
    if is_file_reference(problem):
        return load_problem(problem, settings)
    require_known(str(problem), built_in.list_problem_names(), "problem")
    module = built_in.import_problem_module(str(problem))
    resolved = module.build(
        validate_settings(module.Settings, expand_ranges(module.Settings, settings))
    )
    return replace(resolved, description=replace(resolved.description, origin="built-in"))


def get_problem_source(problem: ProblemLike) -> str:
    """Return the problem's `FILE.py:NAME` with an absolute path, or "" if it has no file."""
    if isinstance(problem, Problem) or not is_file_reference(problem):
        return ""
    return str(parse_reference(problem, "problem"))


def find_model_problem(
    description: Description, source: str, override: ProblemLike | None
) -> Problem | None:
    """Find the problem that a model was trained on.

    Args:
        description: The model's description.
        source: The `FILE.py:NAME` that its dataset recorded, or "".
        override: A problem to use instead. Only its shapes must match the model's. If it declares
            no model errors, it gets the model's.

    Returns:
        The problem, or None if it is not built in and its file is unavailable.

    Raises:
        InputError: The problem's files have changed, or `override` has other shapes.
    """
    if override is not None:
        problem = _resolve_override(override, description)
        errors = problem.description.model_errors or description.model_errors
        return adopt_description(_replace_model_errors(problem, errors), description)
    if description.origin == "built-in":
        require_known(description.name, built_in.list_problem_names(), "problem")
        problem = resolve_problem(description.name, description.settings)
    elif source and parse_reference(source, "problem").path.exists():
        problem = resolve_problem(source, description.settings)
    else:
        return None
    require(
        problem.description.digest == description.digest,
        f"The files of {source or description.name} have changed since the model's dataset was "
        "generated. To use their current version, pass --problem.",
    )
    # Training may have replaced the problem's own errors.
    return adopt_description(_replace_model_errors(problem, description.model_errors), description)


def _replace_model_errors(problem: Problem, errors: tuple[ModelError, ...]) -> Problem:
    if errors == problem.description.model_errors:
        return problem
    return replace(problem, description=replace(problem.description, model_errors=errors))


def adopt_description(problem: Problem, stored: Description) -> Problem:
    """Give `problem` the precision and the scalars' names that were inferred for its dataset."""
    description = adopt_inferred_fields(problem.description, stored)
    return (
        problem if description == problem.description else replace(problem, description=description)
    )


def _resolve_override(override: ProblemLike, description: Description) -> Problem:
    settings = None if isinstance(override, Problem) else description.settings
    problem = resolve_problem(override, settings)
    x, y = problem.description.x, problem.description.y
    expected_y_shape = description.full_shape or description.y.shape
    require(
        x.shape == description.x.shape and y.shape == expected_y_shape,
        f"problem has x of shape {x.shape} and y of shape {y.shape}, but the model needs "
        f"{description.x.shape} and {expected_y_shape}.",
    )
    return problem


def problems() -> list[dict[str, Any]]:
    """List the built-in problems, at their default settings.

    Returns:
        A JSON-compatible dict for each problem, with the keys `name`; `summary`; `x` and `y`, each
        with its name, shape and unit; `views`, the subsets of y that a model can be trained on;
        `methods`, the classical inversions; and `settings`, each with its `default` and `meaning`.
    """
    return [_describe_problem(name) for name in built_in.list_problem_names()]


def _describe_problem(name: str) -> dict[str, Any]:
    module = built_in.import_problem_module(name)
    problem = resolve_problem(name)
    description = encode_description(problem.description)
    return {
        "name": name,
        "summary": module.__doc__,
        "x": description["x"],
        "y": description["y"],
        "views": [FULL_VIEW, *description["views"]],
        "methods": list(problem.inversions),
        "settings": describe_settings(module.Settings),
    }
