import math

import jax
import numpy as np
import pytest

from sequince import (
    CheckpointWriter,
    ConfigurationError,
    DensityError,
    SMCResult,
    make_nested_sampling_smc,
)
from sequince.jax import compile_functional_iteration
from sequince_ns import ThresholdError

WALK = {"mutation": "random-walk", "mutation_kwargs": {"covariance": 2.0, "num_steps": 3}}
FIXED = {"threshold_schedule": [-20.0, -6.0], **WALK}


def run_compiled(smc, state, **options):
    iteration = jax.jit(smc.functional_iteration)
    return smc.run_functional(
        state, random_state=jax.random.key(0), iteration=iteration, **options
    )[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (FIXED, "schedule_exhausted"),
        pytest.param(
            {"min_log_prior_volume": -3, **WALK}, "min_log_prior_volume", marks=pytest.mark.slow
        ),
        pytest.param({}, "evidence_tolerance", marks=pytest.mark.slow),
    ],
)
def test_all_drivers_give_the_same_answers(model, jnp, tmp_path, options, reason):
    smc, state, key = model.pipeline(**options), model.state(xp=jnp), jax.random.key(1)
    eager = smc.run(state, rng=key).as_nested_sampling_result()
    for iteration in (None, compile_functional_iteration(smc, state, key)):
        result, next_key = smc.run_functional(state, random_state=key, iteration=iteration)
        result.save(tmp_path / "result.h5")
        assert next_key == eager.smc_result.random_state
        assert result.context.metadata["nested_sampling"]["stop_reason"].dtype == jnp.int32
        for version in (result, SMCResult.load(tmp_path / "result.h5")):
            nested = version.as_nested_sampling_result()
            assert nested.stop_reason == reason
            assert nested.num_likelihood_calls == eager.num_likelihood_calls
            assert nested.log_evidence == pytest.approx(eager.log_evidence, rel=1e-6)
            assert nested.log_evidence_error == pytest.approx(eager.log_evidence_error, rel=1e-6)
            for got, expected in zip(
                nested.posterior_samples(), eager.posterior_samples(), strict=True
            ):
                assert np.allclose(got, expected, atol=1e-5)


@pytest.mark.slow
def test_blackjax_with_fixed_thresholds(model, jnp, assert_near):
    smc, _, metadata = make_nested_sampling_smc(
        model.log_prior,
        model.log_likelihood,
        threshold_schedule=[-20.0, -8.0, -3.0],
        evidence_tolerance=None,
        mutation="blackjax",
        mutation_kwargs={"algorithm": "random-walk", "algorithm_kwargs": {"sigma": 1.0}},
        particle_transform=None,
        logging_frequency=0,
    )
    state, key = model.state(2000, xp=jnp), jax.random.key(7)
    compiled = compile_functional_iteration(smc, state, key, metadata=metadata)
    result, _ = smc.run_functional(state, random_state=key, metadata=metadata, iteration=compiled)
    assert_near(result.as_nested_sampling_result(), model.log_evidence)


def test_steps_after_the_terminal_shell_leave_the_carry_alone(model, jnp):
    smc = model.pipeline(threshold_schedule=lambda values, state, context: jnp.inf, **WALK)
    state, context = smc.initialize_functional(model.state(xp=jnp))
    key = jax.random.key(0)
    after, context, next_key, outputs = jax.jit(smc.functional_iteration)(state, context, key)
    assert next_key == key
    np.testing.assert_equal(np.asarray(after.particles), np.asarray(state.particles))
    np.testing.assert_equal(np.asarray(after.log_likelihood), np.asarray(state.log_likelihood))
    assert outputs[0]["shell"]["particles"].shape == state.particles.shape
    assert outputs[0]["shell"]["mask"].all()
    assert set(outputs[2]) == {"executed", "ess", "resampled"}
    assert not any(leaf.any() for leaf in jax.tree.leaves(outputs[1:]))
    assert after.metadata["nested_sampling"] == context.metadata["nested_sampling"]


def test_an_infinite_threshold_is_reported_as_no_survivors(model, jnp):
    smc = model.pipeline(threshold_schedule=[-20.0, math.inf], store_shell_particles=False, **WALK)
    result = run_compiled(smc, model.state(xp=jnp))
    assert result.as_nested_sampling_result().stop_reason == "no_survivors"
    assert all(leaf.ndim == 0 for leaf in jax.tree.leaves(result.outputs))


def test_the_prior_mass_tail_is_a_second_shell_with_a_flag(model, jnp):
    result = run_compiled(model.pipeline(min_log_prior_volume=-1, **WALK), model.state(xp=jnp))
    assert [bool(outputs[0]["tail"]["valid"]) for outputs in result.outputs] == [False, True]
    assert len(result.as_nested_sampling_result().levels()) == 3


@pytest.mark.slow
def test_suspend_and_resume_with_a_new_target(model, jnp, tmp_path):
    state = model.state(xp=jnp)
    expected = run_compiled(model.pipeline(**FIXED), state).as_nested_sampling_result()
    writer = CheckpointWriter(tmp_path)
    suspended = run_compiled(
        model.pipeline(checkpoint_writers=[writer], **FIXED), state, num_steps=1
    )
    assert not suspended.as_nested_sampling_result().complete
    smc, target, _ = make_nested_sampling_smc(model.log_prior, model.log_likelihood, **FIXED)
    runtime = smc.resume_functional_from(tmp_path)
    iteration = compile_functional_iteration(smc, runtime.state, runtime.random_state)
    result, _ = smc.run_functional(runtime=runtime, iteration=iteration)
    assert result.state.cache_owner is target
    assert result.as_nested_sampling_result().summary() == expected.summary()
    assert result.as_nested_sampling_result().levels() == expected.levels()


@pytest.mark.slow
def test_bad_values_are_found_on_the_host(model, jnp):
    state = model.state(xp=jnp)
    best = float(model.log_likelihood(state.particles).max())

    def nan_at_the_peak(x):
        values = model.log_likelihood(x)
        return jnp.where(values > best + 1e-9, jnp.nan, values)

    with pytest.raises(DensityError, match=r"nan at \["):
        run_compiled(make_nested_sampling_smc(model.log_prior, nan_at_the_peak, **WALK)[0], state)
    smc = model.pipeline(threshold_schedule=lambda values, *_: values.min() * jnp.nan, **WALK)
    with pytest.raises(ThresholdError):
        run_compiled(smc, state)
    _, context, _, _ = jax.jit(smc.functional_iteration)(
        *smc.initialize_functional(state), jax.random.key(0)
    )
    with pytest.raises(ThresholdError):
        smc.config.steps[0].validate_functional_state_and_context(state, context)


def test_shapes_and_cache_ownership_are_checked_while_tracing(model, jnp):
    carry = *model.pipeline(**FIXED).initialize_functional(model.state(xp=jnp)), jax.random.key(0)
    with pytest.raises(ConfigurationError, match="another target"):
        jax.jit(model.pipeline(**FIXED).functional_iteration)(*carry)

    def of_one_size_only(x):
        return jnp.resize(model.log_likelihood(x), 400)

    # Initialisation evaluates all 400 particles, and the mutation half of them.
    smc, _, _ = make_nested_sampling_smc(model.log_prior, of_one_size_only, mutation="random-walk")
    with pytest.raises(DensityError, match=r"shape \(400,\) for 200 points"):
        compile_functional_iteration(smc, model.state(xp=jnp), 0)


def test_conditional_resampling_is_refused(model, jnp):
    with pytest.raises(ConfigurationError, match="always_resample"):
        run_compiled(model.pipeline(always_resample=False), model.state(xp=jnp))
