"""Read a user's modulus images, which replace the default prior."""

import hashlib

import numpy as np
from scipy.ndimage import zoom

from insonify_sims.io.api import read_stack
from insonify_sims.problem import Array, require
from insonify_sims.problems.elastography.settings import Settings


def read_examples(settings: Settings) -> tuple[Array, str]:
    """Return `settings.examples` as x [image, rows, columns], and a digest of the file's values."""
    moduli = read_stack(settings.examples)
    require(
        moduli.ndim == 3 and moduli.dtype.kind != "c",
        f"{settings.examples} must hold a stack of real images; its shape is {moduli.shape} and "
        f"its type is {moduli.dtype}.",
    )
    is_valid = (np.isfinite(moduli) & (moduli > 0)).all(axis=(1, 2))
    require(
        is_valid.all(),
        f"Image {is_valid.argmin() + 1} of {settings.examples} has a modulus that is not above 0 "
        "or not finite.",
    )
    shape = settings.x_quantity.shape
    images = np.stack([_resize_image(np.log10(image, dtype=float), shape) for image in moduli])
    images -= np.median(images, axis=(1, 2), keepdims=True)
    return images, hashlib.sha256(np.ascontiguousarray(moduli)).hexdigest()[:16]


def _resize_image(image: Array, shape: tuple[int, ...]) -> Array:
    """Resample to `shape` by averaging over the area of each output pixel."""
    rows, columns = shape
    factors = np.ceil(np.divide(image.shape, shape)).astype(int)
    upsampled = zoom(image, factors * shape / image.shape, order=1, mode="nearest", grid_mode=True)
    blocks = upsampled.reshape(rows, factors[0], columns, factors[1])
    return blocks.mean(axis=(1, 3)).astype(np.float32)
