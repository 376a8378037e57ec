"""`from_numpyro` and `from_pymc`, which import their frameworks when they are called."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sequince.arrays.arguments import require_callable
from sequince.arrays.extras import import_extra
from sequince.model.batched import BatchedLogDensity

if TYPE_CHECKING:
    from sequince.frameworks.programs import ProgramPrior


def from_numpyro(
    model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[BatchedLogDensity, "ProgramPrior"]:
    """The likelihood and the prior of a NumPyro model, with gradients and in float64.

    Observed sites and factors make the likelihood. The prior's columns, `prior.names`, are the
    elements of the latent sites and then those of small deterministics.

    Args:
        model: A function that calls `numpyro.sample`.
        *args: Its arguments, such as the data.
        **kwargs: Its keyword arguments.

    Returns:
        `(log_likelihood, prior)`, for `sequince_ns.sample` or `ensemble.temper`. The likelihood
        maps shape (n, len(prior.names)) to (n,).

    Raises:
        ArgumentError: A site has an improper prior, or is of a kind that is not supported.

    Examples:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> import sequince
        >>> def model(y):
        ...     numpyro.sample("y", Normal(numpyro.sample("mean", Normal(0, 1)), 1), obs=y)
        >>> log_likelihood, prior = sequince.from_numpyro(model, 0.5)
        >>> prior.names, log_likelihood(prior.sample(3, rng=0)).shape
        (('mean',), (3,))
    """
    require_callable("model", model)
    adapter = import_extra("sequince.frameworks.numpyro", "numpyro")
    from sequince.frameworks.programs import as_likelihood_and_prior

    return as_likelihood_and_prior(adapter.NumPyroProgram(model, args, kwargs))


def from_pymc(model: Any = None) -> tuple[BatchedLogDensity, "ProgramPrior"]:
    """The likelihood and the prior of a PyMC model, with gradients, as JAX functions.

    Observed variables and potentials make the likelihood. The prior's columns, `prior.names`, are
    the elements of the free variables and then those of small deterministics.

    Args:
        model: A `pymc.Model`; by default, that of the enclosing `with` block.

    Returns:
        `(log_likelihood, prior)`, for `sequince_ns.sample` or `ensemble.temper`. The likelihood
        maps shape (n, len(prior.names)) to (n,).

    Raises:
        ArgumentError: A variable has an improper prior, or is of a kind that is not supported.

    Examples:
        >>> import pymc as pm
        >>> import sequince
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mean", 0, 1), 1, observed=0.5)
        >>> log_likelihood, prior = sequince.from_pymc(model)
        >>> prior.names, log_likelihood(prior.sample(3, rng=0)).shape
        (('mean',), (3,))
    """
    adapter = import_extra("sequince.frameworks.pymc", "pymc")
    from sequince.frameworks.programs import as_likelihood_and_prior

    return as_likelihood_and_prior(adapter.PyMCProgram(model))
