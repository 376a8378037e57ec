"""Each form of prior, through each sampler, against an exact evidence."""

import math
import multiprocessing

import numpy as np
import pytest
from scipy import integrate, special, stats

import ensemble
import sequince
import sequince_ns
from sequince import ArgumentError, CheckpointError, Prior, ordered, plots

Y, EYE = np.array([1.0, -0.5, 2.0]), np.eye(3)
COV = np.array([[2, 1, 0.5], [1, 1.5, 0.2], [0.5, 0.2, 1]])
SAMPLERS = {"sample": sequince_ns.sample, "temper": ensemble.temper}
slow = pytest.mark.slow


def gaussian(p, y, noise=0.5):
    squares = ((p["x"] - y) ** 2).sum(axis=-1) / noise**2
    return -0.5 * squares - len(y) * math.log(noise * math.sqrt(2 * math.pi))


def marginal(mean, covariance, y=Y):
    return stats.multivariate_normal(mean + 0 * y, covariance + 0.25 * np.eye(len(y))).pdf(y)


def averaged(function, over):
    return integrate.quad(lambda t: over.pdf(t) * function(t), *over.interval(1 - 1e-9))[0]


def counts(p, y):
    return np.log(p["x"]) @ y


def half_plane():
    """x[0] > x[1] has half of the prior, and a share of the posterior that is a normal tail."""
    return 2 * marginal(0, 4 * EYE, Y[::-1]) * stats.norm.sf(0, 2.5 * 4 / 4.25, math.sqrt(2 / 4.25))


WIDE, LEVEL = stats.norm(np.zeros(3), 2), np.ones(3)
HIERARCHY = {
    "mu": stats.norm(0, 2),
    "tau": stats.halfnorm(),
    "x": lambda mu, tau: stats.norm(np.full(3, mu), tau),
}
# The entries, the constraint, the likelihood, its data, and the evidence.
CASES = {
    "array and fixed": (
        {"s": 0.5, "x": stats.norm([0, 1, 2], 2)}, None, gaussian, Y,
        lambda: marginal(np.arange(3), 4 * EYE),
    ),
    "normal": (
        {"x": stats.multivariate_normal(LEVEL, COV)}, None, gaussian, Y, lambda: marginal(1, COV),
    ),
    "student": (
        {"x": stats.multivariate_t(LEVEL, COV, 4)}, None, gaussian, Y,
        lambda: averaged(lambda w: marginal(1, COV / w), stats.gamma(2, scale=0.5)),
    ),
    "dirichlet": (
        {"x": stats.dirichlet([0.5, 2, 3])}, None, counts, np.array([4, 1, 7]),
        lambda: special.poch([0.5, 2, 3], [4, 1, 7]).prod() / special.poch(5.5, 12),
    ),
    "dependent": (
        HIERARCHY, None, gaussian, Y,
        lambda: averaged(lambda tau: marginal(0, 4 + tau**2 * EYE), stats.halfnorm()),
    ),
    "derived": (
        {"z": stats.norm(np.zeros(3)), "x": lambda z: 1 + 2 * z}, None, gaussian, Y,
        lambda: marginal(1, 4 * EYE),
    ),
    "branching": (
        {"k": stats.bernoulli(0.3), "x": lambda k: stats.norm(LEVEL) if k else WIDE}, None,
        gaussian, Y, lambda: 0.3 * marginal(1, EYE) + 0.7 * marginal(0, 4 * EYE),
    ),
    "ordered": (
        {"x": ordered(stats.norm(0, 2), 3)}, None, gaussian, LEVEL,
        lambda: marginal(0, 4 * EYE, LEVEL),
    ),
    "constrained": (
        {"x": WIDE}, lambda p: p["x"][0] < p["x"][1] < p["x"][2], gaussian, LEVEL,
        lambda: marginal(0, 4 * EYE, LEVEL),
    ),
    "cut posterior": (
        {"x": WIDE}, lambda p: p["x"][0] > p["x"][1], gaussian, Y[::-1], half_plane,
    ),
}  # fmt: skip


def run(sampler, case, **options):
    entries, constraint, function, y, _ = CASES[case]
    options = {"seed": 0, "named": True, "args": (y,), "vectorized": True} | options
    prior = options.pop("prior", Prior(entries, constraint=constraint))
    return SAMPLERS[sampler](options.pop("function", function), prior, **options)


def assert_exact(result, case, largest_error):
    error = result.log_evidence_error
    assert abs(result.log_evidence - math.log(CASES[case][4]())) < 4 * error <= 4 * largest_error


@slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("sampler", "error"), [("sample", 0.01), ("temper", 0.03)])
def test_each_form_gives_its_exact_evidence(sampler, error, case):
    result = run(sampler, case)
    assert_exact(result, case, error)
    assert result["x"].shape[1:] == (3,)


@slow
@pytest.mark.parametrize("case", ["normal", "student", "dependent", "ordered", "constrained"])
def test_a_pipeline_takes_each_form_that_has_a_density(case):
    entries, constraint, function, y, exact = CASES[case]
    prior = Prior(entries, constraint=constraint)
    smc, _, metadata = sequince.make_standard_bayesian_smc(
        prior, lambda x: function(prior.unpack(x), y)
    )
    results = [
        smc.run(sequince.ParticleState(prior.sample(1000, seed)), rng=seed, metadata=metadata)
        for seed in range(8)
    ]
    ratios = np.exp([result.log_evidence() for result in results]) / exact()
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.2
    assert results[0]["x"].shape[1:] == (3,)


class Counted:
    """A likelihood that must never see a forbidden point."""

    calls = 0

    def __call__(self, p, y):
        assert (np.diff(p["x"]) > 0).all()
        self.calls += len(p["x"])
        return gaussian(p, y), p["x"].sum(axis=1)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [("sample", {}), ("sample", {"max_calls": 5000}), pytest.param("temper", {}, marks=slow)],
)
def test_forbidden_points_cost_no_calls(sampler, options):
    result = run(sampler, "constrained", function=(counted := Counted()), blobs=True, **options)
    assert result.num_likelihood_calls == counted.calls <= options.get("max_calls", math.inf)
    assert_exact(result, "constrained", 0.05)
    samples = result.as_samples().pooled()
    np.testing.assert_allclose(samples.statistics["blobs"], samples.values.sum(axis=1))


def test_the_shells_are_normalised_too_and_the_share_is_in_the_error_bar():
    prior = Prior({"x": stats.uniform(np.zeros(6))}, constraint=lambda p: p["x"].sum() < 1.5)
    result = sequince_ns.sample(lambda x: 0 * x[:, 0], prior, seed=0, vectorized=True)
    assert result.log_evidence_error >= prior.allowed_share(0, 0.01).error > 0
    assert abs(result.log_evidence) < 4 * result.log_evidence_error < 0.04
    assert abs(result.shell_log_evidence) < 4 * result.shell_log_evidence_error
    assert result.levels()[-1].log_evidence == pytest.approx(result.shell_log_evidence)
    with pytest.raises(sequince.ResultError, match="shells=False"):
        result.to_anesthetic(shells=True)


@slow
@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
@pytest.mark.parametrize("options", [{}, {"max_calls": 20_000}])
def test_a_constrained_run_resumes_to_the_same_bits(tmp_path, options):
    whole = run("sample", "constrained", **options)
    for _ in range(200):
        resumed = run("sample", "constrained", checkpoint=tmp_path, max_seconds=1e-9, **options)
        if resumed.complete:
            break
    assert resumed.summary() == whole.summary() == sequince.load(tmp_path).summary()


@pytest.mark.parametrize("sampler", ["sample", pytest.param("temper", marks=slow)])
def test_a_checkpoint_notices_a_changed_model(sampler, tmp_path):
    entries = {"s": 2.0, "x": lambda s: stats.norm(np.zeros(3), s)}
    prior = Prior(entries, constraint=lambda p: p["x"][0] < 3)
    options = {"checkpoint": tmp_path, "prior": prior, "kwargs": {"noise": 0.5}}
    first = run(sampler, "normal", **options)
    assert run(sampler, "normal", **options).log_evidence == first.log_evidence
    assert sequince.load(tmp_path).log_evidence == first.log_evidence
    for change in (
        {"args": (Y + 0.01,)},
        {"kwargs": {"noise": 0.51}},
        {"prior": Prior(entries | {"s": 2.1}, constraint=lambda p: p["x"][0] < 3)},
        # These differ only where the posterior has no mass.
        {"prior": Prior(entries, constraint=lambda p: p["x"][0] < 3.5)},
        {"prior": entries},
    ):
        with pytest.raises(CheckpointError, match=r"changed|constraint"):
            run(sampler, "normal", **options | change)


@slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_tables_files_exports_and_plots_keep_names_and_shapes(sampler, tmp_path):
    prior = {"n": 3, "x": WIDE, "w": stats.dirichlet([1, 2]), "m": lambda x: np.outer(x[:2], x[:2])}
    run(sampler, "normal", prior=prior).save(tmp_path / "result.h5")
    result = sequince.load(tmp_path / "result.h5")
    np.testing.assert_allclose(result["m"][:, 0, 1], result["x"][:, 0] * result["x[1]"])
    assert result.draws(5).shape == (5, 10)
    assert result.table().splitlines()[1].split() == ["n", "3", "0", "3", "3", "3"]
    shapes = {name: each.shape[2:] for name, each in result.to_arviz().posterior.items()}
    assert shapes == {"n": (), "x": (3,), "w": (2,), "m": (2, 2)}
    assert len(plots.corner(result, only="w").axes) == 4
    assert "m[1,1]" in str(result.summary()) or sampler == "sample"


@slow
def test_a_corner_plot_leaves_out_what_is_fixed():
    figure = plots.corner(run("sample", "array and fixed"), truths=[0.5, *Y])
    assert [panel.get_xlabel() for panel in figure.axes[-3:]] == ["x[0]", "x[1]", "x[2]"]


@slow
def test_a_pool_needs_no_function_of_the_prior():
    options = {"vectorized": False, "max_calls": 3000, "start": {"x": [0.9, 1, 1.1]}}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pooled = run(
            "sample", "constrained", pool=pool, function=lambda p, y: -p["x"] @ p["x"], **options
        )
    alone = run("sample", "constrained", function=lambda p, y: -p["x"] @ p["x"], **options)
    assert pooled.summary() == alone.summary()


@pytest.mark.parametrize("case", CASES)
def test_a_start_is_given_by_entries(case):
    from sequince_ns.search.starts import as_leads

    prior = Prior(CASES[case][0], constraint=CASES[case][1])
    entries = prior.unpack(points := prior.sample(2, 0))
    free = {
        name: entries[name] for name in entries if name != "s" and (case, name) != ("derived", "x")
    }
    np.testing.assert_allclose(prior.from_normal(as_leads(free, prior)), points, atol=1e-5)


def test_periodic_names_an_array_and_passes_over_what_is_fixed():
    prior = {"phase": 0.0, "x": stats.uniform(np.zeros(2), 2 * np.pi), "y": lambda x: x[0]}
    options = {"seed": 0, "named": True, "vectorized": True, "max_calls": 20_000}
    result = sequince_ns.sample(
        lambda p: 5 * np.cos(p["x"]).sum(axis=1), prior, periodic=["phase", "x"], **options
    )
    assert abs(result.log_evidence - 2 * np.log(special.i0(5))) < 4 * result.log_evidence_error
    assert result.as_samples().annotations["periodic"] == [1, 2]
    with pytest.raises(ArgumentError, match="y, which is derived"):
        sequince_ns.sample(lambda p: 0, prior, periodic="y", **options)


MANY = np.random.default_rng(0).normal(1, 0.8, 45)
GROUPS = {"s": 1.0, "mu": stats.norm(0, 2), "x": lambda mu, s: stats.norm(np.full(45, mu), s / 2)}


def slopes(p, y):
    return {"mu": 0 * p["mu"], "x": (y - p["x"]) / 0.25}


@slow
@pytest.mark.parametrize("by_jax", [False, True])
def test_gradients_pass_through_a_dependent_prior(by_jax):
    function = sequince.vectorize_jax(gaussian) if by_jax else gaussian
    options = {"prior": GROUPS, "args": (MANY,), "gradient": None if by_jax else slopes}
    result = run("sample", "normal", function=function, precision=0.03, **options)
    exact = math.log(marginal(0, 4 + np.eye(45) / 4, MANY))
    assert result.search.num_searches == 0
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error < 0.12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": Y}, r"args=\(data,\)"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"start": {"x": [1, 2]}}, r"shape \(2,\) for x"),
        ({"start": {"x": [3, 2, 1]}}, "constraint allows"),
        ({"gradient": slopes, "prior": Prior(GROUPS, constraint=lambda p: p["mu"] > 0)}, "edge"),
        ({"gradient": slopes, "prior": CASES["branching"][0]}, "'k' is discrete"),
        ({"function": sequince.BatchedLogDensity(len, len)}, "Leave out named"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(options, message):
    with pytest.raises(ArgumentError, match=message):
        run("sample", "constrained", **options)


@slow
def test_a_series_density_takes_fixed_and_dependent_entries_in_any_order():
    from smcx import series

    y = np.random.default_rng(0).normal(size=(2, 40))
    density = (series.Level() + series.Noise()).log_likelihood(y[0].cumsum() + y[1])
    prior = {
        "noise_variance": 1.0,
        "level_variance": lambda noise_variance: stats.expon(0, noise_variance),
    }
    result = sequince_ns.sample(density, prior, seed=0, max_calls=5000)
    exact = math.log(averaged(lambda level: math.exp(density([level, 1]) + 70), stats.expon())) - 70
    assert result.names == density.names
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error < 0.1
