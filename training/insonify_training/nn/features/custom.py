"""Features from a user's own module."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description, InputError, require, translate_user_errors
from insonify_training.data.noise import add_noise
from insonify_training.nn.features.base import FeatureExtractor, Features
from insonify_training.nn.features.pca_regression import compute_channel_rms
from insonify_training.nn.layers import build_zero_linear
from insonify_training.nn.patching import (
    FieldLayout,
    get_patch_shape,
    get_spatial_axes,
    get_spatial_shape,
    patchify,
    resize_field,
)
from insonify_training.seeding import seed_global_rng

FIT_BATCH_SIZE = 64
FIT_BATCH_COUNT = 8
EXAMPLE_COUNT = 4
MAX_FINGERPRINT_COLUMNS = 4096
MAX_MATRIX_FLOATS = 2**23
MIN_VARIATION = 1e-4
"""Of trainable features, relative to their mean. Below it, one step's drift hides the signal."""
SOFT_LIMIT = 4.0
"""Standardized features grow logarithmically beyond about this value."""


@dataclass(frozen=True)
class CustomEncoder:
    """A user's encoder. A model stores its name, digest and source, never its code."""

    build: Callable[[Description], nn.Module]
    name: str
    digest: str = ""
    """Of its files. Empty for an object that was passed in Python."""
    source: str = ""
    """`FILE.py:NAME`, with an absolute path."""

    def to_record(self) -> dict[str, str]:
        return {"name": self.name, "digest": self.digest, "source": self.source}

    def matches(self, record: Mapping[str, str]) -> bool:
        """Return whether this may be the stored encoder. Only files can be compared."""
        return not (self.digest and record["digest"]) or self.digest == record["digest"]


class CustomFeatureExtractor(FeatureExtractor):
    """Standardizes the module's output, and learns a linear estimate of x from it.

    The module gets y in physical units, after `preprocess`, with missing values replaced by their
    training mean. If the problem is `relative`, y's offset is removed first.
    """

    y_mean: Tensor
    examples: Tensor
    """A few training inputs of the module, on which it is checked."""
    feature_mean: Tensor
    feature_std: Tensor

    def __init__(
        self,
        description: Description,
        encoder: CustomEncoder,
        preprocess: Callable[[Tensor], Tensor],
        part_count: int,
    ) -> None:
        super().__init__()
        x = description.x
        self.description = description
        self.name = encoder.name
        self.preprocess = preprocess
        self.y_layout = FieldLayout(description.y)
        self.shape = get_spatial_shape(x)
        self.module, output_shape = _build_module(encoder, description)
        feature_count = output_shape[0]
        self.conditioning_size = 1 + description.covariates.size
        self.vector_size = feature_count + self.conditioning_size
        self.register_buffer("y_mean", torch.zeros(self.y_layout.shape))
        self.register_buffer("examples", torch.zeros(EXAMPLE_COUNT, *self.y_layout.shape))
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_std", torch.ones(feature_count))

        self.part_count = part_count
        if len(output_shape) > 1:
            self.patch = get_patch_shape(x)
            self.patch_channels = math.prod(self.patch) * feature_count
            self.output = build_zero_linear(feature_count, part_count)
            return
        # A large field gets its linear estimate on a coarser grid.
        self.coarse_shape = self.shape
        max_pixels = max(1, MAX_MATRIX_FLOATS // (feature_count * part_count))
        while math.prod(self.coarse_shape) > max_pixels:
            self.coarse_shape = tuple(math.ceil(size / 2) for size in self.coarse_shape)
        self.output = build_zero_linear(feature_count, math.prod(self.coarse_shape) * part_count)

    @torch.no_grad()
    def fit(self, x_centered: Tensor, y_stored: Tensor) -> Tensor:
        y = add_noise(y_stored[: FIT_BATCH_COUNT * FIT_BATCH_SIZE], self.description.noise, None)
        field = self._remove_offset(y)
        self.y_mean.copy_(field.mean(dim=0))
        self.examples.copy_(field[:EXAMPLE_COUNT])
        # Batches of equal size, as BatchNorm fails on a last batch of one row.
        batches = field.tensor_split(max(1, len(field) // FIT_BATCH_SIZE))
        outputs = torch.cat([self._run_module(batch) for batch in batches]).double()
        require(
            bool(outputs.isfinite().all()),
            f"The encoder {self.name} returned values that are not finite for training rows.",
        )
        self._require_independent_rows()
        self.feature_mean.copy_(outputs.flatten(0, -2).mean(dim=0))
        std = compute_channel_rms(outputs - self.feature_mean)
        if any(parameter.requires_grad for parameter in self.module.parameters()):
            self._require_variation(outputs)
            # A unit that is inactive at first must not be amplified once it activates.
            std = std.clamp_min(0.1 * std.mean())
        self.feature_std.copy_(std.where(std > 0, 1))
        return x_centered

    def forward(self, y: Tensor, covariates: Tensor | None = None) -> Features:
        field = self._remove_offset(y)
        is_missing = field.isnan()
        missing_fraction = is_missing.flatten(1).float().mean(dim=1, keepdim=True)
        conditioning = self.append_covariates(4 * missing_fraction, covariates)
        output = self._run_module(self.y_mean.where(is_missing, field))
        standardized = (output - self.feature_mean) / self.feature_std
        features = SOFT_LIMIT * (standardized / SOFT_LIMIT).asinh()
        # Scaled so that one optimizer step changes the estimate little at any feature count.
        estimate = self.output(standardized) / standardized.shape[-1] ** 0.5
        if self.patch_channels:
            vector = torch.cat([features.mean(dim=get_spatial_axes(features)), conditioning], dim=1)
            return Features(vector, conditioning, estimate, patchify(features, self.patch))
        estimate = resize_field(estimate.view(len(y), *self.coarse_shape, -1), self.shape)
        return Features(torch.cat([features, conditioning], dim=1), conditioning, estimate)

    def compute_fingerprint(self) -> Tensor:
        """Return some outputs for `examples`, from the CPU, whose rounding varies least."""
        extractor = self if self.examples.is_cpu else copy.deepcopy(self).cpu()
        outputs = extractor._evaluate_module(extractor.examples)
        return outputs[:, :: 1 + outputs.shape[1] // MAX_FINGERPRINT_COLUMNS].contiguous()

    def _require_variation(self, outputs: Tensor) -> None:
        """Constant outputs pass, as a last layer may start at zero."""
        variation = float((outputs - self.feature_mean).norm() / outputs.norm())
        require(
            not 0 < variation < MIN_VARIATION,
            f"The output of the encoder {self.name} varies by only {variation:.1g} of its size "
            "between measurements: scale y to order one at the start of its forward method.",
        )

    def _require_independent_rows(self) -> None:
        """Sampling encodes one measurement at a time, so its batch must not affect a row."""
        # Repeats keep the batch size, and so the kernels and their rounding.
        separate = [
            self._evaluate_module(example.expand_as(self.examples))[index]
            for index, example in enumerate(self.examples)
        ]
        require(
            are_outputs_close(torch.stack(separate), self._evaluate_module(self.examples)),
            f"The output of the encoder {self.name} for one measurement depends on the others in "
            "its batch: reduce over no batch axis, and set batch_first=True where a layer has it.",
        )

    @torch.no_grad()
    def _evaluate_module(self, field: Tensor) -> Tensor:
        """Return [row, value], reproducibly. The module gets a copy, which it may modify."""
        with _use_evaluation_mode(self.module), seed_global_rng(0, field.device):
            return self._run_module(field.clone()).flatten(1)

    def _remove_offset(self, y: Tensor) -> Tensor:
        field = self.y_layout.pack(self.preprocess(y))
        if self.description.relative:
            return field - field.nanmean(dim=get_spatial_axes(field), keepdim=True)
        return field

    def _run_module(self, field: Tensor) -> Tensor:
        """Return the module's output with its channels last."""
        output = self.module(self.y_layout.unpack(field).contiguous()).float()
        if self.patch_channels:
            return output.reshape(len(output), -1, *self.shape).movedim(1, -1)
        return output


def _build_module(
    encoder: CustomEncoder, description: Description
) -> tuple[nn.Module, tuple[int, ...]]:
    """Return the module and the shape of its output for one measurement."""
    with translate_user_errors(f"The encoder {encoder.name}", InputError):
        module = encoder.build(description)
    require(
        isinstance(module, nn.Module),
        f"{encoder.name}(description) must return a torch.nn.Module, got {type(module).__name__}.",
    )
    # Sampling passes a batch of one, whose axis a bare `squeeze` would remove.
    for batch_size in (2, 1):
        dtype = getattr(torch, description.y.network_dtype.name)
        y = torch.randn(batch_size, *description.y.shape, dtype=dtype)
        label = f"The encoder {encoder.name}, for y of shape {tuple(y.shape)} and dtype {dtype},"
        with (
            torch.no_grad(),
            _use_evaluation_mode(module),
            translate_user_errors(label, InputError),
        ):
            output = module(y)
        _require_valid_output(output, encoder.name, batch_size, description.x.grid)
    return module, tuple(output.shape[1:])


@contextmanager
def _use_evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Keep running statistics fixed, and then restore the mode that the user gave each layer."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, is_training in modes.items():
            submodule.training = is_training


def _require_valid_output(
    output: object, name: str, batch_size: int, grid: tuple[int, ...]
) -> None:
    expected = "[batch, features]"
    if grid:
        expected += f" or [batch, channels, {', '.join(map(str, grid))}]"
    if not isinstance(output, Tensor):
        raise InputError(
            f"The encoder {name} must return a tensor {expected}, got {type(output).__name__}."
        )
    has_valid_shape = (
        output.ndim >= 2
        and output.numel() > 0
        and len(output) == batch_size
        and output.shape[2:] in ((), grid)
    )
    require(
        has_valid_shape and not output.is_complex(),
        f"The encoder {name} must return real values of shape {expected}; for a batch of "
        f"{batch_size} it returned {output.dtype} of shape {tuple(output.shape)}.",
    )


def are_outputs_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare two [row, value] up to rounding, and a small fraction of how the rows differ."""
    if actual.shape != expected.shape:
        return False
    expected = expected.double()
    tolerance = 0.02 * (expected - expected.mean(dim=0)).norm() + 1e-4 * expected.norm()
    return bool((actual - expected).norm() <= tolerance)


def list_extractors(network: nn.Module) -> list[CustomFeatureExtractor]:
    """Return the extractors within a network that hold a user's module."""
    return [module for module in network.modules() if isinstance(module, CustomFeatureExtractor)]


def list_custom_modules(network: nn.Module) -> list[nn.Module]:
    """Return the users' modules within a network."""
    return [extractor.module for extractor in list_extractors(network)]
