"""The head for a two-valued image whose bodies are several pixels across."""

from collections.abc import Sequence

from torch import Tensor

from insonify_training.nn.heads.bernoulli import BernoulliHead, BernoulliObservation
from insonify_training.nn.interfaces import Prediction
from insonify_training.nn.layers import build_blur_matrix
from insonify_training.nn.patching import (
    PATCH_SIZE,
    PatchLayout,
    count_patches,
    patchify,
    unpatchify,
)


class SmoothBernoulliHead(BernoulliHead):
    """Blurs the networks' logits by one pixel, so that outlines have no steps between patches."""

    row_blur: Tensor
    column_blur: Tensor

    def __init__(self, phases: Sequence[float], layout: PatchLayout) -> None:
        super().__init__(phases, layout)
        patch_counts = count_patches(layout.image_shape)
        for name, count in zip(("row_blur", "column_blur"), patch_counts, strict=True):
            self.register_buffer(name, build_blur_matrix(PATCH_SIZE * count), persistent=False)

    def filter(self, output: Tensor) -> Tensor:
        blurred = self.row_blur @ unpatchify(output)[..., 0] @ self.column_blur.T
        return patchify(blurred[..., None])

    def widen(self, estimate: Tensor, factor: float) -> Tensor:
        # More sampling noise barely moves an outline of which the estimate is confident.
        return estimate / factor

    def finalize(self, prediction: Prediction[BernoulliObservation]) -> Tensor:
        """Omit each pixel's own noisy value, which would roughen the outlines."""
        return self.correct(prediction.observation.initial_logits, prediction.correction).sigmoid()
