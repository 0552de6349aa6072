"""The map between scalars and states, which have unit scale and a density."""

import torch
from torch import Tensor, nn

from insonify_sims.problem import Quantity
from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.patching import FieldLayout

MIN_LOG_LIKELIHOOD_GAIN = 0.1
MAX_ATOMS = 16
MIN_ATOM_FRACTION = 0.01
ATOM_WIDTH = 0.5
"""Of each value of a discrete scalar."""
ATOM_WIDTH_RANGE = (0.05, 2.5)
ATOM_NEIGHBORS = 64
TAIL_ROWS = 8
MAX_EDGE_SPACING = 0.02
"""A range ends at a bound if its last `TAIL_ROWS` rows span less than this fraction of it."""
DEPENDENCE_TOLERANCE = 1e-5
"""Of a linear constraint, relative to a scalar's std."""
MIN_ORDER_VIOLATIONS = 20
"""An order is a constraint if independent scalars would have violated it in so many rows."""


class ScalarCodec(nn.Module):
    """Learns the support of x from training rows. States are [..., scalar].

    - A heavy-tailed scalar is compressed, and each is standardized.
    - An atom, which is a value that many rows share exactly, becomes an interval of the state.
      A constant or a choice among a few values has only atoms.
    - An integer with many values becomes the interval that rounds to it.
    - A scalar that is linear in earlier ones, as in a simplex, is computed from them.

    Encoding draws a point of such an interval, by `uniform` values in [0, 1].
    """

    atoms: Tensor
    """[scalar, MAX_ATOMS], ascending and padded with infinity."""
    atom_widths: Tensor
    is_discrete: Tensor
    is_integer: Tensor
    is_dependent: Tensor
    dependence: Tensor
    """[scalar + 1, scalar]: weights of the scalars minus their centers, and then the offsets."""
    is_ordered: Tensor
    """[i, j]: whether scalar i never exceeds scalar j."""
    bounds: Tensor
    """[lower or upper, scalar], of the state."""
    value_bounds: Tensor

    def __init__(self, x: Quantity) -> None:
        super().__init__()
        self.layout = FieldLayout(x)
        self.size = size = x.float_count
        self.compressor = TailCompressor(size, MIN_LOG_LIKELIHOOD_GAIN)
        self.register_buffer("atoms", torch.full((size, MAX_ATOMS), torch.inf))
        self.register_buffer("atom_widths", torch.zeros(size, MAX_ATOMS))
        for name in ("is_discrete", "is_integer", "is_dependent"):
            self.register_buffer(name, torch.zeros(size, dtype=torch.bool))
        self.register_buffer("dependence", torch.zeros(size + 1, size))
        self.register_buffer("is_ordered", torch.zeros(size, size, dtype=torch.bool))
        self.register_buffer("bounds", torch.zeros(2, size))
        self.register_buffer("value_bounds", torch.zeros(2, size))

    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        values = self.pack(x)
        self.compressor.fit(values)
        self._fit_dependence(values)
        self._fit_atoms(values)
        self._fit_order(values)
        lower_states, upper_states = (
            self.encode(values, torch.full_like(values, end)) for end in (0, 1)
        )
        lower = lower_states.topk(TAIL_ROWS, dim=0, largest=False).values
        upper = upper_states.topk(TAIL_ROWS, dim=0).values
        # An open tail extends beyond the rows, by the spacing of its extremes.
        spacings = torch.stack([lower[0] - lower[-1], upper[0] - upper[-1]])
        is_open = spacings.abs() > MAX_EDGE_SPACING * (upper[0] - lower[0])
        is_open &= ~self.is_discrete
        self.bounds.copy_(torch.stack([lower[0], upper[0]]) + spacings * is_open)
        # A scalar keeps its sign, even in an open tail.
        extremes = torch.stack(values.aminmax(dim=0))
        limits = torch.tensor([[-torch.inf], [torch.inf]], device=x.device)
        open_bounds = torch.where(extremes * limits.sign() <= 0, 0, limits)
        self.value_bounds.copy_(open_bounds.where(is_open | self.is_dependent, extremes))

    def pack(self, x: Tensor) -> Tensor:
        """Return x as real values, [batch, scalar]."""
        return self.layout.pack(x).flatten(1)

    def unpack(self, values: Tensor) -> Tensor:
        return self.layout.unpack(values.view(len(values), *self.layout.shape))

    def encode(self, values: Tensor, uniform: Tensor) -> Tensor:
        continuous = self.compressor(values + (uniform - 0.5) * self.is_integer)
        is_equal = self.atoms == values[..., None]
        fractions = (self.atoms < values[..., None]) + is_equal * uniform[..., None]
        states = continuous * ~self.is_discrete + (fractions * self.atom_widths).sum(dim=-1)
        return (ATOM_WIDTH * uniform).where(self.is_dependent, states) - self._compute_shifts()

    def decode(self, states: Tensor) -> Tensor:
        """Return the values. They may violate `is_supported`."""
        states = states.clamp(*self.bounds) + self._compute_shifts()
        is_used = self.atoms.isfinite()
        starts = self.compressor(self.atoms.T).T.where(~self.is_discrete[:, None], 0)
        widths = self.atom_widths
        starts = starts + widths.cumsum(dim=1) - widths
        depths = states[..., None] - starts.where(is_used, torch.inf)
        values = self.compressor.invert(states - depths.clamp_min(0).minimum(widths).sum(dim=-1))
        is_inside = (depths > -1e-5) & (depths < widths + 1e-5)
        atom_values = self.atoms.where(is_inside, torch.inf).amin(dim=-1)
        values = atom_values.where(is_inside.any(dim=-1), values)
        values = values.round().where(self.is_integer, values).clamp(*self.value_bounds)
        centered = values - self.compressor.center
        dependent = centered @ self.dependence[:-1] + self.dependence[-1]
        # Rounding must not push an exact zero across its bound.
        magnitudes = centered.abs() @ self.dependence[:-1].abs() + self.dependence[-1].abs()
        dependent = dependent.masked_fill(dependent.abs() < DEPENDENCE_TOLERANCE * magnitudes, 0)
        return dependent.round().where(self.is_integer, dependent).where(self.is_dependent, values)

    def sort_ordered(self, values: Tensor) -> Tensor:
        """Swap the pairs that are out of order, which mirrors them at that constraint."""
        values = values.clone()
        for pair in self.is_ordered.nonzero().tolist():
            values[..., pair] = values[..., pair].sort(dim=-1).values
        return values

    def reflect(self, states: Tensor) -> Tensor:
        """Mirror at the bounds, which returns the mass that a smooth density loses there."""
        return (2 * states.clamp(*self.bounds) - states).clamp(*self.bounds)

    def is_supported(self, states: Tensor, values: Tensor) -> Tensor:
        """Return whether each point satisfies all bounds and orders. `values` decode `states`."""
        is_inside = (states == states.clamp(*self.bounds)) & (
            values == values.clamp(*self.value_bounds)
        )
        smaller, larger = self.is_ordered.nonzero().T
        return is_inside.all(dim=-1) & (values[..., smaller] <= values[..., larger]).all(dim=-1)

    def _compute_shifts(self) -> Tensor:
        return (self.atom_widths.sum(dim=1) + ATOM_WIDTH * self.is_dependent) / 2

    def _fit_dependence(self, values: Tensor) -> None:
        if len(values) < 4 * self.size:
            return
        std, mean = torch.std_mean(values.double(), dim=0)
        is_varying = ~self.compressor.is_constant
        standardized = (values - mean) / std.where(is_varying, 1)
        correlation = standardized.T @ standardized / (len(values) - 1)
        free: list[int] = []
        for index in is_varying.nonzero()[:, 0].tolist():
            weights = torch.linalg.solve(correlation[free][:, free], correlation[free, index])
            if 1 - weights @ correlation[free, index] > DEPENDENCE_TOLERANCE**2:
                free.append(index)
                continue
            weights = weights * std[index] / std[free]
            self.is_dependent[index] = True
            self.dependence[free, index] = weights.float()
            self.dependence[-1, index] = (
                mean[index] + (self.compressor.center - mean)[free] @ weights
            )

    def _fit_atoms(self, values: Tensor) -> None:
        min_count = max(TAIL_ROWS, MIN_ATOM_FRACTION * len(values))
        for index, column in enumerate(values.T):
            distinct, counts = column.unique(return_counts=True)
            # Large values in single precision are all whole.
            is_whole = (distinct == distinct.round()).all() & (distinct.abs().min() < 2**16)
            if self.is_dependent[index]:
                self.is_integer[index] = is_whole
                continue
            self.is_discrete[index] = len(distinct) <= MAX_ATOMS
            if len(distinct) > MAX_ATOMS:
                self.is_integer[index] = is_whole
                largest = counts.topk(MAX_ATOMS)
                distinct = distinct[largest.indices[(largest.values >= min_count) & ~is_whole]]
            self.atoms[index, : len(distinct)] = distinct.sort().values
            self.atom_widths[index, : len(distinct)] = ATOM_WIDTH
            if len(distinct) and not self.is_discrete[index]:
                self._fit_atom_widths(index, column, self.compressor(values)[:, index])

    def _fit_atom_widths(self, index: int, column: Tensor, standardized: Tensor) -> None:
        """Give each atom the density of its neighbors, as a mixture would blur a step there."""
        atoms = self.atoms[index][self.atoms[index].isfinite()]
        others = standardized[~torch.isin(column, atoms)]
        for position, atom in enumerate(atoms):
            members = standardized[column == atom]
            neighbors = others[(others - members[0]).abs().argsort()[:ATOM_NEIGHBORS]]
            width = len(members) * (neighbors.max() - neighbors.min()) / len(neighbors)
            self.atom_widths[index, position] = width.clamp(*ATOM_WIDTH_RANGE)

    def _fit_order(self, values: Tensor) -> None:
        for index, column in enumerate(values.T):
            is_never_above = (column[:, None] <= values).all(dim=0)
            violation_counts = (column.roll(1)[:, None] > values).sum(dim=0)
            self.is_ordered[index] = is_never_above & (violation_counts >= MIN_ORDER_VIOLATIONS)
        self.is_ordered.fill_diagonal_(False)
