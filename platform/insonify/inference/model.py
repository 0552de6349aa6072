"""`Model` and `load`: sampling from a trained model in this process, without Ray."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch

from insonify.core.config import Settings, validate_settings
from insonify.core.paths import PathLike, is_url
from insonify.core.progress import show_progress
from insonify.core.result_warnings import emit_warning
from insonify.inference.encoders import EncoderLike, load_encoder, select_encoder
from insonify.inference.posterior import DEFAULT_SAMPLES, Posterior, generate_seed
from insonify.inference.typicality import TypicalityChecker
from insonify.io.measurement_sources import Measurement
from insonify.modalities.conditions import expand_condition
from insonify.modalities.option_parsing import parse_options, require_known_options
from insonify.modalities.options import OptionArguments
from insonify.modalities.preprocessing import PreprocessedMeasurement, preprocess_measurement
from insonify.modalities.registry import get_handler
from insonify.simulation.catalog import ProblemLike, find_model_problem
from insonify.tracking import registry
from insonify_sims.problem import Array, Description, Problem, StorageError, require
from insonify_training.data.lost_prior import LostPrior
from insonify_training.data.repeats import encode_measured_repeats
from insonify_training.model import HEADER_FILE, WEIGHTS_FILE, ScoreModel
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.ood.base import OODDetector
from insonify_training.settings import SamplerSettings
from insonify_training.storage.paths import Location, ObjectPath


class ValidatedRequest(NamedTuple):
    """A sampling request that has passed `Model.validate_request`."""

    measurement: PreprocessedMeasurement
    batch: Array
    """The measurement as [batch, *y.shape]."""
    is_batched: bool
    """Whether the measurement had a batch axis."""
    covariates: torch.Tensor
    """[batch, covariate]: the known nuisance parameters and the repeats."""
    n: int
    seed: int
    sampler: SamplerSettings
    typicality: Array
    """One p-value per measurement."""
    warning: str


@dataclass(frozen=True)
class Model:
    """A trained model, as `train` and `load` return it."""

    core: ScoreModel = field(repr=False)
    """The network, with its sampler settings and its training record."""
    label: str
    """`name/version`, or the directory that it was loaded from."""
    registered: bool = True
    """Whether it comes from the registry, and not from a directory."""

    @property
    def description(self) -> Description:
        """The shapes and units of x and y, and the noise that the model was trained for."""
        return self.core.description

    @property
    def ood_detector(self) -> OODDetector:
        """The out-of-distribution detector. A checkpoint has none, and raises `StorageError`."""
        if self.core.ood_detector is None:
            raise StorageError(f"{self.label} is a checkpoint: finish its training first.")
        return self.core.ood_detector

    @property
    def lost_prior(self) -> LostPrior | None:
        """The account of the solves that failed in its training data, or None if none did."""
        return self.core.lost_prior

    def sample(
        self,
        y: Measurement,
        n: int = DEFAULT_SAMPLES,
        seed: int | None = None,
        *,
        sampler: str | None = None,
        settings: Settings = None,
        allow_atypical: bool = False,
        progress: bool = False,
        warn: bool = True,
        **options: Unpack[OptionArguments],
    ) -> Posterior:
        """Sample the posterior of a measurement, or of each measurement of a batch.

        Args:
            y: An array, or a file as `PATH` or `PATH:VARIABLE`. It has y's shape and unit unless
                `options` say otherwise, with a leading axis for a batch and NaN where missing.
            n: The number of samples per measurement.
            seed: The random seed. By default a new one, which the result records.
            sampler: "ald", "ode" or "importance". By default, the model's own.
            settings: Sampler settings that replace the model's.
            allow_atypical: Whether to sample a measurement that is far outside the training data.
            progress: Whether to show a progress bar on standard error.
            warn: Whether to issue the result's `warning` as a `PosteriorWarning`.
            **options: Preprocessing options, such as `scale`, `pixel`, `mask` or `reference`.
                `condition={name: value}` sets known nuisance parameters. With `repeats=True`, the
                leading axis holds repeats of one specimen, which give one posterior.

        Returns:
            The posterior, with `samples` of shape [n, *x.shape], or [batch, n, *x.shape].

        Raises:
            AtypicalError: If a measurement is far outside the training data, or comes from a part
                of the prior where solves failed.
            InputError: If an argument or the measurement is invalid.
            StorageError: If the model is an unfinished checkpoint.
        """
        require_known_options(options, ("n", "seed", "sampler", "settings", "allow_atypical"))
        parsed_options = parse_options(options, self.description)
        measurement = preprocess_measurement(y, self.description, parsed_options)
        sampler_settings = self.resolve_sampler_settings(sampler, settings)
        request = self.validate_request(measurement, n, seed, sampler_settings, allow_atypical)
        with show_progress("Sampling", len(request.batch) * n, enabled=progress) as update_progress:
            samples = self.core.sample(
                request.batch,
                n,
                request.seed,
                request.sampler,
                lambda sample_count: update_progress(advance=sample_count),
                request.covariates,
            )
        posterior = self.build_posterior(request, samples.numpy())
        if warn:
            emit_warning(posterior.warning)
        return posterior

    def save(self, folder: PathLike) -> None:
        """Write the model to a directory, from which `load` reads it without MLflow.

        Args:
            folder: A local directory or an `s3://` URI.

        Raises:
            OSError: If the files cannot be written.
        """
        self.core.save(Location.parse(folder))

    def resolve_problem(self, problem: ProblemLike | None = None) -> Problem | None:
        """Find the simulator that the model was trained on.

        Args:
            problem: A built-in problem's name, a problem's file or a `Problem` to use instead.

        Returns:
            The problem, or None if it is not available, as for imported data.

        Raises:
            InputError: If the problem does not match the model, or its files have changed.
        """
        # A model directory is untrusted, so the file that it names is never run.
        source = self.core.training.get("source", "") if self.registered else ""
        return find_model_problem(self.description, source, problem)

    def resolve_sampler_settings(
        self, sampler: str | None, settings: Settings = None
    ) -> SamplerSettings:
        """Apply overrides to the sampler settings that are stored with the model.

        Args:
            sampler: "ald", "ode", "importance", or None for the model's own.
            settings: Fields of `SamplerSettings` and their new values.

        Returns:
            The validated settings.

        Raises:
            InputError: If a setting is invalid, or the model does not support `sampler`.
        """
        defaults = self.core.sampler
        overrides: dict[str, Any] = {"sampler": sampler} if sampler else {}
        if settings:
            resolved = validate_settings(
                SamplerSettings, {**asdict(defaults), **settings, **overrides}
            )
        else:
            resolved = replace(defaults, **overrides)
        is_ensemble = resolved.sampler == "ensemble"
        if defaults.sampler == "ensemble":
            require(is_ensemble, f"{self.label} is an ensemble, which takes no sampler.")
        else:
            require(not is_ensemble, "sampler must be 'ald' or 'ode', not 'ensemble'.")
        require(
            resolved.sampler != "importance" or self.core.network.has_direct_sampler,
            f"sampler 'importance' needs a learned likelihood, and {self.label} has none: use "
            "'ald' or 'ode'.",
        )
        return resolved

    def validate_request(
        self,
        measurement: PreprocessedMeasurement,
        n: int,
        seed: int | None,
        sampler: SamplerSettings,
        allow_atypical: bool,
    ) -> ValidatedRequest:
        """Run the checks that precede sampling. The service calls this before it queues a request.

        Args:
            measurement: The preprocessed measurement or batch.
            n: The number of samples per measurement.
            seed: The random seed, or None for a new one.
            sampler: The resolved sampler settings.
            allow_atypical: Whether to accept a measurement that is far outside the training data.

        Returns:
            The request, with its seed, typicality and warning.

        Raises:
            AtypicalError: If a measurement is far outside the training data.
            InputError: If the measurement, `n` or `seed` is invalid.
        """
        batch, is_batched = self.description.to_batch(measurement.values)
        self.description.require_missing_within_limit(batch)
        if seed is None:
            seed = generate_seed()
        self.core.validate_request(len(batch), n, seed)
        repeats = None if measurement.repeats is None else torch.from_numpy(measurement.repeats)
        conditions = expand_condition(measurement.options, len(batch))
        nuisances = torch.from_numpy(self.description.covariates.encode_nuisances(conditions))
        repeat_entries = encode_measured_repeats(repeats, self.description).expand(len(batch), -1)
        checker = TypicalityChecker(self.core, self.ood_detector, self.label)
        typicality = checker.check(batch, is_batched, repeats, allow_atypical)
        return ValidatedRequest(
            measurement=measurement,
            batch=batch,
            is_batched=is_batched,
            covariates=torch.cat([nuisances, repeat_entries], dim=1),
            n=n,
            seed=seed,
            sampler=sampler,
            typicality=typicality.p_values,
            warning=typicality.warning,
        )

    def build_posterior(self, request: ValidatedRequest, samples: Array) -> Posterior:
        """Combine `request` and its `samples` [batch, n, *x.shape] into a posterior."""
        index = slice(None) if request.is_batched else 0
        return Posterior(
            samples=samples[index],
            measurement=request.batch[index],
            description=self.description,
            model=self.label,
            sampler=request.sampler.sampler,
            seed=request.seed,
            typicality=request.typicality if request.is_batched else float(request.typicality[0]),
            warning=request.warning or self._diagnose_samples(request, samples),
        ).with_preprocessing(request.measurement)

    def _diagnose_samples(self, request: ValidatedRequest, samples: Array) -> str:
        for index, (y, y_samples) in enumerate(zip(request.batch, samples, strict=True)):
            if caveat := self.ood_detector.check_samples(
                torch.from_numpy(y), torch.from_numpy(y_samples)
            ):
                subject = f"measurement {index + 1}" if request.is_batched else "this measurement"
                return f"Take care with {subject}: {caveat}."
        return get_handler(self.description).diagnose_samples(samples, request.batch)


def load(
    model: Model | PathLike, device: str | None = None, *, encoder: EncoderLike | None = None
) -> Model:
    """Load a trained model from the registry or from a directory.

    Args:
        model: `name` for its newest version, `name@alias`, `name/3`, or a directory or `s3://`
            URI that `Model.save` wrote. A `Model` is returned as it is.
        device: A PyTorch device, such as "cpu" or "cuda:1". By default a GPU, if there is one.
        encoder: The encoder that the model was trained with, as `FILE.py:NAME` or as an object.
            By default a registered model loads the file of its training; a directory loads none.

    Returns:
        The model, ready to sample.

    Raises:
        InputError: If `model` is a URL, the registry has no such model, or the model's encoder is
            missing or has changed.
        StorageError: If the model's files are missing, damaged or of a newer format.
    """
    return load_models([model], device, encoder)[0]


def load_models(
    references: Sequence[Model | PathLike], device: str | None, encoder: EncoderLike | None
) -> list[Model]:
    """Load several models. `encoder` serves those that have one, and at least one must."""
    named_encoder = load_encoder(encoder)
    models = [
        reference if isinstance(reference, Model) else read_model(reference, device, named_encoder)
        for reference in references
    ]
    if named_encoder:
        require(
            any(model.core.encoder for model in models),
            f"encoder is {named_encoder.name}, but no given model was trained with one: omit it.",
        )
    return models


def read_model(reference: PathLike, device: str | None, encoder: CustomEncoder | None) -> Model:
    """Load one model, which ignores `encoder` if it was trained without one."""
    require(not is_url(reference), "Only sample and Client take the URL of a service.")
    is_registered = not is_model_directory(reference)
    selector = partial(select_encoder, named=encoder, is_registered=is_registered)
    if not is_registered:
        core = ScoreModel.load(Location.parse(reference), device, selector)
        return Model(core, str(reference), registered=False)
    with registry.fetch_model(str(reference)) as (label, directory):
        return Model(ScoreModel.load(directory, device, selector), label)


def remove_untrusted_sources(model: Model) -> Model:
    """Return the model without the code paths of its directory, which would run if registered."""
    if model.registered:
        return model
    core = replace(model.core, training=model.core.training | {"source": ""})
    if core.encoder:
        core = replace(core, architecture=core.architecture | {"encoder": core.encoder.to_record()})
    return replace(model, core=core)


def is_model_directory(reference: PathLike) -> bool:
    """Return whether `reference` is a model's directory or URI, and not a name in the registry."""
    directory = Location.parse(reference)
    if isinstance(directory, ObjectPath):
        return True
    return any((directory / name).exists() for name in (HEADER_FILE, WEIGHTS_FILE))
