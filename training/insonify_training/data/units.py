"""Convert tensors between physical units and a network's, which differ by a quantity's offsets.

Loaders, networks and detectors hold the network's units. Datasets and samples are physical.
"""

import torch
from torch import Tensor

from insonify_sims.problem import Quantity


def to_network_units(values: Tensor, quantity: Quantity) -> Tensor:
    """Return `values` [..., *shape] in single precision, on the CPU if they were converted."""
    if not quantity.offsets:
        return values
    return torch.from_numpy(quantity.to_network_units(values.cpu().numpy()))


def to_physical_units(values: Tensor, quantity: Quantity) -> Tensor:
    """Invert `to_network_units`."""
    if not quantity.offsets:
        return values
    return torch.from_numpy(quantity.to_physical_units(values.cpu().numpy()))
