"""A resumable Optuna study, stored in a journal file.

The trials' user attributes are "origin", "scores", "evaluations" and "coverage".
"""

from collections import deque
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from insonify.tuning.result import TrialResult
from insonify.tuning.search_spaces import SearchSpace
from insonify_training.seeding import derive_seed
from insonify_training.settings import SamplerSettings, TrainingSettings

RANDOM_TRIAL_COUNT = 8
TRIALS_BEFORE_PRUNING = 3


class Study[S: (SamplerSettings, TrainingSettings)]:
    """The study of one search space.

    A sampler's study minimizes both the score and the network evaluations. Training's minimizes
    only the score, since Optuna prunes only single-objective studies.
    """

    def __init__(self, journal_path: Path, space: SearchSpace[S], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.space: SearchSpace[S] = space
        self.uses_pruning = len(space.rungs) > 1
        objective_count = 1 if self.uses_pruning else 2
        self._study = optuna.create_study(
            storage=_open_journal(journal_path),
            study_name=space.name,
            directions=["minimize"] * objective_count,
            pruner=optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING),
            load_if_exists=True,
        )
        # A resumed study gets a new seed, or it would repeat its first random trials.
        sampler_seed = derive_seed(seed, len(self._study.trials)) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIAL_COUNT, multivariate=False, seed=sampler_seed
        )
        self.fail_running_trials()
        finished_origins = {trial.origin for trial in self.list_results()}
        self._pending_origins = deque(
            origin for origin in space.initial_trials if origin not in finished_origins
        )

    def start_trial(self) -> optuna.Trial:
        """Start the next initial trial or, after those, one that Optuna proposes."""
        origin = ""
        parameters = {}
        if self._pending_origins:
            origin = self._pending_origins.popleft()
            parameters = self.space.initial_trials[origin]
            self._study.enqueue_trial(parameters)
        trial = self._study.ask(self.space.widen_distributions(parameters))
        trial.set_user_attr("origin", origin)
        return trial

    def finish_trial(self, trial: optuna.Trial, state: TrialState, scores: list[float]) -> None:
        """Store the trial's final state, and its scores at the rungs that it reached."""
        trial.set_user_attr("scores", scores)
        objectives = None
        if state == TrialState.COMPLETE:
            objectives = [scores[-1]]
            if not self.uses_pruning:
                objectives.append(trial.user_attrs["evaluations"])
        self._study.tell(trial, objectives, state)

    def fail_running_trials(self) -> None:
        """Mark the trials that an interrupt or a crash left running as failed."""
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.tell(trial.number, state=TrialState.FAIL)

    def list_results(self) -> list[TrialResult]:
        """Return the finished trials. Interrupted ones have no "scores", and are left out."""
        return [
            TrialResult(
                search=self.space.name,
                number=trial.number,
                origin=trial.user_attrs["origin"],
                state=trial.state.name.lower(),
                parameters=trial.params,
                scores=trial.user_attrs["scores"],
                evaluations=trial.user_attrs.get("evaluations"),
                coverage=trial.user_attrs.get("coverage"),
            )
            for trial in self._study.get_trials(deepcopy=False)
            if trial.state.is_finished() and "scores" in trial.user_attrs
        ]


def _open_journal(journal_path: Path) -> JournalStorage:
    # Optuna's own lock is a file that a killed process would leave behind.
    lock = FileLock(f"{journal_path}.lock")
    with lock:
        _drop_incomplete_record(journal_path)
    return JournalStorage(JournalFileBackend(str(journal_path), lock))  # type: ignore[arg-type]


def _drop_incomplete_record(journal_path: Path) -> None:
    """Truncate a last line that a kill or a full disk left partial; Optuna would append to it."""
    with journal_path.open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
