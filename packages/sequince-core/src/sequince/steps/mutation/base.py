"""What all mutations share: moving one half of the population with a fit to the other."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.arguments import require_count
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError
from sequince.model.transforms import Bijection, Transform, as_transform
from sequince.smc import Metadata, ParticleState, Points, SMCResult, StepContext, current_target
from sequince.steps.base import SMCStep, StepResult, record
from sequince.steps.mutation.chains import Chains, Moved, Space

REMAINING_IMPORTANCE = "remaining_importance"
"""A metadata entry for steps to set: at most this fraction of the answer is still to be found."""


class Reference(NamedTuple):
    """The particles that a proposal may be fitted to, in the transformed coordinates."""

    position: Array
    weights: Array
    log_likelihood: Array
    importance: Array | float
    """`metadata[REMAINING_IMPORTANCE]`, or one."""


class _Part(NamedTuple):
    points: Points
    log_weights: Array


class _Tally(NamedTuple):
    sweeps: Array
    acceptance: Array
    unmixed: Array


@dataclass(frozen=True, eq=False)
class Mutation(SMCStep):
    """A Markov kernel that leaves the context's target invariant. Subclasses implement `move`.

    A proposal fitted to the very particles that it moves biases the evidence upward, by whole nats
    in 30 dimensions. So whatever depends on the particles is fitted to one half of them and moves
    the other. The halves are the front and the back of the array: resampling keeps relatives side
    by side, so a particle's copies and cousins are in its own half.

    Args:
        transform: The coordinates to propose in: a transform, "affine", or None for the user's.
        block: The columns that move; by default, all. The transform sees those columns alone.
    """

    _: KW_ONLY
    transform: Transform | str | None = None
    block: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _ = self._transform
        if self.block is not None:
            columns = [require_count("each entry of block", i, minimum=0) for i in self.block]
            if not columns or len(set(columns)) != len(columns):
                raise ArgumentError(f"block must list distinct coordinates; got {self.block!r}.")

    @abstractmethod
    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        """Advance the chains. Returns them, entries for the context's metadata, and the key."""

    @property
    def fits_particles(self) -> bool:
        """Whether the proposal depends on the population, which must then be split."""
        return self._transform.depends_on_particles

    def num_passes(self, particles: Array) -> Array:
        """How many times each half is fitted and moved."""
        return backend.integer(1, particles)

    @cached_property
    def _transform(self) -> Transform:
        return as_transform(self.transform)

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        self._check_population(state)
        return metadata

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        if not self.fits_particles or "shuffled" in context.metadata:
            return state, context
        # If the initial particles came sorted, the halves would be two different regions.
        order = np.random.default_rng(0).permutation(state.num_particles)
        shuffled = state.take(backend.from_numpy(order, state.particles))
        return shuffled, context.with_metadata(shuffled=backend.flag(True, state.particles))

    @staticmethod
    def fewest_particles(ndim: int) -> int:
        """The smallest population whose halves can be fitted after losing half their points."""
        return 8 * (ndim + 1)

    def _check_population(self, state: ParticleState) -> None:
        ndim = state.ndim if self.block is None else len(self.block)
        if self.fits_particles and state.num_particles < (fewest := self.fewest_particles(ndim)):
            raise ArgumentError(
                f"{state.num_particles} particles are too few to fit proposals in {ndim} "
                f"dimensions. Use at least {fewest}."
            )

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        self._check_population(state)
        state, context = current_target(context, self).cached(state, context)
        like = state.particles
        none = backend.asarray(0.0, like)
        tally = _Tally(backend.integer(0, like), none, backend.flag(False, like))
        whole = _Part(state.points, state.log_weights)
        if self.fits_particles:
            points, context, key, tally = self._move_halves(whole, context, key, tally)
        else:
            (points, _), context, key, tally = self._move_part(whole, whole, context, key, tally)
        sweeps = backend.namespace(like).astype(tally.sweeps, like.dtype)
        output = record(
            state,
            acceptance_rate=tally.acceptance / sweeps,
            num_sweeps=sweeps / (2 if self.fits_particles else 1),
            hit_sweep_limit=tally.unmixed,
        )
        points = points._replace(particles=backend.contiguous(points.particles))
        return state.with_points(points), context, key, output

    def _move_halves(
        self, whole: _Part, context: StepContext, key: Key, tally: _Tally
    ) -> tuple[Points, StepContext, Key, _Tally]:
        size = whole.log_weights.shape[0]
        front = backend.map_arrays(lambda array: array[: size // 2, ...], whole)
        back = backend.map_arrays(lambda array: array[size // 2 :, ...], whole)

        def move_and_swap(held: tuple[Any, ...]) -> tuple[Any, ...]:
            done, moving, other, *rest = held
            return done + 1, other, *self._move_part(moving, other, *rest)

        def move_both(held: tuple[Any, ...]) -> tuple[Any, ...]:
            # Halves of one size can share a staged loop, which halves the time to compile.
            staged = None if size % 2 else whole.log_weights
            _, *after = backend.while_loop(
                lambda h: h[0] < 2, move_and_swap, (0, *held[1:]), staged
            )
            return held[0] - 1, *after

        start = self.num_passes(whole.points.particles), front, back, context, key, tally
        _, front, back, context, key, tally = backend.while_loop(
            lambda held: held[0] > 0, move_both, start, whole.log_weights
        )
        concat = backend.namespace(whole.log_weights).concat
        points = Points(*map(concat, zip(front.points, back.points, strict=True)))
        return points, context, key, tally

    def _move_part(
        self, moving: _Part, other: _Part, context: StepContext, key: Key, tally: _Tally
    ) -> tuple[_Part, StepContext, Key, _Tally]:
        shares = weights.normalize(other.log_weights)
        bijection = self._fit_bijection(moving.points.particles, other.points.particles, shares)
        space = Space(current_target(context, self), context, bijection)
        position, _ = bijection.forward(other.points.particles)
        importance = context.metadata.get(REMAINING_IMPORTANCE, 1.0)
        reference = Reference(position, shares, other.points.log_likelihood, importance)
        chains, entries, key = self.move(space.start(moving.points), space, reference, key)
        tally = _Tally(
            tally.sweeps + chains.sweeps,
            tally.acceptance + chains.acceptance,
            tally.unmixed | chains.unmixed,
        )
        context = context.count_calls(chains.calls).with_metadata(**entries)
        return moving._replace(points=chains.points), context, key, tally

    def _fit_bijection(self, moving: Array, other: Array, other_weights: Array) -> Bijection:
        if self.block is None:
            return self._transform.fit(other, other_weights)
        xp = backend.namespace(moving)
        ndim, block = moving.shape[1], [int(column) for column in self.block]
        if max(block) >= ndim:
            raise ArgumentError(f"block {block} does not fit particles with {ndim} coordinates.")
        columns = backend.from_numpy(np.array(block), moving)
        sources = [block.index(column) if column in block else 0 for column in range(ndim)]
        spread = backend.from_numpy(np.array(sources), moving)
        in_block = backend.flag([column in block for column in range(ndim)], moving)
        inner = self._transform.fit(xp.take(other, columns, axis=1), other_weights)

        def inverse(position: Array) -> tuple[Array, Array]:
            values, log_volume = inner.inverse(position)
            return xp.where(in_block, xp.take(values, spread, axis=1), moving), log_volume

        return Bijection(lambda x: inner.forward(xp.take(x, columns, axis=1)), inverse)

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        if hits := sum(result.history("hit_sweep_limit")):
            yield (
                f"The mutation reached max_steps before the particles had decorrelated, in {hits} "
                f"of {result.num_iterations} iterations. The evidence may be less accurate than "
                "its error bar says. Use more particles, or raise max_steps."
            )
