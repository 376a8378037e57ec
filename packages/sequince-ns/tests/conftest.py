import math

import numpy as np
import pytest

from sequince import ParticleState, make_nested_sampling_smc
from sequince.arrays import backend


class BoxedNormal:
    """The standard normal density in two dimensions, with a uniform prior on (-10, 10)²."""

    log_evidence = -2 * math.log(20)

    @staticmethod
    def log_prior(x):
        xp = backend.namespace(x)
        return xp.where(xp.all(xp.abs(x) <= 10, axis=-1), -2 * math.log(20), -math.inf)

    @staticmethod
    def log_likelihood(x):
        return -0.5 * (x * x).sum(axis=-1) - math.log(2 * math.pi)

    @staticmethod
    def state(size=400, seed=0, xp=np):
        return ParticleState(
            xp.asarray(np.random.default_rng([seed, 5]).uniform(-10, 10, (size, 2)))
        )

    def pipeline(self, **options):
        return make_nested_sampling_smc(self.log_prior, self.log_likelihood, **options)[0]

    def run(self, size=400, seed=0, num_steps=None, **options):
        result = self.pipeline(**options).run(self.state(size, seed), rng=seed, num_steps=num_steps)
        return result.as_nested_sampling_result()


@pytest.fixture
def model():
    return BoxedNormal()


@pytest.fixture
def jnp():
    """jax.numpy in float64, with strict dtype promotion."""
    import jax

    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        yield jax.numpy


@pytest.fixture
def assert_near():
    """Checks an evidence against its own error bar, which must itself be small."""

    def check(result, exact, largest_error=0.1):
        assert result.complete
        assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error < 4 * largest_error

    return check
