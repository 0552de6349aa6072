"""Run a study under a lease and an MLflow run, and write its report and output files."""

import shutil
from dataclasses import asdict
from pathlib import Path

from insonify.core.lease import hold_lease
from insonify.core.workspace import get_workspace
from insonify.plotting.report import write_report
from insonify.structural_design.output_files import remove_stale_files, write_data_files
from insonify.structural_design.plotting import create_figures
from insonify.structural_design.result import DesignResult
from insonify.structural_design.trials import get_trial_metrics, run_trials
from insonify.structural_design.work_key import compute_study_key
from insonify.tracking.runs import start_run
from insonify_sims.design.coupled_solver import CoupledSystem
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.postprocessing import compute_nodal_fields
from insonify_sims.design.study import Study
from insonify_sims.design.terms import Design
from insonify_training.storage.paths import Location

MIN_RESPONSE_HALF_WIDTH = 0.05
"""The frequency response spans this relative half-width, or twice the band if that is more."""


def run_study(
    study: Study,
    model: FiniteElementModel,
    name: str,
    workers: int | None,
    output_directory: Path,
) -> DesignResult:
    key = compute_study_key(study)
    checkpoint_directory = get_workspace() / "designs" / key
    conflict_message = f"{name} is already being designed with these settings."
    with (
        hold_lease(Location.parse(checkpoint_directory), conflict_message),
        start_run("design", name, key, resume=True) as run,
    ):
        run.log_settings(asdict(study.settings) | {"omega": study.case.omega, "seed": study.seed})
        trial_results = run_trials(study, workers, checkpoint_directory, run)
        selected = study.select_result(trial_results)
        system = CoupledSystem(model, selected.degree)
        half_width = max(MIN_RESPONSE_HALF_WIDTH, 2 * study.settings.band)
        result = DesignResult(
            title=f"Design of {name}",
            study=study,
            trials=trial_results,
            selected=selected,
            before=compute_nodal_fields(system, Design.from_mesh(study.mesh), half_width),
            after=compute_nodal_fields(system, selected.design, half_width),
            report=output_directory / "report.html",
        )
        run.log_metrics((0, get_trial_metrics(selected)))
        remove_stale_files(output_directory)
        report_paths = write_report(result, create_figures(result, model), "design.json")
        run.log_files(report_paths + write_data_files(result, model, output_directory))
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return result
