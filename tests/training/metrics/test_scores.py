import numpy as np
import pytest

from insonify_sims.problem import Quantity
from insonify_training.metrics.scores import (
    PartScaler,
    compute_crps,
    compute_iou,
    compute_summaries,
)


def test_crps_matches_pairwise_definition():
    values = np.random.default_rng(0).normal(size=(8, 5))
    samples = values[:7]
    truth = values[7]
    mean_difference = np.abs(samples[:, None] - samples).sum(axis=(0, 1)).mean() / (7 * 6)
    expected = np.abs(samples - truth).mean() - mean_difference / 2
    assert compute_crps(samples, truth) == pytest.approx(expected)


def test_iou_of_two_phases_is_that_of_the_second():
    x = Quantity("x", "", (4,), phases=(5.0, 2.0))
    samples = np.array([[2.0, 2, 5, 5], [2, 2, 5, 2], [2, 5, 5, 5]])
    assert compute_iou(samples, np.array([2.0, 5, 5, 5]), x) == 0.5


def test_exact_background_adds_the_geometry_of_the_bodies():
    x = Quantity("x", "", (2, 3), background=0.1)
    truth = np.float32([[0.1, 0.1, 0.1], [0.1, 3.1, 0.4]])
    summaries = {name: value for name, [value] in compute_summaries(truth[None], x).items()}
    expected = {"field_mean": 0.65, "area": 2, "centroid_row": 1, "centroid_column": 1.5}
    assert summaries == pytest.approx(expected)
    assert compute_iou(np.stack([truth, truth, truth[::-1]]), truth, x) == 1


def test_table_is_scaled_by_entry_only_if_its_scales_differ():
    x = Quantity("x", "m", (3,))
    truths = np.random.default_rng(0).normal(size=(50, 3))
    assert PartScaler.fit(truths, x).unit == "m"
    table = truths * [1e9, 1, 1e-3]
    assert PartScaler.fit(table, x).transform(table).std(axis=0) == pytest.approx(np.ones((1, 3)))


@pytest.mark.parametrize("labels", [(0.0, 1.0, 2.0), (7.0, -3.0, 1e6)])
def test_scores_of_three_phases_do_not_depend_on_the_labels(labels):
    x = Quantity("x", "", (4,), phases=labels)
    truth = np.take(labels, [0, 0, 1, 2])
    samples = np.take(labels, [[0, 0, 1, 2], [0, 2, 1, 2], [2, 2, 1, 0]])
    assert compute_iou(samples, truth, x) == pytest.approx((1 / 2 + 1 + 1 / 2) / 3)
    summaries = compute_summaries(samples, x)
    assert summaries[f"length_of_{labels[0]:g}"].tolist() == [2, 1, 1]
    scaler = PartScaler.fit(samples, x)
    crps = compute_crps(scaler.transform(samples), scaler.transform(truth))
    assert crps == pytest.approx(1 / 18)


def test_line_with_a_fixed_end_keeps_its_unit():
    modes = np.sin(np.outer([1, 2, 3], np.linspace(0, np.pi, 32)))
    truths = np.random.default_rng(0).normal(size=(100, 3)) @ modes
    scaler = PartScaler.fit(truths, Quantity("deflection", "mm", (32,)))
    assert (scaler.unit, scaler.scalar_names) == ("mm", [])
