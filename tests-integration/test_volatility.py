import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import smcx

GRID = np.linspace(-2, 4, 301)


def smoothed_on_a_grid(params, growth):
    """The mean and deviation of each state, by the forward and backward recursions."""
    centres = params["level"] + params["persistence"] * (GRID - params["level"])
    moves = stats.norm.pdf(GRID, centres[:, None], params["shock"])
    fits = stats.norm.pdf(growth[:, None], params["mean_growth"], np.exp(GRID))
    forward, backward = [stats.norm.pdf(GRID, params["level"], 0.5) * fits[0]], [np.ones_like(GRID)]
    for ahead, behind in zip(fits[1:], fits[:0:-1], strict=True):
        forward.append(forward[-1] / forward[-1].sum() @ moves * ahead)
        backward.append(moves @ (behind * backward[-1] / backward[-1].sum()))
    shares = np.array(forward) * backward[::-1]
    shares /= shares.sum(axis=1, keepdims=True)
    return shares @ GRID, np.sqrt(shares @ GRID**2 - (shares @ GRID) ** 2)


@pytest.mark.optimized
@pytest.mark.slow
def test_the_example_finds_the_great_moderation_and_matches_quadrature(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/volatility.py"))
    posterior, smoothed, _ = example["main"](tmp_path / "volatility.png")
    params = {name: float(mean) for name, mean in smcx.weighted_mean(posterior).items()}
    means, deviations = smoothed_on_a_grid(params, example["GROWTH"])
    found, times = np.asarray(smcx.weighted_mean(smoothed)), example["TIMES"]
    # The error of 200 independent paths. There are 4,000 dependent ones.
    assert np.sqrt(np.mean(((found - means) / deviations) ** 2)) < 200**-0.5
    assert found[times < 1984].mean() - found[(times > 1984) & (times < 2007)].mean() > 0.5
    assert (tmp_path / "volatility.png").read_bytes().startswith(b"\x89PNG")
