"""Write tiny datasets and models with the installed insonify, and record what they give.

Usage: python write_fixtures.py OUTPUT_DIRECTORY. See README.md.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import insonify

BUILT_IN_SETTINGS = {
    "inclusion": {"pixels": 10},
    "elastography": {"rows": 8, "columns": 10},
    "scattering": {"pixels": 8, "frequencies": 3, "band": [1000, 2000], "sensors": 4},
    "spheroid": {"pixels": 32, "cell": 8.0, "compression": [0.4, 2.0]},
    "bubbles": {
        "radii": [2000, 3000],
        "radius_count": 48,
        "band": [1400, 2500],
        "frequency_count": 32,
    },
}
USER_PROBLEMS = ["scalars", "line", "channels", "two_valued", "blob", "spot", "echo"]
ENSEMBLE = {"method": "ada-lista", "members": 2, "layers": 2, "rank": 8}
NCSNV2 = {"network": "ncsnv2", "width": 2, "levels": 4}
# Each is a dataset, training settings, and the `missing` of its second model.
MODELS = {
    "scalar": ("scalars", {}, 0.3),
    "grid-wiener": ("elastography", {}, 0.3),
    "grid-two-valued": ("two_valued", {}, 0.3),
    "grid-line": ("line", {}, None),
    "grid-channels": ("channels", {}, None),
    "grid-imported": ("imported", {}, None),
    "latent-two-valued": ("spot", {}, 0.3),
    "latent-gaussian": ("blob", {}, 0.3),
    "array-two-valued": ("scattering", {"view": "back"}, 0.3),
    "array-gaussian": ("echo", {}, 0.3),
    "phase": ("spheroid", {}, 0.3),
    "spectrum": ("bubbles", {}, 1.0),
    "ensemble": ("bubbles", ENSEMBLE, 1.0),
    "ncsnv2": ("inclusion", NCSNV2, 0.3),
}
ROW_COUNT, STEP_COUNT, SAMPLE_COUNT = 70, 30, 3
TRAINING = {"width": 4, "batch_size": 8}


def write_datasets(output_directory):
    shutil.copy(Path(__file__).with_name("user_problems.py"), ".")
    for name in [*BUILT_IN_SETTINGS, *USER_PROBLEMS]:
        problem = name if name in BUILT_IN_SETTINGS else f"user_problems.py:{name}"
        stored_row_count = ROW_COUNT if name in ("inclusion", "scalars") else 2
        settings = BUILT_IN_SETTINGS.get(name)
        insonify.generate(problem, stored_row_count, name, settings=settings)
        shutil.copytree(name, output_directory / name)
        insonify.generate(problem, ROW_COUNT, name, settings=settings)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 6)).cumsum(axis=1)
    np.savez("pairs.npz", x=x, y=x[:, ::2] + 0.3 * rng.normal(size=(ROW_COUNT, 3)))
    insonify.import_pairs("pairs.npz", "imported", settings={"x_unit": "mm"})
    shutil.copytree("imported", output_directory / "imported")


def write_model(name, dataset_name, settings, output_directory):
    defaults = {"batch_size": 8} if "method" in settings else TRAINING
    model = insonify.train(dataset_name, name, steps=STEP_COUNT, settings=defaults | settings)
    model.save(output_directory / name)
    model = insonify.load(output_directory / name, "cpu")
    y = model.typical.example(0).numpy().copy()
    if model.description.missing:
        y[..., 1::8] = np.nan
    expected = {"y": y}
    for sampler in [None] if "method" in settings else ["ode", "ald"]:
        posterior = model.sample(y, SAMPLE_COUNT, 1, sampler=sampler, allow_atypical=True)
        expected[posterior.sampler] = posterior.samples
    expected["typicality"] = posterior.typicality
    np.savez_compressed(output_directory / f"{name}.npz", **expected)


def write_workspace(output_directory):
    """One registered model with an alias, and one interrupted run of another."""
    os.environ["INSONIFY_HOME"] = str(workspace := Path("workspace").absolute())
    insonify.train("scalars", "finished", steps=STEP_COUNT, settings=TRAINING)
    insonify.alias("finished", "production")
    options = [f"--set={key}={value}" for key, value in TRAINING.items()]
    command = ["insonify", "train", "scalars", "--name=interrupted", "--minutes=10", *options]
    with subprocess.Popen(command) as process:
        while not any(entry["rate"] for entry in insonify.status()):
            time.sleep(0.2)
        process.terminate()
    ignored = shutil.ignore_patterns(".*", "samples", "mlflow.db")
    shutil.copytree(workspace, output_directory, ignore=ignored)
    database = gzip.compress((workspace / "mlflow.db").read_bytes())
    (output_directory / "mlflow.db.gz").write_bytes(database)


def main():
    output_directory = Path(sys.argv[1]).absolute()
    write_datasets(output_directory / "datasets")
    digests = {
        path.name: insonify.Dataset.open(path).digest
        for path in sorted((output_directory / "datasets").iterdir())
    }
    (output_directory / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")
    for name, (dataset_name, settings, missing) in MODELS.items():
        variants = {name: 0.0} | ({f"{name}-missing": missing} if missing else {})
        for variant, fraction in variants.items():
            values = settings | {"missing": fraction}
            write_model(variant, dataset_name, values, output_directory / "models")
    write_workspace(output_directory / "workspace")


if __name__ == "__main__":
    main()
