import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import sequince

from .format2 import make_runs


def exact_mean():
    """The posterior mean of the model's one parameter, on a grid."""
    means, levels = np.linspace(-3, 5, 161), (np.arange(200) + 0.5) / 200
    later = np.add.outer([0, 1, 1, 2], stats.gamma.ppf(levels, 2) / 4).ravel()
    density = stats.norm.pdf(means)
    for time, emission in enumerate(make_runs.SERIES):
        states = later if time else stats.poisson.ppf(levels, 1)
        density *= stats.norm.pdf(emission, np.add.outer(means, states)).mean(axis=1)
    return np.average(means, weights=density)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pmmh", "smc2"])
def test_an_unfinished_run_of_format_2_goes_on_with_its_own_model(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format2" / name, tmp_path / name)
    sampler, saved = getattr(make_runs, name), sequince.load(folder)
    assert not saved.complete
    with pytest.raises(sequince.CheckpointError, match="has changed"):
        sampler(folder, noise=1.001)
    found = sampler(folder)
    if name == "pmmh":
        assert np.array_equal(found.params[:, : saved.params.shape[1]], saved.params)
    # The posterior's deviation is about 0.55, and either run has 50 effective samples or more.
    assert found.draws(2000, seed=0).mean() == pytest.approx(exact_mean(), abs=4 * 0.55 / 50**0.5)
    assert np.array_equal(sampler(folder).params, found.params)
