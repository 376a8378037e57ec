"""Wrote the files beside it, under the release whose format version is 1."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
from scipy import stats

import sequince
from sequince import steps

PRIOR = sequince.Prior({"mean": stats.norm()})
DATA = np.array([0.3, 1.2, -0.4, 0.9, 1.5, 0.7])


def terms(x, rows):
    return stats.norm.logpdf(rows, x)


def log_likelihood(x):
    return terms(x, DATA).sum(axis=1)


@dataclasses.dataclass(frozen=True)
class _Idle(steps.SMCStep):
    label: str = "_idle"

    def __call__(self, state, context, key):
        return state, context, key, None


def _rest(state, context, key):
    return state, context, key, None


def tempering(**options):
    return sequince.make_standard_bayesian_smc(
        PRIOR, log_likelihood, target_ess_ratio=0.9, **options
    )[0]


def assembled(idle=_Idle, **options):
    return sequince.SequentialMonteCarlo(
        [
            steps.DataTempering(sequince.SequentialPosterior(PRIOR, terms, DATA), 2),
            steps.AdaptGaussianProposal(),
            steps.WasteFree(steps.RandomWalk("adapted", num_steps=1), chain_length=10),
            steps.Every(2, idle()),
            _rest,
        ],
        **options,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    state = sequince.ParticleState(PRIOR.sample(200, rng=0))
    for build in (tempering, assembled):
        writer = sequince.CheckpointWriter(folder / build.__name__)
        result = build(checkpoint_writers=[writer]).run(state, rng=0, num_steps=1)
        result.save(folder / f"{build.__name__}-suspended.h5")
    tempering().run(state, rng=0).save(folder / "tempering-finished.h5")
