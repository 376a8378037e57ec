"""The loop of the linear filter, and what the nonlinear ones share with it."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcx import likelihood
from smcx.gaussian.arguments import Fields, Terms, is_half_turn_residue
from smcx.gaussian.scan import derivatives, diffuse, smoothing
from smcx.gaussian.scan.factors import Factor
from smcx.gaussian.scan.loops import loop, product
from smcx.gaussian.scan.rules import zeroed
from smcx.gaussian.scan.terms import Model, prepare
from smcx.gaussian.scan.update import Spread, Update, condition, correct, is_smoothing
from smcx.gaussian.tasks import Task

Now: TypeAlias = dict[str, Any]
"""The model's terms at one time."""

jax.tree_util.register_dataclass(
    Task, ["mask", "key", "limits"], ["wanted", "num_paths", "parallel"]
)


class Carry(NamedTuple):
    """All that the filter remembers."""

    is_first: Array
    mean: Array
    factor: Factor
    regression: diffuse.Regression | None = None


def begin(terms: Terms, task: Task) -> tuple[Carry, Model]:
    """The carry before any data, and the model."""
    if task.mask is not None:
        move = terms["transition_matrix"]
        terms = terms | {"transition_matrix": zeroed(move, is_half_turn_residue(move))}
    (mean, factor, model), regression = prepare(terms), None
    if task.mask is not None:
        factor, regression = diffuse.begin(terms, factor, jnp.diag(task.mask))
    # A forecast's prior is the state a step before its first time.
    return Carry(jnp.asarray(not task.is_forecast), mean, factor, regression), model


def finish(fields: Fields, task: Task) -> Fields:
    """Add the fields that follow from the loop's."""
    backwards, carry = fields.pop("backwards", None), fields.pop("carry", None)
    if task.num_paths:
        given = task.key, task.num_paths, backwards, carry.regression
        fields["paths"] = smoothing.draw_paths(*given, fields)
    return fields | {"marginal_loglik": likelihood.total(fields["log_evidence_increments"])}


def transition_at(now: Now, is_first: Array) -> Array:
    """The prior is already the state at time zero, so the first transition changes nothing."""
    matrix = now["transition_matrix"]
    return jnp.where(is_first, np.eye(len(matrix), dtype=matrix.dtype), matrix)


@partial(jax.jit, static_argnames="wanted")
def update_at(previous: Any, now: Now, is_first: Array, wanted: frozenset[str]) -> Update:
    """The step's update. If `now` holds its value, this adds its derivatives."""
    move, look = transition_at(now, is_first), now["observation_matrix"]
    if "update" in now:
        shocks = jnp.where(is_first, 0, now["transition_covariance"])
        given = (move, shocks), (look, now["observation_covariance"]), now["vagueness"]
        return derivatives.retrace(now["update"], previous, *given, is_smoothing(wanted))
    state = Spread.of(previous).mapped(move).plus(now["transition_noise"].unless(is_first))
    emission = state.mapped(look).plus(now["observation_noise"])
    return condition(state, emission, now["observed"], wanted)


def expected(now: Now, stage: str, state: Array) -> Array:
    """The mean of the next state or of the emission, given a state."""
    mean = product(state, now[f"{stage}_matrix"].T)
    return mean + now[f"{stage}_bias"] if f"{stage}_bias" in now else mean


def fields_at(update: Update, mean: Array, now: Now, is_first: Array) -> tuple[Fields, Array]:
    """One time's fields and residual, from the filtered mean of the time before."""
    predicted = jnp.where(is_first, mean, expected(now, "transition", mean))
    emission = jnp.where(now["observed"], now["emissions"], 0)
    residual = jnp.where(now["observed"], emission - expected(now, "observation", predicted), 0)

    def magnitude() -> Array:
        sizes = jax.tree.map(jnp.abs, (now, predicted))
        return jnp.abs(emission) + expected(sizes[0], "observation", sizes[1])

    return correct(update, predicted, residual, magnitude), residual


@partial(jax.jit, static_argnames="wanted")
def recur(carry: Carry, model: Model, wanted: frozenset[str], count: Array | None = None) -> Fields:
    """The `wanted` ones of a result's fields, the last "carry", and the smoother's "backwards"."""

    def step(carry: Carry, row: Now) -> tuple[Carry, Any]:
        now = model.fixed | row
        update = update_at(carry.factor, now, carry.is_first, wanted)
        fields, residual = fields_at(update, carry.mean, now, carry.is_first)
        mean, regression = fields["filtered_means"], carry.regression
        backward = update.backward and smoothing.BackwardStep.of(
            update, update.backward, mean, residual
        )
        if regression is not None:
            matrices = transition_at(now, carry.is_first), now["observation_matrix"]
            regression, fields, residuals = diffuse.advance(regression, update, *matrices, fields)
            if backward and update.backward:
                shifts = product(residuals, update.backward.gain)
                backward = backward._replace(
                    effects=(regression.effects, shifts, update.magnitudes)
                )
        fields["update"] = update.for_derivatives()
        fields = {name: field for name, field in fields.items() if name in wanted}
        return Carry(jnp.asarray(False), mean, update.filtered, regression), (fields, backward)

    carry, (fields, backwards) = loop(step, carry, model.varying, count)
    if backwards:
        fields |= smoothing.smooth(backwards, carry.regression)
    fields |= {"carry": carry, "backwards": backwards}
    return {name: fields[name] for name in wanted if name in fields}
