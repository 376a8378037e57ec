"""A log density's values with its gradients, from JAX or from the user's own function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sequince.arrays.arguments import require_callable
from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from sequince.model.densities import as_real_array, explain_failure
from sequince.model.evaluation import BatchEvaluator, Density
from sequince.model.pools import Pool, Workers
from sequince.model.vectorizing import jax_density_of

_SEGMENTS, _TOLERANCE = 5, 1e-3
_STEPS = np.array([1e-1, 3e-3, 1e-4, 3e-6])
"""As shares of a segment. Curvature spoils the long ones, and rounding the short ones."""


class ValueAndGradient:
    """Maps NumPy points of shape (n, d) to float64 log densities (n,) and gradients (n, d).

    Where the density is -inf, the gradient is NaN. Other values that are not finite are left to
    the caller: an integrator that diverges meets them, and should reject its proposal.
    """

    def __init__(
        self, function: Callable[[Any], Any], is_batched: bool, pool: Pool | None = None
    ) -> None:
        self._function, self._is_batched = function, is_batched
        self._workers = None if pool is None else Workers(_Chunks(function), pool)

    def __call__(self, points: HostArray) -> tuple[HostArray, HostArray]:
        if not len(points):
            return np.empty(0), np.empty(points.shape)
        if self._workers is None:
            return self._function(points)
        batches = BatchEvaluator.split(points) if self._is_batched else points
        return _join(list(self._workers.share(batches)))


def differentiate(
    function: Callable[[Any], Any],
    gradient: Callable[[Any], Any] | None = None,
    *,
    check_at: HostArray | None,
    vectorized: bool = False,
    pool: Pool | None = None,
    blobs: bool = False,
    name: str = "log_likelihood",
) -> ValueAndGradient | None:
    """The values and gradients of a density, or None if it has no gradient that can be used.

    Args:
        function: The density, as `BatchEvaluator` takes it. One from `vectorize_jax` brings its own
            gradient, unless JAX cannot differentiate it or the check fails.
        gradient: The user's, from shape (d,) to (d,), or from (n, d) to (n, d) if `function` takes
            batches. It is not called where the density is -inf.
        check_at: Shape (n, d), points in the support. The gradient is compared with differences
            of the density between a few of them, in 45 calls. None skips the check.
        vectorized: `function` takes a batch.
        pool: Its workers share the points.
        blobs: `function` returns `(value, blob)`. The blob is dropped.
        name: What errors call `function`.

    Raises:
        DensityError: `gradient` fails the check.
    """
    if gradient is not None:
        require_callable("gradient", gradient)
        density = BatchEvaluator(function, vectorized=vectorized, blobs=blobs, name=name).density
        both = ValueAndGradient(_Paired(density, gradient), density.is_batched, pool)
        if check_at is not None and (fault := _find_fault(both, check_at)):
            raise DensityError(f"gradient is not the gradient of {name}: {fault}")
        return both
    if (traced := jax_density_of(function)) is None:
        return None
    both = ValueAndGradient(traced.with_gradient, True, pool)
    if check_at is None:
        return both
    usable = traced.is_differentiable(check_at.shape[1]) and not _find_fault(both, check_at)
    return both if usable else None


@dataclass(frozen=True)
class _Paired:
    """The user's two functions, called in this thread."""

    density: Density
    gradient: Callable[[Any], Any]

    def __call__(self, points: HostArray) -> tuple[HostArray, HostArray]:
        values, gradients = self.density(points).values, np.full(points.shape, np.nan)
        inside = np.isfinite(values)
        if inside.any():
            # Indexing copies the points, so the function may write to them.
            chosen, batched = points[inside], self.density.is_batched
            gradients[inside] = self._call(chosen) if batched else list(map(self._call, chosen))
        return values, gradients

    def _call(self, argument: HostArray) -> HostArray:
        try:
            returned = self.gradient(argument)
        except Exception as error:
            explain_failure(error, "gradient", argument)
        is_plain = type(returned) is np.ndarray and returned.dtype == float
        slopes = returned.copy() if is_plain else as_real_array(returned, np.empty(0), "gradient")
        if slopes.shape == argument.shape:
            return slopes
        if argument.shape[-1] == 1 and slopes.shape == argument.shape[:-1]:
            return slopes[..., None]
        raise DensityError(
            f"gradient returned shape {slopes.shape} for an argument of shape {argument.shape}; "
            f"expected the same shape. Like {self.density.name}, it must take "
            f"{'a batch' if self.density.is_batched else 'one point'}."
        )


@dataclass(frozen=True)
class _Chunks:
    """A worker's task: some points, or a list of batches."""

    function: Callable[[Any], Any]

    def __call__(self, chunk: HostArray | list[HostArray]) -> tuple[HostArray, HostArray]:
        return _join(list(map(self.function, chunk if isinstance(chunk, list) else [chunk])))


def _join(pieces: list[tuple[HostArray, HostArray]]) -> tuple[HostArray, HostArray]:
    values, gradients = zip(*pieces, strict=True)
    return np.concatenate(values), np.concatenate(gradients)


def _find_fault(both: ValueAndGradient, points: HostArray) -> str:
    """What is wrong with the gradient, if it is wrong on most segments between `points`.

    Segments need no units, and stay inside a convex support. A kink or a jump spoils only a few.
    """
    points = np.asarray(points, float)[: _SEGMENTS + 1]
    directions = np.diff(points, axis=0)
    centres = points[:-1] + directions / 4
    wrong, right, _, _ = _compare(both, centres, directions)
    if wrong.sum() <= right.sum():
        return ""
    # Only a failure pays for finding the coordinate.
    centre, direction = centres[wrong][0], directions[wrong][0]
    wrong, _, given, found = _compare(both, np.tile(centre, (len(centre), 1)), np.diag(direction))
    axis = int(np.argmax(np.where(wrong, np.nan_to_num(abs(given - found), nan=np.inf), 0)))
    return (
        f"at {np.array2string(centre, threshold=20, separator=', ')}, its entry {axis} is "
        f"{given[axis] / direction[axis]:.6g}, and finite differences give "
        f"{found[axis] / direction[axis]:.6g}."
    )


def _compare(
    both: ValueAndGradient, centres: HostArray, directions: HostArray
) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Which slopes are surely wrong and which right; the gradient's slopes, and the density's."""
    offsets = np.concatenate([[0], _STEPS, -_STEPS])[:, None, None] * directions
    values, gradients = both((centres + offsets).reshape(-1, centres.shape[1]))
    middle, (ahead, behind) = values[: len(centres)], np.split(values[len(centres) :], 2)
    with np.errstate(all="ignore"):
        given = (gradients[: len(centres)] * directions).sum(axis=1, where=directions != 0)
        slopes = (ahead - behind).reshape(len(_STEPS), -1) / (2 * _STEPS[:, None])
        # A difference that has rounded to zero says nothing.
        slopes[(slopes == 0) | np.isinf(slopes)] = np.nan
        doubts = np.nan_to_num(abs(np.diff(slopes, axis=0)), nan=np.inf)
        found = slopes[doubts.argmin(axis=0), np.arange(len(centres))]
        right = (abs(slopes - given) <= _TOLERANCE * abs(given)).any(axis=0)
        is_sure = np.isfinite(middle) & (doubts.min(axis=0) < 0.1 * abs(found))
        wrong = ~right & is_sure & ~(abs(found - given) <= 10 * doubts.min(axis=0))
    return wrong, right, given, found
