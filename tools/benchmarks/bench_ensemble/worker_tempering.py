"""`ensemble.temper` beside Eryn's tempering, and its evidence beside that of `sequince_ns`."""

import json
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

import ensemble
import sequince_ns


def indicator_size(chain):
    """The effective size of being in the mode at +3, for a chain of shape (sweep, walker, d)."""
    inside = 1.0 * (chain[..., 0] > 0)
    return inside.size / max(ensemble.autocorrelation_time(inside), 1)


def modes(ndim, ratio, peer_sweeps):
    """For ours and then Eryn: the narrow mode's mass (0.3), and its ESS a CPU second and a call.

    Ours pays for its tuning and search. Eryn gets as many rungs and walkers as ours ends with,
    adapts their spacing, and discards its first fifth.
    """
    vars(np).setdefault("in1d", np.isin)  # Eryn 1.2.6 calls this, which NumPy 2.4 dropped.
    from eryn.ensemble import EnsembleSampler
    from eryn.prior import ProbDistContainer, uniform_dist

    calls = [0]

    def log_likelihood(x):
        calls[0] += len(x)
        narrow = np.log(0.3) + ndim * np.log(ratio) - 2 * ratio**2 * ((x - 3) ** 2).sum(axis=1)
        return np.logaddexp(narrow, np.log(0.7) - 2 * ((x + 3) ** 2).sum(axis=1))

    def figures(chain, started):
        seconds, size = time.process_time() - started, indicator_size(chain)
        return [np.mean(chain[..., 0] > 0), size / seconds, size / calls[0]]

    arguments = log_likelihood, [stats.uniform(-10, 20)] * ndim
    ensemble.temper(*arguments, seed=0, vectorized=True, nsweeps=16)
    calls[0], started = 0, time.process_time()
    result = ensemble.temper(*arguments, seed=0, vectorized=True)
    ours = figures(result.positions[result.burn_in :], started)

    np.random.seed(0)  # noqa: NPY002
    prior = ProbDistContainer({axis: uniform_dist(-10, 10) for axis in range(ndim)})
    shape = len(result.betas), len(result.walker_ids)
    ladder = {"ntemps": shape[0], "Tmax": np.inf}
    peer = EnsembleSampler(
        shape[1], ndim, log_likelihood, prior, tempering_kwargs=ladder, vectorize=True
    )
    calls[0], started = 0, time.process_time()
    peer.run_mcmc(prior.rvs(size=shape), peer_sweeps)
    return ours + figures(peer.get_chain()["model_0"][peer_sweeps // 5 :, 0, :, 0], started)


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
        for sample in (partial(ensemble.temper, nsweeps=2040), sequince_ns.sample)
    ]
    return [float(x) for each in results for x in (each.log_evidence, each.log_evidence_error)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure, cases = json.loads(sys.argv[1])
    print(json.dumps([globals()[measure](*case) for case in cases]))
