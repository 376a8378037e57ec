import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from sequince.kernels import launch
from sequince.kernels.random import (
    PHILOX,
    THREEFRY,
    below,
    fill_words,
    gamma,
    multiply_wide,
    normal_pair,
    permute,
    random_words,
    uniform,
)

ONES = 2**64 - 1
PI = [0x243F6A8885A308D3, 0x13198A2E03707344, 0xA4093822299F31D0, 0x082EFA98EC4E6C89]
PI_KEY = [0x452821E638D01377, 0xBE5466CF34E90C6C, 0, 0]
words = st.integers(0, ONES)
quick = settings(max_examples=30, deadline=None, derandomize=True)


def stream(key=(1, 2, 3, 4), counter=(0, 0, 0, 0), algorithm=PHILOX):
    return np.array([*key, *counter, int(algorithm)], np.uint64)


def blocks(stream, size):
    launch(fill_words, size, stream, out := np.empty((size, 4), np.uint64))
    return out


# The known answers that are published with Random123 (Salmon, Moraes, Dror and Shaw).
@pytest.mark.parametrize(
    ("algorithm", "key", "counter", "expected"),
    [
        (
            PHILOX,
            [0] * 4,
            [0] * 4,
            "16554d9eca36314c db20fe9d672d0fdc d7e772cee186176b 7e68b68aec7ba23b",
        ),
        (
            PHILOX,
            [ONES] * 4,
            [ONES] * 4,
            "87b092c3013fe90b 438c3c67be8d0224 9cc7d7c69cd777b6 a09caebf594f0ba0",
        ),
        (PHILOX, PI_KEY, PI, "a528f45403e61d95 38c72dbd566e9788 a5a1610e72fd18b5 57bd43b5e52b7fe6"),
        (
            THREEFRY,
            [0] * 4,
            [0] * 4,
            "09218ebde6c85537 55941f5266d86105 4bd25e16282434dc ee29ec846bd2e40b",
        ),
        (
            THREEFRY,
            [ONES] * 4,
            [ONES] * 4,
            "29c24097942bba1b 0371bbfb0f6f4e11 3c231ffa33f83a1c cd29113fde32d168",
        ),
        (
            THREEFRY,
            [*PI_KEY[:2], PI_KEY[1], 0xC0AC29B7C97C50DD],
            PI,
            "a7e8fde591651bd9 baafd0c30138319b 84a5c1a729e685b9 901d406ccebc1ba4",
        ),
    ],
)
def test_known_answers(algorithm, key, counter, expected):
    (block,) = blocks(stream(key, counter, algorithm), 1)
    assert " ".join(f"{word:016x}" for word in block) == expected


@quick
@given(key=st.tuples(words, words), high=st.tuples(words, words, words))
def test_philox_matches_numpy(key, high):
    reference = np.random.Philox(key=np.array(key, "u8"), counter=np.array([0, *high], "u8"))
    ours = blocks(stream((*key, 0, 0), (1, *high)), 3)
    np.testing.assert_array_equal(ours.ravel(), reference.random_raw(12))


@quick
@given(left=words, right=words)
def test_the_portable_wide_product(left, right):
    with np.errstate(over="ignore"):
        assert multiply_wide(np.uint64(left), np.uint64(right)) == divmod(left * right, 2**64)


def variates(item, stream, shape, out):
    w0, w1, w2, w3 = random_words(stream, item, 0)
    out[0, item], out[1, item] = normal_pair(w0, w1)
    out[2, item], out[3, item] = uniform(w2), below(w3, 7)
    out[4, item] = gamma(stream, item, 1, shape)


@pytest.mark.parametrize(("algorithm", "shape"), [(PHILOX, 1.0), (THREEFRY, 12.5)])
def test_distributions(algorithm, shape):
    launch(variates, 200_000, stream(algorithm=algorithm), shape, out := np.empty((5, 200_000)))
    first, second, fractions, integers, gammas = out
    results = [
        scipy.stats.kstest(first, "norm"),
        scipy.stats.kstest(second, "norm"),
        scipy.stats.kstest(np.arctan2(first, second) / (2 * np.pi) + 0.5, "uniform"),
        scipy.stats.kstest(fractions, "uniform"),
        scipy.stats.chisquare(np.bincount(integers.astype(int), minlength=7)),
        scipy.stats.kstest(gammas, scipy.stats.gamma(shape).cdf),
    ]
    assert min(result.pvalue for result in results) > 1e-3


@quick
@given(first=words, second=words)
def test_a_normal_pair_is_box_muller_to_rounding(first, second):
    first, second = np.uint64(first), np.uint64(second)
    assert 0 < uniform(first) < 1
    angle = (uniform(second) - 0.5) * np.pi / 2
    expected = np.sqrt(-2 * np.log(uniform(first))) * np.abs([np.sin(angle), np.cos(angle)])
    np.testing.assert_allclose(np.sort(np.abs(normal_pair(first, second))), expected, rtol=2e-15)


def shuffle(item, bits, keys, out):
    key = keys[item]
    for index in range(out.shape[1]):
        out[item, index] = permute(index, out.shape[1], bits, key[0], key[1], key[2], key[3])


def permutations(size, count):
    out = np.empty((count, size), int)
    launch(shuffle, count, size.bit_length() // 2, blocks(stream(), count), out)
    return out


@quick
@given(size=st.integers(1, 5000))
def test_permute_is_a_bijection(size):
    assert (np.sort(permutations(size, 3)) == np.arange(size)).all()


@pytest.mark.parametrize("size", [4, 5, 9, 32, 101])
def test_any_two_items_share_a_half_about_as_often_as_in_a_shuffle(size):
    half = np.argsort(permutations(size, 20_000)) < size // 2
    together = (half.T.astype(float) @ half / len(half))[~np.eye(size, dtype=bool)]
    expected = (size // 2) * (size // 2 - 1) / (size * (size - 1))
    # The network is not an exactly uniform shuffle, and nothing relies on that.
    np.testing.assert_allclose(together, expected, rtol=0.3)
    np.testing.assert_allclose(half.mean(axis=0), size // 2 / size, rtol=0.1)
