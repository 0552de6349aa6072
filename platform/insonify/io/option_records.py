"""The text form of the options that a result records.

`--help` imports this module, so it must not import NumPy.
"""

from collections.abc import Mapping

type ConditionRecord = dict[str, str | float | list[str | float]]
"""Each known nuisance parameter's value, or its values for the measurements of a batch."""
type OptionValue = str | float | list[float] | ConditionRecord
type OptionRecord = dict[str, OptionValue]
"""The preprocessing options that were applied, as JSON values."""


def format_options(record: Mapping[str, OptionValue]) -> str:
    """Format `record` as `scale=0.001 pixel=0.25;0.5`, which the option parser accepts."""
    return " ".join(
        f"{name}={text}" for name, value in record.items() for text in format_option_values(value)
    )


def format_option_values(value: OptionValue) -> list[str]:
    """Return a text for each time that the option is given: a condition has one for each name."""
    if isinstance(value, dict):
        return [
            f"{name}={';'.join(map(str, item)) if isinstance(item, list) else item}"
            for name, item in value.items()
        ]
    if isinstance(value, list):
        return [";".join(f"{number:.12g}" for number in value)]
    return [value if isinstance(value, str) else f"{value:.12g}"]
