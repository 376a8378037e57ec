"""Counter-based random numbers for kernels.

Philox4x64-10 and Threefry4x64-20 are from Salmon, Moraes, Dror and Shaw (2011). Each maps a key
and a counter to four 64-bit words, so a work item needs no state and no other item.

A *stream* is an array of `STREAM_SIZE` uint64: four words of key (Philox uses two), four words of
counter from `COUNTER`, lowest first, and `PHILOX` or `THREEFRY` at `ALGORITHM`.
"""

from typing import Any, TypeAlias

import numpy as np

from sequince.kernels.backends import KernelArray

__all__ = [
    "PHILOX",
    "THREEFRY",
    "below",
    "gamma",
    "normal_pair",
    "permute",
    "random_words",
    "uniform",
]

Word: TypeAlias = Any
"""A uint64. Mixing one with a signed integer gives a float, so constants are cast."""
Words: TypeAlias = tuple[Word, Word, Word, Word]

COUNTER, ALGORITHM, STREAM_SIZE = 4, 8, 9
PHILOX, THREEFRY = np.uint64(0), np.uint64(1)

_ZERO, _ONE, _TWO, _HALF = np.uint64(0), np.uint64(1), np.uint64(2), np.uint64(32)
_LOW_HALF = np.uint64(0xFFFFFFFF)
_PHILOX_M0, _PHILOX_M1 = np.uint64(0xD2E7470EE14C6C93), np.uint64(0xCA5A826395121157)
_PHILOX_W0, _PHILOX_W1 = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBB67AE8584CAA73B)
_THREEFRY_PARITY = np.uint64(0x1BD11BDAA9FC1A22)


def multiply_wide(left: Word, right: Word) -> tuple[Word, Word]:
    """The upper and lower halves of a product. A back end may swap in the machine's instruction."""
    left_low, left_high = left & _LOW_HALF, left >> _HALF
    right_low, right_high = right & _LOW_HALF, right >> _HALF
    middle = left_high * right_low + ((left_low * right_low) >> _HALF)
    carry = left_low * right_high + (middle & _LOW_HALF)
    return left_high * right_high + (middle >> _HALF) + (carry >> _HALF), left * right


def philox(c0: Word, c1: Word, c2: Word, c3: Word, k0: Word, k1: Word) -> Words:
    """Philox4x64-10 of a counter and a key, lowest words first."""
    for _ in range(10):
        high0, low0 = multiply_wide(_PHILOX_M0, c0)
        high1, low1 = multiply_wide(_PHILOX_M1, c2)
        c0, c1, c2, c3 = high1 ^ (c1 ^ k0), low1, high0 ^ (c3 ^ k1), low0
        k0, k1 = k0 + _PHILOX_W0, k1 + _PHILOX_W1
    return c0, c1, c2, c3


def _mix(left: Word, right: Word, rotation: int) -> tuple[Word, Word]:
    total = left + right
    return total, ((right << np.uint64(rotation)) | (right >> np.uint64(64 - rotation))) ^ total


def threefry(
    c0: Word, c1: Word, c2: Word, c3: Word, k0: Word, k1: Word, k2: Word, k3: Word
) -> Words:
    """Threefry4x64-20 of a counter and a key, lowest words first."""
    k4 = _THREEFRY_PARITY ^ k0 ^ k1 ^ k2 ^ k3
    c0, c1, c2, c3 = c0 + k0, c1 + k1, c2 + k2, c3 + k3
    for injection in range(1, 6):
        odd = injection & 1 == 1
        c0, c1 = _mix(c0, c1, 14 if odd else 25)
        c2, c3 = _mix(c2, c3, 16 if odd else 33)
        c0, c3 = _mix(c0, c3, 52 if odd else 46)
        c2, c1 = _mix(c2, c1, 57 if odd else 12)
        c0, c1 = _mix(c0, c1, 23 if odd else 58)
        c2, c3 = _mix(c2, c3, 40 if odd else 22)
        c0, c3 = _mix(c0, c3, 5 if odd else 32)
        c2, c1 = _mix(c2, c1, 37 if odd else 32)
        k0, k1, k2, k3, k4 = k1, k2, k3, k4, k0
        c0, c1, c2, c3 = c0 + k0, c1 + k1, c2 + k2, c3 + k3 + np.uint64(injection)
    return c0, c1, c2, c3


def random_words(stream: KernelArray, lane: Word, block: int) -> Words:
    """The words at the stream's counter, with `block` added to its first word and `lane` to its
    last. Give each work item a lane, and count blocks within it.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import random
        >>> stream = np.zeros(random.STREAM_SIZE, np.uint64)
        >>> with np.errstate(over="ignore"):
        ...     hex(random.random_words(stream, 0, 0)[0])
        '0x16554d9eca36314c'
    """
    c0, c3 = stream[COUNTER] + np.uint64(block), stream[COUNTER + 3] + np.uint64(lane)
    c1, c2 = stream[COUNTER + 1], stream[COUNTER + 2]
    if stream[ALGORITHM] == PHILOX:
        return philox(c0, c1, c2, c3, stream[0], stream[1])
    return threefry(c0, c1, c2, c3, stream[0], stream[1], stream[2], stream[3])


def fill_words(block: int, stream: KernelArray, out: KernelArray) -> None:
    """A kernel that writes successive blocks of a stream to the rows of `out`, shape (n, 4)."""
    w0, w1, w2, w3 = random_words(stream, _ZERO, block)
    out[block, 0], out[block, 1], out[block, 2], out[block, 3] = w0, w1, w2, w3


def uniform(word: Word) -> float:
    """A float64 strictly between 0 and 1, from the upper 52 bits.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import random
        >>> print(round(random.uniform(np.uint64(2**62)), 12))
        0.25
    """
    return (np.float64(np.int64(word >> np.uint64(12))) + 0.5) * 2.0**-52


def below(word: Word, bound: int | np.integer[Any]) -> np.int64:
    """An int64 in `range(bound)`. Its probabilities are off by at most 2⁻⁶⁴.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import random
        >>> with np.errstate(over="ignore"):
        ...     print(random.below(np.uint64(2**63), 10))
        5
    """
    return np.int64(multiply_wide(word, np.uint64(bound))[0])


def _small_sine(angle: float) -> float:
    """The Taylor series, which is exact to rounding up to π/4 and has no branch to mispredict."""
    square = angle * angle
    fourth = square * square
    low = (1 / 120 * square - 1 / 6) + fourth * (1 / 362880 * square - 1 / 5040)
    high = (1 / 6227020800 * square - 1 / 39916800) - fourth * (1 / 1307674368000)
    return angle + angle * square * (low + fourth * fourth * high)


def normal_pair(first: Word, second: Word) -> tuple[float, float]:
    """Two independent standard normals, by the transform of Box and Muller (1958).

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import random
        >>> np.round(random.normal_pair(np.uint64(2**63), np.uint64(2**63)), 3)
        array([1.177, 0.   ])
    """
    radius = np.sqrt(-2.0 * np.log(uniform(first)))
    # The angle is within an eighth of a turn of zero, and two spare bits pick the quadrant.
    sine = _small_sine((uniform(second) - 0.5) * (np.pi / 2))
    cosine = np.sqrt(1.0 - sine * sine)
    radius = radius * np.float64(1 - np.int64(second & _TWO))
    swap = np.float64(np.int64(second & _ONE))
    keep = 1.0 - swap
    return radius * (keep * cosine + swap * sine), radius * (keep * sine + swap * cosine)


def gamma(stream: KernelArray, lane: Word, block: int, shape: float) -> float:
    """A gamma variate with `shape` at least 1 (Marsaglia and Tsang, 2000).

    It uses blocks from `block` on: one, nineteen times in twenty.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import random
        >>> stream = np.zeros(random.STREAM_SIZE, np.uint64)
        >>> with np.errstate(over="ignore"):
        ...     draws = [random.gamma(stream, lane, 0, 4.0) for lane in range(200)]
        >>> round(np.mean(draws))
        4
    """
    centre = shape - 1.0 / 3.0
    cube = np.float64(0.0)
    accepted = False
    while not accepted:
        w0, w1, w2, _w3 = random_words(stream, lane, block)
        normal, _spare = normal_pair(w0, w1)
        root = 1.0 + normal / np.sqrt(9.0 * centre)
        cube = root * root * root
        if root > 0.0:
            square = normal * normal
            accepted = uniform(w2) < 1.0 - 0.0331 * square * square
            if not accepted:
                accepted = np.log(uniform(w2)) < 0.5 * square + centre * (1.0 - cube + np.log(cube))
        block += 1
    return centre * cube


def _scramble(value: Word, key: Word) -> Word:
    mixed = value * _PHILOX_M0 + key
    return mixed * (mixed >> _HALF)


def permute(
    index: int, size: int, column_bits: int, k0: Word, k1: Word, k2: Word, k3: Word
) -> np.int64:
    """Where a keyed bijection of `range(size)` sends `index`, in constant expected time.

    It is a Feistel network on a grid with 2**`column_bits` columns, repeated while the result is
    past the end. It mixes best on a square grid: `column_bits = size.bit_length() // 2`.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import random
        >>> keys = np.arange(4, dtype=np.uint64)
        >>> with np.errstate(over="ignore"):
        ...     sorted(int(random.permute(index, 5, 1, *keys)) for index in range(5))
        [0, 1, 2, 3, 4]
    """
    shift = np.uint64(column_bits)
    mask = (_ONE << shift) - _ONE
    rows = (np.uint64(size) + mask) >> shift
    row, column = np.uint64(index) >> shift, np.uint64(index) & mask
    inside = False
    while not inside:
        row += multiply_wide(_scramble(column, k0), rows)[0]
        row -= rows if row >= rows else _ZERO
        column ^= (_scramble(row, k1) >> _HALF) & mask
        row += multiply_wide(_scramble(column, k2), rows)[0]
        row -= rows if row >= rows else _ZERO
        column ^= (_scramble(row, k3) >> _HALF) & mask
        inside = (row << shift) | column < np.uint64(size)
    return np.int64((row << shift) | column)
