from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.stats
from jax.scipy.stats import cauchy, norm

import smcx
from sequince import ArgumentError, ConfigurationError, DensityError
from sequince.steps import MetropolisHastings, RandomWalk


def gaussian(size):
    return (
        lambda key, count: jr.normal(key, (count, size)),
        lambda x: norm.logpdf(x).sum(),
        lambda x: norm.logpdf(1, x, 0.1).sum(),
    )


LOG_Z = scipy.stats.norm.logpdf(1, scale=1.01**0.5)


def agrees(estimates, exact, precision):
    errors = np.array(estimates, float) - exact
    return abs(errors.mean()) < 4 * scipy.stats.sem(errors) < precision


def test_a_cauchy_prior_and_no_second_compilation(compilations):
    def run(seed):
        model = lambda key, n: jr.cauchy(key, (n,)), cauchy.logpdf, lambda x: norm.logpdf(2, x, 0.5)
        return smcx.temper(jr.key(seed), *model, 2000)

    first = run(0)
    compilations.clear()
    results = [first, *map(run, range(1, 20))]
    assert not compilations
    assert agrees([result.marginal_loglik for result in results], -2.640688, 0.05)
    assert agrees([smcx.weighted_mean(result)[0] for result in results], 1.789290, 0.02)
    assert first.temperatures[-1] == 1
    assert first.ess[0] == pytest.approx(1000, rel=1e-2)
    assert first.temperatures.shape == first.ess.shape == first.acceptance_rates.shape


class State(NamedTuple):
    position: jax.Array
    log_density: jax.Array


class Info(NamedTuple):
    acceptance_rate: jax.Array


def start(position, log_density):
    return State(position, log_density(position))


def walk(key, state, log_density, tilt=1):
    step_key, test_key = jr.split(key)
    proposed = start(state.position + 0.2 * jr.normal(step_key, (2,)), log_density)
    chance = jnp.minimum(1, jnp.exp(tilt * (proposed.log_density - state.log_density)))
    accepted = jr.uniform(test_key) < chance
    return jax.tree.map(lambda *both: jnp.where(accepted, *both), proposed, state), Info(chance)


@pytest.mark.parametrize(("steps", "tilt"), [(None, 1), (10, 1), (10, 2)])
@pytest.mark.slow
def test_mutation_callbacks_are_right_only_if_invariant(steps, tilt):
    options = {"mutation_init_fn": start, "mutation_step_fn": lambda *given: walk(*given, tilt)}
    runs = [smcx.temper(s, *gaussian(2), 1000, num_mcmc_steps=steps, **options) for s in range(15)]
    assert agrees([run.marginal_loglik for run in runs], 2 * LOG_Z, 0.2) == (tilt == 1)


def test_an_integer_is_an_exact_number_of_sweeps():
    def count(key, state, log_density):
        return state._replace(log_density=state.log_density + 1), Info(state.log_density + 1)

    options = {"mutation_init_fn": lambda x, _: State(x, 0.0), "mutation_step_fn": count}
    result = smcx.temper(0, *gaussian(2), 1000, num_mcmc_steps=5, **options)
    assert (result.acceptance_rates == 3).all()


@pytest.mark.parametrize(
    "mutation",
    [RandomWalk(covariance=0.05, num_steps=20), "adaptive"],
)
@pytest.mark.slow
def test_a_core_mutation(mutation):
    runs = [smcx.temper(seed, *gaussian(2), 1000, mutation=mutation) for seed in range(10)]
    assert agrees([run.marginal_loglik for run in runs], 2 * LOG_Z, 0.2)


@pytest.mark.slow
def test_a_mutation_that_runs_on_the_host():
    rng = np.random.default_rng(0)
    mutation = MetropolisHastings(
        lambda x, *rest: (x + 0.2 * rng.normal(size=x.shape), 0.0, rest[-1])
    )
    runs = [
        smcx.temper(s, *gaussian(2), 1000, mutation=mutation, num_mcmc_steps=10) for s in range(10)
    ]
    assert agrees([run.marginal_loglik for run in runs], 2 * LOG_Z, 0.3)


@pytest.mark.optimized
@pytest.mark.slow
def test_fifty_dimensions_with_no_tuning():
    runs = [smcx.temper(seed, *gaussian(50), 1000) for seed in range(10)]
    assert agrees([run.marginal_loglik for run in runs], 50 * LOG_Z, 1)


def test_bad_models_are_named():
    initial, prior, likelihood = model = gaussian(2)
    with pytest.raises(ArgumentError, match="together"):
        smcx.temper(0, *model, 1000, mutation_step_fn=walk)
    with pytest.raises(ArgumentError, match="mutation_init_fn must return a state with a position"):
        smcx.temper(0, *model, 1000, mutation_init_fn=lambda x, _: x, mutation_step_fn=walk)
    with pytest.raises(ArgumentError, match="acceptance_rate"):
        smcx.temper(
            0, *model, 1000, mutation_init_fn=start, mutation_step_fn=lambda k, s, _: (s, 1)
        )
    with pytest.raises(ArgumentError, match=r"log_prior_fn.*\(2,\)"):
        smcx.temper(0, initial, norm.logpdf, likelihood, 1000)
    with pytest.raises(DensityError, match="returned nan at"):
        smcx.temper(0, initial, prior, lambda x: jnp.log(x[0]), 1000)
    with pytest.raises(ConfigurationError, match="on the host"):
        jax.jit(lambda key: smcx.temper(key, *model, 1000))(jr.key(0))


@pytest.mark.slow
def test_mutation_states_may_be_dictionaries():
    def exact_draw(key, state, logdensity):
        precision = -jax.hessian(logdensity)(state["position"])[0, 0]
        return {"position": jr.normal(key, (2,)) / precision**0.5}, {"acceptance_rate": 1.0}

    result = smcx.temper(
        0,
        lambda key, count: jr.normal(key, (count, 2)),
        lambda x: -x @ x / 2,
        lambda x: -4 * x @ x,
        4000,
        num_mcmc_steps=1,
        mutation_init_fn=lambda position, logdensity: {"position": position},
        mutation_step_fn=exact_draw,
    )
    variances = np.asarray(smcx.weighted_variance(result))
    assert variances == pytest.approx([1 / 9] * 2, rel=4 * (2 / 4000) ** 0.5)


def test_half_precision_is_refused_by_name():
    def halves(key, count):
        return jr.normal(key, (count, 2), jnp.float16)

    with pytest.raises(ArgumentError, match=r"initial_sampler must return float32 or float64"):
        smcx.temper(jr.key(0), halves, *gaussian(2)[1:], 100)
