import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import smcx
from sequince.arrays.xla import normals
from sequince.arrays.xla.rewriting import call_rewritten
from smcx.tracing.staging import stage


def draws(move, shape, dtype, count, length=2):
    """What `move` draws for each time after the first, particle and coordinate."""
    model = lambda key, n: jnp.zeros((n, *shape), dtype), move, lambda y, x: 0.0
    result = smcx.bootstrap_filter(0, *model, np.zeros(length, dtype), count)
    return np.array(result.filtered_particles[1:], float)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [200_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_draws_are_normal_and_independent(x64, dtype, count):
    values = draws(lambda key, x: jr.normal(key, (3,), dtype), (3,), dtype, count, 3)
    assert scipy.stats.kstest(values.ravel(), "norm").pvalue > 1e-4
    expected = values.size * 2 * scipy.stats.norm.sf(3.5)
    assert abs(np.sum(abs(values) > 3.5) - expected) < 4 * expected**0.5
    neighbours = values.reshape(2, count // 2, 6).transpose(0, 2, 1).reshape(12, -1)
    correlations = np.corrcoef(np.vstack([neighbours, neighbours**2]))
    assert_allclose(correlations, np.eye(24), atol=5 * (2 / count) ** 0.5 * 2.3)
    assert_allclose(correlations[:12, :12], np.eye(12), atol=4 * (2 / count) ** 0.5)


def test_the_fast_draw_is_in_use_and_depends_on_its_key_alone():
    def move(key, state):
        twice = jax.lax.cond(state[0, 0] == 0, lambda: jr.normal(key, (2,)), lambda: state[0])
        return jnp.stack([jr.normal(key, (2,)), twice, normals.normal(key, (2,), state.dtype)])

    values = draws(move, (3, 2), "float32", 10)
    assert_allclose(values, np.repeat(values[:, :, :1], 3, axis=2), rtol=1e-5)


def test_draws_and_sums_that_the_caller_has_mapped_are_swapped_too():
    def total(draw):
        return jax.vmap(lambda key: draw(key, (3,), jnp.float32).sum())

    keys = jr.split(jr.key(0, impl="philox4x32"), 5)
    swapped = jax.jit(lambda keys: call_rewritten(total(jr.normal), keys))
    assert "reduce_sum" not in str(swapped.trace(keys).jaxpr)
    assert_allclose(swapped(keys), jax.jit(total(normals.normal))(keys), atol=1e-5)


def test_a_function_of_the_same_name_is_left_alone():
    @jax.jit
    def _normal(key):
        return 7 + 0 * jr.uniform(key)

    assert_array_equal(draws(lambda key, x: _normal(key), (), "float32", 4), 7)


def test_the_logarithm_and_the_sine_are_accurate(x64):
    values = np.geomspace(2.0**-43, 1 - 2.0**-43, 10_001)
    assert_allclose(normals.log(values), np.log(values), rtol=1e-14)
    fractions = np.linspace(0, 1, 1001)
    assert_allclose(normals.box_muller(-0.5, fractions, 10), -np.cos(np.pi * fractions), atol=2e-15)


@pytest.mark.rounding
def test_a_uniform_that_rounds_to_one_gives_no_exact_zero():
    # Philox takes these words to a uniform within 2^-25 of one.
    key = jr.wrap_key_data(np.array([4057532192, 515797156], np.uint32))
    assert 0 < abs(normals.normal(key, (1,), jnp.float32)) < 4e-4


def test_short_sums_keep_their_values_and_derivatives():
    def function(x):
        inner = jax.jit(lambda part: (part**2).sum())(x[:, :2])
        return inner * x.sum() + jnp.sin(x.sum(axis=0)).sum() + (x > 0).sum().astype(float)

    point = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)
    staged = stage("function", function, point)
    assert str(jax.make_jaxpr(staged)(point)).count("name=_term_by_term") == 3
    ours, theirs = (jax.jit(jax.value_and_grad(each))(point) for each in (staged, function))
    assert_allclose(ours[0], theirs[0], rtol=1e-5)
    assert_allclose(ours[1], theirs[1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [10, 2**20])
def test_picks_and_chances_are_uniform_and_independent(limit):
    picks, chances = normals.picks_and_chances(jnp.array([3, 4], jnp.uint32), 10**6, limit)
    size = min(limit, 32)
    for cells in (np.asarray(picks) % size, np.asarray(picks) * size // limit):
        counts = np.histogram2d(cells, chances, (size, 32), [(0, size), (0, 1)])[0]
        assert counts.sum() == 10**6
        assert scipy.stats.chisquare(counts.ravel()).pvalue > 1e-4
