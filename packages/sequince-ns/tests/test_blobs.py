import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats as st

from sequince import DensityError
from sequince_ns import NestedSamplingSMCResult, combine, sample

BOX = [st.uniform(-3, 6)] * 2
QUICK = {"seed": 0, "num_particles": 100, "effective_samples": 100, "precision": 0.05}
BUFFER = np.empty(2)


def of_one(x):
    if x[0] > 1:
        return -np.inf
    BUFFER[:] = x[0] + x[1], x[0] * x[1]
    return -0.5 * (x[0] * x[0] + x[1] * x[1]), BUFFER


def of_batch(x):
    first, second = x.T
    values = np.where(first > 1, -np.inf, -0.5 * (first * first + second * second))
    return values, first + second, first * second


def assert_blobs_match(result):
    samples, _, _, blobs = result.posterior
    assert np.array_equal(blobs, np.column_stack(of_batch(samples)[1:]))


@pytest.mark.parametrize("precision", [0.05, None])
def test_blobs_go_with_the_samples_and_change_nothing_else(tmp_path, precision):
    options, sizes = QUICK | {"precision": precision}, []
    plain = sample(lambda x: of_batch(x)[0], BOX, vectorized=True, **options)
    options |= {"blobs": True}
    batched = {"vectorized": True, "checkpoint": tmp_path / "run", **options}
    with ThreadPoolExecutor(2) as pool:
        results = [
            sample(lambda x: sizes.append(len(x)) or of_batch(x), BOX, **batched),
            sample(of_batch, BOX, **batched),
            sample(of_batch, BOX, vectorized=True, pool=pool, **options),
        ]
    results[0].save(tmp_path / "result.h5")
    for result in [*results, NestedSamplingSMCResult.load(tmp_path / "result.h5")]:
        assert (result.log_evidence, result.num_likelihood_calls) == (
            plain.log_evidence,
            sum(sizes),
        )
        assert_blobs_match(result)
    assert plain.posterior.blobs is None
    assert_blobs_match(sample(of_one, BOX, **options))
    assert_blobs_match(combine([results[0], sample(of_one, BOX, **options | {"seed": 1})]))


def test_blobs_stay_in_line_if_a_noisy_likelihood_is_zero_at_its_second_call():
    generator = np.random.default_rng(0)

    def noisy(x):
        return np.where(generator.random(len(x)) < 0.9, -(x * x).sum(axis=1), -np.inf), x

    options = QUICK | {"precision": None, "vectorized": True, "blobs": True}
    samples, _, _, blobs = sample(noisy, BOX, **options).posterior
    assert np.array_equal(blobs, samples)


@pytest.mark.parametrize(
    ("log_likelihood", "options", "message"),
    [
        (lambda x: -x @ x, {"blobs": True}, "must return a tuple"),
        (lambda x: (-x @ x, "text"), {"blobs": True}, "real numbers"),
        (lambda x: (-x @ x, x[x > 0]), {"blobs": True}, "shape"),
        (lambda x: (of_batch(x)[0], x.T), {"blobs": True, "vectorized": True}, "a row for each"),
        (of_one, {}, "blobs=True"),
    ],
)
def test_bad_blobs_are_named_in_the_first_calls(log_likelihood, options, message):
    calls = []

    def slow(x):
        calls.append(time.sleep(0.01))
        return log_likelihood(x)

    with pytest.raises(DensityError, match=message):
        sample(slow, BOX, **QUICK, **options)
    assert len(calls) <= 50
