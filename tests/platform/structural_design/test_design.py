"""`design` end to end: trials, verification, output files and case validation."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import gmsh
import numpy as np
import pytest

import insonify
from insonify import InputError
from insonify.structural_design.case_loader import BUILTIN_CASE_DIRECTORY
from insonify_sims.fem.gmsh_session import open_gmsh_model
from insonify_sims.finite_elements import start_dolfinx
from structures import COLUMN_SCRIPT, RING_CASE, RING_OMEGA, write_column_case, write_ring_case

FAST_SETTINGS = {"starts": 1, "regularisation": 1e-3, "iterations": 15}
EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


@pytest.fixture
def ring_case(tmp_path):
    return write_ring_case(tmp_path, aspect_ratio=0.85)


@pytest.fixture
def skip_figures(monkeypatch):
    """Plotting takes several times as long as these small designs."""
    start_dolfinx()
    monkeypatch.setattr("insonify.structural_design.runner.create_figures", lambda *_: {})


def compute_initial_objective(case, kind="material", **settings):
    """Run a single trial with no iterations."""
    defaults = {"starts": 1, "iterations": 0}
    if kind == "material":
        defaults["regularisation"] = 0
    return insonify.design(kind, case, settings=defaults | settings).initial


@pytest.mark.ray
def test_parallel_trials_are_verified_logged_and_written(command, ring_case, latest_run):
    options = "--set starts=2 --set regularisation=[1e-2,1e-4] --set iterations=15"
    result = json.loads(
        command(f"design material {ring_case} -o out {options} --set loss_factor=0.02 --json")
    )
    verified_values = sorted(trial["verified"] for trial in result["trials"])
    assert result["holds"]
    assert result["verified"] == pytest.approx(result["final"], rel=0.02)
    assert result["initial"] / result["verified"] > 3
    assert result["verified"] <= 1.1 * min(verified_values)

    client, run = latest_run("design material ring")
    query = f"tags.mlflow.parentRunId = '{run.info.run_id}'"
    child_runs = client.search_runs([run.info.experiment_id], query)
    assert sorted(child.data.metrics["verified"] for child in child_runs) == verified_values

    image_names = re.findall(r'src="(.*?)"', Path("out/report.html").read_text())
    assert "response.png" in image_names
    assert all(Path("out", name).stat().st_size > 10_000 for name in image_names)
    frequencies, before, after = np.loadtxt("out/response.csv", delimiter=",", skiprows=1).T
    center = RING_OMEGA / (2 * np.pi)
    assert np.interp(center, frequencies, before) == pytest.approx(result["initial"], rel=1e-5)
    assert np.interp(center, frequencies, after) == pytest.approx(result["verified"], rel=1e-5)

    grid = ElementTree.parse(next(Path("out/paraview").glob("after-control_p0*.vtu")))
    vtu_stiffness = np.array(grid.find(".//DataArray[@Name='stiffness']").text.split(), float)
    stiffness = np.load("out/design.npz")["stiffness"]
    assert np.sort(vtu_stiffness) == pytest.approx(np.sort(stiffness[np.isfinite(stiffness)]))
    assert 0.1 <= vtu_stiffness.min() < vtu_stiffness.max() <= 1


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.slow
def test_design_refines_until_converged_or_max_unknowns(ring_case):
    settings = FAST_SETTINGS | {"degree": 1}
    converged = insonify.design("material", ring_case, settings=settings)
    assert converged.holds
    assert converged.selected.degree > 2
    assert converged.verified == pytest.approx(converged.final, rel=0.02)
    unconverged = insonify.design("material", ring_case, settings=settings | {"max_unknowns": 2000})
    assert not unconverged.holds
    assert "No design holds" in unconverged.verdict


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.slow
def test_two_material_layout_is_nearly_binary(ring_case):
    settings = FAST_SETTINGS | {"layout": "two-material", "loss_factor": 0.02, "iterations": 40}
    selected = insonify.design("material", ring_case, settings=settings).selected
    assert selected.reduction > 3
    assert selected.metrics["grey_share"] < 0.05 < selected.metrics["soft_share"]


@pytest.mark.parametrize("gradient", ["discrete", "boundary"])
@pytest.mark.usefixtures("skip_figures")
@pytest.mark.slow
def test_square_hole_converges_to_circle_of_equal_area(gradient):
    result = insonify.design("shape", "plate", settings={"starts": 1, "gradient": gradient})
    mesh = result.study.mesh
    hole_mask = mesh.get_node_mask(mesh.find_facets(["hole"]))
    radii = np.linalg.norm(result.after.nodes[hole_mask], axis=1)
    assert radii == pytest.approx(np.sqrt(0.5 / np.pi), rel=0.005)
    assert abs(result.selected.metrics["area_change"]) < 1e-9


@pytest.mark.usefixtures("skip_figures")
def test_output_mesh_is_valid_input_and_is_not_overwritten(ring_case, tmp_path):
    output_directory = tmp_path / "out"
    settings = {"starts": 1, "iterations": 10, "loss_factor": 0.02}
    result = insonify.design("shape", ring_case, output_directory, settings=settings)
    assert result.selected.reduction > 2
    mesh_path = str(output_directory / "design.msh")
    reloaded_value = compute_initial_objective(
        ring_case, "shape", mesh=mesh_path, loss_factor=0.02, degree=result.selected.degree - 1
    )
    assert reloaded_value == pytest.approx(result.verified, rel=1e-8)
    with pytest.raises(InputError, match="would overwrite the input"):
        insonify.design("shape", ring_case, output_directory, settings={"mesh": mesh_path})


@pytest.mark.slow
def test_3d_example_reduces_objective():
    settings = {"starts": 1, "iterations": 5, "max_unknowns": 12_000}
    result = insonify.design("material", EXAMPLES_DIRECTORY / "cabin.toml", settings=settings)
    assert result.selected.reduction > 1.5


@pytest.mark.usefixtures("skip_figures")
def test_interrupted_study_resumes_after_finished_trials(ring_case, monkeypatch):
    from insonify_sims.design import p_refinement

    run_trial = p_refinement.run_trial
    starts = []

    def interrupt_second_call(study, trial):
        starts.append(trial.start)
        if starts == [0, 1]:
            raise KeyboardInterrupt
        return run_trial(study, trial)

    monkeypatch.setattr(p_refinement, "run_trial", interrupt_second_call)
    settings = FAST_SETTINGS | {"starts": 3, "iterations": 2}
    with pytest.raises(KeyboardInterrupt):
        insonify.design("material", ring_case, workers=1, settings=settings)
    assert len(insonify.design("material", ring_case, workers=1, settings=settings).trials) == 3
    assert starts == [0, 1, 1, 2]


@pytest.mark.parametrize(("version", "binary", "order"), [(2.2, 0, 2), (4.1, 1, 2), (4.1, 0, 1)])
@pytest.mark.usefixtures("skip_figures")
def test_msh_file_gives_same_objective_as_script(ring_case, tmp_path, version, binary, order):
    mesh_path = str(tmp_path / "saved.msh")
    with open_gmsh_model():
        gmsh.merge(str(tmp_path / "ring.geo"))
        gmsh.model.addPhysicalGroup(2, [12, 3], name="all water")
        gmsh.model.mesh.generate(2)
        gmsh.model.mesh.setOrder(order)
        gmsh.option.setNumber("Mesh.MshFileVersion", version)
        gmsh.option.setNumber("Mesh.Binary", binary)
        gmsh.write(mesh_path)
    actual = compute_initial_objective(ring_case, mesh=mesh_path)
    expected = compute_initial_objective(ring_case)
    assert actual == pytest.approx(expected, rel=1e-8 if order == 2 else 0.3)


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        (
            "material",
            'on = "loaded"',
            'on = "loded"',
            "no such physical curve: did you mean 'loaded'",
        ),
        ("material", 'control = "wall"', 'control = "wet"', "that is a curve"),
        ("material", 'control = "wall"', 'control = "water"', "must lie in a solid"),
        ("material", 'control = "wall"', "", "Name the region"),
        ("material", '["water", "core"]', '"core"', "'water' have no material"),
        ("material", '["water", "core"]', '["wall", "core"]', "both solids.steel and fluids.water"),
        ("material", "density = 7800", "densty = 7800", "solids.steel.*did you mean 'density'"),
        ("material", "density = 7800", "", "solids.steel.*density is missing"),
        ("material", "199933000000.0", "200", "wavelengths long.*in Pa"),
        ("material", "[[loads]]", "[loads]", r"starts with \[\[loads\]\]"),
        ("material", "pressure = 100", "pressure = 0", "has no excitation"),
        ("material", "pressure = 100", "traction = [1, 0, 0]", "needs 2 components"),
        ("material", 'plane = "stress"', "", "needs plane"),
        ("material", 'plane = "stress"', "band = 0.1", r"belongs under \[material\]"),
        ("material", '"ring.geo"', '"ring.toml"', "not a gmsh mesh"),
        ("material", 'region = "core"', 'region = "wall"', "must lie in a fluid"),
        ("material", 'control = "wall"', 'control = "wall"\nmax_unknowns = 9', "coarsen the mesh"),
        ("shape", 'region = "core"', 'region = "water"', "touches the moving interface 'wet'"),
    ],
)
def test_invalid_case_raises_specific_error(ring_case, kind, old, new, message):
    assert old in RING_CASE
    ring_case.write_text(RING_CASE.replace(old, new))
    with pytest.raises(InputError, match=message):
        insonify.design(kind, ring_case)


def test_nonconforming_mesh_is_rejected(tmp_path):
    case = write_column_case(tmp_path, load='{on = "base", pressure = 1}')
    (tmp_path / "column.geo").write_text(COLUMN_SCRIPT.replace("Coherence;", ""))
    with pytest.raises(InputError, match="share no nodes"):
        insonify.design("material", case)


def test_static_case_with_rigid_body_mode_is_rejected(tmp_path):
    case = tmp_path / "plate.toml"
    text = (BUILTIN_CASE_DIRECTORY / "plate.toml").read_text()
    case.write_text(text.replace('fix = "x"', 'fix = "y"'))
    with pytest.raises(InputError, match="rigid-body translation and rotation"):
        insonify.design("shape", case, settings={"mesh": str(BUILTIN_CASE_DIRECTORY / "plate.geo")})


@pytest.mark.usefixtures("skip_figures")
def test_geo_script_errors_and_options_do_not_persist(ring_case, tmp_path):
    expected = compute_initial_objective(ring_case)
    script_path = tmp_path / "ring.geo"
    script = script_path.read_text()
    for suffix, message in (("Disk(9 = {;\n", "syntax error"), ("a = 1; b = 2;", "line break")):
        script_path.write_text(script + suffix)
        with pytest.raises(InputError, match=message):
            compute_initial_objective(ring_case)
    script_path.write_text(script + "Mesh.ScalingFactor = 1000;\n")
    ring_case.write_text('mesh_unit = "mm"' + RING_CASE)
    assert compute_initial_objective(ring_case) == pytest.approx(expected)


@pytest.mark.usefixtures("skip_figures")
def test_load_on_overlapping_groups_is_applied_once(ring_case):
    expected = compute_initial_objective(ring_case)
    ring_case.write_text(RING_CASE.replace('on = "loaded"', 'on = ["loaded", "loaded"]'))
    assert compute_initial_objective(ring_case) == pytest.approx(expected)


def test_stale_outputs_are_removed_and_user_files_kept(ring_case, tmp_path):
    output_directory = tmp_path / "out"
    settings = {"starts": 1, "iterations": 0}
    material_settings = settings | {"regularisation": 0}
    insonify.design("material", ring_case, output_directory, settings=material_settings)
    (output_directory / "paraview/view.pvsm").write_text("user file")
    insonify.design("shape", "plate", output_directory, settings=settings)
    assert not list(output_directory.glob("response*"))
    names = [path.name for path in output_directory.glob("paraview/*")]
    assert [name for name in names if "solid" not in name] == ["view.pvsm"]


def test_worker_module_does_not_import_dolfinx():
    """A Ray worker unpickles the task before `start_dolfinx` has kept MPI off the network."""
    code = "import sys, insonify.structural_design.worker; sys.exit('dolfinx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
