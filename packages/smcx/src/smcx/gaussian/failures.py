"""Finding out why a plain call gave no finite likelihood.

Compiled code turns every result of a bad model into NaN. Only then are the values checked here.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from sequince.errors import ArgumentError
from smcx.gaussian.arguments import Fields, Terms
from smcx.likelihood import first_invalid_step, warn_of_collapse
from smcx.tracing.calls import TOLERANCE, unresolved_error


class Rerun(Protocol):
    """Filters again, perhaps without the check of "rounding", or of a residual function's jumps."""

    def __call__(self, terms: Terms, unchecked: str = "") -> Fields: ...


def require_sound(
    fields: Fields, again: Rerun, given: Mapping[str, object], terms: Terms, start: int = 0
) -> None:
    """Raise or warn unless `fields` can be trusted. Their first row is step `start`."""
    loglik, increments = np.asarray(fields["marginal_loglik"]), fields["log_evidence_increments"]
    if np.isfinite(loglik):
        if rounded := _nudged_terms(given, terms):
            change = abs(np.asarray(again(terms | rounded)["marginal_loglik"]) - loglik)
            if not change <= TOLERANCE * (1 + abs(loglik)) ** 0.5:
                raise unresolved_error(f"in {', '.join(rounded)}")
        return None
    if (step := first_invalid_step(increments)) is None:
        cause = "the model, being free of noise there, rules it out"
        return warn_of_collapse(increments, cause, start)
    require_valid(terms)

    def passes(unchecked: str) -> bool:
        return not np.isnan(np.asarray(again(terms, unchecked)["log_evidence_increments"])[step])

    for name, stage in (("state_residual_fn", "transition"), ("residual_fn", "observation")):
        if "alpha" in given and given[name] is None and passes(name):
            raise ArgumentError(
                f"{stage}_mean_fn jumps between sigma points at step {start + step}. If it wraps "
                f"an angle, pass a {name} built on smcx.angular_residual. If the jump is real, "
                f"pass {name}=jax.numpy.subtract."
            )
    if passes("rounding"):
        hint = " In an unscented filter, a small alpha magnifies rounding by 1 / alpha²."
        raise unresolved_error(
            f"at step {start + step}", increments.dtype, hint * ("alpha" in given)
        )
    cause = "A callback returned NaN or infinity, sigma points gave a negative variance, or the"
    raise ArgumentError(
        f"The filter broke down at step {start + step}. "
        f"{'The' if 'transition_matrix' in given else cause} state overflowed {increments.dtype}."
    )


def narrow_terms(given: Mapping[str, object]) -> list[str]:
    """The means and matrices that were given in float32."""
    narrow = [name for name, term in given.items() if getattr(term, "dtype", None) == np.float32]
    return [name for name in narrow if name.endswith(("mean", "bias", "matrix"))]


def _nudged_terms(given: Mapping[str, object], terms: Terms) -> Terms:
    """The float32 means and matrices of a float64 model a step away, if that step could matter."""
    narrow = [name for name in narrow_terms(given) if name in terms]
    if not narrow or terms["emissions"].dtype == np.float32:
        return {}
    blur = np.finfo(np.float32).eps * np.nan_to_num(np.abs(terms["emissions"])).max(axis=0)
    noise = np.sqrt(np.diagonal(terms["observation_covariance"], 0, -2, -1))
    if np.all(blur <= TOLERANCE**2 * noise):
        return {}
    from smcx.tracing.precision import nudged

    moved = {name: nudged(terms[name].astype(np.float32)) for name in narrow}
    return {name: term.astype(float) for name, term in moved.items() if (term != terms[name]).any()}


def require_valid(terms: Terms) -> None:
    """Name the first term with a bad value, if there is one."""
    for name, term in terms.items():
        values = np.asarray(term)
        is_bad = np.isinf(values) if name == "emissions" else ~np.isfinite(values)
        if name == "inputs" and "transition_matrix" in terms:
            # Without D nothing reads the first inputs, which a lagged series leaves empty.
            is_bad[:1] &= "observation_input_matrix" in terms or len(values) == 1
        if is_bad.any():
            where = np.argwhere(is_bad)[0].tolist()
            raise ArgumentError(
                f"{name} must be finite; entry {where} is {values[tuple(where)]}. "
                "Only emissions may have gaps, marked by NaN."
            )
        if not name.endswith("covariance"):
            continue
        deviations = np.sqrt(np.abs(values.diagonal(0, -2, -1), dtype=float))
        scales = deviations[..., None] * deviations[..., None, :]
        scaled = np.divide(values, scales, where=scales > 0, out=-9.0 * (values != 0))
        flaws = np.abs(scaled - scaled.mT).max(axis=(-2, -1)) - np.linalg.eigvalsh(scaled)[
            ..., 0
        ].clip(max=0)
        if (is_bad := flaws > 2e-6).any():
            time = "" if is_bad.ndim == 0 else f"[{is_bad.argmax()}]"
            matrix = values if is_bad.ndim == 0 else values[is_bad.argmax()]
            raise ArgumentError(
                f"{name}{time} must be symmetric and positive semidefinite, with no negative "
                f"variance; got {np.array2string(matrix, threshold=36)}."
            )
