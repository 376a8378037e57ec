"""Models and exact answers that the Kalman tests share."""

import numpy as np
import scipy.linalg
from numpy.testing import assert_allclose


def random_model(seed, size=3, count=2, length=30, *, varying=False, gaps=0.2, rank=None):
    rng = np.random.default_rng(seed)
    moves, looks = ((length - 1,), (length,)) if varying else ((), ())

    def covariance(*shape):
        root = rng.normal(size=shape)
        return root @ root.mT

    transition = rng.normal(size=(*moves, size, size))
    emissions = rng.normal(size=(length, count))
    return {
        "initial_mean": rng.normal(size=size),
        "initial_covariance": covariance(size, rank or size + 1),
        "transition_matrix": 0.9 * transition / np.abs(np.linalg.eigvals(transition)).max(),
        "transition_covariance": covariance(*moves, size, rank or size + 1),
        "observation_matrix": rng.normal(size=(*looks, count, size)),
        "observation_covariance": covariance(*looks, count, rank or count + 1),
        "emissions": np.where(rng.random(emissions.shape) < gaps, np.nan, emissions),
        "transition_bias": rng.normal(size=(*moves, size)),
        "observation_bias": rng.normal(size=(*looks, count)),
        "transition_input_matrix": rng.normal(size=(*moves, size, 2)),
        "observation_input_matrix": rng.normal(size=(*looks, count, 2)),
        "inputs": rng.normal(size=(length, 2)),
    }


def assert_agree(result, expected, tolerance=1e-8):
    for name, value in expected.items():
        assert_allclose(getattr(result, name), value, rtol=tolerance, atol=tolerance, err_msg=name)


def by_joint_density(model, free=0):
    """Condition all the states at once, with a flat prior on the `free` first initial ones."""
    (length, count), size = model["emissions"].shape, len(model["initial_mean"])
    steps = np.eye(length * size) - np.kron(np.eye(length, k=-1), model["transition_matrix"])
    rows = np.broadcast_to(model["observation_matrix"], (length, count, size))
    to_states, design = np.linalg.inv(steps), scipy.linalg.block_diag(*rows)
    drift, residuals = np.zeros((length, size)), model["emissions"].copy()
    if "inputs" in model:
        drift += model["transition_bias"] + model["inputs"] @ model["transition_input_matrix"].T
        residuals -= model["observation_bias"]
        residuals -= model["inputs"] @ model["observation_input_matrix"].T
    drift[0] = model["initial_mean"]
    shocks = scipy.linalg.block_diag(
        model["initial_covariance"], *[model["transition_covariance"]] * (length - 1)
    )
    shocks[:free] = shocks[:, :free] = 0
    mean, prior = to_states @ drift.ravel(), to_states @ shocks @ to_states.T
    seen = ~np.isnan(residuals.ravel())
    design, noise = design[seen], np.kron(np.eye(length), model["observation_covariance"])
    precision = np.linalg.inv(design @ prior @ design.T + noise[seen][:, seen])
    gain, regressors = prior @ design.T @ precision, design @ to_states[:, :free]
    information = regressors.T @ precision @ regressors
    errors = residuals.ravel()[seen] - design @ mean
    estimate = np.linalg.solve(information, regressors.T @ precision @ errors)
    errors, leverage = errors - regressors @ estimate, to_states[:, :free] - gain @ regressors
    joint = prior - gain @ design @ prior + leverage @ np.linalg.solve(information, leverage.T)
    determinants = np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]
    return (
        -0.5 * (seen.sum() * np.log(2 * np.pi) + determinants + errors @ precision @ errors),
        (mean + to_states[:, :free] @ estimate + gain @ errors).reshape(length, size),
        joint,
    )


def plain_model(transition, noise, design, variance, emissions, prior=None):
    size = len(transition)
    return {
        "initial_mean": np.zeros(size),
        "initial_covariance": np.eye(size) if prior is None else prior,
        "transition_matrix": np.array(transition, float),
        "transition_covariance": np.array(noise, float),
        "observation_matrix": np.array(design, float),
        "observation_covariance": np.array([[variance]], float),
        "emissions": emissions[:, None],
    }
