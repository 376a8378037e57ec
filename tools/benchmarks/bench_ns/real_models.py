"""Smooth models of public data sets that come with statsmodels. Each likelihood takes a batch."""

import numpy as np
from scipy import special, stats
from statsmodels import datasets


def design_and_response(name, columns=None):
    data = getattr(datasets, name).load_pandas()
    table = data.exog if columns is None else data.data[columns]
    standardised = (table - table.mean()) / table.std()
    return np.column_stack([np.ones(len(table)), standardised]), np.asarray(data.endog, float)


def votes():
    """Logistic regression of the 1996 US vote on nine answers."""
    columns = ["logpopul", "TVnews", "selfLR", "ClinLR", "DoleLR", "PID", "age", "educ", "income"]
    design, _ = design_and_response("anes96", columns)
    signs = 2 * datasets.anes96.load_pandas().data["vote"].to_numpy() - 1
    return lambda x: special.log_expit(x @ design.T * signs).sum(axis=1), [stats.norm(0, 5)] * 10


def strikes():
    """Weibull regression of the lengths of strikes."""
    design, days = design_and_response("strikes")

    def log_likelihood(x):
        logs = np.minimum(x[:, 2:] * (np.log(days) - x[:, :2] @ design.T), 300)
        return (np.log(x[:, 2:] / days) + logs - np.exp(logs)).sum(axis=1)

    return log_likelihood, [stats.norm(0, 10), stats.norm(0, 10), stats.loguniform(0.05, 20)]


def scotland():
    """Gamma regression of the vote for devolved taxes on seven predictors."""
    design, shares = design_and_response("scotland")

    def log_likelihood(x):
        scales = np.exp(x[:, :8] @ design.T) / x[:, 8:]
        return stats.gamma.logpdf(shares, x[:, 8:], scale=scales).sum(axis=1)

    return log_likelihood, [stats.norm(4, 2), *[stats.norm(0, 1)] * 7, stats.loguniform(1, 1e4)]


def engel():
    """Spending on food as a power of income, with noise that is another power of it."""
    table = datasets.engel.load_pandas().data
    income, food = table["income"].to_numpy() / 1000, table["foodexp"].to_numpy()

    def log_likelihood(x):
        level, power, noise, growth = x.T[:, :, None]
        return stats.norm.logpdf(food, level * income**power, noise * income**growth).sum(axis=1)

    sizes, powers = stats.loguniform(1, 1e4), stats.uniform(-1, 4)
    return log_likelihood, [sizes, powers, sizes, powers]


MODELS = {model.__name__: model for model in (votes, strikes, scotland, engel)}
