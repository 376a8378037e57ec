"""Counter-based random number generators, whose streams have addresses."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from sequince.arrays.arguments import require_count
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError
from sequince.kernels import launch
from sequince.kernels.random import PHILOX, THREEFRY, fill_words
from sequince.random import as_seed

NUM_LEVELS = 6
NUM_PARTS = 2**32 - 1


@dataclass(frozen=True)
class CounterGenerator:
    """An immutable key and address. The seed's 64-bit words, lowest first, are the key.

    The counter's first word counts blocks of output. The other three hold six 32-bit partition
    levels, each zero if unused and otherwise its index plus one.
    """

    seed: int
    address: tuple[int, ...] = ()

    name: ClassVar[str]
    algorithm: ClassVar[np.uint64]
    key_bits: ClassVar[int]

    def __post_init__(self) -> None:
        seed = require_index("seed", self.seed, 2**self.key_bits)
        address = tuple(require_index("A partition index", i, NUM_PARTS) for i in self.address)
        if len(address) > NUM_LEVELS:
            raise ArgumentError(f"A generator has {NUM_LEVELS} partition levels; all are in use.")
        self.__dict__.update(seed=seed, address=address)

    def partition(self, index: int) -> Self:
        """A generator whose streams are disjoint from this one's and from its other parts'."""
        return type(self)(self.seed, (*self.address, index))

    def random_raw(self, size: int) -> HostArray:
        """The first `size` 64-bit words at this address."""
        size = require_count("size", size, 0)
        blocks = np.empty((-(-size // 4), 4), np.uint64)
        launch(fill_words, len(blocks), self.stream(), blocks)
        return blocks.reshape(-1)[:size]

    def numpy(self) -> np.random.Generator:
        """A NumPy generator seeded from this address, for draws of your own."""
        return np.random.default_rng(self.random_raw(4))

    def describe(self) -> list[Any]:
        """The generator as a file holds it."""
        return [self.name, self.seed, self.address]

    def stream(self) -> HostArray:
        """This address in the form that `sequince.kernels.random` takes."""
        levels = [index + 1 for index in self.address] + [0] * (NUM_LEVELS - len(self.address))
        key = [(self.seed >> shift) % 2**64 for shift in range(0, 256, 64)]
        counter = [high << 32 | low for high, low in zip(levels[::2], levels[1::2], strict=True)]
        return np.array([*key, 0, *counter, int(self.algorithm)], np.uint64)


class Philox(CounterGenerator):
    """The Philox4x64-10 generator of Salmon and others (2011). An integer seed means this one.

    Args:
        seed: A whole number below 2¹²⁸.
        address: Up to six partition indices. `partition` adds one.

    Examples:
        >>> import ensemble
        >>> ensemble.Philox(7).partition(3)
        Philox(seed=7, address=(3,))
    """

    name = "Philox"
    algorithm = PHILOX
    key_bits = 128


class Threefry(CounterGenerator):
    """The Threefry4x64-20 generator of Salmon and others (2011).

    Args:
        seed: A whole number below 2²⁵⁶.
        address: Up to six partition indices. `partition` adds one.

    Examples:
        >>> import ensemble
        >>> ensemble.Threefry(7).partition(3).random_raw(5).shape
        (5,)
    """

    name = "Threefry"
    algorithm = THREEFRY
    key_bits = 256


def require_index(name: str, value: object, bound: int) -> int:
    if (index := require_count(name, value, 0)) >= bound:
        raise ArgumentError(f"{name} must be below {bound}; got {value!r}.")
    return index


def rebuild_generator(description: list[Any]) -> CounterGenerator:
    """The inverse of `describe`."""
    name, seed, address = description
    return {kind.name: kind for kind in (Philox, Threefry)}[name](seed, address)


def as_generator(
    rng: Seed | CounterGenerator, kind: type[CounterGenerator] = Philox, name: str = "rng"
) -> CounterGenerator:
    """`rng` as a generator that has room for the sampler's own two partition levels.

    An integer, or one drawn from another library's generator, seeds a new one of this `kind`.
    """
    if not isinstance(rng, CounterGenerator):
        return kind(as_seed(rng, name))
    if len(rng.address) > NUM_LEVELS - 2:
        raise ArgumentError(
            f"The generator must leave two partition levels, for purposes and walkers; it uses "
            f"{len(rng.address)} of {NUM_LEVELS}."
        )
    return rng
