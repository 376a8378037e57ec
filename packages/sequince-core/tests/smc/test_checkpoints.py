import itertools
import os
import shutil
import signal
import threading

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from sequince import (
    CheckpointError,
    CheckpointWriter,
    SMCResult,
    make_standard_bayesian_smc,
    read_checkpoint,
)
from sequince.arrays import backend
from sequince.storage import files as storage

leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | arrays.arrays(
        st.sampled_from(["?", "i4", "u8", "f4", "f8"]), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
trees = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts)
        | st.tuples(parts, parts)
        | st.dictionaries(st.text() | st.integers(), parts)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(trees)
def test_any_tree_survives_a_file(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.h5"
    storage.write_tree(path, "test", tree)
    np.testing.assert_equal(
        storage.read_tree(path, "test"), backend.map_arrays(lambda a: a[()], tree)
    )


def test_a_tilde_in_a_files_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    storage.write_tree("~/tree.h5", "test", [1])
    assert (tmp_path / "tree.h5").exists()
    assert storage.read_tree("~/tree.h5", "test") == [1]


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        storage.write_tree(tmp_path / "folder", "test", [1])
    assert [entry.name for entry in tmp_path.iterdir()] == ["folder"]


def test_objects_are_refused_and_the_old_file_stays(tmp_path):
    storage.write_tree(tmp_path / "a.h5", "test", 1)
    with pytest.raises(CheckpointError, match=r"outputs\.0, a lock"):
        storage.write_tree(tmp_path / "a.h5", "test", {"outputs": [threading.Lock()]})
    assert storage.read_tree(tmp_path / "a.h5", "test") == 1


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
