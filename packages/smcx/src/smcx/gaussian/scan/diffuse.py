"""An exact diffuse start, as a regression beside the ordinary filter.

The initial state is a proper Gaussian plus unknown coefficients δ with a flat prior. Given δ, the
filter's covariances are the ordinary ones and its means are linear in δ, so each standardised
innovation is one row of a least-squares problem. Givens rotations solve that as the rows arrive.
They treat every column alike whatever its units, and hold little information as a small number,
where a covariance would hold it as a huge one that has to cancel later.

Flat plus proper is flat, so the proper part is ours to choose. With a variance near the noise's,
the filter given δ is stable, and no row of the regression is free of noise.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.scan.elimination import eliminate, substitute
from smcx.gaussian.scan.factors import Factor, resolution
from smcx.gaussian.scan.loops import product
from smcx.gaussian.scan.rules import anywhere, divide, zeroed
from smcx.gaussian.scan.update import Update

# Every weight starts at the first value, too small to matter: from zero, the rotations would have
# no derivative. A coefficient is determined once its weight passes the second.
_WEIGHTS = {"float64": (1e-140, 1e-100), "float32": (1e-30, 1e-21)}


class Regression(NamedTuple):
    """What is known of δ: (I + slopes) @ δ = values + independent errors of variance 1/weights."""

    effects: Array
    """Of each coefficient on the filtered mean, shape (coefficients, states)."""
    slopes: Array
    values: Array
    weights: Array
    norms: Array
    """For each column, the summed squares of the terms that made it, which bound its error."""
    units: Array
    """Of each coefficient, in the caller's units of its state."""
    log_volume: Array
    """The squared volume of a unit of the undetermined coefficients, in the caller's units."""

    def is_determined(self) -> Array:
        return self.weights > _WEIGHTS[self.weights.dtype.name][1]

    def variances(self) -> Array:
        """Of the errors, or zero for one that is undetermined."""
        return divide(jnp.ones_like(self.weights), self.weights, self.is_determined())

    def sources(self) -> Array:
        """The loadings of δ on the independent errors."""
        return substitute(self.slopes)


def begin(terms: Terms, prior: Factor, directions: Array) -> tuple[Factor, Regression]:
    """The proper part of the prior, and the regression before any data.

    Each row of `directions` picks out one diffuse state, or is zero.
    """
    dtype, count = prior.variances.dtype, len(directions)
    limit = jnp.finfo(dtype).maxexp // 2 - 8
    # Powers of two scale without rounding.
    powers = jnp.round(_log_units(lax.stop_gradient(terms)) / math.log(2)).clip(-limit, limit)
    powers = jnp.where(directions, powers[None], 0).sum(axis=1)
    units = jnp.ldexp(jnp.ones(count, dtype), powers.astype(jnp.int32))
    effects = jnp.where(directions, units[:, None], 0)
    zeros = jnp.zeros(count, dtype)
    return prior._replace(variances=prior.variances + (effects**2).sum(axis=0)), Regression(
        effects=effects,
        slopes=jnp.zeros((count, count), dtype),
        values=zeros,
        weights=zeros + _WEIGHTS[dtype.name][0],
        norms=zeros,
        units=units,
        log_volume=powers.sum() * math.log(4),
    )


def _log_units(terms: Terms) -> Array:
    """For each state, the least change that could move some emission by as much as its noise."""

    def log_largest(matrix: Array) -> Array:
        return jnp.log(jnp.abs(matrix).reshape(-1, *matrix.shape[-2:]).max(axis=0, initial=0))

    def log_deviations(stage: str) -> Array:
        variances = jnp.atleast_2d(jnp.diagonal(terms[f"{stage}_covariance"], 0, -2, -1))
        least = variances.min(axis=0, where=variances > 0, initial=jnp.inf)
        return jnp.where(least < jnp.inf, jnp.log(least) / 2, -jnp.inf)

    links = log_largest(terms["transition_matrix"])
    # Going round a cycle of states must not make a path stronger without end.
    links -= jnp.maximum((links + links.T).max() / 2, 0)

    def lengthen(held: tuple[Array, ...]) -> tuple[Array, ...]:
        longer = jnp.maximum(held[0], (held[0][:, :, None] + links[None]).max(axis=1))
        return longer, (longer > held[0] + 0.1).any(), held[2] + 1

    start: tuple[Array, ...] = (
        log_largest(terms["observation_matrix"]),
        jnp.asarray(True),
        jnp.asarray(0),
    )
    paths = lax.while_loop(lambda held: held[1] & (held[2] < len(links)), lengthen, start)[0]
    shocks, prior = ((paths + log_deviations(s)[None]).max(1) for s in ("transition", "initial"))
    noise = jnp.maximum(log_deviations("observation"), shocks)
    units = jnp.zeros_like(links[0])
    for scales in (jnp.zeros_like(noise), prior, noise):
        ratios = scales[:, None] - paths
        least = ratios.min(axis=0, where=jnp.isfinite(ratios), initial=jnp.inf)
        units = jnp.where(least < jnp.inf, least, units)
    return units


def advance(
    known: Regression,
    update: Update,
    transition: Array,
    observation: Array,
    given: Fields,
) -> tuple[Regression, Fields, Array]:
    """Add one time's rows to the regression, and average that time's fields, `given` δ = 0, over δ.

    Also returns the effects of δ on the residual.
    """
    count, is_random = len(observation), update.inverse_deviations != 0
    predicted = product(known.effects, transition.T)
    residuals = -product(predicted, observation.T)
    changes = product(residuals, update.gain)
    filtered = predicted + changes[:, count:]
    filtered = zeroed(filtered, jnp.abs(filtered) <= resolution(filtered) * jnp.abs(predicted))
    bounds = jnp.abs(update.gain[:, :count]) * update.inverse_deviations[None]
    for matrix in (observation.T, transition.T, known.effects):
        bounds = product(jnp.abs(matrix), bounds)
    innovations = jnp.where(is_random, given["standardized_innovations"], 0)
    columns = -changes[:, :count] * update.inverse_deviations[None]
    rows = columns.T, innovations, lax.stop_gradient(bounds).T
    found: tuple[Array, Array]
    after, found = lax.scan(_absorb, known._replace(effects=filtered), rows)
    squares, standardized = found

    was, now = known.is_determined(), after.is_determined()
    is_new = jnp.any(was != now)
    volume = lax.cond(anywhere(is_new), _log_volume, lambda same: same.log_volume, after)
    after = after._replace(log_volume=jnp.where(is_new, volume, after.log_volume))
    growth = jnp.log(jnp.where(now, after.weights, 1) / jnp.where(was, known.weights, 1)).sum()
    growth += after.log_volume - known.log_volume
    increment = update.log_scale - 0.5 * (squares.sum() + growth)
    is_ruled_out = update.is_certain.any() & (given["log_evidence_increments"] == -jnp.inf)
    fields = {
        "log_evidence_increments": jnp.where(is_ruled_out, -jnp.inf, increment),
        "standardized_innovations": jnp.where(is_random, standardized, jnp.nan),
    }
    for stage, effects, regression in (
        ("predicted", predicted, known),
        ("filtered", filtered, after),
    ):
        names = f"{stage}_means", f"{stage}_covariances"
        moments = given[names[0]], given[names[1]], effects, update.magnitudes
        fields |= zip(names, average(regression, regression.sources(), *moments), strict=True)
    return after, fields, residuals


def _absorb(
    known: Regression, entry: tuple[Array, Array, Array]
) -> tuple[Regression, tuple[Array, Array]]:
    """Rotate in one row, without square roots (Gentleman's method), leaving its residual."""
    columns, target, bounds = entry
    norms, indices = known.norms + bounds**2, jnp.arange(len(columns))
    was_determined = known.is_determined()

    def rotate(held: tuple[Array, ...], pivot: tuple[Array, ...]) -> tuple[Any, Any]:
        (rest, target, weight, share), (index, slopes, value, before, norm, was) = held, pivot
        own = rest[index]
        own = zeroed(own, ~was & (share * own**2 <= _tolerance(own) ** 2 * norm))
        after = before + weight * own**2
        kept, taken = divide(before, after, True), divide(weight * own, after, True)
        share = share * jnp.where(was, lax.stop_gradient(kept), 1)
        mixed = jnp.where(indices > index, kept * slopes + taken * rest, 0)
        left = rest - own * slopes, target - own * value, weight * kept, share
        return left, (mixed, kept * value + taken * target, after)

    one = jnp.ones_like(target)
    pivots = indices, known.slopes, known.values, known.weights, norms, was_determined
    (_, target, weight, _), mixed = lax.scan(rotate, (columns, target, one, one), pivots)
    known = known._replace(slopes=mixed[0], values=mixed[1], weights=mixed[2], norms=norms)
    is_spent = jnp.any(known.is_determined() != was_determined)
    standardized = target * jnp.sqrt(jnp.where(is_spent, 1, weight))
    return known, (weight * target * target, jnp.where(is_spent, jnp.nan, standardized))


def _tolerance(like: Array) -> float:
    """A direction that the data never reach gathers rounding error at every step."""
    return float(jnp.finfo(like.dtype).eps) ** 0.7


def _log_volume(known: Regression) -> Array:
    is_free = ~known.is_determined()
    free = Factor(known.sources().T, known.units**2)
    lengths = eliminate(free, jnp.zeros_like(known.units), is_free).explained.variances
    return jnp.log(jnp.where(is_free, lengths, 1)).sum()


def average(
    known: Regression, sources: Array, mean: Array, covariance: Array, effects: Array, scales: Array
) -> tuple[Array, Array]:
    """A state's moments, from those given δ = 0. Its `scales` are like standard deviations."""
    loadings, is_determined = product(sources, effects), known.is_determined()
    mean += product(jnp.where(is_determined, known.values, 0), loadings)
    if covariance is None:
        return mean, None
    covariance += Factor(loadings, known.variances()).covariance()

    def with_infinities() -> Array:
        bounds = product(jnp.abs(sources), jnp.abs(effects))
        # A loading that has decayed to nothing still counts, unless it got there by cancelling.
        errors = jnp.minimum(_tolerance(mean) * (bounds + scales[None]), bounds / 100)
        is_free = ~is_determined[:, None] & (jnp.abs(loadings) > errors)
        signs = jnp.where(is_free, jnp.sign(lax.stop_gradient(loadings)), 0)
        links = product(signs.T, signs)
        return jnp.where(links != 0, jnp.copysign(jnp.inf, links), covariance)

    return mean, lax.cond(anywhere(~is_determined.all()), with_infinities, lambda: covariance)
