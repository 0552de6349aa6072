"""The declaration of a field's phases or background."""

import numpy as np
import pytest

from insonify_sims.problem import InputError, Quantity
from insonify_sims.problem.format1 import QUANTITY


def test_phases_and_background_are_stored_as_python_numbers():
    labels = Quantity("x", "", (4, 4), phases=np.arange(16))
    assert QUANTITY.encode(labels)["phases"] == tuple(range(16))
    bodies = Quantity("x", "", (4, 4), background=np.float32(0))
    assert type(QUANTITY.encode(bodies)["background"]) is float


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": (1,)}, "2 to 16 different"),
        ({"phases": range(17)}, "2 to 16 different"),
        ({"phases": (0, 1, 1)}, "2 to 16 different"),
        ({"phases": (0, 1, 1 + 1e-9)}, "2 to 16 different"),
        ({"phases": (0, 1, np.nan)}, "finite values"),
        ({"phases": ("air", "water")}, "finite values"),
        ({"phases": (0, 1, 2), "is_complex": True}, "real field"),
        ({"background": np.inf}, "one finite number"),
        ({"background": (0, 1)}, "one finite number"),
        ({"background": 0, "is_complex": True}, "real line"),
        ({"background": 0, "channels": ("a", "b")}, "real line"),
        ({"background": 0, "phases": (0, 1)}, "both background=0"),
    ],
)
def test_invalid_materials_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Quantity("x", "", (2,), **options)
