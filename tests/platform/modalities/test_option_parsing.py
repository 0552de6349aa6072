"""Parsing preprocessing options, and recording them in results."""

import json
from dataclasses import replace

import numpy as np
import pytest

import insonify
from insonify import Description, GaussianNoise, InputError, Quantity
from insonify.modalities.option_parsing import parse_options
from insonify.modalities.options import OPTION_NAMES, OptionArguments
from insonify.modalities.preprocessing import preprocess_measurement
from local_service import STORED_MODELS

GRID = Quantity("u", "mm", (20, 30), extent=(0, 60, 0, 20), length_unit="mm")
IMAGE = Description("image", replace(GRID, log_of=("E", "kPa")), GRID, GaussianNoise(0.1))
PROFILE = Quantity("u", "mm", (10,), extent=(0, 10))
LINE = Description("line", PROFILE, PROFILE, GaussianNoise(0.1))
MODEL_PATH = STORED_MODELS / "grid-wiener"


@pytest.mark.parametrize(
    ("description", "name", "value", "expected"),
    [
        (IMAGE, "reference", "7,5", 7.5),
        (IMAGE, "reference", "1234,567", 1234.567),
        (IMAGE, "reference", "1.000", 1),
        (IMAGE, "reference", np.float32(2), 2),
        (IMAGE, "scale", "0,001", 0.001),
        (IMAGE, "scale", " \N{MINUS SIGN}1,5e-3 ", -0.0015),
        (IMAGE, "pixel", "7,5", [7, 5]),
        (IMAGE, "pixel", "0.25, 0.5", [0.25, 0.5]),
        (IMAGE, "pixel", "1 2", [1, 2]),
        (IMAGE, "pixel", "0,5", 0.5),
        (IMAGE, "pixel", "1,05", 1.05),
        (IMAGE, "pixel", "2,0", 2),
        (IMAGE, "pixel", "7,5;", 7.5),
        (IMAGE, "pixel", "0,25;0,5", [0.25, 0.5]),
        (IMAGE, "pixel", "0,25, 0,5", [0.25, 0.5]),
        (IMAGE, "pixel", np.array([1, 2]), [1, 2]),
        (IMAGE, "extent", "0,40,0,20", [0, 40, 0, 20]),
        (IMAGE, "extent", "0,40 0,20", [0, 40, 0, 20]),
        (IMAGE, "extent", "-0,5;40;0;20,5", [-0.5, 40, 0, 20.5]),
        (IMAGE, "extent", ((0, 40), (0, 20)), [0, 40, 0, 20]),
        (LINE, "pixel", "7,5", 7.5),
        (LINE, "extent", "0,5", [0, 5]),
        (LINE, "extent", "0,5 9,5", [0.5, 9.5]),
    ],
)
def test_number_is_parsed(description, name, value, expected):
    assert parse_options({name: value}, description).to_record() == {name: expected}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "1,000"}, "ambiguous: write 1000 or 1."),
        ({"scale": "-12,500"}, "ambiguous: write -12500 or -12.5."),
        ({"pixel": "1,000"}, "ambiguous"),
        ({"reference": "1.000,5"}, "no thousands separator"),
        ({"pixel": "0,25,0,5"}, "by semicolons"),
        ({"pixel": 1e-300}, "at least 1e-30"),
        ({"pixel": 1e-20}, "less than one cell"),
        ({"pixel": 1e20}, "fewer than two pixels"),
        ({"pixel": [1] * 10**5}, "needs 1 or 2 numbers"),
        ({"pixel": {"height": 1}}, "must be a number"),
        ({"pixel": -1}, "must be positive"),
        ({"pixel": 1, "extent": "0,1,0,1"}, "not both"),
        ({"extent": (0, 5e-324, 0, 20)}, "less than one cell"),
        ({"extent": (-1e308, 1e308, 0, 20)}, "at most 1e+30"),
        ({"extent": (1, 0, 0, 1)}, "each pair rising"),
        ({"scale": 0}, "other than 0"),
        ({"scale": "nan"}, "must be finite"),
        ({"scale": 10**5000}, "must be finite"),
        ({"scale": 1j}, "must be a number"),
        ({"scale": 1e30}, "beyond the range of float32"),
        ({"mask": [["good"]]}, "must hold numbers"),
        ({"before": "scan.npy"}, "is for a wrapped phase"),
        ({"path_length": 1}, "for spectra of bubbles"),
    ],
)
def test_invalid_option_raises_short_input_error(options, message):
    with pytest.raises(InputError) as raised:
        preprocess_measurement(np.full(GRID.shape, 1e9), IMAGE, parse_options(options, IMAGE))
    assert message in str(raised.value)
    assert len(str(raised.value)) < 200


def test_keyword_arguments_match_option_fields():
    assert OptionArguments.__optional_keys__ == set(OPTION_NAMES)


def test_misspelled_option_error_suggests_name():
    for function in (
        insonify.load(MODEL_PATH).sample,
        lambda y, **options: insonify.sample(MODEL_PATH, y, **options),
        lambda y, **options: insonify.invert("elastography", y, method="algebraic", **options),
    ):
        with pytest.raises(InputError, match="'pixels': did you mean 'pixel'"):
            function(np.ones((8, 10)), pixels=1)
    with pytest.raises(InputError, match="did you mean 'seed'"):
        insonify.sample(MODEL_PATH, np.ones((8, 10)), seeds=1)


@pytest.fixture
def scan_arguments(tmp_path):
    """A scan in um with twice the model's rows, as arguments of a command."""
    y = insonify.load(MODEL_PATH).ood_detector.get_example(0).numpy().repeat(2, axis=0)
    np.savez(tmp_path / "scan.npz", uz=1e3 * y, other=y)
    np.save(tmp_path / "good,#1.npy", np.ones(y.shape))
    return "scan.npz:uz --scale 0,001 --pixel 2,5;4 --mask good,#1.npy --reference 7,5"


EXPECTED_OPTIONS = {
    "variable": "uz",
    "scale": 0.001,
    "pixel": [2.5, 4],
    "mask": "good,#1.npy",
    "reference": 7.5,
}
EXPECTED_NOTE = "Regridded from 16 x 10 pixels, each 2.5 mm high and 4 mm wide."


@pytest.mark.parametrize(
    "template",
    [
        f"sample {MODEL_PATH} {{}} -n 2",
        "invert elastography {} --method algebraic --set rows=8 --set columns=10",
    ],
    ids=["sample", "invert"],
)
def test_command_reports_options_and_note(command, scan_arguments, template):
    command_line = template.format(scan_arguments)
    output = json.loads(command(f"{command_line} -o out.npz --json"))
    assert output["options"] == json.loads(np.load("out.npz")["options"].item()) == EXPECTED_OPTIONS
    assert output["note"] == np.load("out.npz")["note"]
    assert EXPECTED_NOTE in output["note"]
    text = command(f"{command_line} -o out.csv")
    assert "Options: variable=uz scale=0.001 pixel=2.5;4 mask=good,#1.npy reference=7.5" in text
    assert EXPECTED_NOTE in text


def test_note_reports_reader_choices(tmp_path):
    model = insonify.load(MODEL_PATH)
    np.savez(tmp_path / "scan.npz", uz=model.ood_detector.get_example(0), time=np.arange(3.0))
    assert "uz" in model.sample(tmp_path / "scan.npz", 1).note
    rows = "".join(f"{1500 + 100 * index},{index % 3 + 1}\n" for index in range(9))
    (tmp_path / "tank.csv").write_text(f"f (Hz),loss (dB/m)\n{rows}mean,2\n")
    settings = {"radius_count": 48, "frequency_count": 32}
    result = insonify.invert(
        "bubbles", tmp_path / "tank.csv", method="convex", settings=settings, warn=False
    )
    assert "footer" in result.note and "Read 9 rows" in result.note
