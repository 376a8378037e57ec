"""The linear engine's likelihood beside statsmodels', and streams beside filterpy's filters."""

from typing import Any

import numpy as np
from bench_smcx.timing import best_time, serve

MOVE, LOOK = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)
START, SHOCKS, ERRORS = np.array([30.0, 40, 0, 0]), 0.01 * np.eye(4), np.diag([0.25, 1e-4])
UPDATES = 200


def seasonal(library: str, task: str, size: int) -> Any:
    """A diffuse trend and dummy season, with three shocks, on 1,000 steps."""
    move, look = np.eye(size, k=-1), np.eye(1, size) + np.eye(1, size, 2)
    move[:2, :2], move[2] = [[1, 1], [0, 1]], np.append([0, 0], -np.ones(size - 2))
    variances, series = [0.1, 1e-4, 1e-3], np.random.default_rng(0).normal(size=(1000, 1))
    if library == "statsmodels":
        from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

        system = KalmanFilter(1, size, 3)
        system.bind(series)
        system["transition"], system["design"], system["obs_cov"] = move, look, np.eye(1)
        system["selection"], system["state_cov"] = np.eye(size, 3), np.diag(variances)
        system.initialize_diffuse()
        return system.loglike
    from smcx.gaussian import engine

    shocks = np.diag(np.pad(variances, (0, size - 3)))
    terms = np.zeros(size), np.eye(size), move, shocks, look, np.eye(1)
    model = engine.Model(*terms, diffuse=np.ones(size, bool))
    if task == "gradient":
        return lambda: engine.gradient(model, series)[0]
    return lambda: engine.log_likelihood(model, series)


def radar(state: Any, xp: Any = np) -> Any:
    return xp.array([xp.hypot(state[0], state[1]), xp.arctan2(state[1], state[0])])


def radar_jacobian(state: Any) -> Any:
    x, y = state[:2]
    squared = x * x + y * y
    return np.array([[x, y, 0, 0] / np.sqrt(squared), [-y, x, 0, 0] / squared])


def with_filterpy(task: str) -> Any:
    from filterpy import kalman

    extras: Any = ()
    if task == "unscented":
        points = kalman.MerweScaledSigmaPoints(4, 1.0, 2.0, 0.0)
        tracker = kalman.UnscentedKalmanFilter(4, 2, 0.1, radar, lambda x, _: MOVE @ x, points)
    elif task == "extended":
        tracker, extras = kalman.ExtendedKalmanFilter(4, 2), (radar_jacobian, radar)
    else:
        tracker = kalman.KalmanFilter(4, 2)
    tracker.x, tracker.F, tracker.Q, tracker.H, tracker.R = START, MOVE, SHOCKS, LOOK, ERRORS
    return lambda row: (tracker.predict(), tracker.update(row, *extras))


def with_smcx(task: str) -> Any:
    import smcx

    if task == "linear":
        return smcx.kalman_stream(START, np.eye(4), MOVE, SHOCKS, LOOK, ERRORS).update
    import jax.numpy as jnp

    jacobian = [None] * (task == "extended")
    model = lambda x: MOVE @ x, *jacobian, SHOCKS, lambda x: radar(x, jnp), *jacobian, ERRORS
    return getattr(smcx, f"{task}_kalman_stream")(START, np.eye(4), *model).update


def measure(library: str, task: str, size: int = 4) -> Any:
    if task in ("likelihood", "gradient"):
        _, warm, loglik = best_time(seasonal(library, task, size))
        return {"warm": warm / 1000, "loglik": float(loglik)}
    update = (with_smcx if library == "smcx" else with_filterpy)(task)
    noise = np.random.default_rng(0).normal(size=(UPDATES, 2)) * np.diag(ERRORS) ** 0.5
    rows = (START[:2] if task == "linear" else radar(START)) + noise
    # The gaps keep the linear filter from a steady state, as uneven steps would.
    rows = [None if time % 20 == 19 else row for time, row in enumerate(rows)]
    return {"warm": best_time(lambda: list(map(update, rows)))[1] / UPDATES}


if __name__ == "__main__":
    serve(measure)
