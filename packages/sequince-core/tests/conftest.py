import math

import numpy as np
import pytest
import scipy.stats

from sequince import ParticleState
from sequince.arrays import backend


@pytest.fixture
def jnp():
    """jax.numpy in float64, with strict dtype promotion."""
    import jax

    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        yield jax.numpy


@pytest.fixture(
    params=["numpy", "array_api_strict", "jax", pytest.param("torch", marks=pytest.mark.torch)]
)
def xp(request):
    if request.param == "jax":
        return request.getfixturevalue("jnp")
    return backend.namespace(backend.example_array(request.param, ""))


class ConjugateModel:
    """A standard normal prior, with each coordinate observed as 1 with standard deviation 0.5."""

    ndim = 2
    log_evidence = 2 * scipy.stats.norm.logpdf(1, scale=math.sqrt(1.25))
    posterior_mean, posterior_variance = 0.8, 0.2

    def __init__(self):
        self.calls = 0

    def log_prior(self, x):
        return backend.namespace(x).sum(-0.5 * x * x - 0.5 * math.log(2 * math.pi), axis=1)

    def log_likelihood(self, x):
        self.calls += x.shape[0]
        return backend.namespace(x).sum(-2 * (x - 1) ** 2 - 0.5 * math.log(math.pi / 2), axis=1)

    def state(self, size=200, seed=0, xp=np):
        draws = np.random.default_rng([seed, 7]).standard_normal((size, self.ndim))
        return ParticleState(xp.asarray(draws))


@pytest.fixture
def model():
    return ConjugateModel()


@pytest.fixture
def assert_unbiased():
    """Checks that log estimates, exponentiated, average to the exact value."""

    def check(log_estimates, exact, precision=0.1):
        ratios = np.exp(np.array(log_estimates) - exact)
        assert abs(ratios.mean() - 1) < 4 * scipy.stats.sem(ratios) < precision

    return check
