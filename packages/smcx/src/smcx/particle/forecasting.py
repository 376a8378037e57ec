"""Running particles on past the last emission."""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sequince import weights
from sequince.arrays.arguments import require_between, require_count
from sequince.statistics import resamplers
from smcx.data import ArrayLike, as_inputs
from smcx.display import summarized
from smcx.particle.feynman_kac import take
from smcx.particle.gradients import derivative_only
from smcx.particle.models import sample_each
from smcx.particle.plans import Sampler, Shapes
from smcx.particle.posterior import LiuWestPosterior
from smcx.particle.smoothing import ParticleSmootherPosterior, require_run
from smcx.particle.summaries import weighted_mean, weighted_quantile
from smcx.tracing import keys
from smcx.tracing.keys import Seed
from smcx.tracing.precision import with_series
from smcx.tracing.staging import Callback, PyTree, compiled, num_bytes, require_room, row_spec


@summarized
class ParticleForecast(NamedTuple):
    """Equally likely futures. The first axis is the horizon, from one step ahead.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> lower, upper = smcx.particle_forecast(1, run, move, move, 3).observation_interval(0.9)
        >>> lower.shape
        (3,)
    """

    state_means: PyTree
    observation_means: PyTree
    states: PyTree
    """Leaves of shape (num_steps, num_paths, ...). Column j is one path."""
    observations: PyTree
    path_log_weights: Array
    """All equal, shape (num_paths,)."""

    def state_interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of a central interval for each coordinate of the state."""
        return _interval(ParticleSmootherPosterior(self.states, self.path_log_weights), level)

    def observation_interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of a central interval for each coordinate of the emission."""
        return _interval(ParticleSmootherPosterior(self.observations, self.path_log_weights), level)


def particle_forecast(
    key: Seed,
    posterior: PyTree,
    transition_sampler: Sampler,
    emission_sampler: Sampler,
    num_steps: int,
    *,
    inputs: ArrayLike = None,
    num_paths: int | None = None,
) -> ParticleForecast:
    """Draw future states and emissions.

    If `posterior` comes from `liu_west_filter`, `pmmh` or `smc2`, the callbacks take `params` after
    the state, and the forecast includes the parameters' uncertainty.

    Args:
        key: A JAX key, an integer or a NumPy generator.
        posterior: A result whose last particles are the start. It needs no history.
        transition_sampler: `(key, state)` to the next state.
        emission_sampler: `(key, state)` to one emission.
        num_steps: The horizon h.
        inputs: Shape (h, ...). Each callback then takes that time's row last.
        num_paths: By default, one for each particle.

    Returns:
        Equally likely paths in leaves of shape (h, num_paths, ...), their means and intervals.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> smcx.particle_forecast(1, run, move, move, 3).observations.shape
        (3, 500)
    """
    length = require_count("num_steps", num_steps)
    clouds, log_weights = _last_cloud(posterior)
    count = len(log_weights) if num_paths is None else require_count("num_paths", num_paths)

    def run(inputs: Array | None) -> ParticleForecast:
        particle, input_t = row_spec(clouds), row_spec(inputs)
        move = Shapes(count, None, input_t).mover(
            "transition_sampler", transition_sampler, *particle
        )
        emit = keys.stage_sampler("emission_sampler", emission_sampler, *particle, input_t)
        size = length * count * num_bytes((move.output, emit.output))
        given = keys.as_key(key), move, emit, clouds, log_weights, inputs
        require_room(size, f"Drawing {count:,} paths of {length:,} steps", "Ask for fewer.", given)
        return _forecast(*given, count=count, length=length)

    return with_series(run, as_inputs(inputs, length), like=(clouds, log_weights))


def _last_cloud(posterior: PyTree) -> tuple[tuple[PyTree, ...], Array]:
    """The last states and any parameters beside them, and their log weights."""
    if hasattr(posterior, "final_states"):
        states = posterior.final_states
        if hasattr(posterior, "log_likelihoods") and posterior.log_likelihoods.ndim == 2:
            # Those of PMMH have an axis for its chains.
            states = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), states)
        return (states, posterior.particles), posterior.log_weights
    require_run(posterior, with_history=False)
    learned = (posterior.filtered_params,) if isinstance(posterior, LiuWestPosterior) else ()
    history = (posterior.filtered_particles, *learned), posterior.filtered_log_weights
    return jax.tree.map(lambda rows: rows[-1], history)


@compiled("count", "length")
def _forecast(
    key: Array,
    move: Callback,
    emit: Callback,
    clouds: tuple[PyTree, ...],
    log_weights: Array,
    inputs: Array | None,
    *,
    count: int,
    length: int,
) -> ParticleForecast:
    # Given the filter's own seed, the root itself would repeat the filter's noise.
    root = keys.branch(keys.root(key), 0)
    chosen, _ = resamplers.systematic(keys.wrap(keys.derive(root, 0)), jnp.exp(log_weights), count)
    # A filter that failed under jit has NaN weights, and must not yield a plausible forecast.
    first, *params = take(clouds, jnp.where(jnp.isnan(log_weights[0]), -1, chosen), mode="fill")

    def step(states: PyTree, entry: tuple[Array, Array | None]) -> tuple[PyTree, PyTree]:
        words, input_t = keys.derive(root, entry[0]), entry[1]
        states = sample_each(move, keys.branch(words, 0), (states, *params), input_t)
        emissions = sample_each(emit, keys.branch(words, 1), (states, *params), input_t)
        return states, (states, emissions)

    paths = lax.scan(step, first, (jnp.arange(1, length + 1, dtype=jnp.int32), inputs))[1]
    equal = weights.log_normalize(derivative_only(take(log_weights, chosen)))[0]
    means = weighted_mean(ParticleSmootherPosterior(paths, equal))
    return ParticleForecast(means[0], means[1], paths[0], paths[1], equal)


def _interval(paths: ParticleSmootherPosterior, level: float) -> tuple[PyTree, PyTree]:
    tail = (1 - require_between("level", level, 0, 1)) / 2
    ends = weighted_quantile(paths, [tail, 1 - tail])
    before = [slice(None)] * paths.path_log_weights.ndim
    lower, upper = (jax.tree.map(operator.itemgetter((*before, i)), ends) for i in (0, 1))
    return lower, upper
