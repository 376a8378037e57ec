import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as strategy

from sequince import (
    ArgumentError,
    BatchedLogDensity,
    CheckpointError,
    DensityError,
    MemoryLimitError,
    Prior,
    ReliabilityWarning,
)
from sequince_ns import NestedSamplingSMCResult, sample

BOX = [st.uniform(-10, 20)] * 2


def test_every_way_to_call_it_gives_the_same_run(model):
    options = {"seed": 1, "num_particles": 100}
    expected = sample(model.log_likelihood, BOX, **options)
    cube = Prior.from_transform(lambda u: -10 + 20 * u, 2)
    with ThreadPoolExecutor(3) as pool:
        others = [
            sample(model.log_likelihood, cube, **options),
            sample(model.log_likelihood, dict(zip("ab", BOX, strict=True)), pool=pool, **options),
        ]
    for result in others:
        assert result.summary() == expected.summary()
        assert np.array_equal(result.posterior_samples()[0], expected.posterior_samples()[0])
    assert others[-1].names == ("a", "b")
    batched = sample(BatchedLogDensity.from_vectorized(model.log_likelihood), BOX, **options)
    assert (
        batched.summary() == sample(model.log_likelihood, BOX, vectorized=True, **options).summary()
    )
    assert pickle.loads(pickle.dumps(batched)).table() == batched.table()


def test_calls_are_counted(model):
    sizes = []
    result = sample(
        lambda x: sizes.append(len(x)) or model.log_likelihood(x), BOX, seed=0, vectorized=True
    )
    assert result.num_likelihood_calls == sum(sizes)
    assert min(sizes) > 0


@settings(derandomize=True, deadline=None, database=None, max_examples=10)
@given(
    strategy.integers(1, 4),
    strategy.floats(-30, 30),
    strategy.floats(-3, 3),
    strategy.floats(0.01, 2),
)
def test_conjugate_models_in_any_units(ndim, log10_unit, datum, noise):
    unit = 10**log10_unit
    result = sample(
        lambda x: st.norm.logpdf(datum, x / unit, noise).sum(axis=1),
        [st.norm(0, unit)] * ndim,
        seed=0,
        vectorized=True,
        num_particles=500,
    )
    exact = ndim * st.norm.logpdf(datum, scale=math.hypot(1, noise))
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error


def test_a_posterior_far_out_in_the_priors_tail(assert_near):
    result = sample(
        lambda x: st.norm.logpdf(12, x[:, 0], 0.1), [st.norm()], seed=0, vectorized=True
    )
    assert_near(result, st.norm.logpdf(12, scale=math.hypot(1, 0.1)), 0.3)


@pytest.mark.slow
def test_a_posterior_with_over_700_nats_of_information(assert_near):
    result = sample(
        lambda x: -0.5 * ((x[:, 0] - 40) / 0.1) ** 2, [st.norm()], seed=0, vectorized=True
    )
    assert_near(result, math.log(0.1 / math.hypot(1, 0.1)) - 800 / 1.01, 0.011)


@pytest.mark.parametrize(
    ("prior", "datum"),
    [({"x0": st.poisson(20)}, 90), (Prior.from_transform(scipy.special.ndtri, 1), 9)],
)
def test_a_posterior_beyond_the_priors_last_quantile_is_refused(prior, datum):
    options = {"seed": 0, "vectorized": True, "num_particles": 100}
    with pytest.raises(ArgumentError, match="x0 runs past"):
        sample(lambda x: -10 * (x[:, 0] - datum) ** 2, prior, **options)


@pytest.mark.slow
def test_a_likelihood_of_the_wrong_sign_is_refused_and_does_not_run_for_ever():
    with pytest.raises(ArgumentError, match=r"still rises at mass = -?8\d.*Check the sign"):
        sample(lambda x: x[0] ** 2, {"mass": st.norm(0, 2)}, seed=0)


def test_a_run_that_outgrows_the_memory_stops_with_its_size_and_can_resume(monkeypatch, tmp_path):
    def run():
        options = {"seed": 0, "vectorized": True, "num_particles": 100, "checkpoint": tmp_path}
        return sample(lambda x: -0.5 * (x**2).sum(axis=1) / 1e-18, [st.norm()] * 4, **options)

    with monkeypatch.context() as patch:
        patch.setattr("sequince.arrays.arguments.memory_limit", lambda like: (300_000, ""))
        with pytest.raises(MemoryLimitError, match=r"levels in 4 dimensions needs about"):
            run()
    result = run()
    assert abs(result.log_evidence - 4 * np.log(1e-9)) < 4 * result.log_evidence_error


@pytest.mark.parametrize("likelihood", [lambda p: -p["a"], lambda a, b: -a])
def test_a_likelihood_that_expects_names_is_told_what_it_gets(likelihood):
    with pytest.raises((IndexError, TypeError), match=r"one array, of shape \(2,\)"):
        sample(likelihood, {"a": st.norm(), "b": st.norm()}, seed=0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "prior",
    [[st.uniform(-1, 2)] * 3, Prior.from_transform(lambda u: 2 * u - 1, 3, vectorized=True)],
)
def test_a_posterior_at_an_edge_is_never_evaluated_on_it(assert_near, prior, sign):
    def no_failures(x):
        chance = (1 + sign * x) / 2
        return (200 * np.log(chance) + 0 * np.log(1 - sign * x)).sum(axis=1)

    result = sample(no_failures, prior, seed=0, vectorized=True, num_particles=200)
    assert_near(result, -3 * math.log(201), 0.011)


def test_a_plateau_far_below_the_upper_bound_is_reported():
    def disc(x):
        return np.where((x * x).sum(axis=1) < 25, 0.0, -np.inf)

    options = {"seed": 0, "vectorized": True, "num_particles": 100}
    assert not sample(disc, BOX, log_likelihood_upper_bound=0, **options).warnings
    with pytest.warns(ReliabilityWarning, match="could still be hidden"):
        sample(disc, BOX, log_likelihood_upper_bound=20, **options)


def test_discrete_parameters(assert_near):
    counts = np.arange(200)
    log_terms = st.poisson.logpmf(counts, 20) + st.binom.logpmf(12, counts, 0.3)
    result = sample(
        lambda n: st.binom.logpmf(12, n[:, 0], 0.3), [st.poisson(20)], seed=0, vectorized=True
    )
    assert_near(result, scipy.special.logsumexp(log_terms))


def test_an_upper_bound_finds_a_hidden_spike(assert_near):
    def log_likelihood(x):
        squares = (x * x).sum(axis=1)
        slab, spike = (
            -0.5 * squares / s**2 - 3 * math.log(2 * math.pi * s**2) for s in (0.1, 0.005)
        )
        return np.logaddexp(math.log(0.1) + slab, math.log(0.9) + spike)

    bound = log_likelihood(np.zeros((1, 6)))[0]
    options = {"seed": 0, "vectorized": True, "num_particles": 1000}
    result = sample(
        log_likelihood, [st.uniform(-1, 2)] * 6, log_likelihood_upper_bound=bound, **options
    )
    assert_near(result, -6 * math.log(2), 0.25)
    with pytest.raises(ArgumentError, match="upper_bound"):
        sample(log_likelihood, [st.uniform(-1, 2)] * 6, log_likelihood_upper_bound=0, **options)


def test_a_saved_result_needs_no_prior(model, tmp_path):
    prior = {"$x_1$": BOX[0], "007": BOX[1]}
    result = sample(model.log_likelihood, prior, seed=0, vectorized=True, num_particles=100)
    result.save(tmp_path / "once.h5")
    NestedSamplingSMCResult.load(tmp_path / "once.h5").save(tmp_path / "twice.h5")
    loaded = NestedSamplingSMCResult.load(tmp_path / "twice.h5")
    assert (loaded.names, loaded.summary(), loaded.levels()) == (
        result.names,
        result.summary(),
        result.levels(),
    )
    np.testing.assert_equal(loaded.posterior_samples(), result.posterior_samples())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed"),
        ({"num_particles": 200}, "Keep num_particles"),
        ({"prior": BOX + BOX[:1]}, "number of parameters"),
        ({"prior": [st.uniform(-9, 18)] * 2}, "has changed"),
        ({"log_likelihood": lambda x: -(x * x).sum(axis=1)}, "has changed"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_kept(model, tmp_path, change, message):
    options = {
        "log_likelihood": model.log_likelihood,
        "prior": BOX,
        "seed": 0,
        "num_particles": 100,
    }
    options |= {"vectorized": True, "checkpoint": tmp_path}
    first = sample(**options)
    with pytest.raises(CheckpointError, match=message):
        sample(**options | change)
    assert sample(**options).summary() == first.summary()


def test_a_folder_of_other_files_is_not_a_checkpoint(tmp_path):
    (tmp_path / "thesis.tex").write_text("text")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(CheckpointError, match="not a Sequince checkpoint"):
            sample(pytest.fail, BOX, seed=0, checkpoint=path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": -1}, ArgumentError, "seed"),
        ({"periodic": ["phase"]}, ArgumentError, "periodic"),
        ({"periodic": [2]}, ArgumentError, "periodic"),
        ({"periodic": np.int64(2)}, ArgumentError, "periodic"),
        ({"max_refinement_calls": 999}, ArgumentError, "at least 1000"),
        ({"pool": 4}, ArgumentError, "map"),
        ({"num_particles": 1e11}, MemoryLimitError, "GiB"),
        ({"log_likelihood": lambda x: x}, DensityError, "one number"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sample(**{"log_likelihood": pytest.fail, "prior": BOX, "seed": 0} | options)


def test_a_path_that_cannot_be_made_fails_before_any_call(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot write"):
        sample(pytest.fail, BOX, seed=0, checkpoint=tmp_path / "file" / "run")
