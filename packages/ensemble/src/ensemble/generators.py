"""Counter-based random number generators, whose streams have addresses."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from sequince.arrays.arguments import require_count
from sequince.arrays.backend import Array
from sequince.errors import ArgumentError
from sequince.kernels import launch
from sequince.kernels.random import PHILOX, THREEFRY, fill_words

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

    algorithm: ClassVar[Any]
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

    def random_raw(self, size: int) -> Array:
        """The first `size` 64-bit words at this address."""
        size = require_count("size", size, 0)
        blocks = np.empty((-(-size // 4), 4), np.uint64)
        launch(fill_words, len(blocks), self.stream(), blocks)
        return blocks.reshape(-1)[:size]

    def numpy(self) -> np.random.Generator:
        """A NumPy generator seeded from this address, for draws of your own."""
        return np.random.default_rng(self.random_raw(4))

    def stream(self) -> Array:
        """This address in the form that `sequince.kernels.random` takes."""
        levels = [index + 1 for index in self.address] + [0] * (NUM_LEVELS - len(self.address))
        key = [(self.seed >> shift) % 2**64 for shift in range(0, 256, 64)]
        counter = [high << 32 | low for high, low in zip(levels[::2], levels[1::2], strict=True)]
        return np.array([*key, 0, *counter, int(self.algorithm)], np.uint64)


class Philox(CounterGenerator):
    """Philox4x64-10. The seed is a whole number below 2¹²⁸."""

    algorithm = PHILOX
    key_bits = 128


class Threefry(CounterGenerator):
    """Threefry4x64-20. The seed is a whole number below 2²⁵⁶."""

    algorithm = THREEFRY
    key_bits = 256


def require_index(name: str, value: Any, bound: int) -> int:
    if (index := require_count(name, value, 0)) >= bound:
        raise ArgumentError(f"{name} must be below {bound}; got {value!r}.")
    return index


def as_generator(rng: Any) -> CounterGenerator:
    """`rng` as a generator that has room for the sampler's own two partition levels."""
    if isinstance(rng, int | np.integer):
        return Philox(rng)  # type: ignore[arg-type]
    if not isinstance(rng, Philox | Threefry):
        raise ArgumentError(
            f"The generator must be an integer seed, Philox(seed) or Threefry(seed); got {rng!r}."
        )
    if len(rng.address) > NUM_LEVELS - 2:
        raise ArgumentError(
            f"The generator must leave two partition levels, for purposes and walkers; it uses "
            f"{len(rng.address)} of {NUM_LEVELS}."
        )
    return rng
