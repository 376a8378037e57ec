import functools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import scipy.stats as st
from scipy import special
from scipy.stats import norm

import sequince as sq
from sequince import ArgumentError, ConfigurationError, Prior, ordered
from sequince.model.priors import as_prior

COV = np.array([[2, 1, 0.5], [1, 1.5, 0.2], [0.5, 0.2, 1]])
JOINT = {
    "normal": st.multivariate_normal([1, 2, 3], COV),
    "student": st.multivariate_t([1, 2, 3], COV, 2.5),
    "dirichlet": st.dirichlet([0.3, 2, 5]),
    "flat dirichlet": st.dirichlet([1, 1, 1]),
}


def normal_points(prior, count=40):
    return np.random.default_rng(1).standard_normal((count, prior.ndim))


@pytest.mark.parametrize(
    ("family", "shapes"),
    [(st.cauchy, ()), (st.expon, ()), (st.gamma, (0.7,)), (st.halfcauchy, ()), (st.halfnorm, ()),
     (st.invgamma, (3,)), (st.laplace, ()), (st.lognorm, (2,)), (st.loguniform, (1e-9, 5)),
     (st.beta, ([1, 2, 3], 4)), (st.norm, ()), (st.uniform, ()), (st.truncnorm, (-1, [1, 2, 9])),
     (st.exponnorm, ([1, 1, 2],))],
)  # fmt: skip
def test_array_parameters_give_each_element_its_distribution(family, shapes):
    frozen = family(*shapes, loc=[[0.0], [-1.0]], scale=pd.Series([1, 2, 3]).to_numpy())
    prior = Prior({"x": frozen})
    assert prior.names == ("x[0,0]", "x[0,1]", "x[0,2]", "x[1,0]", "x[1,1]", "x[1,2]")
    points = prior.from_normal(z := normal_points(prior))
    x = prior.unpack(points)["x"]
    np.testing.assert_allclose(frozen.cdf(x).reshape(-1, 6), special.ndtr(z), atol=1e-7)
    np.testing.assert_allclose(prior(points), frozen.logpdf(x).sum(axis=(1, 2)))
    np.testing.assert_allclose(prior.to_normal(points), z, atol=1e-6)
    assert np.isfinite(prior.from_normal(np.outer([-40, 40], np.ones(6)))).all()


def test_scipys_newer_distributions_take_arrays():
    gamma = st.make_distribution(st.gamma)(a=[2, 3])
    newer = Prior([st.Normal(mu=[1, 2]), st.Uniform(a=0, b=[1, 5]), gamma])
    classic = Prior([st.norm([1, 2]), st.uniform(0, pd.Series([1, 5])), st.gamma([2, 3])])
    z = normal_points(newer)
    np.testing.assert_allclose(newer.from_normal(z), classic.from_normal(z))


@pytest.mark.parametrize("name", JOINT)
def test_a_joint_map_has_scipys_density(name):
    prior = Prior({"x": JOINT[name]})
    points, pull_back = prior.from_normal_with_pullback(z := normal_points(prior))
    rows = [pull_back(np.tile(axis, (len(z), 1))) for axis in np.eye(3)[: prior.ndim]]
    implied = norm.logpdf(z).sum(axis=1) - np.linalg.slogdet(np.stack(rows, axis=1))[1]
    expected = JOINT[name].logpdf(points.T if "dirichlet" in name else points)
    np.testing.assert_allclose(implied, expected, atol=1e-4)
    np.testing.assert_allclose(prior.to_normal(points), z, atol=1e-8)
    if prior.is_continuous:
        np.testing.assert_allclose(prior(points), expected)
    assert np.isfinite(prior.from_normal(np.outer([-40, 0, 40], np.ones(prior.ndim)))).all()


def test_a_sparse_dirichlet_keeps_the_digits_of_its_small_elements():
    alpha = np.array([0.02, 3, 0.02])
    logs = np.log(Prior([st.dirichlet(alpha)]).sample(4000, 0))
    exact = special.digamma(alpha) - special.digamma(alpha.sum())
    assert (abs(logs.mean(axis=0) - exact) < 4 * st.sem(logs)).all()


def test_a_singular_covariance_is_sampled_within_its_subspace():
    a, b = Prior([st.multivariate_normal([0, 1], np.ones((2, 2)), True)]).sample(50, 0).T
    np.testing.assert_allclose(b, a + 1, atol=1e-5)


@pytest.mark.parametrize("parent", [st.gamma(2), st.Normal(), st.uniform(1e6, 1)])
def test_ordered_entries_are_order_statistics(parent):
    prior = Prior({"x": ordered(parent, 4)})
    points = prior.sample(3000, 0)
    for rank, column in enumerate(points.T, 1):
        assert st.kstest(parent.cdf(column), st.beta(rank, 5 - rank).cdf).pvalue > 1e-4
    np.testing.assert_allclose(prior(points), math.log(24) + parent.logpdf(points).sum(axis=1))
    assert (prior(points[:, ::-1]) == -np.inf).all()
    z = normal_points(prior)
    np.testing.assert_allclose(prior.to_normal(prior.from_normal(z)), z, atol=1e-4)


PARENTS = {"mu": norm(), "tau": st.expon(), "v": norm([0, 1, 2]), "k": st.randint(0, 3), "n": 3}
BUFFER, WEIGHTS = np.zeros(3), pd.Series([1.0, 2.0, 3.0])


def helper(mu, scale):
    return st.laplace(mu, scale=scale)


def reuses_a_buffer(k):
    BUFFER[:] = k
    return st.norm(BUFFER)


def writes_to_its_argument(v):
    v += 1
    return st.norm(v)


def swallows_errors(mu):
    try:
        return st.norm(float(mu))
    except Exception:
        return st.norm(0)


FUNCTIONS = [
    lambda mu, tau: st.norm(mu, tau),
    lambda mu, tau: scipy.stats.norm(loc=np.full(3, mu), scale=tau),
    lambda mu, n: norm(mu * np.ones(n)),
    lambda mu, tau: norm([mu, mu, 1], np.array([tau, 2, tau])),
    lambda v: norm(v.sum(), abs(v).max()),
    lambda v: norm(v - np.mean(v), np.linalg.norm(v)),
    lambda v: norm(v[0], v[-1] ** 2),
    lambda v: norm(v[[2, 0]][:, None] * v[::-1]),
    lambda v: norm(COV @ v + v @ COV, v @ v),
    lambda v: norm(np.cumsum(v), np.diff(np.sort(v)).sum()),
    lambda v: norm(len(v) + sum(v), np.std(v) + np.interp(v, [0, 1], [1, 3])),
    lambda v, k: norm(v[k]),
    lambda k: norm((k > 0) + (k > 1), 10**-k),
    lambda mu: norm(mu * WEIGHTS),
    lambda mu: norm(0, math.exp(mu)),
    lambda mu: norm(0, max(mu, 0.1)),
    lambda mu: norm(np.where(mu > 0, 1, [2, 3]), np.clip(mu, 0.5, 1)),
    lambda mu: norm(mu) if mu > 0 else st.gamma(2, scale=-mu),
    lambda mu: norm(9 if np.any(mu > 1.5) else 0),
    lambda mu: norm(norm.cdf(mu), norm(0, 1).pdf(mu)),
    lambda mu, tau: helper(mu, tau),
    functools.partial(helper, scale=2),
    lambda mu, scale=4: st.vonmises_line(2, mu, scale),
    lambda **earlier: st.uniform(earlier["mu"], earlier["tau"]),
    lambda mu, tau: st.Normal(mu=mu, sigma=tau),
    lambda tau: st.poisson(5 * tau),
    lambda tau: st.beta(tau + 1, [1, 2]),
    lambda mu: ordered(norm(mu), 3),
    lambda v, tau: st.multivariate_normal(v, tau * COV),
    lambda tau: st.multivariate_normal(cov=[[1, np.tanh(tau) / 2], [np.tanh(tau) / 2, 1]]),
    lambda v, tau: st.multivariate_t(v, np.diag(v**2 + 1) + np.outer(v, v), df=tau + 1),
    lambda tau: st.dirichlet(tau + np.arange(1, 4)),
    lambda k, mu: [norm(mu), PARENTS["tau"], st.expon(mu)][k],
    lambda k, tau: norm(COV[k, 1] + int(tau), sum(range(k)) + 1),
    lambda mu, tau: norm(mu if 0 < mu < tau or not tau > 0.5 else min(mu, -tau)),
    lambda v, tau: norm(np.median(v), float(tau)),
    reuses_a_buffer,
    writes_to_its_argument,
    swallows_errors,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_means_for_a_batch_what_it_means_for_each_point(function):
    prior, parents = Prior(PARENTS | {"x": function}), Prior(PARENTS)
    wanted = prior._entries._dependent[0][1].distribution.parents.columns
    # As many points as elements, so that a batch that broadcasts wrongly raises no error.
    for z in np.split(1.5 * normal_points(prior, 9), 3):
        for row, point in zip(z, prior.from_normal(z), strict=True):
            own = parents.from_normal(row[None, :6])[0]
            np.testing.assert_array_equal(point[:7], own)
            entries = parents.unpack(own)
            alone = Prior([function(**{name: entries[name] for name in wanted})])
            np.testing.assert_allclose(point[7:], alone.from_normal(row[None, 6:])[0], rtol=1e-9)


@pytest.mark.parametrize("function", [FUNCTIONS[i] for i in (0, 1, 11, 15, 17, 20, 21, 27)])
def test_scipy_freezes_nothing_once_the_prior_is_made(function, monkeypatch):
    prior, frozen = Prior(PARENTS | {"x": function}), []
    monkeypatch.setattr(st.rv_continuous, "freeze", lambda *args, **kwds: frozen.append(args))
    prior.sample(50, 0)
    assert not frozen


def test_a_bare_except_around_a_rare_branch_changes_nothing():
    def cautious(a):
        try:
            return 1.0 if a > 7 else 2.0
        except BaseException:
            return 2.0

    points = Prior({"a": norm(), "b": cautious}).from_normal(np.array([[0.0], [8.0]]))
    assert points[:, 1].tolist() == [2, 1]


@pytest.mark.parametrize("buffer", [np.zeros(1), [0.0]])
def test_a_buffer_that_only_a_rare_branch_fills_keeps_each_points_values(buffer):
    def rare(a):
        if a > 7:
            buffer[0] = a
        return norm(buffer if a > 7 else [float(a)])

    z = np.array([[8.0, 0], [0, 0], [9, 0]])
    assert Prior({"a": norm(), "b": rare}).from_normal(z)[:, 1].tolist() == [8, 0, 9]


def has_no_log(x):
    try:
        math.log(x)
    except ValueError:
        return True
    return False


@pytest.mark.parametrize(
    "function",
    [
        lambda p: np.sum([p["mu"]] * p["k"] + [1]),
        lambda p: len([p["mu"]] * p["k"]),
        lambda p: p["M"][0][p["mask"]].sum(),
        lambda p: np.outer(p["M"], p["M"])[0].sum(),
        lambda p: abs((np.array([1j, 1]) * p["M"][0]) @ np.array([1j, 1])),
        lambda p: np.isscalar(p["mu"]),
        lambda p: isinstance(p["k"], int),
        lambda p: has_no_log(p["M"][0, 0]),
    ],
)
def test_a_branch_that_no_trial_reaches_means_the_same_for_a_batch(function):
    entries = {"a": norm(), "mu": norm(), "k": st.randint(1, 4), "M": norm(np.zeros((2, 2)))}
    entries["mask"] = np.array([True, False])
    prior = Prior(entries | {"x": lambda **p: function(p) if p["a"] > 7 else 0.0})
    points = prior.from_normal(normal_points(prior) + 20 * np.eye(prior.ndim)[0])
    np.testing.assert_allclose(points[:, -1], [function(prior.unpack(x)) for x in points])


def test_a_constraint_is_checked_on_its_rare_branches():
    # No batch can imitate this.
    prior = Prior([norm()], constraint=lambda p: p["x0"] > 3 and p["x0"].__class__ is np.float64)
    points = np.linspace(-3, 3.1, 1000)[:, None]
    np.testing.assert_array_equal(prior.constraint(points), points[:, 0] > 3)


def test_a_fixed_mask_or_series_keeps_its_meaning():
    prior = Prior({"a": norm(), "mask": np.array([True, False]), "w": WEIGHTS})
    points = prior.sample(3, 0)
    for found in prior.unpack(points[0]), next(prior.layout.in_turn(points)):
        assert np.array([5, 6])[found["mask"]].tolist() == [5]
        assert found["w"].tolist() == [1, 2, 3]
    assert prior.unpack(points)["mask"].dtype == bool


def test_a_count_that_is_sometimes_held_at_zero_is_an_integer():
    prior = Prior({"a": norm(), "k": lambda a: st.poisson(3) if a > 0 else 0})
    assert prior.unpack(prior.sample(20, 0))["k"].dtype == int


def test_a_function_sees_its_globals_and_closure_as_they_are_now():
    shift = 0
    prior = Prior({"a": norm(), "b": lambda a: a + shift + BUFFER[0]})
    BUFFER[0], shift = 1, 10
    assert prior.from_normal(np.zeros((1, 1))).tolist() == [[0, 11]]


def test_a_spike_and_slab_mixes_a_number_with_a_distribution():
    prior = Prior({"on": st.bernoulli(0.02), "b": lambda on: norm(5) if on else 0})
    on, b = prior.sample(2000, 0).T
    assert (b[on == 0] == 0).all()
    assert st.kstest(b[on == 1], norm(5).cdf).pvalue > 1e-3


def test_a_dependent_prior_has_a_density_an_inverse_and_a_gradient():
    prior = Prior(
        {
            "tau": st.halfcauchy(),
            "mu": st.multivariate_normal([0, 0], [[1, -0.5], [-0.5, 1]]),
            "x": lambda mu, tau: norm(mu, tau),
            "y": lambda x: ordered(st.gamma(1 + x[0] ** 2), 2),
        }
    )
    points, pull_back = prior.from_normal_with_pullback(z := normal_points(prior) / 2)
    np.testing.assert_allclose(prior.to_normal(points), z, atol=1e-8)
    steps = 1e-6 * np.eye(7)
    jacobian = np.stack([prior.from_normal(z + h) - prior.from_normal(z - h) for h in steps], 2)
    gradient = np.random.default_rng(2).standard_normal(points.shape)
    expected = np.einsum("ni,nij->nj", gradient, jacobian / 2e-6)
    np.testing.assert_allclose(pull_back(gradient), expected, rtol=1e-3, atol=1e-3)
    implied = norm.logpdf(z).sum(axis=1) - np.linalg.slogdet(jacobian / 2e-6)[1]
    np.testing.assert_allclose(prior(points), implied, atol=1e-5)
    assert prior(-points).tolist() == [-np.inf] * len(z)


def test_parameters_that_fail_only_far_out_do_not_end_a_run():
    prior = Prior({"s": norm(0, 30), "x": lambda s: norm(0, np.exp(s))})
    assert np.isfinite(prior.from_normal(np.array([[37.0, 37.0], [0, 1]]))).all()


def test_entries_keep_their_shapes_and_whole_numbers_are_integers():
    halves = st.rv_discrete(values=([0.5, 1.5], [0.5, 0.5]))
    prior = Prior(PARENTS | {"h": halves, "c": np.eye(2), "d": lambda mu: 2 * mu})
    assert (prior.ndim, len(prior.names)) == (7, 13)
    assert repr(prior) == "Prior(mu, tau, v (3,), k, n, h, c (2, 2), d)"
    one = prior.unpack(prior.sample(1, 0)[0])
    assert (type(one["k"]), type(one["n"]), one["h"] % 1, one["d"]) == (
        int,
        int,
        0.5,
        2 * one["mu"],
    )
    np.testing.assert_array_equal(one["c"], np.eye(2))
    assert prior.unpack(prior.sample(5, 0))["k"].dtype == int
    assert prior.bounds[:2].tolist() == [[-np.inf, np.inf], [0, np.inf]]
    with pytest.raises(ConfigurationError, match="no density"):
        prior(prior.sample(1, 0))


def test_a_likelihood_with_names_orders_the_columns_but_not_the_dependence():
    class Density:
        names = "b", "fixed", "a"

    entries = {"a": norm(), "b": lambda a: st.uniform(a, 1), "fixed": 7}
    prior = as_prior(Prior(entries, constraint=lambda p: p["a"] > 0), Density)
    b, fixed, a = prior.sample(100, 0).T
    assert ((a > 0) & (a < b) & (b < a + 1) & (fixed == 7)).all()


@pytest.mark.parametrize("family", [st.norm, st.uniform, st.expon])
@pytest.mark.parametrize("order", ["abc", "bca", "cba"])
def test_entries_of_one_family_follow_a_likelihoods_order_too(family, order):
    class Density:
        names = tuple(order)

    entries = {name: family(10 * index, index + 1) for index, name in enumerate("abc")}
    prior, expected = as_prior(entries, Density), Prior({name: entries[name] for name in order})
    points = expected.from_normal(normal := normal_points(prior))
    assert prior.from_normal(normal) == pytest.approx(points)
    assert prior(points) == pytest.approx(expected(points))


def test_a_prior_can_be_pickled():
    prior = Prior({"mu": norm(), "x": functools.partial(helper, scale=2), "w": JOINT["dirichlet"]})
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(prior)).sample(3, 0), prior.sample(3, 0)
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (lambda m: norm(m), "'m', which is not an entry"),
        (lambda last: norm(last), "'last', which must come before it"),
        (lambda a: norm(0, a), "invalid parameters.*a=-"),
        (lambda a: st.multivariate_normal(cov=[[1, a / 9], [a / 9, 1 / 9]]), "invalid|returned"),
        (lambda a: norm(a).rvs(), "random draw"),
        (lambda a: (0, a), "must return"),
        (lambda a: None, "must return"),
        (lambda a: norm(np.zeros(1 + (a > 0))), "one shape"),
        (ordered(norm([0, 1]), 2), "one number"),
        (ordered(3.0, 2), "one number"),
        ((0, 1), "uniform.low, high - low"),
        (np.nan, "not valid"),
        ("1.5", "must be"),
        (norm(np.zeros(0)), "must be"),
        (st.vonmises(-1), "not valid"),
        (st.expon(scale=[1, np.inf]), "improper"),
    ],
)
def test_a_bad_entry_is_refused_by_name(entry, message):
    with pytest.raises(ArgumentError, match=rf"prior\['x'\].*({message})"):
        Prior({"a": norm(), "x": entry, "last": norm()})


def test_a_functions_own_error_shows_its_arguments():
    with pytest.raises(ValueError, match=r"(?s)math domain.*prior\['x'\] was called with a=-"):
        Prior({"a": norm(), "x": lambda a: norm(0, math.sqrt(a) + 0 * math.log(a))})


@pytest.mark.parametrize(
    ("constraint", "share"),
    [
        (lambda p: p["v"][0] < p["v"][1], 1 / 2),
        (lambda p: p["v"][0] < p["v"][1] < p["v"][2], 1 / 6),
        (lambda p: p["v"].sum() < 1, 1 / 6),
        (lambda p: np.all(p["v"] < 0.2), 0.008),
        (lambda p: float(p["v"] @ p["v"] < 1), np.pi / 6),
    ],
)
def test_a_constraint_cuts_the_prior_and_normalises_it(constraint, share):
    prior = Prior({"v": st.uniform(np.zeros(3))}, constraint=constraint)
    points = prior.sample(200, 0)
    assert all(constraint({"v": point}) for point in points)
    np.testing.assert_allclose(prior(points), -math.log(share), atol=4 * 0.003)
    assert prior([[0.9, 0.8, 0.1], [2, 3, 4]]).tolist() == [-np.inf] * 2


def test_the_error_of_the_allowed_share_is_its_scatter():
    prior = Prior({"v": norm(np.zeros(8))}, constraint=lambda p: p["v"] @ p["v"] < 4)
    shares = [prior.allowed_share(seed, 0.05) for seed in range(40)]
    scores = [(share.log - st.chi2(8).logcdf(4)) / share.error for share in shares]
    assert abs(np.mean(scores)) < 4 / math.sqrt(40)
    assert abs(np.std(scores) - 1) < 4 / math.sqrt(80)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (lambda p: p["v"] > 0, "np.all"),
        (lambda p: p["v"][0] - 1, "True or False"),
        (lambda p: 0.0 if p["v"][0] > 0 else -np.inf, "True or False"),
        (lambda p: None, "True or False"),
        (lambda p: p["v"][0] > 9, "allows only 0 of"),
        ("v > 0", "callable"),
    ],
)
def test_a_bad_constraint_is_refused(constraint, message):
    with pytest.raises(ArgumentError, match=message):
        Prior({"v": norm([0, 0])}, constraint=constraint).sample(1, 0)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_transform_takes_a_constraint_and_derived_columns(vectorized):
    prior = Prior.from_transform(
        lambda u: np.concatenate([u, u.sum(axis=-1, keepdims=True)], axis=-1),
        2,
        names=["a", "b", "sum"],
        vectorized=vectorized,
        constraint=lambda p: p["sum"] < 1,
    )
    assert prior.sample(50, 0)[:, 2].max() < 1
    share = prior.allowed_share(0, 0.01)
    assert abs(share.log - math.log(0.5)) < 4 * share.error < 0.012


@pytest.mark.parametrize("entry", [1.0, JOINT["dirichlet"], st.poisson(2)])
def test_a_pipeline_names_the_entry_that_has_no_density(entry):
    with pytest.raises(ArgumentError, match=r"no density.*'x' is"):
        sq.make_standard_bayesian_smc(Prior({"a": norm(), "x": entry}), lambda x: x[:, 0])
