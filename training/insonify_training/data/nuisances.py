"""The nuisance parameters of a dataset's rows, of which training reveals random subsets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import torch
from torch import Tensor

from insonify_sims.problem import Description, InputError, Nuisance, Params
from insonify_training.data.dataset import Dataset

FIT_ROW_RANGE = (256, 10_000)
FIT_BYTES = 2**28
MAX_DEFAULT_NUISANCES = 32
MIN_SEED_RANGE = 10**6
"""An integer with a wider range is taken for a seed, which identifies its row."""
UNCONDITIONED_FRACTION = 0.5
FULLY_CONDITIONED_FRACTION = 0.25


def iterate_params(dataset: Dataset) -> Iterator[Params]:
    """Yield the rows' parameters, reading one shard at a time."""
    for span in dataset.list_shards():
        yield from dataset.read_shard(span).params


def fit_nuisances(
    description: Description, params: Iterable[Params], has_nuisances: bool = True
) -> Description:
    """Return a model's description with the nuisances of its dataset's first rows.

    `has_nuisances` is the dataset's. Without it the parameters may determine x, unless x is among
    them.

    Raises:
        InputError: If the description names a nuisance that the rows do not hold.
    """
    is_explicit = description.nuisances is not None
    # With `few_parameters`, the parameters are those of x.
    if not is_explicit and (description.origin != "own" or description.few_parameters):
        return description
    remaining_rows = iter(params)
    first_row = next(remaining_rows, {})
    x_names = () if description.x.grid else description.x.channels
    available_names = [name for name in first_row if name not in x_names]
    holds_x = has_nuisances or (x_names and set(x_names) <= set(first_row))
    if not is_explicit and not holds_x:
        return description
    names = available_names if description.nuisances is None else description.nuisances
    if not names:
        return description
    min_count, max_count = FIT_ROW_RANGE
    row_count = min(max_count, max(min_count, FIT_BYTES // description.row_bytes))
    rows = list(islice(chain([first_row], remaining_rows), row_count))

    nuisances = []
    for name in names:
        values = [row.get(name) for row in rows]
        nuisance = Nuisance.fit(name, values) if name in available_names else None
        if is_explicit and nuisance is None:
            raise InputError(
                f"nuisances names {name!r}, which must be a number or one of a few texts in every "
                f"draw. Besides x, the prior draws {', '.join(available_names) or 'nothing'}."
            )
        if nuisance and (is_explicit or not _is_constant_or_seed(nuisance)):
            nuisances.append(nuisance)
    if not is_explicit and len(nuisances) > MAX_DEFAULT_NUISANCES:
        return description
    covariates = replace(description.covariates, nuisances=tuple(nuisances))
    return replace(description, covariates=covariates)


def hide_randomly(
    encoded: Tensor, nuisances: Sequence[Nuisance], generator: torch.Generator
) -> Tensor:
    """Set a random subset of each example's nuisances to zero, so that any subset is learned."""
    uniform = torch.rand(
        len(encoded), 1 + len(nuisances), generator=generator, device=encoded.device
    )
    partial_fraction = 1 - UNCONDITIONED_FRACTION - FULLY_CONDITIONED_FRACTION
    is_known = uniform[:, 1:] < (uniform[:, :1] - UNCONDITIONED_FRACTION) / partial_fraction
    blocks = encoded.split([nuisance.size for nuisance in nuisances], dim=1)
    return torch.cat([*map(torch.mul, blocks, is_known.split(1, dim=1))], dim=1)


def _is_constant_or_seed(nuisance: Nuisance) -> bool:
    low, high = nuisance.bounds
    return len(nuisance.choices) == 1 or (nuisance.is_integer and high - low > MIN_SEED_RANGE)
