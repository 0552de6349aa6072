"""The exports of `insonify`, as editors and `help` show them."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import insonify

EXPORTED_FUNCTIONS = [name for name in insonify.__all__ if name.islower()]


def test_type_checkers_see_the_exports_that_are_imported_lazily():
    tree = ast.parse(Path(insonify.__file__).read_text())
    guarded = next(node for node in tree.body if isinstance(node, ast.If))
    imports = {alias.asname: node.module for node in guarded.body for alias in node.names}
    assert imports == insonify._EXPORTS


@pytest.mark.parametrize("name", EXPORTED_FUNCTIONS)
def test_exported_function_documents_every_parameter(name):
    """Ruff checks an Args section only where there is one."""
    function = getattr(insonify, name)
    documented = re.findall(r"^    \**(\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= set(documented)
