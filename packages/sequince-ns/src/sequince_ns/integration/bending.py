"""Giving a part on a thin curved ridge the coordinates of a `Bend`.

A search loses the ends of such a ridge, and a regression on its points cannot say where they lie.
No draw would reach them, so nothing would show that a few percent of the evidence is missing. A
bend follows the likelihood itself, to four standard deviations.
"""

from functools import partial

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import Transform
from sequince.proposals.mean_field import Peak
from sequince_ns.integration.parts import Part
from sequince_ns.likelihood import Likelihood, OutOfCalls, within_reach
from sequince_ns.proposal.bends import fit_bend
from sequince_ns.proposal.bijections import on_host
from sequince_ns.proposal.warps import misfit, ridge_inputs

_PROBES = 8
"""Each can shorten a step tenfold."""
_STEP = 0.3
"""The step that measures a slope, in conditional spreads. It is long, to stand above rounding."""
_WILDEST = 1e12
_SLACK = 1.0
"""How much worse a bend may fit the known points, in nats, since it also covers unknown ones."""


def bent(part: Part, plain: Transform, likelihood: Likelihood, rng: np.random.Generator) -> Part:
    """The part with a bend, if it lies on such a ridge. That may take a third of the calls left.

    The ridge is judged in the coordinates of `plain`, where a uniform prior does not curve it.
    """
    points, shares = part.sample.points, part.weights
    judged, _ = on_host(plain.fit(points, shares).forward)(points)
    if not (inputs := ridge_inputs(judged, shares)):
        return part
    spreads, known = points.std(axis=0), part.fit.clusters.points
    middle = points[np.argmin(np.square((points - shares @ points) / spreads).sum(axis=1))]
    limit, likelihood.limit = likelihood.limit, likelihood.num_calls + likelihood.calls_left / 3
    try:
        scales = _conditional_scales(likelihood, middle, spreads)
        furthest = np.abs(known).max(axis=0, keepdims=True)
        log_posterior = partial(_by_differences, likelihood, furthest, _STEP * scales)
        bend = fit_bend(log_posterior, Peak(middle, np.log(scales), 0), rng, inputs)
    except OutOfCalls:
        bend = None
    finally:
        likelihood.limit = limit
    # A bend that was fitted to noise may send the known points beyond any number.
    if bend is None or not np.abs(bend.straightened(known)[0]).max() < _WILDEST:
        return part
    old, new = part.fit.distribution.bijection, bend.fit(points, shares)
    loss = misfit(new, points, shares) - misfit(old, points, shares)
    return part.with_bend(bend) if loss < _SLACK else part


@np.errstate(all="ignore")
def _conditional_scales(likelihood: Likelihood, point: HostArray, spreads: HostArray) -> HostArray:
    """Steps that lower the log posterior by half a nat. Shorter ones would measure its noise."""
    steps = spreads
    for _ in range(_PROBES):
        values = likelihood.at(np.vstack([point + np.diag(steps), point - np.diag(steps), point]))
        above, below = values.log_posteriors[:-1].reshape(2, -1) - values.log_posteriors[-1]
        steps = np.fmin(steps * np.clip(np.abs(above + below) ** -0.5, 0.1, 10), spreads)
    return steps


@np.errstate(all="ignore")
def _by_differences(
    likelihood: Likelihood, known: HostArray, steps: HostArray, points: HostArray
) -> tuple[HostArray, HostArray]:
    """The log posterior and its gradient; or -inf and zeros, where either cannot be had."""
    is_near = within_reach(points, known)
    around = points[is_near, None] + np.vstack([0 * steps, np.diag(steps), -np.diag(steps)])
    values = np.full((len(points), around.shape[1]), -np.inf)
    values[is_near] = likelihood.at(around.reshape(-1, len(steps))).log_posteriors.reshape(
        around.shape[:2]
    )
    is_finite = np.isfinite(values.sum(axis=1))
    slopes = np.subtract(*np.hsplit(values[:, 1:], 2)) / (2 * steps)
    return np.where(is_finite, values[:, 0], -np.inf), np.where(is_finite[:, None], slopes, 0)
