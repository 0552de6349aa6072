"""`Client`: sampling from a served model. This module imports neither PyTorch nor Ray."""

import io
import json
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, Unpack
from urllib.parse import quote, urlencode

import numpy as np
import urllib3

from insonify.core.paths import is_url
from insonify.core.result_warnings import emit_warning
from insonify.inference.http_protocol import (
    ATYPICAL,
    BUSY,
    JSON_MEDIA_TYPE,
    MODELS_ROUTE,
    NUMPY_MEDIA_TYPE,
    STALE_DESCRIPTION,
    compute_description_digest,
    resolve_token,
)
from insonify.inference.posterior import DEFAULT_SAMPLES, Posterior, generate_seed
from insonify.io.measurement_sources import Measurement
from insonify.io.option_records import format_option_values
from insonify.modalities.option_parsing import parse_options, require_known_options
from insonify.modalities.options import COVARIATE_OPTIONS, OptionArguments
from insonify.modalities.preprocessing import preprocess_measurement
from insonify_sims.problem import (
    AtypicalError,
    Description,
    InputError,
    InsonifyError,
    decode_description,
    require,
)

RETRYABLE_STATUSES = (500, 502, 503, 504)
"""Ray responds with 500 to the requests of a replica that died."""
INPUT_ERROR_STATUSES = (404, 413, 422)
INITIAL_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 2
CONNECT_TIMEOUT_SECONDS = 10
STALE_RETRY_DELAYS = (0.0, 0.0, 0.5, 1.0, 2.0)
"""In seconds. After an alias changes, replicas hold different versions for about 2 s."""


class StaleDescriptionError(InsonifyError):
    """The measurement was preprocessed for a description that the served model no longer has."""


ERROR_CLASSES: dict[str, type[InsonifyError]] = {
    ATYPICAL: AtypicalError,
    STALE_DESCRIPTION: StaleDescriptionError,
}


class _ServedDescription(NamedTuple):
    description: Description
    digest: str


class _RequestFailure(NamedTuple):
    error: InsonifyError
    is_retryable: bool


class Client:
    """A client of the HTTP service that `insonify serve` starts. Threads can share one instance.

    Args:
        url: The service's URL, or a model's: `SERVICE/v1/models/NAME`.
        model: The name of a served model. It can be omitted if `url` names one, or if the service
            has only one.
        token: The bearer token. By default, the environment variable `INSONIFY_TOKEN`.
        patience: How long to retry a request while the service is busy or restarting, in seconds.
        timeout: How long to wait for each response, in seconds.

    Raises:
        InputError: If `url` is not an HTTP(S) URL, or the token is not printable ASCII.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        token: str | None = None,
        patience: float = 60,
        timeout: float = 600,
    ) -> None:
        require(is_url(url), f"url must start with http:// or https://; got {url!r}.")
        token = resolve_token(token)
        require(token.isascii() and token.isprintable(), "The token must be one line of ASCII.")
        self.url, _, model_path = url.rstrip("/").partition(MODELS_ROUTE)
        self.name = model or model_path.removesuffix("/posterior").strip("/")
        self.patience = patience
        self._has_connected = False
        self._served: _ServedDescription | None = None
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        # With retries=False, urllib3 follows no redirect, so the token reaches no other host.
        self._pool = urllib3.PoolManager(
            maxsize=64,
            retries=False,
            timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=timeout),
        )

    def models(self) -> list[dict[str, Any]]:
        """List the models that are served now.

        Returns:
            For each model, a dict with its served `name`, its version as `model`, and its
            `problem`, `sampler`, `x`, `y`, `view`, `missing`, `nuisances` and `max_repeats`.

        Raises:
            InsonifyError: If the service is unreachable or rejects the token.
        """
        return json.loads(self._send_request("GET", MODELS_ROUTE, JSON_MEDIA_TYPE))["models"]

    @property
    def description(self) -> Description:
        """The model's description. It is cached, and `sample` updates it if it has changed."""
        return (self._served or self._fetch_description()).description

    def sample(
        self,
        y: Measurement,
        n: int = DEFAULT_SAMPLES,
        seed: int | None = None,
        *,
        sampler: str | None = None,
        allow_atypical: bool = False,
        warn: bool = True,
        **options: Unpack[OptionArguments],
    ) -> Posterior:
        """Sample the posterior of a measurement on the service.

        The measurement is read and preprocessed in this process, so the service's size limit
        applies only to the result of that.

        Args:
            y: An array, or a file as `PATH` or `PATH:VARIABLE`. It has y's shape and unit unless
                `options` say otherwise, with a leading axis for a batch and NaN where missing.
            n: The number of samples per measurement.
            seed: The random seed. By default a new one, which the result records.
            sampler: "ald", "ode" or "importance". By default, the model's own.
            allow_atypical: Whether to sample a measurement that is far outside the training data.
            warn: Whether to issue the result's `warning` as a `PosteriorWarning`.
            **options: Preprocessing options, such as `scale`, `pixel`, `mask` or `reference`.
                `condition={name: value}` sets known nuisance parameters. With `repeats=True`, the
                leading axis holds repeats of one specimen, which give one posterior.

        Returns:
            The posterior that `Model.sample` would return for the served model.

        Raises:
            AtypicalError: If a measurement is far outside the training data.
            InputError: If the measurement, an argument or the model's name is invalid.
            InsonifyError: If the service is unreachable, rejects the token, or stays busy.
        """  # noqa: DOC501
        require_known_options(options, ("n", "seed", "sampler", "allow_atypical"))
        query: dict[str, object] = {
            "n": n,
            # Chosen here, so that a retried request returns the same samples.
            "seed": generate_seed() if seed is None else seed,
            "allow_atypical": allow_atypical,
        }
        if sampler:
            query["sampler"] = sampler
        served = self._served or self._fetch_description()
        delays = list(STALE_RETRY_DELAYS)
        while True:
            try:
                posterior = self._request_posterior(y, options, query, served)
                break
            except StaleDescriptionError:
                if not delays:
                    raise
                time.sleep(delays.pop(0))
                served = self._fetch_description()
        if warn:
            emit_warning(posterior.warning)
        return posterior

    def _fetch_description(self) -> _ServedDescription:
        body = self._send_request("GET", self._resolve_route("description"), JSON_MEDIA_TYPE)
        description = decode_description(json.loads(body))
        served = _ServedDescription(description, compute_description_digest(body))
        self._served = served
        return served

    def _resolve_route(self, action: str) -> str:
        if not self.name:
            names = [model["name"] for model in self.models()]
            require(
                len(names) == 1,
                f"The service holds {', '.join(names)}: name one, as in "
                f"{self.url}{MODELS_ROUTE}/{names[0]}.",
            )
            self.name = names[0]
        return f"{MODELS_ROUTE}/{quote(self.name, '@/%')}/{action}"

    def _request_posterior(
        self,
        y: Measurement,
        options: OptionArguments,
        query: Mapping[str, object],
        served: _ServedDescription,
    ) -> Posterior:
        description = served.description
        try:
            parsed_options = parse_options(options, description)
            measurement = preprocess_measurement(y, description, parsed_options)
            batch, is_batched = description.to_batch(measurement.values)
        except InputError as error:
            if self._fetch_description().digest != served.digest:
                raise StaleDescriptionError(str(error)) from error
            raise
        body = io.BytesIO()
        values = measurement.values if measurement.repeats is None else measurement.repeats
        np.save(body, values.astype(description.y.dtype))
        covariate_query = {
            name: format_option_values(value)
            for name, value in measurement.options.items()
            if name in COVARIATE_OPTIONS
        }
        query_string = urlencode(
            {**query, **covariate_query, "samples": True, "preprocessed_for": served.digest},
            doseq=True,
        )
        path = f"{self._resolve_route('posterior')}?{query_string}"
        response_body = self._send_request("POST", path, NUMPY_MEDIA_TYPE, body.getvalue())
        arrays = np.load(io.BytesIO(response_body))
        metadata = json.loads(arrays["about"].item())
        return Posterior(
            samples=arrays["samples"],
            measurement=batch if is_batched else batch[0],
            description=description,
            model=metadata["model"],
            sampler=metadata["sampler"],
            seed=metadata["seed"],
            typicality=arrays["typicality"] if is_batched else metadata["typicality"],
            warning=metadata["warning"],
        ).with_preprocessing(measurement)

    def _send_request(
        self, method: str, path: str, accept: str, body: bytes | None = None
    ) -> bytes:
        """Return the response's body, retrying with exponential backoff until the deadline."""
        headers = self._headers | {"Content-Type": NUMPY_MEDIA_TYPE, "Accept": accept}
        deadline = time.monotonic() + self.patience
        backoff = INITIAL_BACKOFF_SECONDS
        while True:
            try:
                response = self._pool.urlopen(
                    method, self.url + path, body=body, headers=headers, redirect=False
                )
                self._has_connected = True
                content_type = response.headers.get("Content-Type")
                if response.status == HTTPStatus.OK and content_type == accept:
                    return response.data
                failure = self._parse_error_response(response)
            except urllib3.exceptions.HTTPError as error:
                failure = self._classify_connection_error(error)
            if not failure.is_retryable or time.monotonic() + backoff > deadline:
                raise failure.error
            time.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    def _classify_connection_error(self, error: urllib3.exceptions.HTTPError) -> _RequestFailure:
        message = f"No answer from the service at {self.url}: {error.__cause__ or error}."
        # If the service has never responded, a wrong URL is more likely than a restart.
        is_timeout = isinstance(error, urllib3.exceptions.ReadTimeoutError)
        return _RequestFailure(InsonifyError(message), self._has_connected and not is_timeout)

    def _parse_error_response(self, response: urllib3.BaseHTTPResponse) -> _RequestFailure:
        try:
            document = response.json()
            code = document["error"]
            message = document["detail"]
        except ValueError, KeyError, TypeError:
            is_retryable = response.status in RETRYABLE_STATUSES
            state = "is busy or restarting" if is_retryable else "is not an insonify service"
            error = InsonifyError(f"{self.url} {state} (HTTP {response.status}).")
            return _RequestFailure(error, is_retryable)
        default_class = InputError if response.status in INPUT_ERROR_STATUSES else InsonifyError
        return _RequestFailure(ERROR_CLASSES.get(code, default_class)(message), code == BUSY)
