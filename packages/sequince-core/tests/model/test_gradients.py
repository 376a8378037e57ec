from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sequince import vectorize_jax
from sequince.errors import DensityError
from sequince.model.gradients import differentiate

POINTS = np.random.default_rng(0).uniform(0.5, 2, size=(20, 3))


def density(x):
    return np.where(x.min(axis=-1) > 0, -(x**4).sum(axis=-1), -np.inf)


def gradient(x):
    assert x.min() > 0
    return -4 * x**3


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_users_gradient_comes_with_the_values_and_is_not_called_outside(vectorized, pooled):
    with ThreadPoolExecutor(2) as pool:
        options = {"vectorized": vectorized, "pool": pool if pooled else None}
        both = differentiate(density, gradient, check_at=POINTS, **options)
        values, gradients = both(np.vstack([POINTS, -POINTS[:1]]))
    np.testing.assert_allclose(values[:-1], density(POINTS))
    np.testing.assert_allclose(gradients[:-1], gradient(POINTS))
    assert values[-1] == -np.inf
    assert np.isnan(gradients[-1]).all()


@pytest.mark.parametrize("factor", [-1, 0, 1.1, np.nan])
def test_one_wrong_entry_is_found(factor):
    with pytest.raises(DensityError, match=r"not the gradient of log_likelihood.*entry 1 is"):
        differentiate(density, lambda x: gradient(x) * [1, factor, 1], check_at=POINTS)


@pytest.mark.parametrize("seed", range(20))
def test_a_right_gradient_passes_in_any_units_with_kinks_and_rounding(seed):
    rng = np.random.default_rng(seed)
    units, ball = 10.0 ** rng.uniform(-8, 8, 4), 10.0 ** rng.uniform(-10, 2)
    offset, dtype = 10.0 ** rng.uniform(0, 8), [np.float32, np.float64][seed % 2]
    assert differentiate(
        lambda x: dtype(offset + np.sin(x / units).sum() - abs(x / units - 1).sum()),
        lambda x: (np.cos(x / units) - np.sign(x / units - 1)) / units,
        check_at=units * (1 + ball * rng.normal(size=(8, 4))),
    )


def test_a_wrong_shape_is_named():
    with pytest.raises(DensityError, match=r"gradient returned shape \(\) .* one point"):
        differentiate(density, lambda x: x.sum(), check_at=POINTS)


def test_jax_gives_a_gradient_only_where_it_has_a_right_one():
    jax = pytest.importorskip("jax")
    both = differentiate(vectorize_jax(lambda x: -(x**4).sum()), check_at=POINTS)
    np.testing.assert_allclose(both(POINTS)[1], gradient(POINTS))
    assert differentiate(density, check_at=POINTS) is None
    for function in (
        lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x.sum()),
        lambda x: jax.lax.stop_gradient(x).sum(),
    ):
        assert differentiate(vectorize_jax(function), check_at=POINTS) is None
