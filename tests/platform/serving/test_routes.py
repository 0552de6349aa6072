"""The service's routes, batching, access control and limits, without Ray."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from functools import reduce

import numpy as np
import pytest
import scipy.io

import insonify
from local_service import (
    JSON,
    NUMPY,
    STORED_MODELS,
    TOKEN,
    encode_npy,
    get_metric,
    run_local_service,
    send_request,
)
from processes import wait_until

FORM = "multipart/form-data"
LIMITS = {"max_body_bytes": 2**20, "max_samples": 60_000, "max_waiting_samples": 60_000}


@pytest.fixture(scope="module")
def url():
    names = ("grid-wiener", "spectrum-missing", "array-gaussian")
    with run_local_service([STORED_MODELS / name for name in names], **LIMITS) as service:
        yield service.url


@pytest.fixture(scope="module")
def local_model():
    return insonify.load(STORED_MODELS / "grid-wiener")


@pytest.fixture(scope="module")
def y(local_model):
    return local_model.ood_detector.get_example(0).numpy()


@pytest.fixture
def client(url):
    return insonify.Client(url, "grid-wiener", token=TOKEN)


@pytest.fixture
def post(url):
    def post_measurement(query, body, model="grid-wiener", **headers):
        return send_request(f"{url}/v1/models/{model}/posterior{query}", body, **headers)

    return post_measurement


def load_npz(content):
    return np.load(io.BytesIO(content))


def nest_in_lists(value, depth):
    return reduce(lambda inner, _: [inner], range(depth), value)


def test_json_and_numpy_give_the_same_response(post, local_model, y):
    expected = local_model.sample(y, 5, 0, sampler="ald")
    response = post("", {"measurement": y.tolist(), "n": 5, "sampler": "ald", "seed": 0}).json()
    assert np.array_equal(np.float32(response["mean"]), expected.mean)
    assert (response["model"], response["options"]) == ("grid-wiener", {})
    assert "samples" not in response
    query = "?n=5&sampler=ald&seed=0&samples=true"
    assert np.array_equal(load_npz(post(query, encode_npy(y)).data)["samples"], expected.samples)
    response = post(query, encode_npy(y, np.savez_compressed), accept=JSON).json()
    assert np.array_equal(np.float32(response["samples"]), expected.samples)


def test_json_options_override_the_query(post, y):
    body = {"measurement": (2 * y).tolist(), "seed": 5}
    response = post("?n=1&seed=4&scale=0.5", body).json()
    assert (response["seed"], response["options"]) == (5, {"scale": 0.5})


def test_json_accepts_a_complex_measurement(post):
    model = insonify.load(STORED_MODELS / "array-gaussian")
    y = model.ood_detector.get_example(0).numpy()
    body = {"measurement": {"real": y.real.tolist(), "imag": y.imag.tolist()}, "n": 2, "seed": 0}
    response = post("", body, "array-gaussian").json()
    assert np.array_equal(np.float32(response["mean"]), model.sample(y, 2, 0).mean)


def test_uploaded_file_is_preprocessed_like_a_local_one(post, local_model, y, tmp_path):
    scan = 1e4 * np.kron(y, np.ones((2, 2)))
    rows = [";".join(map(str, row)).replace(".", ",") for row in scan.tolist()]
    lines = ["Scan 7", *rows]
    (tmp_path / "scan.csv").write_bytes("\r\n".join(lines).encode())
    scipy.io.savemat(tmp_path / "scan.mat", {"u": scan, "quality": 0 * scan})
    for name, variable in (("scan.csv", ""), ("scan.mat", "u")):
        source = f"{tmp_path / name}:{variable}".rstrip(":")
        expected = local_model.sample(source, 5, 0, scale=1e-4, extent=(0, 40, 0, 40))
        query = f"?n=5&seed=0&scale=0,0001&extent=0,40,0,40&variable={variable}"
        response = post(query, (tmp_path / name).read_bytes())
        assert response.status == 200, response.data
        arrays = load_npz(response.data)
        assert np.array_equal(arrays["mean"], expected.mean)
        assert json.loads(arrays["options"].item()) == expected.options
        assert np.allclose(expected.measurement, y, atol=1e-6)


def test_every_response_format_records_options_and_note(post, y):
    body = encode_npy(2 * y)
    query = "?n=2&scale=0.5&pixel=5,4&reference=7,5"
    form = post(query, body, accept=FORM)
    header = f"Content-Type: {form.headers['Content-Type']}\r\n\r\n".encode()
    metadata, figure, result_file = (
        part.get_payload(decode=True)
        for part in message_from_bytes(header + form.data).get_payload()
    )
    assert figure.startswith(b"\x89PNG")
    npz = load_npz(post(query, body).data)
    records = [
        post(query, body, accept=JSON).json(),
        json.loads(metadata),
        json.loads(npz["about"].item()),
    ]
    records += [
        {"options": json.loads(arrays["options"].item()), "note": arrays["note"].item()}
        for arrays in (npz, load_npz(result_file))
    ]
    for record in records:
        assert record["options"] == {"scale": 0.5, "pixel": [5, 4], "reference": 7.5}
        assert "each 5 mm high and 4 mm wide" in record["note"]


@pytest.mark.parametrize(
    ("content_type", "accept", "expected"),
    [
        (JSON, "*/*", JSON),
        (NUMPY, "text/html", NUMPY),
        (NUMPY, f"*/*, {JSON}", JSON),
        (JSON, f"application/x-npz, {JSON}", NUMPY),
        (NUMPY, f"{JSON};q=0", NUMPY),
        (JSON, f"{JSON};q=0", NUMPY),
        (JSON, f"{JSON} ; Q=0.000, {NUMPY}", NUMPY),
        (NUMPY, f"{NUMPY};q=0.2, {JSON};charset=utf-8;q=0.9", JSON),
        (NUMPY, f"{NUMPY};q=0, application/*", JSON),
        (NUMPY, f"*/*;q=0, {JSON};q=0.1", JSON),
        (JSON, f"{JSON};q=0.5, */*", NUMPY),
        (NUMPY, "application/*;q=0, multipart/*;q=0", 406),
    ],
)
def test_accept_weights_select_the_format(post, y, content_type, accept, expected):
    body = {"measurement": y.tolist()} if content_type == JSON else encode_npy(y)
    response = post("?n=1", body, accept=accept)
    actual = response.headers["Content-Type"] if response.status == 200 else response.status
    assert actual == expected


def test_concurrent_requests_are_batched_without_changing_their_samples(
    client, url, local_model, y
):
    def draw_samples(source, seed):
        measurement = np.zeros_like(y) if seed % 8 == 7 else y
        try:
            sampler = "ode" if seed % 4 else "ald"
            return source.sample(measurement, 1 + seed % 3, seed, sampler=sampler).samples
        except insonify.AtypicalError as error:
            return np.array("only zeros" in str(error))

    def count_requests_and_batches():
        names = ("insonify_batch_requests_sum", "insonify_batch_requests_count")
        return np.array([get_metric(url, name) for name in names])

    initial_counts = count_requests_and_batches()
    with ThreadPoolExecutor(24) as pool:
        results = list(pool.map(lambda seed: draw_samples(client, seed), range(24)))
    for seed, samples in enumerate(results):
        assert np.array_equal(samples, draw_samples(local_model, seed))
    request_count, batch_count = count_requests_and_batches() - initial_counts
    assert request_count == 21 > 1.5 * batch_count


def test_small_request_finishes_before_large_one_and_full_queue_returns_503(y):
    limits = {"max_samples": 5000, "max_waiting_samples": 5000}
    with (
        run_local_service([STORED_MODELS / "grid-wiener"], **limits) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        url = f"{service.url}/v1/models/grid-wiener/posterior"
        large_request = pool.submit(send_request, f"{url}?n=5000", encode_npy(y))
        wait_until(lambda: get_metric(service.url, "insonify_waiting_requests"))
        rejected = send_request(f"{url}?n=2000", encode_npy(y))
        assert insonify.Client(url, token=TOKEN).sample(y, 2).samples.shape == (2, 8, 10)
        assert not large_request.done()
    assert (rejected.status, rejected.json()["error"]) == (503, "busy")
    assert rejected.headers["Retry-After"] == "1"
    assert large_request.result().status == 200


@pytest.mark.parametrize(
    ("query", "make_body", "status", "message"),
    [
        ("", lambda y: bytes(2**20 + 1), 413, "1,048,576 bytes"),
        ("", lambda y: iter([bytes(2**19)] * 3), 413, "1,048,576 bytes"),
        ("", lambda y: encode_npy(np.zeros((2**14, 8, 10)), np.savez_compressed), 422, "1,048,576"),
        ("", lambda y: encode_npy(np.array([print])), 422, "no pickle is loaded"),
        ("?n=60001", encode_npy, 422, "limit of 60,000"),
        ("?n=0", encode_npy, 422, "n: input should be greater"),
        ("?n=ten", encode_npy, 422, "n: input should be a valid integer"),
        ("?seeds=1", encode_npy, 422, "did you mean 'seed'"),
        ("?pixels=1", encode_npy, 422, "did you mean 'pixel'"),
        ("?mask=good.npy", encode_npy, 422, "Unknown option 'mask'"),
        ("?sampler=mcmc", encode_npy, 422, "'ald' or 'ode'"),
        ("?reference=1,000", encode_npy, 422, "ambiguous"),
        ("?preprocessed_for=0&scale=2", encode_npy, 422, "excludes scale"),
        ("?preprocessed_for=0", encode_npy, 409, "another description"),
        ("", lambda y: encode_npy(y[1:]), 422, "shape (7, 10)"),
        ("", lambda y: encode_npy(0 * y), 422, "only zeros"),
        ("", lambda y: {"measurement": "case.npz"}, 422, "lists of numbers"),
        ("", lambda y: {"measurement": [[1, 2], [3]]}, 422, "equal length"),
        ("", lambda y: {"measurement": [[None, *row[1:]] for row in y.tolist()]}, 422, "NaN in"),
        ("", lambda y: {"y": y.tolist()}, 422, '"measurement"'),
        ("", lambda y: {"measurement": y.tolist(), "seeds": 1}, 422, "did you mean 'seed'"),
        ("", lambda y: {"measurement": y.tolist(), "n": nest_in_lists(1, 500)}, 422, "n: input"),
        ("?n=60000&samples=true", lambda y: {"measurement": y.tolist()}, 422, "in JSON"),
        ("", lambda y: {"measurement": nest_in_lists(1, 40)}, 422, "nested over 8"),
        ("", lambda y: {"measurement": nest_in_lists(1, 500)}, 422, "at most 8 deep"),
        ("", lambda y: {"measurement": y.tolist(), "pixel": nest_in_lists(1, 500)}, 422, "pixel"),
    ],
)
def test_invalid_request_is_rejected_with_a_message(post, y, query, make_body, status, message):
    response = post(query, make_body(y))
    assert response.status == status, response.data
    assert message in response.json()["detail"]


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"measurement":', b"}")])
def test_json_over_the_parser_depth_limit_is_rejected(post, opening, closing):
    body = opening * 60_000 + b"1" + closing * 60_000
    response = post("", body, content_type=JSON)
    assert response.status == 422
    assert len(response.data) < 300


@pytest.mark.parametrize(
    ("model_name", "option", "template"),
    [
        ("grid-wiener", "scale", "{}"),
        ("grid-wiener", "reference", "{}"),
        ("grid-wiener", "pixel", "{}"),
        ("grid-wiener", "pixel", "5,{}"),
        ("grid-wiener", "extent", "0,{},0,40"),
        ("spectrum-missing", "path_length", "{}"),
        ("spectrum-missing", "scale", "{}"),
        ("array-gaussian", "scale", "{}"),
    ],
)
def test_extreme_option_raises_the_same_error_as_in_python(post, model_name, option, template):
    model = insonify.load(STORED_MODELS / model_name)
    y = model.ood_detector.get_example(0).numpy()
    for number in ("5e-324", "1e-300", "1e-30", "1e30", "1e300", "inf", "nan"):
        value = template.format(number)
        with pytest.raises(insonify.InputError) as raised:
            model.sample(y, 1, **{option: value})
        response = post(f"?n=1&{option}={value}", encode_npy(y), model_name)
        detail = str(raised.value).replace(model.label, model_name)
        assert (response.status, response.json()["detail"]) == (422, detail)


def test_models_are_listed_and_unknown_routes_return_a_message(url, post, client, y):
    assert [model["takes_tables"] for model in client.models()] == [False, True, False]
    example = send_request(f"{url}/v1/models/grid-wiener/example")
    assert np.array_equal(load_npz(example.data)["y"], y)
    for response, status, message in [
        (post("", encode_npy(y), "small"), 404, "choose from grid-wiener, spectrum-missing"),
        (send_request(f"{url}/v2"), 404, "/docs lists the routes"),
        (send_request(f"{url}/v1/models/grid-wiener/example?number=a"), 422, "number"),
    ]:
        assert response.status == status
        assert message in response.json()["detail"]


def test_token_is_required_except_for_page_docs_and_health(url, post, y):
    for token in (None, TOKEN[:-1]):
        assert post("", encode_npy(y), token=token).status == 401
        for path in ("", "/grid-wiener/example", "/grid-wiener/description"):
            assert send_request(f"{url}/v1/models{path}", token=token).status == 401
        assert send_request(f"{url}/metrics", token=token).status == 401
    for path in ("/", "/healthz", "/docs", "/openapi.json"):
        assert send_request(url + path, token=None).status == 200
    assert b"https://" not in send_request(f"{url}/docs").data
    assert post("", encode_npy(y), content_type="text/plain").status == 415


def test_rejected_requests_are_counted_by_outcome(url, post, y):
    def count_outcomes():
        series = [("", "token"), ("", "unknown_model"), ("grid-wiener", "invalid")]
        return np.array(
            [
                get_metric(url, "insonify_requests_total", model=model, outcome=outcome)
                for model, outcome in series
            ]
        )

    initial_counts = count_outcomes()
    assert post("?n=0", encode_npy(y), token=None).headers["WWW-Authenticate"] == "Bearer"
    assert post("?n=0", encode_npy(y), "small").status == 404
    assert post("?n=0", encode_npy(y)).status == 422
    assert (count_outcomes() - initial_counts).tolist() == [1, 1, 1]


def test_openapi_lists_the_token_and_the_options(url):
    document = send_request(f"{url}/openapi.json").json()
    assert document["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    operation = document["paths"]["/v1/models/{name}/posterior"]["post"]
    assert operation["security"] == [{"token": []}]
    assert {"n", "seed", "pixel"} <= {parameter["name"] for parameter in operation["parameters"]}


def test_service_without_token_requires_a_loopback_host_header():
    with run_local_service([STORED_MODELS / "scalar"], token=None) as service:
        url = f"{service.url}/v1/models"
        assert send_request(url, token=None).status == 200
        assert send_request(url, token=None, host="example.org").status == 403
