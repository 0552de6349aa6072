"""Calibrated posteriors for inverse problems: problem -> dataset -> model -> posterior."""

import importlib
from typing import TYPE_CHECKING

from insonify.core.startup import defer_full_gc

if TYPE_CHECKING:
    from insonify.cli.submit import submit as submit
    from insonify.cluster.jobs import stop as stop
    from insonify.cluster.node import head as head, join as join, nodes as nodes
    from insonify.core.result_warnings import PosteriorWarning as PosteriorWarning
    from insonify.datasets.generation.api import generate as generate
    from insonify.datasets.ingestion.api import import_pairs as import_pairs
    from insonify.evaluation.api import evaluate as evaluate
    from insonify.inference.api import sample as sample
    from insonify.inference.classical import invert as invert
    from insonify.inference.client import Client as Client
    from insonify.inference.error_fit import fit_errors as fit_errors
    from insonify.inference.model import Model as Model, load as load
    from insonify.inference.posterior import Posterior as Posterior
    from insonify.inference.regions import measure as measure
    from insonify.modalities.base import ModalityHandler as ModalityHandler
    from insonify.modalities.derived_outputs import DerivedOutputs as DerivedOutputs
    from insonify.operations.demo_pipeline import demo as demo
    from insonify.operations.health_check import check as check
    from insonify.operations.job_status import status as status
    from insonify.serving.api import serve as serve
    from insonify.simulation.api import simulate as simulate
    from insonify.simulation.catalog import problems as problems
    from insonify.structural_design.api import design as design
    from insonify.tracking.registry import alias as alias, models as models
    from insonify.tracking.ui import ui as ui
    from insonify.training.api import train as train
    from insonify.tuning.api import tune as tune
    from insonify.ultrasound.api import track as track
    from insonify_sims.external_solver import Scratch as Scratch
    from insonify_sims.io.api import read as read, read_stack as read_stack
    from insonify_sims.problem import (
        AtypicalError as AtypicalError,
        Description as Description,
        Estimate as Estimate,
        Examples as Examples,
        GaussianNoise as GaussianNoise,
        InputError as InputError,
        InsonifyError as InsonifyError,
        Mirror as Mirror,
        Modality as Modality,
        ModelError as ModelError,
        PhaseNoise as PhaseNoise,
        Problem as Problem,
        Quantity as Quantity,
        SensorArray as SensorArray,
        SolveError as SolveError,
        StorageError as StorageError,
    )
    from insonify_training.data.dataset import Dataset as Dataset
    from insonify_training.modalities.base import TrainingModality as TrainingModality

# Imported on first use, so that a command loads only the libraries that it needs.
_EXPORTS = {
    "problems": "insonify.simulation.catalog",
    "simulate": "insonify.simulation.api",
    "invert": "insonify.inference.classical",
    "track": "insonify.ultrasound.api",
    "generate": "insonify.datasets.generation.api",
    "import_pairs": "insonify.datasets.ingestion.api",
    "train": "insonify.training.api",
    "models": "insonify.tracking.registry",
    "alias": "insonify.tracking.registry",
    "load": "insonify.inference.model",
    "sample": "insonify.inference.api",
    "measure": "insonify.inference.regions",
    "fit_errors": "insonify.inference.error_fit",
    "Client": "insonify.inference.client",
    "Model": "insonify.inference.model",
    "Posterior": "insonify.inference.posterior",
    "PosteriorWarning": "insonify.core.result_warnings",
    "evaluate": "insonify.evaluation.api",
    "tune": "insonify.tuning.api",
    "serve": "insonify.serving.api",
    "design": "insonify.structural_design.api",
    "submit": "insonify.cli.submit",
    "stop": "insonify.cluster.jobs",
    "status": "insonify.operations.job_status",
    "check": "insonify.operations.health_check",
    "head": "insonify.cluster.node",
    "join": "insonify.cluster.node",
    "nodes": "insonify.cluster.node",
    "demo": "insonify.operations.demo_pipeline",
    "ui": "insonify.tracking.ui",
    "Dataset": "insonify_training.data.dataset",
    "Problem": "insonify_sims.problem",
    "Description": "insonify_sims.problem",
    "Quantity": "insonify_sims.problem",
    "GaussianNoise": "insonify_sims.problem",
    "PhaseNoise": "insonify_sims.problem",
    "ModelError": "insonify_sims.problem",
    "Mirror": "insonify_sims.problem",
    "Examples": "insonify_sims.problem",
    "Estimate": "insonify_sims.problem",
    "SensorArray": "insonify_sims.problem",
    "Scratch": "insonify_sims.external_solver",
    "read": "insonify_sims.io.api",
    "read_stack": "insonify_sims.io.api",
    "InsonifyError": "insonify_sims.problem",
    "InputError": "insonify_sims.problem",
    "AtypicalError": "insonify_sims.problem",
    "SolveError": "insonify_sims.problem",
    "StorageError": "insonify_sims.problem",
    "Modality": "insonify_sims.problem",
    "TrainingModality": "insonify_training.modalities.base",
    "DerivedOutputs": "insonify.modalities.derived_outputs",
    "ModalityHandler": "insonify.modalities.base",
}

# Hidden from type checkers, so that they report a misspelled name.
if not TYPE_CHECKING:
    __all__ = list(_EXPORTS)

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'insonify' has no attribute {name!r}")
        with defer_full_gc():
            return getattr(importlib.import_module(_EXPORTS[name]), name)

    def __dir__() -> list[str]:
        return __all__
