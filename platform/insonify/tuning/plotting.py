"""The figure of a search's trials."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from insonify.plotting.axes import set_log_x_axis
from insonify.tuning.result import TrialResult, Tuning
from insonify.tuning.search_spaces import (
    CURRENT_ORIGIN,
    THESIS_ORIGIN,
    TRAINING_RUNGS,
    TRAINING_STUDY,
)
from insonify.tuning.selection import find_pareto_front


def plot_trials(result: Tuning, study_names: Sequence[str]) -> Figure:
    """Plot each sampler's trials and Pareto front, or the training trials' learning curves."""
    figure = Figure((9, 5.5), layout="constrained")
    axes = figure.subplots()
    scored_trials = [trial for trial in result.trials if trial.scores]
    for index, name in enumerate(study_names):
        trials = [trial for trial in scored_trials if trial.search == name]
        if name == TRAINING_STUDY:
            _plot_learning_curves(axes, trials, result.winners, color=f"C{index}")
        else:
            _plot_pareto_front(axes, name, trials, result.winners, color=f"C{index}")
            _limit_score_axis(axes, scored_trials)
    axes.set(title=result.title, ylabel="score over the prior's (lower is better)")
    legend_handles, _ = axes.get_legend_handles_labels()
    if legend_handles:
        axes.legend()
    return figure


def _plot_pareto_front(
    axes: Axes, sampler: str, trials: list[TrialResult], winners: list[TrialResult], color: str
) -> None:
    axes.plot(*_get_coordinates(trials), "o", color=color, alpha=0.35)
    axes.plot(
        *_get_coordinates(find_pareto_front(trials)),
        "o-",
        color=color,
        drawstyle="steps-post",
        label=f"{sampler.upper()} front",
    )
    for trial in trials:
        _annotate_trial(axes, trial, trial in winners, color)
    axes.set_xlabel("network evaluations per sample")
    set_log_x_axis(axes)


def _get_coordinates(trials: list[TrialResult]) -> tuple[list[int], list[float]]:
    """Return the scored trials' numbers of evaluations and their final scores."""
    return [trial.evaluations or 0 for trial in trials], [trial.scores[-1] for trial in trials]


def _annotate_trial(axes: Axes, trial: TrialResult, is_winner: bool, color: str) -> None:
    """Circle and label the trial if it is the winner, the current settings or the thesis's."""
    labels = []
    if trial.origin in (CURRENT_ORIGIN, THESIS_ORIGIN):
        labels.append(trial.origin)
    if is_winner:
        labels.append("winner")
    if not labels:
        return
    point = (trial.evaluations or 0, trial.scores[-1])
    axes.plot(*point, "o", markersize=12, fillstyle="none", color=color)
    offset = (0, -18 if is_winner else 10)
    axes.annotate(
        ", ".join(labels), point, offset, textcoords="offset points", ha="center", color=color
    )


def _limit_score_axis(axes: Axes, trials: list[TrialResult]) -> None:
    """Show the initial trials and scores within 15% of the best: outliers would compress them."""
    if not trials:
        return
    scores = [trial.scores[-1] for trial in trials]
    initial_scores = [trial.scores[-1] for trial in trials if trial.origin]
    low = min(scores)
    high = min(max(scores), max([1.15 * low, *initial_scores]))
    margin = 0.1 * (high - low) + 1e-3 * low
    axes.set_ylim(low - margin, high + margin)


def _plot_learning_curves(
    axes: Axes, trials: list[TrialResult], winners: list[TrialResult], color: str
) -> None:
    colors = {"winner": "C2", CURRENT_ORIGIN: "C1", "complete": color}
    labeled_categories = set()
    for trial in trials:
        category = "winner" if trial in winners else trial.origin or trial.state
        axes.plot(
            TRAINING_RUNGS[: len(trial.scores)],
            trial.scores,
            "o-",
            color=colors.get(category, "0.7"),
            label=None if category in labeled_categories else category,
        )
        labeled_categories.add(category)
    axes.set(yscale="log", xlabel="share of a trial's budget", xticks=TRAINING_RUNGS)
