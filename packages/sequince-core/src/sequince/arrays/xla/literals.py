"""Turning the floats that are written into a trace into its arguments.

A Python float that a function closes over becomes part of its trace, so that each new value would
compile again. As an argument it costs nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.core import AbstractValue
from jax.extend import core

from sequince.arrays.types import HostArray


def hoisted(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[HostArray]]:
    """`jaxpr` with a new leading argument for each float in it or its loops, and their values."""
    variables: list[core.Var] = []
    values: list[HostArray] = []

    def argument(aval: AbstractValue, value: HostArray) -> core.Var:
        variables.append(core.Var(aval))
        values.append(value)
        return variables[-1]

    def lifted(atom: core.Var | core.Literal) -> core.Var | core.Literal:
        dtype = getattr(atom.aval, "dtype", None)
        if not isinstance(atom, core.Literal) or dtype not in (np.float32, np.float64):
            return atom
        return argument(atom.aval, np.array(atom.val, dtype))

    equations = []
    for equation in jaxpr.eqns:
        if not _is_cheap_power(equation):
            equation = equation.replace(invars=list(map(lifted, equation.invars)))
        equations.append(_with_hoisted_bodies(equation, argument))
    results = list(map(lifted, jaxpr.outvars))
    return _with_arguments(jaxpr, variables, eqns=equations, outvars=results), values


def _with_hoisted_bodies(
    equation: core.JaxprEqn, argument: Callable[..., core.Var]
) -> core.JaxprEqn:
    """A loop or branch that is handed the floats of its bodies. Compiled calls keep theirs."""
    name, settings, given = equation.primitive.name, dict(equation.params), list(equation.invars)

    def opened(closed: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[core.Var]]:
        body, values = hoisted(closed.jaxpr)
        passed = [
            argument(var.aval, value) for var, value in zip(body.invars, values, strict=False)
        ]
        return core.ClosedJaxpr(body, closed.consts), passed

    if name == "scan":
        settings["jaxpr"], passed = opened(settings["jaxpr"])
        settings |= _more_constants(settings, len(passed))
        given[:0] = passed
    elif name == "while":
        for part, position in (("body", settings["cond_nconsts"]), ("cond", 0)):
            settings[f"{part}_jaxpr"], passed = opened(settings[f"{part}_jaxpr"])
            settings[f"{part}_nconsts"] += len(passed)
            given[position:position] = passed
    elif name == "cond":
        # Every branch takes the same arguments, and ignores those of the others.
        bodies, each = zip(*map(opened, settings["branches"]), strict=True)
        given[1:1] = passed = [var for own in each for var in own]
        branches = []
        for closed, own in zip(bodies, each, strict=True):
            inner, rest = dict(zip(own, closed.jaxpr.invars, strict=False)), closed.jaxpr.invars
            leading = [inner.get(var) or core.Var(var.aval) for var in passed]
            body = _with_arguments(closed.jaxpr, leading, rest[len(own) :])
            branches.append(core.ClosedJaxpr(body, closed.consts))
        settings["branches"] = tuple(branches)
    else:
        return equation
    return equation.replace(invars=given, params=settings)


def _with_arguments(
    jaxpr: core.Jaxpr, leading: list[core.Var], rest: list[core.Var] | None = None, **changes: Any
) -> core.Jaxpr:
    invars = [*leading, *(jaxpr.invars if rest is None else rest)]
    return jaxpr.replace(invars=invars, debug_info=jaxpr.debug_info.with_unknown_names(), **changes)


def _more_constants(scan: dict[str, Any], count: int) -> dict[str, Any]:
    if "num_consts" in scan:
        return {"num_consts": scan["num_consts"] + count}
    # From JAX 0.12, a scan describes its arguments as one tree.
    from jax._src import flattree as trees  # type: ignore[attr-defined]

    constants, *others = scan["ft_in"].unpack()
    return {"ft_in": trees.pack((trees.nones(count + len(constants)), *others))}


def _is_cheap_power(equation: core.JaxprEqn) -> bool:
    """XLA turns a power of 2.0 or 0.5 into a product or a root, but only if it sees the number."""
    if equation.primitive.name != "pow" or not isinstance(equation.invars[1], core.Literal):
        return False
    return float(equation.invars[1].val) in (-1, -0.5, 0.5, 2, 3)
