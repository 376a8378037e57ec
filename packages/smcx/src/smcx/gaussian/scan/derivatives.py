"""Derivatives of the linear and extended filters and smoothers.

A factor has no derivative where its covariance is singular, and differentiating Gram-Schmidt would
store every pivot. So the filter first runs for its values alone. A second pass holds each step's
innovations and sources fixed as linear functions of the noise, and follows their dense covariance,
which is diagonal in value and is polynomial in the model. It divides by no state's variance.

The smoother follows the score and information of later emissions back through the same sources
(the Bryson-Frazier form), because its own regression on them does divide by their variances.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from smcx.gaussian.arguments import Fields
from smcx.gaussian.scan.factors import Factor, congruent, symmetric
from smcx.gaussian.scan.loops import diagonal, product
from smcx.gaussian.scan.rules import anywhere, divide, known_value, pinned
from smcx.gaussian.scan.terms import Model
from smcx.gaussian.scan.update import BackwardKernel, Update, is_smoothing
from smcx.gaussian.tasks import SMOOTHED

Loop: TypeAlias = Callable[[Any, Model, frozenset[str]], Fields]
Parts: TypeAlias = list[Array]
"""Variables' loadings on the previous sources, on the shocks and on the emission's errors."""


class Correlated(NamedTuple):
    """A factor whose sources have a dense covariance."""

    loadings: Array
    covariance: Array


class Scoring(NamedTuple):
    """A step of the smoother for derivatives, which carries the score of later emissions back.

    That score is sources @ information + noise, and score @ covariance estimates the sources.
    """

    filtered: Correlated
    effects: Array
    """Of the previous sources on the standardised innovations and the new sources."""
    noise: Array
    """The covariance of the rest of those."""

    def back(self, information: Array, noise: Array) -> tuple[tuple[Array, Array], Array]:
        """The information and noise one time earlier, and the smoothed covariance now."""
        (loadings, covariance), (size, width) = self.filtered, self.effects.shape
        # The error's covariance as a sum of squares, since a difference would cancel.
        missed = jnp.eye(size, dtype=noise.dtype) - product(information, covariance)
        errors = congruent(covariance, missed) + congruent(noise, covariance)
        seen, onward = jnp.split(self.effects.T, [width - size])
        weights = jnp.vstack([seen, product(information, onward)])
        noise = congruent(self.noise, weights) + congruent(noise, onward)
        return (product(self.effects, weights), noise), symmetric(congruent(errors, loadings))


def in_two_passes(
    values: Loop, scan: Loop, carry: Any, model: Model, wanted: frozenset[str]
) -> Fields:
    """The `wanted` fields, from a `scan` that calls `retrace` on each row's "update"."""
    # A filter's updates do not depend on its regression.
    start = carry if is_smoothing(wanted) else carry._replace(regression=None)
    known = values(*lax.stop_gradient((start, model)), wanted & SMOOTHED | {"update"})
    rows = model.varying | {"update": known["update"], "vagueness": _vagueness(known)}
    prior = pinned(carry.factor.covariance(), model.fixed["initial_covariance"])
    carry = carry._replace(factor=Correlated(jnp.eye(len(prior), dtype=prior.dtype), prior))
    fields = scan(carry, model._replace(varying=rows), wanted)
    return fields | {name: pinned(known[name], fields[name]) for name in wanted & SMOOTHED}


def _vagueness(known: Fields) -> tuple[Array, Array]:
    """How many times later emissions divide each source's variance, or zero if that is few.

    Also whether each step begins or ends with such a vague source, as the first one may.
    """
    variances = known["update"].filtered.variances
    eps, largest = float(jnp.finfo(variances.dtype).eps), variances.max(axis=0, keepdims=True)
    if "smoothed_covariances" in known:
        left = jnp.diagonal(known["smoothed_covariances"], 0, 1, 2)
        ratios = divide(variances, left, left > 0)
    else:
        # A filter goes by its own later variances. One that has decayed is too small to divide by,
        # and so is one that is a sliver of its state's, as rounding leaves in a singular model.
        left = lax.cummin(variances, reverse=True) + eps**3 * largest
        whole = jnp.maximum(largest, known["update"].magnitudes ** 2)
        ratios = divide(variances, left, variances > eps**0.5 * whole)
    is_vague = ratios > eps**-0.25
    ends = is_vague.any(axis=1)
    return jnp.where(is_vague, ratios, 0), ends | jnp.append(True, ends[:-1])


# Working a step out again is faster than storing its parts.
@partial(jax.checkpoint, prevent_cse=False, static_argnums=5)
def retrace(
    known: Update,
    previous: Correlated,
    move: tuple[Array, Array],
    look: tuple[Array, Array],
    vagueness: tuple[Array, Array],
    smooths: bool,
) -> Update:
    """`known` with its derivatives. `move` and `look` each hold a matrix and a covariance."""
    (transition, shocks), (design, errors), (loadings, variances, _) = move, look, known.filtered
    assert known.unloading is not None
    count, is_random = len(design), known.inverse_deviations != 0
    whitening, gain = jnp.split(known.gain, [count], axis=1)
    whitening *= known.inverse_deviations[None]
    of_errors = jnp.hstack([whitening, -product(gain, known.unloading)])
    of_shocks = product(design.T, of_errors) + jnp.pad(known.unloading, ((0, 0), (count, 0)))
    moved = product(previous.loadings, transition.T)
    # The standardised innovations and the new sources, as functions of each kind of noise.
    functions = product(moved, of_shocks), of_shocks, of_errors
    seen, new = [of[:, :count] for of in functions], [of[:, count:] for of in functions]
    between = partial(_between, [previous.covariance, shocks, errors])

    adjustment = _inverse_root(symmetric(between(seen, seen)))
    whitening, seen = product(whitening, adjustment), [product(of, adjustment) for of in seen]
    # These are zero but for rounding, and keeping that cancels its effect on the derivatives.
    slopes = between(seen, new)
    gain = pinned(gain, product(whitening, product(slopes, loadings)))
    new, loadings = _separated(between, seen, _less(new, seen, slopes), known.filtered, *vagueness)
    covariance = between(new, new)
    filtered, backward = Correlated(loadings, pinned(jnp.diag(variances), covariance)), None
    if smooths:
        effects, *others = map(jnp.hstack, zip(seen, new, strict=True))
        noise = congruent(shocks, others[0]) + congruent(errors, others[1])
        backward = BackwardKernel(
            product(whitening, seen[0].T), new[0].T, Scoring(filtered, effects, noise)
        )
    return known._replace(
        filtered=filtered,
        predicted_covariance=symmetric(congruent(previous.covariance, moved) + shocks),
        filtered_covariance=symmetric(congruent(filtered.covariance, loadings)),
        gain=jnp.hstack([jnp.where(is_random[None], whitening, known.gain[:, :count]), gain]),
        inverse_deviations=is_random.astype(gain.dtype),
        log_scale=known.log_scale + jnp.log(diagonal(adjustment)).sum(),
        backward=backward,
    )


def _between(noises: Parts, first: Parts, second: Parts) -> Array:
    """The covariances of some variables with others."""
    parts = zip(first, noises, second, strict=True)
    head, *rest = (product(product(left.T, noise), right) for left, noise, right in parts)
    return sum(rest, head)


def _less(first: Parts, second: Parts, slopes: Array) -> Parts:
    return [left - product(right, slopes) for left, right in zip(first, second, strict=True)]


def _separated(
    between: Callable[..., Array],
    seen: Parts,
    new: Parts,
    factor: Factor,
    vagueness: Array,
    is_needed: Array,
) -> tuple[Parts, Array]:
    """Sources that move with the model to stay clear of vaguer ones, and their loadings.

    A vague variance would multiply the rounding of whatever its source left in the others.
    """
    is_pair = vagueness[:, None] > vagueness[None]

    def regress(held: tuple[Parts, Array], _: None) -> tuple[tuple[Parts, Array], None]:
        new = _less(held[0], seen, between(seen, held[0]))
        mixing = divide(between(new, new), factor.variances[:, None], is_pair)
        mixing += jnp.eye(len(mixing), dtype=mixing.dtype)
        # From vaguest to least vague it is triangular. Pivoting would depend on the units.
        ordering = jnp.eye(len(vagueness), dtype=vagueness.dtype)[jnp.argsort(-vagueness)]
        ordered = product(product(ordering, mixing), ordering.T)
        unmixing = product(ordering.T, solve_triangular(ordered, ordering, unit_diagonal=True))
        return ([product(of, unmixing) for of in new], product(mixing, held[1])), None

    # The second time removes the rounding of the first.
    twice = jax.checkpoint(partial(lax.scan, regress, length=2), prevent_cse=False)
    start = new, factor.loadings
    return lax.cond(anywhere(is_needed), twice, lambda same: (same, None), start)[0]


def _inverse_root_derivative(inverse: Array, change: Array) -> Array:
    size, dtype = inverse.shape[-1], inverse.dtype
    half = jnp.tri(size, dtype=dtype).T - jnp.eye(size, dtype=dtype) / 2

    def of_one(inverse: Array, change: Array) -> Array:
        return -product(inverse, half * congruent(change, inverse))

    return jnp.vectorize(of_one, signature="(n,n),(n,n)->(n,n)")(inverse, change)


# The inverse of the upper Cholesky factor, at the identity.
_inverse_root = known_value(
    "inverse_root_of_identity",
    lambda matrix: jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape),
    _inverse_root_derivative,
)
