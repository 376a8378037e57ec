"""Adding up a log likelihood, and reporting the step at which it failed."""

import math
import warnings
from typing import Any

import numpy as np

from sequince.errors import ReliabilityWarning
from smcx.data import Array


class Evidence:
    """The names that the result of every filter shares with those of the samplers."""

    @property
    def log_evidence(self: Any) -> Array:
        """Another name for `marginal_loglik`."""
        return self.marginal_loglik

    @property
    def log_evidence_error(self: Any) -> Array:
        """The Monte Carlo error of `log_evidence`, which is zero for a Gaussian filter."""
        return np.zeros(self.marginal_loglik.shape, self.marginal_loglik.dtype)[()]

    @property
    def collapse_step(self: Any) -> Array:
        """The first time whose emission had no probability, or -1 if there was none."""
        return collapse_step(self.log_evidence_increments)

    @property
    def warnings(self: Any) -> tuple[str, ...]:
        """A sentence for each reason to doubt the result. Read it outside `jit`."""
        if np.isnan(self.marginal_loglik).any():
            return ("The log likelihood is NaN or +inf. A call outside jit names the cause.",)
        if (step := np.asarray(self.collapse_step).max()) >= 0:
            return (
                f"The likelihood was zero at step {step}. Check that emission; for particles, use "
                "a guided filter or more of them.",
            )
        return ()


def accumulate(increments: Array, start: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
    """Add increments in order to a sum and its rounding error, as a stream and one pass both can.

    NumPy and JAX arrays give the same bits.
    """
    zero = increments.dtype.type(0)
    total, error = start or (zero, zero)
    if isinstance(increments, np.ndarray):
        if len(increments) == 1 and math.isfinite(total + increments[0]):
            return total + increments[0], error + _lost(total, increments[0])
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.cumsum(np.append(total, increments))
            return sums[-1], np.cumsum(np.append(error, _lost(sums[:-1], increments)))[-1]
    from jax import lax

    return lax.scan(lambda held, term: (add(held, term), None), (total, error), increments)[0]


def add(running: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """One step of `accumulate`."""
    from jax import lax

    return running[0] + term, running[1] + lax.stop_gradient(_lost(running[0], term))


def _lost(first: Array, second: Array) -> Array:
    """What rounding drops from a sum, by Knuth's two-sum."""
    total = first + second
    kept = total - first
    return (first - (total - kept)) + (second - kept)


def value_of(running: tuple[Array, Array]) -> Array:
    """The sum that `accumulate` holds."""
    return running[0] + running[0].__array_namespace__().nan_to_num(running[1])


def total(increments: Array) -> Array:
    """The log likelihood of one pass, with the bits that a stream's has."""
    return value_of(accumulate(increments))


def collapse_step(increments: Array) -> Array:
    """The first time whose log evidence increment is -inf, or -1 if there is none."""
    xp = increments.__array_namespace__()
    collapsed = increments == -np.inf
    return xp.where(collapsed.any(axis=-1), collapsed.argmax(axis=-1), -1)


def first_invalid_step(increments: Array) -> int | None:
    """The first time whose log evidence increment is NaN or +inf."""
    invalid = ~(np.asarray(increments) < np.inf)
    return int(invalid.argmax()) if invalid.any() else None


def warn_of_collapse(increments: Array, cause: str, start: int = 0) -> None:
    if (step := collapse_step(np.asarray(increments))) >= 0:
        warnings.warn(
            f"The likelihood collapsed at step {start + step}: {cause}. marginal_loglik is -inf, "
            "and the estimates from that step on are not conditioned on its emission.",
            ReliabilityWarning,
            stacklevel=4,
        )
