"""Checks on the walkers' positions, IDs and cached values."""

from typing import Any

import numpy as np

from ensemble.generators import NUM_PARTS
from sequince.arrays import backend
from sequince.arrays.backend import Array
from sequince.arrays.conversion import as_float_array, as_particles
from sequince.errors import ArgumentError
from sequince.kernels import backend_for, is_on_host


def on_host(values: Any, name: str) -> Array:
    """`values` as a floating NumPy array, which may share their memory."""
    if isinstance(values, list | tuple) and {getattr(row, "dtype", None) for row in values} == {
        np.dtype(np.float32)
    }:
        return np.asarray(as_float_array(values, name), np.float32)
    if not is_on_host(values):
        values = backend_for(values).asarray(values)
    return backend.to_numpy(as_float_array(values, name))


def as_positions(values: Any, name: str) -> Array:
    """A finite host array of shape (walker, coordinate) that owns its memory."""
    positions = on_host(values, name)
    if positions.ndim != 2:
        raise ArgumentError(
            f"{name} must have shape (walker, coordinate), even for one coordinate; "
            f"got shape {positions.shape}."
        )
    return as_particles(positions, name)


def require_full_rank(positions: Array, name: str) -> None:
    """Refuse walkers that lie in a plane, which ensemble moves could never leave."""
    nwalkers, ndim = positions.shape
    # Scaling by powers of two is exact. It removes the units, and nothing can overflow after it.
    _, exponents = np.frexp(np.abs(positions).max(axis=0))
    scaled = np.ldexp(positions.astype(float), -exponents)
    offsets = scaled - scaled[0]
    offsets -= offsets.mean(axis=0)
    singular = np.linalg.svd(offsets, compute_uv=False)
    # Rounding alone moves each scaled coordinate by up to a quarter of eps.
    rounding = float(np.finfo(positions.dtype).eps) * (nwalkers**0.5 + ndim**0.5) / 2
    arithmetic = singular[0] * np.finfo(float).eps * max(nwalkers, ndim)
    if (rank := int((singular > max(rounding, arithmetic)).sum())) < ndim:
        raise ArgumentError(
            f"{name} has affine rank {rank}, but its {nwalkers} walkers must span all {ndim} "
            f"dimensions, to {positions.dtype} precision. Scatter them in every coordinate, and "
            "check that the shape is (walker, coordinate)."
        )


def validate_positions(positions: Any) -> None:
    """Raise `ArgumentError` unless the rows are finite and have full affine rank."""
    require_full_rank(as_positions(positions, "positions"), "positions")


def as_logdensities(values: Any, nwalkers: int) -> Array:
    logdensities = np.array(on_host(values, "logdensities"), float)
    if logdensities.shape != (nwalkers,):
        raise ArgumentError(
            f"logdensities must have shape ({nwalkers},), one for each walker; "
            f"got {logdensities.shape}."
        )
    if not (usable := logdensities < np.inf).all():
        row = int(np.argmin(usable))
        raise ArgumentError(
            f"logdensities must be finite or -inf; entry {row} is {logdensities[row]}."
        )
    return logdensities


def as_blobs(values: Any, nwalkers: int) -> Array:
    blobs = np.array(on_host(values, "blobs"), float)
    if blobs.shape[:1] != (nwalkers,):
        raise ArgumentError(f"blobs must have a row for each of {nwalkers} walkers; got {values}.")
    return blobs


def as_walker_ids(values: Any, nwalkers: int) -> Array:
    if values is None:
        return np.arange(nwalkers, dtype=np.int64)
    ids = on_host(values, "walker_ids")
    if ids.shape != (nwalkers,):
        raise ArgumentError(
            f"walker_ids must have shape ({nwalkers},), one for each walker; got {ids.shape}."
        )
    if not (usable := (ids >= 0) & (ids < NUM_PARTS) & (ids == np.floor(ids))).all():
        raise ArgumentError(
            f"walker_ids must be whole numbers from 0 to {NUM_PARTS - 1}; got {ids[~usable][0]}."
        )
    distinct, counts = np.unique(ids.astype(np.int64), return_counts=True)
    if counts.max() > 1:
        raise ArgumentError(f"walker_ids must be distinct; {distinct[counts.argmax()]} repeats.")
    return ids.astype(np.int64)
