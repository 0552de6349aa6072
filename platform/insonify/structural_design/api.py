"""`design`: optimize a structure's material layout or shape to minimize sound or vibration."""

from __future__ import annotations  # inspect.signature would evaluate the TYPE_CHECKING import.

from pathlib import Path
from typing import TYPE_CHECKING

from insonify.core.config import Settings
from insonify.core.paths import PathLike
from insonify.core.workspace import create_report_directory
from insonify_sims.finite_elements import start_dolfinx
from insonify_sims.problem import require, require_integer, require_seed

if TYPE_CHECKING:
    from insonify.structural_design.result import DesignResult


def design(
    kind: str,
    case: PathLike,
    out: PathLike | None = None,
    *,
    workers: int | None = None,
    seed: int = 0,
    settings: Settings = None,
) -> DesignResult:
    """Optimize the material layout or the shape of an elastic structure in a fluid.

    Runs one trial for each start and each swept regularization, verifies each on elements of a
    higher degree, and writes a report on the selected one. After an interrupt, the same call
    reuses the finished trials.

    Args:
        kind: "material" or "shape".
        case: A built-in case ("sound", "vibration" or "plate"), or the path of a TOML case file.
        out: The directory for the report, the mesh and the fields. By default, a new directory
            among the workspace's reports.
        workers: The maximum number of concurrent trials. By default, one for each core.
        seed: Seeds the random initial designs.
        settings: Overrides the case file's [material] or [shape] table, and optionally its
            `mesh` and its `frequency` (Hz) or `angular_frequency` (rad/s). See docs/design.md.

    Returns:
        The selected design's objective values, its fields before and after, and all trials.

    Raises:
        InputError: An argument, the case file or its mesh is invalid, or `out` contains the
            input mesh under the name of the output mesh.
        SolveError: The system is singular, at an undamped resonance.
    """
    require_seed(seed)
    if workers is not None:
        require_integer("workers", workers, 1, 100_000)
    start_dolfinx()
    from insonify.structural_design.case_loader import load_study
    from insonify_sims.design.p_refinement import prepare_trial

    # Validate the case before the slow start of MLflow and Ray.
    study, mesh_path = load_study(kind, case, settings, seed)
    model, _ = prepare_trial(study, study.list_trials()[0])
    from insonify.structural_design.output_files import MESH_FILE
    from insonify.structural_design.runner import run_study

    output_directory = create_report_directory(out, f"design-{kind}")
    require(
        (output_directory / MESH_FILE).resolve() != mesh_path.resolve(),
        f"The output would overwrite the input mesh {mesh_path}: set out to another directory.",
    )
    return run_study(study, model, f"{kind} {Path(case).stem}", workers, output_directory)
