"""What the tests of `from_numpyro` and `from_pymc` share: exact answers, and ways to check them."""

import numpy as np
from scipy import special, stats

from sequince.statistics.names import variables

SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SCALES = np.exp(np.linspace(-12, 8, 2001))


def log_integral(log_values, prior):
    """Over a scale that has this prior, and takes the values `SCALES`."""
    return special.logsumexp(log_values + prior.logpdf(SCALES) + np.log(SCALES)) + np.log(0.01)


def normal_means_evidence(y, errors):
    """With mu ~ N(0, 5), tau ~ HalfCauchy(5) and theta ~ N(mu, tau)."""
    variances = errors**2 + SCALES[:, None] ** 2
    precision, pull = (1 / variances).sum(axis=1) + 1 / 25, (y / variances).sum(axis=1)
    given = stats.norm.logpdf(y, 0, np.sqrt(variances)).sum(axis=1)
    given += 0.5 * (pull**2 / precision - np.log(25 * precision))
    return log_integral(given, stats.halfcauchy(0, 5))


def assert_evidence(result, exact):
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error < 0.2


class Weighted:
    """Draws of a prior, weighted by the likelihood. They need no sampler."""

    def __init__(self, log_likelihood, prior, size=100_000):
        points = prior.sample(size, rng=1)
        self.weights = np.exp(log_likelihood(points))
        self._sites = {name: points[:, at] for name, at in variables(prior.names).items()}

    def __getitem__(self, name):
        return self._sites[name]

    def assert_mean(self, values, exact):
        """Not divided by the weights' sum, so that a wrong normalisation shows."""
        terms = self.weights * values
        mean, error = terms.mean(), stats.sem(terms)
        assert abs(mean - exact) <= 4 * error + 1e-6 * exact <= 0.1 * exact, (mean, error, exact)

    def assert_uniform(self, levels):
        for level in (0.15, 0.5, 0.85):
            self.assert_mean(levels < level, level)
