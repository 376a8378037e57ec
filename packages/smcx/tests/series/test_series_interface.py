"""Dates, files, many series and bad input."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from dateutil.tz import tzoffset
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_index_equal
from scipy import stats

import sequince
from sequince import ArgumentError, MemoryLimitError, ReliabilityWarning, Samples
from smcx.series import ARIMA, Cycle, Level, Noise, Regression, Season, Trend, many

RNG = np.random.default_rng(0)
X = RNG.normal(size=(66, 2))
Y = RNG.normal(size=66).cumsum() + RNG.normal(size=66)
MODEL = Level() + Noise()
CALENDARS = [
    pd.date_range("2020-01-31", periods=66, freq="ME", name="month"),
    pd.date_range("2020-01-01", periods=66, freq="MS") + pd.Timedelta(days=14),
    pd.date_range("2020-02-01", periods=66, freq="D", tz="Europe/Berlin"),
    pd.date_range("2020-01-01", periods=66, freq="15min"),
    pd.date_range("2020-01-05", periods=66, freq="W"),
    pd.period_range("2000Q1", periods=66, freq="Q"),
    pd.timedelta_range(0, periods=66, freq="2s"),
]


@pytest.mark.parametrize("dates", CALENDARS, ids=lambda dates: str(dates[1]))
def test_shuffled_dates_with_gaps_are_an_array_with_nan(dates, tmp_path):
    model, y = MODEL + Regression(), Y + X @ [2, -1]
    rows = RNG.permutation(np.setdiff1d(np.arange(50), [7, 8, 30]))
    inputs = pd.DataFrame(X, dates, columns=["a", "b"])
    fitted = model.fit(pd.Series(y, dates).iloc[rows], inputs)
    fitted.save(tmp_path / "fit.h5")
    updated = sequince.load(tmp_path / "fit.h5").update(pd.Series(y, dates)[52:60], inputs)
    gappy = np.where(np.isin(np.arange(66), [7, 8, 30, 50, 51]), np.nan, y)
    plain = model.fit(gappy[:50], X[:50]).update(gappy[50:60], X[50:60])
    assert_allclose([*updated.params.values()], [*plain.params.values()])
    assert updated.log_likelihood == pytest.approx(plain.log_likelihood)
    forecast = updated.forecast(6, inputs[["b", "a"]])
    assert list(forecast.index) == list(dates[60:])
    assert forecast.index.name == dates.name
    assert_allclose(forecast, plain.forecast(6, X[60:]).tolist())
    assert list(updated.components().index) == list(updated.residuals().index) == list(dates[:60])


def test_other_labels_go_on():
    years = MODEL.fit(pd.Series(Y, np.arange(1900, 2230, 5))).update(3).forecast(2)
    assert list(years.index) == [2235, 2240]
    days = pd.bdate_range("2024-01-01", periods=69)
    trading = MODEL.fit(pd.Series(Y[:64], days[:65].delete(10))).forecast(4)
    assert_index_equal(trading.index, days[65:])
    assert list(MODEL.fit(pd.Series(Y, map("row {}".format, range(66)))).forecast(1).index) == [66]


def test_an_update_keeps_the_parameters_unless_asked():
    first = MODEL.fit(Y[:40].tolist())
    kept, whole = first.update(Y[40:]), MODEL.fit(Y)
    assert kept.params == first.params
    assert kept.log_likelihood == pytest.approx(MODEL.log_likelihood(Y)(first.params))
    assert first.update(Y[40:], refit=True).params == whole.params
    assert len(first.residuals()) == 40


def test_every_component_survives_a_file_and_a_pickle(tmp_path):
    model = (
        Trend(True) + Season(4) + Season(7.5, 1) + Regression(columns="$a_1$") + ARIMA((0, 0, 0))
    )
    y = pd.Series(Y, pd.date_range("2020", periods=66, tz=tzoffset("Mine", 3600), freq="h"))
    fitted = model.fit(y, {"$a_1$": X[:, 0]})
    fitted.save(tmp_path / "fit.h5")
    for again in (sequince.load(tmp_path / "fit.h5"), pickle.loads(pickle.dumps(fitted))):
        assert (again.model, repr(again)) == (model, repr(fitted))
        assert_frame_equal(
            again.components().tz_convert(y.index.tz), fitted.components(), check_freq=False
        )
    density = model.log_likelihood(y, {"$a_1$": X[:, 0]})
    assert pickle.loads(pickle.dumps(density))(fitted.params) == density(fitted.params)


def test_the_plot_shows_the_components_and_the_forecast():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    fitted = (Trend() + Noise()).fit(pd.Series(Y, CALENDARS[5]))
    panels = fitted.plot(4).axes
    assert [panel.get_ylabel() for panel in panels] == ["data", "level", "slope", "residual"]
    assert_array_equal(panels[0].lines[1].get_ydata(), fitted.forecast(4)["mean"])
    plt.close("all")


def test_a_posterior_forecast_is_the_mixture_over_its_draws():
    posterior = Samples([[0.0, 1], [0, 25]], ["noise_variance", "level_variance"], [3, 1])
    forecast = MODEL.fit(Y).forecast(1, posterior=posterior)
    assert forecast["mean"] == pytest.approx(Y[-1])
    ends = np.array([forecast["lower"], forecast["upper"]]) - Y[-1]
    # Four standard errors of a proportion, among 20,000 draws.
    assert_allclose(stats.norm.cdf(ends / [1, 5]) @ [0.75, 0.25], [0.025, 0.975], atol=0.0044)


@pytest.mark.parametrize("workers", ["threads", pytest.param("default", marks=pytest.mark.slow)])
def test_many_series_are_fitted_as_each_alone_and_bad_ones_reported(workers, monkeypatch):
    monkeypatch.setattr(many, "_SECONDS_PER_TASK", 1e-9)
    monkeypatch.setattr(many, "_SECONDS_TO_START_WORKERS", 0)
    frame = pd.DataFrame(
        {"a": Y, "text": "x", "flat": 3.0, "b": Y[::-1], "none": np.nan}, CALENDARS[0]
    )
    frame["short"] = frame["a"][10:40]
    with ThreadPoolExecutor(2) as pool, pytest.warns(ReliabilityWarning, match="3 of the series"):
        fits = MODEL.fit_many(frame, pool=pool if workers == "threads" else None)
    assert (list(fits), set(fits.failures)) == (["a", "b", "short"], {"text", "flat", "none"})
    for name, fitted in fits.items():
        alone = MODEL.fit(frame[name].dropna())
        assert fitted.params == alone.params
        assert_allclose(fits.forecast(2).loc[name], alone.forecast(2))
    assert fits.forecast(1).loc["short"].index[0] == frame.index[40]


def test_many_series_in_other_forms():
    expected = [MODEL.fit(y).params for y in X.T]
    for form in (X, list(X.T), {"a": X[:, 0].tolist(), "b": pd.Series(X[:, 1])}):
        assert [fitted.params for fitted in MODEL.fit_many(form).values()] == expected


def test_many_series_take_inputs_that_are_shared_or_their_own():
    model, shared = MODEL + Regression(), {"price": X[:, 0]}
    expected = model.fit(Y, shared).forecast(1, {"price": [2]})
    for inputs, future in ((shared, {"price": [2]}), ({"a": shared}, {"a": {"price": [2]}})):
        assert_array_equal(model.fit_many({"a": Y}, inputs).forecast(1, future)["a"], expected)


@pytest.mark.slow
def test_a_forecast_imports_neither_jax_nor_pandas():
    script = (
        "import sys; from smcx import series; series.Level().fit([1, 3, 2, 5]).forecast(2); "
        "assert not {'jax', 'pandas', 'scipy.optimize', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.fit(X), "fit_many"),
        (lambda: MODEL.fit_many(Y), "use fit"),
        (lambda: MODEL.fit([1, np.inf, 2, 3]), "infinite at row 1"),
        (lambda: MODEL.fit([np.nan] * 9), "no observations"),
        (lambda: MODEL.fit([1, 2]), "2 more"),
        (lambda: MODEL.fit([5] * 30), "exactly"),
        (lambda: Trend().fit(np.arange(30) / 10), "exactly"),
        (lambda: ARIMA((1, 0, 0), constant=True).fit([5.1] * 30), "exactly"),
        (lambda: MODEL.fit(Y, X), "Add Regression"),
        (lambda: Regression().fit(Y, X), "Add Noise"),
        (lambda: (MODEL + Regression()).fit(Y), "needs inputs"),
        (lambda: (MODEL + Regression()).fit(Y, {}), "needs inputs"),
        (lambda: (MODEL + Regression()).fit(Y, X[1:]), "66 rows"),
        (lambda: (MODEL + Regression()).fit(Y, np.where(X > 2, np.nan, X)), "missing"),
        (lambda: (MODEL + Regression()).fit(Y, np.ones(66)), "only 1 of the model's 2"),
        (lambda: (MODEL + Regression()).fit(Y, X).forecast(3), "columns"),
        (lambda: MODEL.fit(Y).forecast(3, level=95), "level"),
        (lambda: MODEL.fit(Y).forecast(3, posterior=Samples(X)), "posterior must be over"),
        (lambda: MODEL.fit(y := pd.Series(Y, CALENDARS[0])).update(y[-3:]), "has reached"),
        (lambda: MODEL.fit(Y, family="gamma"), "poisson"),
        (lambda: MODEL.fit(Y, family="poisson"), "counts"),
        (lambda: MODEL.fit(Y, trials=3), "binomial"),
        (lambda: Level().fit([0, 2, 1, 1], family="binomial"), "trials="),
        (lambda: Trend().log_likelihood(Y, given=1), "given must"),
        (lambda: Cycle().log_likelihood(Y)([1, 2]), "column for each"),
        (lambda: Level() + Trend(), "only one"),
        (lambda: Season(52.18), "harmonics"),
        (lambda: Season(12, 7), "half"),
        (lambda: ARIMA((1, 1)), "p, d, q"),
        (lambda: ARIMA((1, 1, 1), (1, 0, 0, 1)), "period"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_huge_requests_are_refused():
    for call in (lambda: Season(10**6), lambda: MODEL.fit(Y).forecast(10**12)):
        with pytest.raises(MemoryLimitError, match="GiB"):
            call()


@pytest.mark.parametrize(
    "names", [["a", "b"], [("north", "a"), ("south", "a")], ["total", ("south", "a")], [2, "b"]]
)
def test_many_series_with_any_names_have_one_frame_of_forecasts(names):
    walks = np.random.default_rng(0).normal(size=(2, 20)).cumsum(axis=1)
    dates = pd.date_range("2020", periods=20)
    fits = Level().fit_many(
        {name: pd.Series(walk, dates) for name, walk in zip(names, walks, strict=True)}
    )
    forecast = fits.forecast(2)
    assert forecast["mean"].tolist() == pytest.approx(walks[:, -1].repeat(2))
    assert forecast.loc[names[0]].equals(fits[names[0]].forecast(2))
