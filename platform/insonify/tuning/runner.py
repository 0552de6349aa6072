"""One run of `tune`: the trials, then the confirmation of the best ones."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np

from insonify.cluster import resources
from insonify.cluster.connection import ray
from insonify.core.logs import get_logger
from insonify.core.progress import show_progress
from insonify.evaluation.cases import CaseSource
from insonify.inference.model import Model
from insonify.tracking import runs as tracking
from insonify.training.driver import run_training
from insonify.tuning.result import DEFAULT_SAMPLER_SEARCH, Confirmation, SettingValue, TrialResult
from insonify.tuning.scheduler import SubmitRung, run_trials
from insonify.tuning.search_spaces import CURRENT_ORIGIN, build_sampler_space, build_training_space
from insonify.tuning.selection import confirm_candidate, select_best_trial
from insonify.tuning.settings import TuningSettings
from insonify.tuning.study import Study
from insonify.tuning.worker import start_scoring_actors
from insonify_sims.problem import Stream
from insonify_training.data.dataset import Dataset
from insonify_training.metrics.tuning_objective import Cases, Scores
from insonify_training.model import ScoreModel
from insonify_training.seeding import derive_seed
from insonify_training.serialization.records import BUDGET, decode_training_settings
from insonify_training.settings import Sampler, SamplerSettings, TrainingSettings

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

logger = get_logger(__name__)

SAMPLERS: tuple[Sampler, ...] = get_args(Sampler.__value__)


@dataclass
class SearchResult:
    """The fields of a `Tuning` that are known before the tuned model is registered."""

    study_names: list[str]
    trials: list[TrialResult] = field(default_factory=list)
    winners: list[TrialResult] = field(default_factory=list)
    confirmations: list[Confirmation] = field(default_factory=list)
    changes: dict[str, tuple[SettingValue, SettingValue]] = field(default_factory=dict)
    tuned_model: ScoreModel | None = None
    """None unless a candidate was confirmed as better."""


class _Configuration(NamedTuple):
    model: ScoreModel
    sampler: SamplerSettings


@dataclass(frozen=True)
class Tuner:
    model: Model
    case_source: CaseSource
    registry_name: str
    settings: TuningSettings
    total_trials: int
    """Over all studies, including the trials of earlier runs."""
    max_actors: int
    seed: int
    journal_path: Path
    run: tracking.Run

    def tune_samplers(self, samplers: Sequence[Sampler]) -> SearchResult:
        """Run one study per sampler, and confirm the best trials that change a setting."""
        core = self.model.core
        model_ref = ray.put(core)
        studies = []
        for sampler in samplers:
            space = build_sampler_space(core, sampler, self.settings.max_evaluations)
            studies.append(Study(self.journal_path, space, self.seed))

        def submit_rung(actor: ActorHandle, settings: SamplerSettings, rung: int) -> ObjectRef:
            return actor.score_sampler.remote(model_ref, settings)

        self._run_remaining_trials(studies, submit_rung)
        result = SearchResult(study_names=list(samplers))
        candidates = []
        for study in studies:
            trials = study.list_results()
            result.trials += trials
            if best_trial := select_best_trial(trials, self.settings.price):
                result.winners.append(best_trial)
                candidate = study.space.build_settings(best_trial.parameters)
                if candidate != replace(core.sampler, sampler=candidate.sampler):
                    candidates.append(candidate)
        other_samplers = [sampler for sampler in samplers if sampler != core.sampler.sampler]
        if core.sampler.sampler not in SAMPLERS:
            # The log score chose this default, and sees more than the objective of tuning.
            other_samplers = []
        if not candidates and not other_samplers:
            return result

        tuned, result.confirmations = self._confirm_samplers(candidates, other_samplers)
        if tuned != core.sampler:
            training_record = core.training | {"tuned_from": self.model.label}
            result.changes = _find_changes(asdict(core.sampler), asdict(tuned))
            result.tuned_model = replace(core, sampler=tuned, training=training_record)
        return result

    def tune_training(self, dataset: Dataset) -> SearchResult:
        """Run short training trials, then retrain with the best settings and confirm the model."""
        core = self.model.core
        current_settings = decode_training_settings(core.training["settings"])
        memory_bytes = resources.compute_data_memory(
            self.max_actors, resources.get_device_resource()
        )
        self.run.log_dataset(dataset, "training")
        space = build_training_space(core, current_settings)
        study = Study(self.journal_path, space, self.seed)
        budget = self.settings.trial_budget

        def submit_rung(actor: ActorHandle, settings: TrainingSettings, rung: int) -> ObjectRef:
            is_new_trial = rung == 0
            return actor.train_and_score.remote(
                dataset,
                memory_bytes,
                settings,
                budget,
                space.rungs[rung],
                is_new_trial,
                core.encoder,
            )

        self._run_remaining_trials([study], submit_rung)
        result = SearchResult(study_names=[space.name], trials=study.list_results())
        best_trial = select_best_trial(result.trials, price=0)
        if best_trial is None:
            return result
        result.winners.append(best_trial)
        current_parameters = space.initial_trials[CURRENT_ORIGIN]
        if best_trial.parameters == current_parameters:
            return result

        logger.info(f"Training the best trial's settings for as long as {self.model.label} had.")
        full_budget = BUDGET.decode(core.training["budget"])
        best_settings = space.build_settings(best_trial.parameters)
        with run_training(
            dataset,
            self.registry_name,
            full_budget,
            best_settings,
            encoder=core.encoder,
            allow_continuation=False,
        ) as training:
            candidate = training.model
            candidate.network.cpu()
            candidate_scores, current_scores = self._score_on_confirmation_cases(
                [_Configuration(candidate, candidate.sampler), _Configuration(core, core.sampler)]
            )
        # An evaluation of a wider network costs more, so the counts are not comparable.
        confirmation = confirm_candidate(
            space.name, candidate_scores, current_scores, self.settings, ignore_cost=True
        )
        result.confirmations.append(confirmation)
        if confirmation.better:
            result.changes = _find_changes(current_parameters, best_trial.parameters)
            result.tuned_model = candidate
        return result

    def _confirm_samplers(
        self, candidates: list[SamplerSettings], other_samplers: list[Sampler]
    ) -> tuple[SamplerSettings, list[Confirmation]]:
        """Apply each candidate that is better, then make the best sampler the default."""
        core = self.model.core
        baselines = [replace(core.sampler, sampler=sampler) for sampler in SAMPLERS]
        all_scores = self._score_on_confirmation_cases(
            [_Configuration(core, settings) for settings in baselines + candidates]
        )
        best_scores: dict[str, Scores] = dict(zip(SAMPLERS, all_scores, strict=False))
        tuned = core.sampler
        confirmations = []
        for candidate, scores in zip(candidates, all_scores[len(baselines) :], strict=True):
            sampler = candidate.sampler
            confirmation = confirm_candidate(sampler, scores, best_scores[sampler], self.settings)
            confirmations.append(confirmation)
            if confirmation.better:
                tuned = _merge_sampler_fields(tuned, candidate)
                best_scores[sampler] = scores
        for sampler in other_samplers:
            default_scores = best_scores[tuned.sampler]
            confirmation = confirm_candidate(
                DEFAULT_SAMPLER_SEARCH, best_scores[sampler], default_scores, self.settings
            )
            if confirmation.better:
                confirmations.append(confirmation)
                tuned = replace(tuned, sampler=sampler)
        return tuned, confirmations

    def _run_remaining_trials[S: (SamplerSettings, TrainingSettings)](
        self, studies: Sequence[Study[S]], submit_rung: SubmitRung[S]
    ) -> None:
        finished_count = sum(len(study.list_results()) for study in studies)
        if finished_count:
            logger.info(f"Resuming a study that has {finished_count} trials.")
        if finished_count >= self.total_trials:
            return
        cases = self._draw_cases(Stream.TUNE, self.settings.cases, self.seed)
        actor_count = min(self.max_actors, self.total_trials - finished_count)
        with start_scoring_actors(actor_count, cases, self.settings.samples, self.seed) as actors:
            try:
                run_trials(studies, self.total_trials, actors, submit_rung, self.run)
            except KeyboardInterrupt:
                logger.info("Finished trials are kept; the same command resumes the study.")
                raise

    def _score_on_confirmation_cases(self, configurations: list[_Configuration]) -> list[Scores]:
        def submit_configuration(actor: ActorHandle, configuration: _Configuration) -> ObjectRef:
            return actor.score_sampler.remote(configuration.model, configuration.sampler)

        # An extended study gets new cases. Reusing the last ones would bias the confirmation.
        seed = derive_seed(self.seed, self.total_trials) // 2
        cases = self._draw_cases(Stream.CONFIRM, self.settings.confirmation_cases, seed)
        actor_count = min(self.max_actors, len(configurations))
        all_scores = []
        with (
            start_scoring_actors(actor_count, cases, self.settings.samples, seed) as actors,
            show_progress("Confirming", len(configurations)) as update,
        ):
            for scores in ray.util.ActorPool(actors).map(submit_configuration, configurations):
                all_scores.append(scores)
                update(advance=1)
        return all_scores

    def _draw_cases(self, stream: Stream, count: int, seed: int) -> Cases:
        description = self.model.description
        cases = self.case_source.draw_cases(description.noise, stream, seed, count)
        return Cases(
            x=np.stack([case.x for case in cases]),
            y=np.stack([description.crop_to_view(case.y[None])[0] for case in cases]),
        )


def _merge_sampler_fields(settings: SamplerSettings, candidate: SamplerSettings) -> SamplerSettings:
    """Copy the fields of `candidate`'s sampler, such as all `ode_*`, into `settings`."""
    prefix = f"{candidate.sampler}_"
    changes = {name: value for name, value in asdict(candidate).items() if name.startswith(prefix)}
    return replace(settings, **changes)


def _find_changes(
    old_values: Mapping[str, SettingValue], new_values: Mapping[str, SettingValue]
) -> dict[str, tuple[SettingValue, SettingValue]]:
    return {
        name: (old_values[name], value)
        for name, value in new_values.items()
        if value != old_values[name]
    }
