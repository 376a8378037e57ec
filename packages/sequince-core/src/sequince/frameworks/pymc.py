"""A PyMC model as a `Program`. PyTensor turns its graphs into JAX functions."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.logprob.basic import conditional_logp
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable, get_mode
from pytensor.graph import Constant, FunctionGraph, clone_replace, graph_inputs
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor.random.type import RandomType

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.frameworks import scalars, vectors
from sequince.frameworks.programs import (
    NUM_PRIOR_DRAWS,
    Choose,
    Site,
    Trace,
    refuse,
    refuse_discrete,
    refuse_improper,
)
from sequince.frameworks.quantiles import Array, Law, as_float64, is_fixed
from sequince.frameworks.vectors import Density, Shape

Variable = Any
Values = dict[str, Array]

# By the name of its operation: a distribution's law, which takes the operation's parameters.
_SCALARS: dict[str, Callable[..., Law]] = {
    "BernoulliRV": scalars.bernoulli,
    "BetaClippedRV": scalars.beta,
    "BetaRV": scalars.beta,
    "CategoricalRV": scalars.categorical,
    "CauchyRV": partial(scalars.student, 1.0),
    "DiscreteUniformRV": scalars.integers,
    "ExponentialRV": partial(scalars.gamma, 1.0),
    "GammaRV": scalars.gamma,
    "GumbelRV": scalars.gumbel,
    "HalfCauchyRV": partial(scalars.half_student, 1.0),
    "HalfNormalRV": lambda loc, scale: scalars.half_normal(scale),
    "HalfStudentTRV": scalars.half_student,
    "InvGammaRV": scalars.inverse_gamma,
    "LaplaceRV": scalars.laplace,
    "LogisticRV": scalars.logistic,
    "LogNormalRV": scalars.log_normal,
    "NormalRV": scalars.normal,
    "ParetoRV": scalars.pareto,
    "StudentTRV": scalars.student,
    "TruncatedNormalRV": scalars.truncated_normal,
    "UniformRV": scalars.uniform,
    "WeibullBetaRV": scalars.weibull,
}
_IMPROPER = ("FlatRV", "HalfFlatRV", "ICARRV")


class PyMCProgram:
    def __init__(self, model: Any) -> None:
        self._model = model = pm.modelcontext(model) if model is None else model
        if not isinstance(model, pm.Model):
            raise ArgumentError(f"model must be a pymc.Model; got {model!r}.")
        for rv in model.basic_RVs:
            _require_proper(rv.name, rv, is_latent=rv in model.free_RVs)
        self._inputs = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
        self._observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self._functions: dict[Any, Callable[[Values], list[Array]]] = {}
        self._unconstrained: dict[str, Variable] = {}
        self.dims = {name: tuple(dims) for name, dims in model.named_vars_to_dims.items()}
        self.coords = {dim: list(x) for dim, x in model.coords.items() if x is not None}

    def run(self, choose: Choose) -> Trace:
        values: Values = {}
        weights: Values = {}
        for rv in self._model.free_RVs:
            site = Site(rv.name, self._shape(rv), self._site_law(rv, dict(values)))
            values[rv.name], weights[rv.name] = choose(site)

        def by_name(variables: Any, graph: Callable[[Variable], Variable]) -> Values:
            return {x.name: self._evaluate((x, "value"), [graph(x)], values)[0] for x in variables}

        def log_likelihoods() -> Values:
            observed = by_name(self._observed, self._log_densities.__getitem__)
            return observed | by_name(self._model.potentials, lambda x: x)

        return Trace(
            values, weights, by_name(self._model.deterministics, lambda x: x), log_likelihoods
        )

    def draw_unconstrained(self, names: list[str]) -> dict[str, HostArray]:
        draws = {}
        for name in names:
            free = self._unconstrained[name]
            try:
                draws[name] = pm.draw(free, NUM_PRIOR_DRAWS, random_seed=0, mode="FAST_COMPILE")
            except NotImplementedError:
                refuse(name, "may have an improper prior: PyMC cannot draw from it.")
        return draws

    @cached_property
    def _log_densities(self) -> dict[Variable, Variable]:
        """Of every random variable's own value, with no transform."""
        values = self._inputs | self._observed
        terms = conditional_logp(values)
        return {rv: terms[value] for rv, value in values.items()}

    def _shape(self, variable: Variable) -> Shape:
        if None not in variable.type.shape:
            return tuple(variable.type.shape)
        if (variable, "shape") not in self._functions:
            found = constant_fold(_with_data_fixed([variable.shape]))
            self._functions[variable, "shape"] = lambda values: list(found)
        return tuple(map(int, self._functions[variable, "shape"]({})[0]))

    def _evaluate(self, key: Any, outputs: Sequence[Variable], values: Values) -> list[Array]:
        """`key` stands for the outputs, which are converted only once. Its first part is a site."""
        if key not in self._functions:
            self._functions[key] = _to_jax(key[0].name, outputs, self._inputs | self._observed)
        return self._functions[key](values)

    def _site_law(self, rv: Variable, values: Values) -> Law | Density:
        shape, (default, order) = self._shape(rv), _transforms(self._model, rv)
        law = self._law(rv, rv, shape, values)
        if order is None:
            return law or self._density(rv, default, values)
        if law is None or law.normal_shape is not None:
            refuse(rv.name, "is ordered, and its prior of this family cannot be normalised.")
        parameters = self._parameters(rv, rv, values)
        if all(map(vectors.is_alike, parameters)):
            law = vectors.order_statistics(law, shape)
            flip = partial(jnp.flip, axis=-1)
            return law if order.ascending else law.mapped(flip, flip)
        if not is_fixed(*parameters):
            refuse(
                rv.name,
                "is ordered, and its elements have different priors that depend on other sites, so "
                "it cannot be normalised. Give them one prior, or build it from positive steps.",
            )
        log_chance = vectors.log_chance_of_order(law, shape, is_rising=order.ascending)
        density = self._density(rv, self._model.rvs_to_transforms[rv], values, order)
        return density._replace(log_density=lambda free: density.log_density(free) - log_chance)

    def _parameters(self, site: Variable, rv: Variable, values: Values, *given: Any) -> list[Array]:
        """Those of `rv`, or the graphs that are given in their place."""
        graphs = given or rv.owner.op.dist_params(rv.owner)
        return [as_float64(x) for x in self._evaluate((site, rv), graphs, values)]

    def _law(self, site: Variable, rv: Variable, shape: Shape, values: Values) -> Law | None:
        """`rv` is the site, or a distribution inside it."""
        op, inputs = rv.owner.op, rv.owner.inputs
        family, parameters = type(op).__name__, partial(self._parameters, site, rv, values)
        _require_proper(site.name, rv)
        if family in _SCALARS:
            return _SCALARS[family](*parameters())
        if family == "DirichletRV":
            return vectors.dirichlet(parameters()[0], shape)
        if family == "MvNormalRV":
            mean, covariance = op.dist_params(rv.owner)
            loc, factor = parameters(mean, pt.linalg.cholesky(covariance))
            return vectors.multivariate_normal(loc, factor, shape)
        if family == "ZeroSumNormalRV":
            return vectors.zero_sum_normal(parameters()[0], op.ndim_supp, shape)
        if family == "LKJCorrRV":
            size, concentration = parameters()
            return _correlations(int(size), concentration, shape, op.ndim_supp)
        if family == "_LKJCholeskyCovRV":
            size, concentration = parameters(*inputs[1:3])
            scales = self._law(site, inputs[3], (*shape[:-1], int(size)), values)
            if scales is None or not _is_positive(inputs[3]):
                refuse(site.name, "needs a common family of positive values as its sd_dist.")
            return _packed_factor(int(size), concentration, scales, shape)
        if family == "RandomWalkRV" and op.ndim_supp == 1:
            start, steps = (self._law(site, part, self._shape(part), values) for part in inputs[:2])
            return start and steps and vectors.random_walk(start, steps, shape)
        if family == "AutoRegressiveRV":
            slopes, scale = parameters(*inputs[:2])
            start = self._law(site, inputs[2], (*shape[:-1], op.ar_order), values)
            noise, constant = (
                scalars.normal(0.0, scale[..., None]),
                slopes[..., 0] * op.constant_term,
            )
            slopes = slopes[..., op.constant_term :]
            return start and vectors.autoregression(start, noise, constant, slopes, shape)
        return None

    def _density(self, rv: Variable, transform: Any, values: Values, order: Any = None) -> Density:
        if not rv.dtype.startswith("float"):
            refuse_discrete(rv.name, type(rv.owner.op).__name__.removesuffix("RV"))
        if type(rv.owner.op).__name__ == "WishartRV" and transform is None:
            refuse(
                rv.name, "is a Wishart matrix, which PyMC does not constrain. Use LKJCholeskyCov."
            )
        if transform is transforms.circular:
            # This one repeats for ever, so it has no density.
            transform = transforms.Interval(-np.pi, np.pi)
        value, inputs = self._inputs[rv], rv.owner.inputs

        def unconstrain(x: Variable) -> Variable:
            return x if transform is None else transform.forward(x, *inputs)

        drawn = rv if order is None else rv.sort()[..., :: 1 if order.ascending else -1]
        self._unconstrained.setdefault(rv.name, unconstrain(drawn))
        free = unconstrain(value).type(name=_FREE)
        back = [free, pt.zeros(())]
        if transform is not None:
            back = [transform.backward(free, *inputs), transform.log_jac_det(free, *inputs)]

        def constrain(x: Array) -> list[Array]:
            return self._evaluate((rv, "constrain"), back, values | {_FREE: x})

        def of_value(kind: str, graph: Variable, x: Array) -> Array:
            return self._evaluate((rv, kind), [graph], values | {rv.name: x})[0]

        def log_density(x: Array) -> Array:
            constrained, log_slope = constrain(x)
            log_prior = of_value("density", self._log_densities[rv], constrained)
            return jnp.sum(log_prior) + jnp.sum(log_slope)

        return Density(
            self._shape(self._unconstrained[rv.name]),
            lambda x: constrain(x)[0],
            partial(of_value, "unconstrain", unconstrain(value)),
            log_density,
        )


_FREE = " (unconstrained)"


def _is_positive(rv: Variable) -> bool:
    default = transforms._default_transform(rv.owner.op, rv)
    if isinstance(default, transforms.Interval):
        low = default.args_fn(*rv.owner.inputs)[0]
        return low is not None and bool(np.all(low.eval(mode="FAST_COMPILE") >= 0))
    return default is not None


def _require_proper(name: str, rv: Variable, *, is_latent: bool = True) -> None:
    family = type(rv.owner.op).__name__
    if is_latent and family in _IMPROPER:
        refuse_improper(name, f"it uses {family.removesuffix('RV')}. Give it a proper one.")
    if family == "MinibatchRandomVariable":
        refuse(name, "has a total_size, and the evidence needs all the data.")


def _transforms(model: Any, rv: Variable) -> tuple[Any, Any]:
    """The transform that the family needs, and any `Ordered` one. Others would cut the prior."""
    default, given = transforms._default_transform(rv.owner.op, rv), model.rvs_to_transforms[rv]
    chain = [given] if given else []
    while any(isinstance(part, transforms.Chain) for part in chain):
        chain = [inner for part in chain for inner in getattr(part, "transform_list", [part])]
    if chain and type(chain[0]) is type(default):
        chain = chain[1:]
    if not chain:
        return default, None
    is_falling = isinstance(default, transforms.Interval) and (
        default.args_fn(*rv.owner.inputs)[0] is None
    )
    if (
        len(chain) > 1
        or type(chain[0]) is not transforms.Ordered
        or chain[0].positive
        or is_falling
    ):
        refuse(
            rv.name,
            f"has the transform {given.name!r}, which cuts its prior and leaves it unnormalised. "
            "Use a distribution that has that support, such as pymc.Truncated.",
        )
    return default, chain[0]


def _correlations(size: int, concentration: Array, shape: Shape, num_axes: int) -> Law:
    """PyMC 6 holds the Cholesky factor, and PyMC 5 the upper triangle of the matrix."""
    law = vectors.lkj_cholesky(concentration, (*shape[: len(shape) - num_axes], size, size))
    if num_axes == 2:
        return law
    rows, columns = np.triu_indices(size, 1)

    def to_factor(packed: Array) -> Array:
        upper = jnp.zeros((*shape[:-1], size, size)).at[..., rows, columns].set(packed)
        return jnp.linalg.cholesky(upper + upper.mT + np.eye(size))

    return law.mapped(lambda factor: (factor @ factor.mT)[..., rows, columns], to_factor)


def _packed_factor(size: int, concentration: Array, scales: Law, shape: Shape) -> Law:
    """The lower triangle of a covariance's Cholesky factor."""
    (rows, columns), square = np.tril_indices(size), (*shape[:-1], size, size)

    def unpack(packed: Array) -> tuple[Array, Array]:
        factor = jnp.zeros(square).at[..., rows, columns].set(packed)
        lengths = jnp.linalg.norm(factor, axis=-1)
        return lengths, factor / lengths[..., None]

    both = vectors.sized(scales, square[:-1]), vectors.lkj_cholesky(concentration, square)
    return vectors.paired(*both).mapped(
        lambda pair: (pair[0][..., None] * pair[1])[..., rows, columns], unpack
    )


def _with_data_fixed(outputs: Sequence[Variable]) -> list[Variable]:
    """With each `pymc.Data` and each length of a dimension at its present value."""
    constants = {
        x: pt.constant(x.get_value(), dtype=x.dtype)
        for x in graph_inputs(outputs)
        if isinstance(x, SharedVariable) and not isinstance(x.type, RandomType)
    }
    return clone_replace(list(outputs), constants)


def _to_jax(
    name: str, outputs: Sequence[Variable], replacements: dict[Variable, Variable]
) -> Callable[[Values], list[Array]]:
    """A function of the sites' values, which stand in for the random variables."""
    outputs = _with_data_fixed(clone_replace(list(outputs), replacements))
    inputs = [x for x in graph_inputs(outputs) if not isinstance(x, Constant)]
    graph = FunctionGraph(inputs, outputs, clone=True)
    # An invalid parameter then gives a density of zero, as in PyMC's own samplers.
    mode = get_mode("JAX").including("local_check_parameter_to_ninf_switch")
    # This rewrite would call the C compiler, to look for a BLAS that JAX has no use for.
    mode.excluding("local_usmm").optimizer.rewrite(graph)
    if any(isinstance(x.type, RandomType) and graph.clients[x] for x in graph.inputs):
        refuse(name, "depends on random numbers that are not a site, such as a minibatch's.")
    if all(isinstance(x, Constant) for x in graph.outputs):
        return lambda values: [x.data for x in graph.outputs]
    try:
        with warnings.catch_warnings(), jax.ensure_compile_time_eval():
            warnings.filterwarnings("ignore", "Skipping .*assertion")
            function = jax_funcify(graph)
    except NotImplementedError as error:
        refuse(name, f"needs an operation that PyTensor cannot run in JAX. {error}")

    def evaluate(values: Values) -> list[Array]:
        given = [values[x.name].astype(x.dtype) if x.name in values else None for x in inputs]
        return list(function(*given))

    return evaluate
