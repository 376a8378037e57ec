"""The streams saved beside this file. Release 6ee33d5 wrote them by running it."""

from pathlib import Path

import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.scipy.stats import norm

import smcx

SERIES = np.array([np.nan, 0.3, 1.1, np.nan, 0.8, 1.9, 1.2, 0.4])
COUNT = 200


def initial(key, count):
    return {"level": jr.normal(key, (count,))}


def move(key, state, *_):
    return {"level": state["level"] + jr.normal(key)}


def log_move(state, previous):
    return norm.logpdf(state["level"], previous["level"])


def log_emission(emission, state, *_):
    return norm.logpdf(emission[0], state["level"])


def log_ahead(emission, state, *_):
    return norm.logpdf(emission[0], state["level"], 2.0)


def first_record(time, emission, key):
    return next_record(jnp.zeros(COUNT), time, emission, key)


def next_record(levels, time, emission, key):
    move_key, resample_key = jr.split(key)
    levels = levels + jr.normal(move_key, (COUNT,))
    scores = jnp.nan_to_num(norm.logpdf(emission[0], levels))
    log_weights, total = smcx.log_normalize(scores)
    record = smcx.ParticleFilterRecord(
        levels, log_weights, jnp.arange(COUNT), total - np.log(COUNT)
    )
    return levels[smcx.systematic(resample_key, jnp.exp(log_weights), COUNT)], record


def same(state):
    return state


def guided():
    def log_proposal(emission, state, previous):
        return log_move(state, previous)

    return smcx.guided_stream(0, initial, move, log_proposal, log_move, log_emission, COUNT)


# Each is a random walk from N(0, 1), with unit noises: how to make it, its dtype, its saved steps.
STREAMS = {
    "unfed": (lambda: smcx.kalman_stream(0, 1, 1, 1, 1, 1), float, 0),
    "kalman": (lambda: smcx.kalman_stream(0, 1, 1, 1, 1, 1), float, 5),
    "diffuse": (lambda: smcx.kalman_stream(0, 1, 1, 1, 1, 1, diffuse=True), np.float32, 1),
    "extended": (
        lambda: smcx.extended_kalman_stream(0, 1, same, jnp.ones_like, 1, same, jnp.ones_like, 1),
        float,
        8,
    ),
    "unscented": (lambda: smcx.unscented_kalman_stream(0, 1, same, 1, same, 1), float, 5),
    "bootstrap": (lambda: smcx.bootstrap_stream(0, initial, move, log_emission, COUNT), float, 5),
    "auxiliary": (
        lambda: smcx.auxiliary_stream(0, initial, move, log_emission, log_ahead, COUNT),
        np.float32,
        5,
    ),
    "guided": (guided, float, 1),
    "liu_west": (
        lambda: smcx.liu_west_stream(
            0, initial, move, log_emission, log_ahead, lambda k, n: jr.normal(k, (n, 1)), COUNT
        ),
        float,
        5,
    ),
    "custom": (lambda: smcx.particle_stream(0, first_record, next_record), float, 5),
}

if __name__ == "__main__":
    for name, (make, dtype, num_steps) in STREAMS.items():
        stream = make()
        if num_steps:
            stream.extend(SERIES[:num_steps].astype(dtype))
        stream.save(Path(__file__).parent / name)
