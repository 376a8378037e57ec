"""The measurements of the ensemble suite. Each runs ours and emcee's in one process."""

import json
import multiprocessing
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import cache, partial
from pathlib import Path

import emcee
import numba
import numpy as np
from scipy.linalg import solve_triangular

import ensemble
import sequince_gpu

NDIM = 10


def scalar(x):
    return -0.5 * x.dot(x)


def batched(points):
    return -0.5 * np.einsum("ij,ij->i", points, points)


@numba.njit
def compiled(x):
    total = 0.0
    for axis in range(len(x)):
        total += x[axis] * x[axis]
    return -0.5 * total


class EmceeGaussianReplacement(emcee.moves.RedBlueMove):
    """emcee has no such move, so here it is in vectorised NumPy."""

    def get_proposal(self, walkers, complement, random):
        others = np.concatenate(complement)
        mean, covariance = others.mean(axis=0), np.cov(others.T)
        factor = np.linalg.cholesky((covariance + np.trace(covariance) / NDIM * np.eye(NDIM)) / 2)
        noise = random.randn(*walkers.shape)
        white = solve_triangular(factor, (walkers - mean).T, lower=True, check_finite=False)
        return mean + noise @ factor.T, ((noise**2).sum(axis=1) - (white**2).sum(axis=0)) / 2


DENSITIES = {"batched": batched, "scalar": scalar, "Numba": compiled}
MOVES = {
    "stretch": (ensemble.StretchMove, emcee.moves.StretchMove),
    "DE": (ensemble.DEMove, emcee.moves.DEMove),
    "snooker": (ensemble.DESnookerMove, emcee.moves.DESnookerMove),
    "Gaussian": (ensemble.GaussianReplacementMove, EmceeGaussianReplacement),
}


def normal_start(nwalkers):
    return np.random.default_rng(0).standard_normal((nwalkers, NDIM))


def best_seconds(*works, repeats=3):
    """The shortest time of each function. They take turns, so that drift affects them alike."""
    times = np.empty((repeats, len(works)))
    for repeat, index in np.ndindex(times.shape):
        started = time.perf_counter()
        works[index]()
        times[repeat, index] = time.perf_counter() - started
    return times.min(axis=0).tolist()


def throughput(move, density, nwalkers, updates):
    """Walker updates a second: emcee's, then ours through sample, step and run."""
    ours, theirs = (kind() for kind in MOVES[move])
    function, vectorized, start = DENSITIES[density], density == "batched", normal_start(nwalkers)
    wrapped = ensemble.BatchedLogDensity.from_vectorized(function) if vectorized else function
    state = ensemble.initialize(0, wrapped, start, move=ours)
    peer = emcee.EnsembleSampler(nwalkers, NDIM, function, moves=theirs, vectorize=vectorized)
    peer.run_mcmc(start, 1)
    nsweeps = updates // nwalkers // (4 if density == "scalar" else 1)
    few = max(updates // nwalkers // (250 if move == "snooker" else 50), 2)

    def run_peer():
        last = peer.get_last_sample()
        peer.reset()
        peer.run_mcmc(last, few, skip_initial_state_check=True)

    seconds = best_seconds(
        run_peer,
        lambda: ensemble.sample(state, nsweeps),
        lambda: ensemble.step(state, nsweeps),
        lambda: ensemble.run(wrapped, start, nsweeps, seed=0, move=ours, progress=False),
        repeats=2,
    )
    return (nwalkers * np.array([few, nsweeps, nsweeps, nsweeps]) / seconds).tolist()


@cache
def target(name):
    """A batched density, and a function that draws from it exactly."""
    if name == "banana":

        def bend(x, sign):
            return np.c_[x[:, 0], x[:, 1] + sign * 0.03 * (x[:, 0] ** 2 - 100)]

        return (
            lambda x: batched(bend(x, 1) / [10, 1]),
            lambda rng, size: bend(rng.standard_normal((size, 2)) * [10, 1], -1),
        )
    if name == "Student t":
        return (
            lambda x: -3 * np.log1p(x * x / 5).sum(axis=1),
            lambda rng, size: rng.standard_t(5, (size, NDIM)),
        )
    if name == "Poisson 100":
        return poisson()
    if name == "regression":
        return regression()
    ndim = int(name.removeprefix("Gaussian "))
    factor = np.linalg.cholesky(0.95 ** np.abs(np.subtract.outer(range(ndim), range(ndim))))
    whiten = np.linalg.inv(factor).T
    return (
        lambda x: batched(x @ whiten),
        lambda rng, size: rng.standard_normal((size, ndim)) @ factor.T,
    )


def regression():
    """Five coefficients in units from 1e-3 to 1e6, and the log of the noise, with flat priors."""
    rng = np.random.default_rng(1)
    units = np.array([1, 1e-3, 1e2, 1e4, 1e6])
    design = np.c_[np.ones(100), rng.normal(2, 1, (100, 4))] * units
    data = design @ (1 / units) + rng.standard_normal(100)
    best, (residual,), *_ = np.linalg.lstsq(design / units, data)
    spread = np.linalg.cholesky(np.linalg.inv((design / units).T @ (design / units)))

    def density(x):
        return batched(x[:, :5] @ design.T - data) * np.exp(-2 * x[:, 5]) - 100 * x[:, 5]

    def draw(rng, size):
        sigma = np.sqrt(residual / rng.chisquare(95, (size, 1)))
        noise = rng.standard_normal((size, 5)) @ spread.T
        return np.c_[(best + sigma * noise) / units, np.log(sigma)]

    return density, draw


def poisson():
    """Counts whose log rates have the Gaussian as their prior. Draws are from a Laplace fit."""
    prior, draw_prior = target("Gaussian 100")
    rng = np.random.default_rng(1)
    counts, mode = rng.poisson(np.exp(draw_prior(rng, 1)[0])), np.zeros(100)
    precision = np.linalg.inv(0.95 ** np.abs(np.subtract.outer(range(100), range(100))))
    for _ in range(30):
        covariance = np.linalg.inv(precision + np.diag(np.exp(mode)))
        mode += covariance @ (counts - np.exp(mode) - precision @ mode)
    return (
        lambda x: prior(x) + x @ counts - np.exp(x).sum(axis=1),
        lambda rng, size: rng.multivariate_normal(mode, covariance, size),
    )


def efficiency(name, nwalkers, nsweeps, seed):
    """Effective samples in 1,000 calls, for the worst coordinate: ours, emcee's stretch and DE.

    emcee's own estimator judges all three.
    """
    density, draw = target(name)
    start = draw(np.random.default_rng(seed), nwalkers)
    chains = [ensemble.run(density, start, nsweeps, seed=seed, vectorized=True).positions]
    for move in emcee.moves.StretchMove(), emcee.moves.DEMove():
        peer = emcee.EnsembleSampler(*start.shape, density, moves=move, vectorize=True)
        peer.random_state = np.random.RandomState(seed).get_state()
        peer.run_mcmc(start, nsweeps)
        chains.append(peer.get_chain())
    return [1000 / emcee.autocorr.integrated_time(chain, tol=0).max() for chain in chains]


def arrival(name, nwalkers, offset, nsweeps):
    """Sweeps until the median log density is that of exact draws: the default, then stretch.

    Each is the median of five seeds.
    """
    density, draw = target(name)
    exact = draw(np.random.default_rng(0), 10_000)
    ndim, sweeps = exact.shape[1], np.empty((5, 2))
    for seed, column in np.ndindex(sweeps.shape):
        noise = np.random.default_rng(seed).standard_normal((nwalkers, ndim))
        start = offset * (-1) ** np.arange(ndim) + 1e-6 * noise
        move = ensemble.StretchMove() if column else None
        result = ensemble.run(density, start, nsweeps, seed=seed, vectorized=True, move=move)
        arrived = np.median(result.logdensities, axis=1) > np.median(density(exact))
        sweeps[seed, column] = arrived.argmax() if arrived.any() else np.inf
    return np.median(sweeps, axis=0).tolist()


def saving(nsweeps):
    """Time with a saved chain over time without: ours, then emcee's."""
    start = normal_start(32)
    with tempfile.TemporaryDirectory() as folder:
        paths = (str(Path(folder, str(index))) for index in range(100))
        ours = partial(ensemble.run, scalar, start, nsweeps, seed=0, progress=False)

        def peer(backend):
            emcee.EnsembleSampler(32, NDIM, scalar, backend=backend).run_mcmc(start, 100)

        seconds = best_seconds(
            ours,
            lambda: ours(checkpoint=next(paths)),
            lambda: peer(None),
            lambda: peer(emcee.backends.HDFBackend(next(paths))),
        )
    return seconds[1] / seconds[0], seconds[3] / seconds[2]


DESIGN = np.random.default_rng(0).standard_normal((3000, 8))
OUTCOMES = 1.0 * (np.random.default_rng(1).logistic(DESIGN.sum(axis=1) / 3) > 0)


def logistic(x):
    odds = x @ DESIGN.T
    return np.sum(OUTCOMES * odds - np.log1p(np.exp(odds)), axis=-1)


TIMES = np.linspace(1, 30, 3000)


def wave(x):
    return -0.5 * np.sum((x[0] * np.sin(x[1] * TIMES + x[2]) + TIMES ** (x[3] / 9)) ** 2)


def waves(points):
    height, frequency, phase, slope = points.T[..., None]
    return batched(height * np.sin(frequency * TIMES + phase) + TIMES ** (slope / 9))


def usage(kind, nwalkers, ndim, nsweeps, peer_sweeps):
    """Seconds a sweep with each library's defaults, and our peak megabytes beside the chain."""
    functions = {"batched": batched, "blobs": lambda x: (scalar(x), x[0], x[1]), "scalar": scalar}
    function = (functions | {"translated wave": waves}).get(kind, logistic)
    vectorized = kind not in ("scalar", "blobs")
    translated = {"translated logistic": logistic, "translated wave": wave}
    density = sequince_gpu.batched(translated[kind]) if kind in translated else function
    start = np.random.default_rng(0).standard_normal((nwalkers, ndim))
    options = {"vectorized": vectorized, "blobs": kind == "blobs", "progress": False}
    ours = partial(ensemble.run, density, start, seed=0, **options)

    def peer():
        sampler = emcee.EnsembleSampler(nwalkers, ndim, function, vectorize=vectorized)
        sampler.run_mcmc(start, peer_sweeps)

    ours(1)
    seconds = best_seconds(partial(ours, nsweeps), peer, repeats=2)
    tracemalloc.start()
    result = ours(nsweeps)
    peak = tracemalloc.get_traced_memory()[1] - sum(array.nbytes for array in result)
    tracemalloc.stop()
    return seconds[0] / nsweeps, seconds[1] / peer_sweeps, peak / 1e6


def on_a_pool(vectorized, nsweeps):
    """Seconds a stretch sweep of 32 walkers on two processes: ours, then emcee's point by point."""
    start = normal_start(32)
    density = ensemble.BatchedLogDensity.from_vectorized(batched) if vectorized else scalar
    with multiprocessing.Pool(2) as pool:
        state = ensemble.initialize(0, density, start, executor=ensemble.PoolExecutor(pool))
        peer = emcee.EnsembleSampler(32, NDIM, scalar, pool=pool)
        works = partial(ensemble.step, state, nsweeps), partial(peer.run_mcmc, start, nsweeps)
        return [seconds / nsweeps for seconds in best_seconds(*works)]


def rate_of(work):
    """Effective samples a second, over the coordinates, of the chain that `work` returns."""
    started = time.perf_counter()
    chain, seconds = work(), time.perf_counter() - started
    return chain[..., 0].size / ensemble.autocorrelation_time(chain).mean() / seconds


def same_script(name, nwalkers, nsteps):
    """Effective samples a second from one script with a scalar density: our class, then emcee's."""
    density, draw = target(name)
    start = draw(np.random.default_rng(0), nwalkers)

    def script(library, count):
        np.random.seed(0)  # noqa: NPY002
        sampler = library.EnsembleSampler(*start.shape, lambda x: density(x[None])[0])
        sampler.run_mcmc(start, count)
        return sampler.get_chain()

    script(ensemble, 10)
    return [rate_of(partial(script, library, nsteps)) for library in (ensemble, emcee)]


def per_second(name, nwalkers, nsweeps, rivals):
    """Effective samples a second: ours, then those of `rivals` among stretch, DE and zeus."""
    density, draw = target(name)
    start = draw(np.random.default_rng(0), nwalkers)
    ours = partial(ensemble.run, density, start, seed=0, vectorized=True, thin=10, progress=False)

    def peer(sampler, count):
        sampler.run_mcmc(start, count // 10, thin_by=10, progress=False)
        return sampler.get_chain()

    def slicing():
        import zeus

        return zeus.EnsembleSampler(*start.shape, density, vectorize=True, verbose=False)

    stretch = partial(emcee.EnsembleSampler, *start.shape, density, vectorize=True)
    makers = {
        "stretch": stretch,
        "DE": partial(stretch, moves=emcee.moves.DEMove()),
        "zeus": slicing,
    }
    ours(10)
    peers = [partial(peer, makers[name](), nsweeps // (1 + (name == "zeus"))) for name in rivals]
    return [rate_of(work) for work in (lambda: ours(nsweeps).positions, *peers)]


@numba.njit(nogil=True)
def costly(x):
    total = 0.0
    for term in range(100_000):
        total += np.sin(term * 1e-5 + x[0])
    return compiled(x) + 1e-12 * total


def threads(density):
    """Serial time over threaded time, calibration included."""
    function, nsweeps = {
        "costly, Numba": (costly, 40),
        "costly, Python releasing the GIL": (lambda x: costly(x), 40),
        "cheap, Python": (scalar, 8_000),
        "cheap, Numba": (compiled, 80_000),
    }[density]

    def work(executor):
        state = ensemble.initialize(0, function, normal_start(32), executor=executor)
        return lambda: ensemble.step(state, nsweeps)

    ratios = []
    for _ in range(3):
        executors = ensemble.SerialExecutor(), ensemble.ThreadedExecutor()
        ratios.append(best_seconds(*map(work, executors), repeats=1))
    serial, threaded = np.min(ratios, axis=0)
    return serial / threaded


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure, cases = json.loads(sys.argv[1])
    print(json.dumps([globals()[measure](*case) for case in cases]))
