import math

import numpy as np
import pytest
import scipy.stats as st

import sequince
import sequince_ns
from sequince import ArgumentError, ParticleState, ResultError, SMCResult
from sequince.arrays import backend
from sequince.steps import constraints
from sequince_ns import ThresholdError

THRESHOLDS = [-30.0, -12.0, -5.0, -3.0]
FIXED_KERNEL = {"mutation": "random-walk", "mutation_kwargs": {"covariance": 4.0, "num_steps": 2}}


def test_the_core_offers_the_same_objects():
    assert sequince.make_nested_sampling_smc is sequince_ns.make_nested_sampling_smc
    assert constraints.ShellSelection is sequince_ns.ShellSelection


def test_evidence_posterior_and_error_bar(model):
    results = [model.run(200, seed) for seed in range(50)]
    errors = np.array([result.log_evidence for result in results]) - model.log_evidence
    assert abs(np.exp(errors).mean() - 1) < 4 * st.sem(np.exp(errors)) < 0.12
    assert 0.7 < np.sqrt(np.mean((errors / [r.log_evidence_error for r in results]) ** 2)) < 1.4
    variances = [w @ x[:, 0] ** 2 for x, w in (result.posterior_samples() for result in results)]
    assert abs(np.mean(variances) - 1) < 4 * st.sem(variances) < 0.06
    assert results[0].stop_reason == "evidence_tolerance"


def test_the_error_bar_grows_when_the_kernel_mixes_badly(model):
    options = {"mutation": "random-walk", "mutation_kwargs": {"covariance": 1e-4, "num_steps": 1}}
    results = [model.run(2000, seed, **options) for seed in range(60)]
    scores = [(r.log_evidence - model.log_evidence) / r.log_evidence_error for r in results]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.4
    assert (
        np.mean([r.log_evidence_error for r in results]) > 1.5 * model.run(2000).log_evidence_error
    )


@pytest.mark.slow
def test_fixed_thresholds_and_a_fixed_kernel_are_unbiased_with_ten_particles(model):
    options = {"threshold_schedule": THRESHOLDS, "evidence_tolerance": None, **FIXED_KERNEL}
    errors = (
        np.array([model.run(10, seed, **options).log_evidence for seed in range(1000)])
        - model.log_evidence
    )
    assert abs(np.exp(errors).mean() - 1) < 4 * st.sem(np.exp(errors)) < 0.2
    assert errors.mean() < -0.3


def test_shells_add_up_exactly():
    smc, _, _ = sequince.make_nested_sampling_smc(
        lambda x: np.zeros(len(x)),
        lambda x: np.log(x[:, 0]),
        threshold_schedule=[math.log(2)],
        mutation=None,
    )
    result = smc.run(ParticleState([1, 2, 4, 8]), rng=0)
    first, last = result.as_nested_sampling_result().levels()
    assert (first.num_shell_particles, first.num_survivors, first.survival_fraction) == (2, 2, 0.5)
    assert math.exp(first.log_shell_expectation) == pytest.approx(3 / 4)
    assert math.exp(last.log_shell_expectation) == pytest.approx(6)
    assert math.exp(last.log_evidence) == pytest.approx(15 / 4)
    assert (last.lower_threshold, last.upper_threshold) == (math.log(2), math.inf)
    assert (first.terminal, last.terminal) == (False, True)
    assert last.particles.ravel().tolist() == [4, 4, 8, 8]
    assert result.log_normalizing_constant() == pytest.approx(math.log(0.5))
    assert result.outputs[-1][1:] == (None, None)
    for method in (result.log_evidence, result.posterior_samples):
        with pytest.raises(ResultError, match="NestedSamplingSMCResult"):
            method()


def until_exhausted(log_likelihoods, state, context, /):
    if context.metadata["nested_sampling"]["level"] == 6:
        raise StopIteration
    return float(np.median(log_likelihoods))


@pytest.mark.parametrize(
    ("options", "reason", "num_levels"),
    [
        ({"threshold_schedule": THRESHOLDS}, "schedule_exhausted", 5),
        ({"threshold_schedule": [*THRESHOLDS, math.inf]}, "no_survivors", 5),
        ({"threshold_schedule": [*THRESHOLDS, 0.0]}, "no_survivors", 5),
        ({"threshold_schedule": until_exhausted}, "schedule_exhausted", 7),
        ({"threshold_quantile": 0.75, "min_log_prior_volume": -4}, "min_log_prior_volume", 4),
        ({"threshold_quantile": 0.2, "always_resample": False}, "evidence_tolerance", None),
        ({"log_likelihood_upper_bound": 5.0}, "evidence_tolerance", 24),
    ],
)
def test_schedules_and_stop_reasons(model, assert_near, options, reason, num_levels):
    result = model.run(2000, **options)
    assert_near(result, model.log_evidence)
    assert result.stop_reason == result.summary()["stop_reason"] == reason
    assert num_levels in (None, len(result.levels()))


def test_the_worst_particle_schedule(model, assert_near):
    result = model.run(50, threshold_schedule="worst", evidence_tolerance=0.3)
    assert_near(result, model.log_evidence, 0.4)
    assert st.mode([level.num_shell_particles for level in result.levels()]).mode == 1


def test_the_quantile_is_weighted():
    state = ParticleState([3, 1, 2, 4], np.log([0.6, 0.1, 0.1, 0.2]))
    assert sequince_ns.QuantileThresholdSchedule(0.5)(state.particles[:, 0], state, None) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold_schedule": lambda *_: -20.0}, ThresholdError, "above the last"),
        ({"threshold_schedule": lambda *_: math.nan}, ThresholdError, "nan"),
        ({"threshold_schedule": lambda values, *_: values}, ThresholdError, "one number"),
        ({"threshold_schedule": lambda *_: 1 / 0}, ZeroDivisionError, "division"),
        ({"threshold_schedule": [2, 1]}, ArgumentError, "increasing"),
        ({"threshold_schedule": "best"}, ArgumentError, "worst"),
        ({"threshold_schedule": "worst", "threshold_quantile": 0.5}, ArgumentError, "not both"),
        ({"threshold_quantile": 50}, ArgumentError, "threshold_quantile"),
        ({"evidence_tolerance": -1}, ArgumentError, "evidence_tolerance"),
    ],
)
def test_bad_schedules_are_errors(model, options, error, message):
    with pytest.raises(error, match=message):
        model.run(**options)


def test_bookkeeping_is_replaced_and_never_changed(model):
    seen = []
    model.run(
        threshold_schedule=THRESHOLDS,
        callbacks=[lambda s, c, _: seen.append((s.metadata, c.metadata))],
    )
    books = [context["nested_sampling"] for _, context in seen]
    assert [type(book) for book in books] == [dict] * 5
    assert [book["threshold"] for book in books] == [*THRESHOLDS, math.inf]
    for (state, _), book in zip(seen, books, strict=True):
        assert state["nested_sampling"] == book
        assert state["nested_sampling"] is not book


def test_a_suspended_run_leaves_out_its_live_particles(model):
    suspended, whole = model.run(num_steps=3), model.run()
    assert (suspended.complete, suspended.stop_reason) == (False, None)
    assert suspended.levels() == whole.levels()[:3]
    smc = model.pipeline()
    resumed = smc.run(runtime=smc.resume_from(suspended.smc_result))
    assert resumed.as_nested_sampling_result().summary() == whole.summary()


def stored_numbers(result):
    sizes = []
    backend.map_arrays(lambda array: sizes.append(array.size), result.smc_result.outputs)
    return sum(sizes)


def test_storage_follows_the_shells(model, tmp_path):
    kept, bare, larger = (
        model.run(),
        model.run(store_shell_particles=False),
        model.run(1600, store_shell_particles=False),
    )
    assert bare.summary() == kept.summary()
    assert stored_numbers(bare) < 40 * len(bare.levels())
    assert stored_numbers(larger) < 40 * len(larger.levels())
    assert stored_numbers(kept) - stored_numbers(bare) == 4 * len(kept.posterior_samples()[1])
    with pytest.raises(ResultError, match="store_shell_particles"):
        bare.posterior_samples()
    kept.smc_result.save(tmp_path / "run.h5")
    with pytest.raises(ResultError, match="NestedSamplingSMCResult"):
        SMCResult.load(tmp_path / "run.h5").log_evidence()


def test_other_results_cannot_be_read_as_nested_sampling(model):
    smc, _, _ = sequince.make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    with pytest.raises(ResultError, match="not the result"):
        smc.run(model.state(), rng=0).as_nested_sampling_result()


def test_a_stop_by_another_step_is_reported(model):
    steps = [*model.pipeline().config.steps, sequince.steps.StopIf(lambda s, c: c.step_index == 2)]
    with pytest.warns(sequince.ReliabilityWarning, match="lacks the live particles"):
        result = sequince.SequentialMonteCarlo(steps).run(model.state(), rng=0)
    assert not result.as_nested_sampling_result().complete
