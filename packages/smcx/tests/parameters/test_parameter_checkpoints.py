"""Checkpoints and saved results of pmmh, smc2, temper and fit."""

import itertools
from collections import OrderedDict
from typing import NamedTuple
from unittest import mock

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

import sequince
import smcx
from sequince import CheckpointError, ResultError
from sequince.storage.folders import CheckpointFolder
from smcx.parameters import pytrees
from smcx.parameters.bank import Bank

pytestmark = pytest.mark.filterwarnings("ignore:One parameter has only")

EMISSIONS = np.array([5.2, 4.1, np.nan, 5.9, 4.7, 5.0])


class Params(NamedTuple):
    mean: float
    drift: float


class State(NamedTuple):
    level: float
    count: int


def model(params, noise=0.5, wobble=0.0):
    def initial(key, count):
        return State(jr.normal(key, (count,)) / 4, jnp.zeros(count, int))

    def transition(key, state):
        return State(params.drift + jr.normal(key) / 4, state.count + 1)

    def log_observation(emission, state):
        extra = wobble * 4 * (state.level - params.drift) - wobble**2 / 2
        return norm.logpdf(emission[0], params.mean + state.level, noise) + extra

    return initial, transition, log_observation


def prior_up_to(top):
    return lambda p: jnp.where((p[0] > 0) & (p[0] < top), norm.logpdf(p[1]), -jnp.inf)


def draw(key, count):
    first, second = jr.split(key)
    return Params(2 * jr.uniform(first, (count,)), jr.normal(second, (count,)))


def pmmh(checkpoint=None, key=0, top=2.0, noise=0.5, emissions=EMISSIONS, size=60, **options):
    wobble = options.pop("wobble", 0.0)
    arguments = lambda p: model(p, noise, wobble), prior_up_to(top), Params(1, 0), emissions, size
    options = {"num_particles": 16, "num_warmup": 64} | options
    return smcx.pmmh(key, *arguments, checkpoint=checkpoint, **options)


def smc2(checkpoint=None, key=0, top=2.0, noise=0.5, emissions=EMISSIONS, size=101, **options):
    wobble = options.pop("wobble", 0.0)
    arguments = lambda p: model(p, noise, wobble), prior_up_to(top), draw, emissions, size
    options = {"num_particles": 16, "num_mcmc_steps": 2} | options
    return smcx.smc2(key, *arguments, checkpoint=checkpoint, **options)


def temper(checkpoint=None, key=0, top=2.0, noise=0.5, emissions=EMISSIONS, size=201, **options):
    def log_likelihood(position):
        return norm.logpdf(emissions[~np.isnan(emissions)], position.sum(), noise).sum()

    arguments = lambda key, n: jnp.stack(draw(key, n), 1), prior_up_to(top), log_likelihood, size
    return smcx.temper(key, *arguments, checkpoint=checkpoint, **options)


SAMPLERS = [pmmh, smc2, pytest.param(temper, marks=pytest.mark.slow)]


def assert_same(first, second):
    assert type(first) is type(second)
    assert (first.names, first.warnings) == (second.names, second.warnings)
    for pair in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert_array_equal(*pair, strict=True)


def stopping(monkeypatch, sampler, period):
    """Press Ctrl-C once in every `period` batches of filters, or stages of tempering."""
    owner, name = (sequince.random, "key_for_iteration") if sampler is temper else (Bank, "run")
    original, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments):
        # Calls without a generator check the model, and Ctrl-C waits for a save to end.
        if arguments[1] is not None and next(calls) % period == 0:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def finish(run):
    """The result, and the number of times that the run had to be started."""
    for attempt in range(1, 20):
        try:
            return run(), attempt
        except KeyboardInterrupt:
            continue
    pytest.fail("The run makes no progress.")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_run_that_keeps_stopping_gives_the_same_bits(sampler, tmp_path, monkeypatch):
    whole = sampler()
    stopping(monkeypatch, sampler, {pmmh: 101, smc2: 11, temper: 3}[sampler])
    resumed, attempts = finish(lambda: sampler(tmp_path))
    assert attempts > 2
    assert_same(resumed, whole)
    monkeypatch.undo()
    before = contents(tmp_path)
    assert_same(sampler(tmp_path), whole)
    assert_same(sequince.load(tmp_path), whole)
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [pmmh, smc2])
def test_resuming_after_the_filters_have_grown(sampler, tmp_path, monkeypatch):
    options = {"num_particles": None, "wobble": 2.0, "emissions": np.ones(30)}
    whole = sampler(**options)
    assert whole.num_particles > 128
    stopping(monkeypatch, sampler, 201 if sampler is pmmh else 25)
    resumed, attempts = finish(lambda: sampler(tmp_path, **options))
    assert attempts > 2
    assert_same(resumed, whole)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_changed_call_is_refused_and_nothing_is_lost(sampler, tmp_path):
    sampler(tmp_path)
    before = contents(tmp_path)
    changes = [
        ({"key": 1}, "another value of key"),
        ({"top": 10.0}, "it was -inf"),
        ({"noise": 0.501}, "has changed"),
        ({"emissions": EMISSIONS + 0.01}, "emissions|has changed"),
    ]
    for change, message in changes:
        with pytest.raises(CheckpointError, match=message):
            sampler(tmp_path, **change)
    with CheckpointFolder(tmp_path, "any"), pytest.raises(CheckpointError, match="Another job"):
        sampler(tmp_path)
    with pytest.raises(CheckpointError):
        (smc2 if sampler is pmmh else pmmh)(tmp_path)
    assert contents(tmp_path) == before


def test_unfinished_chains_say_so(tmp_path, monkeypatch):
    stopping(monkeypatch, pmmh, 280)
    with pytest.raises(KeyboardInterrupt):
        pmmh(tmp_path)
    partial = sequince.load(tmp_path)
    assert not partial.complete
    assert "not finished" in partial.warnings[0]


def test_by_default_the_chains_grow_until_they_are_long_enough(tmp_path, monkeypatch):
    monkeypatch.setattr("smcx.parameters.pmmh._FIRST_LENGTH", 60)
    monkeypatch.setattr("smcx.parameters.pmmh._WANTED_EFFECTIVE", 40)
    grown = pmmh(size=None)
    assert min(grown.ess) >= 40
    assert grown.log_likelihoods.shape[1] > 60
    assert_same(grown, pmmh(size=grown.log_likelihoods.shape[1]))
    assert_same(grown, pmmh(tmp_path, size=None))
    short, room = pmmh(size=60), mock.Mock(side_effect=[None, sequince.errors.MemoryLimitError("")])
    monkeypatch.setattr("smcx.parameters.pmmh.require_memory", room)
    assert_same(pmmh(size=None), short)


@pytest.mark.rounding
def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr("smcx.parameters.cores._LEAST_SECONDS", np.inf)
    alone = pmmh()
    monkeypatch.setattr("smcx.parameters.cores._LEAST_SECONDS", 0)
    assert_same(pmmh(), alone)


def test_chains_can_be_lengthened(tmp_path):
    short = pmmh(tmp_path)
    assert_same(pmmh(tmp_path, size=90), pmmh(size=90))
    assert_same(pmmh(tmp_path), short)
    assert sequince.load(tmp_path).log_likelihoods.shape == (4, 90)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_unfinished_run_is_no_posterior(sampler, tmp_path, monkeypatch):
    stopping(monkeypatch, sampler, 2 if sampler is temper else 6)
    with pytest.raises(KeyboardInterrupt):
        sampler(tmp_path)
    with pytest.raises(ResultError):
        sequince.load(tmp_path).table()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_one_result(sampler, tmp_path):
    reports = []
    result = sampler(key=np.random.default_rng(0), callback=reports.append)
    assert reports[-1].done > 0
    assert_same(sampler(key=np.random.default_rng(0)), result)
    assert result.names == (("x0", "x1") if sampler is temper else ("mean", "drift"))
    assert 0 < result[result.names[0]].min() < result[result.names[0]].max() < 2
    assert not np.array_equal(result.draws(50), result.draws(50))
    if sampler is not pmmh:
        assert result.log_evidence == result.marginal_loglik
        assert result.log_evidence_error**2 == pytest.approx(result.marginal_loglik_variance)
    result.save(tmp_path / "result.h5")
    loaded = sequince.load(tmp_path / "result.h5")
    assert_same(loaded, result)
    assert loaded.table() == result.table()
    if sampler is not temper:
        assert isinstance(result.final_states, State)
        assert_array_equal(loaded.params.drift, result.params.drift)
        assert (loaded.final_states.count == len(EMISSIONS) - 1).all()


def test_a_fit_prints_and_saves_its_parameters(tmp_path):
    start = {"slopes": pd.Series([0, 0], ["wind", "rain"]), "levels": np.array([0, 0, 2460000])}
    centre = np.array([3, 4, 2460000.123456])

    def log_likelihood(p):
        return -2 * jnp.sum((p["slopes"] - 1) ** 2) - 5e5 * jnp.sum((p["levels"] - centre) ** 2)

    found = smcx.fit(log_likelihood, start)
    rows = {name: rest for name, *rest in map(str.split, repr(found).splitlines()[2:])}
    assert rows["slopes[rain]"] == ["1", "0.5"]
    assert rows["levels[2]"] == ["2460000.123456", "0.001"]
    found.save(tmp_path / "fit.h5")
    loaded = sequince.load(tmp_path / "fit.h5")
    assert loaded.converged
    assert loaded.names == found.names
    assert loaded.params["slopes"]["rain"] == found["slopes[rain]"] == loaded["slopes[rain]"]
    assert loaded.table() == found.table()


def containers(children):
    keys = st.text("ab/.", min_size=1, max_size=2)
    mappings = st.dictionaries(keys, children, max_size=3)
    return (
        st.lists(children, max_size=3)
        | st.builds(Params, children, children)
        | mappings
        | mappings.map(OrderedDict)
        | st.dictionaries(st.integers(0, 20), children, max_size=3)
    )


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.recursive(st.integers(0, 99).map(lambda n: np.arange(n % 4) + n), containers))
def test_any_pytree_keeps_its_names_and_values_as_plain_data(tree):
    tree = {"tree": tree, "nothing": None, "one": np.float64(1)}
    plain = pytrees.from_plain(pytrees.to_plain(tree))
    assert pytrees.names(plain) == pytrees.names(tree)
    assert_array_equal(pytrees.flatten(plain), pytrees.flatten(tree))
    vector = np.arange(len(pytrees.names(tree)))
    assert_array_equal(pytrees.flatten(pytrees.unflatten(tree, vector)), vector)
