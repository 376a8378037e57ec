"""From a probabilistic program to a likelihood and a prior. Both frameworks' adapters end here.

The prior runs the program forwards, and makes each site from standard normal coordinates, given the
sites before it. So a hierarchical model is non-centred, however it was written, except where
`centring` finds that its data call for the opposite. `offsets` finds what was non-centred by hand.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, ReliabilityWarning
from sequince.frameworks.centring import Pilot, Place, centred, fit_pilots
from sequince.frameworks.offsets import Predictor, Values, find_predictors, matching
from sequince.frameworks.quantiles import Array, Law
from sequince.frameworks.vectors import Density, Shape
from sequince.model.batched import BatchedLogDensity
from sequince.model.priors import MappedPrior
from sequince.model.vectorizing import JaxDensity, vectorize_jax
from sequince.statistics.names import element_names

NUM_PRIOR_DRAWS = 200
_LARGEST, _NO_VALUE = 1e99, 1e100
"""The samplers need finite points, so the second marks a site whose parameters were not valid."""
_SMALL_DETERMINISTIC = 32
"""Up to this size, or that of all latent sites, a deterministic is kept with every point."""
_MOST_DISCRETE = 16
_ANY = " (any coordinate)"


class Site(NamedTuple):
    """A latent variable."""

    name: str
    shape: Shape
    law: Law | Density
    step: Any = ()
    """In a loop, its index along the first axis of all the steps' values."""

    @property
    def is_in_loop(self) -> bool:
        return not isinstance(self.step, tuple)


Choose = Callable[[Site], tuple[Array, Array]]
"""It gives a site's value, as a float, and the log weight that its law needs there."""


class Trace(NamedTuple):
    values: dict[str, Array]
    log_weights: dict[str, Array]
    deterministics: dict[str, Array]
    log_likelihoods: Callable[[], dict[str, Array]]
    """Of the observed sites and the factors."""


class Program(Protocol):
    dims: dict[str, tuple[str | None, ...]]
    coords: dict[str, Any]

    def run(self, choose: Choose) -> Trace:
        """One pass through the model, in JAX."""

    def draw_unconstrained(self, names: list[str]) -> dict[str, HostArray]:
        """`NUM_PRIOR_DRAWS` draws of each of these sites, whose laws are a `Density`."""


def refuse(name: str, cause: str) -> NoReturn:
    raise ArgumentError(f"The site {name!r} {cause}")


def refuse_improper(name: str, cause: str) -> NoReturn:
    refuse(name, f"has an improper prior, so the model has no evidence: {cause}")


def refuse_discrete(name: str, family: str) -> NoReturn:
    refuse(
        name,
        f"is a latent {family} variable. Of discrete latent sites, only Bernoulli, categorical and "
        "discrete uniform ones are supported. Sum it out of the model, or drop the missing data.",
    )


def as_likelihood_and_prior(program: Program) -> tuple[BatchedLogDensity, "ProgramPrior"]:
    with jax.enable_x64(True):
        traced = _Traced(program)
    log_likelihood, prior = vectorize_jax(jax.jit(traced.log_likelihood)), ProgramPrior(traced)
    points = prior.sample(256, rng=0)
    if not (log_likelihood(points) > -np.inf).any():
        traced.explain_zero(points)
    return log_likelihood, prior


class _Traced:
    """A program as functions of one flat vector: of normal coordinates, or of values."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._middles: dict[str, tuple[HostArray, HostArray]] = {}
        sites: dict[str, Site] = {}
        self.shapes: dict[str, Shape] = {}
        derived: dict[str, Shape] = {}

        def survey(zero: Array) -> None:
            def choose(site: Site) -> tuple[Array, Array]:
                sites[site.name] = site
                return jnp.broadcast_to(zero, site.shape), zero

            trace = self._run(choose)
            self.shapes.update((name, jnp.shape(x)) for name, x in trace.values.items())
            derived.update((name, jnp.shape(x)) for name, x in trace.deterministics.items())

        jax.eval_shape(survey, np.float64(0))
        self.normal_shapes = {
            name: (*shape[: len(shape) - len(sites[name].shape)], *_normal_shape(sites[name]))
            for name, shape in self.shapes.items()
        }
        if not _size(self.normal_shapes):
            raise ArgumentError("The model has no latent sites, so there is nothing to sample.")
        most = max(_SMALL_DETERMINISTIC, _size(self.shapes))
        self.kept = {name: shape for name, shape in derived.items() if math.prod(shape) <= most}
        laws = {name: site.law for name, site in sites.items() if isinstance(site.law, Law)}
        self.flat = [name for name, law in laws.items() if law.is_flat]
        self.discrete = [name for name, law in laws.items() if law.is_discrete]
        if (count := _size({n: self.normal_shapes[n] for n in self.discrete})) > _MOST_DISCRETE:
            refuse(
                max(self.discrete, key=lambda name: math.prod(self.shapes[name])),
                f"is discrete, and the model has {count} discrete latent values; at most "
                f"{_MOST_DISCRETE} can be sampled. Sum them out, as a mixture distribution does.",
            )
        if unknown := [name for name in sites if name not in laws]:
            draws = program.draw_unconstrained(unknown)
            self._middles = {name: _middle(name, draws[name]) for name in unknown}
        self.pilots: dict[str, Pilot] = {}
        movable = {name: laws[name] for name in laws if _can_be_centred(laws[name])}
        standard = [name for name, law in movable.items() if law.is_standard and self.shapes[name]]
        # Only the names are kept, since a traced graph cannot be sent to a pool's workers.
        self._offsets = list(self._find_predictors(standard))
        coordinates = _split(np.arange(ndim := _size(self.normal_shapes)), self.normal_shapes)
        columns = _split(np.arange(_size(self.shapes)), self.shapes)
        places = {
            name: Place(
                coordinates[name],
                columns[name],
                is_elementwise=law.normal_shape is None and not sites[name].is_in_loop,
                is_in_loop=sites[name].is_in_loop,
            )
            for name, law in movable.items()
            if law.is_hierarchical or name in self._offsets
        }
        if places and not self.discrete:
            self.pilots = fit_pilots(self.from_normal, self.log_likelihood, ndim, places)

    def _find_predictors(self, candidates: list[str]) -> dict[str, Predictor]:
        def model(values: Values) -> tuple[Array, Array]:
            def choose(site: Site) -> tuple[Array, Array]:
                value, law = values[site.name][site.step], self._law(site, {})
                # A traced coordinate, so that nothing is compiled to evaluate this at once.
                normal = jnp.broadcast_to(values[_ANY], _normal_shape(site))
                return value, law.from_normal(normal).sum().astype(float)

            trace = self._run(choose)
            parts = trace.log_weights, trace.log_likelihoods()
            priors, log_likelihood = (sum(map(jnp.sum, part.values())) for part in parts)
            return priors, log_likelihood

        shapes = self.shapes | {_ANY: ()}
        values = {name: np.zeros(shape) for name, shape in shapes.items()}
        return find_predictors(model, values, candidates) if candidates else {}

    def _run(self, choose: Choose) -> Trace:
        with jax.ensure_compile_time_eval():
            return self.program.run(choose)

    def _pilots_at(self, values: Values) -> dict[str, Pilot]:
        """A site that was non-centred by hand has a pilot that moves with the other sites."""
        pilots = dict(self.pilots)
        zeros = {name: np.zeros(self.shapes[name]) for name in self._offsets} | {_ANY: 0.0}
        moving = [name for name in self._offsets if name in pilots]
        for name, predictor in self._find_predictors(moving).items():
            pilot = pilots[name]
            then, now = _split(pilot.point, self.shapes) | zeros, values | zeros
            value, slope = matching(predictor, name, then, now, pilot.value, pilot.slope)
            pilots[name] = pilot._replace(value=value, slope=slope)
        return pilots

    def _law(self, site: Site, pilots: dict[str, Pilot]) -> Law:
        if isinstance(site.law, Law):
            if (pilot := pilots.get(site.name)) is None:
                return site.law
            return centred(site.law, pilot.of_step(site.step) if site.is_in_loop else pilot)
        middle: list[Array] = [jnp.asarray(x)[site.step] for x in self._middles[site.name]]
        return site.law.standing_in(*middle)

    def from_normal(self, normal: Array) -> Array:
        normals = _split(normal, self.normal_shapes)

        def choose(pilots: dict[str, Pilot], site: Site) -> tuple[Array, Array]:
            value = self._law(site, pilots).from_normal(normals[site.name][site.step]).astype(float)
            value = jnp.where(jnp.isnan(value), _NO_VALUE, jnp.clip(value, -_LARGEST, _LARGEST))
            return jnp.broadcast_to(value, site.shape), 0.0

        trace = self._run(partial(choose, self.pilots))
        if self.pilots.keys() & self._offsets:
            # Their scales may come later in the model. No other site changes in the second pass.
            trace = self._run(partial(choose, self._pilots_at(trace.values)))
        derived = [jax.lax.stop_gradient(trace.deterministics[name]) for name in self.kept]
        return jnp.concatenate(
            [jnp.ravel(x) for x in (*trace.values.values(), *derived)], dtype=float
        )

    def at(self, point: Array) -> Trace:
        values = _split(point, self.shapes)
        pilots = self._pilots_at(values)

        def choose(site: Site) -> tuple[Array, Array]:
            value, weigh = values[site.name][site.step], self._law(site, pilots).log_weight
            return value, weigh(value).sum() if weigh else 0.0

        return self._run(choose)

    def _terms(self, point: Array) -> dict[str, Array]:
        trace = self.at(point)
        terms = {
            name: jnp.where((value == _NO_VALUE).any(), -np.inf, jnp.sum(trace.log_weights[name]))
            for name, value in _split(point, self.shapes).items()
        }
        return terms | {name: jnp.sum(term) for name, term in trace.log_likelihoods().items()}

    def log_likelihood(self, point: Array) -> Array:
        total = sum(self._terms(point).values())
        # Both frameworks' samplers reject a NaN, which comes of overflow or an invalid parameter.
        return jnp.where(jnp.isnan(total), -np.inf, total)

    def explain_zero(self, points: HostArray) -> None:
        """Name the site that no draw could satisfy. Zero alone may come of a rare event."""
        with jax.enable_x64(True):
            terms = jax.jit(jax.vmap(self._terms))(points)
        for name, values in _split(points.T, self.shapes).items():
            if (values == _NO_VALUE).reshape(-1, len(points)).any(axis=0).all():
                refuse(name, "has parameters that are not valid, such as a negative scale.")
        for name, term in terms.items():
            if np.isnan(term).all():
                refuse(name, "has a log density of NaN. Look for NaN in its data and parameters.")
            if not (term > -np.inf).any():
                warnings.warn(
                    f"The site {name!r} has a density of zero at all {len(points)} draws of the "
                    "prior that were tried. Check that its data are in its support.",
                    ReliabilityWarning,
                    stacklevel=4,
                )


def _can_be_centred(law: Law) -> bool:
    # The inverse of a stand-in for a vector, such as a Dirichlet's, loses digits near the edges.
    return law.to_normal is not None and (law.normal_shape is None or law.log_weight is None)


def _normal_shape(site: Site) -> Shape:
    if isinstance(site.law, Density):
        return site.law.free_shape
    return site.shape if site.law.normal_shape is None else site.law.normal_shape


def _size(shapes: Mapping[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def _split(vector: Array, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Its first axis, cut into arrays of these shapes. Anything after them is left."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    return {
        name: vector[end - math.prod(shape) : end].reshape((*shape, *vector.shape[1:]))
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }


def _middle(name: str, draws: HostArray) -> tuple[HostArray, HostArray]:
    """The centre and the spread of each unconstrained coordinate."""
    draws = np.sort(np.asarray(draws, float), axis=0)
    low, centre, high = draws[[len(draws) * sixths // 6 for sixths in (1, 3, 5)]]
    is_tied = (draws[2:] == draws[:-2]).any()
    if is_tied or not np.isfinite([low, high]).all():
        refuse(name, "has a prior with point masses, which is not supported for a latent site.")
    return centre, (high - low) / 2


class ProgramPrior(MappedPrior):
    """The prior of a NumPyro or PyMC model. Its columns are sites, then small deterministics."""

    why_no_density = "it is made from a model"

    def __init__(self, traced: _Traced) -> None:
        shapes = traced.shapes | traced.kept
        names = [column for name, shape in shapes.items() for column in element_names(name, shape)]
        super().__init__(names, ndim := _size(traced.normal_shapes))
        self.coordinate_names = tuple(
            column
            for name, shape in traced.normal_shapes.items()
            for column in element_names(name, shape)
        )
        places = _split(np.arange(ndim), traced.normal_shapes)
        self.flat_columns = tuple(int(place) for name in traced.flat for place in places[name].flat)
        self.is_differentiable = not traced.discrete
        self.dims = {
            name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims)]
            for name, dims in traced.program.dims.items()
            if name in shapes and len(dims) == len(shapes[name])
        }
        self.coords = traced.program.coords
        self._traced, from_normal = traced, jax.jit(traced.from_normal)
        self._points = JaxDensity(from_normal)
        self._pulled = JaxDensity(partial(_pull_back, from_normal, ndim))

    def from_normal(self, normal: Any) -> Any:
        return self._points(normal) if len(normal) else np.empty((0, len(self.names)))

    def from_normal_with_pullback(
        self, normal: HostArray
    ) -> tuple[HostArray, Callable[[HostArray], HostArray]]:
        return self.from_normal(normal), lambda slopes: self._pulled(np.hstack([normal, slopes]))

    def deterministics(self, points: Any) -> dict[str, HostArray]:
        """Every deterministic of the model, at points of shape (n, len(names))."""
        with jax.enable_x64(True):
            compute = jax.jit(jax.vmap(lambda point: self._traced.at(point).deterministics))
            found = compute(as_host_array(points, "points"))
        return {name: np.asarray(values) for name, values in found.items()}


def _pull_back(function: Callable[[Array], Array], ndim: int, both: Array) -> Array:
    return jax.vjp(function, both[:ndim])[1](both[ndim:])[0]
