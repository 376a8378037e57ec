"""Exports, plots and printing, for the result of each sampler."""

import functools
import io
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy import stats

import ensemble
import sequince
import sequince_ns
from sequince import ArgumentError, ParticleState, Prior, ResultError, Samples, plots
from sequince import make_standard_bayesian_smc as tempering
from sequince.export import to_anesthetic, to_arviz
from sequince_ns import make_nested_sampling_smc as nested

# As a formula, the first name would be a syntax error.
NAMES = ("_cost $x^$", "Rp/Rs")
PRIOR = Prior(dict.fromkeys(NAMES, stats.norm()))
DATA = np.array([1.0, -0.5])
MEAN, SPREAD = 0.8 * DATA, 0.2**0.5
SAMPLERS = ["nested", "combined", "tempering", "ensemble"]


def log_likelihood(x):
    return -2 * ((x - DATA) ** 2).sum(axis=1) - math.log(math.pi / 2)


def run(factory, likelihood=log_likelihood, log_weights=None, num_steps=None, **options):
    smc, _, metadata = factory(PRIOR, likelihood, **options)
    state = ParticleState(PRIOR.sample(2000, rng=0), log_weights)
    return smc.run(state, rng=0, metadata=metadata, num_steps=num_steps)


@functools.cache
def solved(sampler):
    if sampler == "nested":
        return sequince_ns.sample(log_likelihood, PRIOR, seed=0, vectorized=True)
    if sampler == "combined":
        return sequince_ns.combine([solved("nested"), run(nested).as_nested_sampling_result()])
    if sampler == "tempering":
        return run(tempering)
    return ensemble.run(
        lambda x: (PRIOR(x) + log_likelihood(x), 2 * x),
        PRIOR.sample(16, rng=0),
        1000,
        seed=0,
        vectorized=True,
        names=NAMES,
        blobs=True,
    )


def assert_posterior(means, spreads):
    # Every sampler has over 1,000 effective samples.
    assert np.asarray(means) == pytest.approx(MEAN, abs=4 * SPREAD / 1000**0.5)
    assert np.asarray(spreads) == pytest.approx(SPREAD, abs=4 * SPREAD / 2000**0.5)


@pytest.fixture
def pyplot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def lettering(figure):
    """Every text of a figure, once it has been drawn."""
    figure.savefig(io.BytesIO())
    return {text.get_text() for text in figure.findobj(Text)}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_arviz_summarises_the_posterior(sampler):
    data = solved(sampler).to_arviz()
    import arviz

    summary = arviz.summary(data, round_to=6)
    assert list(summary.index) == ["_cost $x^$", "Rp∕Rs"]
    assert_posterior(summary["mean"], summary["sd"])
    points = np.stack([data.posterior[name].values.ravel() for name in summary.index], axis=1)
    if sampler == "ensemble":
        assert data.sample_stats["blobs"].values.reshape(-1, 2) == pytest.approx(2 * points)
    else:
        stored = data.sample_stats["total_log_likelihood"].values[0]
        assert stored == pytest.approx(log_likelihood(points), abs=1e-5)
        known = data.posterior.attrs
        exact = stats.norm.logpdf(DATA, 0, 1.25**0.5).sum()
        assert abs(known["log_evidence"] - exact) < 4 * known["log_evidence_error"]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_result_has_a_table_and_plain_draws(sampler):
    draws = solved(sampler).draws(4000, seed=0)
    assert draws.shape == (4000, 2)
    assert_posterior(draws.mean(axis=0), draws.std(axis=0))
    rows = [line.rsplit(maxsplit=5) for line in solved(sampler).table().splitlines()[1:]]
    assert tuple(row[0] for row in rows) == NAMES
    assert_posterior(*np.array([row[1:3] for row in rows], float).T)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_result_offers_the_same_things_before_and_after_saving(sampler, tmp_path):
    solved(sampler).save(tmp_path / "result.h5")
    for result in solved(sampler), sequince.load(tmp_path / "result.h5"):
        assert isinstance(result, sequince.Result)
        assert (result.names, result.warnings) == (NAMES, ())
        columns = np.array([result[name] for name in NAMES])
        assert_posterior(columns.mean(axis=1), columns.std(axis=1))
        assert not np.array_equal(result.draws(9), result.draws(9))
        seeded = [
            each.draws(9, seed=np.random.default_rng(0)) for each in (result, solved(sampler))
        ]
        assert np.array_equal(*seeded)


def test_arviz_gets_each_walker_as_a_chain_and_burn_in_as_warm_up():
    result = solved("ensemble")
    data = result.to_arviz(names=["a", "b"])
    whole = np.hstack([data.warmup_posterior["b"], data.posterior["b"]])
    assert data.warmup_posterior.sizes["draw"] == result.burn_in > 0
    assert np.array_equal(whole, result.positions[..., 1].T)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_anesthetic_reads_the_file_and_plots_it(sampler, tmp_path, pyplot):
    import anesthetic

    solved(sampler).to_anesthetic().to_csv(tmp_path / "run.csv")
    read = anesthetic.read_chains(str(tmp_path / "run.csv"))
    assert_posterior([read[name].mean() for name in NAMES], [read[name].std() for name in NAMES])
    assert isinstance(read, anesthetic.NestedSamples) == (sampler in ("nested", "combined"))
    axes = read.plot_1d(list(NAMES), kind="hist_1d")
    assert r"_cost \$x^\$" in lettering(axes.iloc[0].figure)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_getdist_has_the_posterior(sampler):
    exported = solved(sampler).to_getdist()
    assert exported.paramNames.list()[:2] == ["_cost_$x^$", "Rp/Rs"]
    assert_posterior(exported.getMeans()[:2], exported.getVars()[:2] ** 0.5)


def test_getdist_has_the_priors_edges_even_from_a_file(tmp_path):
    prior = {"angle": stats.uniform(0, 6), "rate": stats.expon(), "shift": stats.norm()}
    options = {"seed": 0, "vectorized": True, "max_calls": 1000, "periodic": ["angle"]}
    sequince_ns.sample(lambda x: -(x[:, 2] ** 2), prior, **options).save(tmp_path / "run.h5")
    ranges = sequince.load(tmp_path / "run.h5").to_getdist(names=["a", "b", "c"]).ranges
    assert (ranges.lower, ranges.upper, ranges.periodic) == ({"a": 0, "b": 0}, {"a": 6}, {"a"})


SHELLS = {
    "front door": lambda: solved("nested"),
    "mostly zero": lambda: run(
        nested, lambda x: np.where(x[:, 0] > 1, log_likelihood(x), -np.inf)
    ).as_nested_sampling_result(),
    "mostly zero at the front door": lambda: sequince_ns.sample(
        lambda x: np.where(x[:, 0] > 2.5, log_likelihood(x), -np.inf),
        PRIOR,
        seed=0,
        vectorized=True,
    ),
    "weighted": lambda: run(
        nested, log_weights=PRIOR.sample(2000, rng=0)[:, 0]
    ).as_nested_sampling_result(),
    "deep": lambda: sequince_ns.sample(
        lambda x: 1e4 * log_likelihood(x), PRIOR, seed=0, vectorized=True, precision=None
    ),
    "plateaus": lambda: run(
        nested, lambda x: np.floor(log_likelihood(x))
    ).as_nested_sampling_result(),
    "seldom resampled": lambda: run(
        nested, threshold_quantile=0.2, always_resample=False
    ).as_nested_sampling_result(),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SHELLS)
def test_anesthetic_finds_the_shells_own_volumes_and_evidence(case):
    result = SHELLS[case]()
    exported = result.to_anesthetic()
    # The two estimates share their particles, so they differ by less than either errs.
    assert abs(exported.logZ() - result.shell_log_evidence) < result.shell_log_evidence_error
    log_volumes = exported.logX().to_numpy()
    for level in result.levels()[2:]:
        last = np.searchsorted(exported.logL.to_numpy(), level.lower_threshold, "right") - 1
        assert log_volumes[last] == pytest.approx(level.log_prior_volume, abs=0.02)
    assert np.isfinite([exported.D_KL(), exported[NAMES[0]].mean()]).all()


@pytest.mark.slow
def test_the_export_keeps_a_mode_that_the_shells_lost():
    def two_modes(x):
        modes = (stats.norm.logpdf(x, *mode).sum(axis=1) for mode in [(0.3, 0.03), (0.8, 0.003)])
        return np.logaddexp(*modes)

    cube = [stats.uniform()] * 3
    runs = [sequince_ns.sample(two_modes, cube, seed=seed, vectorized=True) for seed in range(4)]
    lost = [run for run in runs if run.to_anesthetic(shells=True)["x0"].mean() < 0.35]
    assert lost
    for run in lost:
        error = 0.25 / run.effective_sample_size**0.5
        assert run.to_anesthetic()["x0"].mean() == pytest.approx(0.55, abs=4 * error)


@pytest.mark.slow
def test_runs_with_no_nested_form_are_refused():
    with pytest.raises(ResultError, match="finished run"):
        run(nested, num_steps=2).as_nested_sampling_result().to_anesthetic()
    assert len(solved("nested").to_anesthetic(shells=False)) == len(solved("nested").posterior[0])


def test_bad_arguments_are_named():
    for export in to_arviz, to_anesthetic:
        with pytest.raises(ArgumentError, match=r"\['chain'\].*names="):
            export(Samples(np.eye(2), ["a", "chain"]))
    for function in to_arviz, plots.corner, plots.traces, plots.diagnostics, plots.bands:
        with pytest.raises(ArgumentError, match="got ndarray"):
            function(np.eye(2))
    with pytest.raises(ArgumentError, match="needs Markov chains"):
        plots.traces(solved("nested"))
    with pytest.raises(ArgumentError, match="only="):
        plots.corner(Samples(np.eye(50)))
    with pytest.raises(ArgumentError, match="lacks"):
        plots.corner({"one": solved("nested"), "other": Samples(np.eye(2))})


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_results_print_on_one_line_and_keep_their_names(sampler):
    result = solved(sampler)
    assert len(repr(result)) < 120
    assert "\n" not in str(result)
    if sampler != "ensemble":
        assert pickle.loads(pickle.dumps(result)).as_samples().names == NAMES


def test_the_corner_plot_shows_the_weighted_posterior_under_its_own_names(pyplot):
    figure = plots.corner({"_$a^$": solved("nested"), "b": solved("ensemble")})
    assert {*NAMES, "_$a^$", "b"} <= lettering(figure)
    for outline in figure.axes[0].patches:
        x, density = outline.get_xy().T
        assert np.trapezoid(x * density, x) == pytest.approx(MEAN[0], abs=4 * SPREAD / 1000**0.5)


@pytest.mark.slow
def test_the_corner_plot_takes_whole_constant_and_far_off_columns(pyplot):
    normal = np.random.default_rng(0).normal(size=(500, 4))
    values = normal * [1, 0, 1e-4, 1e-22] + [1900, 0.5, 2459000.5, 0]
    values[:, 0] = values[:, 0].round()
    assert {"1900", "2459000.5"} <= lettering(plots.corner(Samples(values)))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_diagnostics_draw_every_curve(sampler, pyplot):
    curves = solved(sampler).run_curves()
    figure = plots.diagnostics(solved(sampler))
    assert {curves.x_label, *curves.panels} <= lettering(figure)
    assert len(curves.panels) >= 3
    if sampler == "tempering":
        assert figure.axes[0].lines[0].get_ydata().tolist() == solved(sampler).history(
            "temperature"
        )


@pytest.mark.slow
def test_traces_follow_the_walkers(pyplot):
    result = solved("ensemble")
    figure = plots.traces(result, only=NAMES[::-1])
    assert {*NAMES, "log density", "burn-in"} <= lettering(figure)
    assert np.array_equal(figure.axes[0].lines[3].get_ydata(), result.positions[:, 3, 1])


@pytest.mark.slow
def test_gaussian_and_particle_bands_agree(pyplot):
    import jax.random as jr

    import smcx

    data = pd.Series([1, np.nan, 3], pd.period_range("2000", periods=3, freq="Y", name="$year^$"))
    model = (
        lambda key, count: {"level": jr.normal(key, (count,))},
        lambda key, state: {"level": state["level"] + jr.normal(key)},
        lambda emission, state: -0.5 * (emission[0] - state["level"]) ** 2,
    )
    exact = plots.bands(smcx.kalman_filter(0, 1, 1, 1, 1, 1, data), data=data, names="$a^$")
    found = plots.bands(smcx.bootstrap_filter(0, *model, data, 100_000), data=data)
    assert {"$a^$", "$year^$", "filtered median"} <= lettering(exact)
    assert "level" in lettering(found)
    outer = [f.axes[0].collections[1].get_paths()[0].vertices[:, 1] for f in (exact, found)]
    assert outer[0].min() == pytest.approx(0.5 - 1.96 * 1.5**0.5, abs=1e-3)
    # With an ESS over 20,000, a 2.5% point has a standard error under 0.02 deviations.
    assert outer[1] == pytest.approx(outer[0], abs=4 * 0.02 * 1.5**0.5)
    ahead = smcx.kalman_forecast(smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1.0]), 1, 1, 1, 1, 2)
    paths = smcx.particle_forecast(
        1,
        smcx.bootstrap_filter(0, *model, [1.0], 100_000),
        model[1],
        lambda key, state: state["level"] + jr.normal(key),
        2,
    )
    for forecast in ahead, paths:
        band = plots.bands(forecast).axes[0].collections[1].get_paths()[0].vertices[:, 1]
        assert band.max() == pytest.approx(0.5 + 1.96 * 3.5**0.5, abs=4 * 0.02 * 3.5**0.5)
    with pytest.raises(ArgumentError, match="store_history"):
        plots.bands(smcx.bootstrap_filter(0, *model, data, 10, store_history=False))


@pytest.mark.slow
@pytest.mark.parametrize("label", [pd.to_datetime, list])
def test_bands_draw_shuffled_dates_in_the_filters_order(label, pyplot):
    import smcx

    data = pd.Series([3.0, 1, 2], label(["2000-01-03", "2000-01-01", "2000-01-02"]))
    figure = plots.bands(smcx.kalman_filter(0, 1e6, 1, 1e6, 1, 1, data), data=data)
    points, median = figure.axes[0].lines
    assert points.get_ydata().tolist() == [1, 2, 3]
    assert median.get_ydata() == pytest.approx([1, 2, 3], abs=1e-5)
    assert (np.diff(median.get_xdata()) > np.timedelta64(0, "D")).all()


@pytest.mark.slow
def test_particle_chains_and_smc2_are_exported_and_plotted(pyplot):
    import smcx

    rest = dict.fromkeys(["final_states", "acceptance_rates", "num_particles", "loglik_variance"])
    rest["names"] = ("rho",)
    rho = np.array([[0.1, 0.1, 0.1, 0.2, 0.3], [0.4, 0.5, 0.6, 0.6, 0.6]])
    chains = smcx.PMMHPosterior(params={"rho": rho}, log_likelihoods=-rho, ess={"rho": 4}, **rest)
    assert {"rho", "log likelihood", "chain 1"} <= lettering(plots.traces(chains))
    height, rate, wait = (panel.lines[0].get_ydata() for panel in plots.diagnostics(chains).axes)
    assert height == pytest.approx(-rho.mean(axis=0))
    assert (rate.tolist(), wait.tolist()) == ([0, 0.5, 0.5, 0.5, 0.5], [0, 1, 2, 1, 2])
    assert np.array_equal(chains.to_arviz().posterior["rho"], rho)

    rest |= {"log_evidence_increments": np.array([-1.0, 0, -2]), "ess": np.array([5.0, 5, 3])}
    rest |= {"marginal_loglik": -3.0, "marginal_loglik_variance": 0.01}
    cloud = smcx.SMC2Posterior(params={"rho": rho[0]}, log_weights=np.log(rho[1]), **rest)
    assert cloud.to_anesthetic()["rho"].mean() == pytest.approx(np.average(rho[0], weights=rho[1]))
    assert np.isnan(plots.diagnostics(cloud).axes[0].lines[0].get_ydata()).tolist() == [0, 1, 0]
    assert {"rho", "SMC²"} <= lettering(plots.corner({"PMMH": chains, "SMC²": cloud}))


@pytest.mark.slow
def test_tempering_in_jax_is_exported_and_plotted(pyplot):
    import jax.random as jr

    import smcx

    densities = lambda x: -0.5 * x @ x, lambda x: log_likelihood(x[None])[0]
    result = smcx.temper(0, lambda key, count: jr.normal(key, (count, 2)), *densities, 4000)
    for table in (
        result.to_arviz(names=["a", "b"]).posterior,
        result.to_anesthetic(names=["a", "b"]),
    ):
        assert_posterior(*([getattr(table[n], f)() for n in "ab"] for f in ("mean", "std")))
    assert "temperature" in lettering(plots.diagnostics(result))
