"""The pass over all pairs that identifies them, and what their values show about x and y."""

import hashlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from insonify.datasets.ingestion.pair_files import Block, PairFiles
from insonify_sims.problem import Array, Description, find_background, require
from insonify_sims.problem.adaptation import (
    MIN_LINE_LENGTH,
    infer_precision,
    infer_table,
    with_double_precision,
)
from insonify_sims.problem.quantity import MAX_PHASES

MAX_SAMPLE_ROWS = 4096
MAX_SAMPLE_FLOATS = 2**20
MIN_SAMPLE_ROWS = 3


class PairScan(NamedTuple):
    digest: str
    x_hashes: Array
    distinct_values: Array
    """Those of x, ascending. The list is cut short once it has more than `MAX_PHASES`."""
    sample: Block
    """Evenly spaced pairs, in double precision if they are real."""


def scan_pairs(pair_files: PairFiles, description: Description) -> PairScan:
    """Read and validate all pairs. They are hashed in the dtypes of `description`."""
    row_floats = description.x.float_count + description.y.float_count
    sample_size = min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, MAX_SAMPLE_FLOATS // row_floats))
    stride = math.ceil(pair_files.pair_count / sample_size)
    x_digest = hashlib.sha256()
    y_digest = hashlib.sha256()
    x_hashes = bytearray()
    distinct_values = np.empty(0)
    samples = []
    pair_count = 0
    for block in pair_files.read_blocks("Checking", with_double_precision(description)):
        samples.append([values[-pair_count % stride :: stride].copy() for values in block])
        pair_count += len(block.x)
        x = block.x.astype(description.x.dtype)
        x_digest.update(x)
        y_digest.update(block.y.astype(description.y.dtype))
        x_hashes += b"".join(hashlib.sha256(row).digest()[:8] for row in x)
        if len(distinct_values) <= MAX_PHASES:
            distinct_values = np.union1d(distinct_values, x)[: MAX_PHASES + 1].copy()
    return PairScan(
        digest=x_digest.hexdigest()[:8] + y_digest.hexdigest()[:8],
        x_hashes=np.frombuffer(x_hashes, np.uint64),
        distinct_values=distinct_values,
        sample=Block(*map(np.concatenate, zip(*samples, strict=True))),
    )


def infer_description(description: Description, scan: PairScan) -> Description:
    """Recognize phases, a table or a background in x, and values that need double precision."""
    x_rows, y_rows = scan.sample
    x = description.x
    # The distinct values were counted in float32, which merges those that need an offset.
    is_resolved = not any(infer_precision(description, x_rows, y_rows).x.offsets)
    values = scan.distinct_values
    require(
        len(values) > 1 or not is_resolved,
        f"{x.name} has the same value everywhere, in every pair.",
    )
    is_field = is_resolved and not x.channels and not x.is_complex
    if is_field and len(values) <= (MAX_PHASES if x.float_count >= MIN_LINE_LENGTH else 2):
        phases = values.tolist()
        if len(phases) > 2:
            sampled_values, counts = np.unique(x_rows.astype(np.float32), return_counts=True)
            medium = sampled_values[counts.argmax()]
            phases.sort(key=lambda phase: phase != medium)
        description = replace(description, x=replace(x, phases=tuple(phases)))
    description = infer_table(description, x_rows)
    if is_field and description.x == x:
        pixels = x_rows[:, np.ptp(x_rows, axis=0) > 0].astype(np.float32).reshape(-1, 1)
        if background := find_background(pixels):
            description = replace(description, x=replace(x, background=background[0]))
    return infer_precision(description, x_rows, y_rows)
