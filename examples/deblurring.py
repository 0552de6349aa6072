"""A Gaussian random image, seen blurred and noisy. Its posterior is known exactly."""

import numpy as np

from insonify import Description, Estimate, GaussianNoise, Mirror, Problem, Quantity


def problem(pixels: int = 32, blur: float = 1.5, length: float = 3.0, noise: float = 0.05):
    # A separable Matern-3/2 prior and a Gaussian blur matrix, both from the pixel distances.
    gaps = abs(np.subtract.outer(range(pixels), range(pixels)))
    correlation = (1 + 3**0.5 * gaps / length) * np.exp(-(3**0.5) * gaps / length)
    root = np.linalg.cholesky(correlation)
    smear = np.exp(-0.5 * (gaps / blur) ** 2) / (blur * (2 * np.pi) ** 0.5)

    def prior(random):
        return root @ random.normal(size=(pixels, pixels)) @ root.T

    def forward(x):
        return smear @ x @ smear.T

    def exact(y, noise):
        # The singular vectors diagonalize the posterior covariance.
        left, gains, right = np.linalg.svd(smear @ root)
        gains, modes, variance = np.outer(gains, gains), root @ right.T, noise.levels[0] ** 2
        mean = modes @ (gains / (gains**2 + variance) * (left.T @ y @ left)) @ modes.T
        return Estimate(mean, np.sqrt(modes**2 @ (variance / (gains**2 + variance)) @ modes.T**2))

    description = Description(
        "deblurring",
        x=Quantity("image", "", (pixels, pixels)),
        y=Quantity("blurred image", "", (pixels, pixels)),
        noise=GaussianNoise(noise),
        symmetries=[Mirror()],
    )
    return Problem(description, prior, forward, inversions={"exact": exact}, reference="exact")
