"""Reading a simulation's parameters from a dict or a JSON file."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from insonify.core.paths import PathLike
from insonify_sims.problem import InputError, Params, require

MAX_PARAMS_BYTES = 2**25
MAX_PARAMS_DEPTH = 32


def read_params(source: Params | PathLike) -> Params:
    """Return `source`, or the JSON object in that file, after checking its size and depth."""
    if isinstance(source, str | Path):
        return _read_json_object(source)
    require(
        isinstance(source, Mapping),
        f"params must be a dict or a JSON file, not {type(source).__name__}.",
    )
    require(_is_within_max_depth(source), f"params is nested over {MAX_PARAMS_DEPTH} levels deep.")
    return source


def _read_json_object(path: PathLike) -> Params:
    with Path(path).open("rb") as file:
        content = file.read(MAX_PARAMS_BYTES + 1)
    require(
        len(content) <= MAX_PARAMS_BYTES,
        f"{path} is over the limit of {MAX_PARAMS_BYTES:,} bytes: pass a large field with --x.",
    )
    depth_message = f"{path} is nested over {MAX_PARAMS_DEPTH} levels deep."
    try:
        params = json.loads(content)
    except RecursionError:
        raise InputError(depth_message) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    require(isinstance(params, dict), f"{path} must hold one JSON object.")
    require(_is_within_max_depth(params), depth_message)
    return params


def _is_within_max_depth(params: Params) -> bool:
    containers: list[Collection[object]] = [params]
    for _ in range(MAX_PARAMS_DEPTH):
        # Keyed by identity, so that a cyclic container does not multiply.
        children: dict[int, Collection[object]] = {}
        for container in containers:
            items = container.values() if isinstance(container, Mapping) else container
            children |= {id(item): item for item in items if isinstance(item, dict | list | tuple)}
        containers = list(children.values())
    return not containers
