"""Features of the back-propagated images. Echoes are local there, so later layers can be too."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from insonify_sims.problem import Quantity, SensorArray
from insonify_training.modalities.sensor_array.beamforming import Beamformer

FIT_ROWS = 256


class ArrayFeatures(NamedTuple):
    values: Tensor
    """[channel, point, batch]."""
    missing_fractions: Tensor
    """Of each image's data, [batch, image]."""


class BeamformingFeatures(nn.Module):
    """A modulus detects an edge, and a phase locates it. Phases relative to that of the summed
    image give the edge's slope and curvature, independently of its exact position."""

    scale: Tensor

    def __init__(self, array: SensorArray, image: Quantity) -> None:
        super().__init__()
        self.beamformer = Beamformer(array, image)
        self.band_count = self.beamformer.band_count
        self.direction_count = len(self.beamformer.directions)
        self.image_count = self.band_count * self.direction_count
        self.channel_count = 3 * self.image_count + 4 * self.direction_count + self.band_count + 3
        self.register_buffer("scale", torch.ones(self.band_count, self.direction_count, 1, 1))

    @torch.no_grad()
    def fit(self, y_clean: Tensor) -> None:
        images, _ = self.beamformer(y_clean[:FIT_ROWS])
        power = _compute_power(images).mean(dim=(2, 3), keepdim=True)
        self.scale.copy_(power.sqrt().clamp_min(1e-20))

    @torch.no_grad()
    def forward(self, y: Tensor, point_order: Tensor) -> ArrayFeatures:
        """`point_order` is [point, batch]: each example has its own order of the grid's points."""
        images, measured_fractions = self.beamformer(y)
        gains = 1 / (self.scale * measured_fractions.clamp_min(0.25))
        images = (images * gains).gather(3, point_order.expand_as(images))
        missing = 1 - measured_fractions.mean(dim=0)

        by_direction = images.sum(dim=1) / self.band_count**0.5
        by_band = images.sum(dim=2) / self.direction_count**0.5
        total = by_band.sum(dim=1) / self.band_count**0.5
        cos, sin = total * (_compute_power(total) + 0.01).rsqrt()
        real, imaginary = images
        features = [
            (real * cos).addcmul_(imaginary, sin),
            (imaginary * cos).addcmul_(real, sin, value=-1),
            by_direction / 2,
            total / 2,
            *(_compute_power(z).sqrt_().sub_(0.7) for z in (images, by_direction, by_band, total)),
            2 * missing.gather(1, point_order.expand_as(missing)),
        ]
        values = torch.cat([feature.reshape(-1, *point_order.shape) for feature in features])
        return ArrayFeatures(values, 1 - measured_fractions.mean(dim=2).flatten(0, 1).T)


def _compute_power(z: Tensor) -> Tensor:
    """`z` is [real or imaginary, ...]."""
    return z[0].square().addcmul_(z[1], z[1])
