"""A NumPyro model as a `Program`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers

from sequince.arrays.types import HostArray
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

Message = dict[str, Any]

_WEIGHT = " (log weight)"
"""Only a site can carry a value out of a `scan`, so each weight is a deterministic of this name."""

# By the name of its class: a distribution's law, and the attributes that it takes.
_SCALARS: dict[str, tuple[Callable[..., Law], str]] = {
    "BernoulliLogits": (scalars.bernoulli, "probs"),
    "BernoulliProbs": (scalars.bernoulli, "probs"),
    "Beta": (scalars.beta, "concentration1 concentration0"),
    "BetaProportion": (scalars.beta, "concentration1 concentration0"),
    "CategoricalLogits": (scalars.categorical, "probs"),
    "CategoricalProbs": (scalars.categorical, "probs"),
    "Cauchy": (partial(scalars.student, 1.0), "loc scale"),
    "Chi2": (lambda a: scalars.gamma(a, 2.0), "concentration"),
    "DiscreteUniform": (scalars.integers, "low high"),
    "Exponential": (lambda rate: scalars.gamma(1.0, 1 / rate), "rate"),
    "Gamma": (lambda a, rate: scalars.gamma(a, 1 / rate), "concentration rate"),
    "Gumbel": (scalars.gumbel, "loc scale"),
    "HalfCauchy": (partial(scalars.half_student, 1.0), "scale"),
    "HalfNormal": (scalars.half_normal, "scale"),
    "InverseGamma": (scalars.inverse_gamma, "concentration rate"),
    "Laplace": (scalars.laplace, "loc scale"),
    "Logistic": (scalars.logistic, "loc scale"),
    "LogNormal": (scalars.log_normal, "loc scale"),
    "Normal": (scalars.normal, "loc scale"),
    "StudentT": (scalars.student, "df loc scale"),
    "Uniform": (scalars.uniform, "low high"),
    "Weibull": (scalars.weibull, "concentration scale"),
}
_VECTORS: dict[str, tuple[Callable[..., Law], str]] = {
    "Dirichlet": (vectors.dirichlet, "concentration"),
    "LKJCholesky": (vectors.lkj_cholesky, "concentration"),
    "LowRankMultivariateNormal": (vectors.multivariate_normal, "loc scale_tril"),
    "MultivariateNormal": (vectors.multivariate_normal, "loc scale_tril"),
}


class NumPyroProgram:
    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        args, kwargs = map(_as_data, args), {key: _as_data(x) for key, x in kwargs.items()}
        self._model = partial(model, *args, **kwargs)
        self.dims: dict[str, tuple[str | None, ...]] = {}
        self.coords: dict[str, Any] = {}

    def run(self, choose: Choose) -> Trace:
        messages = handlers.trace(_Choosing(self._model, choose)).get_trace()
        samples = {name: site for name, site in messages.items() if site["type"] == "sample"}
        latent = {name: site for name, site in samples.items() if not site["is_observed"]}
        derived = {
            n: site["value"] for n, site in messages.items() if site["type"] == "deterministic"
        }
        weights = {name: derived.pop(name + _WEIGHT) for name in latent}
        self.dims = {name: _plates(site, site["fn"].event_dim) for name, site in latent.items()}
        self.dims |= {n: _plates(messages[n], 0) for n in derived if _fills_plates(messages[n])}

        def log_likelihoods() -> dict[str, Array]:
            return {name: _log_likelihood(samples[name]) for name in samples if name not in latent}

        values = {name: site["value"] for name, site in latent.items()}
        return Trace(values, weights, derived, log_likelihoods)

    def draw_unconstrained(self, names: list[str]) -> dict[str, HostArray]:
        def draw(key: Array) -> dict[str, Array]:
            sites = handlers.trace(handlers.seed(self._model, key)).get_trace()
            return {n: dist.biject_to(sites[n]["fn"].support).inv(sites[n]["value"]) for n in names}

        try:
            return jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), NUM_PRIOR_DRAWS))
        except NotImplementedError:
            refuse(names[0], "may have an improper prior: the model cannot be drawn from.")


def _as_data(argument: Any) -> Any:
    """Arrays of floats in float64. Other lists may be sizes or labels, and are left as they are."""
    is_series = hasattr(argument, "to_numpy") and np.ndim(argument) == 1
    if isinstance(argument, list) and all(map(np.isscalar, argument)):
        return np.array(argument) if any(isinstance(x, float) for x in argument) else argument
    if is_series:
        argument = argument.to_numpy()
    if isinstance(argument, np.ndarray | jax.Array) and argument.dtype.kind == "f":
        with jax.enable_x64(True):
            return argument.astype(float)
    return argument


def _scale(site: Message) -> Any:
    return 1 if site["scale"] is None else site["scale"]


def _log_likelihood(site: Message) -> Array:
    is_masked = isinstance(site["fn"], dist.MaskedDistribution) or isinstance(
        getattr(site["fn"], "base_dist", None), dist.MaskedDistribution
    )
    if is_fixed(site["value"]) and not is_masked and np.isnan(site["value"]).any():
        refuse(site["name"], "has NaN in its data. For missing data, use a mask or obs_mask.")
    return site["fn"].log_prob(site["value"]) * _scale(site)


def _fills_plates(site: Message) -> bool:
    """A deterministic has no event shape, so only its own shape can say which axis is a plate's."""
    frames = sorted(site.get("cond_indep_stack", ()), key=lambda frame: frame.dim)
    return np.shape(site["value"]) == tuple(frame.size for frame in frames)


def _plates(site: Message, event_dim: int) -> tuple[str | None, ...]:
    """The name of each axis that has a plate."""
    names = {frame.dim - event_dim: frame.name for frame in site.get("cond_indep_stack", ())}
    return tuple(names.get(axis) for axis in range(-jnp.ndim(site["value"]), 0))


class _Choosing(numpyro.primitives.Messenger):  # type: ignore[misc]
    """Gives each latent site its value. It is the outermost handler, so it sees what others did."""

    def __init__(self, model: Callable[[], Any], choose: Choose) -> None:
        super().__init__(model)
        self._choose = choose

    def process_message(self, message: Message) -> None:
        kind, name = message["type"], message.get("name", "")
        if kind == "control_flow":
            is_reversed = message["fn"].__name__ == "scan_wrapper" and message["args"][4]
            message["kwargs"]["substitute_stack"].append(
                ("substitute", partial(self._value, is_reversed=is_reversed))
            )
        elif kind == "plate" and message["args"][1] not in (None, message["args"][0]):
            refuse(name, "is subsampled, and the evidence needs all the data. Drop subsample_size.")
        elif kind == "param" and message["value"] is None:
            refuse(name, "is a numpyro.param, with no prior. Sample it, or make it a constant.")
        elif kind == "sample" and not message.get("_control_flow_done"):
            message["value"] = self._value(message)
        elif kind == "sample" and not message["is_observed"]:
            # A handler around the loop has now had its say.
            _without_mask(message)

    def _value(self, message: Message, is_reversed: bool = False) -> Array:
        if message["value"] is not None:
            # `substitute` fixes a site as `condition` does, but does not say so.
            message["is_observed"] = True
            value = message["value"]
            return value if isinstance(value, jax.Array) else np.asarray(value)
        name, (fn, is_used) = message["name"], _without_mask(message)
        shape = (*message["kwargs"]["sample_shape"], *fn.shape())
        law = _law(name, fn, shape) or _density(name, fn, shape)
        if isinstance(law, Law) and law.normal_shape is None and is_used is not None:
            law = scalars.only(law, is_used, shape)
        step = message["infer"].get("_scan_current_index", ())
        value, weight = self._choose(Site(name, shape, law, -1 - step if is_reversed else step))
        numpyro.deterministic(name + _WEIGHT, weight)
        return value.astype(int) if fn.support.is_discrete else value


def _without_mask(message: Message) -> tuple[Any, Any]:
    """A latent site's distribution, and which elements are used, if that is known."""
    name, fn, is_used = message["name"], message["fn"], None
    if not (is_fixed(_scale(message)) and np.all(_scale(message) == 1)):
        refuse(name, "is latent and scaled, which leaves its prior unnormalised.")
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution):
        # This is the site that obs_mask adds, and the model never sees its masked elements.
        if isinstance(fn, dist.MaskedDistribution) and name.endswith("_unobserved"):
            is_used = fn._mask if is_fixed(fn._mask) else None
        elif isinstance(fn, dist.MaskedDistribution):
            _require_unmasked(name, fn)
        fn = fn.base_dist
    return fn.expand(message["fn"].batch_shape), is_used


def _require_unmasked(name: str, fn: Any) -> None:
    if not (is_fixed(fn._mask) and np.all(fn._mask)):
        refuse_improper(name, "its density is masked. For missing data, use obs_mask.")


def _law(name: str, fn: Any, shape: Shape) -> Law | None:
    if isinstance(fn, dist.ImproperUniform):
        refuse_improper(name, "it is an ImproperUniform. Give it a proper one.")
    if isinstance(fn, dist.MaskedDistribution):
        _require_unmasked(name, fn)
    if isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        return _law(name, fn.base_dist, shape)
    # A user's subclass may have another density.
    if not type(fn).log_prob.__module__.startswith("numpyro."):
        return None
    family = type(fn).__name__
    if family in _SCALARS or family in _VECTORS:
        make, attributes = (_SCALARS | _VECTORS)[family]
        parameters = [as_float64(getattr(fn, attribute)) for attribute in attributes.split()]
        return make(*parameters, shape) if family in _VECTORS else make(*parameters)
    if family.endswith("TruncatedDistribution") and type(fn.base_dist) is dist.Normal:
        bounds = getattr(fn, "low", -np.inf), getattr(fn, "high", np.inf)
        parameters = [as_float64(x) for x in (fn.base_dist.loc, fn.base_dist.scale, *bounds)]
        return scalars.truncated_normal(*parameters)
    if family == "GaussianRandomWalk":
        steps = scalars.normal(0.0, as_float64(fn.scale))
        return vectors.random_walk(steps, steps, shape)
    if isinstance(fn, dist.TransformedDistribution):
        transform = dist.transforms.ComposeTransform(fn.transforms)
        inner = transform.inverse_shape(shape)
        base = _law(name, fn.base_dist, inner)
        # Folding has no inverse, which weights would need.
        is_folded = any(isinstance(each, dist.transforms.AbsTransform) for each in fn.transforms)
        if base and not (base.log_weight and is_folded):
            law = vectors.sized(base, inner).mapped(transform, None if is_folded else transform.inv)
            is_moving = not is_fixed(*jax.tree.leaves(fn.transforms))
            return law._replace(is_hierarchical=law.is_hierarchical or is_moving)
    return None


def _density(name: str, fn: Any, shape: Shape) -> Density:
    if fn.support.is_discrete:
        refuse_discrete(name, type(getattr(fn, "base_dist", fn)).__name__)
    try:
        transform = dist.biject_to(fn.support)
    except NotImplementedError:
        refuse(name, f"has the support {fn.support}, which NumPyro cannot unconstrain.")

    def log_density(free: Array) -> Array:
        value = transform(free)
        return fn.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()

    return Density(transform.inverse_shape(shape), transform, transform.inv, log_density)
