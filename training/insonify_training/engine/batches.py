"""Draws training batches on the device: fresh noise, missing values, symmetries and covariates."""

from dataclasses import dataclass

import torch

from insonify_training.data.batches import Batch, DatasetSplit
from insonify_training.data.masking import mask_randomly
from insonify_training.data.noise import add_noise
from insonify_training.data.nuisances import hide_randomly
from insonify_training.data.repeats import draw_repeats
from insonify_training.diffusion.schedules import NoiseSchedule
from insonify_training.modalities.base import TrainingModality
from insonify_training.nn.score_network import NetworkTraits


@dataclass(frozen=True)
class BatchSampler:
    modality: TrainingModality
    traits: NetworkTraits
    schedule: NoiseSchedule
    state_shape: tuple[int, ...]

    def draw(
        self,
        split: DatasetSplit,
        size: int,
        generator: torch.Generator,
        has_covariates: bool = True,
    ) -> Batch:
        """Without `has_covariates`, each example is a single measurement with no known nuisance."""
        description = self.modality.description
        layout = description.covariates
        device = split.x.device
        indices = torch.randint(len(split.rows), (size,), generator=generator, device=device)
        rows = split.rows[indices]
        covariates = torch.zeros(size, layout.size, device=device)
        is_conditioned = None
        if has_covariates and layout.nuisances:
            assert split.nuisances is not None
            nuisances = hide_randomly(split.nuisances[rows], layout.nuisances, generator)
            covariates[:, : layout.nuisance_size] = nuisances
            is_conditioned = nuisances.any(dim=1)
        # A mirror or a shift may change a nuisance's value, as that of a tilt or a position.
        x, y_clean = split.augment(rows, generator, is_fixed=is_conditioned)
        # Stratified noise levels reduce the gradient's variance.
        offset = torch.rand(1, generator=generator, device=device)
        quantiles = (torch.arange(size, device=device) / size + offset) % 1
        if has_covariates and layout.max_repeats > 1:
            y, covariates[:, layout.nuisance_size :] = draw_repeats(y_clean, description, generator)
            if description.missing:
                y = mask_randomly(y, description, generator)
        elif self.traits.trains_on_missing:
            y = self.modality.simulate_measurement(y_clean, generator)
        else:
            y = add_noise(y_clean, split.description.noise, generator)
        noise = torch.randn(size, *self.state_shape, generator=generator, device=device)
        uniform = torch.rand(size, self.traits.uniform_count, generator=generator, device=device)
        return Batch(x, y, self.schedule.compute_sigmas(quantiles), noise, uniform, covariates)
