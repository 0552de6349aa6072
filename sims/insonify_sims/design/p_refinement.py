"""Run one trial: optimize, verify at the next element degree, and repeat until the two agree.

Call `finite_elements.start_dolfinx` before importing this module.
"""

import math
import time

import numpy as np

from insonify_sims.design.coupled_solver import CoupledSystem, ObjectiveFunction
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.frequency_relaxation import (
    INITIAL_PENALTY_WIDTH,
    RelaxedObjective,
    compute_retuning_width,
)
from insonify_sims.design.material_optimizer import MaterialOptimizer
from insonify_sims.design.settings import MAX_DEGREE, MaterialSettings
from insonify_sims.design.shape_optimizer import ShapeOptimizer
from insonify_sims.design.study import HistoryEntry, Study, Trial, TrialResult
from insonify_sims.design.terms import Design
from insonify_sims.problem import require

MIN_STAGE_ITERATIONS = 6
"""Enough to retune a resonance that refinement has shifted."""
MAX_RETUNING_STAGES = 4


def prepare_trial(
    study: Study, trial: Trial
) -> tuple[FiniteElementModel, MaterialOptimizer | ShapeOptimizer]:
    """Build the model and the optimizer. An invalid case raises InputError before any solve."""
    settings = study.settings
    model = study.build_model()
    unknown_count = model.count_unknowns(settings.degree + 1)
    require(
        unknown_count <= study.max_unknowns,
        f"Verifying a design on this mesh takes about {unknown_count:,} unknowns, but max_unknowns "
        f"is {study.max_unknowns:,}. With degree={settings.degree}, cells of a quarter wavelength "
        "are enough: coarsen the mesh, set degree=1, or raise max_unknowns.",
    )
    if isinstance(settings, MaterialSettings):
        return model, MaterialOptimizer(model, settings, trial.hyperparameters)
    return model, ShapeOptimizer(model, settings, trial.hyperparameters)


def run_trial(study: Study, trial: Trial) -> TrialResult:
    start_time = time.monotonic()
    settings = study.settings
    model, optimizer = prepare_trial(study, trial)
    original_design = Design.from_mesh(study.mesh)
    system = CoupledSystem(model, settings.degree, settings.band)
    initial_value = system.evaluate(original_design).value
    require(initial_value > 0, "The initial objective is zero: no load excites objective.region.")
    rng = np.random.default_rng([study.seed, trial.start])
    design = optimizer.create_initial_design(trial.start, rng)
    history = [HistoryEntry(settings.degree, system.evaluate(design).value)]

    def run_stage(
        objective: ObjectiveFunction, iteration_fraction: float = 0.0, is_first_stage: bool = False
    ) -> None:
        nonlocal design
        min_iterations = min(settings.iterations, MIN_STAGE_ITERATIONS)
        iterations = max(round(iteration_fraction * settings.iterations), min_iterations)
        design, values = optimizer.optimize(
            objective, design, initial_value, iterations, is_first_stage
        )
        history.extend(HistoryEntry(system.assembler.degree, value) for value in values)

    def retune_design() -> None:
        for _ in range(MAX_RETUNING_STAGES):
            penalty_width = compute_retuning_width(system, design)
            if not penalty_width:
                break
            run_stage(RelaxedObjective(system, penalty_width))
        run_stage(system)

    uses_relaxation = settings.iterations > 0 and not settings.band and model.is_lightly_damped
    if uses_relaxation:
        run_stage(RelaxedObjective(system, INITIAL_PENALTY_WIDTH), 1, is_first_stage=True)
        run_stage(RelaxedObjective(system, INITIAL_PENALTY_WIDTH / 5), 0.2)
    else:
        run_stage(system, 1, is_first_stage=True)

    for level, degree in enumerate(range(settings.degree + 1, MAX_DEGREE + 1), 1):
        if uses_relaxation:
            retune_design()
        elif level > 1:
            run_stage(system, 1 / level**2)
        final_value = system.evaluate(design).value
        system = CoupledSystem(model, degree, settings.band)
        verified_value = system.evaluate(design).value
        history.append(HistoryEntry(degree, verified_value))
        is_converged = math.isclose(final_value, verified_value, rel_tol=settings.tolerance)
        if is_converged or model.count_unknowns(degree + 1) > study.max_unknowns:
            break

    return TrialResult(
        trial=trial,
        design=design,
        initial=system.evaluate(original_design).value,
        final=final_value,
        verified=verified_value,
        degree=degree,
        unknowns=len(system.free_indices),
        holds=is_converged,
        history=history,
        metrics=optimizer.compute_metrics(design),
        seconds=time.monotonic() - start_time,
    )
