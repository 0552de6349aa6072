"""Features of a wrapped phase: Wiener estimates of x at several strengths of smoothing, the
denoised slopes, and the local signal quality.

None of them depends on the phase's offset, and the noise is estimated from the image itself.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from insonify_sims.problem import Description, require
from insonify_training.data.noise import add_noise
from insonify_training.modalities.wrapped_phase.gradients import (
    CELL_SIZE,
    CHUNK_SIZE,
    PhaseGradients,
    compute_gradients,
    compute_mean_slope,
    estimate_gain,
    sum_pool,
)
from insonify_training.nn.patching import PATCH_PIXELS, PATCH_SIZE, patchify

NOISE_FRACTIONS = (1.0, 1 / 8, 1 / 40)
"""Where x has structure, its signal is far above the mean over the image."""
CELLS_PER_PATCH = PATCH_SIZE // CELL_SIZE
CONDITIONING_SIZE = 3
SIGNAL_CHANNELS = CELLS_PER_PATCH**2 * (len(NOISE_FRACTIONS) + 2)
CHANNEL_COUNT = SIGNAL_CHANNELS + 2 + CONDITIONING_SIZE


class PhaseFeatures(nn.Module):
    mean_slope: Tensor
    median_noise: Tensor
    min_noise: Tensor
    """The lowest variance in training: over a whole image, and in any part of one."""
    power_spectrum: Tensor
    cross_spectrum: Tensor
    """Of x and the phase, [real or imaginary, row, column]."""
    slope_scale: Tensor
    frequencies: Tensor

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description
        self.cell_grid = tuple(math.ceil(size / CELL_SIZE) for size in description.y.shape)
        row_count, column_count = self.cell_grid
        self.register_buffer("mean_slope", torch.ones(2))
        self.register_buffer("median_noise", torch.ones(()))
        self.register_buffer("min_noise", torch.zeros(2))
        self.register_buffer("slope_scale", torch.ones(()))
        self.register_buffer("power_spectrum", torch.ones(row_count, column_count // 2 + 1))
        self.register_buffer("cross_spectrum", torch.zeros(2, row_count, column_count // 2 + 1))
        frequencies = torch.meshgrid(
            torch.fft.fftfreq(row_count), torch.fft.rfftfreq(column_count), indexing="ij"
        )
        self.register_buffer("frequencies", torch.stack(frequencies), persistent=False)

    @torch.no_grad()
    def fit(self, x: Tensor, y_clean: Tensor) -> None:
        """`x` is standardized."""
        self.mean_slope.copy_(compute_mean_slope(y_clean[:256]))
        total_phase = float(self.mean_slope.norm()) * max(x.shape[1:])
        require(
            not self.description.relative or total_phase > 0.3,
            "relative=True divides a phase by its mean slope, but this one changes by only "
            f"{total_phase:.2g} rad across the image: set relative=False.",
        )
        power = torch.zeros_like(self.power_spectrum)
        cross = torch.zeros_like(power, dtype=torch.complex64)
        for images, phases in zip(x.split(CHUNK_SIZE), y_clean.split(CHUNK_SIZE), strict=True):
            phase_spectrum = self._integrate(compute_gradients(phases))
            x_spectrum = torch.fft.rfft2(sum_pool(images, CELL_SIZE) / CELL_SIZE**2, norm="ortho")
            power += phase_spectrum.abs().square().sum(dim=0) / len(x)
            cross += (x_spectrum * phase_spectrum.conj()).sum(dim=0) / len(x)
        self.power_spectrum.copy_(power)
        self.cross_spectrum.copy_(torch.stack([cross.real, cross.imag]))
        gradients = compute_gradients(add_noise(y_clean[:128], self.description.noise, None))
        variances = torch.stack([gradients.cell_variance, gradients.variance.amin(dim=(1, 2))])
        variances /= self._estimate_gain(gradients) ** 2
        self.median_noise.copy_(variances[0].median())
        self.min_noise.copy_(variances.amin(dim=1))
        slope_power = power * self._compute_difference_filters().abs().square()
        self.slope_scale.copy_(2 * slope_power.mean().sqrt() + 1e-12)

    @torch.no_grad()
    def forward(self, y: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        """Return [batch, patch row, patch column, channel]. The last channels are the conditioning.

        Each axis gets one more cell, which comes first where `shift` is 1 and otherwise last.
        """
        chunks = y.split(CHUNK_SIZE) if y.device.type == "cpu" else [y]
        row_shift, column_shift = shift
        padding = (column_shift, 1 - column_shift, row_shift, 1 - row_shift)
        return torch.cat([self._extract(compute_gradients(chunk), padding) for chunk in chunks])

    def _extract(self, gradients: PhaseGradients, padding: tuple[int, ...]) -> Tensor:
        squared_gain = self._estimate_gain(gradients)[:, None, None] ** 2
        # A scan with less noise than any in training is treated as the cleanest of those.
        noise = (gradients.cell_variance[:, None, None] / squared_gain).clamp_min(self.min_noise[0])
        local_noise = (gradients.variance / squared_gain).clamp_min(self.min_noise[1])
        channels = []
        for spectrum in self._filter(self._integrate(gradients), noise):
            image = F.pad(torch.fft.irfft2(spectrum, self.cell_grid, norm="ortho"), padding)
            channels.append(patchify(image[..., None], (CELLS_PER_PATCH, CELLS_PER_PATCH)))

        cells = torch.stack([gradients.counts / local_noise, gradients.counts], dim=1)
        precision, counts = sum_pool(F.pad(cells, padding, "replicate"), CELLS_PER_PATCH).unbind(1)
        quality = (precision / CELLS_PER_PATCH**2 * self.median_noise + 0.01).log() / 2
        channels.append(torch.stack([quality, 2 * (1 - counts / PATCH_PIXELS)], dim=-1))

        # In a relative problem the mean slope carries no information.
        slope = (gradients.slope - self.mean_slope) * (0 if self.description.relative else 10)
        conditioning = torch.cat([(noise[:, 0] / self.median_noise).log() / 2, slope], dim=1)
        channels.append(conditioning[:, None, None].expand(*counts.shape, -1))
        return torch.cat(channels, dim=-1)

    def _filter(self, phase_spectrum: Tensor, noise: Tensor) -> list[Tensor]:
        """Return the spectra of the Wiener estimates of x, and of the two denoised slopes."""
        power = self.power_spectrum
        correlated = phase_spectrum * torch.complex(*self.cross_spectrum)
        spectra = [correlated * (1 / (power + fraction * noise)) for fraction in NOISE_FRACTIONS]
        denoised = phase_spectrum * (
            power / (power + NOISE_FRACTIONS[1] * noise) / self.slope_scale
        )
        return spectra + [denoised * response for response in self._compute_difference_filters()]

    def _estimate_gain(self, gradients: PhaseGradients) -> Tensor:
        return estimate_gain(gradients.slope, self.mean_slope, self.description.relative)

    def _compute_difference_filters(self) -> Tensor:
        """Return the frequency responses of the differences along both axes."""
        return torch.polar(torch.ones_like(self.frequencies), 2 * torch.pi * self.frequencies) - 1

    def _integrate(self, gradients: PhaseGradients) -> Tensor:
        """Return the spectrum of the periodic image that best fits the differences."""
        vertical = F.pad(gradients.vertical, (0, 0, 1, 0))
        horizontal = F.pad(gradients.horizontal, (1, 0))
        laplacian = vertical.diff(dim=1) + horizontal.diff(dim=2)
        laplacian = laplacian / self._estimate_gain(gradients)[:, None, None]
        eigenvalues = 4 * (torch.pi * self.frequencies).sin().square().sum(dim=0)
        return torch.fft.rfft2(laplacian, norm="ortho") * (-1 / eigenvalues).nan_to_num(0, 0, 0)


def pad_features(features: Tensor, margin: int) -> Tensor:
    """Pad by at least `margin` patches, to a multiple of it, with no signal but equal quality."""
    bottom, right = (margin + -size % margin for size in features.shape[1:3])
    padding = (margin, right, margin, bottom)
    signals, others = features.movedim(-1, 1).tensor_split([SIGNAL_CHANNELS], dim=1)
    padded = torch.cat([F.pad(signals, padding), F.pad(others, padding, "replicate")], dim=1)
    return padded.movedim(1, -1).contiguous()
