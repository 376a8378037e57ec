import numpy as np
import pytest
import scipy.stats as st

from sequince import (
    ArgumentError,
    CheckpointError,
    ParticleState,
    Result,
    ResultError,
    Samples,
    SequentialMonteCarlo,
    SMCResult,
    make_standard_bayesian_smc,
    plots,
    random,
)
from sequince.results import SavedResult
from sequince.steps import Group, IncrementalWeighting, StopIf


class Weighted(Result):
    warnings = ("Too few points.",)

    def as_samples(self, *, partial=False):
        rows = np.arange(40.0)
        figures = {"log_evidence": -3.0, "log_evidence_error": 0.5}
        return Samples(np.c_[rows, -rows], ["a/b", 2020], rows, {"lp": rows}, figures)


class Chains(Result):
    def as_samples(self, *, partial=False):
        return Samples(np.arange(12).reshape(3, 2, 2), burn_in=1)


def test_draws_are_fresh_unless_seeded():
    result, generator = Weighted(), np.random.default_rng(0)
    assert not np.array_equal(result.draws(99), result.draws(99))
    assert not np.array_equal(result.draws(99, seed=generator), result.draws(99, seed=generator))
    assert np.array_equal(result.draws(99, seed=1), result.draws(99, seed=1))
    assert np.bincount(result.draws(780)[:, 0].astype(int)).tolist() == list(range(40))


def test_named_values_are_equally_weighted_and_their_rows_match():
    result = Weighted()
    assert np.array_equal(result["a/b"], -result["2020"])
    # Systematic resampling puts each quantile within one draw of its place.
    assert result["a/b"].mean() == pytest.approx(79 / 3, abs=39 / len(result["a/b"]))
    assert Chains()["x1"].tolist() == [5, 7, 9, 11]
    with pytest.raises(ArgumentError, match="'a/b', '2020'"):
        result["c"]


@pytest.mark.parametrize("result", [Weighted(), Chains()])
def test_a_saved_result_comes_back_whole(result, tmp_path):
    result.save(tmp_path / "result.h5")
    loaded = SavedResult.load(tmp_path / "result.h5")
    before, after = (dict(vars(each.as_samples())) for each in (result, loaded))
    assert after.pop("weights") == pytest.approx(before.pop("weights"))
    np.testing.assert_equal(after, before)
    assert (loaded.names, loaded.warnings) == (result.names, result.warnings)
    if isinstance(result, Chains):
        with pytest.raises(ResultError, match="no log_evidence"):
            _ = loaded.log_evidence
    else:
        assert (loaded.log_evidence, loaded.log_evidence_error) == (-3, 0.5)


def test_every_kind_of_seed_reproduces(jnp):
    import jax

    kinds = [int, np.int64, jnp.asarray, np.random.default_rng, jax.random.key, jax.random.PRNGKey]
    for make in kinds:
        assert random.as_seed(make(1)) == random.as_seed(make(1)) != random.as_seed(make(2))
    for bad in (-1, 0.5, "1", None):
        with pytest.raises(ArgumentError, match="seed must be"):
            random.as_seed(bad, "seed")


@pytest.fixture(params=["tempering", "observations", "iterator", "stopping rule"])
def suspended(request, model):
    """A pipeline's result after one iteration, and a function that finishes the run."""
    weigh = IncrementalWeighting(lambda x, context: -0.1 * x[:, 0] ** 2)
    data = {"observations": lambda: [1, 2, 3], "iterator": lambda: iter([1, 2, 3])}
    observations = data.get(request.param, lambda: None)
    if request.param == "tempering":
        smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    elif request.param in data:
        smc = SequentialMonteCarlo([weigh])
    else:
        smc = SequentialMonteCarlo([Group([weigh, StopIf(lambda s, c: c.step_index == 2)])])
    first = smc.run(model.state(), rng=0, num_steps=1, observations=observations())
    return first, lambda saved: smc.run(runtime=saved, observations=observations())


def test_a_run_whose_iterator_fails_is_partial(model):
    smc = SequentialMonteCarlo([IncrementalWeighting(lambda x, context: -0.1 * x[:, 0] ** 2)])
    with pytest.raises(ZeroDivisionError):
        smc.run(model.state(), rng=0, observations=(1 / n for n in (2, 1, 0)))
    with pytest.raises(ResultError, match="after 2 iterations"):
        smc.last_result.table()


def test_a_result_says_which_names_it_has_and_is_no_sequence(model):
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    result = smc.run(model.state(), rng=0, num_steps=0)
    assert "x1" in result
    assert "x2" not in result
    assert not np.iterable(result)


def test_a_result_is_not_saved_over_a_folder(model, tmp_path):
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    with pytest.raises(CheckpointError, match="it is a folder"):
        smc.run(model.state(), rng=0, num_steps=0).save(tmp_path)


def test_a_suspended_run_refuses_unless_asked_for_the_partial_result(suspended, tmp_path):
    first, finish = suspended
    first.save(tmp_path / "first.h5")
    methods = "log_evidence log_evidence_error posterior_samples as_samples table draws"
    for result in (first, SMCResult.load(tmp_path / "first.h5")):
        for name in methods.split():
            with pytest.raises(ResultError, match="partial=True"):
                getattr(result, name)()
            getattr(result, name)(partial=True)
        for use in (Result.to_arviz, Result.to_anesthetic, plots.corner, lambda r: r["x0"]):
            with pytest.raises(ResultError, match="partial=True"):
                use(result)
        assert result.log_evidence(partial=True) == first.log_normalizing_constant()
        assert "suspended" in repr(result)
        assert finish(result).draws(3).shape == (3, 2)


def test_a_partial_result_is_the_tempered_distribution(model):
    smc, _, _ = make_standard_bayesian_smc(
        model.log_prior, model.log_likelihood, temperatures=[0.25, 1]
    )
    results = [smc.run(model.state(400, seed), rng=seed, num_steps=1) for seed in range(40)]
    means = [result.draws(seed=0, partial=True).mean() for result in results]
    assert abs(np.mean(means) - 0.5) < 4 * st.sem(means) < 0.1


def test_a_run_that_only_num_steps_can_end_is_not_partial():
    smc = SequentialMonteCarlo([IncrementalWeighting(lambda x, context: x[:, 0])])
    result = smc.run(ParticleState([1.0]), rng=0, num_steps=2)
    assert result.log_evidence() == pytest.approx(2)


def test_a_resumed_run_names_the_coordinates_that_it_gains(tmp_path):
    def grow(state, context, key):
        return state.replace(particles=np.c_[state.particles, [0, 1]]), context, key, None

    smc = SequentialMonteCarlo([grow])
    smc.run(ParticleState([0, 1]), rng=0, num_steps=1).save(tmp_path / "first.h5")
    result = smc.run(runtime=SMCResult.load(tmp_path / "first.h5"), num_steps=1)
    assert result.names == ("x0", "x1", "x2")
