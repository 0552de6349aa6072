"""`demo`: generate, train and evaluate on a built-in problem."""

from insonify.core.logs import get_logger
from insonify.core.paths import PathLike
from insonify.core.workspace import get_workspace
from insonify.datasets.generation.api import generate
from insonify.evaluation.api import evaluate
from insonify.evaluation.result import Evaluation
from insonify.training.api import train
from insonify_training.settings import Budget

logger = get_logger(__name__)

EVALUATION_SETTINGS = {"cases": 50, "samples": 50, "reference_samples": 100}


def demo(n: int = 8000, minutes: float = 2.25, out: PathLike | None = None) -> Evaluation:
    """Simulate the problem `inclusion`, train the model `demo`, and compare it with Monte Carlo.

    Args:
        n: The number of simulations, which are kept in the workspace as `datasets/demo`.
        minutes: The training time.
        out: The directory for the report. Default: a new one under `reports` in the workspace.

    Returns:
        The evaluation of the new version of `demo`, sampled by annealed Langevin dynamics.

    Raises:
        InputError: If `n`, `minutes` or `out` is invalid.
        InsonifyError: If one of the three steps fails.
    """
    # Validate `minutes` before the simulations.
    Budget(minutes)
    logger.info("1/3 Solving %s compressed specimens with dolfinx, on Ray actors", f"{n:,}")
    dataset = generate("inclusion", n, get_workspace() / "datasets" / "demo")
    logger.info("2/3 Training a score network for %g minutes, with Ray Train", minutes)
    model = train(dataset, "demo", minutes=minutes)
    logger.info("3/3 Sampling unseen phantoms with %s, by annealed Langevin dynamics", model.label)
    return evaluate(model, sampler="ald", out=out, settings=EVALUATION_SETTINGS)
