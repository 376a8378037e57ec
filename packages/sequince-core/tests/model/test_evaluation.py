import itertools
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sequince import BatchedLogDensity, BatchEvaluator, DensityError, Posterior
from sequince.model.evaluation import join

POINTS = np.random.default_rng(0).normal(size=(41, 3))


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2.0), np.array([2]), [2.0]])
def test_one_number_in_any_form(value):
    assert BatchEvaluator(lambda x: value)(POINTS[:2]).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.ones(3), r"shape \(3,\)"), ((1.0, 2.0), "tuple"), (None, "real"), (np.nan, "nan at")],
)
def test_anything_else_is_an_error(value, message):
    with pytest.raises(DensityError, match=message):
        BatchEvaluator(lambda x: value)(POINTS)


@pytest.mark.parametrize("blobs", [False, True])
def test_a_function_may_reuse_its_output_and_write_to_its_argument(blobs):
    value, blob, points = np.empty(1), np.empty(3), POINTS.copy()

    def function(x):
        value[:], blob[:], x[:] = x[0], x, 0
        return (value, blob) if blobs else value

    evaluated = BatchEvaluator(function, blobs=blobs).evaluate(points)
    np.testing.assert_equal(tuple(evaluated), (POINTS[:, 0], POINTS if blobs else None))
    np.testing.assert_array_equal(points, POINTS)
    with pytest.raises(DensityError, match="wrote to its argument"):
        BatchEvaluator(function, blobs=blobs, read_only=True)(points)


@pytest.mark.parametrize("inside", [lambda x: (0.0, x), lambda x: (0.0, *x), lambda x: (0, [*x])])
@pytest.mark.parametrize(
    "outside", [-np.inf, (-np.inf, np.nan), (-np.inf, None), (-np.inf, 0, ""), (-np.inf, [])]
)
def test_the_blob_of_a_point_outside_the_support_is_ignored(inside, outside):
    evaluator = BatchEvaluator(lambda x: inside(x) if x[0] < 0 else outside, blobs=True)
    expected = np.where(POINTS[:, :1] < 0, POINTS, np.nan)
    np.testing.assert_array_equal(evaluator.evaluate(POINTS).blobs, expected)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.floats(0, 0.3), min_size=1, max_size=5), st.integers(0, 40))
def test_the_timing_of_pieces_changes_no_value(seconds, start):
    evaluator = BatchEvaluator(lambda x: (x[1], x) if x[0] < 0 else -np.inf, blobs=True)
    expected = evaluator.evaluate(POINTS[start:])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.accumulate(itertools.cycle(seconds)).__next__)
        pieces = list(evaluator.pieces(POINTS, start))
    np.testing.assert_equal(join(pieces), expected)


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, DensityError)])
def test_an_exception_shows_its_point_in_every_form(raised, seen):
    def function(*arrays):
        if (arrays[-1] == 7).any():
            raise raised
        return 0.0

    points = np.array([[1.0, 2.0], [7.0, 8.0], [3.0, 4.0]])
    with pytest.raises(seen, match=r"at \[7.0, 8.0\]"):
        BatchEvaluator(function)(points)
    for evaluate in (
        BatchEvaluator(function, vectorized=True),
        BatchEvaluator(BatchedLogDensity(function, function)),
        Posterior(function, function).prior_at,
    ):
        with pytest.raises(seen, match=r"\[7. 8.\]"):
            evaluate(points)
