"""`from_pymc` against exact answers."""

import doctest
import pickle

import numpy as np
import pytest
from framework_checks import (
    SCALES,
    SCHOOL_ERRORS,
    SCHOOLS,
    Weighted,
    assert_evidence,
    log_integral,
    normal_means_evidence,
)
from scipy import special, stats

import sequince
import sequince_ns

pytestmark = pytest.mark.pymc
pm = pytest.importorskip("pymc")
transforms = pm.distributions.transforms


def weighted():
    return Weighted(*sequince.from_pymc())


def test_the_docstring_example():
    example = doctest.DocTestFinder().find(sequince.from_pymc)[0]
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_eight_schools_has_its_evidence_dims_and_coords():
    days = np.arange("2020-01-01", "2020-01-03", dtype="datetime64[D]")
    with pm.Model(coords={"school": list("ABCDEFGH"), "day": days}) as model:
        mu, z = pm.Normal("mu", 0, 5), pm.Normal("z", dims="school")
        theta = pm.Deterministic("theta", mu + pm.HalfCauchy("tau", 5) * z, dims="school")
        pm.Deterministic("trend", mu * np.arange(2), dims="day")
        errors = pm.Data("errors", SCHOOL_ERRORS, dims="school")
        pm.Normal("y", theta, errors, observed=pm.Data("scores", SCHOOLS), dims="school")
    result = sequince_ns.sample(*sequince.from_pymc(model), seed=0)
    assert_evidence(result, normal_means_evidence(SCHOOLS, SCHOOL_ERRORS))
    posterior = result.to_arviz().posterior
    assert list(posterior.data_vars) == ["mu", "z", "tau", "theta", "trend"]
    assert np.array_equal(posterior["day"].values, days)
    assert posterior["theta"].dims == ("chain", "draw", "school")
    assert list(posterior["school"].values) == list("ABCDEFGH")


@pytest.mark.parametrize("family", ["offsets", "walk", "vector", "zero sum", "autoregression"])
def test_normal_arrays_with_precise_data_are_centred_and_stay_normalised(family):
    factor, start = np.array([[1, 0, 0], [0.5, 1, 0], [0.25, 0.5, 1]]), np.zeros(3)
    with pm.Model():
        scale, first = pm.LogNormal("scale", 0, 0.3), {"init_dist": pm.Normal.dist(), "shape": 3}
        if family == "offsets":
            factor, start = np.eye(3)[[0, 1, 1]], np.ones(3)
            x = pm.Normal("mean") + scale * pm.Normal("x", shape=3)[[0, 1, 1]]
        elif family == "walk":
            factor, start = np.tri(3)[:, 1:], np.ones(3)
            x = pm.GaussianRandomWalk("x", 0, scale, **first)
        elif family == "vector":
            x = pm.MvNormal("x", np.zeros(3), chol=scale * factor)
        elif family == "zero sum":
            factor = np.eye(3) - 1 / 3
            x = pm.ZeroSumNormal("x", scale, shape=3)
        else:
            factor, start = factor[:, 1:], factor[:, 0]
            x = pm.AR("x", [0.5], scale, **first)
        pm.Normal("y", x, 0.3, observed=(y := np.array([0.7, 0.2, -0.6])))
        log_likelihood, prior = sequince.from_pymc()
    assert list(prior._traced.pilots) == ["x"]
    scales = SCALES[:, None, None].clip(0.01, 100)
    covariances = scales**2 * (factor @ factor.T) + np.outer(start, start) + 0.09 * np.eye(3)
    given = (
        -(np.linalg.inv(covariances) @ y @ y + np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2
    )
    exact = np.exp(log_integral(given, stats.lognorm(0.3)))
    Weighted(log_likelihood, prior, 300_000).assert_mean(1, exact)


@pytest.mark.optimized
def test_many_rates_of_unknown_shape_take_gradients():
    counts = np.random.default_rng(0).negative_binomial(3, 0.5, 50)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rates", pm.HalfNormal("a", 5), 1, shape=50), observed=counts)
    given = stats.nbinom.logpmf(counts, SCALES[:, None], 0.5).sum(axis=1)
    result = sequince_ns.sample(
        *sequince.from_pymc(model), seed=0, precision=0.03, effective_samples=500
    )
    assert_evidence(result, log_integral(given, stats.halfnorm(0, 5)))


def test_each_family_is_drawn_as_scipy_has_it():
    with pm.Model():
        families = {
            pm.Beta("beta", 2, 5): stats.beta(2, 5),
            pm.Cauchy("cauchy", 1, 2): stats.cauchy(1, 2),
            pm.Exponential("exponential", 4): stats.expon(0, 1 / 4),
            pm.Gamma("gamma", 2, 4): stats.gamma(2, 0, 1 / 4),
            pm.Gumbel("gumbel", 1, 2): stats.gumbel_r(1, 2),
            pm.HalfCauchy("half_cauchy", 2): stats.halfcauchy(0, 2),
            pm.HalfNormal("half_normal", 2): stats.halfnorm(0, 2),
            pm.HalfStudentT("half_student", 1, 3): stats.halfcauchy(0, 3),
            pm.InverseGamma("inverse_gamma", 3, 2): stats.invgamma(3, 0, 2),
            pm.Laplace("laplace", 1, 2): stats.laplace(1, 2),
            pm.Logistic("logistic", 1, 2): stats.logistic(1, 2),
            pm.LogNormal("log_normal", 1, 2): stats.lognorm(2, 0, np.e),
            pm.Normal("normal", 1, tau=4): stats.norm(1, 0.5),
            pm.Pareto("pareto", 3, 2): stats.pareto(3, 0, 2),
            pm.StudentT("student", 3, mu=1, sigma=2): stats.t(3, 1, 2),
            pm.TruncatedNormal("truncated", 1, 2, lower=3): stats.truncnorm(1, np.inf, 1, 2),
            pm.Uniform("uniform", 1, 4): stats.uniform(1, 3),
            pm.Weibull("weibull", 3, 2): stats.weibull_min(3, 0, 2),
        }
        _, prior = sequince.from_pymc()
    z = np.linspace(-5, 5, 11)
    points = prior.from_normal(np.outer(z, np.ones(prior.ndim)))
    for column, (rv, exact) in zip(points.T, families.items(), strict=True):
        assert column == pytest.approx(exact.ppf(special.ndtr(z)), rel=1e-6, abs=1e-7), rv


def test_other_families_go_through_their_densities():
    with pm.Model():
        a = pm.Uniform("a", 1, 3)
        pm.Truncated("cut", pm.Exponential.dist(1), lower=a, upper=5)
        pm.VonMises("angle", 3, 1)
        pm.NormalMixture("mixed", [0.3, 0.7], [-1, 2], 1)
        draws = weighted()
    draws.assert_uniform(stats.truncexpon.cdf(draws["cut"] - draws["a"], 5 - draws["a"]))
    draws.assert_uniform(stats.vonmises.cdf(draws["angle"], 1, 3) % 1)
    draws.assert_uniform(special.ndtr(draws["mixed"][:, None] - [-1, 2]) @ [0.3, 0.7])


def test_vectors_and_matrices():
    with pm.Model():
        factor, _, _ = pm.LKJCholeskyCov("packed", n=3, eta=2, sd_dist=pm.Exponential.dist(0.5))
        pm.MvNormal("x", np.ones(3), chol=factor)
        pm.LKJCorr("correlations", n=3, eta=3)
        pm.Dirichlet("shares", [1, 2, 3], shape=(2, 3))
        pm.ZeroSumNormal("effects", 2, shape=(4, 3), n_zerosum_axes=2)
        scale = pm.HalfNormal("scale")
        pm.GaussianRandomWalk("walk", 1, scale, init_dist=pm.Normal.dist(0, 2), steps=4)
        start = pm.Normal.dist(0, 1)
        pm.AR("series", [1, 0.5, 0.2], scale, constant=True, init_dist=start, shape=5)
        draws = weighted()
    scales, series = draws["packed_stds"], draws["series"]
    draws.assert_uniform(stats.expon.cdf(scales[:, 2] / 2))
    draws.assert_uniform(stats.beta.cdf((1 + draws["packed_corr"][:, 2, 1]) / 2, 2.5, 2.5))
    draws.assert_uniform(special.ndtr((draws["x"][:, 2] - 1) / scales[:, 2]))
    found = draws["correlations"]
    last = found[:, 2] if found.ndim == 2 else (found @ found.mT)[:, 1, 2]
    draws.assert_uniform(stats.beta.cdf((1 + last) / 2, 3.5, 3.5))
    draws.assert_uniform(stats.beta.cdf(draws["shares"][:, 1, 2], 3, 3))
    draws.assert_uniform(special.ndtr(draws["effects"][:, 3, 0] / 2**0.5))
    draws.assert_uniform(special.ndtr((draws["walk"][:, 4] - 4) / np.hypot(2, 2 * draws["scale"])))
    draws.assert_uniform(special.ndtr((series @ [0, 0, -0.2, -0.5, 1] - 1) / draws["scale"]))


def test_ordered_priors_are_normalised():
    with pm.Model():
        centre = pm.Normal("centre")
        pm.Normal("alike", centre, 2, shape=3, transform=transforms.ordered, initval=[0, 1, 2])
        pm.Exponential("positive", 1, shape=2, transform=transforms.ordered)
        pm.Normal("unlike", [0, 0.5], 1, transform=transforms.ordered)
        draws = weighted()
    draws.assert_uniform(special.ndtr((draws["alike"][:, 2] - draws["centre"]) / 2) ** 3)
    draws.assert_uniform(np.exp(-2 * draws["positive"][:, 0]))
    gaps = np.diff(draws["unlike"])[:, 0]
    draws.assert_uniform(stats.norm.sf(gaps, 0.5, 2**0.5) / stats.norm.sf(0, 0.5, 2**0.5))


def test_potentials_missing_data_and_pickling():
    import cloudpickle

    with pm.Model():
        mean = pm.Normal("mean")
        with pytest.warns(pm.exceptions.ImputationWarning):
            x = pm.Normal("x", mean, 1, observed=[0.3, np.nan])
        pm.Potential("later", pm.logp(pm.Normal.dist(x[1], 1), 0.7))
        pair = pickle.loads(cloudpickle.dumps(sequince.from_pymc()))
    Weighted(*pair).assert_mean(1, stats.multivariate_normal.pdf([0.3, 0.7], cov=[[2, 1], [1, 3]]))


def test_a_switch_point():
    counts = np.array([4, 5, 3, 6, 1, 0, 2, 1])
    with pm.Model() as model:
        switch, rates = pm.DiscreteUniform("switch", 1, 7), pm.Exponential("rates", 1, shape=2)
        pm.Poisson("y", rates[(np.arange(8) >= switch).astype(int)], observed=counts)

    def part(y):
        return special.gammaln(y.sum() + 1) - (y.sum() + 1) * np.log(len(y) + 1)

    terms = [part(counts[:at]) + part(counts[at:]) for at in range(1, 8)]
    exact = special.logsumexp(terms) - np.log(7) - special.gammaln(counts + 1).sum()
    assert_evidence(sequince_ns.sample(*sequince.from_pymc(model), seed=0), exact)


def test_where_a_parameter_is_not_valid_the_density_is_zero():
    with pm.Model():
        pm.Bernoulli("y", pm.Normal("p", 0.5, 1), observed=1)
        weighted().assert_mean(1, 0.5 * (special.ndtr(0.5) - special.ndtr(-0.5)))


def black_box():
    from pytensor.compile.ops import wrap_py
    from pytensor.tensor import dvector

    wrapped = wrap_py([dvector], [dvector])(lambda x: x)
    pm.Potential("x", wrapped(pm.Normal("m", shape=2)))


REFUSALS = {
    "improper prior.*Flat": lambda: pm.HalfFlat("x"),
    "improper prior.*uses Flat": lambda: pm.GaussianRandomWalk(
        "x", init_dist=pm.Flat.dist(), steps=3
    ),
    "improper prior.*ICAR": lambda: pm.ICAR("x", W=1 - np.eye(3, dtype=int)),
    "cannot draw": lambda: pm.CustomDist("x", logp=lambda value: -abs(value)),
    "unnormalised": lambda: pm.Normal("x", transform=transforms.log),
    "cannot be normalised": lambda: pm.Normal(
        "x", pm.Normal("m", shape=2), transform=transforms.ordered
    ),
    "latent Poisson": lambda: pm.Poisson("x", 3),
    "point masses": lambda: pm.Censored("x", pm.Normal.dist(), lower=0, upper=None),
    "total_size": lambda: pm.Normal("x", pm.Normal("m"), observed=[1, 2], total_size=10),
    "cannot run in JAX": black_box,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_site_and_the_cause(cause):
    with pm.Model():
        REFUSALS[cause]()
        with pytest.raises(sequince.ArgumentError, match=f"site 'x' .*{cause}"):
            sequince.from_pymc()
