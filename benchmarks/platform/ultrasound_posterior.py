"""examples/ultrasound.toml, from RF frames: of a measured phantom, and of simulated 3-D blocks.

    PYTHONPATH=tests ./run exec python benchmarks/platform/ultrasound_posterior.py FRAME_DIRECTORY

The directory holds the phantom's before.mat and after.mat. A dataset and a model that the workspace
already has are reused. The figures go to the working directory.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import insonify
from benchmark_helpers import compute_rms, generate_dataset, load_or_train_model
from block_3d import Block
from insonify.core.config import read_settings
from speckle import Scanner

SETTINGS = read_settings(Path(__file__).parents[2] / "examples/ultrasound.toml", None)
PIXEL = (0.01925, 0.1)
DISC_CENTER = (18.7, 14.7)
DISC_RADIUS = 4.2
"""The phantom's disc in the B-mode image, in mm from the bottom left corner."""
SAMPLE_COUNT = 200


@dataclass(frozen=True)
class Specimen:
    block: Block
    strain: float
    bodies: list[tuple[float, float, float, float]]
    """The x, depth, radius and contrast of each."""
    has_cylinders: bool = False
    gradient: float = 1.0
    """The ratio of the modulus at a depth of 40 mm to that at the surface."""

    def compute_modulus(self, x, y, z):
        modulus = self.gradient ** (np.minimum(z, 55) / 40 - 0.5)
        for center_x, depth, radius, contrast in self.bodies:
            distance = np.hypot(np.hypot(x - center_x, z - depth), 0 if self.has_cylinders else y)
            modulus = modulus * contrast ** np.clip(0.5 + (radius - distance), 0, 1)
        return modulus

    def simulate_frames(self, seed):
        downward, rightward = self.block.compute_displacement(self.compute_modulus)
        scale = -40 * self.strain / downward.ev(40, 0)

        def compute_displacement(depth, x):
            return scale * downward.ev(depth, x - 19.2), scale * rightward.ev(depth, x - 19.2)

        return Scanner((2112, 384), snr_db=25).simulate_frames(compute_displacement, seed).real


SPECIMENS = [
    Specimen(Block(is_confined=True, tilt=0.15), 0.005, [(-5, 20, 5, 4)]),
    Specimen(Block((80, 50, 60), (48, 12)), 0.02, [(8, 14, 4, 0.4), (-7, 27, 6, 3)]),
    Specimen(Block((70, 40, 50), is_sticking=True), 0.01, [(2, 22, 6, 5)], has_cylinders=True),
    Specimen(Block((120, 80, 80), (54, 20), tilt=-0.1), 0.04, [(-9, 12, 4, 2), (6, 25, 5, 6)]),
    Specimen(Block(is_confined=True), 0.01, [(4, 18, 5, 3)], gradient=2),
    Specimen(Block((90, 60, 55), (43.2, 16)), 0.002, [(-3, 24, 6, 4)], gradient=0.5),
]


def benchmark_phantom(model, directory):
    field = insonify.track(directory / "before.mat", directory / "after.mat", PIXEL)
    posterior = insonify.sample(model, field, SAMPLE_COUNT, seed=0, check=True, out="phantom.npz")
    distances = np.hypot(
        *(model.description.x.pixel_centres() - np.reshape(DISC_CENTER, (2, 1, 1)))
    )
    is_disc = distances < DISC_RADIUS
    is_stiff = posterior.mean > np.median(posterior.mean[is_disc]) / 2
    low, high = posterior.quantile([0.05, 0.95])
    print(f"phantom: IoU {(is_stiff & is_disc).sum() / (is_stiff | is_disc).sum():.2f}")
    for margin in (0, 1.5):
        is_background = distances > DISC_RADIUS + margin
        rms = compute_rms(posterior.mean[is_background])
        excluded = ((low > 0) | (high < 0))[is_background].mean()
        print(f"  over {margin} mm from the disc: RMS {rms:.3f}; band excludes 1 in {excluded:.1%}")
    contrast = insonify.measure(posterior, disc=(*DISC_CENTER, DISC_RADIUS - 1)).contrast
    print(f"  contrast {np.round(contrast, 1)}; typicality {posterior.typicality:.2g}")
    print(f"  {posterior.check.verdict}", flush=True)


def benchmark_specimens(model):
    x, height = model.description.x.pixel_centres()
    figure = Figure((15, 7.5), layout="constrained")
    rows = []
    for index, (specimen, axes) in enumerate(
        zip(SPECIMENS, figure.subplots(3, len(SPECIMENS)).T, strict=True)
    ):
        truth = np.log10(specimen.compute_modulus(x - 19.2, 0, 40 - height))
        field = insonify.track(*specimen.simulate_frames(index), PIXEL)
        posterior = model.sample(field, SAMPLE_COUNT, index)
        algebraic = insonify.invert(
            "elastography", field, method="algebraic", settings=SETTINGS
        ).mean
        low, high = posterior.quantile([0.05, 0.95])
        is_covered = (low <= truth) & (truth <= high)
        is_body = np.abs(truth - np.median(truth, axis=1, keepdims=True)) > 0.15
        rows.append(
            [
                *compute_rms([posterior.mean - truth, algebraic - truth], (1, 2)),
                is_covered.mean(),
                is_covered[is_body].mean(),
            ]
        )
        profiles = np.median(posterior.samples, axis=2)
        slopes = np.polyfit(1 - height[:, 0] / 40, profiles.T, 1)[0]
        gradients = np.round(10 ** np.quantile(slopes, [0.05, 0.5, 0.95]), 2)
        template = "error {:.3f}, algebraic {:.3f}; covered {:.0%}, in bodies {:.0%};"
        print(template.format(*rows[-1]), f"gradient {specimen.gradient:g} in {gradients}")
        for ax, image in zip(axes, (truth, posterior.mean, algebraic), strict=True):
            ax.imshow(image, "RdBu_r", vmin=-0.8, vmax=0.8)
    print(
        "all: errors", compute_rms(rows, 0)[:2].round(3), "covered", np.mean(rows, 0)[2:].round(3)
    )
    figure.savefig("specimens.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", help="by default, one is trained for 10 minutes")
    options = parser.parse_args()
    if options.model:
        model = insonify.load(options.model)
    else:
        dataset = generate_dataset("elastography", 10_000, "ultrasound", SETTINGS)
        model = load_or_train_model(dataset, "ultrasound", minutes=10)
    benchmark_phantom(model, options.directory)
    benchmark_specimens(model)
