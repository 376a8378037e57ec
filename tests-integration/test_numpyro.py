"""`from_numpyro` against exact answers."""

import doctest
import pickle

import cloudpickle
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

import ensemble
import sequince
import sequince_ns

pytestmark = pytest.mark.numpyro
numpyro = pytest.importorskip("numpyro")
dist, handlers, sample = numpyro.distributions, numpyro.handlers, numpyro.sample
scan = pytest.importorskip("numpyro.contrib.control_flow").scan


def weighted(model, *args):
    return Weighted(*sequince.from_numpyro(model, *args))


def normal_means(errors, y=None):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(errors)):
        theta = sample("theta", dist.Normal(mu, tau))
        numpyro.deterministic("shift", theta - mu)
        sample("y", dist.Normal(theta, errors), obs=y)


def test_the_docstring_example():
    example = doctest.DocTestFinder().find(sequince.from_numpyro)[0]
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_eight_schools_has_its_evidence_names_and_shapes():
    pair = sequince.from_numpyro(normal_means, SCHOOL_ERRORS, y=SCHOOLS)
    result = sequince_ns.sample(*pair, seed=0)
    assert_evidence(result, normal_means_evidence(SCHOOLS, SCHOOL_ERRORS))
    posterior = result.to_arviz().posterior
    assert list(posterior.data_vars) == ["mu", "tau", "theta", "shift"]
    assert posterior["theta"].dims == posterior["shift"].dims == ("chain", "draw", "school")
    assert np.allclose(result["shift"], result["theta"] - result["mu"][:, None])


@pytest.mark.optimized
@pytest.mark.parametrize("least_error", [0.5, 0.001])
def test_many_groups_take_gradients_whether_their_data_are_weak_or_strong(least_error):
    errors = np.geomspace(least_error, 1.5, 60)
    y = np.random.default_rng(0).normal(1, np.hypot(1.5, errors))
    stages = set()
    pair = sequince.from_numpyro(normal_means, errors, y)
    result = sequince_ns.sample(*pair, seed=0, callback=lambda now: stages.add(now.stage))
    assert_evidence(result, normal_means_evidence(y, errors))
    assert not any(str(stage).startswith("search") for stage in stages)


def test_centring_keeps_each_family_normalised():
    def model():
        scale = sample("scale", dist.LogNormal(1, 0.3))
        for name, family in [("t", dist.StudentT(4, 0, scale)), ("gamma", dist.Gamma(scale, 1))]:
            sample(f"{name} seen", dist.Normal(sample(name, family), 0.3), obs=2.0)

    scales, x = SCALES[:, None], np.linspace(0.2, 3.8, 361)
    seen = 0.01 * stats.norm.pdf(2, x, 0.3)
    given = (stats.t.pdf(x, 4, 0, scales) @ seen) * (stats.gamma.pdf(x, scales) @ seen)
    log_likelihood, prior = sequince.from_numpyro(model)
    assert list(prior._traced.pilots) == ["t", "gamma"]
    exact = np.exp(log_integral(np.log(given + 1e-300), stats.lognorm(0.3, 0, np.e)))
    Weighted(log_likelihood, prior, 300_000).assert_mean(1, exact)


def test_groups_that_were_non_centred_by_hand_may_have_precise_data():
    y = np.random.default_rng(0).normal(1, 1.5, 8)
    errors = np.full(8, 0.015)

    def model():
        z = sample("z", dist.Normal().expand([8]))
        theta = sample("mu", dist.Normal(0, 5)) + sample("tau", dist.HalfCauchy(5)) * z
        sample("y", dist.Normal(theta, errors), obs=y)

    log_likelihood, prior = sequince.from_numpyro(model)
    assert list(prior._traced.pilots) == ["z"]
    # A pool sends the likelihood to its workers.
    sent = cloudpickle.loads(cloudpickle.dumps(log_likelihood))
    result = sequince_ns.sample(sent, prior, seed=0, precision=0.02, max_refinement_calls=50_000)
    assert_evidence(result, normal_means_evidence(y, errors))
    assert np.allclose(result["mu"][:, None] + result["tau"][:, None] * result["z"], y, atol=0.1)


def test_a_reparametrised_site_with_precise_data_is_centred_again():
    model = handlers.reparam(normal_means, {"theta": numpyro.infer.reparam.LocScaleReparam(0)})
    _, prior = sequince.from_numpyro(model, SCHOOL_ERRORS / 100, SCHOOLS)
    assert list(prior._traced.pilots) == ["theta_decentered"]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_with_precise_data_is_centred_and_stays_normalised(reverse):
    y = np.array([0.7, 0.2, -0.6])

    def model():
        scale = sample("scale", dist.LogNormal(0, 0.3))

        def step(last, seen):
            x = sample("x", dist.Normal(last, scale))
            return x, sample("y", dist.Normal(x, 0.3), obs=seen)

        scan(step, 0.0, y[::-1] if reverse else y, reverse=reverse)

    log_likelihood, prior = sequince.from_numpyro(model)
    assert list(prior._traced.pilots) == ["x"]
    sizes, axes = np.linalg.eigh(np.tri(3) @ np.tri(3).T)
    given = stats.norm.logpdf(y @ axes, 0, np.sqrt(0.09 + sizes * SCALES[:, None] ** 2)).sum(axis=1)
    exact = np.exp(log_integral(given, stats.lognorm(0.3)))
    Weighted(log_likelihood, prior, 300_000).assert_mean(1, exact)


def test_a_site_that_another_prior_depends_on_is_not_moved_by_later_sites():
    def model():
        z = sample("z", dist.Normal().expand([2]))
        scale = sample("scale", dist.LogNormal(z.sum() / 4, 0.3))
        sample("y", dist.Normal(scale * z, 0.1), obs=np.ones(2))

    assert not sequince.from_numpyro(model)[1]._traced.pilots


def test_tempering_takes_a_simplex():
    counts = np.array([9, 2, 5])

    def model():
        sample("counts", dist.Multinomial(16, sample("p", dist.Dirichlet(np.ones(3)))), obs=counts)

    result = ensemble.temper(*sequince.from_numpyro(model), seed=0, effective_samples=500)
    assert_evidence(result, stats.dirichlet_multinomial.logpmf(counts, np.ones(3), 16))
    assert np.allclose(result["p"].sum(axis=1), 1)


def test_each_family_is_drawn_as_scipy_has_it():
    families = {
        "beta": (dist.Beta(2, 5), stats.beta(2, 5)),
        "cauchy": (dist.Cauchy(1, 2), stats.cauchy(1, 2)),
        "chi2": (dist.Chi2(3), stats.chi2(3)),
        "exponential": (dist.Exponential(4), stats.expon(0, 1 / 4)),
        "gamma": (dist.Gamma(2, 4), stats.gamma(2, 0, 1 / 4)),
        "gumbel": (dist.Gumbel(1, 2), stats.gumbel_r(1, 2)),
        "half_cauchy": (dist.HalfCauchy(2), stats.halfcauchy(0, 2)),
        "half_normal": (dist.HalfNormal(2), stats.halfnorm(0, 2)),
        "inverse_gamma": (dist.InverseGamma(3, 2), stats.invgamma(3, 0, 2)),
        "laplace": (dist.Laplace(1, 2), stats.laplace(1, 2)),
        "logistic": (dist.Logistic(1, 2), stats.logistic(1, 2)),
        "log_normal": (dist.LogNormal(1, 2), stats.lognorm(2, 0, np.e)),
        "log_uniform": (dist.LogUniform(0.5, 8), stats.loguniform(0.5, 8)),
        "student": (dist.StudentT(3, 1, 2), stats.t(3, 1, 2)),
        "truncated": (dist.TruncatedNormal(1, 2, low=3), stats.truncnorm(1, np.inf, 1, 2)),
        "uniform": (dist.Uniform(1, 4), stats.uniform(1, 3)),
        "weibull": (dist.Weibull(2, 3), stats.weibull_min(3, 0, 2)),
    }
    _, prior = sequince.from_numpyro(lambda: [sample(name, x[0]) for name, x in families.items()])
    z = np.linspace(-5, 5, 11)
    points = prior.from_normal(np.outer(z, np.ones(prior.ndim)))
    for column, (name, (_, exact)) in zip(points.T, families.items(), strict=True):
        assert column == pytest.approx(exact.ppf(special.ndtr(z)), rel=1e-6, abs=1e-7), name


def test_priors_whose_shapes_and_bounds_depend_on_other_sites():
    def model():
        a = sample("a", dist.Uniform(0.5, 4))
        sample("gamma", dist.Gamma(a, 2))
        sample("student", dist.StudentT(a, 1, 2))
        sample("below", dist.Uniform(0, a))
        sample("above", dist.TruncatedNormal(0, 1, low=a))
        sample("shares", dist.Dirichlet(a * np.array([1, 2, 3])))
        sample("tail", dist.TruncatedCauchy(0, 1, low=a))

    draws = weighted(model)
    a = draws["a"]
    draws.assert_uniform(stats.gamma.cdf(2 * draws["gamma"], a))
    draws.assert_uniform(stats.t.cdf(draws["student"], a, 1, 2))
    draws.assert_uniform(draws["below"] / a)
    draws.assert_uniform(stats.truncnorm.cdf(draws["above"], a, np.inf))
    draws.assert_uniform(stats.beta.cdf(draws["shares"][:, 1], 2 * a, 4 * a))
    draws.assert_uniform(stats.cauchy.sf(draws["tail"]) / stats.cauchy.sf(a))


def test_vectors_and_matrices():
    def model():
        eta = sample("eta", dist.Uniform(1, 3))
        factor = sample("factor", dist.LKJCholesky(3, eta))
        sample("x", dist.MultivariateNormal(np.ones(3), scale_tril=factor))
        sample("matrix", dist.LKJ(4, 2.0))
        sample("walk", dist.GaussianRandomWalk(eta, 4))
        sample("effects", dist.ZeroSumNormal(2.0, (4,)))
        ordered = dist.transforms.OrderedTransform()
        sample("cuts", dist.TransformedDistribution(dist.Normal(0, 1).expand([3]), ordered))

    draws = weighted(model)
    eta, matrix = draws["eta"], draws["factor"] @ draws["factor"].mT
    draws.assert_uniform(stats.beta.cdf((1 + matrix[:, 2, 1]) / 2, eta + 0.5, eta + 0.5))
    draws.assert_uniform(stats.beta.cdf((1 + draws["matrix"][:, 3, 2]) / 2, 3, 3))
    gap = draws["x"][:, 2] - draws["x"][:, 1]
    draws.assert_uniform(special.ndtr(gap / np.sqrt(2 - 2 * matrix[:, 2, 1])))
    draws.assert_uniform(special.ndtr(draws["walk"][:, 3] / eta / 2))
    draws.assert_uniform(special.ndtr(draws["effects"][:, 0] / 3**0.5))
    draws.assert_uniform(special.ndtr(np.log(draws["cuts"][:, 2] - draws["cuts"][:, 1])))


def test_factors_scales_masks_and_missing_data():
    y = np.array([0.3, np.nan, -0.4, np.nan])

    def model():
        mean = sample("mean", dist.Normal(0, 1))
        with numpyro.plate("rows", 4):
            sample("gappy", dist.Normal(mean, 1), obs=y, obs_mask=~np.isnan(y))
            with handlers.mask(mask=~np.isnan(y)):
                sample("masked", dist.Normal(mean, 1), obs=y)
        with handlers.scale(scale=2):
            sample("twice", dist.Normal(mean, 1), obs=[0.1])
        numpyro.factor("factor", dist.Normal(mean, 1).log_prob(0.7))

    log_likelihood, prior = sequince.from_numpyro(model)
    assert prior.ndim == 3
    seen = [0.3, -0.4, 0.3, -0.4, 0.1, 0.1, 0.7]
    Weighted(log_likelihood, prior).assert_mean(
        1, stats.multivariate_normal.pdf(seen, cov=np.eye(7) + 1)
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_with_latent_states_and_conditioned_data(reverse):
    import jax.numpy as jnp

    def model():
        def step(state, _):
            state = sample("state", dist.Normal(0.8 * state, 1))
            sample("y", dist.Normal(state, 2))
            return state, None

        with handlers.condition(data={"y": jnp.array([1.0, 2.0, 1.0])}):
            scan(step, 0.0, None, length=3, reverse=reverse)

    factor = np.tril(0.8 ** np.subtract.outer(np.arange(3), np.arange(3)))
    exact = stats.multivariate_normal.pdf([1, 2, 1], cov=factor @ factor.T + 4 * np.eye(3))
    weighted(model).assert_mean(1, exact)


def test_discrete_sites():
    def model():
        pick = sample("pick", dist.Categorical(np.array([0.2, 0.3, 0.5])))
        shift = sample("on", dist.Bernoulli(0.3)) + sample("count", dist.DiscreteUniform(1, 2))
        sample("y", dist.Normal(pick + shift, 1), obs=2.5)

    chances = np.convolve(np.convolve([0.2, 0.3, 0.5], [0.7, 0.3]), [0.5, 0.5])
    weighted(model).assert_mean(1, chances @ stats.norm.pdf(2.5, np.arange(1, 6)))


def test_where_a_parameter_is_not_valid_the_density_is_zero():
    draws = weighted(lambda: sample("x", dist.Normal(0, sample("scale", dist.Normal(1, 1)))))
    draws.assert_mean(1, special.ndtr(1))


def test_data_in_any_form_are_float64_and_the_pair_pickles():
    import cloudpickle
    import jax
    import pandas as pd

    def model(x, y):
        sample("y", dist.Normal(1e9 + sample("b", dist.Normal(0, 1)) * x, 1), obs=y)

    x, y = np.array([1.0, 2.0]), np.array([10**9 + 1, 10**9 + 3])
    exact = stats.norm.logpdf([1, 3], 0.25 * x).sum()
    with jax.enable_x64(False):
        for data in [
            (x.tolist(), y.tolist()),
            (pd.Series(x), pd.Series(y)),
            (jax.numpy.array(x), y),
        ]:
            log_likelihood, prior = sequince.from_numpyro(model, *data)
            assert log_likelihood(np.array([[0.25]])) == pytest.approx([exact], abs=1e-9)
    copies = pickle.loads(cloudpickle.dumps((log_likelihood, prior)))
    assert copies[0](copies[1].from_normal(np.array([[0.25]]))) == pytest.approx([exact], abs=1e-9)


def test_a_large_deterministic_is_computed_on_request():
    def model():
        numpyro.deterministic("line", sample("b", dist.Normal(0, 1)) * np.arange(500))

    _, prior = sequince.from_numpyro(model)
    assert prior.names == ("b",)
    assert np.array_equal(prior.deterministics([[2]])["line"], [2 * np.arange(500)])


def subsampled():
    with numpyro.plate("x", 10, subsample_size=5):
        sample("y", dist.Normal(0, 1))


REFUSALS = {
    "improper prior.*ImproperUniform": lambda: sample(
        "x", dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,))
    ),
    "improper prior.*masked": lambda: sample("x", dist.Normal(0, 1).expand([2]).mask(False)),
    "scaled": handlers.scale(lambda: sample("x", dist.Normal(0, 1)), 0.5),
    "subsampled": subsampled,
    "no prior": lambda: numpyro.param("x", 1.0),
    "latent Poisson": lambda: sample("x", dist.Poisson(3)),
    "100 discrete": lambda: sample("x", dist.Bernoulli(0.5).expand([100])),
    "cannot unconstrain": lambda: sample("x", dist.ProjectedNormal(np.ones(3))),
    "NaN": lambda: sample("x", dist.Normal(sample("m", dist.Normal(0, 1)), 1), obs=[1, np.nan]),
    "not valid": lambda: sample("x", dist.Normal(0, -sample("s", dist.HalfNormal(1)))),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_site_and_the_cause(cause):
    with pytest.raises(sequince.ArgumentError, match=f"site 'x' .*{cause}"):
        sequince.from_numpyro(REFUSALS[cause])
