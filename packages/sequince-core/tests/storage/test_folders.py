import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from sequince import CheckpointError
from sequince.storage.folders import CheckpointFolder
from sequince.storage.pacing import Pacer

HOLDER = """
import os, sys, time
from sequince.storage.folders import CheckpointFolder

with CheckpointFolder(sys.argv[1], "test") as folder:
    folder.write("started")
    if (child := os.fork()) == 0:
        sys.stdin.read()
        os._exit(0)
    try:
        print(child, flush=True)
        time.sleep(100)
    finally:
        folder.write("saved")
"""


def head_of(path):
    return CheckpointFolder(path, "test").read_head()


@pytest.mark.parametrize(("sent", "head"), [(signal.SIGKILL, "started"), (signal.SIGTERM, "saved")])
def test_a_job_holds_its_folder_until_it_ends_though_its_worker_lives(tmp_path, sent, head):
    command = [sys.executable, "-W", "ignore", "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            worker = int(job.stdout.readline())
            with pytest.raises(CheckpointError, match="Another job"):
                CheckpointFolder(tmp_path, "test").write("second job")
            assert head_of(tmp_path) == "started"
        finally:
            job.send_signal(sent)
        assert job.wait() == -sent
        os.kill(worker, 0)
        with CheckpointFolder(tmp_path, "test") as folder:
            assert folder.read_head() == head


def test_two_runs_in_one_process_cannot_share_a_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with CheckpointFolder(tmp_path / "run", "test"):
        for name in "run", "link":
            with pytest.raises(CheckpointError, match="Another job"):
                CheckpointFolder(tmp_path / name, "test").write(1)
    CheckpointFolder(tmp_path / "link", "test").write(1)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_without_locks_a_stale_writer_is_still_stopped(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", unsupported)
    first, second = (CheckpointFolder(tmp_path, "test") for _ in range(2))
    first.write("head")
    second.read_head()
    second.write("later head", "segment")
    with pytest.raises(CheckpointError, match="Another run"):
        first.write("stale head", "stale segment")


def test_touching_or_copying_the_head_stops_nothing(tmp_path):
    with CheckpointFolder(tmp_path / "run", "test") as folder:
        folder.write(1)
        os.utime(folder.path / "head.h5", (0, 0))
        folder.write(2)
        Path(shutil.copy(folder.path / "head.h5", tmp_path)).replace(folder.path / "head.h5")
        folder.write(3)
    assert head_of(folder.path) == 3


def test_litter_does_not_spoil_an_empty_folder_but_other_files_do(tmp_path):
    for name in ".DS_Store", "._head.h5", "Thumbs.db", "head.h5.0a1b2c3d.partial":
        (tmp_path / name).touch()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(CheckpointError, match="not a Sequince checkpoint"):
        CheckpointFolder(tmp_path, "test").write(1)
    assert not (tmp_path / ".lock").exists()
    (tmp_path / "notes.txt").unlink()
    CheckpointFolder(tmp_path, "test").write(1)
    assert not list(tmp_path.glob("*.partial"))


def test_a_read_only_folder_is_refused_at_once_unless_it_can_be_read(tmp_path, monkeypatch):
    def refuse(**options):
        raise OSError(errno.EROFS, "Read-only file system")

    CheckpointFolder(tmp_path / "finished", "test").write(1)
    # Permissions would not stop root.
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(CheckpointError, match="Read-only"), CheckpointFolder(tmp_path / "new", "a"):
        pass
    with CheckpointFolder(tmp_path / "finished", "test") as folder:
        assert folder.read_head() == 1


@pytest.mark.parametrize("claimed", [4, 6])
def test_segments_must_hold_the_rows_that_the_head_claims(tmp_path, claimed):
    folder, rows = CheckpointFolder(tmp_path, "test"), []
    folder.write(None, [1, 2])
    folder.write(None, [3, 4, 5])
    assert list(folder.segments(5)) == [[1, 2], [3, 4, 5]]
    with pytest.raises(CheckpointError, match="not those that its head describes"):
        rows.extend(row for segment in folder.segments(claimed) for row in segment)
    assert len(rows) <= claimed


def test_a_segment_from_another_job_of_the_same_run_is_noticed(tmp_path):
    CheckpointFolder(tmp_path / "a", "test").write(None)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name in "ba":
        folder = CheckpointFolder(tmp_path / name, "test")
        folder.write(folder.read_head(), [name])
    shutil.copy(tmp_path / "b/segment-000000.h5", tmp_path / "a")
    with pytest.raises(CheckpointError, match="not those that its head describes"):
        list(folder.segments(1))


@pytest.mark.parametrize(("write", "longest_gap"), [(0.01, 31), (10, 111)])
def test_saves_are_frequent_and_cheap(monkeypatch, write, longest_gap):
    now, saves = 0.0, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    pacer = Pacer()
    while now < 3000:
        if pacer.due():
            saves.append(now)
            with pacer.saving():
                now += write
        now += 0.5
    assert saves[0] == 0
    assert max(b - a for a, b in itertools.pairwise(saves)) <= longest_gap
    assert len(saves) * write < now / 10
