"""The Ada-LISTA ensemble as a model, with samples from quantiles calibrated around its mean."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from insonify_sims.problem import BubbleCloud, Description
from insonify_training.data.batches import Batch
from insonify_training.data.noise import compute_row_rms
from insonify_training.modalities.bubble_spectrum.ada_lista import INPUT_RMS, AdaLista
from insonify_training.modalities.bubble_spectrum.quantile_copula import QuantileCopula
from insonify_training.nn.records import TensorRecord
from insonify_training.nn.score_network import NetworkTraits, PairSampler, ScoreNetwork

BLOCK_SIZE = 64
CALIBRATION_CASES = 4096
LOSS_SCALE = 3.0
TRAITS = NetworkTraits(
    floats_per_pixel=4,
    sigma_max=1.0,
    fit_row_count=0,
    supports_cuda_graph=False,
    trains_on_missing=False,
    training_state_shape=(0,),
)


@dataclass(frozen=True)
class EnsembleCondition(TensorRecord):
    quantiles: Tensor
    rms: Tensor


class AdaListaEnsemble(ScoreNetwork[EnsembleCondition]):
    """In sampling, a state is the standard normal values from which the copula makes a sample."""

    def __init__(
        self, description: Description, cloud: BubbleCloud, options: Mapping[str, Any]
    ) -> None:
        super().__init__(description, TRAITS)
        self.supervision: float = options["supervision"]
        self.robustness: float = options["robustness"]
        self.use_noisy_y = options["physics"] == "noisy"
        self.members = AdaLista(cloud, options["members"], options["layers"], options["rank"])
        self.copula = QuantileCopula(cloud)

    def estimates(self, y: Tensor) -> Tensor:
        """Return the members' own densities.

        Args:
            y: Attenuation in dB/m, [example, frequency], with NaN where it is missing.

        Returns:
            Densities, [member, example, radius].
        """
        interpolated = _interpolate_missing(y, self.copula.basis.log_frequencies)
        scale = INPUT_RMS / compute_row_rms(interpolated)
        return self.members(scale * interpolated) / self.members.column_norms / scale

    def fit_normalization(self, x: Tensor, y_clean: Tensor) -> None:
        self.members.decompose_matrix()

    def fit_to_held_out_rows(
        self, draw_rows: PairSampler, row_count: int, generator: torch.Generator
    ) -> None:
        x, y = draw_rows(CALIBRATION_CASES)
        features = torch.cat([self._compute_features(block) for block in y.split(BLOCK_SIZE)])
        self.copula.fit(features, x / compute_row_rms(y), generator)

    def forward(self, batch: Batch) -> Tensor:
        scale = INPUT_RMS / compute_row_rms(batch.y)
        losses = self.members.compute_losses(
            scale * batch.y, scale * self.normalize(batch.x), self.supervision, self.use_noisy_y
        )
        # The transform's derivative is (1 + loss / LOSS_SCALE) ** -robustness.
        transformed = (losses / LOSS_SCALE).log1p()
        if exponent := 1 - self.robustness:
            transformed = (exponent * transformed).expm1() / exponent
        return LOSS_SCALE * transformed.mean()

    def normalize(self, x: Tensor) -> Tensor:
        return x * self.members.column_norms

    def compute_target(self, x: Tensor, condition: EnsembleCondition) -> Tensor:
        return self.compute_initial_mean(condition)

    def encode(self, y: Tensor, covariates: Tensor | None = None) -> EnsembleCondition:
        return EnsembleCondition(self.copula(self._compute_features(y)), compute_row_rms(y))

    def compute_initial_mean(self, condition: EnsembleCondition) -> Tensor:
        return condition.rms.new_zeros(len(condition.rms), self.copula.latent_size)

    def denoise(self, state: Tensor, sigma: Tensor, condition: EnsembleCondition) -> Tensor:
        return state / (1 + sigma.view(-1, 1) ** 2)

    def decode_samples(self, state: Tensor, sigma: Tensor, condition: EnsembleCondition) -> Tensor:
        return condition.rms * self.copula.sample(condition.quantiles, state)

    def _compute_features(self, y: Tensor) -> Tensor:
        std, mean = torch.std_mean(self.estimates(y) / compute_row_rms(y), dim=0, correction=0)
        return self.copula.compute_features(y, mean, std)


def _interpolate_missing(y: Tensor, positions: Tensor) -> Tensor:
    """Interpolate linearly between measured values, and fill in zeros outside their range."""
    indices = torch.arange(y.shape[1], device=y.device)
    is_measured = ~y.isnan()
    lower = indices.where(is_measured, 0).cummax(dim=1).values
    upper = indices.where(is_measured, indices[-1]).flip(1).cummin(dim=1).values.flip(1)
    weight = (positions - positions[lower]) / (positions[upper] - positions[lower]).clamp_min(1e-12)
    return y.gather(1, lower).lerp(y.gather(1, upper), weight).nan_to_num(0)
