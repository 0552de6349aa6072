"""`condition` and `repeats` through Python, the CLI, `Client` and HTTP."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest

import insonify
from calibration import use_small_calibration
from in_process import run_workers_in_process
from insonify.inference.predictive_check import get_predictor
from local_service import (
    JSON,
    STORED_MODELS,
    TOKEN,
    encode_npy,
    run_local_service,
    send_request,
)

PROBLEM_SOURCE = """
import numpy as np
from insonify import Description, GaussianNoise, Problem, Quantity

def prior(rng):
    return {
        "level": rng.normal(),
        "slope": rng.normal(),
        "offset": rng.uniform(-2, 2),
        "probe": str(rng.choice(["wide", "narrow"])),
    }

def forward(draw):
    ramp = np.linspace(-1, 1, 16) * (1 if draw["probe"] == "wide" else 0.7)
    return draw["level"] + draw["offset"] + draw["slope"] * ramp

x = Quantity.scalars(level="V", slope="V")
description = Description("ramp", x, Quantity("y", "V", (16,)), GaussianNoise(0.4))
problem = Problem(description, prior, forward)
"""
CONDITION = {"offset": 1.5, "probe": "wide"}
NOISE = 0.4 * np.random.default_rng(0).normal(size=(40, 16))
REPEATS = (2 + np.linspace(-1, 1, 16) + NOISE[:8]).astype(np.float32)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def problem_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("ramp") / "ramp.py"
    path.write_text(PROBLEM_SOURCE)
    return path


@pytest.fixture(scope="module")
def ramp_model(problem_file):
    with run_workers_in_process(), use_small_calibration():
        dataset = insonify.generate(f"{problem_file}:problem", 2000, problem_file.parent / "rows")
        return insonify.train(dataset, "ramp", steps=200, settings={"width": 12})


def test_known_offset_moves_and_narrows_the_posterior(ramp_model):
    averaged = ramp_model.sample(REPEATS[0], 400, 0)
    known = ramp_model.sample([REPEATS[0]] * 2, 400, 0, condition={"offset": np.array([1.5, 0])})
    assert known.mean[:, 0] == pytest.approx(REPEATS[0].mean() - [1.5, 0], abs=0.3)
    assert known.std[:, 0].max() < 0.2 < 0.4 < averaged.std[0]
    assert known.options == {"condition": {"offset": [1.5, 0.0]}}
    assert ramp_model.sample(REPEATS, 5).samples.shape == (8, 5, 2)


def test_evaluate_applies_repeats_and_conditions(ramp_model):
    def evaluate_model(**settings):
        return insonify.evaluate(ramp_model, settings={"cases": 40, "samples": 20, **settings})

    plain = evaluate_model().metrics
    known = evaluate_model(condition=["offset", "probe"]).metrics
    repeated = evaluate_model(condition=["offset", "probe"], repeats=8).metrics
    assert repeated["rmse"] < 0.7 * known["rmse"] < 0.3 * plain["rmse"]
    with pytest.raises(insonify.InputError, match="did you mean 'offset'"):
        evaluate_model(condition="ofset")
    with pytest.raises(insonify.InputError, match="trained for at most 32"):
        evaluate_model(repeats=40)


def test_every_interface_gives_the_same_samples_and_record(ramp_model, command):
    expected = ramp_model.sample(REPEATS, 5, 1, condition=CONDITION, repeats=True)
    assert expected.samples.shape == (5, 2)
    assert expected.measurement == pytest.approx(REPEATS.mean(axis=0))
    record = {"condition": CONDITION, "repeats": 8}
    assert expected.options == record

    np.save("stack.npy", REPEATS)
    flags = "--repeats --condition offset=1,5 --condition probe=wide"
    summary = command(f"sample ramp stack.npy -n 5 --seed 1 {flags} -o out.npz")
    assert "Options: condition=offset=1.5 condition=probe=wide repeats=8" in summary
    stored = np.load("out.npz")
    results = [(stored["samples"], json.loads(stored["options"].item()))]
    with run_local_service(["ramp"]) as service:
        client = insonify.Client(service.url, token=TOKEN)
        assert client.models()[0]["nuisances"] == ["offset", "probe"]
        served = client.sample(2 * REPEATS, 5, 1, scale=0.5, **record)
        assert served.options.pop("scale") == 0.5
        results.append((served.samples, served.options))
        url = f"{service.url}/v1/models/ramp/posterior?n=5&seed=1&samples=true"
        query = "&repeats=true&condition=offset=1.5&condition=probe=wide"
        for response in (
            send_request(url + query, encode_npy(REPEATS), accept=JSON),
            send_request(url, {"measurement": REPEATS.tolist(), **record}),
        ):
            results.append((response.json()["samples"], response.json()["options"]))
        response = send_request(f"{url}&condition=offset=9", encode_npy(REPEATS))
        assert (response.status, response.json()["error"]) == (422, "invalid")
    for samples, options in results:
        assert np.array(samples) == pytest.approx(expected.samples, abs=1e-4)
        assert options == record


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition": {"ofset": 1}}, "Unknown nuisance parameter 'ofset': did you mean 'offset'"),
        ({"condition": {"level": 1}}, "level, which is a part of x"),
        ({"condition": {"offset": 2.5}}, r"prior's range, about -2\.0\d+ to 2\.0\d+; got 2\.5"),
        ({"condition": {"offset": np.nan}}, "condition offset must be finite"),
        ({"condition": {"offset": [0, 1]}}, r"2 values: .* measurement of the batch \(40\)"),
        ({"condition": {"probe": "flat"}}, r"prior's values \(narrow, wide\); got 'flat'"),
        ({"condition": ["offset"]}, "must be NAME=VALUE"),
        ({"condition": ["offset=1", "offset=0"]}, "'offset' twice"),
        ({"repeats": True}, "trained for at most 32: train one with --set max_repeats=40"),
        ({"repeats": 8}, "repeats is 8, but the measurement holds 40"),
        ({"repeats": "some"}, "repeats must be true, false or their number"),
    ],
)
def test_invalid_options_are_refused(ramp_model, options, message):
    with pytest.raises(insonify.InputError, match=message):
        ramp_model.sample(NOISE, 1, **options)


def test_model_without_covariates_and_invert_refuse_them():
    model = insonify.load(STORED_MODELS / "scalar")
    y = model.ood_detector.get_example(0).numpy()
    with pytest.raises(insonify.InputError, match="trained with no nuisance parameter"):
        model.sample(y, condition={"radius": 1})
    with pytest.raises(insonify.InputError, match=r"has 2 repeats, but .* single measurements"):
        model.sample([y, y], repeats=True)
    with pytest.raises(insonify.InputError, match="repeats is for sample"):
        insonify.invert("inclusion", y, method="exact", repeats=True)


def test_repeats_that_disagree_are_refused(ramp_model):
    shifted, scaled = REPEATS.copy(), REPEATS.copy()
    shifted[2] += 1.5
    scaled[4] *= 1000
    for stack, message in (
        (shifted, "repeat 3 differs by"),
        (scaled, "Repeat 5 of 8 is far outside"),
        (REPEATS[[0] * 8], "copies or share their noise"),
    ):
        with pytest.raises(insonify.AtypicalError, match=message):
            ramp_model.sample(stack, 1, repeats=True)
    allowed = ramp_model.sample(shifted, 1, repeats=True, allow_atypical=True, warn=False)
    assert "repeat 3 differs by" in allowed.warning


def test_check_solves_under_the_condition(ramp_model, problem_file):
    options = {"repeats": True, "check": True, "seed": 0}
    check = insonify.sample(ramp_model, REPEATS, 8, condition=CONDITION, **options).check
    assert check.passed
    assert check.noise.std() == pytest.approx(0.4 / 8**0.5, rel=0.4)
    with pytest.raises(insonify.InputError, match="Or give probe with --condition"):
        insonify.sample(ramp_model, REPEATS, 8, condition={"offset": 1.5}, **options)

    problem = runpy.run_path(str(problem_file))["problem"]
    x = np.zeros(2)
    fitting = replace(problem, predict=lambda x, y: np.full(16, y.mean()))
    assert get_predictor(fitting, CONDITION)(x, NOISE[0]) == pytest.approx(1.5)
    told = replace(problem, predict=lambda x, y, condition: np.full(16, condition["offset"]))
    assert get_predictor(told, {"offset": -1})(x, NOISE[0]) == pytest.approx(-1)
