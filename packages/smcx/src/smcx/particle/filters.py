"""The bootstrap, auxiliary, guided and Liu-West filters."""

from smcx.data import ArrayLike
from smcx.particle import loop, plans
from smcx.particle.feynman_kac import Criterion
from smcx.particle.loop import SummaryFn
from smcx.particle.plans import LogDensity, Sampler
from smcx.particle.posterior import LiuWestPosterior, ParticleFilterPosterior
from smcx.particle.resampling import ResamplingFn, systematic
from smcx.tracing.keys import Seed


def bootstrap_filter(
    key: Seed,
    initial_sampler: Sampler,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    emissions: ArrayLike,
    num_particles: int,
    *,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """Move particles by the transition, and weigh them by the emission (Gordon et al., 1993).

    Args:
        key: A JAX key, an integer or a NumPy generator.
        initial_sampler: `(key, N)` to the cloud at the first emission: a PyTree of shapes (N, ...).
        transition_sampler: `(key, state)` to one particle's next state, of the same shapes.
        log_observation_fn: `(emission, state)` to one log density.
        emissions: Shape (T, ...). A row of NaN is skipped, and dated rows are put on their
            calendar. The run is in float64 unless these are float32.
        num_particles: N.
        resampling_fn: A resampler such as `systematic`, or its name.
        resampling_threshold: Resample if the ESS is below this fraction of N, or if this function
            of `(log_weights, ess, time_index)` is true.
        inputs: Shape (T, ...). Each callback then takes that time's row last.
        store_history: If false, only the last cloud is kept.
        summary_fn: A function of each `ParticleFilterRecord`, whose results are kept as
            `summaries`.

    Returns:
        The log likelihood with its error, and the weighted particles at each time.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> run.filtered_particles.shape
        (2, 500)
    """
    callbacks = initial_sampler, transition_sampler, log_observation_fn
    plan = plans.built_in(
        plans.bootstrap, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return loop.run(key, plan, emissions, inputs, store_history, summary_fn)


def auxiliary_filter(
    key: Seed,
    initial_sampler: Sampler,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    log_auxiliary_fn: LogDensity,
    emissions: ArrayLike,
    num_particles: int,
    *,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """Choose ancestors by how well they predict the next emission (Pitt and Shephard, 1999).

    It takes the arguments of `bootstrap_filter`, and one more. The resampling criterion sees the
    weights that include the prediction.

    Args:
        log_auxiliary_fn: `(emission, previous)` to an approximate log density of the emission,
            given the previous state.

    Returns:
        The log likelihood with its error, and the weighted particles at each time.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> log_ahead = lambda emission, previous: log_near(emission, previous) / 2
        >>> run = smcx.auxiliary_filter(0, initial, move, log_near, log_ahead, [0.1, 0.4], 500)
        >>> run.ess.shape
        (2,)
    """
    callbacks = initial_sampler, transition_sampler, log_observation_fn, log_auxiliary_fn
    plan = plans.built_in(
        plans.auxiliary, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return loop.run(key, plan, emissions, inputs, store_history, summary_fn)


def guided_filter(
    key: Seed,
    initial_sampler: Sampler,
    proposal_sampler: Sampler,
    log_proposal_fn: LogDensity,
    log_transition_fn: LogDensity,
    log_observation_fn: LogDensity,
    emissions: ArrayLike,
    num_particles: int,
    *,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """Move particles by a proposal that sees the emission (Doucet et al., 2000).

    It takes the arguments of `bootstrap_filter`, with three in place of `transition_sampler`. At a
    missing emission the proposal gets the NaN row if it stays finite on it, and otherwise the last
    row observed.

    Args:
        proposal_sampler: `(key, previous, emission)` to one particle's next state.
        log_proposal_fn: `(emission, state, previous)` to the log density of that draw.
        log_transition_fn: `(state, previous)` to the model's log density of the move.

    Returns:
        The log likelihood with its error, and the weighted particles at each time.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> propose = lambda key, old, y: (old + y[0]) / 2 + jr.normal(key)
        >>> log_proposal = lambda y, state, old: log_near(state, (old + y[0]) / 2)
        >>> model = initial, propose, log_proposal, log_near, log_near
        >>> smcx.guided_filter(0, *model, [0.1, 0.4], 500).ess.shape
        (2,)
    """
    densities = log_proposal_fn, log_transition_fn, log_observation_fn
    callbacks = initial_sampler, proposal_sampler, *densities
    plan = plans.built_in(
        plans.guided, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return loop.run(key, plan, emissions, inputs, store_history, summary_fn)


def liu_west_filter(
    key: Seed,
    initial_sampler: Sampler | None,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    log_auxiliary_fn: LogDensity,
    param_initial_sampler: Sampler,
    emissions: ArrayLike,
    num_particles: int,
    *,
    shrinkage: float = 0.95,
    param_initial_state_sampler: Sampler | None = None,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> LiuWestPosterior:
    """Learn fixed parameters along with the state, approximately (Liu and West, 2001).

    It takes the arguments of `auxiliary_filter`, and three more. The callbacks of one particle take
    `params` after the state and before any input. The particles that `summary_fn` sees have the
    fields `state` and `params`.

    Args:
        param_initial_sampler: `(key, N)` to unconstrained parameters from the prior, shape (N, p).
        shrinkage: The share of its distance from the mean that each parameter keeps at a step.
        param_initial_state_sampler: `(key, N, params)` to the first cloud, if that depends on the
            parameters. `initial_sampler` is then None.

    Returns:
        The result of `bootstrap_filter`, with `filtered_params` of shape (T, N, p).

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state, drift: state + drift[0] + jr.normal(key)
        >>> log_near = lambda emission, state, drift: -0.5 * (emission - state) ** 2
        >>> model = initial, move, log_near, log_near, initial
        >>> smcx.liu_west_filter(0, *model, [0.1, 0.4], 500).filtered_params.shape
        (2, 500, 1)
    """
    model = initial_sampler, transition_sampler, log_observation_fn, log_auxiliary_fn
    callbacks = *model, param_initial_sampler, shrinkage, param_initial_state_sampler
    plan = plans.built_in(
        plans.liu_west, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return LiuWestPosterior.of(loop.run(key, plan, emissions, inputs, store_history, summary_fn))
