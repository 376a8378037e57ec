"""The loop of the extended and unscented filters.

Each replaces the model's functions by linear ones, and hands those to the linear filter's update.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince.arrays.arguments import require_between, require_callable
from smcx.data import Array
from smcx.gaussian import arguments
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.gating import is_outlier
from smcx.gaussian.scan import derivatives, recursion, smoothing
from smcx.gaussian.scan.factors import congruent, symmetric
from smcx.gaussian.scan.loops import loop, product
from smcx.gaussian.scan.recursion import Carry, Now
from smcx.gaussian.scan.rules import with_derivatives
from smcx.gaussian.scan.terms import Model, poison
from smcx.gaussian.scan.unscented import Step, Unscented
from smcx.gaussian.scan.update import correct
from smcx.gaussian.scan.zero_variances import guarded
from smcx.gaussian.tasks import Task
from smcx.tracing import precision
from smcx.tracing.staging import Callback, compiled, is_plain_call, row_spec, spec, stage


class _Extended(NamedTuple):
    transition_mean_fn: Callback
    transition_jacobian_fn: Callback
    observation_mean_fn: Callback
    observation_jacobian_fn: Callback
    residual_fn: Callback | None

    def step(self, carry: Carry, now: Now, wanted: frozenset[str], is_value_only: bool) -> Step:
        first, given = carry.is_first, (carry.mean, now.get("inputs"))

        def seen(predicted: Array, move: Array) -> tuple[Array, ...]:
            at = predicted, now.get("inputs")
            return predicted, move, self.observation_mean_fn(*at), self.observation_jacobian_fn(*at)

        # The transition need not be valid at a time that none leads into. With the observation in
        # the branches too, XLA finds too little in the rest of the step to share among threads.
        predicted, move, expected, look = lax.cond(
            first,
            lambda: seen(carry.mean, np.eye(len(carry.mean), dtype=carry.mean.dtype)),
            lambda: seen(self.transition_mean_fn(*given), self.transition_jacobian_fn(*given)),
        )
        now, spread = now | {"transition_matrix": move, "observation_matrix": look}, None
        update = recursion.update_at(carry.factor, now, first, wanted)
        if "observation_covariances" in wanted and update.predicted_covariance is not None:
            spread = congruent(update.predicted_covariance, look.T) + now["observation_covariance"]
            spread = symmetric(spread)
        size = jnp.abs(expected) + product(jnp.abs(look), jnp.abs(predicted))
        return update, predicted, expected, spread, size


Method: TypeAlias = _Extended | Unscented


def solve(given: Mapping[str, Any], terms: Terms, task: Task, unchecked: str = "") -> Fields:
    """Run the filter whose callbacks and settings are among the `given` arguments."""
    # A plain call takes the loop that a stream takes, for the same bits.
    count = jnp.int32(len(terms["emissions"])) if is_plain_call() else None
    with precision.is_checked(unchecked != "rounding"):
        return precision.in_precision(
            lambda: _solve(terms, task, staged(given, terms, unchecked), count), terms["emissions"]
        )


def staged(given: Mapping[str, Any], terms: Terms, unchecked: str = "") -> Method:
    """The method that the `given` callbacks and settings make. See `Rerun` for `unchecked`."""
    state, row = spec(terms["initial_mean"]), row_spec(terms["emissions"])
    functions: dict[str, Any] = {}
    for name, like in (("residual_fn", row), ("state_residual_fn", state)):
        subtract, check = (
            given[name] or (name == unchecked and jnp.subtract),
            _shaped(like.shape, like.dtype),
        )
        functions[name] = stage(name, subtract, like, like, check=check) if subtract else None
    inputs = row_spec(terms.get("inputs"))
    for name in (name for name in given if name.endswith(("mean_fn", "jacobian_fn"))):
        function, shape = given[name], (state if name.startswith("transition") else row).shape
        if "jacobian" in name:
            if function is None:
                mean_fn = given[name.replace("jacobian", "mean")]
                function = jax.jacfwd(partial(_flat, mean_fn))
            shape += state.shape
        require_callable(name, function)
        functions[name] = stage(name, function, state, inputs, check=_shaped(shape, state.dtype))
    if "alpha" not in given:
        # A Jacobian takes no difference of states.
        del functions["state_residual_fn"]
        return _Extended(**functions)
    alpha, beta = _setting("alpha", given, 0), _setting("beta", given, -math.inf)
    reach = alpha * (state.size + _setting("kappa", given, -state.size)) ** 0.5
    weight = jnp.asarray(beta - alpha**2, row.dtype)
    return Unscented(jnp.asarray(reach, row.dtype), weight, **functions)


def _flat(function: Callable[..., Array], *given: Array) -> Array:
    return jnp.asarray(function(*given)).ravel()


def _setting(name: str, given: Mapping[str, Any], low: float) -> Array:
    value = given[name]
    if isinstance(value, jax.core.Tracer):
        return jnp.where(value > low, value, jnp.nan)
    return require_between(name, value, low)


def _shaped(shape: tuple[int, ...], dtype: Any) -> Callable[[str, Any], Array]:
    def check(name: str, returned: Any) -> Array:
        return arguments.with_shape(f"What {name} returns", jnp.asarray(returned, dtype), [shape])

    return check


@compiled()
def _solve(terms: Terms, task: Task, method: Method, count: Array) -> Fields:
    # Sigma points and drawn paths move with the factors themselves.
    needs_roots = isinstance(method, Unscented) or task.num_paths > 0

    def values(method: Method, carry: Carry, model: Model, limits: Array) -> Fields:
        return recur(method, carry, model, task.wanted, count, True, limits)

    def differentiable(method: Method, carry: Carry, model: Model, limits: Array) -> Fields:
        fields = {}
        if limits is not None:
            fields["rejected"] = values(*lax.stop_gradient((method, carry, model)), limits)[
                "rejected"
            ]
            observed = model.varying["observed"] & ~fields["rejected"][:, None]
            model = model._replace(varying=model.varying | {"observed": observed})
        if needs_roots:
            return fields | recur(method, carry, model, task.wanted)
        loops = partial(recur, lax.stop_gradient(method)), partial(recur, method)
        return fields | derivatives.in_two_passes(*loops, carry, model, task.wanted)

    run = with_derivatives(values, differentiable)
    fields = recursion.finish(run(method, *recursion.begin(terms, task), task.limits), task)
    return guarded(fields, terms, is_drawn=task.num_paths > 0) if needs_roots else fields


def recur(
    method: Method,
    carry: Carry,
    model: Model,
    wanted: frozenset[str],
    count: Array = None,
    is_value_only: bool = False,
    limits: Array = None,
) -> Fields:
    """As `recursion.recur`, over the first `count` rows, and with a gate if it has `limits`."""
    subtract = method.residual_fn or jnp.subtract

    @jax.jit
    def step(carry: Carry, row: Now) -> tuple[Carry, tuple[Fields, Any]]:
        now, observed = model.fixed | row, row["observed"]
        update, predicted, expected, spread, size = method.step(carry, now, wanted, is_value_only)
        emission = jnp.where(observed, now["emissions"], expected)
        residual = jnp.where(observed, subtract(emission, expected), 0)
        fields = correct(update, predicted, residual, lambda: size)
        fields |= {"observation_means": expected, "observation_covariances": spread}
        fields["update"], mean = update.for_derivatives(), fields["filtered_means"]
        # A callback that has returned NaN at a missing emission must not go unnoticed.
        is_valid = jnp.isfinite(mean).all()
        if "observation_means" in wanted and spread is not None:
            is_valid &= jnp.isfinite(spread.sum() + expected).all()
        fields["log_evidence_increments"] *= poison(is_valid, mean)
        backward = update.backward and smoothing.BackwardStep.of(
            update, update.backward, mean, residual
        )
        fields = {name: fields[name] for name in wanted & fields.keys()}
        return Carry(jnp.asarray(False), mean, update.filtered), (fields, backward)

    def gated(carry: Carry, row: Now) -> tuple[Carry, tuple[Fields, Any]]:
        found = step(carry, row)
        is_rejected, gap = is_outlier(found[1][0], limits), {"observed": row["observed"] & False}
        after, (fields, backward) = lax.cond(
            is_rejected, lambda: step(carry, row | gap), lambda: found
        )
        return after, (fields | {"rejected": is_rejected}, backward)

    carry, (fields, backwards) = loop(
        step if limits is None else gated, carry, model.varying, count
    )
    fields |= {"carry": carry, "backwards": backwards}
    fields |= smoothing.smooth(backwards) if backwards else {}
    return {name: fields[name] for name in wanted | {"rejected"} & fields.keys()}
