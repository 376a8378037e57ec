"""Folders that the release with format version 1 wrote open whole, and go on to the same chain."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ensemble as en
from sequince import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")

made = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("format1") / "make.py")))


@pytest.fixture
def folders(tmp_path):
    return Path(shutil.copytree(made.FOLDER, tmp_path / "format1"))


def assert_close(first, second, rtol=1e-7):
    for left, right in zip(first, second, strict=True):
        if left is not None or right is not None:
            np.testing.assert_allclose(left, right, rtol, rtol)


def test_a_state_of_every_built_in_move(folders):
    loaded, fresh = en.load(folders / "state", made.density), made.state_of_every_built_in_move()
    assert (loaded.rng, loaded.mixture) == (fresh.rng, fresh.mixture)
    assert_close(en.snapshot(loaded), en.snapshot(fresh))
    assert_close(en.sample(loaded, 12), en.sample(fresh, 12))
    en.save(loaded, folders / "state")
    assert en.current_state(en.load(folders / "state", made.density)).sweep_count == 20


@pytest.mark.slow
def test_a_float32_state_of_a_custom_move(folders):
    loaded = en.load(folders / "custom-state", made.plain_density, move=made.Jitter())
    assert en.current_state(loaded).positions.dtype == np.float32
    assert_close(en.sample(loaded, 5), en.sample(made.state_of_a_custom_move(), 5), 1e-4)


@pytest.mark.parametrize(("name", "rows"), [("finished", 15), ("unfinished", 1)])
def test_a_chain_opens_and_resumes(folders, name, rows):
    whole = en.run(made.density, made.START, 40, **made.RUN)
    saved = en.read_chain(folders / name)
    assert (saved.names, saved.thin) == (("mass", "1e3"), 2)
    assert_close([saved.positions, saved.blobs], [whole.positions[:rows], whole.blobs[:rows]])
    resumed = en.run(made.density, made.START, 40, checkpoint=folders / name, **made.RUN)
    for chain in resumed, en.read_chain(folders / name):
        assert_close([*chain, chain.blobs], [*whole, whole.blobs])


def test_a_warm_up_goes_on(folders):
    options = {"nsweeps": 80, "seed": 0, "thin": 5}
    resumed = en.run(
        made.plain_density, made.FAR_START, checkpoint=folders / "travelling", **options
    )
    assert set(resumed.move_indices[5:10]) == {1}
    assert_close(resumed, en.run(made.plain_density, made.FAR_START, **options), 1e-5)


def test_a_changed_density_is_found(folders):
    with pytest.raises(CheckpointError, match="changed"):
        en.load(folders / "travelling", lambda x: 2 * made.plain_density(x))
