"""The network for scalars: a mixture, refined by diffusion or by a learned likelihood."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description
from insonify_training.data.batches import Batch
from insonify_training.data.noise import map_to_log_uniform
from insonify_training.nn.backbones.dense import DenseBackbone
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.encoders.dense import DenseEncoder
from insonify_training.nn.heads.scalar_mixture import MixtureEstimate, ScalarMixtureHead
from insonify_training.nn.importance import ImportanceSampler
from insonify_training.nn.interfaces import Condition
from insonify_training.nn.joint_density import JointDensity
from insonify_training.nn.mixture import pick_indices
from insonify_training.nn.score_network import (
    DirectSampler,
    NetworkTraits,
    NormalSampler,
    PairSampler,
)

REPLACEMENT_COUNT = 4
"""Draws from the mixture for each diffused sample, which replace it if it is unsupported."""
ENCODER_DECAY_EPOCHS = 3
JOINT_DECAY_EPOCHS = 20
"""A likelihood overfits far less than a posterior, and needs more precision."""
HELD_OUT_CASES = 1024
MIN_HELD_OUT_ROWS = 16
INFLATIONS = (1.0, 1.05, 1.1, 1.2, 1.35, 1.5, 2.0)
SHEAR_THRESHOLDS = (0.0, 0.01, 0.02, 0.04, 0.08, 0.16)
SCORED_LEVELS = 12
CONTRAST_COUNT = 127
"""The number of the mixture's samples from which a likelihood must tell a held-out truth."""
LIKELIHOOD_EXPONENTS = (0.5, 0.75, 1.0)
BLOCK_SIZE = 32


@dataclass(frozen=True)
class ScalarCondition(Condition):
    replacement_noise: Tensor


class ScalarDenoiser(ConditionalDenoiser):
    """With q the mixture, importance sampling draws from q^(1 - b) (prior * likelihood)^b.

    Held-out rows choose the exponent b. At 0, diffusion has the better log score.
    """

    head: ScalarMixtureHead
    likelihood_exponent: Tensor

    def __init__(
        self,
        description: Description,
        encoder: DenseEncoder,
        backbone: DenseBackbone,
        head: ScalarMixtureHead,
        joint: JointDensity | None,
        traits: NetworkTraits,
    ) -> None:
        super().__init__(description, encoder, backbone, head, traits)
        self.joint = joint
        self.register_buffer("likelihood_exponent", torch.zeros(()))

    @property
    def has_direct_sampler(self) -> bool:
        return bool(self.likelihood_exponent)

    def list_decay_epochs(self) -> list[tuple[nn.Module, float]]:
        parts: list[tuple[nn.Module, float]] = [(self, ENCODER_DECAY_EPOCHS)]
        return [*parts, (self.joint, JOINT_DECAY_EPOCHS)] if self.joint else parts

    def fit_normalization(self, x: Tensor, y_clean: Tensor) -> None:
        super().fit_normalization(x, y_clean)
        if self.joint:
            self.joint.fit(self.head.codec.pack(x), y_clean, self.head.codec)

    def forward(self, batch: Batch) -> Tensor:
        """Return the sum of the negative log-likelihoods and the denoising loss."""
        head = self.head
        condition = self.encode(batch.y, batch.covariates)
        states = head.normalize(batch.x, batch.uniform[:, 1:])
        assignment = head.assign_components(states, condition.estimate, batch.uniform[:, :1])
        condition = replace(condition, estimate=assignment.estimate)
        sigma = batch.sigma[:, None]
        prediction = self.backbone(assignment.z + sigma * batch.noise, sigma, condition, head)
        loss = head.compute_denoising_loss(prediction, assignment.z) - assignment.log_density.mean()
        if not self.joint:
            return loss
        values = head.codec.pack(batch.x)[:, None]
        log_joint = self.joint(states[:, None], values, batch.y, batch.covariates, head.codec)
        return loss - log_joint.nansum() / len(states)

    def draw_latents(self, condition: Condition, draw_normal: NormalSampler) -> ScalarCondition:
        estimate = condition.estimate
        uniform = torch.special.ndtr(draw_normal([1]))
        estimate = replace(estimate, component=pick_indices(estimate.mixture.log_weights, uniform))
        noise = draw_normal([REPLACEMENT_COUNT, 1 + self.head.scalar_count])
        return ScalarCondition(estimate, condition.context, noise)

    def denoise(self, state: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        if self.head.correction_strength:
            return super().denoise(state, sigma, condition)
        return state / (1 + sigma[:, None].square())

    def decode_samples(self, state: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        assert isinstance(condition, ScalarCondition)
        codec = self.head.codec
        mixture = condition.estimate.mixture
        # The last step shrinks z by 1 + sigma^2, where the ODE would shrink it by the root.
        z = self.denoise(state, sigma, condition) * (1 + sigma.square()).sqrt()
        diffused = mixture.transform(z[:, None], condition.estimate.component)
        residuals = torch.cat([diffused, mixture.sample(condition.replacement_noise)], dim=1)
        states = codec.reflect(self.head.to_states(residuals, condition.estimate))
        values = codec.sort_ordered(codec.decode(states))
        first_supported = codec.is_supported(states, values).byte().argmax(dim=1)
        return codec.unpack(values[torch.arange(len(z), device=z.device), first_supported])

    def create_direct_sampler(
        self, y: Tensor, covariates: Tensor, generator: torch.Generator
    ) -> DirectSampler | None:
        if y.isnan().any():
            return None
        estimate = self.encode(y, covariates).estimate
        exponent = float(self.likelihood_exponent)

        def compute_log_density(residuals: Tensor) -> Tensor:
            log_joint = self._compute_log_joint(residuals, estimate, y, covariates)
            if exponent == 1:
                return log_joint
            log_mixture = estimate.mixture.compute_log_density(residuals)
            return exponent * log_joint + (1 - exponent) * log_mixture

        sampler = ImportanceSampler(estimate.mixture, compute_log_density, generator)

        def draw_samples(count: int, generator: torch.Generator) -> Tensor:
            residuals = sampler.draw(count, generator)[None]
            return self.head.denormalize(self.head.to_states(residuals, estimate)[0])

        return draw_samples

    @torch.no_grad()
    def fit_to_held_out_rows(
        self, draw_rows: PairSampler, row_count: int, generator: torch.Generator
    ) -> None:
        """Keep each correction of the mixture as far as it improves the log score."""
        if row_count < MIN_HELD_OUT_ROWS:
            return
        x, y = draw_rows(HELD_OUT_CASES)
        self._fit_inflation(x, y, row_count)
        gain = self._fit_correction_strength(x, y, generator)
        if not self.joint:
            return
        self._fit_shear_threshold(x, y)
        blocks = zip(x.split(BLOCK_SIZE), y.split(BLOCK_SIZE), strict=True)
        gains = torch.cat([self._score_likelihood(*block, generator) for block in blocks])
        gains = gains[gains.isfinite().all(dim=1)]
        index = _select_gain(gains - gain, row_count)
        self.likelihood_exponent.fill_(0 if index is None else LIKELIHOOD_EXPONENTS[index])

    def _compute_log_joint(
        self, residuals: Tensor, estimate: MixtureEstimate, y: Tensor, covariates: Tensor
    ) -> Tensor:
        assert self.joint
        codec = self.head.codec
        states = self.head.to_states(residuals, estimate)
        values = codec.decode(states)
        log_joint = self.joint(states, values, y, covariates, codec)
        return log_joint.masked_fill(~codec.is_supported(states, values), -torch.inf)

    def _fit_inflation(self, x: Tensor, y: Tensor, row_count: int) -> None:
        columns = []
        for inflation in INFLATIONS:
            self.head.log_inflation.fill_(math.log(inflation))
            estimate = self.encode(y).estimate
            residuals = self.head.to_residuals(self.normalize(x)[:, None], estimate)
            columns.append(estimate.mixture.compute_log_density(residuals))
        scores = torch.cat(columns, dim=1)
        index = _select_gain(scores - scores[:, :1], row_count)
        self.head.log_inflation.fill_(math.log(INFLATIONS[index or 0]))

    def _fit_shear_threshold(self, x: Tensor, y: Tensor) -> None:
        assert self.joint
        codec = self.head.codec
        covariates = torch.zeros(len(y), self.description.covariates.size, device=y.device)
        states, values = self.normalize(x)[:, None], codec.pack(x)[:, None]
        scores = {}
        for threshold in SHEAR_THRESHOLDS:
            self.joint.shear_threshold.fill_(threshold)
            scores[threshold] = float(self.joint(states, values, y, covariates, codec).nansum())
        self.joint.shear_threshold.fill_(max(scores, key=scores.__getitem__))

    def _fit_correction_strength(self, x: Tensor, y: Tensor, generator: torch.Generator) -> float:
        """Return the diffusion's gain in log score over the mixture.

        It is the integral over log sigma of the reduction in squared error, over sigma^2 (Kong
        et al., Information-theoretic diffusion, 2023), and so is quadratic in the strength.
        """
        head = self.head
        sigma_min, sigma_max = self.traits.sigma_min, self.traits.sigma_max
        assert sigma_max
        encoded = self.encode(y)
        product = power = 0.0
        for level in range(SCORED_LEVELS):
            shape = (len(x), 2 + head.scalar_count)
            uniform = torch.rand(shape, generator=generator, device=x.device)
            states = head.normalize(x, uniform[:, 2:])
            assignment = head.assign_components(states, encoded.estimate, uniform[:, :1])
            condition = replace(encoded, estimate=assignment.estimate)
            quantiles = (level + uniform[:, 1:2]) / SCORED_LEVELS
            sigma = map_to_log_uniform(quantiles, sigma_min, sigma_max)
            noise = sigma * torch.randn(states.shape, generator=generator, device=x.device)
            # Antithetic noise cancels most of the estimate's variance at low levels.
            for noisy in (assignment.z + noise, assignment.z - noise):
                prediction = self.backbone(noisy, sigma, condition, head)
                observation = prediction.observation
                correction = observation.std * prediction.correction / sigma
                product += float((correction * (assignment.z - observation.mean) / sigma).sum())
                power += float(correction.square().sum())
        strength = min(max(product / (power + 1e-30), 0), 1)
        head.correction_strength.fill_(strength)
        level_spacing = math.log(sigma_max / sigma_min) / SCORED_LEVELS
        return strength * (2 * product - strength * power) * level_spacing / (2 * len(x))

    def _score_likelihood(self, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Return [case, exponent]: lower bounds, on average, of the gains over the mixture."""
        head = self.head
        covariates = torch.zeros(len(y), self.description.covariates.size, device=y.device)
        estimate = self.encode(y, covariates).estimate
        shape = (len(x), CONTRAST_COUNT, 1 + head.scalar_count)
        samples = estimate.mixture.sample(torch.randn(shape, generator=generator, device=x.device))
        truths = head.to_residuals(self.normalize(x)[:, None], estimate)
        residuals = torch.cat([truths, samples], dim=1)
        log_ratios = self._compute_log_joint(residuals, estimate, y, covariates)
        log_ratios -= estimate.mixture.compute_log_density(residuals)
        exponents = log_ratios.new_tensor(LIKELIHOOD_EXPONENTS)
        log_scores = (log_ratios[..., None] * exponents).log_softmax(dim=1)[:, 0]
        # Diffusion keeps to the support too, so unsupported samples count for neither.
        return log_scores + log_ratios.isfinite().sum(dim=1, keepdim=True).log()


def _select_gain(gains: Tensor, row_count: int) -> int | None:
    """Return the best column of [case, option] among those that exceed their standard error."""
    means = gains.mean(dim=0)
    is_significant = means > gains.std(dim=0) / math.sqrt(min(row_count, len(gains) + 1))
    return int(means.masked_fill(~is_significant, 0).argmax()) if is_significant.any() else None
