"""The type of an ensemble's arrays, and checks on those that a caller gives."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ensemble.generators import NUM_PARTS
from sequince.arrays import backend
from sequince.arrays.conversion import as_float_array, as_particles
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.kernels import backend_for, is_on_host

Array: TypeAlias = NDArray[Any]
"""An array on the ensemble's device: NumPy's, or CuPy's, which has the same interface."""


Periodic: TypeAlias = Mapping[Any, tuple[float, float]]
"""The range of each periodic coordinate, by its name or index."""


def on_host(values: Any, name: str) -> HostArray:
    """`values` as a floating NumPy array, which may share their memory."""
    rows = values if isinstance(values, list | tuple) else ()
    if rows and all(getattr(row, "dtype", None) == np.float32 for row in rows):
        values = np.asarray(as_float_array(values, name), np.float32)
    if not is_on_host(values):
        values = backend.to_numpy(backend_for(values).asarray(values))
    return backend.to_numpy(as_float_array(values, name))


def as_positions(values: object, name: str) -> HostArray:
    """A finite host array of shape (walker, coordinate) that owns its memory."""
    positions = on_host(values, name)
    if positions.ndim != 2:
        raise ArgumentError(
            f"{name} must have shape (walker, coordinate), even for one coordinate; "
            f"got shape {positions.shape}."
        )
    return np.asarray(as_particles(positions, name))


def require_full_rank(positions: HostArray, name: str) -> None:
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


def validate_positions(positions: ArrayLike) -> None:
    """Check walkers as `initialize` does, for example before `synchronize`.

    Args:
        positions: Shape (walker, d), in any units.

    Raises:
        ArgumentError: Unless they are finite and span all d dimensions, to their own precision.

    Examples:
        >>> import ensemble
        >>> ensemble.validate_positions([[0, 0], [1, 0], [0, 1e-9]])
    """
    require_full_rank(as_positions(positions, "positions"), "positions")


def as_periods(periodic: Periodic | None, names: Sequence[str]) -> HostArray:
    """A row for each periodic coordinate, in order: its index, and the ends of its range."""
    if periodic is not None and not isinstance(periodic, Mapping):
        raise ArgumentError(
            f"periodic must be a dict of ranges, such as {{0: (0, 360)}}; got {periodic!r}."
        )
    rows: dict[int, list[float]] = {}
    for key, given in (periodic or {}).items():
        is_index = isinstance(key, int | np.integer) and -len(names) <= key < len(names)
        if not (is_index or key in names):
            raise ArgumentError(f"periodic takes names from {names} or their indices; got {key!r}.")
        axis = int(key) % len(names) if is_index else names.index(key)
        ends = on_host(given, f"periodic[{key!r}]")
        if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf or axis in rows:
            raise ArgumentError(
                f"periodic must give {names[axis]} one finite range (low, high); got {given!r}."
            )
        rows[axis] = [axis, *ends]
    return np.array(sorted(rows.values()), float).reshape(-1, 3)


def into_range(positions: HostArray, periods: HostArray) -> HostArray:
    """A copy in which periodic coordinates have been moved into range by whole periods."""
    moved = positions.copy()
    for axis, low, high in periods:
        column = moved[:, int(axis)]
        column -= (high - low) * np.floor((column - low) / (high - low))
        # Rounding can leave a value just outside.
        ends = np.array([low, high], column.dtype)
        column[column >= high] = np.nextafter(ends[1], ends[0])
        column[column < low] = np.nextafter(ends[0], ends[1])
    return moved


def as_logdensities(values: object, nwalkers: int) -> HostArray:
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


def as_blobs(values: object, nwalkers: int) -> HostArray:
    blobs = np.array(on_host(values, "blobs"), float)
    if blobs.shape[:1] != (nwalkers,):
        raise ArgumentError(f"blobs must have a row for each of {nwalkers} walkers; got {values}.")
    return blobs


def as_walker_ids(values: object, nwalkers: int) -> HostArray:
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
