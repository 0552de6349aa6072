"""Seed the generators that a user's code shares between calls, and restore them afterwards.

Every worker imports the user's file, so a module-level seed would give each the same sequence.
"""

import gc
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from insonify_sims.problem.errors import is_user_file
from insonify_sims.problem.quantity import Array

MAX_VISITED_OBJECTS = 20_000
SEED_WORDS = 4
"""The 32-bit words that seed one generator. With one, seeds would collide within 100,000 rows."""

_NUMPY_GLOBAL_GENERATOR = np.random.mtrand._rand


def find_generators(functions: Sequence[object]) -> list[Any]:
    """Return the generators in the closures, attributes and modules of a user's `functions`."""
    generators = []
    pending = deque[object]([functions])
    visited: dict[int, object] = {}
    while pending:
        value = pending.popleft()
        if _is_generator(value):
            generators.append(value)
            continue
        for child in _list_children(value):
            if len(visited) >= MAX_VISITED_OBJECTS:
                break
            if id(child) not in visited and type(child) not in (int, float, str):
                visited[id(child)] = child
                pending.append(child)
    return generators


def seed_generators(seed: np.random.SeedSequence, generators: Sequence[Any]) -> None:
    """Give each of `generators`, and each global generator, an independent stream of `seed`."""
    generators = [*generators, *_list_global_generators()]
    # `default_rng(seed)` takes the first eight words.
    words = seed.generate_state(8 + SEED_WORDS * len(generators))[8:]
    for generator, generator_seed in zip(generators, words.reshape(-1, SEED_WORDS), strict=True):
        _seed_generator(generator, generator_seed)


@contextmanager
def preserve_random_state(generators: Sequence[Any] = ()) -> Iterator[None]:
    """Restore `generators` and the global generators after the block."""
    generators = [*generators, *_list_global_generators()]
    states = [_get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def create_cuda_generators() -> None:
    """Initialize CUDA if PyTorch is imported, so that its generators exist before a first solve."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.init()


def requires_rng(forward: Callable[..., Any]) -> bool:
    """Return whether `forward` has a second positional parameter with no default."""
    try:
        parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return False
    kinds = [parameter.kind for parameter in parameters]
    # A decorator that only passes its arguments on has the signature of what it wraps.
    if kinds[:1] == [inspect.Parameter.VAR_POSITIONAL] and hasattr(forward, "__wrapped__"):
        return requires_rng(forward.__wrapped__)
    is_required = [
        parameter.kind < parameter.VAR_POSITIONAL and parameter.default is parameter.empty
        for parameter in parameters
    ]
    return sum(is_required) > 1


def _list_global_generators() -> list[Any]:
    generators = [random, _NUMPY_GLOBAL_GENERATOR]
    # Another thread may still be importing PyTorch.
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "manual_seed") and hasattr(torch, "cuda"):
        generators += [torch.default_generator, *torch.cuda.default_generators]
    return generators


def _is_generator(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, np.random.RandomState):
        # `seed` supports only this algorithm. Any other is found as the object's bit generator.
        return _get_state(value)["bit_generator"] == "MT19937"
    torch_class = getattr(sys.modules.get("torch"), "Generator", None)
    return cls in (random.Random, torch_class) or issubclass(cls, np.random.BitGenerator)


def _list_children(value: Any) -> Iterable[object]:
    """Return what `value` refers to, other than the namespaces of libraries."""
    cls = type(value)
    if cls is FunctionType:
        # Workers receive a pickled function with only the globals that it names.
        names = _list_names(value.__code__) if is_user_file(value.__code__.co_filename) else []
        used_globals = [value.__globals__.get(name) for name in names]
        return [*used_globals, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if issubclass(cls, ModuleType):
        file = vars(value).get("__file__")
        return list(vars(value).values()) if file and is_user_file(file) else []
    if issubclass(cls, type):
        return [*vars(value).values(), *value.__bases__]
    return gc.get_referents(value)


def _list_names(code: CodeType) -> list[str]:
    nested_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for child in nested_code for name in _list_names(child))]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed_generator(generator: Any, words: Array) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.seed(words)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(words).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(int.from_bytes(words[:2].tobytes()))
    else:
        generator.seed(int.from_bytes(words.tobytes()))
