"""Finding out whether a density has changed since a checkpoint was written."""

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sequince.errors import CheckpointError

Floats: TypeAlias = NDArray[np.floating]

_MOST_INSIDE, _MOST_OUTSIDE = 8, 64
_FEWEST_POINTS, _SECONDS = 3, 20.0
_REPEATS, _NOISE_MARGIN = 8, 10


def keep_outside(kept: Floats | None, points: Floats, values: Floats) -> Floats:
    """A few of the points at which a density was -inf, to save for `require_unchanged`.

    Args:
        kept: What this function returned last time, or None.
        points: Points evaluated since, shape (n, d).
        values: Their log densities, shape (n,).

    Returns:
        At most 64 points: the earliest, which are the most spread out, and the latest.
    """
    outside = points[values == -np.inf]
    outside = outside if kept is None else np.concatenate([kept, outside])
    half = _MOST_OUTSIDE // 2
    return np.concatenate([outside[:half], outside[half:][-half:]])


def require_unchanged(
    name: str,
    density: Callable[[Floats], Floats],
    points: Floats,
    values: Floats,
    outside: Floats | None = None,
) -> None:
    """Evaluate some saved points again, and raise `CheckpointError` if the density differs.

    It checks up to 8 points from the lowest value to the highest, and up to 64 whose value was
    -inf; fewer if that would take over 20 seconds. Rounding is allowed for. So is noise, which is
    measured by repeating the calls that differ.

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
    rows, started = _rows_to_check(values), time.monotonic()
    first, rest = rows[:_FEWEST_POINTS], rows[_FEWEST_POINTS:]
    _compare(name, density, points[first], values[first], is_narrow)
    rest = rest[: int(_FEWEST_POINTS * _SECONDS / (time.monotonic() - started + 1e-9))]
    _compare(name, density, points[rest], values[rest], is_narrow)


def _rows_to_check(values: Floats) -> NDArray[np.intp]:
    """Rows inside the support from the best down, in turn with rows outside from the last back."""
    ranked = np.argsort(values, kind="stable")[::-1]
    inside, outside = np.split(ranked, [np.count_nonzero(values > -np.inf)])
    groups = [
        rows[np.linspace(0, len(rows) - 1, min(len(rows), most), dtype=int)]
        for rows, most in ((inside, _MOST_INSIDE), (outside, _MOST_OUTSIDE))
    ]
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
