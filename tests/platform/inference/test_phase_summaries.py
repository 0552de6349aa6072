"""The statistics, the result file and the figure of a posterior of labels."""

import numpy as np
import pytest

from insonify import Description, InputError, Posterior, Quantity

SAMPLES = np.float32([[2, 0], [2, 0], [2, 1], [0, 0]])


def build_posterior(samples, shape=(2,), phases=(2, 0, 1)):
    x = Quantity("material", "", shape, phases=phases, log_of=("modulus", "kPa"))
    description = Description("labels", x, Quantity("y", "", (3,)))
    measurement = np.ones((*samples.shape[: -1 - len(shape)], 3))
    return Posterior(samples, measurement, description, "model", "ode", 0, 1.0, "")


def test_probabilities_and_fractions_follow_the_declared_order(tmp_path):
    posterior = build_posterior(SAMPLES)
    posterior.save(tmp_path / "out.npz")
    contents = np.load(tmp_path / "out.npz")
    assert contents["phase_probabilities"].tolist() == [[0.75, 0], [0.25, 0.75], [0, 0.25]]
    assert contents["most_probable"].tolist() == [2, 0]
    assert contents["phase_fractions"].tolist() == [0.375, 0.5, 0.125]
    assert posterior.derived.summary.startswith("Phase 2 fills 37.5% of the field")
    assert posterior.absolute(3).most_probable.tolist() == [300, 3]


def test_a_batch_has_a_leading_axis():
    posterior = build_posterior(np.stack([SAMPLES, SAMPLES[:, ::-1]]))
    assert posterior.most_probable.tolist() == [[2, 0], [0, 2]]
    assert posterior.derived.arrays["phase_fractions"].shape == (2, 3)


def test_probabilities_need_declared_phases():
    with pytest.raises(InputError, match="material declares no phases"):
        _ = build_posterior(SAMPLES, phases=None).phase_probabilities


def test_figure_shows_the_most_probable_phase_and_not_the_mean(tmp_path):
    figure = build_posterior(SAMPLES[:, None], (1, 2)).plot(tmp_path / "out.png")
    images = {ax.get_title(): ax.images[0].get_array().tolist() for ax in figure.axes if ax.images}
    assert images["posterior\nmost probable"] == [[2, 0]]
    assert images["posterior\nuncertainty"] == [[0.25, 0.25]]
