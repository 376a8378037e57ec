"""A cut through a prior, and the share of the prior that it leaves."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.arguments import require_callable
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.distributions.stand_ins import with_stand_ins
from sequince.model.evaluation import Evaluated
from sequince.model.layout import Layout
from sequince.model.pointwise import Each, NotPointwise, in_groups

ALLOWED_SHARE = "share of the prior within the constraint"
"""The name of `Share.rough` among a checkpoint's settings."""

_SHIFTS, _FIRST_DRAWS, _MOST_DRAWS = 32, 2**9, 2**17
"""The draws are for each shift."""
_MOST_ELEMENTS = 2**21
_CHECKED_POINTS, _POINTS_BETWEEN_CHECKS = 8, 4096
"""A check takes that many for each answer of each branch. A random few would miss a rare one."""
_ERROR_SHARE = 0.3
"""Of the error that is asked of the evidence. It then takes a tenth of the variance."""


class Constraint:
    """From points of shape (n, d) to whether each is allowed.

    Args:
        function: The user's, of a dict of the entries.
        layout: Where those are in a point.
        vectorized: `function` takes a batch. Otherwise it gets one only as `Each`, and only for as
            long as that gives its own answers.
    """

    def __init__(self, function: Callable[[Any], Any], layout: Layout, vectorized: bool) -> None:
        require_callable("constraint", function)
        self.function, self._layout, self._vectorized = function, layout, vectorized
        self._takes_each, self._unchecked = True, _POINTS_BETWEEN_CHECKS

    @np.errstate(all="ignore")
    def __call__(self, points: HostArray) -> HostArray:
        if self._vectorized:
            return _as_flags(self.function(self._layout.of_batch(points.copy())), len(points))
        if self._takes_each and len(points) > 4 * _CHECKED_POINTS:
            # An error is left for the function as it was written to raise.
            with suppress(Exception, NotPointwise):
                return self._together(points)
            self._takes_each = False
        return self._in_turn(points)

    def _together(self, points: HostArray) -> HostArray:
        function, flags = with_stand_ins(self.function, True), np.empty(len(points), bool)
        groups = in_groups(lambda group: function(self._layout.each(group)), points)
        for rows, answer in groups:
            is_each = type(answer) is Each
            flags[rows] = _as_flags(*(answer.rows, len(answer.rows)) if is_each else ([answer], 1))
        self._unchecked += len(points)
        if self._unchecked >= _POINTS_BETWEEN_CHECKS:
            branches = [np.arange(len(points))[rows] for rows, _ in groups]
            sides = [rows[flags[rows] == answer] for rows in branches for answer in (False, True)]
            self._unchecked, few = 0, np.concatenate([rows[:_CHECKED_POINTS] for rows in sides])
            if (self._in_turn(points[few]) != flags[few]).any():
                raise NotPointwise
        return flags

    def _in_turn(self, points: HostArray) -> HostArray:
        answers: list[Any] = []
        try:
            answers.extend(map(self.function, self._layout.in_turn(points)))
        except Exception as error:
            at = self._layout.describe(points[len(answers)])
            error.add_note(f"constraint was called with a dict of {at}")
            raise
        return _as_flags(answers, len(points))


def _as_flags(returned: Any, count: int) -> HostArray:
    """A number other than 0 or 1 is more likely a log probability or a margin than a truth."""
    flags = np.asarray(returned, dtype=object if isinstance(returned, list) else None)
    if flags.shape == (count,):
        with suppress(ValueError, TypeError):
            if flags.dtype == bool or ((flags == 1) | (flags == 0)).all():
                return flags.astype(bool)
    odd = returned
    if isinstance(returned, list):
        odd = next((each for each in returned if np.ndim(each) or each not in (0, 1)), returned)
    raise ArgumentError(
        f"constraint must return True or False for each point; got {odd!r:.200}. To require "
        "several things, join them with `and`, or use np.all."
    )


def where_allowed(
    constraint: Constraint | None, evaluate: Callable[[HostArray], Evaluated], points: HostArray
) -> Evaluated:
    """Evaluate only the allowed points. The others get -inf, and blobs of NaN."""
    if constraint is None or (is_allowed := constraint(points)).all():
        return evaluate(points)
    values, blobs = np.full(len(points), -math.inf), None
    if is_allowed.any():
        values[is_allowed], found = evaluate(points[is_allowed])
        if found is not None:
            blobs = np.full((len(points), *found.shape[1:]), np.nan)
            blobs[is_allowed] = found
    return Evaluated(values, blobs)


class Share(NamedTuple):
    """The part of a prior that its constraint allows, by which the evidence is divided."""

    log: float = 0.0
    error: float = 0.0
    """The standard error of `log`."""
    rough: float = 1.0
    """The share among the first draws. It depends on the seed, but not on the error asked for."""

    def leaves(self, error: float) -> float:
        """The error that the sampler may add, for the two together to be `error` if they can."""
        return math.sqrt(error**2 - min(self.error, error / 2) ** 2) if self.error else error

    def divide(self, log_evidence: float, error: float) -> tuple[float, float]:
        return log_evidence - self.log, math.hypot(error, self.error)


def measure_share(
    allows: Callable[[HostArray], HostArray], ndim: int, rng: np.random.Generator, error: float
) -> Share:
    """Count the normal points that `allows`, until the count adds little to `error`.

    They are Sobol points under independent random shifts, whose spread gives the standard error.
    """
    from scipy import special
    from scipy.stats import qmc

    sobol, shifts = qmc.Sobol(ndim, rng=rng), rng.random((_SHIFTS, 1, ndim))
    block = 2 ** int(np.clip(math.log2(_MOST_ELEMENTS / _SHIFTS / ndim), 0, 9))
    counts, drawn, found = np.zeros(_SHIFTS), 0, list[Share]()
    while drawn < _MOST_DRAWS and not (found and found[-1].error <= _ERROR_SHARE * error):
        for _ in range(0, more := max(drawn, _FIRST_DRAWS), block):
            cube = np.maximum((sobol.random(block) + shifts) % 1, 1e-16).reshape(-1, ndim)
            counts += allows(special.ndtri(cube)).reshape(_SHIFTS, -1).sum(axis=1)
        drawn += more
        share, spread = counts.mean() / drawn, counts.std(ddof=1) / drawn / math.sqrt(_SHIFTS)
        log, spread = (math.log(share), spread / share) if share else (-math.inf, math.inf)
        found.append(Share(log, float(spread), float(share)))
    if counts.sum() < _SHIFTS:
        raise ArgumentError(
            f"constraint allows only {counts.sum():.0f} of {_SHIFTS * drawn:,} draws of the prior. "
            "Narrow the prior, or build the constraint into it, with sequince.ordered or with "
            "entries that are functions of earlier ones."
        )
    return found[-1]._replace(rough=found[0].rough)
