"""`ensemble.temper` beside Eryn's tempering and `sequince_ns`, and against exact answers."""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from scipy import stats

import ensemble
import sequince_ns


class TwoModes:
    """A normalised likelihood in the box ±10. A mode `ratio` times narrower has 0.3 of its mass.

    The centres are at ±3 on every axis, or with a seed, anywhere within ±7 and well apart.
    """

    def __init__(self, ndim, ratio, seed=None):
        self.centres, rng = np.outer([3, -3], np.ones(ndim)), np.random.default_rng(seed)
        while seed is not None:
            self.centres = rng.uniform(-7, 7, (2, ndim))
            if np.linalg.norm(self.centres[0] - self.centres[1]) > 6:
                break
        self.widths, self.prior, self.calls = (0.5 / ratio, 0.5), [stats.uniform(-10, 20)] * ndim, 0
        self.log_peaks = np.log([0.3, 0.7]) - ndim * np.log(
            np.sqrt(2 * np.pi) * np.array(self.widths)
        )
        self.log_evidence = -ndim * np.log(20)

    def terms(self, x):
        modes = zip(self.log_peaks, self.centres, self.widths, strict=True)
        return [peak - ((x - at) ** 2).sum(axis=-1) / (2 * width**2) for peak, at, width in modes]

    def __call__(self, x):
        self.calls += len(x)
        return np.logaddexp(*self.terms(x))

    def is_narrow(self, x):
        return 1.0 * np.greater(*self.terms(x))


def beside_eryn(ndim, ratio, peer_sweeps, seed):
    """For ours and then Eryn: the narrow mode's mass, and its ESS a CPU second and a call.

    Ours pays for its tuning and search. Eryn gets as many rungs and walkers as ours ends with,
    adapts their spacing, and discards its first fifth.
    """
    vars(np).setdefault("in1d", np.isin)  # Eryn 1.2.6 calls this, which NumPy 2.4 dropped.
    from eryn.ensemble import EnsembleSampler
    from eryn.prior import ProbDistContainer, uniform_dist

    def figures(chain, started):
        seconds, inside = time.process_time() - started, target.is_narrow(chain)
        # Eryn's swaps shuffle the walkers, so only the ensemble's mean shows what it remembers.
        shares = inside.mean(axis=1)
        variance = shares.var() * ensemble.autocorrelation_time(shares) / len(shares)
        size = min(inside.var() / variance, inside.size)
        return [inside.mean(), size / seconds, size / target.calls]

    target = TwoModes(ndim, ratio)
    ensemble.temper(target, target.prior, seed=0, vectorized=True, nsweeps=16)
    target.calls, started = 0, time.process_time()
    result = ensemble.temper(target, target.prior, seed=seed, vectorized=True)
    ours = figures(result.positions[result.burn_in :], started)

    np.random.seed(seed)  # noqa: NPY002
    prior = ProbDistContainer({axis: uniform_dist(-10, 10) for axis in range(ndim)})
    shape = len(result.betas), len(result.walker_ids)
    ladder = {"ntemps": shape[0], "Tmax": np.inf}
    peer = EnsembleSampler(shape[1], ndim, target, prior, tempering_kwargs=ladder, vectorize=True)
    target.calls, started = 0, time.process_time()
    peer.run_mcmc(prior.rvs(size=shape), peer_sweeps)
    return ours + figures(peer.get_chain()["model_0"][peer_sweeps // 5 :, 0, :, 0], started)


def accuracy(ndim, ratio, seed):
    """The errors of the mass and of log Z, its error bar, and the calls."""
    target = TwoModes(ndim, ratio, seed)
    result = ensemble.temper(target, target.prior, seed=seed, vectorized=True)
    errors = (
        target.is_narrow(result.samples()).mean() - 0.3,
        result.log_evidence - target.log_evidence,
    )
    return [*errors, result.log_evidence_error, target.calls]


def evidence():
    """log Z and its error, ours and then nested sampling's, for a cycle in US employment.

    The data are the unemployed of Longley's 16 years, with a trend and a sinusoid to explain them.
    """
    table = np.loadtxt(Path(__file__).parents[1] / "longley.csv", delimiter=",")
    counts, years = table[:, 3] / 50, np.arange(len(table))

    def log_likelihood(x):
        level, trend, amplitude, frequency, phase, noise = x.T[..., None]
        mean = level + trend * years + amplitude * np.sin(2 * np.pi * frequency * years + phase)
        return (-0.5 * ((counts - mean) / noise) ** 2 - np.log(noise)).sum(axis=1)

    prior = [stats.norm(50, 50), stats.norm(0, 5), stats.expon(0, 50), stats.uniform(0, 0.5)]
    prior += [stats.uniform(0, 2 * np.pi), stats.loguniform(1, 100)]
    results = [
        sample(log_likelihood, prior, seed=0, vectorized=True)
        for sample in (ensemble.temper, sequince_ns.sample)
    ]
    return [float(x) for each in results for x in (each.log_evidence, each.log_evidence_error)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure, cases = json.loads(sys.argv[1])
    print(json.dumps([globals()[measure](*case) for case in cases]))
