"""The maps from normal coordinates that both frameworks' adapters use, against SciPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from sequince.frameworks import quantiles, scalars, vectors

Z = np.linspace(-8, 8, 41)
shapes = st.floats(-1, 4).map(lambda power: 10**power)


@pytest.fixture(autouse=True)
def in_float64():
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def normal_scores(lower, upper):
    return np.where(Z < 0, special.ndtri(lower), -special.ndtri(upper))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(shapes, shapes)
def test_the_tables_are_the_quantile_functions(a, b):
    x = np.exp(quantiles.log_gamma(a).from_normal(Z))
    assert normal_scores(special.gammainc(a, x), special.gammaincc(a, x)) == pytest.approx(
        Z, abs=1e-6
    )
    y = np.asarray(quantiles.logit_beta(a, b).from_normal(Z))
    lower = np.where(
        y < 0, special.betainc(a, b, special.expit(y)), special.betaincc(b, a, special.expit(-y))
    )
    upper = np.where(
        y < 0, special.betaincc(a, b, special.expit(y)), special.betainc(b, a, special.expit(-y))
    )
    assert normal_scores(lower, upper) == pytest.approx(Z, abs=1e-6)


def test_a_vague_gamma_prior_is_right_where_data_put_it():
    z = np.linspace(2, 5, 41)
    x = np.exp(quantiles.log_gamma(0.001).from_normal(z))
    assert -special.ndtri(special.gammaincc(0.001, x)) == pytest.approx(z, abs=1e-5)


@pytest.mark.slow
def test_stand_ins_have_weights_of_mean_one_even_where_values_round_to_a_bound():
    z = np.linspace(-12, 12, 48_001)

    @jax.jit
    def weights(a, b):
        laws = scalars.gamma(a, 3.0), scalars.beta(a, b), scalars.student(2 * b + 1, 1.0, 2.0)
        return [law.log_weight(law.from_normal(z)) for law in laws]

    for a, b in [(0.003, 0.02), (0.5, 0.5), (1.0, 3.0), (200.0, 0.1), (1e4, 1e5)]:
        for log_weights in weights(a, b):
            total = integrate.trapezoid(np.exp(log_weights + stats.norm.logpdf(z)), z)
            assert total == pytest.approx(1, abs=2e-3)


def test_a_truncated_normal_keeps_its_digits_far_out_in_a_tail():
    low, high = np.array([[-1, 0, 12, -np.inf, 45, -np.inf], [2, np.inf, 13, -30, np.inf, np.inf]])
    z = np.linspace(-4, 4, 9)[:, None]
    found = jax.jit(scalars.truncated_normal(0.0, 1.0, low, high).from_normal)(z)
    assert np.asarray(found) == pytest.approx(
        stats.truncnorm.ppf(special.ndtr(z), low, high), abs=1e-7
    )


def test_the_chance_of_an_order_is_exact():
    law = scalars.normal(np.array([0.0, 1.0]), np.array([1.0, 2.0]))
    for is_rising, gap in [(True, 1), (False, -1)]:
        found = vectors.log_chance_of_order(law, (2,), is_rising=is_rising)
        assert found == pytest.approx(stats.norm.logcdf(gap / 5**0.5), abs=1e-4)
    alike = vectors.log_chance_of_order(scalars.normal(0.0, 1.0), (3, 10), is_rising=True)
    assert alike == pytest.approx(-3 * special.gammaln(11), abs=1e-3)
