"""Compiling the engine and keeping it on disk. A stand-in takes the place of the slow compiler."""

import ctypes
import itertools
import sys
from pathlib import Path

import pytest

from sequince.errors import ConfigurationError
from smcx.gaussian.engine import loading

in_a_new_process = loading._cached.__wrapped__


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """A folder of sources, whose compilations give b"1", b"2" and so on."""
    (folder := tmp_path / "engine").mkdir()
    counter = itertools.count(1)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "__file__", str(folder / "loading.py"))
    monkeypatch.setattr(loading, "_compiled", lambda is_wide: b"%d" % next(counter))
    return folder


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_file_that_was_cut_short_is_compiled_again(installed, tmp_path, length):
    assert in_a_new_process(False, "a CPU") == in_a_new_process(False, "a CPU") == b"1"
    (path,) = (tmp_path / "cache/smcx").iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert in_a_new_process(False, "a CPU") == in_a_new_process(False, "a CPU") == b"2"


def test_each_processor_and_each_release_has_its_own_engine(installed):
    kinds = [(False, "a CPU"), (False, "another"), (True, "a CPU")]
    assert [in_a_new_process(*kind) for kind in 2 * kinds] == 2 * [b"1", b"2", b"3"]
    (installed / "any_source.py").write_text("changed = True")
    assert in_a_new_process(False, "a CPU") == b"4"


def test_without_a_cache_folder_it_is_kept_beside_the_source(installed, tmp_path):
    (tmp_path / "cache").touch()
    assert in_a_new_process(False, "a CPU") == in_a_new_process(False, "a CPU") == b"1"


def test_with_nowhere_to_write_a_process_compiles_once_and_says_why(installed, tmp_path, capsys):
    (tmp_path / "cache").touch()
    (installed / "__pycache__").touch()
    assert loading._cached(False, str(tmp_path)) == loading._cached(False, str(tmp_path)) == b"1"
    assert "Set NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_the_compiler_is_not_disturbed_by_the_users_folder_or_settings(monkeypatch, tmp_path):
    (package := tmp_path / "library/stand_in").mkdir(parents=True)
    (package / "compiled.py").write_text(
        "import numbers, os, sys, pathlib\n"
        "pathlib.Path(sys.argv[1]).write_text(os.getenv('NUMBA_DEBUGINFO', 'unset'))"
    )
    (tmp_path / "numbers.py").write_text("raise SystemExit('a script that the user wrote')")
    monkeypatch.setattr(loading, "__package__", "stand_in")
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), Path("library")])
    monkeypatch.setenv("NUMBA_DEBUGINFO", "1")
    monkeypatch.chdir(tmp_path)
    assert loading._compiled(False) == b"unset"
    (package / "compiled.py").write_text("import sys; print('why', file=sys.stderr); sys.exit(3)")
    with pytest.raises(ConfigurationError, match=r"status 3\.\swhy"):
        loading._compiled(False)


def test_the_engine_is_passed_64_bits_where_a_long_has_32(monkeypatch):
    monkeypatch.setattr(ctypes, "c_long", ctypes.c_int32)
    run = loading.entry.__wrapped__()
    assert {ctypes.sizeof(kind) for kind in (run.restype, *run.argtypes)} == {8}
