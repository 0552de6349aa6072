"""Limits on a simulation's parameters."""

import pytest

from insonify import InputError
from insonify.io.parameter_files import MAX_PARAMS_BYTES, read_params


@pytest.mark.parametrize("depth", [40, 200_000])
def test_deeply_nested_params_are_rejected(tmp_path, depth):
    path = tmp_path / "params.json"
    path.write_text('{"a":' + "[" * depth + "]" * depth + "}")
    with pytest.raises(InputError, match=r"params\.json is nested over 32 levels deep\.$"):
        read_params(path)


def test_huge_or_cyclic_params_are_rejected(tmp_path):
    path = tmp_path / "params.json"
    with path.open("wb") as file:
        file.truncate(MAX_PARAMS_BYTES + 1)
    cycle = []
    cycle += [cycle, cycle]
    for source, message in [
        (path, "over the limit"),
        ({"a": cycle}, "nested"),
        ([0] * 999, "list.$"),
    ]:
        with pytest.raises(InputError, match=message):
            read_params(source)
