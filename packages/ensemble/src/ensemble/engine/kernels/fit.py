"""Fitting a Gaussian to the walkers outside a group.

These are kernels, and not library calls, so that the order of every sum is fixed: the fit has the
same bits under every executor and BLAS. `moments[0]` ends as the total of all chunks; its first d
rows are products, the next is sums and the rest are scratch. `fit` holds the transpose of the
lower factor L, then the mean, then the reciprocal of L's diagonal. `fit[0, 0]` is zero if the fit
failed. Inner loops add one row to another, since a CPU cannot vectorise a sum in a fixed order, and
they count in uint64, for which it need not allow for negative indices.
"""

from typing import Any

import numpy as np

from ensemble.arrays import Array

_EPSILON = float(np.finfo(float).eps)


def outside(index: Any, start: int, stop: int) -> Any:
    """The slot of the `index`th walker that is not in the group."""
    return index + (stop - start if index >= start else 0)


def sum_chunk(
    chunk: int,
    start: int,
    stop: int,
    order: Array,
    positions: Array,
    moments: Array,
) -> None:
    """Sum over one chunk of the walkers, about one of them so that a far origin costs no digits."""
    ndim = np.int64(positions.shape[1])
    size = np.int64(len(order)) - (stop - start)
    chunks = np.int64(len(moments))
    origin = positions[order[outside(0, start, stop)]]
    sums = moments[chunk]
    for row in range(ndim + 1):
        for column in range(ndim):
            sums[row, column] = 0.0
    a, b, c, d = sums[ndim + 1], sums[ndim + 2], sums[ndim + 3], sums[ndim + 4]
    first, last = chunk * size // chunks, (chunk + 1) * size // chunks
    # Four walkers at a time save writes. The origin, which adds zero, fills the last four.
    for four in range((last - first + 3) >> 2):
        for member in range(4):
            index = first + 4 * four + member
            point = positions[order[outside(index if index < last else 0, start, stop)]]
            for axis in range(ndim):
                sums[ndim + 1 + member, axis] = np.float64(point[axis]) - origin[axis]
        for row in range(ndim):
            p, q, r, s = a[row], b[row], c[row], d[row]
            sums[ndim, row] += (p + q) + (r + s)
            for j in range(row + 1):
                sums[row, j] += (p * a[j] + q * b[j]) + (r * c[j] + s * d[j])


def add_chunks(entry: int, moments: Array) -> None:
    """Total one of the (d + 1) d entries."""
    ndim = np.int64(moments.shape[2])
    row, column = entry // ndim, entry % ndim
    total = np.float64(0.0)
    for chunk in range(len(moments)):
        total += moments[chunk, row, column]
    moments[0, row, column] = total


def factorize(
    _item: int,
    start: int,
    stop: int,
    shrinkage: float,
    inflation: float,
    order: Array,
    positions: Array,
    moments: Array,
    fit: Array,
) -> None:
    """Factor (1 + inflation × d/m) ((1 - shrinkage) C + shrinkage tr(C)/d I), as one work item."""
    ndim = np.int64(positions.shape[1])
    size = np.float64(len(order)) - (stop - start)
    origin = positions[order[outside(0, start, stop)]]
    sums = moments[0]
    weight = (1.0 + inflation * ndim / size) / (size - 1.0)
    trace = np.float64(0.0)
    for row in range(ndim):
        shift = sums[ndim, row] / size
        fit[ndim, row] = origin[row] + shift
        for column in range(row + 1):
            fit[column, row] = weight * (sums[row, column] - shift * sums[ndim, column])
        trace += fit[row, row]
    for row in range(ndim):
        for column in range(row + 1):
            fit[column, row] *= 1.0 - shrinkage
        fit[row, row] += shrinkage * trace / ndim
    _cholesky(fit, ndim)


def _cholesky(fit: Array, ndim: Any) -> None:
    for row in range(ndim):
        variance = fit[row, row]
        for earlier in range(row):
            factor = fit[earlier, row]
            for column in range(np.uint64(row), np.uint64(ndim)):
                fit[row, column] -= factor * fit[earlier, column]
        # A pivot within rounding of zero means a singular fit. NaN and inf fail here too.
        if not fit[row, row] > 4.0 * ndim * _EPSILON * np.abs(variance):
            fit[0, 0] = 0.0
            return
        fit[row, row] = np.sqrt(fit[row, row])
        reciprocal = 1.0 / fit[row, row]
        fit[ndim + 1, row] = reciprocal
        for column in range(np.uint64(row + 1), np.uint64(ndim)):
            fit[row, column] *= reciprocal
