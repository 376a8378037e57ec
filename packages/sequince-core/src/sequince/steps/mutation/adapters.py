"""Mutations from other libraries. Each library is imported when its adapter is made."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import choose, require_between
from sequince.arrays.extras import import_extra
from sequince.arrays.types import Array, HostArray, Key
from sequince.errors import ArgumentError, ConfigurationError, MissingDependencyError
from sequince.proposals.scaling import random_walk_scale
from sequince.smc import Metadata, ParticleState, Points, StepContext
from sequince.statistics.covariance import cholesky, student_t_moments
from sequince.steps.base import HostStep, StepResult
from sequince.steps.mutation.base import Reference
from sequince.steps.mutation.chains import Chains, Moved, Space
from sequince.steps.mutation.per_chain import MarkovKernel, PerChainMutation, Transition
from sequince.steps.mutation.sweeps import SweepingMutation

_BLACKJAX_ALGORITHMS = dict.fromkeys(("random-walk", "mala", "hmc", "nuts"))


@dataclass(frozen=True, eq=False)
class BlackJAXMutation(PerChainMutation):
    """One of BlackJAX's samplers for each particle, on JAX arrays.

    It also takes `num_steps`, `max_steps`, `correlation` and `transform`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        algorithm: "random-walk", "mala", "hmc" or "nuts".
        algorithm_kwargs: For BlackJAX. Their defaults suit particles whitened by a transform.

    Examples:
        >>> import jax
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> mutation = steps.BlackJAXMutation("mala", transform="affine", num_steps=5)
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(jax.numpy.asarray(prior.sample(4000, rng=0)))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    algorithm: str = "random-walk"
    algorithm_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        choose("algorithm", self.algorithm, _BLACKJAX_ALGORITHMS)
        _refuse_block(self)
        import_extra("blackjax", "blackjax")

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        import jax

        # Its loops would compile again at every call. A fresh trace for each run cannot go stale.
        self.__dict__["_compiled"] = jax.jit(lambda *carry: SweepingMutation.__call__(self, *carry))
        return super().initialize_functional_metadata(state, metadata)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        if backend.library(state.particles) != "jax":
            raise ConfigurationError(
                "BlackJAX needs JAX particles; convert with jax.numpy.asarray."
            )
        if "_compiled" not in self.__dict__ or backend.is_traced(state.particles):
            return super().__call__(state, context, key)
        untraceable = {name: v for name, v in context.metadata.items() if isinstance(v, str)}
        bare = context.replace(observation=None).with_metadata(**dict.fromkeys(untraceable))
        state, after, key, output = self.__dict__["_compiled"](state, bare, key)
        return state, context.replace(likelihood_calls=after.likelihood_calls), key, output

    def _algorithm(self, log_density: Callable[[Array], Array], like: Array) -> Any:
        import blackjax

        ndim, given = like.shape[1], dict(self.algorithm_kwargs)
        if self.algorithm == "random-walk":
            sigma = backend.asarray(given.pop("sigma", random_walk_scale(ndim)), like)
            return blackjax.normal_random_walk(log_density, sigma, **given)
        if self.algorithm == "mala":
            return blackjax.mala(log_density, **{"step_size": 0.5 * ndim ** (-1 / 3)} | given)
        defaults: dict[str, Any] = {"step_size": 0.7 * ndim ** (-1 / 4)}
        if self.algorithm == "hmc":
            defaults["num_integration_steps"] = math.ceil(1.2 / defaults["step_size"])
        masses = backend.asarray(given.pop("inverse_mass_matrix", np.ones(ndim)), like)
        factory = getattr(blackjax, self.algorithm)
        return factory(log_density, inverse_mass_matrix=masses, **defaults | given)

    def kernel(self, space: Space, like: Array) -> MarkovKernel:
        algorithm = self._algorithm(lambda position: space.evaluate(position[None])[1][0], like)

        def step(key: Key, state: Any) -> Transition:
            state, info = algorithm.step(key, state)
            calls = getattr(info, "num_integration_steps", 1)
            return Transition(state, state.position, info.acceptance_rate, calls)

        return MarkovKernel(algorithm.init, step)


@dataclass(frozen=True, eq=False)
class MiniPCNMutation(SweepingMutation):
    """MiniPCN's Crank-Nicolson proposals, fitted to the other half of the particles.

    It also takes `num_steps`, `max_steps`, `correlation`, `transform` and `block`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        step_fn: "tpcn" for a Student-t fit, or "pcn" for a normal one.
        rho: The first step size, between zero and one.
        target_acceptance_rate: What the step size is tuned to.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> mutation = steps.MiniPCNMutation("pcn")
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    step_fn: str = "tpcn"
    rho: float = 0.5
    target_acceptance_rate: float = 0.234

    def __post_init__(self) -> None:
        super().__post_init__()
        choose("step_fn", self.step_fn, dict.fromkeys(("tpcn", "pcn")))
        require_between("rho", self.rho, 0, 1)
        require_between("target_acceptance_rate", self.target_acceptance_rate, 0, 1)
        import_extra("minipcn", "minipcn")

    @property
    def fits_particles(self) -> bool:
        return True

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        from minipcn.step import StepState, step_factory
        from minipcn.utils import ChainState

        like = chains.position
        xp = backend.namespace(like)
        step = step_factory(self.step_fn, like.shape[1], xp, random.source(like), rho=self.rho)
        # MiniPCN's own fit is iterative, and takes several times as long as the sweeps.
        mean, scatter, dof = student_t_moments(reference.position, reference.weights)
        factor = cholesky(scatter)
        whitener = xp.linalg.inv(factor)
        fitted = {"mu": mean, "cov": scatter, "chol_cov": factor, "inv_cov": whitener.T @ whitener}

        def sweep(chains: Chains, rho: Array, key: Key) -> tuple[Chains, Array, Key]:
            tuning = StepState(**fitted, nu=dof, rho=rho)
            key, proposed, log_hastings = step.propose(tuning, key, chains.position)
            moved, _, key = space.metropolis(
                chains, backend.asarray(proposed, like), backend.asarray(log_hastings, like), key
            )
            progress = ChainState(
                it=xp.astype(chains.sweeps, like.dtype),
                acceptance_rate=moved.acceptance - chains.acceptance,
                target_acceptance_rate=self.target_acceptance_rate,
                step=step.step_name,
            )
            tuning, _ = step.adapt(tuning, progress, samples=moved.position)
            return moved, backend.asarray(tuning.rho, like), key

        chains, _, key = self.repeat(sweep, chains, backend.asarray(self.rho, like), key, reference)
        return chains, {}, key


HostDensity = Callable[[HostArray], HostArray]
Advance = Callable[[HostArray, HostArray], HostArray]
"""From NumPy positions and their log densities, to the positions one sweep later."""


@dataclass(frozen=True, eq=False)
class EnsembleAdapter(HostStep, SweepingMutation):
    """Runs a NumPy ensemble sampler with the particles as its walkers.

    `moves` is passed on to the library.
    """

    moves: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _refuse_block(self)

    @abstractmethod
    def sampler(self, log_density: HostDensity, shape: tuple[int, ...], seed: int) -> Advance: ...

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        like = chains.position
        evaluated: list[tuple[Any, Points, Array, Array]] = []

        def log_density(position: HostArray) -> HostArray:
            points, values, calls = space.evaluate(backend.asarray(position, like))
            evaluated.append((np.array(position), points, values, calls))
            return backend.to_numpy(values).astype(float)

        seed, key = random.host_seed(key, like)
        advance = self.sampler(log_density, like.shape, seed % 2**32)

        def sweep(chains: Chains, position: Any, key: Key) -> tuple[Chains, Any, Key]:
            evaluated.clear()
            after = advance(position.copy(), backend.to_numpy(chains.log_density).astype(float))
            return _look_up(chains, position, after, evaluated), after, key

        chains, _, key = self.repeat(
            sweep, chains, backend.to_numpy(like).astype(float), key, reference
        )
        return chains, {}, key


def _look_up(chains: Chains, before: HostArray, after: HostArray, evaluated: list[Any]) -> Chains:
    """The chains at `after`, with the density values that their proposals were given."""
    like = chains.position
    xp = backend.namespace(like)
    positions, points, values, calls = zip(
        (before, chains.points, chains.log_density, 0), *evaluated, strict=True
    )
    row_of = {row.tobytes(): index for index, row in enumerate(np.concatenate(positions))}
    rows = backend.from_numpy(np.array([row_of[row.tobytes()] for row in after]), like)

    def pick(*parts: Array) -> Array:
        return xp.take(xp.concat(parts), rows, axis=0)

    chains = chains._replace(
        points=Points(*map(pick, *points)),
        position=backend.asarray(after, like),
        log_density=pick(*values),
    )
    return chains.counted(sum(calls), 1, float((after != before).any(axis=1).mean()))


@dataclass(frozen=True, eq=False)
class EmceeMutation(EnsembleAdapter):
    """emcee's moves, with the particles as walkers. It needs the host.

    It also takes `num_steps`, `max_steps`, `correlation` and `transform`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        moves: As emcee takes them; by default differential evolution. Its snooker move is biased,
            and refused.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> import emcee
        >>> mutation = steps.EmceeMutation(emcee.moves.StretchMove())
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        snooker = import_extra("emcee", "emcee").moves.DESnookerMove
        if any(isinstance(move, snooker) for move in np.ravel(np.array(self.moves, dtype=object))):
            raise ArgumentError(
                "emcee's DESnookerMove does not preserve its target: it shrinks the variance of a "
                "5-d normal to 0.7. Use DEMove or StretchMove."
            )

    def sampler(self, log_density: HostDensity, shape: tuple[int, ...], seed: int) -> Advance:
        import emcee

        # DEMove lists every pair of walkers, which takes memory in proportion to their square.
        default = emcee.moves.DEMove() if shape[0] <= 4096 else emcee.moves.StretchMove()
        sampler = emcee.EnsembleSampler(
            *shape, log_density, moves=self.moves or default, vectorize=True
        )
        sampler.random_state = np.random.RandomState(seed).get_state()

        def advance(position: HostArray, values: HostArray) -> HostArray:
            state = emcee.State(position, log_prob=values)
            return sampler.run_mcmc(state, 1, store=False, skip_initial_state_check=True).coords

        return advance


@dataclass(frozen=True, eq=False)
class ErynMutation(EnsembleAdapter):
    """Eryn's moves, with the particles as walkers. Eryn 1.2.6 needs NumPy older than 2.4.

    It also takes `num_steps`, `max_steps`, `correlation` and `transform`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        moves: As Eryn takes them; by default the stretch move.

    Examples:
        >>> from sequince import steps
        >>> mutation = steps.ErynMutation(num_steps=10)  # doctest: +SKIP
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("eryn.ensemble", "eryn")
        if np.lib.NumpyVersion(np.__version__) >= "2.4.0" and version("eryn") == "1.2.6":
            raise MissingDependencyError('Eryn 1.2.6 needs an older NumPy: pip install "numpy<2.4"')

    def sampler(self, log_density: HostDensity, shape: tuple[int, ...], seed: int) -> Advance:
        from eryn.ensemble import EnsembleSampler
        from eryn.prior import ProbDistContainer, uniform_dist
        from eryn.state import State

        # Eryn multiplies a rejected value by zero, so -inf would leave NaN and freeze the walker.
        def finite(values: HostArray) -> HostArray:
            return np.maximum(values, -1e300)

        # The density has the prior in it already, so Eryn's own is flat.
        flat = ProbDistContainer(
            {column: uniform_dist(-1e150, 1e150) for column in range(shape[1])}
        )
        sampler = EnsembleSampler(
            *shape, lambda x: finite(log_density(x)), flat, moves=self.moves, vectorize=True
        )
        stream = np.random.RandomState(seed)
        sampler.random_state = stream.get_state()

        def advance(position: HostArray, values: HostArray) -> HostArray:
            state = State(position[None, :, None, :], log_like=finite(values)[None])
            with _seeded_global_generator(stream.randint(2**31)):
                after = next(sampler.sample(state, store=False, skip_initial_state_check=True))
            return np.array(after.branches_coords["model_0"][0, :, 0, :])

        return advance


@contextmanager
def _seeded_global_generator(seed: int) -> Iterator[None]:
    # Eryn shuffles its walkers with NumPy's global generator.
    saved = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(saved)  # noqa: NPY002


def _refuse_block(mutation: SweepingMutation) -> None:
    if mutation.block is not None:
        raise ArgumentError(
            f"{type(mutation).__name__} moves all coordinates, so it takes no block."
        )
