import re

import numpy as np
import pytest
import scipy.stats

import ensemble as en
from sequince import ArgumentError, ReliabilityWarning

SLOW = {"seed": 0, "vectorized": True, "move": en.StretchMove()}


def least(result):
    return min(result.effective_sample_size.min(), result.tail_effective_sample_size.min())


def advised(caught):
    return int(re.search(r"nsweeps=(\d+)", str(caught[0].message))[1])


@pytest.mark.parametrize(("goal", "move"), [(5000, None), (3000, en.StretchMove())])
def test_it_stops_with_enough_and_half_as_long_would_not_do(start, normal, goal, move):
    options = {"seed": 1, "vectorized": True, "move": move}
    result = en.run(normal, start, 10**12, effective_samples=goal, **options)
    assert least(result) >= goal
    assert least(en.run(normal, start, result.state.sweep_count // 2, **options)) < goal


def test_means_and_tails_are_as_precise_as_asked(start, normal):
    scores, goal = [], 2000
    for seed in range(20):
        result = en.run(normal, start, 10**6, seed=seed, vectorized=True, effective_samples=goal)
        beyond = (result.samples() > scipy.stats.norm.isf(0.05)).mean(axis=0)
        tails = (beyond - 0.05) ** 2 / (0.05 * 0.95) * result.tail_effective_sample_size
        scores.extend(np.c_[result.samples().mean(axis=0) ** 2 * goal, tails])
    assert (np.mean(scores, axis=0) < 1 + 4 * np.sqrt(2 / len(scores))).all()


def test_a_slow_tail_counts_though_the_mean_is_quick():
    rng = np.random.default_rng(0)
    # Signs are fresh at every sweep, and sizes last for 20.
    sizes = np.repeat(abs(rng.normal(size=(200, 32, 1))), 20, axis=0)
    chain = sizes * rng.choice([-1, 1], sizes.shape)
    time = 1 + 19 * (0.025 - 0.05**2) / (0.05 * 0.95)
    assert en.diagnostics.tail_sample_size(chain, 0) == pytest.approx(chain.size / time, rel=0.15)


def test_it_thins_as_it_goes_and_resumes_exactly(start, normal, tmp_path, assert_same):
    whole = en.run(normal, start, 10**9, effective_samples=1300, **SLOW)
    assert whole.thin > 1
    assert len(whole.positions) <= 1024
    assert_same(whole, en.run(normal, start, whole.state.sweep_count, thin=whole.thin, **SLOW))
    options = SLOW | {"effective_samples": 1300, "checkpoint": tmp_path}
    for cap in 333, 1024, 1025, 1501:
        with pytest.warns(ReliabilityWarning):
            en.run(normal, start, cap, **options)
    for _ in range(2):
        assert_same(whole, en.run(normal, start, 10**9, **options))
    assert_same(whole, saved := en.read_chain(tmp_path))
    assert saved.thin == whole.thin
    more = en.run(normal, start, 10**9, **options | {"effective_samples": 4000})
    assert least(more) >= 4000
    fewer = en.run(normal, start, 10**9, **options | {"effective_samples": 10})
    assert_same(more, fewer)


def test_the_cap_is_reported_with_one_that_suffices(start, normal):
    options = {"seed": 0, "vectorized": True, "effective_samples": 20_000}
    with pytest.warns(ReliabilityWarning, match="of the 20000 effective") as caught:
        assert en.run(normal, start, 999, **options).state.sweep_count == 999
    assert least(en.run(normal, start, advised(caught), **options)) >= 20_000


@pytest.mark.parametrize(("nsweeps", "thin"), [(200, 1), (900, 3)])
def test_a_short_run_advises_a_length_that_suffices(start, normal, nsweeps, thin):
    with pytest.warns(ReliabilityWarning, match="too short") as caught:
        en.run(normal, start, nsweeps, thin=thin, **SLOW)
    assert en.run(normal, start, advised(caught), thin=thin, **SLOW).warnings == ()


def test_a_short_run_with_a_large_goal_gets_one_piece_of_advice(start, normal):
    with pytest.warns(ReliabilityWarning, match="of the 3000 effective") as caught:
        assert len(en.run(normal, start, 200, effective_samples=3000, **SLOW).warnings) == 1
    assert en.run(normal, start, advised(caught), effective_samples=3000, **SLOW).warnings == ()


def test_a_folder_says_whether_its_run_ended(start, normal, tmp_path):
    def interrupt(progress):
        raise KeyboardInterrupt

    options = {"seed": 0, "vectorized": True, "effective_samples": 500, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        en.run(normal, start, 10**6, callback=interrupt, **options)
    assert not en.read_chain(tmp_path).complete
    assert "has not ended" in en.read_chain(tmp_path).warnings[0]
    heard = []
    result = en.run(normal, start, 10**6, callback=heard.append, **options)
    assert heard[-1].done == result.state.sweep_count
    assert (en.read_chain(tmp_path).complete, en.read_chain(tmp_path).warnings) == (True, ())


@pytest.mark.parametrize("goal", [0, 2.5, "many"])
def test_a_bad_goal_is_refused(start, normal, goal):
    with pytest.raises(ArgumentError, match="effective_samples"):
        en.run(normal, start, 10, seed=0, effective_samples=goal)
