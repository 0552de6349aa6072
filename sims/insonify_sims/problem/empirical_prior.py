"""A prior that is defined by a stack of examples."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from insonify_sims.problem.quantity import Array
from insonify_sims.problem.seeding import StreamGenerator
from insonify_sims.problem.validation import require

MIN_EXAMPLE_COUNT = 16
HELD_OUT_DIVISOR = 8


class Examples:
    """A prior that draws one example from a stack, with a random crop and random flips.

    The last eighth of the stack is used only for held-out rows and test cases. A network can
    memorize its training examples, so only other examples can calibrate its uncertainty.

    Args:
        stack: At least 16 examples of x along the first axis, in x's unit.
        shape: The shape of the crop. By default, that of one example.
        mirror: The axes of an example that are each flipped with probability 1/2.

    Raises:
        InputError: If there are too few examples, one is not finite, or `shape` exceeds theirs.
    """

    def __init__(
        self, stack: ArrayLike, shape: Sequence[int] | None = None, mirror: Sequence[int] = ()
    ) -> None:
        self.stack = np.asarray(stack)
        example_shape = self.stack.shape[1:]
        self.shape = tuple(shape or example_shape)
        self.mirror = tuple(mirror)
        require(
            example_shape and len(self.stack) >= MIN_EXAMPLE_COUNT,
            f"A prior needs a stack of at least {MIN_EXAMPLE_COUNT} examples along the first axis; "
            f"got shape {self.stack.shape}.",
        )
        require(
            len(self.shape) == len(example_shape)
            and np.less_equal(self.shape, example_shape).all(),
            f"Examples of shape {example_shape} cannot be cropped to shape={self.shape}.",
        )
        is_finite = np.isfinite(self.stack).reshape(len(self.stack), -1).all(axis=1)
        require(
            is_finite.all(), f"Example {is_finite.argmin() + 1} has values that are not finite."
        )

    def __call__(self, random: np.random.Generator) -> Array:
        """Draw one example.

        Args:
            random: The generator that insonify passes to the prior.

        Returns:
            A new array of the crop's shape.
        """
        # A contiguous block is held out, because adjacent slices of a specimen are nearly equal.
        training_count = len(self.stack) - len(self.stack) // HELD_OUT_DIVISOR
        is_held_out = isinstance(random, StreamGenerator) and random.is_held_out
        candidates = self.stack[training_count:] if is_held_out else self.stack[:training_count]
        example = candidates[random.integers(len(candidates))]
        starts = random.integers(np.subtract(example.shape, self.shape) + 1)
        crop = example[*map(slice, starts, starts + self.shape)]
        flipped_axes = tuple(axis for axis in self.mirror if random.random() < 0.5)
        return np.flip(crop, flipped_axes).copy()
