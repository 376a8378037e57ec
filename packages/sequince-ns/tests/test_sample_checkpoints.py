"""Stopping `sample` anywhere, and going on."""

import math
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.stats as st

import sequince
from sequince import CheckpointError, Prior, ResultError, read_checkpoint
from sequince_ns import NestedSamplingSMCResult, sample

BOX = {"a": st.uniform(-10, 20), "b": st.uniform(-10, 20)}
FORMAT_1 = Path(__file__).parent / "results" / "format1"


def two_modes(x):
    return np.logaddexp(-0.5 * ((x + 2) ** 2).sum(axis=1), 6 - 200 * ((x - 3) ** 2).sum(axis=1))


def comb(x):
    return 6 * np.cos(7 * x[:, 0]) - 2 * ((x - 1) ** 2).sum(axis=1)


class StoppedError(Exception):
    pass


class Limited:
    """A likelihood that is interrupted once it has made so many calls."""

    def __init__(self, function, calls):
        self.function, self.calls = function, calls

    def __call__(self, x):
        self.calls -= len(x)
        if self.calls < 0:
            raise StoppedError
        return self.function(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options"),
    [(two_modes, {}), (lambda x: comb(x * [6, 1]), {}), (two_modes, {"precision": None})],
    ids=["smooth", "rugged", "plain"],
)
def test_a_run_that_is_interrupted_again_and_again_gives_the_same_bits(tmp_path, function, options):
    options |= {"seed": 0, "vectorized": True, "num_particles": 150, "effective_samples": 500}
    expected = sample(function, BOX, **options)
    # Each job may make more calls than the last, so the interruptions fall in every stage.
    for share in np.linspace(0.05, 1.0, 20):
        likelihood = Limited(function, share * expected.num_likelihood_calls)
        try:
            sample(likelihood, BOX, checkpoint=tmp_path, **options)
        except StoppedError:
            continue
    for resumed in (
        sample(Limited(function, 100), BOX, checkpoint=tmp_path, **options),
        sequince.load(tmp_path),
    ):
        assert (resumed.summary(), str(resumed.search)) == (
            expected.summary(),
            str(expected.search),
        )
        np.testing.assert_equal(resumed.posterior_samples(), expected.posterior_samples())


def test_slow_calls_are_kept_before_the_first_level(tmp_path):
    def job(calls):
        seen = []

        def slow(x):
            if len(seen) == calls:
                raise StoppedError
            time.sleep(0.02)
            seen.append(x[0])
            return -x @ x

        with pytest.raises(StoppedError):
            sample(slow, BOX, seed=0, num_particles=200, checkpoint=tmp_path)
        return set(seen)

    # A few points check the likelihood, and the last fifth of a second's calls were not yet kept.
    assert len(job(60) & job(60)) < 30


def test_an_unfinished_run_is_partial(tmp_path):
    with pytest.raises(StoppedError):
        sample(Limited(two_modes, 20_000), BOX, seed=0, vectorized=True, checkpoint=tmp_path)
    assert not sequince.load(tmp_path).complete
    result = NestedSamplingSMCResult(read_checkpoint(tmp_path), prior=Prior(BOX))
    for method in (result.posterior_samples, result.table, result.draws):
        with pytest.raises(ResultError, match="partial=True"):
            method()
    assert result.draws(partial=True).min() < -3


def test_a_tighter_precision_reuses_every_call(tmp_path):
    options = {"seed": 0, "vectorized": True, "num_particles": 200, "checkpoint": tmp_path}
    rough = sample(two_modes, BOX, **options)
    likelihood = Limited(two_modes, 10**6)
    fine = sample(likelihood, BOX, precision=0.003, **options)
    assert fine.log_evidence_error <= 0.003 < rough.log_evidence_error
    assert (
        0 < 10**6 - likelihood.calls - (fine.num_likelihood_calls - rough.num_likelihood_calls) < 50
    )


@pytest.mark.parametrize("precision", [0.05, None])
def test_a_wider_support_is_noticed(tmp_path, precision):
    def run(edge):
        def log_likelihood(x):
            return np.where((x[:, 0] > 0) & (x[:, 0] < edge), -0.5 * (x[:, 0] - 5) ** 2, -np.inf)

        options = {"seed": 0, "vectorized": True, "num_particles": 100, "precision": precision}
        return sample(log_likelihood, BOX, checkpoint=tmp_path, **options)

    run(2)
    with pytest.raises(CheckpointError, match="has changed"):
        run(10)


def normal(x):
    return -0.5 * (x * x).sum(axis=-1) - np.log(2 * np.pi)


def with_blobs(x):
    return normal(x), x[:, 0] * x[:, 1]


# The figures that the release printed when it wrote the files.
OLD = {"seed": 0, "vectorized": True, "num_particles": 48}
OLD_GOAL = {"precision": 0.05, "effective_samples": 100, "max_refinement_calls": 1000}
REFINED = (-5.994699250680975, 0.019725716899508108, 1391)
PLAIN = (-6.2679122317836695, 0.1999882705488768, 2186)
PIPELINE = (-5.894148637845921, 0.31278678519205894, 1807)


def figures(result):
    return result.log_evidence, result.log_evidence_error, result.num_likelihood_calls


@pytest.mark.parametrize(("name", "expected"), [("refined.h5", REFINED), ("pipeline.h5", PIPELINE)])
def test_a_result_of_format_1_opens_whole(tmp_path, name, expected):
    sequince.load(FORMAT_1 / name).save(tmp_path / name)
    for result in (sequince.load(FORMAT_1 / name), sequince.load(tmp_path / name)):
        assert figures(result) == pytest.approx(expected, rel=1e-9)
        samples, _, log_likelihoods, blobs = result.posterior
        assert (result.names, result.complete) == (("a", "b"), True)
        assert log_likelihoods == pytest.approx(normal(samples))
        assert name == "pipeline.h5" or blobs == pytest.approx(with_blobs(samples)[1])
        level = result.levels()[3]
        assert level.log_likelihoods == pytest.approx(normal(level.particles))


@pytest.mark.parametrize(
    ("name", "function", "options", "expected"),
    [
        ("finished", with_blobs, OLD_GOAL | {"blobs": True}, REFINED),
        ("plain-finished", normal, {"precision": None}, PLAIN),
    ],
)
def test_a_finished_checkpoint_of_format_1_gives_its_result(
    tmp_path, name, function, options, expected
):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    loaded = sequince.load(folder)
    assert loaded.complete
    assert figures(loaded) == pytest.approx(expected, rel=1e-9)
    with pytest.raises(sequince.ResultError, match="Call sample again"):
        loaded.draws()
    result = sample(Limited(function, 50), BOX, checkpoint=folder, **OLD, **options)
    assert figures(result) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("exploring", OLD_GOAL | {"vectorized": False}),
        ("refining", OLD_GOAL),
        ("plain-unfinished", {"precision": None}),
    ],
)
def test_an_unfinished_checkpoint_of_format_1_goes_on(tmp_path, assert_near, name, options):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    before = read_checkpoint(folder).as_nested_sampling_result().levels()
    assert not sequince.load(folder).complete
    result = sample(normal, BOX, checkpoint=folder, **OLD | options)
    assert sequince.load(folder).table() == result.table()
    assert_near(result, -2 * math.log(20), 0.05 if options["precision"] else 0.3)
    assert result.levels()[: len(before)] == before
    assert figures(sample(Limited(normal, 50), BOX, checkpoint=folder, **OLD | options)) == figures(
        result
    )
