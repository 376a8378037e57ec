"""Run by `test_compiling`, since a process cannot change its number of devices."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from numpy.testing import assert_allclose

import smcx

jax.config.update("jax_num_cpu_devices", 2)
MESH, SPLIT = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("runs",)), jax.P("runs")
SERIES, RATES = np.float32([[1, 2, np.nan, 3], [0, -1, 1, 2]]), np.float32([0.5, 0.9])


def kalman(rate, noise, series):
    return smcx.kalman_smoother(0, 1, rate, noise, 1, 1, series).marginal_loglik


def unscented(rate, noise, series):
    return smcx.unscented_kalman_filter(0, 1, lambda x: rate * x, noise, jnp.sin, 1, series)[0]


def particles(rate, noise, series):
    def log_move(state, previous):
        return -0.5 * ((state - rate * previous) / noise) ** 2

    model = (
        lambda key, count: jr.normal(key, (count,)),
        lambda key, state: rate * state + noise * jr.normal(key),
        lambda emission, state: jnp.logaddexp(-0.5 * (emission[0] - state) ** 2, -9 * rate),
    )
    run = smcx.bootstrap_filter(0, *model, series, 20)
    return run.marginal_loglik + smcx.weighted_mean(smcx.backward_smoother(1, run, log_move))[0]


def sharded(array, mesh=MESH):
    return jax.device_put(array, jax.NamedSharding(mesh, SPLIT))


for function in (kalman, unscented, particles):
    batched, given = jax.vmap(function, (0, None, 0)), (RATES, np.float32(0.8), SERIES)
    mapped = jax.shard_map(batched, mesh=MESH, in_specs=(SPLIT, jax.P(), SPLIT), out_specs=SPLIT)
    expected = batched(*given)
    assert np.isfinite(expected).all()
    assert_allclose(jax.pmap(function, in_axes=(0, None, 0))(*given), expected, rtol=1e-4)
    for mesh in (MESH, jax.make_mesh((2,), ("runs",), (jax.sharding.AxisType.Explicit,))):
        found = batched(sharded(RATES, mesh), given[1], sharded(SERIES, mesh))
        assert_allclose(found, expected, rtol=1e-4)
    assert_allclose(mapped(*given), expected, rtol=1e-4)
    if function is not unscented:
        ours, theirs = (
            jax.jit(jax.grad(lambda *given, run=run: run(*given).sum(), (0, 1)))(*given)
            for run in (mapped, batched)
        )
        assert_allclose(np.append(*ours), np.append(*theirs), rtol=1e-3)

assert_allclose(kalman(1, 1, sharded(np.float32([1, 2, 3, np.nan]))), -5.231598, rtol=1e-6)
