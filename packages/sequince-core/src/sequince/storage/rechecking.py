"""Finding out whether a density has changed since a checkpoint was written."""

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sequince.errors import CheckpointError

Floats: TypeAlias = NDArray[np.floating]

_KEPT_AT_EACH_END = 16
_RANKS, _MOST_POINTS = 8, 256
_TRIAL, _LONGEST_TRIAL_SECONDS, _SECONDS = 3, 30.0, 5.0
_REPEATS, _NOISE_MARGIN = 8, 10


def keep_outside(kept: Floats | None, points: Floats, values: Floats) -> Floats:
    """A few of the points at which a density was -inf, to save for `require_unchanged`.

    Args:
        kept: What this function returned last time, or None.
        points: Points evaluated since, inside the support and outside it, shape (n, d).
        values: Their log densities, shape (n,).

    Returns:
        The earliest, which are the most spread out; the latest; and for each side of each
        coordinate, the point that is most nearly outside for that reason alone.
    """
    inside, outside = points[values > -np.inf], points[values == -np.inf]
    outside = outside if kept is None else np.concatenate([kept, outside])
    most = 2 * (_KEPT_AT_EACH_END + points.shape[1])
    if len(outside) <= most or not len(inside):
        return outside[:most]
    # A point beyond several bounds stays outside when only one of them is moved.
    low, high = inside.min(axis=0), inside.max(axis=0)
    width = np.tile(np.where(high > low, high - low, 1), 2)
    excess = np.maximum(np.hstack([low - outside, outside - high]) / width, 0)
    # Each side's share of a point's excess, shrunk if that may be too small to cross a bound.
    shares = excess / (excess.sum(axis=1, keepdims=True) + 0.1)
    ends = np.r_[:_KEPT_AT_EACH_END, len(outside) - _KEPT_AT_EACH_END : len(outside)]
    return outside[np.union1d(ends, shares.argmax(axis=0))]


def require_unchanged(
    name: str,
    density: Callable[[Floats], Floats],
    points: Floats,
    values: Floats,
    outside: Floats | None = None,
) -> None:
    """Evaluate some saved points again, and raise `CheckpointError` if the density differs.

    It checks 8 points from the highest value to the lowest, the extremes of each coordinate, and
    points whose value was -inf; as few as 3 if calls are slow. Rounding is allowed for. So is
    noise, which is measured by repeating the calls that differ.

    Args:
        name: The user's name for the density, such as "log_likelihood".
        density: From a NumPy array of shape (n, d) to log densities of shape (n,).
        points: Any number of saved points, shape (n, d).
        values: Their saved log densities, shape (n,), finite or -inf.
        outside: More points whose value was -inf, as from `keep_outside`.
    """
    if outside is not None:
        points = np.concatenate([points, outside])
        values = np.concatenate([values, np.full(len(outside), -np.inf, values.dtype)])
    with np.errstate(over="ignore"):
        is_narrow = points.dtype == np.float32 or bool((values.astype(np.float32) == values).all())

    def seconds_to_check(rows: NDArray[np.intp]) -> float:
        started = time.monotonic()
        _compare(name, density, points[rows], values[rows], is_narrow)
        return time.monotonic() - started + 1e-9

    # The first calls may include compiling or starting a pool, so the next ones give the speed.
    first, second, rest = np.split(_rows_to_check(points, values), [_TRIAL, 2 * _TRIAL])
    if seconds_to_check(first) < _LONGEST_TRIAL_SECONDS:
        seconds_to_check(rest[: int(_TRIAL * _SECONDS / seconds_to_check(second))])


def _rows_to_check(points: Floats, values: Floats) -> NDArray[np.intp]:
    """Rows inside the support from the best down, in turn with rows outside from the last back."""
    ranked = np.argsort(values, kind="stable")[::-1]
    inside, outside = np.split(ranked, [np.count_nonzero(values > -np.inf)])
    if len(inside) > _RANKS:
        # The extremes are the first to be cut off by a narrower support.
        extremes = np.union1d(points[inside].argmin(axis=0), points[inside].argmax(axis=0))
        ranks = np.linspace(0, len(inside) - 1, _RANKS, dtype=int)
        inside = inside[np.append(ranks, np.setdiff1d(extremes, ranks))]
    groups = [inside[:_MOST_POINTS], outside[:: len(outside) // _MOST_POINTS + 1]]
    turns = np.concatenate([np.arange(len(rows)) for rows in groups])
    return np.concatenate(groups)[np.argsort(turns, kind="stable")]


def _compare(
    name: str, density: Callable[[Floats], Floats], points: Floats, saved: Floats, is_narrow: bool
) -> None:
    # Another batch size, or compilation, changes the order of sums and so the last digits.
    relative, absolute = (1e-5, 5e-4) if is_narrow else (1e-12, 1e-5)
    low, high = np.full(len(saved), np.inf), np.full(len(saved), -np.inf)
    for repeat in range(1 + _REPEATS):
        if not len(points):
            return
        fresh = np.asarray(density(points.copy()), float)
        low, high = np.minimum(low, fresh), np.maximum(high, fresh)
        with np.errstate(invalid="ignore"):
            noise = np.where(high > low, _NOISE_MARGIN * (high - low), 0)
            differs = ~np.isclose(fresh, saved, relative, absolute + np.nan_to_num(noise))
        points, saved, low, high = points[differs], saved[differs], low[differs], high[differs]
        if repeat and not (high > low).any():
            break
    if len(points):
        raise CheckpointError(
            f"{name} has changed since the checkpoint was written: at {points[0].tolist()} it was "
            f"{saved[0]}, and is now {high[0]}. Restore the model, or start a new run with another "
            "checkpoint path."
        )
