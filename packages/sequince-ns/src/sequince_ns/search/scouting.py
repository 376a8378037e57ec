"""Looking for the peaks by direct ascents alone, when calls are scarce."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sequince_ns.likelihood import Likelihood, OutOfCalls, Sample, joined
from sequince_ns.search.ascent import Summit, ascend
from sequince_ns.search.landscape import scan_axes
from sequince_ns.search.leads import along_axes, cut_off

_MOST_CLIMBS, _VALLEY_TESTS = 12, 6
_AGREEING_CLIMBS = {False: 2, True: 5}
"""Those that must reach the best peak, by whether there are signs of others."""
_DEEPEST = 12.0
"""A peak whose mass seems this many nats below the best one's is passed over."""


class Scouted(NamedTuple):
    summits: list[Summit]
    """Those that matter, highest first."""
    num_climbs: int
    is_rugged: bool
    has_valleys: bool
    """Whether there are signs of other peaks, or of a curved ridge, that the climbs left open."""


def scout_peaks(
    likelihood: Likelihood, leads: Sample, calls: float, noise: float, rng: np.random.Generator
) -> Scouted:
    """Climb from one lead after another until several agree, or the count nears `calls`."""
    reached: list[Summit] = []
    waiting, is_rugged, has_valleys = leads, False, True
    best, others = None, leads
    with suppress(OutOfCalls):
        while waiting.size and len(reached) < _MOST_CLIMBS:
            before = likelihood.num_calls
            reached.append(ascend(likelihood, waiting.take(slice(1)), noise, reached))
            cost, waiting = likelihood.num_calls - before, waiting.take(slice(1, None))
            earlier, best = best, max(reached, key=_log_mass)
            if best is not earlier:
                others, last = along_axes(likelihood, best.sample.points[0])
                waiting, tested = joined(others.best(2), waiting), leads.take(slice(_VALLEY_TESTS))
                towards = np.repeat(best.sample.points, tested.size, axis=0)
                had_valleys, has_valleys = has_valleys and earlier is not None, True
                if not (others.size or cut_off(likelihood, tested, towards, last).size):
                    has_valleys = False
                elif not had_valleys:
                    is_rugged, _ = scan_axes(likelihood, best.sample.points, noise, rng)
            agreeing = sum(summit is best for summit in reached)
            if agreeing >= _AGREEING_CLIMBS[has_valleys] or likelihood.num_calls + cost > calls:
                break
    # If enough climbs all end at one peak, the valleys were only bends on the way there.
    if len(reached) >= _AGREEING_CLIMBS[True] and all(each is best for each in reached):
        has_valleys = bool(others.size)
    distinct = sorted({id(each): each for each in reached}.values(), key=_log_mass, reverse=True)
    summits = [each for each in distinct if _log_mass(each) > _log_mass(distinct[0]) - _DEEPEST]
    return Scouted(summits, len(reached), is_rugged, has_valleys)


def _log_mass(summit: Summit) -> float:
    return summit.log_mass
