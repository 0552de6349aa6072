"""Resolution, validation and storage of built-in and custom modalities."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest

from insonify_sims.problem import (
    BubbleCloud,
    Description,
    GaussianNoise,
    InputError,
    Modality,
    ModalityNotInstalledError,
    PhaseNoise,
    Quantity,
    RelativeNoise,
    SensorArray,
    View,
    decode_description,
    encode_description,
    require,
)
from insonify_sims.problem.modalities.resolver import CUSTOM_MODALITIES

IMAGE = Quantity("image", "", (32, 32))
CLOUD = BubbleCloud((1e3, 2e3), (100, 200), 16)
ARRAY = SensorArray((1.0, 2.0), ((0, 1), (1, 0), (1, 1)), (0, -1))
BUILT_IN_DESCRIPTIONS = {
    "grid": Description("test", Quantity.scalars(depth="mm"), IMAGE),
    "sensor_array": Description("test", IMAGE, Quantity("y", "", (2, 3)), array=ARRAY),
    "wrapped_phase": Description("test", IMAGE, replace(IMAGE, wrapped=True), PhaseNoise(1, (5,))),
    "bubble_spectrum": Description("test", CLOUD.x, CLOUD.y, RelativeNoise(0.1), cloud=CLOUD),
}


@dataclass(frozen=True)
class SinogramModality(Modality):
    name = "sinogram"

    angles: tuple[float, ...]

    def validate(self, description):
        super().validate(description)
        require(description.y.shape[0] == len(self.angles), "y needs one row for each angle.")

    def get_view_fields(self, description, view):
        modality = replace(self, angles=[self.angles[row] for row in view.rows])
        return super().get_view_fields(description, view) | {"custom_modality": modality}

    def suggest_missing(self, description, fraction):
        return 0.75

    def to_metric_space(self, description, x, y):
        return x / y.max()


SINOGRAM = Description(
    "sinogram",
    IMAGE,
    Quantity("y", "", (3, 2)),
    views={"sparse": View((0, 2), (0, 1), (2, 2))},
    custom_modality=SinogramModality([0, 60, 120]),
)


@pytest.fixture
def installed_sinogram(tmp_path, monkeypatch):
    """Put a distribution on `sys.path` that registers `SinogramModality`."""
    metadata_directory = tmp_path / "sinogram-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: sinogram\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        f"[insonify.problem_modalities]\nsinogram = {__name__}:SinogramModality\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(CUSTOM_MODALITIES, "_loaded", {})


@pytest.mark.parametrize(("name", "description"), BUILT_IN_DESCRIPTIONS.items())
def test_fields_resolve_to_built_in_modality(name, description):
    assert description.modality.name == name
    assert description.modality is description.modality
    assert "custom_modality" not in encode_description(description)


@pytest.mark.parametrize("name", ["sensor_array", "wrapped_phase", "bubble_spectrum"])
def test_custom_modality_excludes_built_in_modality(name):
    with pytest.raises(InputError, match="and custom_modality cannot be combined"):
        replace(BUILT_IN_DESCRIPTIONS[name], custom_modality=SINOGRAM.modality)


@pytest.mark.parametrize(
    ("name", "noise", "message"),
    [
        ("grid", PhaseNoise(1, (5,)), "wrapped=True"),
        ("sensor_array", RelativeNoise(0.1), "requires a BubbleCloud"),
        ("wrapped_phase", GaussianNoise(0.1), "must be a PhaseNoise"),
        ("bubble_spectrum", GaussianNoise(0.1), "must be a RelativeNoise"),
        ("bubble_spectrum", None, "must be a RelativeNoise"),
    ],
)
def test_modality_rejects_unsupported_noise(name, noise, message):
    with pytest.raises(InputError, match=message):
        replace(BUILT_IN_DESCRIPTIONS[name], noise=noise)


def test_description_delegates_to_custom_modality():
    with pytest.raises(InputError, match="one row for each angle"):
        replace(SINOGRAM, y=IMAGE)
    sparse = SINOGRAM.with_view("sparse")
    y = np.arange(6.0).reshape(3, 2)
    assert sparse.modality == SinogramModality((0, 120))
    assert sparse.to_batch(y).values.tolist() == [[[0, 1], [4, 5]]]
    assert SINOGRAM.to_metric_space(np.full(IMAGE.shape, 10), y).max() == 2
    with pytest.raises(InputError, match=r"missing=0\.75"):
        SINOGRAM.require_missing_within_limit(np.where(y, y, np.nan)[None])


@pytest.mark.usefixtures("installed_sinogram")
def test_custom_modality_survives_json_round_trip():
    record = json.loads(json.dumps(encode_description(SINOGRAM)))
    assert record["custom_modality"] == {"name": "sinogram", "parameters": {"angles": [0, 60, 120]}}
    assert decode_description(record) == SINOGRAM


@pytest.mark.parametrize("name", ["sinogram", f"{__name__}:SinogramModality"])
def test_decoding_requires_an_entry_point(name):
    record = encode_description(replace(SINOGRAM, custom_modality=None))
    record["custom_modality"] = {"name": name, "parameters": {"angles": [0, 60, 120]}}
    with pytest.raises(ModalityNotInstalledError, match=r"not installed.*problem_modalities"):
        decode_description(record)


def test_encoding_requires_an_entry_point():
    with pytest.raises(ModalityNotInstalledError, match="'sinogram' is not installed"):
        encode_description(SINOGRAM)


@pytest.mark.usefixtures("installed_sinogram")
def test_encoding_rejects_subclass_with_inherited_name():
    class FanBeamModality(SinogramModality):
        pass

    with pytest.raises(InputError, match="its own name"):
        encode_description(replace(SINOGRAM, custom_modality=FanBeamModality((0, 1, 2))))


@pytest.mark.parametrize(
    ("modality", "message"),
    [
        (SinogramModality, "must be an instance"),
        (Modality(), "name must be a string"),
        (BUILT_IN_DESCRIPTIONS["grid"].modality, "names no built-in modality"),
        (SinogramModality({0, 60, 120}), "must hold JSON values"),
    ],
)
def test_invalid_custom_modality_is_rejected(modality, message):
    with pytest.raises(InputError, match=message):
        replace(SINOGRAM, custom_modality=modality)
