"""Influenza in a boarding school of 763 (British Medical Journal, 4 March 1978).

Pupils pass from susceptible to infected, to bed, and away, by 12 binomial Euler steps a day.
"""

from typing import Any

import numpy as np

IN_BED = np.array([1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4], float)
PARAMS = {"beta": 0.004827, "to_bed": 1.9018, "reported": 0.9126}
START, RECOVERY, STEPS = np.array([762.0, 1, 0]), 512 / 1540, 12


def model(params: Any) -> Any:
    """The bootstrap filter's callbacks, with a plain `jax.random.binomial` for each flow."""
    import jax
    import jax.numpy as jnp
    import jax.random as jr
    from jax.scipy.stats import poisson

    import smcx

    def step(state, key):
        rates = params["beta"] * state[1], params["to_bed"], RECOVERY
        ill, to_bed, gone = (
            jr.binomial(own, count, 1 - jnp.exp(-rate / STEPS))
            for own, count, rate in zip(jr.split(key, 3), state, rates, strict=True)
        )
        return (state[0] - ill, state[1] + ill - to_bed, state[2] + to_bed - gone), None

    def day(key, state):
        return jax.lax.scan(step, state, jr.split(key, STEPS))[0]

    return (
        smcx.start_before(lambda key, count: tuple(jnp.full(count, n) for n in START), day),
        day,
        lambda count, state: poisson.logpmf(count[0], params["reported"] * state[2]),
    )


def by_numpy(rng: Any, count: int) -> float:
    """The log likelihood, from the filter that one would write by hand."""
    from scipy.special import gammaln, xlogy

    well, ill, bed = (np.full(count, n, int) for n in START)
    chances, total = -np.expm1(-np.array([PARAMS["to_bed"], RECOVERY]) / STEPS), 0.0
    for seen in IN_BED:
        for _ in range(STEPS):
            caught = rng.binomial(well, -np.expm1(-PARAMS["beta"] / STEPS * ill))
            to_bed, gone = rng.binomial(ill, chances[0]), rng.binomial(bed, chances[1])
            well, ill, bed = well - caught, ill + caught - to_bed, bed + to_bed - gone
        mean = PARAMS["reported"] * bed
        scores = xlogy(seen, mean) - mean - gammaln(seen + 1)
        running = np.exp(scores - scores.max()).cumsum()
        total += scores.max() + np.log(running[-1] / count)
        chosen = running.searchsorted((rng.random() + np.arange(count)) * running[-1] / count)
        well, ill, bed = well[chosen], ill[chosen], bed[chosen]
    return total


def log_prior(params: Any) -> Any:
    """Uniform, and many times wider than the posterior."""
    from jax.scipy.stats import uniform

    tops = {"beta": 0.02, "to_bed": 6.0, "reported": 1.0}
    return sum(uniform.logpdf(params[name], 0, top) for name, top in tops.items())
