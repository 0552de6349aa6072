"""`Client` gives the local model's posterior, for every modality and option."""

import json
from dataclasses import replace

import numpy as np
import pytest

import insonify
from insonify_sims.problem import wrap_phase
from local_service import STORED_MODELS, TOKEN, encode_npy, run_local_service, send_request

MODEL_NAMES = [
    "scalar-missing",
    "grid-wiener-missing",
    "grid-line",
    "grid-channels",
    "array-two-valued",
    "phase-missing",
    "spectrum-missing",
    "ensemble-missing",
]


@pytest.fixture(scope="module")
def service():
    with run_local_service([STORED_MODELS / name for name in MODEL_NAMES]) as service:
        yield service


def make_b_scans(phase):
    speckle = np.random.default_rng(0).normal(size=(*phase.shape, 2)) @ (1, 1j)
    return speckle, speckle * np.exp(1j * phase)


def make_fine_phase(y):
    """Return y at twice the resolution, with four rows of pure noise."""
    rng = np.random.default_rng(0)
    phase = wrap_phase(np.kron(y, np.ones((2, 2))) + rng.normal(0, 0.05, (64, 64)))
    phase[:4] = rng.uniform(-np.pi, np.pi, (4, 64))
    return phase


def make_mask(shape):
    return np.random.default_rng(0).random(shape) > 0.1


def format_query_value(value):
    return ",".join(map(str, np.ravel(value)))


FREQUENCIES = np.linspace(1400, 2500, 32)
CASES = {
    "scalars": ("scalar-missing", lambda y: (2 * y, {"scale": 0.5, "mask": np.arange(9)})),
    "line with fitted noise": ("grid-line", lambda y: (y, {"sampler": "ald"})),
    "complex channels, batch": ("grid-channels", lambda y: (np.stack([y, y]), {"scale": -1})),
    "view of a sensor array": ("array-two-valued", lambda y: (y, {})),
    "image with pixel": (
        "grid-wiener-missing",
        lambda y: (
            y.repeat(2, 0),
            {"pixel": "2,5;4", "mask": make_mask((16, 10)), "reference": 12},
        ),
    ),
    "image with extent": ("grid-wiener-missing", lambda y: (y, {"extent": (4, 44, 0, 40)})),
    "phase": ("phase-missing", lambda y: (np.degrees(y), {"scale": np.pi / 180})),
    "phase with pixel": ("phase-missing", lambda y: (make_fine_phase(y), {"pixel": "PIXEL"})),
    "B-scans": ("phase-missing", lambda y: (np.stack(make_b_scans(y)), {})),
    "B-scan with before": (
        "phase-missing",
        lambda y: (make_b_scans(y)[1], {"before": make_b_scans(y)[0], "mask": make_mask(y.shape)}),
    ),
    "spectrum table": (
        "spectrum-missing",
        lambda y: (
            np.stack([FREQUENCIES / 1e3, -y / 2])[:, ::2],
            {"frequency_unit": "kHz", "path_length": "0,5", "loss_sign": "negative"},
        ),
    ),
    "spectrum values": ("ensemble-missing", lambda y: (y / 100, {"attenuation_unit": "dB/cm"})),
}


@pytest.mark.parametrize("case", CASES)
def test_client_and_http_match_the_local_model(service, case):
    name, make_arguments = CASES[case]
    model = replace(insonify.load(STORED_MODELS / name), label=name)
    y, options = make_arguments(model.ood_detector.get_example(0).numpy())
    if options.get("pixel") == "PIXEL":
        options["pixel"] = np.ptp(model.description.y.extent[:2]) / 64
    client = insonify.Client(service.url, name, token=TOKEN)
    actual, expected = (
        source.sample(y, 4, 7, allow_atypical=True, warn=False, **options)
        for source in (client, model)
    )
    for field in ("samples", "measurement", "typicality"):
        assert np.array_equal(getattr(actual, field), getattr(expected, field), equal_nan=True)
    for field in ("description", "model", "sampler", "seed", "warning", "options", "note"):
        assert getattr(actual, field) == getattr(expected, field)

    if not options.keys() & {"mask", "before"}:
        query = "".join(f"&{key}={format_query_value(value)}" for key, value in options.items())
        url = f"{service.url}/v1/models/{name}/posterior?n=4&seed=7&allow_atypical=true{query}"
        response = send_request(url, encode_npy(y), accept="application/json").json()
        assert np.array_equal(np.float32(response["std"]), expected.std)
        assert response["options"] == expected.options
        for key, value in expected.derived.arrays.items():
            assert np.allclose(response[key], value)


def test_client_warns_and_suggests_like_the_local_model(service):
    client = insonify.Client(service.url, "grid-line", token=TOKEN)
    with pytest.warns(insonify.PosteriorWarning, match="Measurement 2 of 2 is far outside"):
        client.sample([[1, 0, 1, 2], [1e3, 0, 1e3, 2e3]], 1, allow_atypical=True)
    with pytest.raises(insonify.InputError, match="did you mean 'pixel'"):
        client.sample(np.ones(4), pixels=1)
    with pytest.raises(insonify.InputError, match=r"shape \(5,\)"):
        client.sample(np.ones(5))


@pytest.mark.parametrize("new_name", ["phase-missing", "grid-line"])
def test_client_preprocesses_again_when_the_description_changes(new_name):
    new_model = insonify.load(STORED_MODELS / new_name)
    y = new_model.ood_detector.get_example(0).numpy()
    if new_name == "phase-missing":
        y = np.angle(np.exp(1j * y)).astype(float)
        y[:4] = -999
    with run_local_service([STORED_MODELS / "phase"]) as service:
        client = insonify.Client(service.url, token=TOKEN)
        assert not client.description.missing
        service.handler.model_cache.models["phase"] = new_model
        actual, expected = (
            source.sample(y, 2, 0, allow_atypical=True, warn=False)
            for source in (client, new_model)
        )
    assert np.array_equal(actual.samples, expected.samples)
    assert client.description == new_model.description


def test_sample_command_accepts_a_url(service, command, failing_command, monkeypatch):
    path = STORED_MODELS / "grid-wiener-missing"
    model = insonify.load(path)
    y = model.ood_detector.get_example(0).numpy()
    np.save("y.npy", y)
    np.save("zero.npy", 0 * y)
    url = f"{service.url}/v1/models/{path.name}"
    assert "token is missing" in failing_command(f"sample {url} y.npy -o out.npz")
    monkeypatch.setenv("INSONIFY_TOKEN", TOKEN)
    assert "name one" in failing_command(f"sample {service.url} y.npy -o out.npz")
    output = json.loads(command(f"sample {url} y.npy -n 4 --seed 1 --check -o out.npz --json"))
    assert output["model"] == path.name
    expected = insonify.sample(model, y, 4, seed=1, check=True)
    assert np.array_equal(np.load("out.npz")["samples"], expected.samples)
    assert output["check"]["verdict"] == expected.check.verdict
    assert "only zeros" in failing_command(f"sample {url} zero.npy -o out.npz")
