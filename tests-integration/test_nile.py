import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/nile.py"))
NOISES = np.linspace(50, 300, 2001)


def log_marginal(flow):
    """The likelihood of a stretch with one level, integrated over that level, at each noise."""
    size, mean = len(flow), flow.mean()
    spread = NOISES / np.sqrt(size)
    inside = stats.norm.cdf(1500, mean, spread) - stats.norm.cdf(500, mean, spread)
    at_mean = stats.norm.logpdf(flow[:, None], mean, NOISES).sum(axis=0)
    return at_mean + np.log(np.sqrt(2 * np.pi) * spread * inside / 1000)


def over_noise(log_values):
    peak = log_values.max()
    return peak + np.log(np.trapezoid(np.exp(log_values - peak), NOISES) / 250)


def test_both_evidences_and_the_change_year_match_quadrature():
    flow = EXAMPLE["FLOW"]
    by_year = [over_noise(log_marginal(flow[:k]) + log_marginal(flow[k:])) for k in range(1, 100)]
    exact = over_noise(log_marginal(flow)), special.logsumexp(by_year) - np.log(99)
    results = EXAMPLE["fit_both"]()
    for result, value in zip(results, exact, strict=True):
        assert abs(result.log_evidence - value) < 4 * result.log_evidence_error <= 0.04
    _, weights = results[1].posterior_samples()
    tolerance = 4 * 0.5 * np.sqrt(weights @ weights)
    found = EXAMPLE["year_probabilities"](results[1])[1:]
    assert found == pytest.approx(special.softmax(by_year), abs=tolerance)


def test_the_script_prints_and_plots(tmp_path, capsys):
    EXAMPLE["main"](tmp_path / "nile.png")
    assert "  1899  0.7" in capsys.readouterr().out
    assert (tmp_path / "nile.png").read_bytes().startswith(b"\x89PNG")
