"""Scheduling of trials on Ray actors. Each trial is a child run in MLflow.

`insonify.cluster.tasks` maps stateless tasks over items that are known in advance. Here a trial's
parameters depend on earlier results, and a trial stays on the actor that holds its trainer.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from optuna.trial import TrialState

from insonify.cluster.connection import ray
from insonify.core.progress import show_progress
from insonify.tracking import runs as tracking
from insonify.tuning.study import Study
from insonify_sims.problem import InsonifyError, summarize_error
from insonify_training.metrics.tuning_objective import Scores
from insonify_training.settings import SamplerSettings, TrainingSettings

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

type SubmitRung[S] = Callable[[ActorHandle, S, int], ObjectRef]
"""Takes an actor, a trial's settings and a rung's index. Returns a reference to the `Scores`."""


class _RunningTrial[S: (SamplerSettings, TrainingSettings)]:
    """An Optuna trial with its actor and its MLflow run."""

    def __init__(self, study: Study[S], actor: ActorHandle, parent_run: tracking.Run) -> None:
        self.actor = actor
        self.is_finished = False
        self._study: Study[S] = study
        self._trial = study.start_trial()
        self._settings: S = study.space.build_settings(self._trial.params)
        self._rung_scores: list[float] = []
        self._run = parent_run.start_child(f"{study.space.name} trial {self._trial.number}")
        self._run.log_settings(asdict(self._settings))

    def submit_next_rung(self, submit_rung: SubmitRung[S]) -> ObjectRef:
        return submit_rung(self.actor, self._settings, len(self._rung_scores))

    def record_scores(self, scores: Scores) -> None:
        """Record a rung's scores, and finish the trial if it is complete or pruned."""
        rung = len(self._rung_scores)
        self._rung_scores.append(scores.value)
        attributes = {"evaluations": scores.evaluation_count, "coverage": scores.coverage}
        for name, value in attributes.items():
            self._trial.set_user_attr(name, value)
        self._run.log_metrics((rung, attributes | {"score": scores.value}))
        if self._study.uses_pruning:
            self._trial.report(scores.value, rung)
        is_initial_trial = bool(self._trial.user_attrs["origin"])
        if len(self._rung_scores) == len(self._study.space.rungs):
            self._finish(TrialState.COMPLETE)
        elif self._trial.should_prune() and not is_initial_trial:
            self._finish(TrialState.PRUNED)

    def record_failure(self, error: InsonifyError) -> None:
        self._run.log_tags({"error": summarize_error(error)})
        self._finish(TrialState.FAIL)

    def _finish(self, state: TrialState) -> None:
        self.is_finished = True
        self._study.finish_trial(self._trial, state, self._rung_scores)
        origin = self._trial.user_attrs["origin"]
        self._run.log_tags({"state": state.name.lower(), "origin": origin})
        self._run.end("FAILED" if state == TrialState.FAIL else "FINISHED")


def run_trials[S: (SamplerSettings, TrainingSettings)](
    studies: Sequence[Study[S]],
    total_trials: int,
    actors: Sequence[ActorHandle],
    submit_rung: SubmitRung[S],
    parent_run: tracking.Run,
) -> None:
    """Run trials until the studies have `total_trials`, in proportion to their parameter counts."""
    trial_counts = {study: len(study.list_results()) for study in studies}
    finished_count = sum(trial_counts.values())
    idle_actors = list(actors)
    running_trials: dict[ObjectRef, _RunningTrial[S]] = {}

    def count_trials_per_parameter(study: Study[S]) -> float:
        return trial_counts[study] / len(study.space.distributions)

    try:
        with show_progress("Tuning", max(total_trials, finished_count), finished_count) as update:
            while True:
                while idle_actors and sum(trial_counts.values()) < total_trials:
                    study = min(studies, key=count_trials_per_parameter)
                    trial_counts[study] += 1
                    trial = _RunningTrial(study, idle_actors.pop(), parent_run)
                    running_trials[trial.submit_next_rung(submit_rung)] = trial
                if not running_trials:
                    return
                (scores_ref,), _ = ray.wait(list(running_trials))
                trial = running_trials.pop(scores_ref)
                try:
                    trial.record_scores(ray.get(scores_ref))
                    if not trial.is_finished:
                        running_trials[trial.submit_next_rung(submit_rung)] = trial
                        continue
                except InsonifyError as error:
                    # Settings that diverge fail their trial, not the search.
                    trial.record_failure(error)
                idle_actors.append(trial.actor)
                update(advance=1)
    finally:
        for study in studies:
            study.fail_running_trials()
        parent_run.end_children()
