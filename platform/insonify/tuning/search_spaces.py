"""Search spaces: the parameters' distributions, the initial trials, and the resulting settings.

Study names, parameter names and origins are stored in the journal, so they must not change.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from insonify_training.diffusion import schedules
from insonify_training.model import ScoreModel
from insonify_training.settings import Sampler, SamplerSettings, TrainingSettings

type Parameters = dict[str, Any]
"""A trial's values by parameter name, each a float, an int or a bool."""
type Distributions = dict[str, BaseDistribution]

CURRENT_ORIGIN = "present"
THESIS_ORIGIN = "thesis"
TRAINING_STUDY = "training"
TRAINING_RUNGS = (0.25, 0.5, 1.0)
WIDTH_FACTORS = (0.5, 0.75, 1.5, 2)
MAX_WIDTH = 1024


@dataclass(frozen=True)
class SearchSpace[S: (SamplerSettings, TrainingSettings)]:
    name: str
    """The name of the Optuna study."""
    distributions: Distributions
    initial_trials: dict[str, Parameters]
    """The parameters of the first trials, by origin. They may lie outside the distributions."""
    build_settings: Callable[[Parameters], S]
    rungs: tuple[float, ...] = (1.0,)
    """Fractions of a trial's budget after which it is scored and may be pruned."""

    def widen_distributions(self, parameters: Parameters) -> Distributions:
        """Return the distributions, with their bounds extended to contain `parameters`."""
        distributions = dict(self.distributions)
        for name, value in parameters.items():
            distribution = distributions[name]
            if isinstance(distribution, FloatDistribution | IntDistribution):
                low = min(distribution.low, value)
                high = max(distribution.high, value)
                cls: Callable[..., BaseDistribution] = type(distribution)
                distributions[name] = cls(low, high, log=distribution.log)
        return distributions


def build_sampler_space(
    model: ScoreModel, sampler: Sampler, max_evaluations: int
) -> SearchSpace[SamplerSettings]:
    build_space = _build_ode_space if sampler == "ode" else _build_ald_space
    return build_space(model, replace(model.sampler, sampler=sampler), max_evaluations)


def build_training_space(
    model: ScoreModel, current: TrainingSettings
) -> SearchSpace[TrainingSettings]:
    sigma_max, sigma_min = _get_trained_sigma_range(model)
    learning_rate = current.learning_rate
    distributions: Distributions = {
        "learning_rate": FloatDistribution(learning_rate / 4, learning_rate * 4, log=True)
    }
    if current.method == "score":
        lower_bound = max(sigma_max / 4, math.sqrt(sigma_max * sigma_min))
        distributions["sigma_max"] = FloatDistribution(lower_bound, 2 * sigma_max, log=True)
        distributions["sigma_skew"] = FloatDistribution(1 / 3, 3, log=True)
        distributions["width"] = CategoricalDistribution(_list_widths(current.width))
    else:
        distributions["supervision"] = FloatDistribution(0.01, 10, log=True)
        distributions["robustness"] = FloatDistribution(0, 3)
    # current.sigma_max may be unset; the model records the value that training resolved it to.
    current_parameters = {
        name: sigma_max if name == "sigma_max" else getattr(current, name) for name in distributions
    }
    return SearchSpace(
        name=TRAINING_STUDY,
        distributions=distributions,
        initial_trials={CURRENT_ORIGIN: current_parameters},
        build_settings=lambda parameters: replace(current, **parameters),
        rungs=TRAINING_RUNGS,
    )


def _build_ode_space(
    model: ScoreModel, current: SamplerSettings, max_evaluations: int
) -> SearchSpace[SamplerSettings]:
    distributions = _build_schedule_distributions(model)
    distributions["steps"] = IntDistribution(2, max_evaluations, log=True)
    return SearchSpace(
        name=current.sampler,
        distributions=distributions,
        initial_trials={CURRENT_ORIGIN: _get_sampler_parameters(current, distributions)},
        build_settings=partial(_replace_sampler_parameters, current),
    )


def _build_ald_space(
    model: ScoreModel, current: SamplerSettings, max_evaluations: int
) -> SearchSpace[SamplerSettings]:
    distributions = _build_schedule_distributions(model)
    distributions["steps"] = IntDistribution(1, schedules.THESIS_LANGEVIN_STEPS, log=True)
    distributions["step_size"] = FloatDistribution(0.01, 1, log=True)
    distributions["rescale"] = CategoricalDistribution([True, False])
    current_parameters = _get_sampler_parameters(current, distributions)

    # "moves" is levels * steps, so that a single distribution bounds the cost.
    max_moves = max_evaluations - 1
    current_moves = current.ald_levels * current.ald_steps
    distributions["moves"] = IntDistribution(2, max_moves, log=True)
    initial_trials = {
        THESIS_ORIGIN: _compute_thesis_parameters(model),
        CURRENT_ORIGIN: current_parameters | {"moves": current_moves},
    }
    for divisor in (2, 4):
        if current_moves // divisor >= 2:
            moves = min(max_moves, current_moves // divisor)
            initial_trials[f"{CURRENT_ORIGIN} / {divisor}"] = current_parameters | {"moves": moves}
    return SearchSpace(
        name=current.sampler,
        distributions=distributions,
        initial_trials=initial_trials,
        build_settings=partial(_build_ald_settings, current),
    )


def _build_schedule_distributions(model: ScoreModel) -> Distributions:
    """Keep the sampler's sigmas within the range that the network was trained on."""
    sigma_max, sigma_min = _get_trained_sigma_range(model)
    sigma_middle = math.sqrt(sigma_max * sigma_min)
    return {
        "sigma_max": FloatDistribution(sigma_middle, sigma_max, log=True),
        "sigma_min": FloatDistribution(sigma_min, math.sqrt(sigma_min * sigma_middle), log=True),
        "spacing": FloatDistribution(-0.7, 0.7),
    }


def _compute_thesis_parameters(model: ScoreModel) -> Parameters:
    """Return ALD's parameters by the thesis's rules, Eqs. 4.32 and 4.33."""
    sigma_max, sigma_min = _get_trained_sigma_range(model)
    level_count = schedules.compute_level_count(
        sigma_max, sigma_min, math.prod(model.description.x.shape)
    )
    steps = schedules.THESIS_LANGEVIN_STEPS
    return {
        "sigma_max": sigma_max,
        "sigma_min": sigma_min,
        "spacing": 0.0,
        "steps": steps,
        "step_size": schedules.compute_langevin_step_size(sigma_max, sigma_min, level_count, steps),
        "rescale": False,
        "moves": level_count * steps,
    }


def _build_ald_settings(current: SamplerSettings, parameters: Parameters) -> SamplerSettings:
    """Split "moves" into steps per level and at least two levels."""
    parameters = dict(parameters)
    moves = parameters.pop("moves")
    steps = min(parameters["steps"], moves // 2)
    schedule = {"steps": steps, "levels": moves // steps}
    return _replace_sampler_parameters(current, parameters | schedule)


def _get_sampler_parameters(settings: SamplerSettings, names: Iterable[str]) -> Parameters:
    """Read the selected sampler's fields: "steps" is `ode_steps` or `ald_steps`."""
    return {name: getattr(settings, f"{settings.sampler}_{name}") for name in names}


def _replace_sampler_parameters(
    settings: SamplerSettings, parameters: Parameters
) -> SamplerSettings:
    changes = {f"{settings.sampler}_{name}": value for name, value in parameters.items()}
    return replace(settings, **changes)


def _get_trained_sigma_range(model: ScoreModel) -> tuple[float, float]:
    """Return the training's `sigma_max` and `sigma_min`."""
    levels = model.training["levels"]
    return levels["sigma_max"], levels["sigma_min"]


def _list_widths(current_width: int) -> list[int]:
    """Return the current width and its even multiples by `WIDTH_FACTORS`, ascending."""
    widths = {current_width}
    for factor in WIDTH_FACTORS:
        even_width = 2 * max(1, round(current_width * factor / 2))
        widths.add(min(MAX_WIDTH, even_width))
    return sorted(widths)
