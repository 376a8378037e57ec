"""A bootstrap filter on the flu model, and single kinds of draw, in float64."""

import itertools
from typing import Any

import numpy as np
from bench_smcx import flu
from bench_smcx.timing import best_time, serve

DRAWS = {
    "binomial(200, 0.1)": ("binomial", 200, 0.1),
    "binomial(10⁶, 0.1)": ("binomial", 1e6, 0.1),
    "poisson(5)": ("poisson", 5.0),
    "poisson(1000)": ("poisson", 1000.0),
    "gamma(0.5)": ("gamma", 0.5),
    "negative binomial(3, 0.2)": ("negative_binomial", 3, 0.2),
}
LENGTH = 50


def with_pypomp(count: int) -> Any:
    """With its own approximate binomial draws, and the vectorised form that it advises on a CPU."""
    import jax
    import jax.numpy as jnp
    import pandas as pd
    import pypomp

    jax.config.update("jax_enable_x64", True)
    names = ["well", "ill", "bed"]

    def rinit(theta_, key, covars, t0):
        return dict(zip(names, flu.START, strict=True))

    @pypomp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        well, ill, bed = state = [X_[name] for name in names]
        rates = theta_["beta"] * ill, theta_["to_bed"], flu.RECOVERY
        caught, to_bed, gone = (
            pypomp.random.fast_binomial(own, n, jnp.broadcast_to(1 - jnp.exp(-rate * dt), n.shape))
            for own, n, rate in zip(jax.random.split(key, 3), state, rates, strict=True)
        )
        return {"well": well - caught, "ill": ill + caught - to_bed, "bed": bed + to_bed - gone}

    def dmeas(Y_, X_, theta_, covars, t):
        return jax.scipy.stats.poisson.logpmf(Y_["seen"], theta_["reported"] * X_["bed"])

    model = pypomp.Pomp(
        ys=pd.DataFrame({"seen": flu.IN_BED}, index=np.arange(1.0, 15)),
        theta=pypomp.PompParameters(flu.PARAMS),
        statenames=names,
        t0=0.0,
        rinit=rinit,
        rproc=rproc,
        dmeas=dmeas,
        nstep=flu.STEPS,
    )

    def run():
        model.pfilter(count, key=jax.random.key(0))
        return float(np.ravel(model.results_history[-1].logLiks)[0])

    return run


def with_smcx(task: str, count: int) -> Any:
    import jax.numpy as jnp
    import jax.random as jr

    import smcx

    model, series = flu.model(flu.PARAMS), flu.IN_BED
    if task in DRAWS:
        name, *given = DRAWS[task]

        def draw(key, first, *rest):
            if name == "negative_binomial":
                return smcx.negative_binomial(key, first / rest[0] - first, first)
            return getattr(jr, name)(key, first, *rest)

        # The state keeps the compiler from treating the parameters as shared by all particles.
        series, model = (
            np.zeros(LENGTH + 1),
            (
                lambda key, count: jnp.zeros(count),
                lambda key, state: draw(key, *(p + 0 * state for p in given)).astype(float),
                lambda emission, state: 0.0,
            ),
        )
    seeds = itertools.count()
    return lambda: smcx.bootstrap_filter(next(seeds), *model, series, count, store_history=False)[0]


def with_numpy(task: str, count: int) -> Any:
    rng = np.random.default_rng(0)
    if task not in DRAWS:
        return lambda: flu.by_numpy(rng, count)
    name, *given = DRAWS[task]
    # Parameters that differ between neighbours, as a cloud's do, defeat NumPy's cache of one.
    arrays = [np.full(count, p) * (1 + 1e-9 * rng.random(count)) for p in given]
    arrays[0] = arrays[0].astype(int) if name == "binomial" else arrays[0]
    return lambda: [getattr(rng, name)(*arrays) for _ in range(LENGTH)][-1][0]


def measure(library: str, task: str, count: int) -> Any:
    run = with_pypomp(count) if library == "pypomp" else globals()[f"with_{library}"](task, count)
    first, warm, answer = best_time(run)
    return {"first": first, "warm": warm, "answer": float(answer)}


if __name__ == "__main__":
    serve(measure)
