"""Priors given as named entries, or as a transform of the unit cube."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import require_callable, require_count, require_memory
from sequince.arrays.conversion import as_float_array
from sequince.arrays.types import AnyArray, Array, HostArray, Seed
from sequince.errors import ArgumentError, ConfigurationError
from sequince.model.constraints import Constraint, Share, measure_share
from sequince.model.distributions.base import on_host
from sequince.model.distributions.entries import Entries
from sequince.model.layout import Layout
from sequince.model.transforms import LOG_ROOT_TWO_PI, Bijection, IdentityTransform, Transform
from sequince.statistics.names import as_names, variables

PullBack = Callable[[HostArray], HostArray]

_MOST_ELEMENTS_AT_ONCE = 2**22


def log_standard_normal(points: AnyArray) -> AnyArray:
    """The log density of independent standard normal coordinates."""
    ndim = points.shape[1]
    squares = backend.namespace(points).square(points)
    return squares @ backend.full(ndim, -0.5, points) - ndim * LOG_ROOT_TWO_PI


class Prior:
    """A prior, as named entries.

    An entry is one of these:

    - a SciPy distribution, whose parameters may be arrays;
    - a `multivariate_normal`, `multivariate_t` or `dirichlet` of SciPy's;
    - `sequince.ordered(distribution, n)`;
    - a number or a NumPy array, which is held fixed;
    - a function of earlier entries, by their names, that returns one of the above for one point.

    A point is a flat vector of all the entries in order. A prior is a map to points from standard
    normal coordinates, and a batched log density if it has one. Independent uniform and normal
    entries work on every array library and under `jax.jit`; the others are worked on the host. A
    von Mises distribution covers the one turn that is centred on its `loc`.

    Args:
        distributions: A dict of entries by name, or a list of them.
        constraint: A function of a dict of one point's entries, which says whether the point is
            allowed. The prior is cut to those points, and normalised again.

    Examples:
        >>> import numpy as np
        >>> from scipy import stats
        >>> from sequince import Prior
        >>> prior = Prior({"mass": stats.uniform(0, 1), "rate": stats.expon()})
        >>> prior([[0.5, 2.0], [1.5, 2.0]])
        array([ -2., -inf])
        >>> groups = Prior(
        ...     {"tau": stats.expon(), "theta": lambda tau: stats.norm(np.zeros(2), tau)},
        ...     constraint=lambda p: p["theta"].sum() > 0,
        ... )
        >>> groups.names
        ('tau', 'theta[0]', 'theta[1]')
        >>> groups.unpack(groups.sample(100, rng=0))["theta"].shape
        (100, 2)
    """

    names: tuple[str, ...]
    """The columns of a point. An array has one for each element, such as `theta[0]`."""
    coordinate_names: tuple[str, ...]
    """For each normal coordinate, the column that it sets. A fixed or derived column has none."""
    flat_columns: tuple[int, ...] = ()
    """The coordinates in whose quantile a column is linear: those of uniform entries."""
    bounds: HostArray
    """Shape (column, 2). The ends of the support, which are infinite where they are not known."""
    is_invertible = False
    """Whether it has `to_normal`."""
    is_differentiable = False
    """Whether it has `from_normal_with_pullback`."""
    why_no_density: str | None = None
    """If a pipeline cannot move in this prior, the reason."""
    dims: Mapping[str, Sequence[str]] = MappingProxyType({})
    """For ArviZ: by entry, the names of its axes."""
    coords: Mapping[str, Sequence[Any]] = MappingProxyType({})
    """For ArviZ: by axis, its labels."""
    constraint: Constraint | None = None
    layout: Layout

    def __init__(
        self,
        distributions: Iterable[Any] | Mapping[Any, Any],
        *,
        constraint: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if hasattr(distributions, "items"):
            labelled = list(distributions.items())
            names = as_names([name for name, _ in labelled], len(labelled))
        elif isinstance(distributions, Iterable) and not isinstance(distributions, str):
            labelled = list(enumerate(distributions))
            names = as_names(None, len(labelled))
        else:
            labelled, names = [], ()
        self._written = [(key, n, value) for (key, value), n in zip(labelled, names, strict=True)]
        self._read(constraint)
        if not self.ndim:
            raise ArgumentError(
                "prior must be a list or a dict with at least one SciPy distribution, or "
                f"Prior.from_transform(function, ndim); got {distributions!r}."
            )

    def _read(self, constraint: Any, order: Sequence[str] = ()) -> None:
        self._entries = entries = Entries(self._written, order)
        self.names = as_names(entries.names, len(entries.names))
        self.coordinate_names, self.layout = tuple(entries.coordinate_names), entries.layout
        self.flat_columns, self.bounds = entries.flat_columns, entries.bounds
        self.is_invertible = self.is_differentiable = not entries.with_atoms
        for name in entries.with_no_volume[:1]:
            self.why_no_density = f"{name!r} is fixed, derived or on a simplex"
        for name in entries.with_atoms[:1]:
            self.why_no_density = f"{name!r} is discrete"
        if constraint is not None:
            self.constraint = Constraint(constraint, self.layout, vectorized=False)

    @staticmethod
    def from_transform(
        function: Callable[[Any], Any],
        ndim: int,
        *,
        names: Sequence[str] | None = None,
        vectorized: bool = False,
        constraint: Callable[[dict[str, Any]], Any] | None = None,
    ) -> "Prior":
        """The prior of `function(u)`, for u uniform in the unit cube.

        Such a prior has no known density, so it serves `sequince_ns.sample` and `ensemble.temper`,
        but not as a pipeline's `log_prior`.

        Args:
            function: From a point of the cube, shape (ndim,), to the parameters.
            ndim: The dimension of the cube.
            names: One for each parameter. With fixed or derived ones, there are more than `ndim`.
            vectorized: Whether `function` takes a batch, shape (n, ndim). `constraint` then takes a
                dict of batches too, and returns shape (n,).
            constraint: As for `Prior`.

        Examples:
            >>> from sequince import Prior
            >>> Prior.from_transform(lambda u: 10 * u, 2, names=["a", "b"])
            Prior(a, b)
        """
        return _CubePrior(function, ndim, names, vectorized, constraint)

    @property
    def ndim(self) -> int:
        """The number of normal coordinates, which is that of free parameters."""
        return len(self.coordinate_names)

    @property
    def is_continuous(self) -> bool:
        """Whether the prior has a density over all its columns."""
        return self.why_no_density is None

    @property
    def annotations(self) -> dict[str, Any]:
        """What a result keeps of the prior, as `Samples.annotations`."""

        def label(value: Any) -> Any:
            value = value.item() if isinstance(value, np.number | np.bool_) else value
            return value if type(value) in (int, float, bool) else str(value)

        def is_date(value: Any) -> bool:
            return isinstance(value, date | np.datetime64) and not getattr(value, "tzinfo", None)

        return {
            "bounds": self.bounds,
            "dims": {str(name): list(map(str, axes)) for name, axes in self.dims.items()},
            "coords": {str(axis): list(map(label, each)) for axis, each in self.coords.items()},
            "dates": [str(axis) for axis, each in self.coords.items() if all(map(is_date, each))],
        }

    def __repr__(self) -> str:
        shapes = {name: np.shape(at) or "" for name, at in self.layout.columns.items()}
        entries = ", ".join(f"{name} {shape}" if shape else name for name, shape in shapes.items())
        return f"Prior({entries}{'; constrained' if self.constraint else ''})"

    def __call__(self, points: AnyArray) -> AnyArray:
        """The log density, shape (n,), at points of shape (n, d)."""
        if len(self.names) > self.ndim:
            self._refuse("density")
        values = self._entries.log_density(points := self._checked(points, len(self.names)))
        if self.constraint is None:
            return values
        on_cpu = np.array(on_host(values)) - self._share.log
        inside = np.flatnonzero(on_cpu > -math.inf)
        on_cpu[inside[~self.constraint(on_host(points)[inside])]] = -math.inf
        return backend.asarray(on_cpu, values)

    def from_normal(self, normal: AnyArray) -> AnyArray:
        """Map standard normal points, shape (n, ndim), to prior points. No constraint applies."""
        return self._entries.from_normal(self._checked(normal, self.ndim))

    def from_normal_with_pullback(self, normal: HostArray) -> tuple[HostArray, PullBack]:
        """`from_normal`, and a function from a gradient by its points to that by `normal`."""
        points = self.from_normal(normal)
        return points, partial(self._entries.pull_back, normal, points)

    def to_normal(self, points: AnyArray) -> AnyArray:
        """The inverse of `from_normal`."""
        return self._entries.to_normal(self._checked(points, len(self.names)))

    def unpack(self, points: Any) -> dict[str, Any]:
        """The entries by name and in their shapes, of one point, shape (d,), or of shape (n, d)."""
        points = as_float_array(points, "points")
        if points.ndim == 1:
            return self.layout.of_point(self._checked(points[None], len(self.names))[0])
        return self.layout.of_batch(self._checked(points, len(self.names)))

    def sample(self, num_samples: int, rng: Seed) -> HostArray:
        """Independent draws, shape (num_samples, d). `rng` is an integer or a generator."""
        size = require_count("num_samples", num_samples)
        require_memory(24 * size * len(self.names), f"{size:,} draws", "Ask for fewer.")
        generator = random.as_generator(rng, "rng")
        if self.constraint is None:
            return self.from_normal(generator.standard_normal((size, self.ndim)))
        batch = min(1.2 * size / math.exp(self._share.log), _MOST_ELEMENTS_AT_ONCE / self.ndim)
        parts: list[HostArray] = []
        while sum(map(len, parts)) < size:
            points = self.from_normal(generator.standard_normal((int(batch) + 16, self.ndim)))
            parts.append(points[self.constraint(points)])
        return np.concatenate(parts)[:size]

    def allowed_share(self, rng: Seed, error: float) -> Share:
        """What the constraint leaves, measured well enough for an evidence with this `error`."""
        if (allows := self.constraint) is None:
            return Share()
        generator = random.as_generator(rng, "rng")
        return measure_share(lambda z: allows(self.from_normal(z)), self.ndim, generator, error)

    @cached_property
    def _share(self) -> Share:
        return self.allowed_share(0, 0.01)

    def _checked(self, points: Any, width: int) -> Any:
        points = as_float_array(points, "points")
        if points.ndim != 2 or points.shape[1] != width:
            raise ArgumentError(
                f"The prior has {width} parameters, so it takes shape (n, {width}); "
                f"got {tuple(points.shape)}."
            )
        return points

    def _refuse(self, what: str) -> NoReturn:
        raise ConfigurationError(
            f"This prior has no {what}, since {self.why_no_density}. Pass it to sequince_ns.sample "
            "or ensemble.temper, or give the pipeline a log_prior function."
        )


class MappedPrior(Prior):
    """A prior that is known only as a map. A subclass supplies `from_normal`.

    It may add `to_normal` or `from_normal_with_pullback`, and then sets the flag that says so.

    Args:
        names: The columns, of which there may be more than coordinates.
        ndim: The number of normal coordinates.
        constraint: As for `Prior`.
        vectorized: `constraint` takes a dict of batches.
    """

    why_no_density = "it is made from a transform"

    def __init__(
        self, names: Any, ndim: int, constraint: Any = None, *, vectorized: bool = False
    ) -> None:
        ndim = require_count("ndim", ndim)
        names = list(names) if np.iterable(names) and not isinstance(names, str) else names
        self.names = as_names(names, max(len(names), ndim) if isinstance(names, list) else ndim)
        unknown = tuple(f"coordinate {index}" for index in range(ndim))
        self.coordinate_names = self.names if len(self.names) == ndim else unknown
        self.bounds = np.tile([-math.inf, math.inf], (len(self.names), 1))
        found = variables(self.names)
        self.layout = Layout({name: at if at.ndim else int(at) for name, at in found.items()})
        if constraint is not None:
            self.constraint = Constraint(constraint, self.layout, vectorized)

    def __call__(self, points: AnyArray) -> AnyArray:
        self._refuse("density")

    def to_normal(self, points: AnyArray) -> AnyArray:
        self._refuse("inverse")


class _CubePrior(MappedPrior):
    def __init__(
        self, function: Callable[[Any], Any], ndim: int, names: Any, vectorized: bool, cut: Any
    ) -> None:
        require_callable("The prior transform", function)
        super().__init__(names, ndim, cut, vectorized=vectorized)
        self._function, self._vectorized = function, vectorized
        # Nothing is known of the function, and most such functions stretch the cube into a box.
        self.flat_columns = tuple(range(self.ndim))

    def from_normal(self, normal: Any) -> Any:
        if not len(normal):
            return np.empty((0, len(self.names)))
        # Quantile functions are infinite on the faces of the cube.
        cube = np.clip(backend.special("ndtr", normal), 1e-300, math.nextafter(1, 0))
        if self._vectorized:
            returned = self._function(cube.copy())
        else:
            returned = [np.array(self._function(row), dtype=float) for row in cube.copy()]
        points = np.array(as_float_array(returned, "The prior transform's result"), dtype=float)
        shape = len(cube), len(self.names)
        if points.shape != shape and (*points.shape, 1) != shape:
            raise ArgumentError(
                f"The prior transform returned shape {points.shape[not self._vectorized :]}; "
                f"expected {shape[not self._vectorized :]}, a value for each name."
            )
        points = points.reshape(shape)
        if np.isnan(points).any():
            row = int(np.argmax(np.isnan(points).any(axis=1)))
            raise ArgumentError(
                f"The prior transform returned {points[row].tolist()} at {cube[row].tolist()}."
            )
        return points


def as_prior(prior: Prior | Iterable[Any] | Mapping[Any, Any], density: object) -> Prior:
    """A `Prior` for `density`. If that has `names`, entries take their order, and a list them."""
    names = tuple(getattr(density, "names", None) or ())
    if names and isinstance(prior, list | tuple) and len(prior) == len(names):
        prior = dict(zip(names, prior, strict=True))
    prior = prior if isinstance(prior, Prior) else Prior(prior)
    if type(prior) is Prior and prior.names != names and set(prior.names) == set(names):
        prior, given = copy.copy(prior), prior
        prior._read(given.constraint and given.constraint.function, names)
    if names and prior.names not in (names, as_names(None, len(names))):
        raise ArgumentError(
            f"The likelihood's parameters are {', '.join(names)}, in that order; but the prior's "
            f"are {', '.join(prior.names)}."
        )
    return prior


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
