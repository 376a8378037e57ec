"""Running a model forward without data: a whole series, or the step before the first emission."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from sequince.arrays.arguments import require_callable, require_count
from sequince.arrays.xla.counts import fast_counts
from smcx.data import ArrayLike, as_inputs
from smcx.tracing import keys
from smcx.tracing.keys import Seed
from smcx.tracing.precision import with_series
from smcx.tracing.returns import cloud_of, matching
from smcx.tracing.staging import Callback, PyTree, compiled, num_bytes, require_room, row_spec


def simulate(
    key: Seed,
    initial_sampler: Callable[..., PyTree],
    transition_sampler: Callable[..., PyTree],
    emission_sampler: Callable[..., PyTree],
    num_timesteps: int,
    *,
    inputs: ArrayLike = None,
) -> tuple[PyTree, PyTree]:
    """Draw a series from a model, with the callbacks that `bootstrap_filter` takes.

    Args:
        key: A JAX key, an integer or a NumPy generator.
        initial_sampler: `(key, count)` to that many first states.
        transition_sampler: `(key, state)` to the next state.
        emission_sampler: `(key, state)` to one emission.
        num_timesteps: T.
        inputs: Shape (T, ...). Each callback then takes that time's row last.

    Returns:
        The states and the emissions, in leaves of shape (T, ...). They are float64 unless `inputs`
        are float32.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> states, emissions = smcx.simulate(0, initial, move, move, 10)
        >>> emissions.shape
        (10,)
    """
    length = require_count("num_timesteps", num_timesteps)

    def run(inputs: Array | None) -> tuple[PyTree, PyTree]:
        input_t = row_spec(inputs)
        initial = keys.stage_cloud("initial_sampler", initial_sampler, 1, input_t)
        state = row_spec(initial.output)
        check = matching(state, "one initial particle")
        move = keys.stage_sampler(
            "transition_sampler", transition_sampler, state, input_t, check=check
        )
        emit = keys.stage_sampler("emission_sampler", emission_sampler, state, input_t)
        size = length * num_bytes((state, emit.output))
        given = keys.as_key(key), initial, move, emit, inputs
        require_room(size, f"Simulating {length:,} steps", "Ask for fewer.", given)
        return _simulate(*given, length=length)

    return with_series(run, as_inputs(inputs, length))


def start_before(
    initial_sampler: Callable[..., PyTree], transition_sampler: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """Let a model start one step before its first emission, as an epidemic does on day zero.

    Args:
        initial_sampler: `(key, count)` to that many states, a step before the first emission.
        transition_sampler: `(key, state)` to the next state.

    Returns:
        An `initial_sampler` for any filter, stream, sampler or `simulate`, which draws those states
        and moves each once. With `inputs`, both callbacks get the first row.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> grow = lambda key, state: 2 * state
        >>> initial = smcx.start_before(lambda key, count: jnp.ones(count), grow)
        >>> smcx.simulate(0, initial, grow, grow, 3)[0]
        array([2., 4., 8.])
    """
    require_callable("initial_sampler", initial_sampler)
    require_callable("transition_sampler", transition_sampler)
    return StartBefore(initial_sampler, transition_sampler)


@dataclass(frozen=True)
class StartBefore:
    """What `start_before` returns. A filter that has the same transition traces it only once."""

    initial: Callable[..., PyTree]
    transition: Callable[..., PyTree]

    def __call__(self, key: Array, count: int, *input_0: Array) -> PyTree:
        each = jax.random.split(key, count + 1)
        with fast_counts(self.initial), fast_counts(self.transition):
            cloud = cloud_of(count)("initial_sampler", self.initial(each[0], count, *input_0))
            return jax.vmap(lambda *own: self.transition(*own, *input_0))(each[1:], cloud)


@compiled("length")
def _simulate(
    key: Array,
    initial: Callback,
    move: Callback,
    emit: Callback,
    inputs: Array | None,
    *,
    length: int,
) -> tuple[PyTree, PyTree]:
    # Given a filter's seed, the root itself would start one of its particles at the true state.
    root = keys.branch(keys.root(key), 2)
    start, moves, emissions = (keys.derive(root, purpose) for purpose in range(3))

    def step(
        state: PyTree, entry: tuple[Array, Array | None]
    ) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        time, input_t = entry
        state = lax.cond(
            time == 0, lambda: state, lambda: move(keys.derive(moves, time), state, input_t)
        )
        return state, (state, emit(keys.derive(emissions, time), state, input_t))

    cloud = initial(start, None if inputs is None else inputs[0])
    first = jax.tree.map(lambda leaf: leaf[0], cloud)
    return lax.scan(step, first, (jnp.arange(length, dtype=jnp.int32), inputs))[1]
