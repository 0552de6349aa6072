"""The caption of a posterior's figure, and its display in a notebook."""

import subprocess
import sys

import numpy as np
import pytest

from insonify import Description, Quantity
from insonify.modalities.figures import plot_posterior

NOTEBOOK_SCRIPT = """
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

outputs = []

class NotebookShell(InteractiveShell):
    def enable_gui(self, gui=None):
        pass

class CellValueHook(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, data, metadata=None):
        outputs.append(data)

class CellPublisher(DisplayPublisher):
    def publish(self, data, **arguments):
        outputs.append(data)

shell = NotebookShell.instance(displayhook_class=CellValueHook, display_pub_class=CellPublisher)
shell.run_cell('''
%matplotlib inline
import numpy as np
from insonify import Description, Posterior, Quantity
x = Quantity("x", "", (3,))
posterior = Posterior(np.eye(3), np.ones(3), Description("a", x, x), "m", "ode", 0, 1.0, "")
''').raise_error()
for cell in ("posterior.plot()", "figure = posterior.plot()", "figure"):
    outputs.clear()
    shell.run_cell(cell).raise_error()
    print(sum("image/png" in data for data in outputs))
"""


@pytest.mark.slow
def test_notebook_draws_each_figure_once(tmp_path):
    command = ["env", f"IPYTHONDIR={tmp_path}", sys.executable, "-c", NOTEBOOK_SCRIPT]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.split() == ["1", "1", "1"]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((12,), ["The first 8 of 12 scalars"]),
        ((7, 5), ["The first 6 of 7 channels"]),
        ((7, 3, 4), ["The first 6 of 7 channels"]),
        ((2,), []),
    ],
)
def test_caption_counts_omitted_parts(shape, expected):
    x = Quantity("x", "", shape, channels=tuple(f"c{index}" for index in range(shape[0])))
    description = Description("lab", x, Quantity("y", "", (4,)))
    samples = np.random.default_rng(0).normal(size=(2, *shape))
    figure = plot_posterior(description, np.ones(4), samples)
    captions = [text.get_text() for parent in (figure, *figure.subfigs) for text in parent.texts]
    assert [caption.partition(" are shown")[0] for caption in captions] == expected
