import pytest

from insonify_sims.problem import InputError, SolveError, translate_user_errors


@pytest.mark.parametrize(
    ("error", "expected_type"), [(KeyError("k"), SolveError), (InputError("k"), InputError)]
)
def test_nested_translation_names_the_user_line_once(error, expected_type):
    with (
        pytest.raises(expected_type, match=r"^Inner failed at test_errors.py, line \d+ \(`raise"),
        translate_user_errors("Outer", SolveError),
        translate_user_errors("Inner", SolveError),
    ):
        raise error
