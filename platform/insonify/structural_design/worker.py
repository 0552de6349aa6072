"""The task that runs one trial. Unpickling it must not import dolfinx."""

from insonify_sims.design.study import Study, Trial, TrialResult
from insonify_sims.finite_elements import start_dolfinx


def run_trial_task(study: Study, trial: Trial) -> TrialResult:
    # Importing dolfinx initializes MPI, which start_dolfinx must first keep off the network.
    start_dolfinx()
    from insonify_sims.design.p_refinement import run_trial

    return run_trial(study, trial)
