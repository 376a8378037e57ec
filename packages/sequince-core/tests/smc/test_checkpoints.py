import itertools
import os
import shutil
import signal
import time

import h5py
import numpy as np
import pytest

from sequince import (
    BatchEvaluator,
    CheckpointError,
    CheckpointWriter,
    ParticleState,
    SMCResult,
    load,
    make_standard_bayesian_smc,
    read_checkpoint,
)
from sequince.arrays import backend


def pipeline(model, path=None, log_likelihood=None, **options):
    writers = [] if path is None else [CheckpointWriter(path, every_iteration=True)]
    log_likelihood = log_likelihood or model.log_likelihood
    return make_standard_bayesian_smc(
        model.log_prior, log_likelihood, checkpoint_writers=writers, **options
    )[0]


def assert_same_bits(result, expected):
    trees = [r.to_tree(with_outputs=True) | {"run_id": ""} for r in (result, expected)]
    np.testing.assert_equal(*(backend.map_arrays(backend.to_numpy, tree) for tree in trees))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("stop_after", [0, 2])
def test_resuming_gives_the_same_bits_in_every_library(model, xp, tmp_path, stop_after):
    options = {"mutation": "random-walk", "mutation_kwargs": {"num_steps": 2}}
    expected = pipeline(model, **options).run(model.state(xp=xp), rng=3)
    pipeline(model, tmp_path, **options).run(model.state(xp=xp), rng=3, num_steps=stop_after)
    smc = pipeline(model, tmp_path, **options)
    result = smc.run(runtime=smc.resume_from(tmp_path))
    assert backend.namespace(result.state.particles) is backend.namespace(expected.state.particles)
    assert_same_bits(result, expected)
    assert read_checkpoint(tmp_path).log_evidence() == pytest.approx(
        expected.log_evidence(), abs=1e-14
    )


def test_results_load_as_numpy_from_every_library(model, xp, tmp_path):
    result = pipeline(model, mutation=None).run(model.state(xp=xp), rng=0)
    result.save(tmp_path / "result.h5")
    loaded = SMCResult.load(tmp_path / "result.h5")
    assert np.array_equal(loaded.posterior_samples()[0], backend.to_numpy(result.state.particles))
    assert loaded.log_evidence() == pytest.approx(result.log_evidence(), abs=1e-14)
    assert loaded.log_evidence_error() == pytest.approx(result.log_evidence_error())
    assert loaded.history("temperature") == result.history("temperature")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_loses_no_finished_iteration(model, tmp_path, failure):
    expected = pipeline(model).run(model.state(), rng=0)

    def fragile(x):
        if smc.last_result is not None and smc.last_result.num_iterations == 2:
            raise failure
        return model.log_likelihood(x)

    writers = [CheckpointWriter(tmp_path)]
    smc = make_standard_bayesian_smc(model.log_prior, fragile, checkpoint_writers=writers)[0]
    with pytest.raises(failure):
        smc.run(model.state(), rng=0)
    mended = pipeline(model)
    for source in (tmp_path, smc.last_result):
        runtime = mended.resume_from(source)
        assert runtime.num_iterations == 2
        assert_same_bits(mended.run(runtime=runtime), expected)


@pytest.mark.parametrize("syncs", range(1, 8))
def test_ctrl_c_inside_a_write(model, tmp_path, monkeypatch, syncs):
    # A shell's background jobs start with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    count = itertools.count(1)
    monkeypatch.setattr(
        os, "fsync", lambda _: next(count) == syncs and signal.raise_signal(signal.SIGINT)
    )
    smc = pipeline(model, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        smc.run(model.state(), rng=0)
    assert read_checkpoint(tmp_path).num_iterations == smc.last_result.num_iterations
    assert_same_bits(
        smc.run(runtime=smc.resume_from(tmp_path)), pipeline(model).run(model.state(), rng=0)
    )


def test_resuming_a_finished_run_returns_it_and_writes_nothing(model, tmp_path):
    smc = pipeline(model, tmp_path)
    expected = smc.run(model.state(), rng=0)
    before, model.calls = contents(tmp_path), 0
    assert_same_bits(smc.run(runtime=smc.resume_from(tmp_path)), expected)
    assert model.calls <= 8 + 2 * model.ndim
    assert contents(tmp_path) == before


def test_segments_never_change(model, tmp_path):
    smc = pipeline(model, tmp_path)
    smc.run(model.state(), rng=0, num_steps=2)
    before = contents(tmp_path)
    smc.run(runtime=smc.resume_from(tmp_path))
    after = contents(tmp_path)
    assert [name for name in before if before[name] != after[name]] == ["head.h5"]


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


def edit(change):
    def damage(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return damage


def flip_a_value(file):
    file[next(name for name in file if name.endswith("particles"))][0, 0] += 1


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("head.h5", truncate, "truncated"),
        ("segment-000001.h5", truncate, "truncated"),
        ("segment-000001.h5", lambda path: path.unlink(), "does not exist"),
        (
            "segment-000001.h5",
            lambda p: shutil.copy(p.with_name("segment-000000.h5"), p),
            "another run",
        ),
        ("head.h5", lambda path: path.unlink(), "no head.h5"),
        ("head.h5", lambda path: path.write_text("notes"), "not a Sequince file"),
        ("head.h5", edit(lambda file: file.attrs.clear()), "did not write it"),
        ("head.h5", edit(lambda file: file.attrs.update(format_version=99)), "Upgrade"),
        ("head.h5", edit(lambda file: file.attrs.update(kind="chain")), "expected 'chain"),
        ("head.h5", edit(flip_a_value), "checksum"),
    ],
)
def test_a_bad_checkpoint_is_an_error_and_is_left_alone(model, tmp_path, name, damage, message):
    pipeline(model, tmp_path).run(model.state(), rng=0, num_steps=2)
    damage(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        pipeline(model, tmp_path).resume_from(tmp_path)
    assert contents(tmp_path) == before


def test_another_run_or_model_cannot_touch_a_checkpoint(model, tmp_path):
    pipeline(model, tmp_path).run(model.state(), rng=0, num_steps=2)
    before = contents(tmp_path)
    changed = pipeline(model, tmp_path, lambda x: model.log_likelihood(x) + 1e-3)
    with pytest.raises(CheckpointError, match="log_likelihood has changed"):
        changed.run(runtime=changed.resume_from(tmp_path))
    with pytest.raises(CheckpointError, match="other steps"):
        pipeline(model, tmp_path, resampling="residual").resume_from(tmp_path)
    with pytest.raises(CheckpointError, match="already holds another run"):
        pipeline(model, tmp_path).run(model.state(), rng=0)
    assert contents(tmp_path) == before


def test_float64_is_not_narrowed_silently(model, tmp_path):
    import jax

    with jax.enable_x64(True):
        pipeline(model, tmp_path, mutation=None).run(model.state(xp=jax.numpy), rng=0, num_steps=1)
    with pytest.raises(CheckpointError, match="jax_enable_x64"):
        pipeline(model, mutation=None).resume_from(tmp_path)


def test_load_opens_a_folder_and_a_result(model, tmp_path):
    result = pipeline(model, tmp_path / "run").run(model.state(), rng=0)
    result.save(tmp_path / "result.h5")
    for name in "run", "result.h5":
        assert load(tmp_path / name).log_evidence() == result.log_evidence()


def test_a_second_run_is_refused_before_it_calls_the_model(model, tmp_path):
    def start_another(state, context, result):
        second, calls = pipeline(model, tmp_path), model.calls
        with pytest.raises(CheckpointError, match="Another job"):
            second.run(runtime=second.resume_from(tmp_path))
        assert model.calls == calls

    assert pipeline(model, tmp_path, callbacks=[start_another]).run(model.state(), rng=0).complete


def test_a_folder_that_is_deleted_meanwhile_is_written_again(model, tmp_path):
    def purge(state, context, result):
        if result.num_iterations == 2:
            shutil.rmtree(tmp_path / "run")

    result = pipeline(model, tmp_path / "run", callbacks=[purge]).run(model.state(), rng=0)
    assert_same_bits(read_checkpoint(tmp_path / "run"), result)


@pytest.mark.parametrize(
    ("name", "driver"),
    [
        ("log_prior", "eager"),
        ("log_likelihood", "eager"),
        pytest.param("log_prior", "compiled", marks=pytest.mark.slow),
    ],
)
def test_a_wider_support_is_a_changed_density(request, tmp_path, name, driver):
    xp = np if driver == "eager" else request.getfixturevalue("jnp")

    def run(bound, **start):
        def cut(x, values, is_cut):
            return xp.where((x[:, 0] > 0) & (x[:, 0] < (bound if is_cut else 10)), values, -xp.inf)

        smc, _, _ = make_standard_bayesian_smc(
            lambda x: cut(x, 0 * x[:, 0], name == "log_prior"),
            lambda x: cut(x, -0.5 * (x[:, 0] - 5) ** 2, name == "log_likelihood"),
            checkpoint_writers=[CheckpointWriter(tmp_path)],
            mutation="random-walk",
            mutation_kwargs={"num_steps": 2},
        )
        start = start or {"runtime": smc.resume_from(tmp_path)}
        if driver == "eager":
            return smc.run(rng=0, **start)
        import jax

        return smc.run_functional(
            random_state=0, iteration=jax.jit(smc.functional_iteration), **start
        )

    draws = np.random.default_rng(0).uniform(0, 2 if name == "log_prior" else 10, (400, 1))
    run(2, state=ParticleState(xp.asarray(draws)))
    run(2)
    with pytest.raises(CheckpointError, match=f"{name} has changed.* was -inf"):
        run(10)


@pytest.mark.parametrize("calls_before_failure", [150, 300])
def test_slow_calls_are_kept_within_an_iteration(
    model, tmp_path, monkeypatch, calls_before_failure
):
    calls, limit = [], calls_before_failure
    monkeypatch.setattr(time, "monotonic", lambda: float(len(calls)))

    def of_one_point(x):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(x)
        return model.log_likelihood(x[None])[0]

    def run(path):
        smc = pipeline(model, path, BatchEvaluator(of_one_point), mutation_kwargs={"num_steps": 1})
        if path is not None and smc.config.checkpoint_writers[0].exists():
            return smc.run(runtime=smc.resume_from(path))
        return smc.run(model.state(), rng=0)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    limit = None
    monkeypatch.setattr(time, "monotonic", time.perf_counter)
    result = run(tmp_path)
    # The only calls made twice are those that check the likelihood.
    assert len(calls) - result.num_likelihood_calls <= 24
    assert_same_bits(result, run(None))
    assert not (tmp_path / "calls").exists()
