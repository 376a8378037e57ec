"""Products of small matrices, eight columns at a time.

A matrix here is a view into a workspace whose rows and columns are padded to a multiple of eight,
so no loop has a remainder. The padding holds arbitrary numbers, which never reach an entry. Only a
`left` factor, and either side of `copy`, may be any other array.
"""

import math
import os
from typing import TYPE_CHECKING

import numpy as np

from smcx.gaussian.engine import instructions
from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.instructions import kernel, take
from smcx.gaussian.engine.layout import Floats

if os.getenv("SMCX_WIDE_ENGINE") and not TYPE_CHECKING:
    from smcx.gaussian.engine import wide as instructions

NUMBER, LANES, FINER = instructions.NUMBER, instructions.LANES, instructions.FINER
load, store, _transpose_block = instructions.load, instructions.store, instructions.transpose_block
repeated, fused = instructions.repeated, instructions.fused


@kernel
def _put(out: Floats, row: int, column: int, keep: float, scale: float, values: object) -> None:
    """Entries of `out` become keep × out + scale × values. It reads none that are not kept."""
    # Adding a negative zero changes nothing, so the compiler drops it.
    zero = repeated(-0.0)
    kept = fused(repeated(keep), load(out, row, column), zero) if keep else zero
    store(out, row, column, fused(repeated(scale), values, kept))


@kernel
def multiply(out: Floats, keep: float, scale: float, left: Floats, right: Floats) -> None:
    """out = keep × out + scale × left @ right."""
    rows, inner = left.shape
    if inner == 1:
        for j in range(0, out.shape[1], LANES):
            row = fused(repeated(scale), load(right, 0, j), repeated(-0.0))
            for i in range(rows):
                _put(out, i, j, keep, left[i, 0], row)
    elif rows > 2:
        _multiply_blocks(out, keep, scale, left, right, False)
    else:
        for i in range(rows):
            for j in range(0, out.shape[1], LANES):
                total = repeated(0.0)
                for n in range(inner):
                    total = fused(repeated(left[i, n]), load(right, n, j), total)
                _put(out, i, j, keep, scale, total)


@kernel
def _multiply_blocks(
    out: Floats, keep: float, scale: float, left: Floats, right: Floats, is_lower: bool
) -> None:
    """By blocks of four rows, which stay in registers."""
    rows, inner = left.shape
    for near in range(0, out.shape[1], LANES):
        for i in range(near * is_lower, rows, 4):
            j, k, m = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
            a = b = c = d = repeated(0.0)
            for n in range(inner):
                x = load(right, n, near)
                a, b = fused(repeated(left[i, n]), x, a), fused(repeated(left[j, n]), x, b)
                c, d = fused(repeated(left[k, n]), x, c), fused(repeated(left[m, n]), x, d)
            _put(out, i, near, keep, scale, a)
            if i + 1 < rows:
                _put(out, i + 1, near, keep, scale, b)
            if i + 2 < rows:
                _put(out, i + 2, near, keep, scale, c)
            if i + 3 < rows:
                _put(out, i + 3, near, keep, scale, d)


@kernel
def list_nonzeros(pattern: Floats, matrix: Floats) -> None:
    """Each row gets a count of its nonzeros, and their columns. The next says if they are many."""
    rows, columns = matrix.shape
    total = 0
    for i in range(rows):
        count = 0
        for j in range(columns):
            pattern[i, count + 1] = j
            count += matrix[i, j] != 0
        pattern[i, 0] = count
        total += count
    pattern[rows, 0] = total > 64 + rows * columns // 3


@kernel
def column(pattern: Floats, row: int, listed: int) -> np.uintp:
    """That of a row's nonzero. Being unsigned, it is not tested for counting from the end."""
    return np.uintp(int(pattern[row, listed + 1]))


@kernel
def apply(out: Floats, left: Floats, pattern: Floats, right: Floats) -> None:
    """out = left @ right, skipping the zeros that `list_nonzeros` found."""
    _apply(out, left, pattern, right, False)


@kernel
def _apply(out: Floats, left: Floats, pattern: Floats, right: Floats, is_lower: bool) -> None:
    """It may leave out the blocks above the diagonal, if `is_lower`."""
    if pattern[len(left), 0]:
        _multiply_blocks(out, 0.0, 1.0, left, right, is_lower)
        return
    paired = (out.shape[1] + LANES - 1) & -2 * LANES
    for j in range(0, paired, 2 * LANES):
        for i in range(j * is_lower, len(left)):
            a = b = repeated(0.0)
            for listed in range(int(pattern[i, 0])):
                n = column(pattern, i, listed)
                entry = repeated(left[i, n])
                a = fused(entry, load(right, n, j), a)
                b = fused(entry, load(right, n, j + LANES), b)
            store(out, i, j, a)
            store(out, i, j + LANES, b)
    for i in range(paired * is_lower, len(left) if paired < out.shape[1] else 0):
        a = repeated(0.0)
        for listed in range(int(pattern[i, 0])):
            n = column(pattern, i, listed)
            a = fused(repeated(left[i, n]), load(right, n, paired), a)
        store(out, i, paired, a)


@kernel
def combine(out: Floats, keep: float, scale: float, source: Floats) -> None:
    """out = keep × out + scale × source."""
    for i in range(len(source)):
        for j in range(0, source.shape[1], LANES):
            _put(out, i, j, keep, scale, load(source, i, j))


@kernel
def add_row(matrix: Floats, target: int, source: int, scale: float, start: int, stop: int) -> None:
    """Add a multiple of one row to another, in at least the columns from `start` to `stop`."""
    for j in range(start & -LANES, stop, LANES):
        total = fused(repeated(scale), load(matrix, source, j), load(matrix, target, j))
        store(matrix, target, j, total)


@kernel
def transpose(out: Floats, source: Floats) -> None:
    for i in range(0, len(source), LANES):
        for j in range(0, source.shape[1], LANES):
            _transpose_block(out, source, i, j)


@kernel
def symmetrize(out: Floats, source: Floats, addend: Floats) -> None:
    """out = source + addend, from the blocks of `source` on and below the diagonal."""
    half, one = repeated(0.5), repeated(1.0)
    for i in range(0, len(out), LANES):
        _transpose_block(out, source, i, i)
        for n in range(i, min(i + LANES, len(out))):
            both = fused(one, load(source, n, i), load(out, n, i))
            store(out, n, i, fused(half, both, load(addend, n, i)))
            for j in range(0, i, LANES):
                store(out, n, j, fused(one, load(source, n, j), load(addend, n, j)))
        for j in range(0, i, LANES):
            _transpose_block(out, out, i, j)


@kernel
def congruence(out: Floats, left: Floats, middle: Floats, addend: Floats, work: Floats) -> None:
    """out = left @ middle @ left.T + addend, where `left` is listed in MOVES."""
    spare, pattern = take(work, at.A, len(out), len(out)), work[at.MOVES]
    apply(spare, left, pattern, middle)
    transpose(out, spare)
    _apply(spare, left, pattern, out, True)
    # Nothing else would stop the rounding from growing an antisymmetric part.
    symmetrize(out, spare, addend)


@kernel
def copy(out: Floats, source: Floats) -> None:
    rows, columns = source.shape
    for i in range(rows):
        for j in range(0, columns & -LANES, LANES):
            store(out, i, j, load(source, i, j))
        for j in range(columns & -LANES, columns):
            out[i, j] = source[i, j]


@kernel
def fill(out: Floats, diagonal: float) -> None:
    """Make `out` a multiple of the identity."""
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, repeated(0.0))
        if i < out.shape[1]:
            out[i, i] = diagonal


@kernel
def bound(out: Floats, left: Floats, right: Floats) -> None:
    """out = |left| @ |right|, which sets the scale of the rounding in left @ right."""
    fill(out, 0.0)
    for i in range(len(left)):
        for n in range(len(right)):
            if left[i, n]:
                for j in range(right.shape[1]):
                    out[i, j] += abs(left[i, n] * right[n, j])


@kernel
def is_near(first: Floats, second: Floats, scales: Floats) -> bool:
    """Whether two covariances differ by only the rounding of variances like `scales`."""
    for i in range(len(first) - 1, -1, -1):
        for j in range(i, -1, -1):
            slack = 2e-14 * FINER * math.sqrt(abs(scales[i] * scales[j]))
            if not abs(first[i, j] - second[i, j]) <= slack:
                return False
    return True


@kernel
def push(tape: Floats, top: int, matrix: Floats) -> int:
    """Put a matrix on a stack that is one long row, and return the new top."""
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            store(tape, 0, top + j, load(matrix, i, j))
        top += matrix.shape[1]
    return top


@kernel
def pop(tape: Floats, top: int, matrix: Floats) -> int:
    for i in range(len(matrix) - 1, -1, -1):
        top -= matrix.shape[1]
        for j in range(0, matrix.shape[1], LANES):
            store(matrix, i, j, load(tape, 0, top + j))
    return top
