"""The head for an image with a background of one exact value, and two materials whose values vary.

An estimate has four parameters per pixel: the logit of foreground, the logit of the higher
material given foreground, and each material's value. A noisy state updates them by Bayes' rule, and
the backbone corrects the result. So samples have sharp outlines, which a Gaussian head would blur.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_sims.problem import Quantity, require
from insonify_training.modalities.wrapped_phase.gradients import CELL_SIZE
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.layers import build_blur_matrix
from insonify_training.nn.patching import PATCH_PIXELS, PatchLayout, patchify, unpatchify

MAX_FIT_PIXELS = 2**22
MAX_LOGIT = 12.0
LOGIT_SCALE = 4.0
VALUE_LOSS_WEIGHT = 0.25
CANDIDATE_BLUR_STDS = (0.7, 1.0, 1.4, 2.0, 2.8)
BLUR_TOLERANCE = 0.005
"""The number of pixels that a blur may change, as a fraction of the outlines' length."""


@dataclass(frozen=True)
class MixtureObservation(Observation):
    """The summary is the updated mean."""

    parameters: Tensor
    sigma: Tensor


class MixtureHead(Head[Tensor, MixtureObservation]):
    """A state is in patches, with one more cell along each axis, and is zero on the background.

    An estimate is [batch, parameter, patch row, patch column, pixel].
    """

    estimate_channels = 4 * PATCH_PIXELS
    observation_channels = 4 * PATCH_PIXELS + 2
    correction_channels = 4 * PATCH_PIXELS
    background: Tensor
    scale: Tensor
    material_means: Tensor
    material_stds: Tensor
    bounds: Tensor
    blur_stds: Tensor
    """For the last step's decisions on foreground and on material."""

    def __init__(self, x: Quantity) -> None:
        super().__init__()
        self.phases = x.phases
        self.declared_background = x.background
        self.layout = PatchLayout(x.shape)
        self.register_buffer("background", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("material_means", torch.ones(2, 1, 1, 1))
        self.register_buffer("material_stds", torch.ones(2, 1, 1, 1))
        self.register_buffer("bounds", torch.zeros(2))
        self.register_buffer("blur_stds", torch.zeros(2))

    def fit(self, x: Tensor) -> None:
        self.bounds.copy_(torch.stack(x.aminmax()))
        x = x[: 1 + MAX_FIT_PIXELS // x[0].numel()]
        values = x.flatten()
        declared = self.declared_background
        self.background.fill_(values.median() if declared is None else declared)
        values = values[values != self.background] - self.background
        require(
            len(values) > 1,
            f"x is {float(self.background):g} everywhere in the first {len(x)} rows: "
            "check the problem's prior.",
        )
        self.scale.copy_(values.square().mean().sqrt() * 0.6)
        self._fit_materials(values / self.scale)
        images = self.standardize(x)
        is_foreground = images != 0
        is_high = is_foreground & (images > self.material_means.mean())
        blur_stds = [_find_max_blur(mask.float()) for mask in (is_foreground, is_high)]
        self.blur_stds.copy_(torch.tensor(blur_stds))

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.background) / self.scale

    def unstandardize(self, images: Tensor) -> Tensor:
        x = (self.background + self.scale * images).clamp(*self.bounds)
        if not self.phases:
            return x
        phases = x.new_tensor(sorted(self.phases))
        return phases[torch.bucketize(x, (phases[:-1] + phases[1:]) / 2, right=True)]

    def normalize(self, x: Tensor) -> Tensor:
        return self.layout.pack(F.pad(self.standardize(x), (0, CELL_SIZE, 0, CELL_SIZE)))

    def denormalize(self, state: Tensor) -> Tensor:
        return self.unstandardize(self.layout.unpack(state))

    def build_estimate(self, output: EncoderOutput) -> Tensor:
        offsets = torch.cat([torch.zeros_like(self.material_means), self.material_means])
        scales = torch.cat([torch.full_like(self.material_stds, LOGIT_SCALE), self.material_stds])
        return offsets.addcmul(_split_parameters(output.values), scales)

    def compute_mean(self, estimate: Tensor) -> Tensor:
        foreground_logit, high_logit, low_value, high_value = estimate.unbind(1)
        return foreground_logit.sigmoid() * low_value.lerp(high_value, high_logit.sigmoid())

    def compute_estimate_loss(self, estimate: Tensor, target: Tensor) -> Tensor:
        return self._compute_loss(estimate, target, self.material_stds)

    @torch.no_grad()
    def observe(self, state: Tensor, sigma: Tensor, estimate: Tensor) -> MixtureObservation:
        stds = self.material_stds
        foreground_logit, high_logit = estimate[:, 0], estimate[:, 1]
        values = estimate[:, 2:]
        noise_variance = sigma[:, None] ** 2
        residuals = state[:, None] - values
        variances = stds**2 + noise_variance
        log_normalizers = 0.5 * (variances / noise_variance).log()
        costs = log_normalizers.addcmul(residuals, residuals / (2 * variances))
        low_cost, high_cost = costs.unbind(1)
        new_high_logit = high_logit + low_cost - high_cost
        log_ratio = F.softplus(new_high_logit) - F.softplus(high_logit) - low_cost
        log_ratio.addcmul_(state, state / (2 * sigma**2))
        logits = torch.stack([log_ratio.add_(foreground_logit), new_high_logit], dim=1)
        logits.clamp_(-MAX_LOGIT, MAX_LOGIT)

        # The error of each material's value is assumed to be constant within a patch.
        foreground_probability, high_probability = logits.sigmoid().unbind(1)
        high_probability = high_probability * foreground_probability
        weights = torch.stack([foreground_probability - high_probability, high_probability], dim=1)
        counts = weights.sum(dim=-1, keepdim=True) + noise_variance / stds**2
        shifts = (weights * residuals).sum(dim=-1, keepdim=True) / counts
        values = values + shifts
        mean = (weights * values).sum(dim=1)
        initial_probability = foreground_logit.sigmoid()
        innovations = [
            ((state - mean) / sigma).clamp_(-6, 6),
            (foreground_probability - initial_probability) * (1 + 2 * sigma),
            (high_probability - initial_probability * high_logit.sigmoid()) * (1 + 2 * sigma),
            *(shifts * (1 + noise_variance.sqrt() / stds / 4) / stds).unbind(1),
        ]
        parameters = torch.cat([logits, values], dim=1)
        return MixtureObservation(torch.cat(innovations, dim=-1), mean, parameters, sigma)

    def denoise(self, prediction: Prediction[MixtureObservation]) -> Tensor:
        return self.compute_mean(self._apply_correction(prediction))

    def finalize(self, prediction: Prediction[MixtureObservation]) -> Tensor:
        """Decide each pixel's material together with its neighbors', to keep outlines smooth."""
        parameters = self._apply_correction(prediction)
        foreground_logit, high_logit, low_value, high_value = parameters.unbind(1)
        foreground_blur, high_blur = self.blur_stds.tolist()
        is_foreground = _threshold_blurred(foreground_logit, foreground_blur)
        is_high = _threshold_blurred(torch.minimum(foreground_logit, high_logit), high_blur)
        return high_value.where(is_high, low_value) * (is_foreground | is_high)

    def compute_denoising_loss(
        self, prediction: Prediction[MixtureObservation], target: Tensor
    ) -> Tensor:
        stds = self._compute_conditional_stds(prediction.observation.sigma)
        return self._compute_loss(self._apply_correction(prediction), target, stds)

    def _fit_materials(self, values: Tensor) -> None:
        """Split the foreground's values by two-means clustering."""
        threshold = values.mean()
        for _ in range(20):
            threshold = threshold.clamp(*values.aminmax())
            low, high = values[values <= threshold], values[values >= threshold]
            threshold = (low.mean() + high.mean()) / 2
        self.material_means[:, 0, 0, 0] = torch.stack([low.mean(), high.mean()])
        self.material_stds[:, 0, 0, 0] = torch.stack([low.std(), high.std()]).clamp_min(0.05)
        # With only one material, rounding must not decide between the two.
        self.material_means[1] = self.material_means[1].clamp_min(self.material_means[0] + 0.01)

    def _compute_conditional_stds(self, sigma: Tensor) -> Tensor:
        """Return the std of each material's value, given one noisy pixel."""
        return (self.material_stds**-2 + sigma[:, None] ** -2).rsqrt()

    def _apply_correction(self, prediction: Prediction[MixtureObservation]) -> Tensor:
        observation = prediction.observation
        stds = self._compute_conditional_stds(observation.sigma)
        scales = torch.cat([torch.full_like(stds, LOGIT_SCALE), stds], dim=1)
        return observation.parameters.addcmul(_split_parameters(prediction.correction), scales)

    def _compute_loss(self, parameters: Tensor, target: Tensor, stds: Tensor) -> Tensor:
        """Cross-entropy of the two logits, plus the squared error of the true material's value."""
        with torch.no_grad():
            foreground = target.abs().sign()
            high = (target - self.material_means.mean()).sign().relu() * foreground
            labels = torch.stack([foreground, high], dim=1)
            label_mask = torch.stack([torch.ones_like(foreground), foreground], dim=1)
            weights = torch.stack([foreground - high, high], dim=1) * (VALUE_LOSS_WEIGHT / stds**2)
        logits, values = parameters.chunk(2, dim=1)
        errors = values - target[:, None]
        cross_entropy = ((F.softplus(logits) - logits * labels) * label_mask).mean()
        return cross_entropy + (errors * errors * weights).mean()


def _split_parameters(output: Tensor) -> Tensor:
    """Make each of the four parameters contiguous, so that a CPU can vectorize over it."""
    parameters = output.unflatten(-1, (4, PATCH_PIXELS)).movedim(-2, 1)
    return parameters.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _blur_images(images: Tensor, std: float) -> Tensor:
    rows, columns = (build_blur_matrix(size, std, images.device) for size in images.shape[1:])
    return rows @ images @ columns.T


def _threshold_blurred(logits: Tensor, std: float) -> Tensor:
    probabilities = _blur_images(unpatchify(logits.sigmoid())[..., 0], std)
    return patchify(probabilities[..., None]) > 0.5


def _find_max_blur(masks: Tensor) -> float:
    """Return the widest blur that leaves these true outlines nearly unchanged."""
    outline_length = sum(masks.diff(dim=axis).abs().sum() for axis in (1, 2))
    max_std = 0.0
    for std in CANDIDATE_BLUR_STDS:
        changed_count = (_blur_images(masks, std).round() - masks).abs().sum()
        if changed_count <= BLUR_TOLERANCE * outline_length:
            max_std = std
    return max_std
