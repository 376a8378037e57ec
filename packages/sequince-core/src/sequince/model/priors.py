"""Priors given as SciPy distributions, or as a transform of the unit cube."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import require_callable, require_count, require_memory
from sequince.arrays.conversion import as_float_array
from sequince.arrays.types import AnyArray, Array, HostArray, Seed
from sequince.errors import ArgumentError, ConfigurationError
from sequince.model.marginals import Marginal, group_marginals
from sequince.model.transforms import LOG_ROOT_TWO_PI, Bijection, IdentityTransform, Transform
from sequince.statistics.names import as_names


def log_standard_normal(points: AnyArray) -> AnyArray:
    """The log density of independent standard normal coordinates."""
    ndim = points.shape[1]
    squares = backend.namespace(points).square(points)
    return squares @ backend.full(ndim, -0.5, points) - ndim * LOG_ROOT_TWO_PI


class Prior:
    """Independent parameters, each with a SciPy distribution.

    A prior is a batched log density, and a map from standard normal coordinates, in which the
    default mutation makes its proposals. Uniform and normal distributions work on every array
    library and under `jax.jit`; the others are evaluated by SciPy on the host. A von Mises
    distribution covers the one turn that is centred on its `loc`.

    Args:
        distributions: A list of one-dimensional distributions, or a dict of them by name.

    Examples:
        >>> from scipy import stats
        >>> from sequince import Prior
        >>> prior = Prior({"mass": stats.uniform(0, 1), "rate": stats.expon()})
        >>> prior([[0.5, 2.0], [1.5, 2.0]])
        array([ -2., -inf])
        >>> prior.sample(100, rng=0).shape
        (100, 2)
    """

    def __init__(self, distributions: Iterable[Any] | Mapping[Any, Any]) -> None:
        if hasattr(distributions, "items"):
            labelled = list(distributions.items())
            self.names = as_names([name for name, _ in labelled], len(labelled))
        elif isinstance(distributions, Iterable) and not isinstance(distributions, str):
            labelled = list(enumerate(distributions))
            self.names = as_names(None, len(labelled))
        else:
            labelled = []
        if not labelled:
            raise ArgumentError(
                "prior must be a list or a dict with a SciPy distribution for each parameter, or "
                f"Prior.from_transform(function, ndim); got {distributions!r}."
            )
        self._groups = group_marginals(labelled)
        self._order = np.argsort([column for columns, _ in self._groups for column in columns])

    @staticmethod
    def from_transform(
        function: Callable[[Any], Any],
        ndim: int,
        *,
        names: Sequence[str] | None = None,
        vectorized: bool = False,
    ) -> "Prior":
        """The prior of `function(u)`, for u uniform in the unit cube.

        Such a prior has no known density, so it serves `sequince_ns.sample`, but not as a
        pipeline's `log_prior`.

        Args:
            function: From a point of the cube, shape (ndim,), to the parameters.
            ndim: The number of parameters.
            names: One for each parameter.
            vectorized: Whether `function` takes a batch, shape (n, ndim).

        Examples:
            >>> from sequince import Prior
            >>> Prior.from_transform(lambda u: 10 * u, 2, names=["a", "b"])
            Prior(a, b)
        """
        return _CubePrior(function, ndim, names, vectorized)

    @property
    def ndim(self) -> int:
        """The number of parameters."""
        return len(self.names)

    @property
    def is_continuous(self) -> bool:
        """Whether the prior has a density, and an invertible map to normal coordinates."""
        return not any(marginal.is_discrete for _, marginal in self._groups)

    @property
    def flat_columns(self) -> tuple[int, ...]:
        """The parameters that are linear in their quantile: the uniform ones."""
        return tuple(
            column for columns, marginal in self._groups if marginal.is_flat for column in columns
        )

    def __repr__(self) -> str:
        return f"Prior({', '.join(self.names)})"

    def __call__(self, points: AnyArray) -> AnyArray:
        """The log density, shape (n,), at points of shape (n, d)."""
        terms = self._by_column(points, lambda marginal: marginal.log_density)
        return terms @ backend.full(self.ndim, 1.0, terms)

    def from_normal(self, normal: AnyArray) -> AnyArray:
        """Map (n, d) standard normal points to prior points, quantile by quantile."""
        return self._by_column(normal, lambda marginal: marginal.from_normal)

    def from_normal_with_slopes(self, normal: HostArray) -> tuple[HostArray, HostArray]:
        """`from_normal`, and each parameter's derivative by its own coordinate, both (n, d)."""
        points, slopes = np.empty_like(normal), np.empty_like(normal)
        for columns, marginal in self._groups:
            is_a_run = columns[-1] - columns[0] == len(columns) - 1
            block = slice(columns[0], columns[-1] + 1) if is_a_run else columns
            points[:, block] = marginal.from_normal(normal[:, block])
            slopes[:, block] = marginal.slopes(normal[:, block], points[:, block])
        return points, slopes

    def to_normal(self, points: AnyArray) -> AnyArray:
        """The inverse of `from_normal`."""
        return self._by_column(points, lambda marginal: marginal.to_normal)

    def sample(self, num_samples: int, rng: Seed) -> HostArray:
        """Independent draws, shape (num_samples, d). `rng` is an integer or a generator."""
        size = require_count("num_samples", num_samples)
        require_memory(24 * size * self.ndim, f"{size:,} draws", "Ask for fewer.")
        generator = random.as_generator(rng, "rng")
        return self.from_normal(generator.standard_normal((size, self.ndim)))

    def _by_column(self, points: Any, pick: Callable[[Marginal], Any]) -> Any:
        points = as_float_array(points, "points")
        if points.ndim != 2 or points.shape[1] != self.ndim:
            raise ArgumentError(
                f"The prior has {self.ndim} parameters, so it takes shape (n, {self.ndim}); "
                f"got {tuple(points.shape)}."
            )
        if len(self._groups) == 1:
            return pick(self._groups[0][1])(points)
        xp = backend.namespace(points)
        parts = [
            pick(marginal)(xp.take(points, backend.from_numpy(np.array(columns), points), axis=1))
            for columns, marginal in self._groups
        ]
        return xp.take(xp.concat(parts, axis=1), backend.from_numpy(self._order, points), axis=1)


def as_prior(prior: Prior | Iterable[Any] | Mapping[Any, Any], density: object) -> Prior:
    """A `Prior` for `density`. If that has `names`, a dict takes their order, and a list them."""
    names = tuple(getattr(density, "names", None) or ())
    if names and isinstance(prior, Mapping) and set(prior) == set(names):
        prior = {name: prior[name] for name in names}
    elif names and isinstance(prior, list | tuple) and len(prior) == len(names):
        prior = dict(zip(names, prior, strict=True))
    prior = prior if isinstance(prior, Prior) else Prior(prior)
    if names and prior.names not in (names, as_names(None, len(names))):
        raise ArgumentError(
            f"The likelihood's parameters are {', '.join(names)}, in that order; but the prior's "
            f"are {', '.join(prior.names)}."
        )
    return prior


class _CubePrior(Prior):
    def __init__(
        self, function: Callable[[Any], Any], ndim: int, names: Any, vectorized: bool
    ) -> None:
        require_callable("The prior transform", function)
        self.names = as_names(names, require_count("ndim", ndim))
        self._function, self._vectorized = function, vectorized

    @property
    def is_continuous(self) -> bool:
        return False

    @property
    def flat_columns(self) -> tuple[int, ...]:
        # Nothing is known of the function, and most such functions stretch the cube into a box.
        return tuple(range(self.ndim))

    def from_normal(self, normal: Any) -> Any:
        # Quantile functions are infinite on the faces of the cube.
        cube = np.clip(backend.special("ndtr", normal), 1e-300, math.nextafter(1, 0))
        if self._vectorized:
            returned = self._function(cube.copy())
        else:
            returned = [np.array(self._function(row), dtype=float) for row in cube.copy()]
        points = np.array(as_float_array(returned, "The prior transform's result"), dtype=float)
        if points.shape != cube.shape and not (self.ndim == 1 and points.shape == (len(cube),)):
            raise ArgumentError(
                f"The prior transform returned shape {points.shape[not self._vectorized :]}; "
                f"expected {cube.shape[not self._vectorized :]}, the shape of its argument."
            )
        points = points.reshape(cube.shape)
        if np.isnan(points).any():
            row = int(np.argmax(np.isnan(points).any(axis=1)))
            raise ArgumentError(
                f"The prior transform returned {points[row].tolist()} at {cube[row].tolist()}."
            )
        return points

    def _by_column(self, points: Any, pick: Callable[[Marginal], Any]) -> Any:
        raise ConfigurationError(
            "A prior made from a transform has no density or inverse. Pass it to "
            "sequince_ns.sample, or give the pipeline a log_prior function."
        )


@dataclass(frozen=True)
class PriorTransform(Transform):
    """The coordinates in which a continuous `Prior` is a standard normal.

    float32 particles are left as they are: the round trip would put them on a grid of a ten
    millionth of the prior's width.
    """

    prior: Prior
    saved_name = "PriorTransform"
    depends_on_particles: ClassVar[bool] = False

    def fit(self, particles: Array, weights: Array) -> Bijection:
        xp = backend.namespace(particles)
        if particles.dtype == xp.float32:
            return IdentityTransform().fit(particles, weights)

        def log_volume(x: Array, z: Array) -> Array:
            log_prior = self.prior(x)
            is_regular = xp.isfinite(log_prior)
            ratio = log_standard_normal(z) - xp.where(is_regular, log_prior, 0.0)
            return xp.where(is_regular, ratio, -math.inf)

        def forward(x: Array) -> tuple[Array, Array]:
            z = self.prior.to_normal(x)
            return z, log_volume(x, z)

        def inverse(z: Array) -> tuple[Array, Array]:
            x = self.prior.from_normal(z)
            return x, log_volume(x, z)

        return Bijection(forward, inverse)
