"""The figures of a design report."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from insonify.plotting.axes import create_figure
from insonify.structural_design.mesh_view import MeshView
from insonify.structural_design.result import DesignResult
from insonify_sims.design.fe_model import FiniteElementModel

HIGHLIGHT_COLOR = "#d62728"


def create_figures(result: DesignResult, model: FiniteElementModel) -> dict[str, Figure]:
    """Return the figures by file stem, in the report's order."""
    plot_design = _plot_layout if model.control_mask.any() else _plot_shape
    figures = {"design": plot_design(result, model), "fields": _plot_fields(result, model)}
    if result.after.response is not None:
        figures["response"] = _plot_response(result)
    figures["trials"] = _plot_trials(result)
    return figures


def _plot_layout(result: DesignResult, model: FiniteElementModel) -> Figure:
    nodes, stiffness = result.after.nodes, result.after.stiffness
    extents = np.ptp(nodes[model.mesh.get_node_mask(model.control_mask)], axis=0)
    view = MeshView(model, model.control_mask, view_axis=int(extents.argmin()))
    figure, ((ax,),) = view.create_subplots(1, 1, panel_width=8)
    view.draw_background(ax, nodes, model.solid_mask)
    vmin = np.nanmin(stiffness).clip(max=0.9)
    image = view.draw_field(
        ax, nodes, model.control_mask, stiffness, cmap="viridis", vmin=vmin, vmax=1
    )
    if image:
        figure.colorbar(image, label="share of stiffness", shrink=0.8)
    title_suffix = view.title_suffix or ", and the objective's region in red"
    ax.set_title(f"The layout{title_suffix}")
    view.draw_outline(ax, nodes, model.objective_mask, HIGHLIGHT_COLOR)
    return figure


def _plot_shape(result: DesignResult, model: FiniteElementModel) -> Figure:
    nodes = result.after.nodes
    view = MeshView(model, model.solid_mask)
    figure, ((ax,),) = view.create_subplots(1, 1, panel_width=8)
    view.draw_background(ax, nodes, ~model.pml_mask)
    ax.triplot(*nodes.T, model.mesh.cell_vertices[model.solid_mask], color="white", lw=0.3)
    view.draw_outline(ax, result.before.nodes, model.solid_mask, "black", linestyles="dotted")
    view.draw_outline(ax, nodes, model.solid_mask, "black")
    ax.set_title("The shape, and the original dotted")
    view.draw_outline(ax, nodes, model.objective_mask, HIGHLIGHT_COLOR)
    return figure


def _plot_fields(result: DesignResult, model: FiniteElementModel) -> Figure:
    """Plot a row of amplitudes for each field, before and after, on a shared log scale."""
    has_region = model.objective_mask.any()
    view = MeshView(model, model.objective_mask if has_region else model.solid_mask)
    columns = (result.before, result.after)
    displacements = np.linalg.norm([fields.displacement for fields in columns], axis=2)
    rows = [("displacement (m)", model.solid_mask, displacements)]
    if model.fluid_mask.any():
        pressures = np.abs([fields.pressure for fields in columns])
        rows.append(("pressure (Pa)", model.fluid_mask, pressures))

    figure, grid = view.create_subplots(len(rows), len(columns), panel_width=5.5)
    for axes, (label, cell_mask, amplitudes) in zip(grid, rows, strict=True):
        vmax = np.nanmax(amplitudes)
        vmin = max(np.nanquantile(amplitudes, 0.02), vmax / 1e4)
        norm = LogNorm(vmin, vmax)
        for ax, fields, values in zip(axes, columns, amplitudes, strict=True):
            image = view.draw_field(
                ax, fields.nodes, cell_mask, values.clip(vmin), cmap="cividis", norm=norm
            )
            # Freeze the limits, so that the outlines do not extend them.
            ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
            view.draw_outline(ax, fields.nodes, model.solid_mask, "grey")
            view.draw_outline(ax, fields.nodes, model.objective_mask, HIGHLIGHT_COLOR)
        if image:
            figure.colorbar(image, ax=list(axes), label=label, shrink=0.8)
    grid[0, 0].set_title("Before")
    grid[0, 1].set_title("After")
    title = f"Amplitudes{view.title_suffix}"
    if has_region:
        title += ", with the objective's region in red"
    figure.suptitle(title)
    return figure


def _plot_response(result: DesignResult) -> Figure:
    figure = create_figure((11, 4), layout="constrained")
    overview_ax, zoom_ax = figure.subplots(1, 2)
    center = result.study.case.omega / math.tau
    lower, upper = result.frequency_range or (center, center)
    _draw_response(overview_ax, result)
    _draw_response(zoom_ax, result, max_offset=3 * max(upper - lower, 1e-5 * center))
    overview_ax.set(ylabel="objective", title="Nearby frequencies")
    overview_ax.legend()
    zoom_ax.set_title("Close up")
    return figure


def _draw_response(ax: Axes, result: DesignResult, max_offset: float | None = None) -> None:
    """Draw both responses, optionally only within `max_offset` Hz of the case's frequency."""
    center = result.study.case.omega / math.tau
    for label, response in (("before", result.before.response), ("after", result.after.response)):
        assert response is not None
        frequencies = response.omega / math.tau
        values = response.objective
        if max_offset is not None:
            in_range = abs(frequencies - center) <= min(max_offset, np.ptp(frequencies) / 5)
            frequencies, values = frequencies[in_range], values[in_range]
        ax.semilogy(frequencies, values, label=label, lw=1.2)
    ax.axvline(center, color="black", lw=0.6)
    x_limits = ax.get_xlim()
    band = result.study.settings.band
    ax.axvspan(center * (1 - band), center * (1 + band), color="grey", alpha=0.15)
    # An undamped resonance peak is unbounded.
    y_max = min(ax.get_ylim()[1], 1e4 * result.initial)
    ax.set(xlabel="frequency (Hz)", xlim=x_limits, ylim=(None, y_max))
    ax.ticklabel_format(axis="x", useOffset=False)


def _plot_trials(result: DesignResult) -> Figure:
    figure = create_figure((11, 4), layout="constrained")
    history_ax, sweep_ax = figure.subplots(1, 2)
    _draw_histories(history_ax, result)
    _draw_sweep(sweep_ax, result)
    return figure


def _draw_histories(ax: Axes, result: DesignResult) -> None:
    # The selected trial is drawn last, on top.
    for trial_result in sorted(result.trials, key=lambda trial: trial is result.selected):
        is_selected = trial_result is result.selected
        color = HIGHLIGHT_COLOR if is_selected else "grey"
        degrees, values = np.array(trial_result.history).T
        ax.semilogy(values, color=color, lw=1.5 if is_selected else 0.6)
        refinement_steps = 1 + np.flatnonzero(np.diff(degrees))
        ax.plot(refinement_steps, values[refinement_steps], "o", ms=4, color=color)
    ax.set(xlabel="iteration", ylabel="objective", title="Each dot is a solve on finer elements")


def _draw_sweep(ax: Axes, result: DesignResult) -> None:
    """Draw the verified objective against the hyperparameters, weakest regularization first."""
    settings = result.study.settings
    grid = settings.list_hyperparameters()[::-1]
    for start in range(settings.starts):
        values = [
            trial_result.verified
            for trial_result in reversed(result.trials)
            if trial_result.trial.start == start
        ]
        ax.semilogy(values, "o-", lw=0.6, label=f"start {start}")
    unconverged = [trial_result for trial_result in result.trials if not trial_result.holds]
    for marked_results, marker in ((unconverged, "x"), ([result.selected], "o")):
        positions = [grid.index(marked.trial.hyperparameters) for marked in marked_results]
        values = [marked.verified for marked in marked_results]
        ax.plot(positions, values, marker, ms=13, mfc="none", color=HIGHLIGHT_COLOR)
    labels = ["\n".join(f"{value:g}" for value in point.values()) for point in grid]
    ax.set_xticks(range(len(grid)), labels)
    ax.set(
        xlabel=" and ".join(grid[0]).replace("_", " "),
        ylabel="verified objective",
        title="The pick is ringed; crosses do not hold",
    )
    if settings.starts <= 10:
        ax.legend(fontsize=8)
