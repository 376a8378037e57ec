import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import ensemble as en
from sequince import ArgumentError, DensityError, MemoryLimitError


def test_state_before_the_first_sweep(start, normal):
    state = en.initialize(0, normal, start)
    now = en.current_state(en.step(state, 0))
    assert (now.move_index, now.sweep_count, now.blobs) == (-1, 0, None)
    assert now.walker_ids.tolist() == list(range(21))
    for array in now.accepted, now.attempts, now.acceptances, now.acceptance_probabilities:
        assert not array.any()
    np.testing.assert_array_equal(now.candidates, start)
    np.testing.assert_array_equal(now.candidate_logdensities, normal(start))
    assert en.sample(state, 0).positions.shape == (0, 21, 3)


def test_sample_records_what_stepping_sees(start, normal, every_move):
    chain = en.sample(en.initialize(0, normal, start, move=every_move), 30)
    state, before = en.initialize(0, normal, start, move=every_move), start
    for sweep in range(30):
        assert en.step(state) is state
        now = en.snapshot(state)
        assert (now.move_index, now.sweep_count) == (chain.move_indices[sweep], sweep + 1)
        np.testing.assert_array_equal(now.positions, chain.positions[sweep])
        np.testing.assert_array_equal(now.accepted, chain.accepted[sweep])
        np.testing.assert_array_equal(now.candidate_logdensities, normal(now.candidates))
        expected = np.where(now.accepted[:, None], now.candidates, before)
        np.testing.assert_array_equal(now.positions, expected)
        before = now.positions
    np.testing.assert_array_equal(chain.logdensities, normal(chain.positions))
    np.testing.assert_array_equal(now.attempts, 21 * np.bincount(chain.move_indices, minlength=7))
    moved = np.bincount(chain.move_indices, chain.accepted.sum(axis=1), 7)
    np.testing.assert_array_equal(now.acceptances, moved)


def test_thinning_keeps_every_kth_sweep(start, normal, assert_same):
    *full, ids = en.sample(en.initialize(0, normal, start), 20)
    state = en.initialize(0, normal, start)
    assert_same(en.sample(state, 20, thin=3), [*(array[2::3] for array in full), ids])
    assert en.current_state(state).sweep_count == 20


def test_ownership(start, normal, assert_same):
    given, values, ids = start.copy(), normal(start), np.arange(21)
    state = en.initialize(0, normal, given, logdensities=values, walker_ids=ids)
    given[:], values[:], ids[:] = 0, 0, 0
    borrowed, kept, chain = en.current_state(state), en.snapshot(state), en.sample(state, 2)
    np.testing.assert_array_equal(kept.positions, start)
    np.testing.assert_array_equal(borrowed.positions, chain.positions[-1])
    assert borrowed.sweep_count == 0
    assert not any(part.flags.writeable for part in borrowed if isinstance(part, np.ndarray))
    for array in *chain, *(part for part in kept if isinstance(part, np.ndarray)):
        assert array.flags.owndata
        array[...] = 0
    assert_same(en.snapshot(state), en.snapshot(en.step(en.initialize(0, normal, start), 2)))


def test_a_copied_state_is_independent(start, normal, every_move, assert_same):
    state = en.step(en.initialize(0, normal, start, move=every_move), 5)
    twin = copy.deepcopy(state)
    assert_same(en.sample(state, 9), en.sample(twin, 9))


def test_cached_values_are_not_evaluated_or_narrowed(start):
    values = np.full(21, 1 + 1e-12)
    state = en.initialize(0, pytest.fail, list(start.astype(np.float32)), logdensities=values)
    assert en.current_state(state).positions.dtype == np.float32
    np.testing.assert_array_equal(en.current_state(state).logdensities, values)


@pytest.mark.parametrize("form", [np.ndarray.tolist, pd.DataFrame, np.asfortranarray, list])
def test_any_ordinary_form_of_start(start, normal, form, assert_same):
    whole = (5 * start).astype(int)
    expected = en.sample(en.initialize(0, normal, whole.astype(float)), 3)
    assert_same(en.sample(en.initialize(np.int64(0), normal, form(whole)), 3.0), expected)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (np.ones((8, 2)), "rank 0"),
        (np.full((7, 2), 0.1), "rank 0"),
        (np.outer(np.linspace(0, 1, 9), [0.1, 0.7]) + 1e6, "rank 1"),
        (np.outer(np.linspace(0, 1, 9), [0.1, 0.7]).astype(np.float32), "rank 1"),
        (np.eye(3), "rank 2"),
        ([[0, 1], [1], [2, 2]], "rectangular"),
        ([[0, 1], [1, np.nan], [2, 2]], "row 1"),
        (np.eye(3) * 1j, "real"),
        (np.empty((4, 0)), "shape"),
        ([1, 2, 3], "shape"),
    ],
)
def test_bad_positions(normal, positions, message):
    with pytest.raises(ArgumentError, match=message):
        en.validate_positions(positions)
    with pytest.raises(ArgumentError, match=message):
        en.initialize(0, normal, positions)


def test_full_rank_in_any_units(start):
    for positions in start * [1e-300, 1, 1e300], 1 + 1e-12 * start, (1 + 1e-5 * start).astype("f4"):
        before = positions.copy()
        assert en.validate_positions(positions) is None
        np.testing.assert_array_equal(positions, before)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("logdensities", [[0] * 20, [np.nan] * 21, [np.inf] * 21]),
        ("walker_ids", [range(20), [1] * 21, range(-1, 20), np.arange(21) / 2]),
        ("move", ["stretch", en.StretchMove]),
        ("executor", ["serial"]),
    ],
)
def test_bad_options(start, normal, name, values):
    for value in values:
        with pytest.raises(ArgumentError, match=name):
            en.initialize(0, normal, start, **{name: value})


@pytest.mark.parametrize("function", [en.step, en.sample])
def test_a_bad_count_leaves_the_state_valid(start, normal, function):
    state = en.initialize(0, normal, start)
    for count in -1, 1.5, True, en.Philox(0):
        with pytest.raises(ArgumentError, match="nsweeps"):
            function(state, count)
    with pytest.raises(MemoryLimitError, match="GiB"):
        en.sample(state, 10**13)
    assert en.current_state(en.step(state)).sweep_count == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_invalidates_the_state(start, error):
    def density(x):
        raise error

    state = en.initialize(0, density, start, logdensities=np.zeros(21))
    with pytest.raises(error):
        en.step(state)
    for use in (
        en.step,
        en.current_state,
        en.snapshot,
        lambda state: en.step(state, 0),
        lambda state: en.sample(state, 0),
        lambda state: en.synchronize(state, start, np.zeros(21)),
    ):
        with pytest.raises(en.InvalidStateError, match="fresh state"):
            use(state)


def test_a_state_cannot_be_read_in_the_middle_of_a_sweep(start):
    state = en.initialize(0, lambda x: en.snapshot(state), start, logdensities=np.zeros(21))
    with pytest.raises(en.InvalidStateError, match="middle of a sweep"):
        en.step(state)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.nan, "nan for walker 0 at the start"),
        (np.zeros(3), r"shape \(3,\)"),
        ((0.0, 1.0), "a tuple"),
        (None, "real numbers"),
        ("1.0", "real numbers"),
        (1j, "real numbers"),
    ],
)
def test_a_density_that_returns_the_wrong_thing(start, value, message):
    with pytest.raises(DensityError, match=message):
        en.initialize(0, lambda x: value, start)


def test_a_density_may_keep_its_argument(start, normal):
    seen = []
    en.step(en.initialize(0, lambda x: seen.append((x, x.copy())) or normal(x), start), 3)
    assert len(seen) == 4 * 21
    assert all((kept == copied).all() for kept, copied in seen)


def test_external_addresses(start, normal, every_move):
    def after(rng, index=0, seed=0):
        state = en.initialize(en.Threefry(seed), normal, start, move=every_move)
        return en.snapshot(en.step(state, rng=rng, proposal_index=index)).candidates.tobytes()

    root = en.Threefry(5)
    assert after(root, seed=1) == after(root, seed=2)
    deep = root.partition(0).partition(0).partition(0).partition(0)
    outcomes = [
        after(root),
        after(root, 1),
        after(root.partition(1)),
        after(deep),
        after(None, seed=5),
    ]
    assert len(set(outcomes)) == len(outcomes)


def test_an_external_sweep_takes_the_place_of_a_standalone_one(start, normal, assert_same):
    cycle = en.MoveMixture([en.StretchMove(), en.DEMove()], [1, 2], schedule="cycle")
    states = [en.initialize(0, normal, start, move=cycle) for _ in range(2)]
    en.step(states[0], rng=en.Philox(9))
    en.step(states[1])
    first, second = (en.sample(en.synchronize(s, start, normal(start)), 3) for s in states)
    assert_same(first, second)
    assert first.move_indices.tolist() == [1, 1, 0]


def test_an_inner_mixture_selects_with_purpose_two(start, normal):
    mixture = en.MoveMixture([en.StretchMove(), en.DEMove()], [1, 1])
    state = en.initialize(0, normal, start, move=mixture)
    for index in range(20):
        rng = en.Philox(4, (0, 0, 0, index))
        chosen = en.current_state(en.step(state, rng=rng)).move_index
        assert chosen == rng.partition(2).random_raw(1)[0] >> np.uint64(63)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rng": en.Threefry(0)}, "must be a Philox"),
        ({"rng": en.Philox(0, (0,) * 5)}, "two partition levels"),
        ({"rng": "0"}, "integer or a random generator"),
        ({"rng": 0, "proposal_index": -1}, "proposal_index"),
        ({"rng": 0, "nsweeps": 2}, "one sweep"),
        ({"proposal_index": 1}, "pass rng"),
    ],
)
def test_bad_addresses(start, normal, options, message):
    state = en.initialize(0, normal, start)
    with pytest.raises(ArgumentError, match=message):
        en.step(state, **options)
    assert en.current_state(state).sweep_count == 0


@pytest.mark.parametrize("kind", [en.Philox, en.Threefry])
def test_generators(kind):
    root = kind(2**100)
    streams = [root, kind(0), root.partition(0), root.partition(1), root.partition(0).partition(0)]
    words = np.concatenate([stream.random_raw(1001) for stream in streams])
    assert len(np.unique(words)) == 5005
    assert scipy.stats.kstest(words / 2**64, "uniform").pvalue > 1e-3
    assert root.numpy().random() == kind(2**100).numpy().random() != kind(0).numpy().random()
    for make in lambda: kind(-1), lambda: kind(2**256), lambda: kind(0, (0,) * 6).partition(0):
        with pytest.raises(ArgumentError):
            make()


def test_philox_is_numpys():
    # NumPy adds one to its counter before the first block.
    reference = np.random.Philox(key=2**100 + 7, counter=(4 << 96) - 1).random_raw(10)
    np.testing.assert_array_equal(en.Philox(2**100 + 7).partition(3).random_raw(10), reference)


def test_synchronize(start, normal, every_move, assert_same):
    state = en.step(en.initialize(0, normal, start, move=every_move), 4)
    before, new = en.snapshot(state), np.ones_like(start)
    assert en.synchronize(state, new, np.full(21, 7)) is state
    new[:] = 2
    expected = before._replace(
        positions=1,
        candidates=1,
        logdensities=7,
        candidate_logdensities=7,
        accepted=False,
        acceptance_probabilities=0,
        move_index=-1,
    )
    assert_same(en.current_state(state), expected)
    now = en.current_state(state)
    for positions, values, message in [
        (now.candidates[::-1], np.zeros(21), "borrowed"),
        (list(now.positions), np.zeros(21), "borrowed"),
        (start, now.logdensities, "borrowed"),
        (start[1:], np.zeros(20), "shape"),
        (start, np.full(21, np.nan), "finite"),
        (start * np.inf, np.zeros(21), "finite"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            en.synchronize(state, positions, values)
    assert_same(en.current_state(state), expected)


def test_blobs_follow_their_walkers(start, normal):
    buffer = np.empty((2, 3))

    def density(x):
        buffer[:] = x, 2 * x
        return (normal(x), buffer) if x[0] > -1 else -np.inf

    state = en.initialize(0, density, start, blobs=True)
    chain = en.sample(state, 20)
    inside = np.where(chain.positions[..., :1] > -1, chain.positions, np.nan)
    np.testing.assert_array_equal(chain.blobs, np.stack([inside, 2 * inside], axis=2))
    with pytest.raises(ArgumentError, match="blobs"):
        en.synchronize(state, start, normal(start))
    en.synchronize(state, start, normal(start), blobs=np.ones((21, 2, 3)))
    assert (en.current_state(state).blobs == 1).all()
    with pytest.raises(DensityError, match="tuple"):
        en.initialize(0, normal, start, blobs=True)


@pytest.mark.parametrize("placeholder", [np.nan, None, 0, [np.nan] * 2])
def test_any_blob_will_do_where_the_density_is_zero(start, normal, placeholder):
    def density(x):
        return (normal(x), 2 * x) if x[0] > -1 else (-np.inf, placeholder)

    chain = en.sample(en.initialize(0, density, start, blobs=True), 20)
    inside = chain.logdensities[..., None] > -np.inf
    np.testing.assert_array_equal(chain.blobs, np.where(inside, 2 * chain.positions, np.nan))


def test_a_numpy_generator_is_a_seed(start, normal):
    def positions(rng):
        state = en.step(en.initialize(rng, normal, start))
        other = en.step(en.initialize(en.Threefry(0), normal, start), rng=rng)
        return [en.snapshot(each).positions.tobytes() for each in (state, other)]

    rng = np.random.default_rng(5)
    first, second = positions(rng), positions(rng)
    assert first == positions(np.random.default_rng(5))
    assert len({*first, *second}) == 4


def test_blobs_may_be_flags_and_must_keep_their_shape(start, normal):
    chain = en.sample(en.initialize(0, lambda x: (normal(x), x[0] > 0), start, blobs=True), 5)
    np.testing.assert_array_equal(chain.blobs, chain.positions[..., 0] > 0)
    with pytest.raises(DensityError, match="same shape"):
        en.initialize(0, lambda x: (normal(x), x[x > 0]), start, blobs=True)


def test_step_keeps_no_history_and_memory_is_linear(normal):
    density = en.BatchedLogDensity.from_vectorized(normal)

    def peak(nwalkers, nsweeps):
        start = np.random.default_rng(0).normal(size=(nwalkers, 4))
        tracemalloc.start()
        try:
            en.step(en.initialize(0, density, start, move=en.default_move(nwalkers, 4)), nsweeps)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    en.initialize(0, density, np.eye(8, 4))
    assert peak(1000, 300) < 1.1 * peak(1000, 3)
    assert peak(16_000, 3) < 17 * peak(1000, 3)
