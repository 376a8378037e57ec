import itertools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import norm
from numpy.testing import assert_array_equal

import smcx
from sequince import ArgumentError, CheckpointError, DensityError, ReliabilityWarning
from smcx import likelihood

SERIES = np.random.default_rng(0).normal(size=(12, 2))
SERIES[[4, 5, 8]] = np.nan
INPUTS = np.sin(np.arange(12.0))


def initial(key, count, *input_t):
    return {"level": jr.normal(key, (count, 2)), "age": jnp.zeros(count, int)}


def move(key, state, *others):
    level = 0.9 * state["level"] + 0.3 * sum(others) + 0.7 * jr.normal(key, (2,))
    return {"level": level, "age": state["age"] + 1}


def log_move(state, previous, *others):
    return norm.logpdf(state["level"], 0.9 * previous["level"] + 0.3 * sum(others), 0.7).sum()


def log_observation(emission, state, *others):
    return norm.logpdf(emission, state["level"], 0.8).sum()


def start(time, emission, input_t, key):
    return step(initial(key, 50), time, emission, input_t, key)


def step(cloud, time, emission, input_t, key):
    cloud = jax.vmap(move, (0, 0, None))(jr.split(key, 50), cloud, input_t * time.astype(float))
    log_weights, total = smcx.log_normalize(cloud["level"][:, 0])
    return cloud, smcx.ParticleFilterRecord(cloud, log_weights, jnp.arange(50), total)


MODEL = initial, move, log_observation
KINDS = {
    "bootstrap": (smcx.bootstrap_filter, smcx.bootstrap_stream, MODEL),
    "auxiliary": (smcx.auxiliary_filter, smcx.auxiliary_stream, (*MODEL, log_observation)),
    "guided": (
        smcx.guided_filter,
        smcx.guided_stream,
        (initial, move, lambda y, x, old, u: log_move(x, old, y, u), log_move, log_observation),
    ),
    "liu_west": (
        smcx.liu_west_filter,
        smcx.liu_west_stream,
        (*MODEL, log_observation, lambda key, count: jr.normal(key, (count, 2))),
    ),
    "custom": (smcx.run_particle_filter, smcx.particle_stream, (start, step)),
}


def require_the_bits_of_one_pass(kind, cuts, folder):
    run, make, model = KINDS[kind]
    count = () if kind == "custom" else (50,)
    whole = run(7, *model, SERIES, *count, inputs=INPUTS, summary_fn=lambda r: r.log_weights[0])
    stream = make(7, *model, *count, summary_fn=lambda r: r.log_weights[0])
    for begin, end in itertools.pairwise(cuts):
        if end - begin == 1:
            part = stream.update(SERIES[begin], INPUTS[begin])
        else:
            part = stream.extend(SERIES[begin:end], INPUTS[begin:end])
        for ours, theirs in zip(*map(jax.tree.leaves, (part, whole)), strict=True):
            if ours.ndim:
                assert_array_equal(ours, np.asarray(theirs)[begin:end])
        if begin == cuts[1]:
            stream.save(folder)
            stream = make(99, *model, *count, summary_fn=lambda r: r.log_weights[0]).restore(folder)
    assert (stream.num_steps, stream.marginal_loglik) == (12, whole.marginal_loglik)
    assert part.marginal_loglik_variance == whole.marginal_loglik_variance


@pytest.mark.slow
@pytest.mark.rounding
def test_chunks_and_a_restart_give_the_bits_of_one_pass(tmp_path):
    require_the_bits_of_one_pass("bootstrap", [0, 3, 6, 9, 12], tmp_path)


@pytest.mark.rounding
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auxiliary", "guided", "liu_west", "custom"])
def test_every_filter_streams_to_the_same_bits(kind, tmp_path):
    with jax.enable_x64(kind in ("guided", "auxiliary")):
        require_the_bits_of_one_pass(kind, [0, 1, 3, 4, 5, 6, 8, 9, 11, 12], tmp_path)


@pytest.mark.rounding
@pytest.mark.slow
def test_a_series_of_two_streams_to_the_same_bits():
    whole = smcx.bootstrap_filter(7, *MODEL, SERIES[:2], 50, inputs=INPUTS[:2])
    part = smcx.bootstrap_stream(7, *MODEL, 50).extend(SERIES[:2], INPUTS[:2])
    jax.tree.map(assert_array_equal, part, whole)


@pytest.mark.rounding
@pytest.mark.slow
def test_a_guided_stream_that_starts_with_gaps_rejoins_one_pass(tmp_path):
    run, make, model = KINDS["guided"]
    series = np.r_[np.full((3, 2), np.nan), SERIES[:3]]
    whole = run(7, *model, series, 50, inputs=INPUTS[:6])
    stream = make(7, *model, 50)
    stream.update(series[0], INPUTS[0])
    stream.update(None, INPUTS[1])
    stream.save(tmp_path)
    stream = make(7, *model, 50).restore(tmp_path)
    parts = [stream.extend(series[rows], INPUTS[rows]) for rows in (slice(2, 4), slice(4, 6))]
    assert stream.marginal_loglik == whole.marginal_loglik
    weights = np.concatenate([part.filtered_log_weights for part in parts])
    assert_array_equal(weights, whole.filtered_log_weights[2:])


def level_stream(count=4, size=1):
    def density(emission, state):
        return jnp.log(emission[0])

    return smcx.bootstrap_stream(
        0, lambda k, n: jnp.zeros((n, size)), lambda k, x: x, density, count
    )


def test_gaps_in_any_form_and_failures_leave_the_stream_sound():
    stream = level_stream()
    for value in (2, None, pd.NA, np.nan, [3.0]):
        stream.update(value)
    with pytest.raises(DensityError, match="step 5"):
        stream.update(-1)
    with pytest.raises(ArgumentError, match=r"shape \(1,\).*shape \(2,\).*extend"):
        stream.update([1, 2])
    with pytest.raises(ArgumentError, match="inputs must be None"):
        stream.update(1, 2)
    assert (stream.num_steps, stream.marginal_loglik) == (5, pytest.approx(math.log(6)))
    with pytest.warns(ReliabilityWarning, match="step 5"):
        stream.update(0)
    assert repr(stream) == "Stream(bootstrap filter, num_steps=6, marginal_loglik=-inf)"


def test_a_mistake_at_the_start_of_a_stream_shows_its_remedy():
    with pytest.raises(ArgumentError, match=r"no option inputs.*update or extend"):
        smcx.bootstrap_stream(0, *MODEL, 50, inputs=INPUTS)


def test_a_list_may_hold_the_gaps_of_pandas():
    assert_array_equal(smcx.data.as_series("y", [1, pd.NA, None]), [[1], [np.nan], [np.nan]])
    assert_array_equal(smcx.data.as_series("y", [[1, pd.NA]]), [[1, np.nan]])


def test_a_saved_state_is_neither_overwritten_nor_given_to_another_model(tmp_path):
    stream = level_stream()
    stream.save(tmp_path)
    assert level_stream().restore(tmp_path).num_steps == 0
    stream.update(2)
    stream.save(tmp_path)
    for other in (level_stream(count=5), level_stream(size=2)):
        with pytest.raises(CheckpointError, match=r"another shape.*\(4,"):
            other.restore(tmp_path)
    with pytest.raises(CheckpointError, match="bootstrap filter; this is a custom"):
        smcx.particle_stream(0, start, step).restore(tmp_path)
    with pytest.raises(CheckpointError, match=r"already holds.*restore"):
        level_stream().save(tmp_path)
    assert level_stream().restore(tmp_path).marginal_loglik == stream.marginal_loglik


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sets(st.integers(1, 999)))
def test_the_running_sum_is_accurate_however_it_is_split(seed, cuts):
    terms = np.random.default_rng(seed).normal(-1, 3, 1000).astype(np.float32)
    stream = smcx.Stream(
        "sum",
        lambda emissions, inputs: (),
        lambda carry, time, rows, inputs: (
            carry,
            SimpleNamespace(log_evidence_increments=rows[:, 0]),
        ),
    )
    for chunk in np.split(terms, sorted(cuts)):
        stream.extend(chunk)
    assert stream.marginal_loglik == jax.jit(likelihood.total)(terms)
    assert stream.marginal_loglik == pytest.approx(terms.sum(dtype=float), rel=1e-7)
