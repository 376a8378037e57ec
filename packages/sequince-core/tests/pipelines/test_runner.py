import dataclasses
import io
import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import sequince
from sequince import (
    ArgumentError,
    CheckpointError,
    CollapseError,
    ConfigurationError,
    MissingDependencyError,
    ParticleState,
    SequentialMonteCarlo,
    make_standard_bayesian_smc,
)
from sequince.steps import IncrementalWeighting, SMCStep


def shift(state, context, key):
    return state.replace(particles=state.particles + 1), context, key, {"index": context.step_index}


def test_a_plain_function_is_a_step():
    result = SequentialMonteCarlo([shift]).run(ParticleState([0.0]), rng=0, num_steps=3)
    assert result.state.particles.tolist() == [[3]]
    assert result.history("index") == [0, 1, 2]
    assert not result.complete


def test_the_config_is_a_read_only_snapshot_of_the_same_objects():
    steps, callbacks = [shift], [print]
    config = SequentialMonteCarlo(steps, callbacks=callbacks, auto_normalize=False).config
    steps.clear()
    assert (config.steps, config.callbacks, config.checkpoint_writers) == ((shift,), (print,), ())
    assert config.auto_normalize is False
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.steps = ()


class Recorder(SMCStep):
    def __init__(self):
        self.events = []

    def __call__(self, state, context, key):
        return state, context, key, None

    def validate_functional_configuration(self, config, state):
        self.events.append((config, state))

    def initialize_functional_metadata(self, state, metadata):
        self.events.append("metadata")
        return metadata | {"count": 0}

    def initialize_functional_state_and_context(self, state, context):
        self.events.append(("context", int(context.metadata["count"])))
        return state, context


def test_hooks_run_in_order_and_only_the_functional_driver_validates(jnp):
    step, state = Recorder(), ParticleState(jnp.zeros(2))
    smc = SequentialMonteCarlo([step])
    smc.run_functional(state, random_state=0, num_steps=1)
    assert step.events == [(smc.config, state), "metadata", ("context", 0)]
    step.events.clear()
    smc.run(state, rng=0, num_steps=1)
    assert step.events == ["metadata", ("context", 0)]


@pytest.mark.parametrize(
    "options",
    [
        {"logging_frequency": 1},
        {"mutation": "emcee"},
        {"mutation": "metropolis", "mutation_kwargs": {"proposal": print}},
        pytest.param({"mutation": "eryn"}, marks=pytest.mark.eryn),
    ],
)
def test_host_steps_are_refused_before_any_density_call(model, options):
    smc, _, metadata = make_standard_bayesian_smc(model.log_prior, model.log_likelihood, **options)
    with pytest.raises(ConfigurationError, match="runs on the host"):
        smc.run_functional(model.state(), random_state=0, metadata=metadata)
    assert model.calls == 0


def test_the_functional_driver_needs_jax_arrays_and_numeric_metadata(jnp):
    smc = SequentialMonteCarlo([shift])
    with pytest.raises(ConfigurationError, match="JAX arrays"):
        smc.run_functional(ParticleState([0.0]), random_state=0)
    with pytest.raises(ConfigurationError, match=r"metadata\['label'\]"):
        smc.run_functional(ParticleState(jnp.zeros(1)), random_state=0, metadata={"label": "a"})


@pytest.mark.parametrize("auto_normalize", [True, False])
@pytest.mark.parametrize(
    "observations",
    [[1, 2], np.array([1.0, 2.0]), pd.Series([1, 2], index=[5, 9]), pd.DataFrame({"y": [1, 2]})],
)
def test_incremental_weighting_is_importance_sampling(observations, auto_normalize):
    step = IncrementalWeighting(lambda x, context: x[:, 0] * context.observation)
    smc = SequentialMonteCarlo([step], auto_normalize=auto_normalize)
    first = smc.run(ParticleState([0, 1]), rng=0, observations=observations, num_steps=1)
    result = smc.run(runtime=smc.resume_from(first), observations=observations)
    assert result.log_evidence() == pytest.approx(np.log((1 + np.exp(3)) / 2))
    assert (np.exp(result.state.log_weights).sum() == pytest.approx(1)) == auto_normalize
    assert first.num_iterations == len(first.outputs) == 1


def test_a_collapse_names_its_iteration():
    step = IncrementalWeighting(lambda x, context: x[:, 0] + context.observation)
    with pytest.raises(CollapseError, match="iteration 1"):
        SequentialMonteCarlo([step]).run(ParticleState([0, 1]), rng=0, observations=[0, -np.inf])


def test_callbacks_see_every_iteration():
    seen = []
    smc = SequentialMonteCarlo([shift], callbacks=[lambda s, c, r: seen.append(r.num_iterations)])
    smc.run(ParticleState([0.0]), rng=0, num_steps=2)
    assert seen == [1, 2]


def test_seeds_and_generators_reproduce_and_calls_are_counted(model):
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    rngs = [1, 1, 2, np.random.default_rng(5), np.random.default_rng(5)]
    results = [smc.run(model.state(), rng=rng) for rng in rngs]
    values = [result.log_evidence() for result in results]
    assert values[0] == values[1] != values[2] != values[3] == values[4]
    assert sum(result.num_likelihood_calls for result in results) == model.calls


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SequentialMonteCarlo([]), "at least one"),
        (lambda: SequentialMonteCarlo([3]), "callable"),
        (lambda: SequentialMonteCarlo([shift], checkpoint_writers=["a"]), "CheckpointWriter"),
        (lambda: SequentialMonteCarlo([shift]).run(np.zeros(3), rng=0), "ParticleState"),
        (lambda: SequentialMonteCarlo([shift]).run(ParticleState([0])), "rng"),
        (
            lambda: SequentialMonteCarlo([shift]).run(ParticleState([0]), rng=0, num_steps=-1),
            "num_steps",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_a_step_must_return_four_things():
    with pytest.raises(ConfigurationError, match="must return"):
        SequentialMonteCarlo([lambda state, context, key: state]).run(ParticleState([0]), rng=0)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(model, monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    smc.run(model.state(), rng=0, progress=True)
    assert ("temperature=1" in stream.getvalue()) if is_terminal else not stream.getvalue()


def test_logging_reports_at_the_given_frequency(model, caplog):
    smc, _, _ = make_standard_bayesian_smc(
        model.log_prior, model.log_likelihood, temperatures=[0.1, 0.5, 1], logging_frequency=2
    )
    with caplog.at_level(logging.INFO, "sequince"):
        smc.run(model.state(), rng=0)
    assert caplog.messages == [
        "iteration 0: ess=200, temperature=0.1",
        "iteration 2: ess=200, temperature=1",
    ]


@pytest.mark.parametrize(
    ("extra", "module"),
    [
        ("blackjax", "blackjax"),
        ("minipcn", "minipcn"),
        ("emcee", "emcee"),
        ("eryn", "eryn.ensemble"),
    ],
)
def test_a_missing_extra_gives_its_install_command(model, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        MissingDependencyError, match=rf'pip install "./packages/sequince-core\[{extra}\]"'
    ):
        make_standard_bayesian_smc(model.log_prior, model.log_likelihood, mutation=extra)


def test_a_missing_member_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sequince_ns", None)
    with pytest.raises(ImportError, match=r"packages/sequince-ns"):
        _ = sequince.make_nested_sampling_smc
    assert not hasattr(sequince, "no_such_name")


def test_importing_loads_no_optional_library():
    heavy = [
        "jax",
        "torch",
        "cupy",
        "numba",
        "matplotlib",
        "emcee",
        "blackjax",
        "h5py",
        "scipy.stats",
        "sequince_ns",
    ]
    code = f"import sys, sequince, sequince.steps; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("later", [[3], [1, 5, 3], None])
def test_resuming_needs_the_same_past_observations(later):
    smc = SequentialMonteCarlo([shift])
    first = smc.run(ParticleState([0]), rng=0, observations=[1, 2])
    with pytest.raises(CheckpointError, match="whole sequence"):
        smc.run(runtime=first, observations=later, num_steps=1)


def test_pandas_gaps_arrive_as_nan():
    table = pd.DataFrame({"a": [1, None], "b": [2, 3]}, dtype="Int64")
    smc = SequentialMonteCarlo([lambda s, c, k: (s, c, k, {"seen": c.observation})])
    result = smc.run(ParticleState([0]), rng=0, observations=table)
    np.testing.assert_equal(result.history("seen"), [[1, 2], [np.nan, 3]])
