"""The export to GetDist, read back by GetDist itself."""

import string

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from sequince import Samples
from sequince.errors import ArgumentError
from sequince.export import to_getdist

VALUES = np.random.default_rng(0).normal(size=(50, 2))


def reloaded(exported, folder):
    import getdist

    exported.saveAsText(str(folder / "run"))
    samples = getdist.MCSamples(str(folder / "run"))
    return samples.readChains([str(folder / "run.txt")])


def test_weights_likelihoods_blobs_and_evidence_survive_a_file(tmp_path):
    weights, log_likelihoods = np.arange(50.0), -(VALUES**2).sum(axis=1)
    statistics = {"log_likelihood": log_likelihoods, "blobs": VALUES**3}
    samples = Samples(VALUES, ["a", "b c"], weights, statistics, {"log_evidence": -1.5})
    exported = to_getdist(samples, labels={"a": r"\alpha"}, ranges={"b c": (-9, None)})
    for each in exported, reloaded(exported, tmp_path):
        assert each.paramNames.list() == ["a", "b_c", "blobs[0]", "blobs[1]"]
        assert each.paramNames.labels()[:2] == [r"\alpha", r"\mathrm{b\ c}"]
        assert (each.paramNames.numDerived(), each.sampler) == (2, "uncorrelated")
        assert (each.getLower("b_c"), each.getUpper("b_c")) == (-9, None)
        assert each.properties.float("log_evidence") == -1.5
        means = np.average(np.c_[VALUES, VALUES**3], axis=0, weights=weights)
        np.testing.assert_allclose(each.getMeans(), means, rtol=1e-12)
        np.testing.assert_allclose(each.loglikes, -log_likelihoods[1:], rtol=1e-6)


def test_chains_keep_their_order_and_lose_their_burn_in():
    values = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(2100, 8, 2)), 0)
    values[:100] = 99
    exported = to_getdist(Samples(values, statistics={"lp": values[..., 1]}, burn_in=100))
    third = exported.getSeparateChains()[2]
    np.testing.assert_array_equal(third.samples, values[100:, 2])
    np.testing.assert_array_equal(third.loglikes, -values[100:, 2, 1])
    # The exact time is 9. Rows in the order of their steps would give about 1 or 72.
    assert 6 < exported.getCorrelationLength(0) < 12


def test_a_hard_edge_corrects_the_density_there():
    samples = Samples(stats.halfnorm.rvs(size=(20_000, 1), random_state=0), ["a"])
    edged, plain = (to_getdist(samples, ranges=each) for each in ({"a": (0, None)}, None))
    assert plain.get1DDensity("a").Prob(0.0) < 0.7 < 0.95 < edged.get1DDensity("a").Prob(0.0)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.text(string.printable + "αé€", max_size=8))
@example(string.punctuation)
@example("cost in $ (x_1_2)")
def test_any_name_is_drawn_and_saved(tmp_path_factory, name):
    from matplotlib.mathtext import MathTextParser

    exported = to_getdist(Samples(VALUES, [name, "the other one"]))
    parameter = exported.paramNames.names[0]
    MathTextParser("path").parse(parameter.latexLabel())
    again = reloaded(exported, tmp_path_factory.mktemp("names")).paramNames.names[0]
    assert (again.name, again.label, again.isDerived) == (parameter.name, parameter.label, False)


def test_names_that_cannot_be_told_apart_or_found_are_refused():
    with pytest.raises(ArgumentError, match="distinct names"):
        to_getdist(Samples(VALUES, ["a b", "a_b"]))
    for option in "labels", "ranges":
        with pytest.raises(ArgumentError, match=option):
            to_getdist(Samples(VALUES), **{option: {"typo": (0, 1)}})
