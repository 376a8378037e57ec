"""The shells of a run as the dead points of classic nested sampling, which anesthetic reads."""

import math

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ResultError
from sequince_ns.nested.shells import NestedSamplingLevel, Shells

_NEGLIGIBLE_NATS = 1e3


def dead_points(
    shells: Shells, levels: list[NestedSamplingLevel]
) -> tuple[HostArray, HostArray, HostArray]:
    """The shells as classic nested sampling: points, log likelihoods in order, and birth contours.

    Each shell is resampled to equal prior masses, and becomes a row of deaths. The live count is
    such that they shrink the volume as the level did, and births at the threshold make it up again.
    No particle has a birth contour of its own: they are dealt in order, and fix only those counts.
    """
    if not levels or not levels[-1].terminal or levels[-1].particles is None:
        raise ResultError("Only a finished run that stored its shells has a nested form.")
    _, weights, values = shells.posterior()
    floor = float(values.min()) - max(_NEGLIGIBLE_NATS, 1e-9 * abs(float(values.min())))
    by_level = np.split(weights, np.cumsum([len(level.particles) for level in levels])[:-1])
    parts, later, owed = [], 0, 0.0
    for level, shares in zip(levels[::-1], by_level[::-1], strict=True):
        points, deaths, masses = _whole_shell(level, shares, levels[-1].log_evidence, floor)
        count, survivors = 1 / (masses @ masses) if len(masses) else 0, 0
        if not level.terminal:
            # The live count cannot fall without deaths, so a level is thinned to fit the next.
            kept = level.survival_fraction
            survivors = round(min(count * kept / max(1 - kept, 1e-12), later)) if count else later
            # What rounding leaves of one level's shrinkage is made up in the next.
            owed -= math.log(kept)
            count = max(round((survivors + 1) * math.expm1(owed)), 0) if count else 0
            owed -= math.log1p(count / (survivors + 1))
        marks = (np.arange(round(count)) + 0.5) / max(round(count), 1)
        rows = np.searchsorted(np.cumsum(masses), marks)
        births = np.full(later - survivors, max(level.upper_threshold, floor))
        parts.append((points[rows], deaths[rows], births))
        later = survivors + len(rows)
    points, deaths, births = map(np.concatenate, zip(*reversed(parts), strict=True))
    return points, deaths, np.concatenate([np.full(later, -math.inf), births])


def _whole_shell(
    level: NestedSamplingLevel, shares: HostArray, log_evidence: float, floor: float
) -> tuple[HostArray, HostArray, HostArray]:
    """A shell's points in order, their log likelihoods, and their parts of its prior mass."""
    # Points of zero likelihood are not stored, yet their volume counts. NaN rows stand for them.
    order = np.argsort(level.log_likelihoods)
    unstored = max(level.num_shell_particles - len(order), 0), 0
    points = np.pad(level.particles[order], (unstored, (0, 0)), constant_values=np.nan)
    deaths = np.pad(level.log_likelihoods[order].astype(float), unstored, constant_values=floor)
    shares = np.pad(shares[order], unstored)
    # A posterior weight gives the prior mass unless it underflowed. The rest share what is left.
    known, masses = shares > 1e-290, np.zeros(len(shares))
    log_masses = np.log(shares[known]) + (log_evidence - deaths[known])
    masses[known] = np.exp(log_masses - level.log_prior_volume)
    masses[~known] = max(1 - level.survival_fraction - masses.sum(), 1e-300) / max(
        (~known).sum(), 1
    )
    return points, deaths, masses / masses.sum()
