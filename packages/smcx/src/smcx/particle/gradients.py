"""Making the derivative of a particle likelihood an estimate of the score.

Differentiating a filter follows each particle as a function of the parameters, with its random
numbers held fixed. That misses every discrete choice whose odds depend on them. For resampling,
each offspring's weight is multiplied by w / stop_gradient(w) of its ancestor, which is one, and
restores the missing term (Ścibior and Wood, 2021). A sampler's own discrete choices cannot be
restored without its density, so derivatives through them are refused.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from sequince.errors import ConfigurationError
from smcx.tracing.staging import Callback, PyTree

_STEPS = frozenset({"floor", "ceil", "round", "sign", "rem", "random_count"})
_ALMOST_CONSTANT = frozenset({"eq", "ne", "is_finite"})
_RANDOM = 1
"""The bit that marks a value as depending on the key. Each other input has a higher bit."""


@jax.custom_jvp
def derivative_only(value: Array) -> Array:
    """Zero, with the derivatives of `value`. It costs nothing unless they are asked for."""
    # Plain zeros would lack the batch axis that their derivative has, under grad of vmap.
    return jnp.where(False, value, 0)


derivative_only.defjvp(lambda primals, tangents: (derivative_only(*primals), tangents[0]))


def makes_choices(sampler: Callback) -> bool:
    """Whether the sampler makes a discrete choice whose odds depend on a real-valued input."""
    return any(_decisive_inputs(sampler))


def sample(name: str, remedy: str, sampler: Callback, words: Array, *arguments: PyTree) -> PyTree:
    """Call a sampler, refusing derivatives that its discrete choices would bias."""
    if not makes_choices(sampler):
        return sampler(words, *arguments)

    def refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
        raise ConfigurationError(
            f"{name} makes a discrete random choice whose odds depend on what is being "
            f"differentiated, so the derivative would not be the score. {remedy} If its result is "
            "in fact continuous, write it with maximum, abs or clip in place of a comparison."
        )

    guard = jax.custom_jvp(lambda value: value)
    guard.defjvp(refuse)
    leaves, structure = jax.tree.flatten((sampler.constants, words, arguments))
    flagged = zip(leaves, _decisive_inputs(sampler), strict=True)
    constants, words, arguments = jax.tree.unflatten(
        structure, [guard(leaf) if is_decisive else leaf for leaf, is_decisive in flagged]
    )
    return dataclasses.replace(sampler, constants=constants)(words, *arguments)


def _decisive_inputs(sampler: Callback) -> list[bool]:
    """For each constant, the key and each argument, whether it sets the odds of a choice."""
    jaxpr = sampler.program.jaxpr
    marks = [2 << index if _is_real(var) else 0 for index, var in enumerate(jaxpr.invars)]
    marks[: sampler.program.num_literals] = [0] * sampler.program.num_literals
    marks[len(sampler.constants)] = _RANDOM
    decisive = _follow(jaxpr, marks)[1] & ~_RANDOM
    return [bool(mark & decisive) for mark in marks]


def _follow(jaxpr: core.Jaxpr, marks: list[int]) -> tuple[list[int], int]:
    """From the marks of a jaxpr's inputs, those of its outputs and of all its random steps."""
    known, decisive = dict(zip(jaxpr.invars, marks, strict=True)), 0

    def read(variables: Iterable[core.Var | core.Literal]) -> list[int]:
        return [0 if isinstance(var, core.Literal) else known.get(var, 0) for var in variables]

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, read(equation.invars)
        joint = functools.reduce(operator.or_, given, 0)
        results = [joint] * len(equation.outvars)
        if name == "stop_gradient":
            results = [joint & _RANDOM]
        elif bodies := list(core.jaxprs_in_params(equation.params)):
            # A function with a derivative of its own vouches for what is inside.
            for body in [] if name.startswith("custom_") else bodies:
                inner, found = _follow_body(name, equation.params, body, given, joint)
                results, decisive = (inner if name == "jit" else results), decisive | found
        elif joint & _RANDOM and name not in _ALMOST_CONSTANT:
            is_step = name in _STEPS or not all(map(_is_real, equation.outvars))
            decisive |= joint if is_step else 0
        for var, mark in zip(equation.outvars, results, strict=True):
            known[var] = mark if _is_real(var) else mark & _RANDOM
    return read(jaxpr.outvars), decisive


def _follow_body(
    name: str, settings: Mapping[str, Any], body: core.Jaxpr, given: list[int], joint: int
) -> tuple[list[int], int]:
    size = len(body.invars)
    marks = given[len(given) - size :] if name in ("jit", "cond", "scan") else [joint] * size
    first, count = settings.get("num_consts", 0), settings.get("num_carry", 0)
    if name == "scan" and "ft_in" in settings:
        # From JAX 0.12, a scan describes its arguments as one tree.
        first, count, _ = map(len, settings["ft_in"].unpack())
    # What one turn of a scan carries out, the next takes in.
    for _ in range(count):
        for index, mark in enumerate(_follow(body, marks)[0][:count]):
            marks[first + index] |= mark
    return _follow(body, marks)


def _is_real(variable: core.Var) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)
