"""Five PyMC models with exact evidences. Each function returns the model and its log evidence."""

import numpy as np
import pymc as pm
from scipy import special, stats

LOGS = np.linspace(-12, 8, 801)


def over_scale(log_values, prior):
    """The integral over the last axis, along which a scale with this prior is exp(LOGS)."""
    terms = log_values + prior.logpdf(np.exp(LOGS)) + LOGS
    return special.logsumexp(terms, axis=-1) + np.log(LOGS[1] - LOGS[0])


def normal_means(y, errors):
    """Centred, as it is usually written."""
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=len(y))
        pm.Normal("y", theta, errors, observed=y)
    variances = errors**2 + np.exp(2 * LOGS)[:, None]
    precision, pull = (1 / variances).sum(axis=1) + 1 / 25, (y / variances).sum(axis=1)
    given = stats.norm.logpdf(y, 0, np.sqrt(variances)).sum(axis=1)
    given += 0.5 * (pull**2 / precision - np.log(25 * precision))
    return model, over_scale(given, stats.halfcauchy(0, 5))


def eight_schools():
    """Rubin's (1981) data."""
    y, errors = [28.0, 8, -3, 7, -1, 1, 18, 12], [15.0, 10, 16, 11, 9, 11, 10, 18]
    return normal_means(np.array(y), np.array(errors))


def random_effects():
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.5, 1.5, 120)
    return normal_means(rng.normal(1, np.hypot(1.5, errors)), errors)


def regression():
    """Twenty correlated predictors, and unknown noise."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 20)) + rng.normal(size=(100, 1))
    y = rng.normal(design @ rng.normal(size=20), 0.7)
    with pm.Model() as model:
        slopes = pm.Normal("slopes", 0, 2, shape=20)
        pm.Normal("y", design @ slopes, pm.HalfNormal("sigma", 2), observed=y)
    sizes, axes = np.linalg.eigh(4 * design @ design.T)
    spreads = np.sqrt(np.maximum(sizes, 0) + np.exp(2 * LOGS)[:, None])
    given = stats.norm.logpdf(y @ axes, 0, spreads).sum(axis=1)
    return model, over_scale(given, stats.halfnorm(0, 2))


def pumps():
    """Gaver and O'Muircheartaigh's (1987) pump failures, with gamma rates of unknown shape."""
    hours = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])
    failures = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
    with pm.Model() as model:
        rates = pm.Gamma("rates", pm.Exponential("a", 1), pm.Gamma("b", 0.1, 1), shape=10)
        pm.Poisson("failures", rates * hours, observed=failures)
    a, b = np.exp(LOGS)[:, None, None], np.exp(LOGS)[:, None]
    given = stats.nbinom.logpmf(failures, a, b / (b + hours)).sum(axis=-1)
    return model, over_scale(over_scale(given, stats.gamma(0.1)), stats.expon())


def shares():
    """Counts in six categories, with a flat prior on the simplex."""
    counts = np.array([41, 7, 23, 2, 88, 39])
    with pm.Model() as model:
        pm.Multinomial("counts", counts.sum(), pm.Dirichlet("p", np.ones(6)), observed=counts)
    return model, stats.dirichlet_multinomial.logpmf(counts, np.ones(6), counts.sum())


MODELS = {
    make.__name__: make for make in (shares, eight_schools, pumps, regression, random_effects)
}
