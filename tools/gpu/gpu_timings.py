"""Timings on a device, beside the plain alternatives. Each yields the lines of its report."""

import math
import time
from functools import partial

import numpy as np
import problems
from density_examples import gaussian
from gpu_checks import host, start, switched_on
from harness import verdict

import ensemble
import sequince
from sequince import random, weights
from sequince.arrays import backend
from sequince.statistics import resamplers
from sequince_gpu import batched, fused

_NDIM = 10
_SWITCH_ON_AT = 2
_MOST_SEQUENTIAL_STEPS = 2000


def seconds(cupy, work, repeats):
    """The median of five timings of `repeats` calls, for one call, after three to warm up."""

    def timed(count):
        cupy.cuda.runtime.deviceSynchronize()
        started = time.perf_counter()
        for _ in range(count):
            work()
        cupy.cuda.runtime.deviceSynchronize()
        return (time.perf_counter() - started) / count

    timed(3)
    return float(np.median([timed(repeats) for _ in range(5)]))


def plain_stretch(xp, moving, values, others, draws):
    """The stretch move on one half, as array code. Fixed halves spare it the dealing of groups."""
    size, ndim = moving.shape
    factor = (1 + draws[0]) ** 2 / 2
    companions = others[xp.minimum((draws[1] * size).astype(np.int32), size - 1)]
    proposed = companions + factor[:, None] * (moving - companions)
    new = -0.5 * (proposed * proposed).sum(axis=1)
    accepted = xp.log(draws[2]) < new - values + (ndim - 1) * xp.log(factor)
    return xp.where(accepted[:, None], proposed, moving), xp.where(accepted, new, values)


def plain_sweep(xp, halves, draws):
    first = plain_stretch(xp, *halves[0], halves[1][0], draws[0])
    return first, plain_stretch(xp, *halves[1], first[0], draws[1])


def halves_of(xp, initial):
    return tuple((xp.asarray(x), xp.asarray(-0.5 * (x * x).sum(1))) for x in np.split(initial, 2))


def _cupy_sweeps(cupy, initial, count):
    rng, halves = cupy.random.default_rng(0), halves_of(cupy, initial)

    def run():
        held = halves
        for _ in range(count):
            held = plain_sweep(cupy, held, rng.random((2, 3, len(initial) // 2), np.float32))

    return run


def _jax_sweeps(initial, count, platform):
    import jax

    def sweep(held, key):
        draws = jax.random.uniform(key, (2, 3, len(initial) // 2), np.float32)
        return plain_sweep(jax.numpy, held, draws), None

    # Naming the platform makes a JAX without CUDA an error, and not a slow baseline.
    inputs = halves_of(np, initial), jax.random.split(jax.random.key(0), count)
    inputs = jax.device_put(inputs, jax.devices(platform)[0])
    compiled = jax.jit(partial(jax.lax.scan, sweep))
    return lambda: jax.block_until_ready(compiled(*inputs))


def stretch(cupy, small):
    rng, density = np.random.default_rng(0), batched(gaussian)
    size, count = (64, 2) if small else (2**20, 100)
    initial = rng.standard_normal((size, _NDIM), np.float32)
    state = start(density, cupy.asarray(initial))
    ours = seconds(cupy, partial(ensemble.step, state, count), 1) / count
    yield f"walker updates a second, {size:,} walkers: {verdict(size / ours, 2e9)}"
    few, many = start(density, cupy.asarray(initial[:1024])), 20 * count
    sweep = 1e6 * seconds(cupy, partial(ensemble.step, few, many), 1) / many
    outcome = "meets" if sweep < 50 else "MISSES"
    yield f"microseconds a sweep, 1,024 walkers: {sweep:.3g} ({outcome} 50)"
    peers = {
        "plain CuPy": partial(_cupy_sweeps, cupy, initial, count),
        "jitted JAX": partial(_jax_sweeps, initial, count, "cpu" if small else "gpu"),
    }
    # Each is built in its turn, so that a JAX without CUDA does not cost the other figure.
    for name, build in peers.items():
        yield f"speed over {name}: {verdict(seconds(cupy, build(), 1) / count / ours, 2)}"


def _primitive_cases(cupy, size, dtype, spread):
    """For each primitive, a call, and the bytes of its inputs and outputs, each counted once."""
    rng = cupy.random.default_rng(0)
    log_weights = cupy.asarray(spread * rng.standard_normal(size, dtype))
    shares, word = weights.normalize(log_weights), np.dtype(dtype).itemsize
    new, old = (cupy.asarray(rng.standard_normal((size, _NDIM), dtype)) for _ in range(2))
    mask, key = cupy.asarray(rng.random(size) < 0.3), random.key_for_iteration(0, 0, shares)
    indices = cupy.asarray(resamplers.systematic(key, shares, size)[0])
    # A parent with several offspring need be read only once.
    parents, row = len(np.unique(host(indices))), _NDIM * word
    return {
        "log_normalize": (partial(weights.log_normalize, log_weights), 2 * word * size),
        "ess": (partial(weights.ess, log_weights), word * size),
        "systematic": (partial(resamplers.systematic, key, shares, size), (word + 8) * size),
        "stratified": (partial(resamplers.stratified, key, shares, size), (word + 8) * size),
        "take_rows": (partial(backend.take_rows, new, indices), (row + 8) * size + row * parents),
        "where_rows": (partial(backend.where_rows, mask, new, old), (2 * row + 1) * size),
    }


def primitives(cupy, small):
    size, repeats = (300, 1) if small else (2**24, 10)
    source, target = (cupy.zeros(16 * size, np.float32) for _ in range(2))
    bandwidth = 2 * source.nbytes / seconds(cupy, partial(cupy.copyto, target, source), repeats)
    yield f"copy bandwidth: {bandwidth / 1e9:.4g} GB/s, read and written"
    # A kernel must gain at the headline size, and not lose on few particles or uneven weights.
    trials = [(size, np.float32, 1), (size, np.float64, 1), (size, np.float32, 8), (200, float, 1)]
    deserving = list(fused.KERNELS)
    for trial, (count, dtype, spread) in enumerate(trials):
        yield f"{count:,} particles, {np.dtype(dtype)}, log weights of deviation {spread}:"
        with switched_on(()):
            cases = _primitive_cases(cupy, count, dtype, spread)
        for name, (call, num_bytes) in cases.items():
            with switched_on(()):
                plain = seconds(cupy, call, repeats)
            with switched_on([name]):
                ours = seconds(cupy, call, repeats)
            wanted = _SWITCH_ON_AT if trial < 2 else 1
            share = f", of bandwidth {verdict(num_bytes / ours / bandwidth, 0.5)}" * (trial < 2)
            yield f"  {name}: {1e6 * ours:.0f} µs, gain {verdict(plain / ours, wanted)}{share}"
            if plain / ours < wanted and name in deserving:
                deserving.remove(name)
    if not small:
        yield f"If the checks passed, set in sequince_gpu.fused: MEASURED_FASTER = {(*deserving,)}"


def _nested_run(xp, size):
    problem = problems.gaussian(2, xp)
    smc, _, metadata = sequince.make_nested_sampling_smc(problem.log_prior, problem.log_likelihood)
    state = sequince.ParticleState(problem.draw(0, size))
    started = time.perf_counter()
    result = smc.run(state, rng=0, metadata=metadata)
    elapsed, nested = time.perf_counter() - started, result.as_nested_sampling_result()
    assert math.fabs(nested.log_evidence - problem.log_evidence) < 5 * nested.log_evidence_error
    return elapsed


def nested(cupy, small):
    size, ours = 1000 if small else 10**6, {}
    for label, names in ("as released", fused.MEASURED_FASTER), ("all fused", fused.KERNELS):
        with switched_on(names):
            _nested_run(cupy, size)  # CuPy compiles each operation at its first use.
            ours[label] = _nested_run(cupy, size)
        yield f"{size:,} particles on CuPy, {label}: {ours[label]:.3g} s"
    # The whole size would take NumPy minutes. A tenth fits its caches better, which favours it.
    plain = 10 * _nested_run(np, size // 10)
    for label, elapsed in ours.items():
        ratio = verdict(plain / elapsed, 20)
        yield f"speed over NumPy ({plain:.3g} s, extrapolated from a tenth), {label}: {ratio}"


def kalman(cupy, small):
    """smcx's prefix scan beside its sequential filter, both on JAX's device. It has no target."""
    import jax

    import smcx

    device = jax.devices("cpu" if small else "gpu")[0]
    for length, ndim in [(4, 1)] if small else [(10**3, 4), (10**5, 1), (10**5, 4), (10**4, 16)]:
        rng, unit = np.random.default_rng(0), np.eye(ndim)
        # Gaps keep the sequential filter from settling into its steady-state shortcut.
        series = np.where(rng.random((length, ndim)) < 0.1, np.nan, rng.normal(size=(length, ndim)))
        model = np.zeros(ndim), unit, 0.9 * unit + 0.05 * np.eye(ndim, k=1), unit, unit, unit

        def loglik(readings, parallel, model=model):
            with jax.default_device(device):
                return float(
                    smcx.kalman_filter(*model, readings, parallel=parallel).marginal_loglik
                )

        # A GPU launches several kernels for each sequential step, so a long series takes minutes.
        start = series[: 3 if small else _MOST_SEQUENTIAL_STEPS]
        assert math.isclose(loglik(start, True), loglik(start, False), rel_tol=1e-9)
        scanned = seconds(cupy, partial(loglik, series, True), 1)
        stepped = seconds(cupy, partial(loglik, start, False), 1) * length / len(start)
        yield (
            f"Kalman filter, {length:,} times, d = {ndim}: parallel=True takes {1e3 * scanned:.3g} "
            f"ms, {stepped / scanned:.3g} times the sequential filter's speed"
            + f" (extrapolated from {len(start):,} times)"
            * (len(start) < length)
        )


TIMINGS = {"stretch": stretch, "primitives": primitives, "nested": nested, "kalman": kalman}
