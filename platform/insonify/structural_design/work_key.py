"""The key that identifies the checkpoints and the MLflow run of an unfinished design study."""

from insonify.core.workspace import compute_work_key
from insonify_sims.design.case import Case, Fluid, Load, Objective, Solid, Support
from insonify_sims.design.settings import MaterialSettings, ShapeSettings
from insonify_sims.design.study import Study
from insonify_sims.problem import Schema, map_names

_COMMON_KEYS = ("band", "loss_factor", "starts", "iterations", "degree", "tolerance")

# fmt: off
CASE = Schema(Case, "Case", map_names(
    "mesh", "solids", "objective", "fluids", "loads", "supports", "frequency",
    "angular_frequency", "plane", "mesh_unit",
))
SOLID = Schema(Solid, "Solid", map_names(
    "regions", "youngs_modulus", "poisson_ratio", "density", "loss_factor",
))
FLUID = Schema(Fluid, "Fluid", map_names(
    "regions", "density", "bulk_modulus", "sound_speed", "loss_factor", "absorbing",
))
LOAD = Schema(Load, "Load", map_names("on", "pressure", "traction", "acceleration"))
SUPPORT = Schema(Support, "Support", map_names("on", "fix", "displacement"))
OBJECTIVE = Schema(Objective, "Objective", map_names("quantity", "region", "unit"))
MATERIAL_SETTINGS = Schema(MaterialSettings, "MaterialSettings", map_names(
    *_COMMON_KEYS, "max_unknowns", "control", "layout", "softest", "regularisation",
    "binary_penalty",
))
SHAPE_SETTINGS = Schema(ShapeSettings, "ShapeSettings", map_names(
    *_COMMON_KEYS, "max_unknowns", "interface", "keep_area", "smoothing", "gradient",
))
# fmt: on


def compute_study_key(study: Study) -> str:
    case, mesh = study.case, study.mesh
    case_text = CASE.format_record(
        case,
        solids={name: SOLID.format_record(solid) for name, solid in case.solids.items()},
        objective=OBJECTIVE.format_record(case.objective),
        fluids={name: FLUID.format_record(fluid) for name, fluid in case.fluids.items()},
        loads=[LOAD.format_record(load) for load in case.loads],
        supports=[SUPPORT.format_record(support) for support in case.supports],
    )
    if isinstance(study.settings, MaterialSettings):
        settings_text = MATERIAL_SETTINGS.format_record(study.settings)
    else:
        settings_text = SHAPE_SETTINGS.format_record(study.settings)
    arrays = (array.tobytes() for array in (mesh.nodes, mesh.cells, *mesh.groups.values()))
    return compute_work_key(case_text, settings_text, study.seed, list(mesh.groups), *arrays)
