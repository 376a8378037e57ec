"""Mutations from a Markov kernel in JAX that moves one chain, and evaluates its own density."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sequince import random
from sequince.arrays import backend
from sequince.arrays.types import Array, Key
from sequince.steps.mutation.base import Reference
from sequince.steps.mutation.chains import Chains, Moved, Space
from sequince.steps.mutation.sweeps import SweepingMutation


class Transition(NamedTuple):
    """What one step of one chain gives."""

    state: Any
    position: Array
    acceptance_rate: Array
    num_calls: Array | int = 1


class MarkovKernel(NamedTuple):
    """A Markov kernel for one chain, as two JAX functions."""

    init: Callable[[Array], Any]
    """From a position to the chain's own state, which is any PyTree."""
    step: Callable[[Key, Any], Transition]


@dataclass(frozen=True, eq=False)
class PerChainMutation(SweepingMutation):
    """Applies a Markov kernel for one chain to every particle. Subclasses implement `kernel`."""

    @abstractmethod
    def kernel(self, space: Space, like: Array) -> MarkovKernel:
        """A Markov kernel that preserves the density of `space`, for positions such as `like`."""

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        import jax

        from sequince.arrays.xla.rewriting import call_rewritten

        like = chains.position
        kernel, size = self.kernel(space, like), like.shape[0]

        def refreshed(chains: Chains) -> Chains:
            points, log_density, calls = space.evaluate(chains.position)
            return chains._replace(points=points, log_density=log_density).counted(calls, 0, 0.0)

        def sweep(chains: Chains, states: Any, key: Key) -> tuple[Chains, Any, Key]:
            used, key = random.split_quick(key)
            moved = call_rewritten(jax.vmap(kernel.step), jax.random.split(used, size), states)
            calls = backend.integer(jax.numpy.sum(moved.num_calls), like)
            rate = backend.asarray(moved.acceptance_rate.mean(), like)
            chains = chains._replace(position=moved.position).counted(calls, 1, rate)
            # A chain keeps only the sum of the densities, and the mixing test needs one of them.
            return (refreshed(chains) if self.num_steps is None else chains), moved.state, key

        chains = chains.counted(backend.integer(size, like), 0, 0.0)
        chains, _, key = self.repeat(sweep, chains, jax.vmap(kernel.init)(like), key, reference)
        return (chains if self.num_steps is None else refreshed(chains)), {}, key
