"""Placing dated rows on their calendar, so that an absent period becomes a gap.

Only a program that has imported pandas can hold its objects, so this module never imports it.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sequince.errors import ArgumentError

_DAY = np.timedelta64(1, "D")
_MONTH_EDGE = 4
"""A month's first or last business day is within this many days of its first or last day."""
_REGULAR_SHARE = 0.25
"""On a regular calendar, at least this share of the steps are the shortest one."""
_ROUNDING = 1e-3
"""Clock times that miss their place by under this share of a step were only rounded."""
_NUM_REMEMBERED = 64
BY_POSITION = "To take each row as one step, pass values without their index, by .to_numpy()."


def to_ticks(dates: Any) -> NDArray[np.int64]:
    """Enough of the last dates to tell their calendar, as whole numbers for a file."""
    last = dates[-_NUM_REMEMBERED:]
    return (last.as_unit("us") if hasattr(last, "as_unit") else last).asi8


def from_ticks(ticks: NDArray[np.int64] | None, like: Any) -> Any:
    """The inverse of `to_ticks`, as an index of the kind of `like`."""
    if ticks is None:
        return like[:0]
    if hasattr(like, "from_ordinals"):
        return like.from_ordinals(ticks, freq=like.freq)
    return type(like)(ticks, dtype=like[:0].as_unit("us").dtype)


def in_order(name: str, dates: Any, earlier: Any = ()) -> NDArray[np.intp]:
    """The rows from the earliest date to the latest. All must follow the `earlier` dates."""
    if len(earlier) and dates.min() <= earlier[-1]:
        raise ArgumentError(
            f"{name} has the date {dates.min()}, and this stream has reached {earlier[-1]}."
        )
    if dates.hasnans:
        raise ArgumentError(f"{name} has no date in row {dates.isna().argmax()}.")
    if not dates.is_unique:
        raise ArgumentError(
            f"{name} has the date {dates[dates.duplicated()][0]} more than once. Put the readings "
            f"of one date in one row. {BY_POSITION}"
        )
    return dates.argsort()


def calendar(dates: Any) -> Any:
    """Sorted `dates` with the periods that they lack. Uneven spacing is an error."""
    pandas = sys.modules["pandas"]
    is_period = isinstance(dates, pandas.PeriodIndex)
    if len(dates) < 3 - is_period:
        return dates
    counts, to_dates = _counted(dates)
    steps = np.diff(counts)
    step = dates.freq.n if is_period else steps.min()
    if (steps == step).all() or _are_trading_days(dates):
        return dates
    if (steps % step).any() or (not is_period and np.mean(steps == step) < _REGULAR_SHARE):
        usual = np.median(steps)
        row = np.argmax((steps < usual) | (steps % usual != 0))
        raise ArgumentError(
            f"emissions are unevenly spaced: {dates[row]} is followed by {dates[row + 1]}, and the "
            f"model takes equal steps. Resample them, or let the transition vary. {BY_POSITION}"
        )
    if (length := (counts[-1] - counts[0]) // step + 1) > 1000 * len(dates):
        row = steps.argmax()
        raise ArgumentError(
            f"emissions jump from {dates[row]} to {dates[row + 1]}, so their {len(dates):,} rows "
            f"span {length:,} periods. If that is meant, add the gaps by .asfreq(). {BY_POSITION}"
        )
    absent = np.setdiff1d(np.arange(counts[0], counts[-1], step), counts)
    return dates.append(to_dates(absent)).sort_values().rename(dates.name)


def _counted(dates: Any) -> tuple[NDArray[np.int64], Any]:
    """Each date as a count of months, days or clock ticks, and the way back from such counts."""
    pandas = sys.modules["pandas"]
    if isinstance(dates, pandas.PeriodIndex):
        return dates.asi8, lambda counts: pandas.PeriodIndex.from_ordinals(counts, freq=dates.freq)
    if (wall := _daily_wall_times(dates)) is None:
        counts, size = _without_rounding(dates.asi8 - dates.asi8[0])
        return (
            counts,
            lambda counts: (
                dates[0] + pandas.to_timedelta((counts * size).astype(np.int64), unit=dates.unit)
            ),
        )

    def local(times: Any) -> Any:
        is_summer = np.ones(len(times), bool)
        return pandas.DatetimeIndex(times).tz_localize(dates.tz, is_summer, "shift_forward")

    days, months = (wall - wall[0]).days.to_numpy(), (12 * wall.year + wall.month).to_numpy()
    is_end = wall.days_in_month - wall.day < _MONTH_EDGE
    is_monthly = is_end.all() or wall.day.max() - wall.day.min() < _MONTH_EDGE
    if not is_monthly or np.diff(days).min() < 28 - _MONTH_EDGE or len(set(months)) < len(months):
        return days, lambda counts: local(wall[0] + counts * _DAY)
    offset = pandas.offsets.MonthEnd(0) if wall.is_month_end.all() else 0 * _DAY
    return months - months[0], lambda counts: local(
        [wall[0] + pandas.DateOffset(months=int(count)) + offset for count in counts]
    )


def _without_rounding(ticks: NDArray[np.int64]) -> tuple[NDArray[np.int64], float]:
    """Counts and their size in ticks, which is a whole step if that is rounded, as 1/30 s is."""
    steps = np.diff(ticks)
    size = steps[steps < 1.5 * steps.min()].mean()
    counts = np.rint(steps / size).astype(np.int64)
    if (steps % steps.min()).any() and np.abs(steps / size - counts).max() < _ROUNDING:
        return np.append(0, counts.cumsum()), size
    return ticks, 1


def _daily_wall_times(dates: Any) -> Any:
    """The local times, if all are at one time of day: a day is 23 or 25 hours as clocks change."""
    if not isinstance(dates, sys.modules["pandas"].DatetimeIndex):
        return None
    wall = dates.tz_localize(None)
    return wall if (wall - wall.normalize()).nunique() == 1 else None


def _are_trading_days(dates: Any) -> bool:
    wall = _daily_wall_times(dates.to_timestamp() if hasattr(dates, "to_timestamp") else dates)
    return wall is not None and wall.dayofweek.max() < 5 and np.diff(wall).min() == _DAY


def following(dates: Any, count: int) -> Any:
    """The next `count` dates of a `calendar`. Trading days go on with no holidays."""
    pandas = sys.modules["pandas"]
    if isinstance(dates, pandas.PeriodIndex):
        if (np.diff(dates.asi8) == dates.freq.n).all():
            return pandas.period_range(dates[-1] + 1, periods=count)
        return following(dates.to_timestamp(), count).to_period(dates.freq)
    frequency = dates.freq or dates.inferred_freq or ("B" if _are_trading_days(dates) else None)
    if frequency is not None:
        spaced = pandas.timedelta_range if dates.dtype.kind == "m" else pandas.date_range
        return spaced(dates[-1], periods=count + 1, freq=frequency, unit=dates.unit)[1:]
    counts, to_dates = _counted(dates)
    return to_dates(counts[-1] + np.diff(counts).min() * np.arange(1, count + 1))
