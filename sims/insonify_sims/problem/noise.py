"""Noise models that a description declares, and training samples anew for every example."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from insonify_sims.problem.errors import InputError
from insonify_sims.problem.noise_estimation import estimate_noise
from insonify_sims.problem.quantity import Array, Quantity
from insonify_sims.problem.schema import convert_to_tuples
from insonify_sims.problem.validation import require

type NoiseLevel = float | tuple[float, float]
"""One level, or a (low, high) range from which each measurement draws its level."""

MAX_COVARIANCE_SIZE = 1024
MAX_KERNEL_SIZE = 2**18
KERNEL_SUPPORT = 4
"""The support of an exponential kernel, in correlation lengths."""
MAX_LEVEL_RATIO = 1000


@dataclass(frozen=True)
class Noise:
    """The base class of noise models."""

    level: NoiseLevel
    """One level, or a (low, high) range from which each measurement draws log-uniformly. It is
    always stored as a range."""

    def __post_init__(self) -> None:
        bounds = np.ravel(self.level).astype(float)
        require(
            len(bounds) in (1, 2) and not bounds[-1] > MAX_LEVEL_RATIO * bounds[0] > 0,
            f"noise must be one level, or a range within a factor of {MAX_LEVEL_RATIO}; got "
            f"{self.level}. Pass a deviation for each sensor or channel as profiles.",
        )
        require(
            0 < bounds[0] <= bounds[-1] < math.inf,
            f"noise must be above 0, or a rising range such as [0.025, 0.1]; got {self.level}.",
        )
        object.__setattr__(self, "level", (float(bounds[0]), float(bounds[-1])))

    @property
    def levels(self) -> tuple[float, float]:
        """The lowest and the highest level."""
        assert isinstance(self.level, tuple)
        return self.level

    @property
    def is_white(self) -> bool:
        """Whether the noise is additive, Gaussian, uncorrelated and of constant variance."""
        return False

    def with_level(self, level: NoiseLevel) -> Self:
        """Return this noise model with another `level` or range of levels."""
        return replace(self, level=level)

    def format_level(self, level: float) -> str:
        """Format `level` for display, as a percentage if it is relative."""
        return f"{level:.3g}"

    def validate_shape(self, y: Quantity) -> None:
        """Raise `InputError` if this noise was defined for another shape than that of `y`."""


@dataclass(frozen=True)
class PhaseNoise(Noise):
    """Phase noise: the angle of k + n1 + i n2, for standard normal n1 and n2 and k = snr / level.

    Args:
        level: The divisor of `snr`: one value, or a range from which each measurement draws.
        snr: The amplitude signal-to-noise ratio at evenly spaced depths, from top to bottom.

    Raises:
        InputError: If `level` or `snr` is not positive and finite.
    """

    snr: tuple[float, ...]
    """k at level 1, at evenly spaced depths from the first row to the last. It is interpolated
    geometrically."""

    def __post_init__(self) -> None:
        super().__post_init__()
        snr = np.ravel(self.snr).astype(float)
        require(
            len(snr) and (snr > 0).all() and np.isfinite(snr).all(),
            f"snr must be positive numbers, from the top row to the bottom one; got {self.snr}.",
        )
        object.__setattr__(self, "snr", tuple(snr.tolist()))

    def compute_row_snr(self, row_count: int) -> Array:
        """Return k at level 1 for each of `row_count` rows."""
        depths = np.linspace(0, len(self.snr) - 1, row_count)
        return np.exp(np.interp(depths, np.arange(len(self.snr)), np.log(self.snr)))


@dataclass(frozen=True)
class RelativeNoise(Noise):
    """White Gaussian noise whose standard deviation is `level` times the RMS of the clean y."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fraction(self.levels)

    @override
    def format_level(self, level: float) -> str:
        return f"{100 * level:.3g}%"


@dataclass(frozen=True)
class GaussianNoise(Noise):
    """Additive Gaussian noise with standard deviation `level * scale`.

    The real and imaginary parts of a complex value each get that noise, independently. White noise
    is transformed by `kernel`, `factor`, `profiles` and `offset`, in that order. The fields are the
    arguments; the first is `level`, one value or a range from which each measurement draws.

    Raises:
        InputError: If `level` is not positive and finite, or not an increasing range.
    """

    scale: float | None = None
    """The value, in y's unit, of which `level` is a fraction. If None, `level` is in y's unit."""
    cut: float | None = None
    """The bound at which the white noise is truncated, in standard deviations."""
    kernel: tuple[Any, ...] = ()
    """An array with which the noise is convolved along y's last axes."""
    factor: tuple[tuple[float, ...], ...] = ()
    """A matrix that multiplies the flattened noise, such as a Cholesky factor."""
    profiles: tuple[tuple[float, ...], ...] = ()
    """For each of y's first axes, the factors that multiply the noise along it."""
    offset: float = 0.0
    """The standard deviation of a shift of the whole measurement, relative to `level * scale`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for field_name in ("kernel", "factor", "profiles"):
            object.__setattr__(self, field_name, convert_to_tuples(getattr(self, field_name)))

    @classmethod
    def correlated(cls, deviation: NoiseLevel, *lengths: float) -> Self:
        """Create noise whose correlation is exp(-distance / length) along each of y's last axes.

        Args:
            deviation: The standard deviation in y's unit, or a range of them.
            *lengths: The correlation length along each axis, in samples. 0 is no correlation.

        Returns:
            The noise model.

        Raises:
            InputError: If there is no length, one is negative, or the kernel would be too large.
        """
        require(
            lengths and min(lengths) >= 0,
            f"lengths must be one or more correlation lengths of at least 0, got {lengths}.",
        )
        sizes = [1 + math.ceil(KERNEL_SUPPORT * length) for length in lengths]
        require(
            math.prod(sizes) <= MAX_KERNEL_SIZE,
            f"Correlation lengths of {lengths} are too long: their kernel has {math.prod(sizes):,} "
            f"values, and the limit is {MAX_KERNEL_SIZE:,}.",
        )
        decays = [
            np.exp(-np.arange(size) / max(length, 1e-9))
            for size, length in zip(sizes, lengths, strict=True)
        ]
        kernel = reduce(np.multiply.outer, decays)
        return cls(deviation, kernel=(kernel / np.linalg.norm(kernel)).tolist())

    @classmethod
    def from_covariance(cls, covariance: ArrayLike) -> Self:
        """Create noise with a given covariance.

        Args:
            covariance: The covariance matrix of the flattened y, in y's unit squared.

        Returns:
            The noise model. Its level is the RMS of the standard deviations.

        Raises:
            InputError: If the matrix is not symmetric positive definite, or has over 1,024 rows.
        """
        matrix = np.asarray(covariance, float)
        require(
            matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] <= MAX_COVARIANCE_SIZE,
            f"covariance must be a symmetric matrix of at most {MAX_COVARIANCE_SIZE} rows, got "
            f"shape {matrix.shape}.",
        )
        require(
            np.abs(matrix - matrix.T).max() <= 1e-6 * np.abs(matrix).max(),
            "covariance must be a symmetric matrix, but it differs from its transpose.",
        )
        try:
            factor = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError as error:
            raise InputError("The covariance is not positive definite.") from error
        std = math.sqrt(matrix.diagonal().mean())
        return cls(std, factor=(factor / std).tolist())

    @classmethod
    def from_repeats(cls, scans: ArrayLike) -> Self:
        """Estimate the noise from repeated scans of one unchanged specimen.

        Args:
            scans: At least 3 scans, as an array [scan, *y.shape] in y's unit.

        Returns:
            The noise model, with a stationary correlation, a profile along each axis and an offset.
            For scans of up to 256 values it holds a full covariance instead.

        Raises:
            InputError: If there are too few scans, they hold NaN, or they are all equal.
        """
        estimate = estimate_noise(np.asarray(scans))
        if estimate.covariance is not None:
            return cls.from_covariance(estimate.covariance)
        return cls(
            estimate.std,
            kernel=estimate.kernel.tolist(),
            profiles=tuple(profile.tolist() for profile in estimate.profiles),
            offset=estimate.offset_std / estimate.std,
        )

    @property
    def std_range(self) -> tuple[float, float]:
        """The lowest and the highest standard deviation, in y's unit."""
        low, high = self.levels
        scale = self.scale or 1
        return low * scale, high * scale

    @property
    @override
    def is_white(self) -> bool:
        return not (self.kernel or self.factor or self.profiles or self.offset)

    @override
    def with_level(self, level: NoiseLevel) -> Self:
        if self.scale is not None:
            _require_fraction(level)
        return super().with_level(level)

    @override
    def format_level(self, level: float) -> str:
        return f"{level:.3g}" if self.scale is None else f"{100 * level:.3g}%"

    @override
    def validate_shape(self, y: Quantity) -> None:
        require(
            np.ndim(self.kernel) <= len(y.shape)
            and len(self.factor) in (0, math.prod(y.shape))
            and tuple(map(len, self.profiles)) == y.shape[: len(self.profiles)],
            f"The noise was made for another shape than that of {y.name}, {y.shape}.",
        )


def _require_fraction(level: NoiseLevel) -> None:
    require(
        0 < np.min(level) <= np.max(level) <= 1,
        "noise must be a fraction in (0, 1], such as 0.05 for 5%, or a rising range such as "
        f"[0.025, 0.1]; got {level}.",
    )
