"""What `import_pairs` infers from the pairs, and what it checks them against."""

import numpy as np
import pytest

import insonify
from insonify import InputError
from insonify.datasets.ingestion import api


def import_arrays(directory, x, y=None, **settings):
    y = np.random.default_rng(9).normal(size=(len(x), 2)) if y is None else y
    np.savez(directory / "pairs.npz", x=x, y=y)
    return insonify.import_pairs(directory / "pairs.npz", directory / "data", settings=settings)


def draw_walks(*shape):
    return np.random.default_rng(0).normal(size=shape).cumsum(axis=-1)


UNIFORM = np.random.default_rng(1).uniform(size=(200, 30))


@pytest.mark.parametrize(
    ("x", "settings", "is_table"),
    [
        ([1e9, 0.2, 1e-3] + UNIFORM[:, :3] * [2e9, 0.25, 2e-3], {}, True),
        (UNIFORM[:, :12], {}, True),
        (UNIFORM * 100.0 ** (np.arange(30) % 3), {}, True),
        (UNIFORM, {}, False),
        (UNIFORM[:, :3], {"x_extent": [0, 1]}, False),
        (np.exp(0.1 * draw_walks(200, 50)), {}, False),
        (draw_walks(200, 8), {}, False),
    ],
)
def test_table_of_parameters_becomes_scalars_and_line_stays(tmp_path, x, settings, is_table):
    quantity = import_arrays(tmp_path, x, **settings).description.x
    assert quantity.channels[:2] == (("x1", "x2") if is_table else ())
    assert (quantity.dtype, quantity.background, quantity.phases) == (np.float32, None, None)


def test_phases_start_with_the_most_frequent_value(tmp_path, command):
    x = np.array([1.0, 2.5, 4.0])[np.digitize(draw_walks(100, 6, 7), [-3, 3])]
    assert import_arrays(tmp_path, x).description.x.phases == (2.5, 1, 4)
    assert "takes only 2.5, 1, 4" in command("import pairs.npz -o data")


def test_background_needs_pixels_that_vary(tmp_path, command):
    x = draw_walks(100, 6, 7)
    assert import_arrays(tmp_path, x.clip(min=0.5)).description.x.background == 0.5
    assert "exact background of 0.5" in command("import pairs.npz -o data")
    x[:, :3] = 0.5
    (tmp_path / "masked").mkdir()
    assert import_arrays(tmp_path / "masked", x).description.x.background is None


def test_declarations_are_stored_and_checked(tmp_path, command, failing_command):
    x = np.c_[np.sort(UNIFORM[:, :2]), np.arange(200) % 4]
    np.savez(tmp_path / "a.npz", x=x, y=UNIFORM)
    line = """import a.npz -o data --set 'x_channels=["a", "b", "k"]' --set 'x_integers=["k"]'"""
    command(line + """ --set 'x_ordered=["a", "b"]' --set 'x_bounds={b=[0, 1], k=[0, inf]}'""")
    support = insonify.Dataset.open(tmp_path / "data").description.x.support
    assert support.upper.tolist() == [1, 1, np.inf]
    message = failing_command(line + " --set 'x_bounds=[0, 2]'")
    assert "Pair 4 of a.npz has k = 3, outside its bounds [0, 2]" in message
    with pytest.raises(InputError, match=r"Pair 1 of .* in the simplex x\[0\] to x\[2\]"):
        import_arrays(tmp_path, x, x_simplex=True)


def test_double_precision_is_kept_only_where_needed(tmp_path, monkeypatch):
    x = np.c_[1e9 + 100 * UNIFORM[:, 0], UNIFORM[:, 1], 1e-33 * UNIFORM[:, 2], np.full(200, 3.3)]
    y = UNIFORM[:, 3:5]
    with monkeypatch.context() as patch:
        # As earlier releases imported them.
        patch.setattr(api, "infer_description", lambda description, scan: description)
        assert len(set(import_arrays(tmp_path, x, y).read().x[:, 0])) <= 3
    dataset = import_arrays(tmp_path, x, y)
    rows = insonify.Dataset.open(dataset).read()
    assert np.array_equal(rows.x, x[[params["pair"] for params in rows.params]])
    assert rows.y.dtype == np.float32
    network_x = dataset.description.x.to_network_units(rows.x)
    assert network_x.std(axis=0) == pytest.approx([29, 0.29, 0.2, 0], abs=0.1, rel=0.1)


def test_noise_is_added_only_to_exact_pairs_of_full_rank(tmp_path):
    modulus = 10 * np.exp(0.1 * draw_walks(1500, 10))
    y = np.cumsum(2 / modulus, axis=1)[:, 1::2]
    noise = import_arrays(tmp_path, modulus, y).description.noise
    assert noise.levels == pytest.approx(np.median(y.std(axis=0)) * np.array([0.005, 0.05]))
    assert import_arrays(tmp_path, modulus, y, noise=0).description.noise is None
    noisy = y + 1e-4 * np.random.default_rng(2).normal(size=y.shape)
    for name, other_y in (("noisy", noisy), ("redundant", np.c_[y, y.sum(axis=1)])):
        (tmp_path / name).mkdir()
        assert import_arrays(tmp_path / name, modulus, other_y).description.noise is None
