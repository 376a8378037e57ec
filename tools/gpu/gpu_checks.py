"""Checks of results on a device. Each takes CuPy or a stand-in, and whether to be small."""

import contextlib
import itertools
import math
from functools import partial
from unittest import mock

import numpy as np
import problems
from density_examples import EXAMPLES, gaussian
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ensemble
import sequince
from sequince import random, steps, weights
from sequince.arrays import backend
from sequince.kernels import launch
from sequince.kernels.random import below, fill_words, gamma, normal_pair, permute, uniform
from sequince.statistics import resamplers
from sequince.testing import KnownTarget, assert_invariant
from sequince_gpu import batched, fused, to_cuda

DTYPES = np.float32, np.float64
MOVES = {
    "stretch": ensemble.StretchMove(),
    "differential": ensemble.DEMove(),
    "snooker": ensemble.DESnookerMove(),
    "gaussian": ensemble.GaussianReplacementMove(),
    "crank-nicolson": ensemble.CrankNicolsonMove(),
}
MOVES["mixture"] = ensemble.MoveMixture(list(MOVES.values()), [1] * len(MOVES))


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def switched_on(names):
    """Have the core use exactly these fused kernels."""
    return mock.patch.dict(fused.SWITCHED_ON, {n: fused.KERNELS[n] for n in names}, clear=True)


def start(density, positions, move=None, rng=1, periodic=None):
    return ensemble.initialize(
        rng, density, positions, move=move, executor=ensemble.KernelExecutor(), periodic=periodic
    )


def _variates(item, stream, words, column_bits, integers, floats):
    w0, w1, w2 = words[item, 0], words[item, 1], words[item, 2]
    k0, k1 = stream[0], stream[1]
    integers[item, 0] = below(w0, 1_000_003)
    integers[item, 1] = permute(item, np.int64(len(words)), column_bits, k0, k1, k0, k1)
    floats[item, 0] = uniform(w0)
    floats[item, 1], floats[item, 2] = normal_pair(w1, w2)
    floats[item, 3] = gamma(stream, np.uint64(item), 1, 2.5)


def streams(cupy, small):
    """Integers and uniforms equal the CPU's bit for bit, and normals and gammas to rounding."""
    sizes = 1, 131, 20_001 if small else 2**20 + 1
    for generator, size in itertools.product((ensemble.Philox, ensemble.Threefry), sizes):
        results = []
        for xp in np, cupy:
            stream = xp.asarray(generator(2**70 + 5).partition(3).stream())
            words, integers = xp.empty((size, 4), np.uint64), xp.empty((size, 2), np.int64)
            floats = xp.empty((size, 4), np.float64)
            launch(fill_words, size, stream, words)
            launch(_variates, size, stream, words, size.bit_length() // 2, integers, floats)
            results.append([host(a) for a in (words, integers, floats[:, 0], floats[:, 1:])])
        for expected, found in list(zip(*results, strict=True))[:3]:
            assert_array_equal(found, expected)
        assert_allclose(results[1][3], results[0][3], rtol=1e-13)


def seeds(cupy, small):
    """Seeds that share their lower 32 bits give different draws, as `sequince.random` assumes."""

    class Fixed(np.random.SeedSequence):
        def generate_state(self, n_words, dtype=None):
            return np.full(n_words, self.entropy, np.uint64)

    draws = {float(cupy.random.default_rng(Fixed(5 + k * 2**61)).random()) for k in range(4)}
    assert len(draws) == 4


def _divide(item, x, y, out):
    out[0, 0, item], out[0, 1, item] = x[item] // y[item], x[item] % y[item]
    out[1, 0, item], out[1, 1, item] = np.floor_divide(x[item], y[item]), np.mod(x[item], y[item])
    out[2, 0, item], out[2, 1, item] = x[item], x[item]
    out[2, 0, item] //= y[item]
    out[2, 1, item] %= y[item]


def division(cupy, small):
    """`//` and `%` equal NumPy's, also where the rounded quotient is whole and the true one not."""
    sizes = {"f": [0, 0.1, 0.3, 0.7, 1, 2.1, 6, 1e-20, 1e17, np.inf, np.nan], "i": [0, 1, 3, 2**53]}
    for kinds in ("f4", "f4"), ("f8", "f8"), ("f4", "f8"), ("i8", "f8"), ("f8", "i8"), ("i8", "i8"):
        halves = (np.array(sizes[kind[0]], kind) for kind in kinds)
        x, y = (a.ravel() for a in np.meshgrid(*(np.r_[half, -half] for half in halves)))
        out = cupy.empty((3, 2, len(x)), np.result_type(x, y))
        launch(_divide, len(x), cupy.asarray(x), cupy.asarray(y), out)
        with np.errstate(all="ignore"):
            assert_array_equal(host(out), [np.divmod(x, y)] * 3, str(kinds))


def densities(cupy, small):
    """Translated densities have the values that Python gives."""
    for (name, function), dtype in itertools.product(EXAMPLES.items(), DTYPES):
        if small and dtype == np.float32 and name != "gaussian":
            continue
        points = (np.random.default_rng(1).normal(size=(301, 3)) * 1.2).astype(dtype)
        values = batched(function)(cupy.asarray(points))
        assert isinstance(values, cupy.ndarray)
        expected = [function(point.astype(float)) for point in points]
        assert_allclose(
            host(values), expected, rtol=1e-11 if dtype == np.float64 else 2e-7, err_msg=name
        )


def _bounded(x):
    return gaussian(x) if x[0] > -1.5 else -np.inf


def trajectories(cupy, small):
    """Every move follows the CPU's trajectory, through graphs and through plain launches."""
    translated = batched(_bounded)
    launched = sequince.BatchedLogDensity(translated.scalar, translated.batch)
    for (name, move), dtype in itertools.product(MOVES.items(), DTYPES):
        size = 515 if small else 20_001
        initial = np.random.default_rng(2).uniform(-1, 1, (size, 3)).astype(dtype)
        reference = start(translated, initial, move)
        expected = ensemble.sample(reference, 12, thin=3)
        for density in translated, launched:
            state = start(density, cupy.asarray(initial), move)
            chain = ensemble.sample(state, 12, thin=3)
            assert isinstance(chain.positions, cupy.ndarray)
            assert_array_equal(host(chain.accepted), expected.accepted, name)
            assert_array_equal(host(chain.move_indices), expected.move_indices, name)
            tolerance = 1e4 * np.finfo(dtype).eps if dtype == np.float32 else 1e-9
            assert_allclose(host(chain.positions), expected.positions, 0, tolerance, err_msg=name)
            for count in "attempts", "acceptances":
                found, wanted = (ensemble.current_state(s) for s in (state, reference))
                assert_array_equal(host(getattr(found, count)), getattr(wanted, count), name)
    found, expected = (
        ensemble.sample(start(translated, points, periodic={1: (-1, 1)}), 4).positions
        for points in (cupy.asarray(initial.astype(float)), initial.astype(float))
    )
    assert_allclose(host(found), expected, 0, 1e-9, err_msg="periodic")
    state = start(batched(lambda x: np.log(1.5 - x[0])), cupy.asarray(initial))
    with np.testing.assert_raises_regex(sequince.DensityError, "returned nan for walker"):
        ensemble.step(state, 50)


def _weight_cases(rng, size):
    spread = rng.normal(size=size)
    yield spread
    yield 30 * spread - 1e3
    yield np.where((np.arange(size) // 3000) % 2 + (rng.random(size) < 0.5) > 0, -np.inf, spread)
    yield np.where(np.arange(size) == size // 2, 0.0, -np.inf)
    yield np.full(size, -np.inf)


def _check_weights(cupy, log_weights):
    on_device, rounding = cupy.asarray(log_weights), 16 * np.finfo(log_weights.dtype).eps
    with np.errstate(invalid="ignore"):
        wide = log_weights.astype(float)
        expected = *weights.log_normalize(wide), weights.ess(wide)
    found = *fused.log_normalize(on_device), fused.ess(on_device)
    for value, exact in zip(found, expected, strict=True):
        assert (value.dtype, value.shape) == (log_weights.dtype, np.shape(exact))
        assert_allclose(host(value), exact, rounding, rounding)


def _check_resampling(cupy, shares, count):
    on_device = cupy.asarray(shares)
    key = partial(random.key_for_iteration, count, 0, on_device)
    for name in "systematic", "stratified":
        found = host(fused.KERNELS[name](key(), on_device, count)[0])
        expected = host(getattr(resamplers, name)(key(), on_device, count)[0])
        assert (shares[found] > 0).all()
        assert (np.diff(found) >= 0).all()
        # A point within rounding of a boundary can fall on either side of it. A running sum of
        # three million weights is off by about a millionth of the gap between points.
        assert np.count_nonzero(found != expected) <= count // 10**5, name


def _check_unusable_weights(cupy, shares):
    """They count as zero. The plain code is no guide here, since it assumes checked weights."""
    spoiled, zeroed = shares.copy(), shares.copy()
    spoiled[1::5], zeroed[1::5] = np.resize([np.nan, np.inf, -1], len(shares[1::5])), 0
    for name in "systematic", "stratified":
        found, expected = (
            fused.KERNELS[name](random.key_for_iteration(0, 0, given), given, 99)[0]
            for given in map(cupy.asarray, (spoiled, zeroed))
        )
        assert_array_equal(host(found), host(expected), name)


def _check_rows(cupy, rng, shape, dtype):
    new, old = (rng.uniform(-99, 99, shape).astype(dtype) for _ in range(2))
    mask, indices = rng.random(shape[0]) < 0.3, rng.integers(-shape[0], shape[0], shape[0] + 2)
    on_device = [cupy.asarray(array) for array in (mask, new, old)]
    found = fused.take_rows(on_device[1], cupy.asarray(indices, "i4" if new.ndim > 1 else "i8"))
    assert_array_equal(host(found), new[indices], strict=True)
    expected = backend.where_rows(mask, new, old)
    layouts = ([array, array.T.copy().T] for array in on_device[1:])
    for pair in itertools.product(*layouts):
        assert_array_equal(host(fused.where_rows(on_device[0], *pair)), expected, strict=True)


@switched_on(())
def fused_kernels(cupy, small):
    """Each fused kernel agrees with the plain array code, on awkward weights and sizes."""
    rng = np.random.default_rng(3)
    for size, dtype in itertools.product((1, 77, 2048, 9001 if small else 3_000_001), DTYPES):
        for log_weights in _weight_cases(rng, size):
            _check_weights(cupy, log_weights.astype(dtype))
            shares = (3 * weights.normalize(log_weights)).astype(dtype)
            # CuPy flushes float32's subnormal numbers to zero.
            shares[shares < np.finfo(dtype).smallest_normal] = 0
            for count in {size, size // 3 + 5}:
                _check_resampling(cupy, shares, count)
        _check_unusable_weights(cupy, rng.random(size).astype(dtype))
        for bad in np.nan, np.inf:
            _check_weights(cupy, np.append(np.full(size - 1, -np.inf), bad).astype(dtype))
        for shape in (size,), (size, 10):
            _check_rows(cupy, rng, shape, dtype)


def dlpack(cupy, small):
    """CUDA arrays of PyTorch and JAX are shared, not copied, and their results come back alike."""
    import jax
    import torch

    points = np.random.default_rng(4).normal(size=(64, 3)).astype(np.float32)
    tensor, array = (
        torch.asarray(points, device="cuda"),
        jax.device_put(points, jax.devices("gpu")[0]),
    )
    density = batched(gaussian)
    for foreign, address in (tensor, tensor.data_ptr()), (array, array.unsafe_buffer_pointer()):
        assert to_cuda(foreign).data.ptr == address
        values = density(foreign)
        assert type(values) is type(foreign)
        assert_allclose(backend.to_numpy(values), density(points), rtol=1e-6)
        chain, expected = (ensemble.sample(start(density, x), 3) for x in (foreign, points))
        assert_allclose(host(chain.positions), expected.positions, atol=1e-5)


def _translated_density(target):
    unmixing = np.linalg.inv(target.mixing)

    def skewed(x):
        z = unmixing @ x
        return gaussian(2 * np.log1p(z / 2) + 0.5) if np.all(z > -2) else -np.inf

    return batched(skewed if target.skewed else lambda x: gaussian(unmixing @ x))


def ensemble_invariance(cupy, small):
    """Every move keeps Gaussian and skewed targets, in 1, 5 and 20 dimensions and both types."""

    def moved(density, move, dtype, points, seed):
        state = start(density, cupy.asarray(points.astype(dtype)), move, seed)
        sweeps = 1 + points.shape[1] ** 2 // 4  # Enough for every move to shift most walkers.
        return host(ensemble.current_state(ensemble.step(state, sweeps)).positions)

    targets = [KnownTarget(ndim, skewed) for ndim in (1, 5, 20) for skewed in (False, True)]
    for target in [KnownTarget(4, skewed=True)] if small else targets:
        density, cases = _translated_density(target), itertools.product(MOVES.values(), DTYPES)
        for move, dtype in [(MOVES["stretch"], float)] if small else cases:
            assert_invariant(
                partial(moved, density, move, dtype), target, size=100 if small else 400
            )


def mutation_invariance(cupy, small):
    def moved(smc, points, seed):
        state = sequince.ParticleState(cupy.asarray(points))
        return host(smc.run(state, rng=seed, num_steps=1).state.particles)

    target = KnownTarget(5, skewed=True)
    half = lambda x: target.log_density(x) / 2  # noqa: E731
    for mutation in steps.RandomWalk(num_steps=5), steps.AdaptiveMutation(num_steps=3):
        smc = sequince.SequentialMonteCarlo(
            [steps.UseTarget(sequince.Posterior(half, half)), mutation]
        )
        assert_invariant(partial(moved, smc), target)


def _nested(problem, state, seed):
    smc, _, metadata = sequince.make_nested_sampling_smc(problem.log_prior, problem.log_likelihood)
    return smc.run(state, rng=seed, metadata=metadata).as_nested_sampling_result().log_evidence


def _tempered(problem, state, seed):
    scheme = list(resamplers.RESAMPLERS)[seed % 4]
    densities = problem.log_prior, problem.log_likelihood
    smc, _, metadata = sequince.make_standard_bayesian_smc(*densities, resampling=scheme)
    return smc.run(state, rng=seed, metadata=metadata).log_evidence()


def _waste_free(problem, state, seed):
    target = sequince.TemperedPosterior(problem.log_prior, problem.log_likelihood)
    chains = steps.WasteFree(steps.RandomWalk("adapted", num_steps=1), chain_length=20)
    pipeline = [steps.AdaptiveTempering(target), steps.AdaptGaussianProposal(), chains]
    return sequince.SequentialMonteCarlo(pipeline).run(state, rng=seed).log_evidence()


def _evidence(estimate, is_fused, cupy, small):
    """The estimates of known evidences are unbiased."""
    cases = {"Gaussian 2": problems.gaussian(2, cupy)}
    if not small:
        cases["shells 2"] = problems.shells(2, cupy)
    # The waste-free run has only a short random walk, which is too noisy on these.
    if not small and estimate is not _waste_free:
        cases |= {"eggbox": problems.eggbox(cupy), "Gaussian 10": problems.gaussian(10, cupy)}
    for name, problem in cases.items():
        with switched_on(fused.KERNELS) if is_fused else contextlib.nullcontext():
            starts = (problem.draw(seed, 4000 if small else 40_000) for seed in range(12))
            logs = [estimate(problem, sequince.ParticleState(x), i) for i, x in enumerate(starts)]
        ratios = np.exp(np.array(logs) - problem.log_evidence)
        mean, error = ratios.mean(), stats.sem(ratios)
        yield f"{name}, evidence over the exact value: {mean:.4f} ± {error:.4f}"
        assert math.fabs(mean - 1) < 4 * error < 0.4


CHECKS = {
    "streams": streams,
    "seeds": seeds,
    "division": division,
    "densities": densities,
    "trajectories": trajectories,
    "fused": fused_kernels,
    "dlpack": dlpack,
    "ensemble-invariance": ensemble_invariance,
    "mutation-invariance": mutation_invariance,
    "nested-evidence": partial(_evidence, _nested, False),
    "nested-evidence-fused": partial(_evidence, _nested, True),
    "tempered-evidence": partial(_evidence, _tempered, False),
    "waste-free-evidence": partial(_evidence, _waste_free, False),
}
