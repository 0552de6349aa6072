"""A line and an image whose measurement, blur(x)^2 plus noise, cannot tell x from -x."""

import numpy as np
from scipy.ndimage import gaussian_filter

import insonify
from benchmark_helpers import SEED, generate_dataset

SHAPES = {"line": (64,), "image": (24, 24)}
CASE_COUNT = 20
SAMPLE_COUNT = 1000


def build_problem(layout: str = "line"):
    """A bump of random sign, height, width and position."""
    shape = SHAPES[layout]
    x = insonify.Quantity("bump", "", shape, extent=(0, 1) * len(shape))
    positions = np.moveaxis(x.pixel_centres(), 0, -1)

    def draw_bump(rng):
        squared_distances = np.square(positions - rng.uniform(0.2, 0.8, len(shape))).sum(axis=-1)
        height = rng.choice((-1, 1)) * rng.uniform(0.7, 1.3)
        return height * np.exp(-squared_distances / (2 * rng.uniform(0.08, 0.16) ** 2))

    def compute_intensity(bump):
        return gaussian_filter(bump, 1.0) ** 2

    y = insonify.Quantity("intensity", "", shape)
    description = insonify.Description(f"signed-{layout}", x, y, insonify.GaussianNoise(0.05))
    return insonify.Problem(description, draw_bump, compute_intensity)


def main():
    problem = f"{__file__}:build_problem"
    for layout in SHAPES:
        name, settings = f"signed-{layout}", {"layout": layout}
        model = insonify.train(generate_dataset(problem, 10_000, name, settings), name, minutes=2)
        # A sample's projection on the truth is 1 in the truth's mode, and -1 in the other.
        projections = np.empty((CASE_COUNT, SAMPLE_COUNT))
        for index in range(CASE_COUNT):
            case = insonify.simulate(problem, seed=SEED + index, settings=settings)
            samples = model.sample(case.y, SAMPLE_COUNT, index).samples
            projections[index] = np.tensordot(samples, case.x, case.x.ndim) / np.sum(case.x**2)
        weights = np.mean([projections > 0.5, projections < -0.5], axis=2)
        between = 1 - weights.sum(axis=0)
        print(
            f"{layout}: each mode has {weights.min():.1%} to {weights.max():.1%} of the samples; "
            f"{between.mean():.1%} lie between, and {between.max():.1%} in the worst case"
        )


if __name__ == "__main__":
    main()
