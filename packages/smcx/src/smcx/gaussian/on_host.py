"""A linear model's terms, run by the engine on NumPy arrays."""

from collections.abc import Callable

import numpy as np

from smcx import likelihood
from smcx.data import Array
from smcx.gaussian import engine, resuming
from smcx.gaussian.arguments import Fields, Terms, is_half_turn_residue, is_varying
from smcx.gaussian.gating import is_outlier
from smcx.gaussian.tasks import FILTERED, SMOOTHED, Task
from smcx.tracing.calls import TOLERANCE

Advance = Callable[[Array, int, Terms], tuple[Array, Fields]]

_WINDOW = 32
"""The steps that a gate filters at once, and so the most that an outlier makes it repeat."""


def as_model(terms: Terms, mask: Array) -> engine.Model:
    model = engine.Model(*map(terms.get, engine.Model._fields[:-1]), mask)  # type: ignore[arg-type, call-arg]
    if mask is None:
        return model
    move = model.transition_matrix
    return model._replace(transition_matrix=np.where(is_half_turn_residue(move), 0, move))


def resolution(emissions: Array, unchecked: str = "") -> float:
    """The engine's, for data that were rounded to float32: an emission and its prediction were."""
    is_checked = emissions.dtype == np.float32 and not unchecked
    return 0.4 * 2.0**-23 / TOLERANCE if is_checked else 0.0


def solve(terms: Terms, task: Task, unchecked: str) -> Fields:
    emissions = terms["emissions"]
    fields: Fields = engine.moments(
        as_model(terms, task.mask),
        emissions,
        task.wanted & (FILTERED | SMOOTHED),
        is_forecast=task.is_forecast,
        resolution=resolution(emissions, unchecked),
    )
    return fields if emissions.dtype == np.float64 else narrowed(fields)


def narrowed(fields: Fields) -> Fields:
    with np.errstate(over="ignore"):
        fields = {name: field.astype(np.float32) for name, field in fields.items()}
    return fields | {"marginal_loglik": likelihood.total(fields["log_evidence_increments"])}


def window(terms: Terms, time: int, length: int, start: int = 0) -> Terms:
    """The terms that vary, for some steps from `time`. Their first row is for step `start`."""
    rows = {}
    for name, term in terms.items():
        if name in ("emissions", "inputs") or is_varying(name, term):
            # No transition leads into step zero.
            is_move = name.startswith("transition")
            first = max(start, is_move)
            rows[name] = term[max(time, is_move) - first : time + length - first]
    return rows


def find_outliers(advance: Advance, state: Array, terms: Terms, start: int, limits: Array) -> Array:
    """Which emissions the gate rejects, from the `state` at step `start`. Each affects the rest.

    They are marked by ones. If the filter broke down, all are its likelihood of NaN or +inf.
    """
    terms = terms | {"emissions": terms["emissions"].astype(float)}
    rejected, done, length = np.zeros(len(terms["emissions"]), np.float32), 0, _WINDOW
    while done < len(rejected):
        rows = terms | window(terms, start + done, length, start)
        after, fields = advance(state, start + done, rows)
        if (is_far := is_outlier(fields, limits)).any():
            length = int(is_far.argmax()) + 1
            rejected[done + length - 1], terms["emissions"][done + length - 1] = True, np.nan
        elif not fields["marginal_loglik"] < np.inf:
            return np.full_like(rejected, fields["marginal_loglik"])
        else:
            state, done, length = after, done + length, _WINDOW
    return rejected


def outliers(terms: Terms, mask: Array, limits: Array, may_scan: bool = True) -> Array:
    """`find_outliers` for a whole series. A callback may not run the scan."""
    terms = {name: np.asarray(term) for name, term in terms.items()}
    running = resuming.Filter(model := as_model(terms, None if mask is None else np.asarray(mask)))
    terms["transition_matrix"] = model.transition_matrix
    advance = running.resume if may_scan else running.advance
    found = find_outliers(advance, running.begin(), terms, 0, limits)
    if found[0] == np.inf:
        wide = engine.Filter(model, is_wide=True)
        found = find_outliers(wide.advance, wide.begin(), terms, 0, limits)
    return np.where(found == np.inf, np.nan, found)
