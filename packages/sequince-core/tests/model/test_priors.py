import numpy as np
import pandas as pd
import pytest
import scipy.stats as st

from sequince import ArgumentError, ConfigurationError, MemoryLimitError, Prior

CLASSIC = [st.norm(3, 2), st.uniform(-1, 4), st.gamma(2), st.norm(), st.loguniform(1e-3, 1)]
NORMAL = np.random.default_rng(0).standard_normal((100, 5))


def test_quantiles_and_density_agree_with_scipy():
    prior = Prior(CLASSIC)
    points = prior.from_normal(NORMAL)
    for column, distribution in enumerate(CLASSIC):
        assert distribution.cdf(points[:, column]) == pytest.approx(st.norm.cdf(NORMAL[:, column]))
    assert prior.to_normal(points) == pytest.approx(NORMAL)
    assert prior(points) == pytest.approx(
        sum(d.logpdf(x) for d, x in zip(CLASSIC, points.T, strict=True))
    )
    assert prior([[0, 9, 1, 0, 0.5]]).tolist() == [-np.inf]


def test_scipys_newer_distributions_match_the_classic_ones():
    gamma = st.make_distribution(st.gamma)(a=2)
    newer = Prior([st.Normal(mu=3, sigma=2), st.Uniform(a=-1, b=3), gamma])
    assert newer.from_normal(NORMAL[:, :3]) == pytest.approx(
        Prior(CLASSIC[:3]).from_normal(NORMAL[:, :3])
    )
    assert newer.is_continuous


def test_scipys_derived_distributions_are_priors_too():
    logistic = st.make_distribution(st.logistic)()
    derived = Prior([st.truncate(st.Normal(), 0, 2), st.exp(st.Normal()), 2 * logistic + 1])
    classic = Prior([st.truncnorm(0, 2), st.lognorm(1), st.logistic(1, 2)])
    assert derived.from_normal(NORMAL[:, :3]) == pytest.approx(classic.from_normal(NORMAL[:, :3]))
    assert derived.is_continuous
    assert not Prior([st.Binomial(n=5, p=0.3)]).is_continuous
    assert Prior([st.make_distribution(st.dgamma)(a=0.5) * 1e-4]).is_continuous


class Gapped(st.rv_continuous):
    """Uniform on (0, 1) and (2, 3), with no quantile function of its own."""

    calls = 0

    def _cdf(self, x):
        Gapped.calls += 1
        return (np.minimum(x, 1) + np.maximum(x - 2, 0)) / 2


@pytest.mark.parametrize(
    "distribution", [st.vonmises(2, 1), st.exponnorm(2, 0, 1e-20), Gapped(a=0, b=3)]
)
def test_quantiles_that_scipy_searches_for_are_tabulated(distribution):
    prior, normal = Prior([distribution]), np.linspace(-4.3, 4.3, 2000)[:, None]
    Gapped.calls = 0
    points = prior.from_normal(normal)
    assert Gapped.calls < len(normal)
    assert distribution.cdf(points) == pytest.approx(st.norm.cdf(normal), abs=1e-9)
    assert (distribution.pdf(points) > 0).all()


def test_far_tails_keep_their_digits():
    (point,) = Prior([st.expon()]).from_normal(np.array([[12.0]]))[0]
    assert point == pytest.approx(-st.norm.logsf(12))


def test_discrete_parameters_stay_in_their_support():
    prior = Prior({"count": st.randint(3, 6)})
    assert prior.from_normal(np.array([[-40.0], [0], [40]])).ravel().tolist() == [3, 4, 5]
    counts = np.bincount(prior.sample(3000, 0).astype(int).ravel())[3:]
    assert st.chisquare(counts).pvalue > 1e-3
    assert not prior.is_continuous


def test_names_are_text():
    assert Prior({"a": st.norm(), 2020: st.norm()}).names == ("a", "2020")
    assert Prior(pd.Series({"mass": st.norm()})).names == ("mass",)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_transform_may_work_in_place(vectorized):
    def stretch(u):
        u *= 4
        return u

    prior = Prior.from_transform(stretch, 5, vectorized=vectorized)
    assert prior.from_normal(NORMAL) == pytest.approx(4 * st.norm.cdf(NORMAL))
    with pytest.raises(ConfigurationError, match="no density"):
        prior(NORMAL)


@pytest.mark.parametrize(
    "distributions",
    [[], st.norm(), [(0, 1)], [st.gamma], [st.norm(0, -1)], [st.norm([0, 1], [1, 0])], "ab",
     [3.0], [st.wishart(3, np.eye(2))], [st.uniform(0, np.inf)], [st.norm(0, np.inf)], lambda u: u],
)  # fmt: skip
def test_what_is_not_a_prior_is_refused(distributions):
    with pytest.raises(ArgumentError, match="prior"):
        Prior(distributions)


@pytest.mark.parametrize("function", [lambda u: u[0], lambda u: u * np.nan, lambda u: None])
def test_a_bad_transform_is_refused(function):
    with pytest.raises(ArgumentError, match="prior transform"):
        Prior.from_transform(function, 2).sample(2, 0)


def test_too_many_draws_are_refused_with_their_size():
    with pytest.raises(MemoryLimitError, match="GiB"):
        Prior(CLASSIC).sample(10**12, 0)


def test_draws_have_finite_density_even_where_it_diverges():
    prior = Prior([st.beta(0.1, 0.1), st.gamma(0.001, scale=1000)])
    assert np.isfinite(prior(prior.sample(2000, 0))).all()


@pytest.mark.parametrize("distribution", [st.uniform(), st.Uniform(a=-1, b=1), st.beta(0.5, 0.5)])
def test_quantiles_never_round_to_an_end(distribution):
    lower, upper = distribution.support()
    points = Prior([distribution]).from_normal(np.array([[-40.0], [-9], [9], [40]]))
    assert ((lower < points) & (points < upper)).all()


@pytest.mark.parametrize("scale", [1e-30, 1e20, 1e40])
def test_tabulated_quantiles_hold_in_any_units(scale):
    distribution, z = st.exponnorm(1.5, scale=scale), np.linspace(-5, 5, 42)[:, None]
    found = distribution.cdf(Prior([distribution]).from_normal(z))
    np.testing.assert_allclose(found, st.norm.cdf(z), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "distribution", [st.vonmises(2), st.vonmises(kappa=0.5, loc=3, scale=2), st.wrapcauchy(0.3)]
)
def test_a_circular_prior_has_mass_one_on_the_line(distribution):
    grid = np.linspace(-30, 30, 600_001)
    assert np.exp(Prior([distribution])(grid[:, None])).sum() * 1e-4 == pytest.approx(1, abs=1e-4)


def test_repeated_names_are_refused():
    with pytest.raises(ArgumentError, match="distinct names"):
        Prior({1: st.norm(), "1": st.norm()})
