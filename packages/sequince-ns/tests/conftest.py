import math
import warnings

import numpy as np
import pytest

from sequince import ParticleState, ReliabilityWarning, make_nested_sampling_smc
from sequince.arrays import backend
from sequince_ns import sample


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


@pytest.fixture
def in_short_jobs():
    """Calls `sample` until it is complete, with time for only one step in each call."""

    def run(*arguments, **options):
        results = []
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            while not (results and results[-1].complete):
                results.append(sample(*arguments, max_seconds=1e-9, **options))
        assert len(results) > 5
        assert all("partial result" in each.warnings[0] for each in results[:-1])
        return results[-1]

    return run
