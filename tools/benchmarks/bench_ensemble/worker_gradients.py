"""`ensemble.run` on a JAX density, beside BlackJAX's NUTS with its window adaptation."""

import json
import sys
import time
import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import ensemble
from sequince import vectorize_jax

WARM_UP, DRAWS = 1000, 1000


def target(name, ndim):
    rng = np.random.default_rng(0)
    factor = np.linalg.cholesky(0.95 ** np.abs(np.subtract.outer(range(ndim), range(ndim))))
    whiten = np.linalg.inv(factor)
    if name == "Gaussian":
        return lambda x: -0.5 * jnp.sum((whiten @ x) ** 2)
    if name == "Poisson":
        counts = rng.poisson(np.exp(factor @ rng.standard_normal(ndim)))
        return lambda x: jnp.sum(counts * x - jnp.exp(x) - 0.5 * (whiten @ x) ** 2)
    design = rng.standard_normal((500, ndim)) @ factor.T
    signs = np.sign(rng.logistic(design @ rng.normal(0, 0.2, ndim)))
    return lambda x: jnp.sum(jax.nn.log_sigmoid(signs * (design @ x))) - 0.5 * x @ x


def timed(function, *arguments):
    started = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - started


def nuts(density, start):
    """The seconds of warm-up, and effective samples a second after it. Compiling is left out."""

    def warm_up(key):
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            density,
            is_mass_matrix_diagonal=False,
            adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        )
        return tuple(adaptation.run(key, start, WARM_UP)[0])

    def sample(state, parameters, keys):
        def step(state, key):
            state, _ = blackjax.nuts(density, **parameters).step(key, state)
            return state, state.position

        return jax.lax.scan(step, state, keys)[1]

    key, keys = jax.random.key(0), jax.random.split(jax.random.key(1), DRAWS)
    adapted, warming = timed(jax.jit(warm_up).lower(key).compile(), key)
    chain, seconds = timed(jax.jit(sample).lower(*adapted, keys).compile(), *adapted, keys)
    return warming, DRAWS / ensemble.autocorrelation_time(np.array(chain)[:, None]).mean() / seconds


def per_second(name, ndim, nsweeps):
    """Our effective samples and seconds; NUTS's seconds for as many; and its warm-up's part."""
    density = target(name, ndim)
    start = np.random.default_rng(1).normal(0, 0.1, (2 * ndim, ndim))
    batched = vectorize_jax(density)
    ensemble.run(batched, start, 10, seed=0)
    started = time.perf_counter()
    result = ensemble.run(batched, start, nsweeps, seed=0, progress=False)
    seconds, size = time.perf_counter() - started, result.effective_sample_size.mean()
    warming, rate = nuts(density, start[0])
    return size, seconds, warming + size / rate, warming


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    print(json.dumps([per_second(*case) for case in json.loads(sys.argv[1])]))
