"""Wrote the unfinished runs beside this file, when run with commit 61c38c7 (format 2).

At that commit, samplers split keys and drew counts and gammas by JAX's own methods.
"""

import contextlib
import itertools
from pathlib import Path
from unittest import mock

import jax.random as jr
from jax.scipy.stats import norm

import smcx
from smcx.parameters.bank import Bank

SERIES = [2.2, 3.1, 1.9, 2.7]


def model(mean, noise):
    def transition(key, state):
        first, second = jr.split(key)
        return jr.binomial(first, 2, 0.5) + jr.gamma(second, 2.0) / 4

    return (
        lambda key, count: jr.poisson(key, 1.0, (count,)).astype(float),
        transition,
        lambda emission, state: norm.logpdf(emission[0], mean + state, noise),
    )


def pmmh(folder, noise=1.0):
    given = lambda mean: model(mean, noise), norm.logpdf, 1.0, SERIES, 300
    return smcx.pmmh(0, *given, num_particles=16, num_warmup=64, checkpoint=folder)


def smc2(folder, noise=1.0):
    given = lambda mean: model(mean, noise), norm.logpdf, lambda key, n: jr.normal(key, (n,))
    return smcx.smc2(0, *given, SERIES, 100, num_particles=8, checkpoint=folder)


def stop_after(method, count):
    calls, run = itertools.count(), getattr(Bank, method)

    def stopping(bank, rng, *rest):
        if rng is not None and next(calls) == count:
            raise KeyboardInterrupt
        return run(bank, rng, *rest)

    return mock.patch.object(Bank, method, stopping)


if __name__ == "__main__":
    for sampler, *when in (pmmh, "run", 240), (smc2, "advance", 1):
        with stop_after(*when), contextlib.suppress(KeyboardInterrupt):
            sampler(Path(__file__).parent / sampler.__name__)
