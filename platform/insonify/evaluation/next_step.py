"""The remedy for a diagnosis, which depends on how the model's training ended."""

from insonify_training.metrics.checks import Defect
from insonify_training.model import ScoreModel

MORE_ROWS = "add rows to the dataset, and train again"


def recommend_next_step(defect: Defect, model: ScoreModel, is_training_setup: bool) -> str:
    """Return one imperative clause.

    `is_training_setup` is whether the cases have the problem and the noise of the training rows.
    """
    record = model.training
    if not is_training_setup:
        return "train on the problem and the noise of these cases, which differ from the model's"
    if not model.description.x.grid and model.architecture.get("recipe", "scalar") == "scalar":
        return "train a new model, since this one has the network of an earlier release"
    if record.get("overfitted"):
        return f"{MORE_ROWS}, since training overfitted"
    if not record.get("converged"):
        return "train with a larger --minutes, since training had not converged"
    if defect is Defect.UNINFORMATIVE:
        return "check that y depends on x by more than its noise; if it does, try an --encoder"
    if defect is Defect.SUPPORT:
        return "declare the support in the Quantity of x, and train again"
    return f"{MORE_ROWS}, since training had converged on these rows"
