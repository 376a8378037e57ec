import pickle

import numpy as np
import pytest

from sequince import ArgumentError, DensityError, ParticleState, make_standard_bayesian_smc
from sequince.model.batched import BatchedLogDensity


def normal(x):
    return -0.5 * (x * x).sum(axis=-1)


def fill_normal(values, positions):
    values[:] = normal(positions)


FORMS = [BatchedLogDensity(normal, fill_normal), BatchedLogDensity.from_vectorized(normal)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("density", FORMS)
def test_every_form_agrees(density, dtype):
    points = np.random.default_rng(0).normal(size=(5, 2)).astype(dtype)
    density.batch(values := np.empty(5), points)
    for result in values, density(points), [density.scalar(point) for point in points]:
        np.testing.assert_array_equal(result, normal(points))
    assert density(points).dtype == dtype


def test_a_vectorized_function_serves_jax(jnp):
    assert FORMS[1](jnp.ones((3, 2))).tolist() == [-1] * 3


@pytest.mark.parametrize("density", FORMS)
def test_it_is_a_density_for_the_pipelines(density):
    def particles(function):
        smc, _, metadata = make_standard_bayesian_smc(function, function)
        start = ParticleState(np.random.default_rng(0).normal(size=(200, 2)))
        return smc.run(start, rng=0, metadata=metadata).state.particles

    np.testing.assert_array_equal(particles(density), particles(normal))


def test_it_can_be_pickled():
    density = pickle.loads(pickle.dumps(BatchedLogDensity.from_vectorized(np.ravel)))
    assert density.scalar(np.array([2.0])) == 2


def test_mistakes_are_named():
    points = np.ones((3, 2))
    with pytest.raises(DensityError, match="fill every entry"):
        BatchedLogDensity(normal, lambda values, positions: normal(positions))(points)
    with pytest.raises(DensityError, match=r"shape \(\) for 3 points"):
        BatchedLogDensity.from_vectorized(np.sum)(points)
    with pytest.raises(ArgumentError, match="batch must be callable"):
        BatchedLogDensity(normal, None)
