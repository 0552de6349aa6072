"""Samplers for any denoiser D(x, sigma), whose score is (D - x) / sigma^2."""

import math
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from insonify_training.settings import SamplerSettings

type Denoiser = Callable[[Tensor, float], Tensor]
type NoiseSource = Callable[[], Tensor]


def run_sampler(
    denoise: Denoiser, mean: Tensor, draw_noise: NoiseSource, settings: SamplerSettings
) -> Tensor:
    """Return a state at the lowest noise level for each row of the initial `mean`."""
    if settings.sampler == "ensemble":
        return settings.widening * draw_noise()
    x = mean + settings.widening * settings.sigmas[0] * draw_noise()
    if settings.sampler == "ald":
        return _run_annealed_langevin(denoise, x, draw_noise, settings)
    return _integrate_probability_flow(denoise, x, settings)


def _run_annealed_langevin(
    denoise: Denoiser, x: Tensor, draw_noise: NoiseSource, settings: SamplerSettings
) -> Tensor:
    """x += a score + sqrt(2 a) z, with a = eps (sigma / sigma_min)^2."""
    step_size = settings.ald_step_size
    noise_scale = settings.widening * math.sqrt(2 * step_size)
    for sigma, next_sigma in pairwise([*settings.sigmas, 0]):
        for _ in range(settings.ald_steps):
            denoised = denoise(x, sigma)
            x = x.lerp(denoised, step_size).add_(draw_noise(), alpha=noise_scale * sigma)
        if settings.ald_rescale and next_sigma:
            # A short chain lags behind the decreasing level, which overdisperses its samples.
            x = denoised.lerp(x, next_sigma / sigma)
    return x


def _integrate_probability_flow(denoise: Denoiser, x: Tensor, settings: SamplerSettings) -> Tensor:
    """dx / dsigma = (x - D) / sigma, integrated exactly for a D that is linear in log sigma."""
    previous = None
    previous_step = 1.0
    for sigma, next_sigma in pairwise(settings.sigmas):
        denoised = denoise(x, sigma)
        ratio = next_sigma / sigma
        step = -math.log(ratio)
        # D is extrapolated this far past the step's start: half of it, for short steps.
        offset = step / (1 - ratio) - 1
        target = denoised if previous is None else denoised.lerp(previous, -offset / previous_step)
        x = target.lerp(x, ratio)
        previous = denoised
        previous_step = step
    return x
