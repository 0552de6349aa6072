"""Run the code blocks of the manual with reduced workloads, and check its links and settings."""

import dataclasses
import inspect
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import tifffile

import insonify
from insonify import cli
from insonify.cli.submit import parse_command
from insonify.core.config import read_settings, validate_settings
from insonify.core.network import find_free_port
from insonify.datasets.ingestion.settings import ImportSettings
from insonify.evaluation.settings import EvaluationSettings
from insonify.operations import demo_pipeline
from insonify.serving import api as serving
from insonify.serving.settings import ServiceSettings
from insonify.tuning.settings import TuningSettings
from insonify_sims import problems
from insonify_sims.design.settings import MaterialSettings, ShapeSettings
from insonify_training.presets import METHOD_DEFAULTS
from insonify_training.settings import SamplerSettings, TrainingSettings
from speckle import Scanner

ROOT = Path(__file__).parents[2]
PAGE_PATHS = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PARSE_ONLY_PAGES = {"benchmarks", "cluster", "development", "install", "thesis"}
"""Their commands need other machines, a package index or days on a GPU."""
DEPENDENT_PAGES = [["elastography", "files"], ["commands", "training", "scattering", "serving"]]
"""In each sequence, a page uses the outputs of the preceding pages."""
INDEPENDENT_PAGES = [
    name
    for name in PAGE_PATHS
    if name not in {"README", *PARSE_ONLY_PAGES, *chain(*DEPENDENT_PAGES)}
]
PAGE_SEQUENCES = DEPENDENT_PAGES + [[name] for name in INDEPENDENT_PAGES]
"""Each sequence starts from the outputs of the README."""
SKIPPED_COMMANDS = re.compile(r"\./run (test|ui)\b|0\.0\.0\.0|INSONIFY_TOKEN")
"""The test suite, the UI server that the privacy tests cover, and publicly bound servers."""
FRAGMENT_PREFIXES = ("prior = ", "def forward")
"""Python blocks that start with these omit their imports."""

REDUCED_FUNCTIONS = (
    "demo", "simulate", "generate", "train", "sample", "invert", "evaluate", "tune", "design",
    "fit_errors",
)  # fmt: skip
MAX_ROWS = {"scattering": 64, "spheroid": 64}
DEFAULT_PIXELS = {"inclusion": 20, "scattering": 16, "spheroid": 64}
PRESET_OVERRIDES = {"thesis": {"width": 4, "batch_size": 2}, "paper": {"members": 2, "rank": 16}}
EVALUATION_OVERRIDES = {"cases": 20, "samples": 10, "reference_cases": 1, "reference_samples": 10}
TUNING_OVERRIDES = {"cases": 20, "samples": 4, "confirmation_cases": 20, "trial_steps": 4}
DESIGN_OVERRIDES = {"starts": 1, "iterations": 1, "degree": 1, "tolerance": 0.99}


def extract_code_blocks(page_name, *languages):
    """Return (language, code) for each fenced block in one of `languages`."""
    text = PAGE_PATHS[page_name].read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if language in languages]


def split_shell_commands(code):
    """Yield each command, joining lines that an open quote or a backslash continues."""
    pending = ""
    for line in code.splitlines():
        if line.endswith("\\"):
            pending += line.removesuffix("\\")
            continue
        pending += line + "\n"
        try:
            tokens = shlex.split(pending, comments=True)
        except ValueError:  # A quote is still open.
            continue
        if tokens:
            yield pending.strip()
            pending = ""


def reduce_workload(function_name, arguments):
    """Modify the arguments of a call to `insonify.<function_name>` in place."""
    settings = dict(arguments.get("settings") or {})
    if arguments.get("problem") in DEFAULT_PIXELS:
        settings = {"pixels": DEFAULT_PIXELS[arguments["problem"]]} | settings
    match function_name:
        case "demo":
            arguments |= {"n": 200, "minutes": 0.02}
        case "generate":
            arguments["n"] = min(arguments["n"], MAX_ROWS.get(arguments["problem"], 200))
            if "refinement" in settings:
                settings["refinement"] = 2
        case "train":
            arguments |= {"minutes": None, "steps": 3}
            settings |= {"batch_size": 8} | PRESET_OVERRIDES.get(arguments.get("preset"), {})
        case "sample":
            arguments["n"] = 4
        case "evaluate":
            settings |= EVALUATION_OVERRIDES
        case "tune":
            arguments["trials"] = 2
            if arguments.get("what", "sampling") == "sampling":
                arguments["sampler"] = arguments.get("sampler") or "ode"
            settings |= TUNING_OVERRIDES
        case "design":
            arguments["workers"] = 1
            settings |= DESIGN_OVERRIDES
    if settings:
        arguments["settings"] = settings


def wrap_with_reduced_workload(function_name):
    function = getattr(insonify, function_name)

    def wrapper(*args, **kwargs):
        arguments = dict(inspect.signature(function).bind_partial(*args).arguments) | kwargs
        reduce_workload(function_name, arguments)
        return function(**arguments)

    return wrapper


def patch_workloads(monkeypatch):
    for name in REDUCED_FUNCTIONS:
        monkeypatch.setattr(insonify, name, wrap_with_reduced_workload(name))
    monkeypatch.setattr(demo_pipeline, "EVALUATION_SETTINGS", EVALUATION_OVERRIDES)
    monkeypatch.setattr(demo_pipeline, "generate", insonify.generate)


class PageRunner:
    """Runs pages in the working directory, with one Python namespace for all of their blocks."""

    def __init__(self, monkeypatch):
        self._port = str(find_free_port("127.0.0.1", 0))
        self._service = None
        self._namespace = {}

        # A service runs in the background until the next `serve` or the end of the page.
        def keep_running(service):
            self._service = service

        monkeypatch.setattr(serving.Service, "wait", keep_running)
        monkeypatch.setattr(serving.Service, "__exit__", lambda *_: None)

    def run_page(self, page_name):
        """TOML and JSON blocks are settings and parameters of the problem named `page_name`."""
        try:
            for language, code in extract_code_blocks(page_name, "sh", "python", "toml", "json"):
                code = code.replace(":8000", f":{self._port}")
                match language:
                    case "sh":
                        self._run_shell_block(code)
                    case "python":
                        self._run_python_block(code)
                    case "toml":
                        assert insonify.simulate(page_name, settings=tomllib.loads(code)).y.any()
                    case "json":
                        assert insonify.simulate(page_name, params=json.loads(code)).y.any()
        finally:
            self._stop_service()

    def _stop_service(self):
        if self._service:
            self._service.stop()
        self._service = None

    def _run_shell_block(self, code):
        for command in split_shell_commands(code):
            if SKIPPED_COMMANDS.search(command):
                continue
            program, *args = shlex.split(command, comments=True)
            if program != "./run" or args[0] == "exec":
                command = command.replace("./run exec", "")
                command = command.replace("curl", "curl --fail --noproxy '*'")
                subprocess.run(["bash", "-c", command], check=True, capture_output=True)
                continue
            if args[0] == "serve":
                self._stop_service()
                args += ["--port", self._port]
            exit_code = cli.app(args, standalone_mode=False)
            assert not exit_code, command

    def _run_python_block(self, code):
        if file_header := re.match(r"# (\w+\.py)\n", code):
            Path(file_header[1]).write_text(code)
        elif code.startswith(FRAGMENT_PREFIXES):
            self._namespace |= {"insonify": insonify, "np": np}
        exec(code, self._namespace)
        if code.startswith("def forward"):
            assert self._namespace["forward"](np.arange(3.0)).tolist() == [0, 1, 2]


def write_input_files(page_name):
    """Create the files that a page assumes the user has."""
    rng = np.random.default_rng(0)
    # Some pages overwrite the README's case.npz.
    insonify.simulate("inclusion", seed=1, out="case.npz")
    match page_name:
        case "README":
            shutil.copytree(ROOT / "examples", "examples")
            scipy.io.savemat("pairs.mat", {"x": rng.random((100, 7)), "y": rng.random((100, 9))})
        case "own-data":
            shutil.rmtree("data/pairs")
        case "files":
            y = insonify.simulate("elastography", settings={"rows": 160, "columns": 160}).y
            scipy.io.savemat("scan.mat", {"uz": 1e3 * y, "good": np.ones(y.shape, bool)})
        case "own-simulator":
            scipy.io.savemat("phantoms.mat", {"E": rng.random((40, 40, 16))})
            Path("deck.inp").touch()
            Path("solver").write_text("#!/bin/sh\ncp x.txt y.txt\n")
            Path("solver").chmod(0o700)
        case "ultrasound":
            frames = Scanner((2048, 384)).simulate_frames(lambda depth, x: (-0.005 * depth, 0))
            for name, frame in zip(("before", "after"), frames.real, strict=True):
                scipy.io.savemat(f"{name}.mat", {"rf": frame})
        case "spheroid":
            fine_phase = insonify.simulate("spheroid", settings={"pixels": 320}).y
            phase = fine_phase[:, np.arange(0, 320, 1.5).astype(int)]
            tifffile.imwrite("phase.tif", phase)
            before = np.exp(2j * np.pi * rng.random(phase.shape))
            scans = {"before": before, "after": before * np.exp(1j * phase), "good": phase < 4}
            scipy.io.savemat("scans.mat", scans)


def run_pages(directory, page_names):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("INSONIFY_HOME", str(directory / "insonify-work"))
        patch_workloads(monkeypatch)
        runner = PageRunner(monkeypatch)
        for page_name in page_names:
            write_input_files(page_name)
            runner.run_page(page_name)


@pytest.fixture(scope="module")
def readme_directory(tmp_path_factory):
    """The outputs of the README's commands, run with real Ray workers."""
    directory = tmp_path_factory.mktemp("readme")
    run_pages(directory, ["README"])
    return directory


@pytest.mark.slow
def test_readme_commands_write_their_outputs(readme_directory):
    assert np.load(readme_directory / "posterior.npz")["samples"].shape == (4, 20, 20)
    assert list(readme_directory.glob("insonify-work/reports/tune-*/report.html"))
    assert (readme_directory / "lining/report.html").exists()


def test_demo_writes_report(command, monkeypatch, tmp_path):
    patch_workloads(monkeypatch)
    result = json.loads(command("demo -o report --json"))
    assert result["sampler"] == "ald"
    assert result["reference"] == "monte-carlo"
    assert (tmp_path / "report/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("page_names", PAGE_SEQUENCES, ids="+".join)
def test_page_examples_run(readme_directory, tmp_path, page_names):
    shutil.copytree(readme_directory, tmp_path, dirs_exist_ok=True)
    run_pages(tmp_path, page_names)


@pytest.mark.parametrize("page_name", PAGE_PATHS)
def test_page_commands_and_settings_parse(page_name):
    settings_classes = {"train": TrainingSettings, "evaluate": EvaluationSettings}
    for _, code in extract_code_blocks(page_name, "sh"):
        for command in split_shell_commands(code):
            match = re.search(r"(?:\./run|slurm\.sh|^insonify) (?!test|exec|--help)(.*)", command)
            if not match:
                continue
            args = shlex.split(match[1], comments=True)
            options = parse_command(args)
            if args[0] in settings_classes:
                values = read_settings(None, options["assignments"])
                defaults = METHOD_DEFAULTS.get(values.get("method"), {})
                assert validate_settings(settings_classes[args[0]], defaults | values)


@pytest.mark.parametrize("page_name", PAGE_PATHS)
def test_page_links_resolve(page_name):
    page_path = PAGE_PATHS[page_name]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors


@pytest.mark.parametrize(
    ("page_name", "settings_class"),
    [
        *(
            (name, problems.import_problem_module(name).Settings)
            for name in problems.list_problem_names()
        ),
        ("own-data", ImportSettings),
        ("training", TrainingSettings),
        ("sampling", SamplerSettings),
        ("evaluation", EvaluationSettings),
        ("tuning", TuningSettings),
        ("serving", ServiceSettings),
        ("design", MaterialSettings),
        ("design", ShapeSettings),
    ],
)
def test_every_setting_is_documented(page_name, settings_class):
    text = PAGE_PATHS[page_name].read_text()
    if page_name == "training":
        text += PAGE_PATHS["bubbles"].read_text()
    setting_names = [field.name for field in dataclasses.fields(settings_class)]
    assert [name for name in setting_names if f"`{name}`" not in text] == []
