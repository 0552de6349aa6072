"""A problem: its description, its prior and its forward model."""

import copy
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from insonify_sims.problem import random_state
from insonify_sims.problem.batching import convert_tensors, stack_draws, unstack_output
from insonify_sims.problem.description import Description
from insonify_sims.problem.errors import (
    InputError,
    SolveError,
    TransientSolveError,
    translate_user_errors,
)
from insonify_sims.problem.estimate import Estimate
from insonify_sims.problem.quantity import Array, Quantity
from insonify_sims.problem.seeding import derive_child_seed
from insonify_sims.problem.validation import require, require_integer

type Params = Mapping[str, Any]
type Draw = Params | Array
"""A sample of the prior: x itself, or JSON-serializable parameters that may include x."""

SOLVE_ATTEMPTS = 3
"""After this many timeouts or crashes, the failure is attributed to the draw."""

MAX_BATCH_SIZE = 2**16

_SHORT_REPR = reprlib.Repr(maxdict=12, maxlist=8, maxtuple=8, maxother=80)


class Simulation(NamedTuple):
    """The result of one solve, in the quantities' dtypes and including any margin."""

    x: Array
    y_clean: Array
    """The measurement without noise."""


type SolveResult = Simulation | SolveError
type SolveSeed = np.random.SeedSequence | None


@dataclass(frozen=True)
class Problem:
    """An inverse problem: a prior, a forward model, and the description of x and y.

    The fields are the arguments.

    Raises:
        InputError: If an argument has the wrong type, or the noise is not given exactly once.
    """

    description: Description
    """The shapes, units and noise."""
    prior: Callable[[np.random.Generator], Any]
    """Returns x, or a dictionary of parameters, using only the generator's randomness."""
    forward: Callable[..., Any]
    """Maps a draw to the noise-free y, or to (x, y) if the draw does not hold x. A second required
    parameter receives a NumPy generator."""
    safer_forward: Callable[..., Any] | None = None
    """The fallback for a draw on which `forward` fails. Redrawing would bias the prior."""
    inversions: Mapping[str, Callable[[Array, Any], Estimate]] = field(default_factory=dict)
    """Classical methods by name. Each takes y and the description's noise."""
    reference: str | None = None
    """The name of the inversion that gives the exact posterior mean and standard deviation."""
    parallel: bool = False
    """Whether `forward` distributes its work over the ranks of `finite_elements.communicator()`."""
    noise: Callable[[Array, np.random.Generator], Array] | None = None
    """Maps the noise-free y to a measurement, if the description declares no noise."""
    predict: Callable[..., Array] | None = None
    """Maps a sampled x and the measurement to the noise-free y, and may fit nuisance parameters to
    that measurement. It is not needed if the draw is only x. A parameter named `condition`
    receives the nuisance parameters that are known."""
    files: Sequence[str] = ()
    """The files, directories or glob patterns that workers need, relative to the problem's file."""
    batch_size: int | None = None
    """If set, `forward` and `safer_forward` are vectorized: they take up to this many draws along
    a leading axis, and return their results along it."""
    gpu: bool = False
    """Whether each worker that runs `forward` needs a GPU of its own."""

    def __post_init__(self) -> None:
        require(
            isinstance(self.description, Description),
            f"description must be a Description, got {type(self.description).__name__}.",
        )
        require(
            callable(self.prior) and callable(self.forward),
            f"prior and forward must be functions, got {type(self.prior).__name__} and "
            f"{type(self.forward).__name__}.",
        )
        require(
            self.noise is None or callable(self.noise),
            f"A problem's noise must be a function, got {type(self.noise).__name__}. Pass a "
            "GaussianNoise as Description(noise=...).",
        )
        require(
            (self.noise is None) != (self.description.noise is None),
            "Give the noise once: a GaussianNoise in the Description, or Problem(noise=function).",
        )
        if self.batch_size is not None:
            require_integer("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached generators, which belong to this process's copy of the user's code."""
        return {name: value for name, value in vars(self).items() if name != "_generators"}

    def draw(self, rng: np.random.Generator) -> Draw:
        """Sample the prior.

        Args:
            rng: The generator that is passed to `prior`.

        Returns:
            The parameters, or the validated x in double precision.

        Raises:
            InputError: If `prior` raises.
            SolveError: If it returns an invalid x.
        """
        with translate_user_errors("The prior", InputError):
            draw = self.prior(rng)
        if isinstance(draw, Mapping):
            return draw
        return _validate_output(draw, self.description.stored.x, "prior")

    def extract_x(self, draw: Draw) -> Array | None:
        """Return the x that `draw` holds, or None if `forward` must compute it."""
        if not isinstance(draw, Mapping):
            return draw
        quantity = self.description.stored.x
        if not quantity.grid and set(quantity.channels) <= set(draw):
            return _validate_output([draw[name] for name in quantity.channels], quantity, "prior")
        return _validate_output(draw["x"], quantity, "prior") if _has_x_array(draw) else None

    def replace_x(self, draw: Draw, x: Array) -> Draw:
        """Return a copy of `draw`, which must hold an x, with this `x` instead."""
        if not isinstance(draw, Mapping):
            return x
        if _has_x_array(draw):
            return {**draw, "x": x}
        return {**draw, **dict(zip(self.description.stored.x.channels, x.tolist(), strict=True))}

    def solve(self, draw: Draw, seed: SolveSeed = None) -> Simulation:
        """Run `forward`, or `safer_forward` if it fails, and validate the result.

        Args:
            draw: A sample of the prior.
            seed: Seeds the solver's own randomness. The caller's random state is then unchanged.

        Returns:
            x and the noise-free y, in the quantities' dtypes and including any margin.

        Raises:
            SolveError: If every attempt raises or returns invalid values.
        """
        with self.preserve_random_state() if seed else nullcontext():
            [result] = self.solve_batch([draw], seed)
        if isinstance(result, SolveError):
            raise result
        return result

    def solve_batch(self, draws: Sequence[Draw], seed: SolveSeed) -> list[SolveResult]:
        """Solve up to `batch_size` draws together, or else one draw.

        Args:
            draws: Samples of the prior.
            seed: Seeds the solver's generator argument and all shared generators, which stay so.

        Returns:
            For each draw, its simulation or its error.
        """
        results = self._solve_or_split("forward", draws, seed)
        failed = [index for index, result in enumerate(results) if isinstance(result, SolveError)]
        if failed and self.safer_forward:
            if len(failed) < len(draws):
                seed = derive_child_seed(seed, 2, 0)
            fallbacks = self._solve_or_split("safer_forward", [draws[i] for i in failed], seed)
            for index, fallback in zip(failed, fallbacks, strict=True):
                results[index] = fallback
        return results

    def preserve_random_state(self) -> AbstractContextManager[None]:
        """Return a context that undoes the reseeding by `solve_batch` and the noise function."""
        return random_state.preserve_random_state(self._generators)

    def apply_noise_function(self, y_clean: Array, rng: np.random.Generator) -> Array:
        """Apply `noise`, if the problem has that function.

        Args:
            y_clean: One noise-free measurement.
            rng: The generator that is passed to `noise`. Its seed also seeds the shared generators.

        Returns:
            The measurement, or `y_clean` itself if the description declares the noise.

        Raises:
            SolveError: If `noise` raises or returns invalid values.
        """
        if self.noise is None:
            return y_clean
        seed = cast(np.random.SeedSequence, rng.bit_generator.seed_seq)
        random_state.seed_generators(seed, self._generators)
        with translate_user_errors("The noise function", SolveError):
            y = self.noise(y_clean.copy(), rng)
        quantity = replace(self.description.y, shape=y_clean.shape)
        return _validate_output(y, quantity, "noise function").astype(quantity.dtype)

    @cached_property
    def _generators(self) -> list[Any]:
        """The generators that the user's functions keep between calls."""
        functions = [self.forward, self.safer_forward, self.noise]
        # Unwrapping a proxy imports the user's file, which may itself seed the global generators.
        wrapped = [getattr(function, "__wrapped__", None) for function in functions]
        if self.gpu:
            random_state.create_cuda_generators()
        return random_state.find_generators(wrapped + functions)

    @cached_property
    def _takes_rng(self) -> dict[str, bool]:
        names = ("forward", "safer_forward")
        return {name: random_state.requires_rng(getattr(self, name)) for name in names}

    def _solve_or_split(
        self, function_name: str, draws: Sequence[Draw], seed: SolveSeed
    ) -> list[SolveResult]:
        """Halve a batch in which every draw fails, as a single draw may be the cause."""
        results: list[SolveResult]
        try:
            outputs = self._call_with_retries(function_name, draws, seed)
            results = list(map(self._build_result, draws, outputs))
        except SolveError as error:
            results = [error]
        if len(draws) == 1 or any(isinstance(result, Simulation) for result in results):
            return results
        middle = len(draws) // 2
        return [
            *self._solve_or_split(function_name, draws[:middle], derive_child_seed(seed, 0, 0)),
            *self._solve_or_split(function_name, draws[middle:], derive_child_seed(seed, 1, 0)),
        ]

    def _call_with_retries(
        self, function_name: str, draws: Sequence[Draw], seed: SolveSeed
    ) -> list[Any]:
        for _ in range(SOLVE_ATTEMPTS - 1):
            with suppress(TransientSolveError):
                return self._call_once(function_name, draws, seed)
        return self._call_once(function_name, draws, seed)

    def _call_once(self, function_name: str, draws: Sequence[Draw], seed: SolveSeed) -> list[Any]:
        """Return the function's output for each draw."""
        # The function may modify its argument.
        arguments = [stack_draws(draws) if self.batch_size else copy.deepcopy(draws[0])]
        if self._takes_rng[function_name]:
            # The copy keeps `rng.spawn` from changing the seed of a retry.
            arguments.append(np.random.default_rng(seed and copy.copy(seed)))
        if seed:
            random_state.seed_generators(seed, self._generators)
        try:
            output = convert_tensors(getattr(self, function_name)(*arguments))
            if not self.batch_size:
                return [output]
            return unstack_output(output, len(draws), is_pair=self.extract_x(draws[0]) is None)
        except (Exception, SystemExit):
            subject = _describe_solve(draws[0]) if len(draws) == 1 else "solve"
            with translate_user_errors(f"The {subject}", SolveError):
                raise

    def _build_result(self, draw: Draw, output: Any) -> SolveResult:
        with suppress(SolveError):
            return self._build_simulation(draw, output, "solve")
        try:
            return self._build_simulation(draw, output, _describe_solve(draw))
        except SolveError as error:
            return error

    def _build_simulation(self, draw: Draw, output: Any, source: str) -> Simulation:
        quantities = self.description.stored
        x = self.extract_x(draw)
        if x is not None:
            y = output
        elif isinstance(output, tuple | list) and len(output) == 2:
            x, y = _validate_output(output[0], quantities.x, source), output[1]
        else:
            scalar_names = () if quantities.x.grid else quantities.x.channels
            missing_names = ", ".join(name for name in scalar_names if name not in draw)
            raise SolveError(
                f"The prior's draw has no {missing_names or 'x'}, so forward must return both x "
                "and y."
            )
        return Simulation(
            x.astype(quantities.x.dtype),
            _validate_output(y, quantities.y, source).astype(quantities.y.dtype),
        )


def extract_params(draw: Draw) -> dict[str, Any]:
    """Return the parameters of `draw` that a dataset stores in addition to x."""
    if not isinstance(draw, Mapping):
        return {}
    return {name: value for name, value in draw.items() if name != "x" or not _has_x_array(draw)}


def _describe_solve(draw: Draw) -> str:
    """Call this only after a failure: it takes longer than a fast solve."""
    params = extract_params(draw)
    return f"solve for {_SHORT_REPR.repr(params)}" if params else "solve"


def _has_x_array(params: Params) -> bool:
    """Return whether the entry "x" is the unknown, and not a scalar such as a coordinate."""
    return np.ndim(params.get("x", 0)) > 0


def _validate_output(values: Any, quantity: Quantity, source: str) -> Array:
    """Check the `values` from the user's function `source`; return them in double precision."""
    prefix = f"The {source} gave {quantity.name}"
    if isinstance(values, Mapping) and set(values) == set(quantity.channels):
        values = [values[name] for name in quantity.channels]
    try:
        array = np.atleast_1d(values)
    except ValueError as error:
        raise SolveError(f"{prefix} in parts of different shapes, not as one array.") from error
    if array.dtype.kind not in "biufc":
        raise SolveError(f"{prefix} as {_SHORT_REPR.repr(values)}, not as numbers.")
    if array.shape != quantity.shape:
        raise SolveError(f"{prefix} of shape {array.shape}, not {quantity.shape}.")
    if array.dtype.kind == "c" and not quantity.is_complex:
        raise SolveError(f"{prefix} as complex numbers: give its Quantity is_complex=True.")
    if np.ma.is_masked(array):
        raise SolveError(f"{prefix} with masked values: fill them, or leave them out of its shape.")
    if not np.abs(array).max() <= np.finfo(np.float32).max:
        raise SolveError(f"{prefix} that is not finite.")
    phases = quantity.phases
    if phases and not np.allclose(array, array.clip(min(phases), max(phases)), atol=0):
        raise SolveError(
            f"{prefix} from {array.min():g} to {array.max():g}, past its phases {phases}."
        )
    return quantity.canonicalize(np.asarray(array, complex if quantity.is_complex else float))
