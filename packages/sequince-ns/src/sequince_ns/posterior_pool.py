"""The weighted posterior points that the refinement's proposals are fitted to."""

from typing import Any

import numpy as np

from sequince import weights
from sequince.arrays.backend import Array, Key
from sequince.model.priors import log_standard_normal
from sequince.smc.results import SMCResult
from sequince.smc.state import ParticleState, Points
from sequince.smc.targets import Target
from sequince.statistics import resamplers
from sequince_ns.nested.shells import Shells
from sequince_ns.scouting import Mode

_FLATTENING = 0.3
_LEAST_MODE_SHARE = 0.03
"""A scouted mode's mass is rough, so none starts with too little of the pool to be fitted."""


def starting_pool(
    shells: Shells, modes: list[Mode], doubted: SMCResult | None, target: Target, key: Key
) -> tuple[ParticleState, dict[str, Any]]:
    """The state and metadata that the rounds start from, given the `modes` that scouting found.

    A `doubted` refinement may have been right, and have found a mode that no exploration does. Its
    pool is kept, so that the mode cannot vanish along with the doubt.

    The outskirts are shell particles drawn with much flatter weights than the posterior's. Fitting
    to them as well covers the places that hold a percent of the evidence in a very different
    volume, such as the two ends of a funnel.
    """
    explored = _without_negligible(Mode(*shells.posterior(), shells.log_evidence))
    parts, scouted = [explored, *modes], [mode.log_mass for mode in modes]
    if doubted is not None:
        last = doubted.state
        parts.append(Mode(last.particles, last.weights, last.log_likelihood, explored.log_mass))
        scouted += doubted.context.metadata["scouted_log_masses"]
    particles, shares, log_likelihoods, log_masses = zip(*parts, strict=True)
    masses = np.maximum(weights.normalize(np.array(log_masses)), _LEAST_MODE_SHARE)
    labels = np.repeat(np.arange(len(masses)), [len(part) for part in shares])
    everything = np.concatenate(particles)
    points = Points(everything, log_standard_normal(everything), np.concatenate(log_likelihoods))
    pool, rows = _thinned(points, np.concatenate(shares) * masses[labels], target, key)
    outer, _ = resamplers.systematic(key, explored.shares**_FLATTENING, len(rows) // 2 + 1)
    return pool, {
        "outskirts": tuple(part[outer] for part in points),
        "first_clusters": {
            "particles": pool.particles,
            "weights": pool.weights,
            "labels": labels[rows],
        },
        "scouted_log_masses": scouted,
    }


def _without_negligible(mode: Mode) -> Mode:
    """Most of a deep run's particles have no weight even when flattened, and take much memory."""
    kept = (mode.shares / mode.shares.max()) ** _FLATTENING > 1e-4
    return Mode(mode.particles[kept], mode.shares[kept], mode.log_likelihoods[kept], mode.log_mass)


def pooled(
    pool: ParticleState, worth: float, found: Points, log_weights: Array, key: Key
) -> tuple[ParticleState, float]:
    """The pool with a round's draws added, each part counting as much as it is worth."""
    if not len(log_weights):
        return pool, worth
    # Capping the weights keeps one lucky draw from taking over the fit.
    capped = np.minimum(weights.normalize(log_weights), len(log_weights) ** -0.5)
    added = float(capped.sum() ** 2 / (capped @ capped))
    shares = np.concatenate([pool.weights * worth, capped * (added / capped.sum())])
    points = Points(*map(np.concatenate, zip(pool.points, found, strict=True)))
    return _thinned(points, shares, pool.cache_owner, key)[0], worth + added


def _thinned(points: Points, shares: Array, owner: Any, key: Key) -> tuple[ParticleState, Array]:
    """As many of the weighted points as a fit has use for, and their rows."""
    ndim = points.particles.shape[1]
    size = max(min(1500 * ndim, 6000), 25 * ndim**2)
    rows, counts = np.unique(resamplers.systematic(key, shares, size)[0], return_counts=True)
    state = ParticleState(points.particles[rows], np.log(counts))
    state = state.with_points(Points(*(part[rows] for part in points)))
    return state.replace(cache_owner=owner), rows
