"""The command line. Each command is a thin wrapper of the exported function of the same name."""

import os
import signal
import sys
from collections.abc import Callable

import typer

import insonify
from insonify.cli.commands import analysis, cluster, data, design, inference, registry, training
from insonify.core.env import OPENMP_SPIN_VARIABLES
from insonify.core.startup import configure_gc

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": data.run_demo,
    "problems": data.run_problems,
    "simulate": data.run_simulate,
    "generate": data.run_generate,
    "import": data.run_import,
    "train": training.run_train,
    "track": inference.run_track,
    "sample": inference.run_sample,
    "measure": analysis.run_measure,
    "fit-errors": analysis.run_fit_errors,
    "invert": inference.run_invert,
    "evaluate": training.run_evaluate,
    "tune": training.run_tune,
    "serve": inference.run_serve,
    "alias": registry.run_alias,
    "models": registry.run_models,
    "ui": registry.run_ui,
    "design": design.run_design,
    "status": cluster.run_status,
    "stop": cluster.run_stop,
    "check": cluster.run_check,
    "head": cluster.run_head,
    "join": cluster.run_join,
    "nodes": cluster.run_nodes,
}
"""In the order of `--help`. A function's docstring is its command's help text."""


def _build_app() -> typer.Typer:
    typer_app = typer.Typer(
        help="Calibrated posteriors for inverse problems: simulate, train, then sample.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, function in COMMANDS.items():
        typer_app.command(name)(function)
    return typer_app


app = _build_app()


def main() -> None:
    """Run the command in `sys.argv`. An expected error exits with a one-line message."""
    configure_gc()
    for name, value in OPENMP_SPIN_VARIABLES.items():
        os.environ.setdefault(name, value)
    _install_signal_handlers()
    try:
        app(prog_name="insonify")
    except (insonify.InsonifyError, OSError) as error:
        sys.exit(_format_error(error))
    finally:
        # A SIGTERM during interpreter shutdown would give a finished command a nonzero exit code.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _install_signal_handlers() -> None:
    # Slurm, Kubernetes and Ray Jobs stop a process with SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup, SIGHUP stays ignored.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _handle_hangup)


def _handle_hangup(*_: object) -> None:
    """Discard output and stop as for Ctrl-C. A write to the closed terminal would abort saving."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt


def _format_error(error: Exception) -> str:
    from insonify.core.failure_log import NOTE_PREFIX, get_log_path

    message = " ".join(str(error).splitlines())
    if isinstance(error, OSError) and error.filename:
        message = f"{error.strerror}: {error.filename}."
    log_path = get_log_path(error)
    return f"Error: {message} {NOTE_PREFIX}{log_path}" if log_path else f"Error: {message}"
