import gc
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import smcx
from smcx.tracing import staging

KEY = jr.key(0)


def loglik(density, move=lambda key, state: state):
    result = smcx.bootstrap_filter(KEY, lambda key, n: jnp.ones(n), move, density, [0.0, 0.0], 4)
    return result.marginal_loglik


def test_new_closures_over_new_arrays_do_not_compile(compilations):
    def run(table):
        return loglik(lambda y, x: jnp.logaddexp(jnp.sum(x * table), -jnp.inf))

    assert run(np.array([1.0, 2])) == pytest.approx(6)
    assert compilations
    compilations.clear()
    assert run(np.array([3.0, 4])) == pytest.approx(14)
    assert not compilations


def test_gaussian_filters_do_not_compile_again(compilations):
    def run(noise):
        linear = smcx.kalman_filter(0, 1, 1, noise, 1, 1, [1, 2])
        unscented = smcx.unscented_kalman_filter(0, 1, lambda x: x, noise, lambda x: x, 1, [1, 2])
        assert unscented.marginal_loglik == pytest.approx(linear.marginal_loglik)

    run(1.0)
    compilations.clear()
    run(2.0)
    assert not compilations


def test_no_result_is_stale():
    settings = {"scale": 1.0, "power": 2, "table": np.zeros(2), "inner": np.zeros(2)}

    def density(emission, state):
        inner = jax.jit(lambda x: x * jnp.sum(settings["inner"]))
        branch = jax.lax.cond(state > 0, lambda: settings["scale"], lambda: 0.0)
        return branch * (state + 1) ** settings["power"] + jnp.sum(settings["table"]) + inner(state)

    assert loglik(density) == pytest.approx(8)
    settings["scale"] = 2.0
    assert loglik(density) == pytest.approx(16)
    settings["power"] = 3
    assert loglik(density) == pytest.approx(32)
    settings["table"][0] = 1
    assert loglik(density) == pytest.approx(34)
    settings["inner"] = np.ones(2)
    assert loglik(density) == pytest.approx(38)


def test_a_changed_float_does_not_compile_even_inside_loops(compilations):
    def run(step):
        def density(emission, state):
            state = jax.lax.fori_loop(0, 2, lambda _, x: x + step, state)
            state = jax.lax.while_loop(lambda x: x < 10 * step, lambda x: x + 4 * step, state)
            return jax.lax.cond(state > 0, lambda: state - step, lambda: 7 * step + state) / step

        return loglik(density)

    assert run(1.0) == pytest.approx(2 * (11 - 1))
    compilations.clear()
    assert run(0.5) == pytest.approx(2 * (6 - 0.5) / 0.5)
    assert not compilations


def test_a_loop_body_that_outlives_the_call_is_not_stale():
    settings = {"step": 1.0, "table": np.zeros(2)}

    def body(index, total):
        return total + settings["step"] + jnp.asarray(settings["table"])[index]

    def density(emission, state):
        return jax.lax.fori_loop(0, 2, body, state)

    assert loglik(density) == pytest.approx(6)
    settings["step"] = 2.0
    assert loglik(density) == pytest.approx(10)
    settings["table"] = np.ones(2)
    assert loglik(density) == pytest.approx(14)


@pytest.mark.slow
def test_executables_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(staging, "_MOST_EXECUTABLES", 8)

    def count_after(sizes):
        for size in sizes:
            smcx.weighted_mean(smcx.ParticleFilterRecord(np.ones(size), np.zeros(size), None, None))
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    before = count_after([1])
    assert count_after(range(2, 32)) < before + 10


def test_filters_run_with_jit_disabled():
    with jax.disable_jit():
        assert loglik(lambda y, x: x) == pytest.approx(2)
        found = smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1, 2, 3]).marginal_loglik
    assert found == pytest.approx(-5.231597971)


def test_a_numpy_generator_or_an_integer_is_a_key():
    def draw(key):
        return smcx.multinomial(key, np.ones(1000), 5).tolist()

    generator = np.random.default_rng(0)
    assert draw(np.random.default_rng(0)) == draw(generator) != draw(generator)
    assert draw(3) == draw(np.int64(3)) != draw(4)


def test_no_custom_derivative_is_stale():
    def slope(claimed):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda primals, tangents: (primals[0], claimed * tangents[0]))
        return jax.grad(lambda a: loglik(lambda y, x: same(a * x)))(1.0)

    assert [slope(1.0), slope(3.0)] == pytest.approx([2, 6])


def test_an_equinox_module_is_a_callback():
    class Growth(eqx.Module):
        rate: jax.Array

        def __call__(self, key, state):
            return self.rate * state

    assert loglik(lambda y, x: x, Growth(jnp.asarray(3.0))) == pytest.approx(4)


def test_an_error_in_a_callback_says_which():
    with pytest.raises(TypeError) as caught:
        loglik(lambda state: 0.0)
    assert any(
        "log_observation_fn(float64 of shape (1,)" in note for note in caught.value.__notes__
    )


@pytest.mark.slow
def test_filters_on_several_devices():
    subprocess.run([sys.executable, Path(__file__).with_name("two_devices.py")], check=True)
