"""Finding the sites that a model non-centres by hand, such as z in `mu + tau * z`.

What the data pin down is then that sum, the predictor, and not z. It is found in the model's traced
graph. A wrong find costs only efficiency, since `centring` weighs whatever map it makes.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from sequince.frameworks.quantiles import Array

Values: TypeAlias = dict[str, Array]
Predictor: TypeAlias = Callable[[Values], Array]
"""Each of its elements is linear in one element of its site."""

_COPYING = {"broadcast_in_dim", "convert_element_type", "gather", "reshape", "squeeze", "transpose"}
_SHIFTING = {"add", "sub"}
_LINEAR = _COPYING | _SHIFTING | {"mul", "div"}


def find_predictors(
    model: Callable[[Values], tuple[Array, Array]], values: Values, candidates: Collection[str]
) -> dict[str, Predictor]:
    """Of those candidates that another site scales, and on which no site's prior depends.

    `model` gives two scalars: one that depends on all the priors, and the log likelihood.
    """
    names = sorted(values)
    traced = jax.make_jaxpr(model)(values)
    graph = traced.jaxpr
    sites = {variable: {name} for variable, name in zip(graph.invars, names, strict=True)}
    for step in graph.eqns:
        sites |= dict.fromkeys(step.outvars, _sites_of(step.invars, sites))
    uses: dict[Var, list[Any]] = {variable: [] for variable in _variables(graph.outvars[1:])}
    for step in reversed(graph.eqns):
        if any(variable in uses for variable in step.outvars):
            for variable in _variables(step.invars):
                uses.setdefault(variable, []).append(step)

    def predict(end: Var, values: Values) -> Array:
        cut = graph.replace(outvars=[end], debug_info=graph.debug_info.with_unknown_names())
        return jaxpr_as_fun(ClosedJaxpr(cut, traced.consts))(*(values[name] for name in names))[0]

    leaves = set(candidates) - _sites_of(graph.outvars[:1], sites)
    ends = {name: _follow(graph.invars[names.index(name)], uses, sites) for name in sorted(leaves)}
    return {name: partial(predict, end) for name, end in ends.items() if end is not None}


def _variables(atoms: Any) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _sites_of(atoms: Any, sites: dict[Var, set[str]]) -> set[str]:
    return set().union(*(sites.get(variable, ()) for variable in _variables(atoms)))


def _follow(value: Var, uses: dict[Var, list[Any]], sites: dict[Var, set[str]]) -> Var | None:
    """Where the linear steps from a site end, if another site scales it on the way."""
    is_scaled = is_shifted = False
    while len(uses.get(value, ())) == 1:
        (step,) = uses[value]
        kind = step.primitive.name
        is_linear = kind in _LINEAR
        is_linear &= step.invars[0] is value or kind not in ("div", "gather")
        if not (is_linear and jnp.issubdtype(step.outvars[0].aval.dtype, jnp.floating)):
            break
        # Dividing a difference is how an observation is standardised, which says nothing.
        is_scaling = kind == "mul" or (kind == "div" and not is_shifted)
        is_scaled |= is_scaling and sites[step.outvars[0]] != sites[value]
        is_shifted |= kind in _SHIFTING
        value = step.outvars[0]
    return value if is_scaled else None


def matching(
    predictor: Predictor, name: str, then: Values, now: Values, value: Array, slope: Array
) -> tuple[Array, Array]:
    """The site's value and slope that now best give the predictor that these gave then."""
    target, change = jax.jvp(lambda x: predictor(then | {name: x}), (value,), (slope,))
    zero = jnp.zeros_like(value)
    offset, forward = jax.linearize(lambda x: predictor(now | {name: x}), zero)
    backward = jax.linear_transpose(forward, zero)
    (squares,) = backward(forward(zero + 1))
    squares = jnp.where(squares > 0, squares, 1)
    return backward(target - offset)[0] / squares, backward(change)[0] / squares
