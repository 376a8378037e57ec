import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import smcx
from sequince import ArgumentError
from smcx.data import as_data

VALUES, INPUTS = np.random.default_rng(0).normal(size=(2, 30))
DAYS = pd.date_range("2021-03-15", periods=30)
CALENDARS = [
    DAYS,
    DAYS.date,
    DAYS.strftime("%Y-%m-%d"),
    DAYS.tz_localize("Europe/Paris"),
    DAYS - DAYS[0],
    pd.date_range("2021-03-27 12:00", periods=30, freq="h", tz="Europe/Paris"),
    *(
        pd.date_range("1999", periods=30, freq=f)
        for f in ("250ms", "W", "2W", "MS", "ME", "QE", "YS")
    ),
    pd.date_range("1999", periods=30, freq="MS") + pd.Timedelta(days=14),
    pd.period_range("1999", periods=30, freq="Q"),
]
WALK = 0, 1, 1, 1, 1, 1
ABSENT = [4, 5, 17]
GAPPED = np.where(np.isin(np.arange(30), ABSENT), np.nan, VALUES)
DROPPED = pd.Series(GAPPED, DAYS).dropna()
SHUFFLED = DROPPED.sample(frac=1, random_state=0)


def loglik(series, model=WALK, **options):
    return smcx.kalman_filter(*model, series, **options).marginal_loglik


@pytest.mark.parametrize("calendar", CALENDARS)
@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(absent=st.sets(st.integers(1, 28), max_size=7), order=st.permutations(range(30)))
def test_absent_periods_are_gaps_in_any_order(calendar, absent, order):
    values = np.where(np.isin(np.arange(30), list(absent)), np.nan, VALUES)
    series = pd.Series(values, calendar).iloc[order].dropna()
    emissions, inputs = as_data(series, pd.Series(INPUTS, calendar)[::-1])
    assert_array_equal(emissions[:, 0], values)
    assert_array_equal(inputs[:, 0], INPUTS)


def test_trading_days_have_no_gaps_and_business_months_do():
    days = pd.bdate_range("2021", periods=31).delete(7)
    assert_array_equal(as_data(pd.Series(VALUES, days))[0][:, 0], VALUES)
    months = pd.date_range("2021", periods=30, freq="BME")
    assert_array_equal(as_data(pd.Series(GAPPED, months).dropna())[0][:, 0], GAPPED)


@pytest.mark.parametrize(
    "times",
    [
        pd.to_timedelta(np.arange(30) / 30, unit="s"),
        pd.to_datetime(1.7e9 + 0.1 * np.arange(30), unit="s"),
    ],
)
def test_rounded_clock_times_are_evenly_spaced(times):
    series = pd.Series(GAPPED, times).dropna()
    assert_array_equal(as_data(series)[0][:, 0], GAPPED)
    stream = smcx.kalman_stream(*WALK)
    stream.extend(series[:4])
    stream.extend(series[4:])
    assert (stream.num_steps, stream.log_evidence) == (30, loglik(GAPPED))


def test_dated_terms_are_not_sorted_away_from_undated_emissions():
    newest_first = pd.Series(INPUTS, DAYS[::-1])
    for emissions in (VALUES, pd.Series(VALUES)):
        with pytest.raises(ArgumentError, match="emissions have none"):
            as_data(emissions, newest_first)
        with pytest.raises(ArgumentError, match="emissions have none"):
            loglik(emissions, inputs=newest_first, observation_input_matrix=2)
    assert_array_equal(as_data(VALUES, pd.Series(INPUTS, DAYS))[1][:, 0], INPUTS)
    drift = newest_first[1:]
    by_row = loglik(VALUES, transition_bias=drift.to_numpy())
    assert loglik(pd.Series(VALUES), transition_bias=drift) == by_row


@pytest.mark.parametrize(
    ("date", "message"),
    [
        ("2021-03-16", "2021-03-16 00:00:00 more than once"),
        ("2021-03-20 12:00", "unevenly spaced.*2021-03-20 12:00"),
        ("2221-03-20", "jump from.*2221"),
        (None, "no date in row 29"),
    ],
)
def test_bad_dates_are_named(date, message):
    with pytest.raises(ArgumentError, match=message):
        loglik(pd.Series(VALUES, DAYS[:29].append(pd.DatetimeIndex([date]))))


def test_inputs_and_observation_terms_follow_the_emissions():
    assert loglik(SHUFFLED) == loglik(GAPPED)
    dated = pd.Series(INPUTS, DAYS)
    seen = loglik(GAPPED, inputs=INPUTS, observation_input_matrix=2)
    for inputs in (dated, dated[DROPPED.index], dated[SHUFFLED.index].to_numpy()):
        assert loglik(SHUFFLED, inputs=inputs, observation_input_matrix=2) == seen
    assert loglik(SHUFFLED, observation_bias=2 * dated[DROPPED.index]) == pytest.approx(seen)
    with pytest.raises(ArgumentError, match="inputs has no row for 2021-03-19"):
        loglik(DROPPED, inputs=dated[DROPPED.index], transition_input_matrix=2)
    _, inputs = as_data(pd.Series(VALUES), pd.Series(INPUTS)[::-1])
    assert_array_equal(inputs[:, 0], INPUTS)


def test_a_transition_that_varies_takes_each_row_as_one_step():
    steps = DROPPED.index.diff().days[1:].to_numpy()
    assert loglik(DROPPED, (0, 1, 1, steps, 1, 1)) == pytest.approx(loglik(GAPPED))


def counter():
    """Its state is the time, and its log likelihood the sum of time × emission."""
    return lambda key, n: jnp.zeros(n), lambda key, x: x + 1, lambda y, x: jnp.sum(y) * x


def test_particle_filters_and_streams_follow_dates(tmp_path):
    expected = np.nansum(GAPPED * np.arange(30))
    assert smcx.bootstrap_filter(0, *counter(), SHUFFLED, 2).log_evidence == pytest.approx(expected)
    stream = smcx.kalman_stream(*WALK)
    stream.extend(DROPPED[:4])
    stream.save(tmp_path)
    stream = smcx.kalman_stream(*WALK).restore(tmp_path)
    stream.extend(DROPPED[4:5])
    with pytest.raises(ArgumentError, match="has reached 2021-03-21"):
        stream.extend(DROPPED[4:])
    stream.extend(DROPPED[5:][::-1])
    assert (stream.num_steps, stream.log_evidence) == (30, loglik(GAPPED))


@pytest.mark.parametrize("lost", [None, np.nan, pd.NA, np.ma.masked, np.ma.masked_all(2)])
def test_a_list_may_hold_masked_and_lost_rows(lost):
    rows = [lost, np.ma.masked_equal([1, -999], -999), [3, None]]
    assert_array_equal(as_data(rows)[0], [[np.nan, np.nan], [1, np.nan], [3, np.nan]])


def test_a_stream_of_pairs_may_start_with_none(tmp_path):
    def unpacking(emission, state):
        east, north = emission
        return (east + north) * state

    eye, rows = np.eye(2), [None, None, [1.0, 2.0]]
    plane = [0, 0], eye, eye, eye, eye, eye
    cases = [
        (lambda: smcx.kalman_stream(*plane), loglik(rows, plane)),
        (lambda: smcx.bootstrap_stream(0, *counter(), 2), 6),
        (lambda: smcx.bootstrap_stream(0, *counter()[:2], unpacking, 2), 6),
    ]
    for number, (make, expected) in enumerate(cases):
        stream, folder = make(), tmp_path / str(number)
        for row in rows:
            stream.update(row)
            stream.save(folder)
            stream = make().restore(folder)
        assert (stream.num_steps, stream.log_evidence) == (3, pytest.approx(expected))
