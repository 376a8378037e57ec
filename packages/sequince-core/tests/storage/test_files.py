import os
import stat
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import sequince
from sequince import CheckpointError
from sequince.arrays import backend
from sequince.storage.files import read_tree, write_tree
from sequince.storage.folders import CheckpointFolder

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
    write_tree(path, "test", tree)
    np.testing.assert_equal(read_tree(path, "test"), backend.map_arrays(lambda a: a[()], tree))


def test_a_tilde_in_a_files_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_tree("~/tree.h5", "test", [1])
    assert (tmp_path / "tree.h5").exists()
    assert read_tree("~/tree.h5", "test") == [1]


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_tree(tmp_path / "a.h5", "test", [1])
    assert not list(tmp_path.iterdir())


def test_objects_are_refused_and_the_old_file_stays(tmp_path):
    write_tree(tmp_path / "a.h5", "test", 1)
    with pytest.raises(CheckpointError, match=r"outputs\.0, a lock"):
        write_tree(tmp_path / "a.h5", "test", {"outputs": [threading.Lock()]})
    assert read_tree(tmp_path / "a.h5", "test") == 1


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_h5py_has_open_can_be_read(tmp_path, mode):
    write_tree(tmp_path / "a.h5", "test", [np.arange(3)])
    with h5py.File(tmp_path / "a.h5", mode):
        assert read_tree(tmp_path / "a.h5", "test")[0].tolist() == [0, 1, 2]


def test_the_folder_is_synced_after_the_rename(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "a.h5").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_tree(tmp_path / "a.h5", "test", 1)
    assert synced == [(False, False), (True, True)]


def test_a_replace_that_a_reader_blocks_is_tried_again(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    write_tree(tmp_path / "a.h5", "test", 1)
    assert not refusals
    assert read_tree(tmp_path / "a.h5", "test") == 1


def test_only_a_file_of_format_1_is_migrated(tmp_path):
    write_tree(tmp_path / "a.h5", "test", 1)
    assert read_tree(tmp_path / "a.h5", "test", from_format_1=str) == 1
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file.attrs["format_version"] = 1
    assert read_tree(tmp_path / "a.h5", "test", from_format_1=str) == "1"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        (".", "no checkpoint"),
        ("run", "cannot load"),
        ("run/head.h5", "Load its folder"),
        ("run/segment-000000.h5", "Load its folder"),
    ],
)
def test_load_says_why_it_cannot(tmp_path, name, message):
    CheckpointFolder(tmp_path / "run", "from the future").write(1, 2)
    with pytest.raises(CheckpointError, match=message):
        sequince.load(tmp_path / name)
