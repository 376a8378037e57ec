"""The loop of the linear filter.

Covariances depend on which entries were observed, and never on their values. So a fixed model
reuses its last update once that has stopped changing.
"""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian import dense, derivatives, diffuse, smoothing
from smcx.gaussian.arguments import Fields, Model, Terms, prepare
from smcx.gaussian.factors import Factor, congruent, symmetric
from smcx.gaussian.kernel import diagonal, loop, product
from smcx.gaussian.steady import Steadiness, are_factors_near
from smcx.gaussian.update import Spread, Update, condition, correct, is_smoothing

Now: TypeAlias = dict[str, Any]
"""The model's terms at one time."""

MATRICES = "transition_matrix", "transition_noise", "observation_matrix", "observation_noise"
"""The terms on which covariances depend."""


class Carry(NamedTuple):
    """All that the filter remembers."""

    is_first: Array
    mean: Array
    factor: Factor
    """Once steady, the one from which the reused update came, so that it can be made again."""
    steadiness: Steadiness
    observed: Array
    regression: diffuse.Regression | None


def begin(terms: Terms, carry: Carry | None, directions: Array) -> tuple[Carry, Model]:
    """`carry`, or the one before any data, and the model. See `diffuse.begin` for `directions`."""
    if directions is not None or (carry and carry.regression):
        terms = terms | {"transition_matrix": diffuse.without_residue(terms["transition_matrix"])}
    mean, factor, model = prepare(terms, carry and (carry.mean, carry.factor))
    if carry is not None:
        return carry._replace(mean=mean, factor=factor), model
    regression = None
    if directions is not None:
        factor, regression = diffuse.begin(terms, factor, directions)
    observed = jnp.ones(terms["emissions"].shape[1], bool)
    return Carry(
        jnp.asarray(True), mean, factor, Steadiness.of(factor), observed, regression
    ), model


def transition_at(now: Now, is_first: Array) -> Array:
    """The prior is already the state at time zero, so the first transition changes nothing."""
    matrix = now["transition_matrix"]
    return jnp.where(is_first, jnp.eye(len(matrix), dtype=matrix.dtype), matrix)


@partial(jax.jit, static_argnames=("wanted", "shortcuts"))
def update_at(
    previous: Any, now: Now, is_first: Array, wanted: frozenset[str], shortcuts: bool = False
) -> Update:
    """The step's update. If `now` holds its value, this adds its derivatives."""
    move, look = transition_at(now, is_first), now["observation_matrix"]
    shocks = jnp.where(is_first, 0, now["transition_covariance"])
    errors = now["observation_covariance"]
    if "update" in now:
        given = (move, shocks), (look, errors), now["vagueness"], is_smoothing(wanted)
        return derivatives.retrace(now["update"], previous, *given)
    loadings, variances, _ = now["transition_noise"]
    noise = Factor(loadings, jnp.where(is_first, 0, variances))
    moved = Spread.of(previous).mapped(move)

    def spreads() -> tuple[Spread, Spread]:
        state = moved.plus(noise)
        return state, state.mapped(look).plus(now["observation_noise"])

    if not (shortcuts and dense.pays(len(move), len(look))):
        return condition(*spreads(), now["observed"], wanted)
    state = product(previous.weighted(moved.factor.loadings.T), moved.factor.loadings) + shocks
    cross = product(look, state)
    terms = product(look**2, diagonal(state)) + diagonal(errors)
    magnitudes = moved.magnitudes + jnp.sqrt(diagonal(shocks))
    emission = product(cross, look.T) + errors
    moments = dense.Moments(state, cross, emission, terms, magnitudes, diagonal(shocks))
    return dense.try_first(moments, spreads, now["observed"], wanted)


def expected(now: Now, stage: str, state: Array) -> Array:
    """The mean of the next state or of the emission, given a state."""
    mean = product(state, now[f"{stage}_matrix"].T)
    if f"{stage}_input_matrix" in now:
        mean += product(now["inputs"], now[f"{stage}_input_matrix"].T)
    return mean + now[f"{stage}_bias"] if f"{stage}_bias" in now else mean


def emission_covariance(now: Now, state: Array) -> Array:
    """Given the state's covariance, in which a diffuse state's variance may be infinite."""
    design, is_infinite = now["observation_matrix"].T, jnp.isinf(state)
    is_free = jnp.any((design != 0) & diagonal(is_infinite)[:, None], axis=0)
    covariance = congruent(jnp.where(is_infinite, 0, state), design) + now["observation_covariance"]
    return jnp.where(jnp.diag(is_free), jnp.inf, symmetric(covariance))


def fields_at(update: Update, mean: Array, now: Now, is_first: Array) -> tuple[Fields, Array]:
    """One time's fields and residual, from the filtered mean of the time before."""
    predicted = jnp.where(is_first, mean, expected(now, "transition", mean))
    emission = jnp.where(now["observed"], now["emissions"], 0)
    residual = jnp.where(now["observed"], emission - expected(now, "observation", predicted), 0)

    def magnitude() -> Array:
        sizes = jax.tree.map(jnp.abs, (now, predicted))
        return jnp.abs(emission) + expected(sizes[0], "observation", sizes[1])

    return correct(update, predicted, residual, magnitude), residual


def recur(
    carry: Carry, model: Model, count: Array, *, wanted: frozenset[str], shortcuts: bool
) -> Fields:
    """The `wanted` ones of a result's fields, the last "carry", and the smoother's "backwards".

    Only the first `count` rows are read. If that is None, all are, and without `shortcuts` there
    are derivatives.
    """
    smooths = is_smoothing(wanted)
    reuse = shortcuts and all(name in model.fixed for name in MATRICES)

    def step(held: tuple[Carry, Any], row: Now) -> tuple[Any, Any]:
        (carry, cache), now = held, model.fixed | row
        if reuse:
            carry, update, is_same = _reusing(carry, cache[0], cache[1], now, wanted)
            cache = update, jnp.asarray(True)
        else:
            update = update_at(carry.factor, now, carry.is_first, wanted, shortcuts)
            carry, is_same = carry._replace(factor=update.filtered), None
        fields, residual = fields_at(update, carry.mean, now, carry.is_first)
        mean, regression = fields["filtered_means"], carry.regression
        backward = update.backward and smoothing.BackwardStep.of(
            update, update.backward, mean, residual
        )
        if regression is not None:
            matrices = transition_at(now, carry.is_first), now["observation_matrix"]
            advance = diffuse.advance_until_faded if reuse else diffuse.advance
            regression, fields, residuals = advance(regression, update, *matrices, fields)
            if backward and update.backward:
                shifts = product(residuals, update.backward.gain)
                backward = backward._replace(
                    effects=(regression.effects, shifts, update.magnitudes)
                )
        carry = carry._replace(is_first=jnp.asarray(False), mean=mean, regression=regression)
        if reuse and regression is not None and not smooths:
            carry = _merging(carry, regression, update, now)
        fields["observation_means"] = expected(now, "observation", fields["predicted_means"])
        if "observation_covariances" in wanted:
            fields["observation_covariances"] = emission_covariance(
                now, fields["predicted_covariances"]
            )
        fields["update"] = update.for_derivatives()
        fields = {name: field for name, field in fields.items() if name in wanted}
        return (carry, cache), (fields, backward, is_same if smooths else None)

    cache = None
    if reuse:
        first = model.fixed | jax.tree.map(lambda rows: rows[0], model.varying)
        shapes = update_at.eval_shape(carry.factor, first, carry.is_first, wanted=wanted)
        cache = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), jnp.asarray(False)
    (carry, _), (fields, backwards, repeats) = loop(step, (carry, cache), model.varying, count)
    if smooths:
        fields |= smoothing.smooth(backwards, carry.regression, repeats)
    fields |= {"carry": carry, "backwards": backwards}
    return {name: fields[name] for name in wanted}


def _merging(carry: Carry, known: diffuse.Regression, update: Update, now: Now) -> Carry:
    """The carry, rid of the diffuse regression if the filter can now do without it."""

    def merge() -> Carry:
        is_singular = now["observation_noise"].is_singular()
        mean, factor, is_safe = diffuse.merged(known, carry.mean, update, is_singular)
        steadiness, regression = carry.steadiness.kept_if(False), known.without_effects()
        after = carry._replace(
            mean=mean, factor=factor, steadiness=steadiness, regression=regression
        )
        return jax.tree.map(partial(jnp.where, is_safe), after, carry)

    return lax.cond(known.is_determined().all() & known.effects.any(), merge, lambda: carry)


def _reusing(
    carry: Carry, last: Update, is_cached: Array, now: Now, wanted: frozenset[str]
) -> tuple[Carry, Update, Array]:
    """The step's update, the carry after it, and whether it is that of the step before."""
    steadiness = carry.steadiness.kept_if(jnp.all(now["observed"] == carry.observed))

    def recompute(
        _: Update, factor: Factor, steadiness: Steadiness
    ) -> tuple[Update, Factor, Steadiness]:
        update = update_at(factor, now, carry.is_first, wanted=wanted, shortcuts=True)
        is_near = partial(are_factors_near, update.growths)
        steadiness = steadiness.after_step(is_near, factor, update.filtered).kept_if(
            ~carry.is_first
        )
        return (
            update,
            jax.tree.map(partial(jnp.where, steadiness.is_steady), factor, update.filtered),
            steadiness,
        )

    is_same = steadiness.is_steady & is_cached
    update, factor, steadiness = lax.cond(
        is_same, lambda *same: same, recompute, last, carry.factor, steadiness
    )
    return (
        carry._replace(factor=factor, steadiness=steadiness, observed=now["observed"]),
        update,
        is_same,
    )
