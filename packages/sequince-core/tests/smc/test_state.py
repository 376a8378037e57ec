import numpy as np
import pandas as pd
import pytest

import sequince
from sequince import ArgumentError, DensityError, ParticleState, Posterior, StepContext

ROWS = [[1, 2], [3, 4], [5, 7]]


@pytest.mark.parametrize(
    "particles",
    [
        ROWS,
        np.array(ROWS),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS, dtype="Int64"),
        np.array(ROWS, object),
    ],
)
def test_ordinary_forms_give_the_same_state(particles):
    state = ParticleState(particles, pd.Series([0, 0, 0]))
    assert state.particles.dtype == np.float64
    assert state.particles.tolist() == ROWS
    assert state.weights == pytest.approx([1 / 3] * 3)


def test_a_vector_is_one_coordinate_and_is_copied():
    values = np.arange(3, dtype=np.float32)
    state = ParticleState(values)
    values[0] = 9
    assert state.particles.tolist() == [[0], [1], [2]]
    assert state.particles.dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "shape"),
        (([[1, 2], [3]],), "rectangular"),
        (([[1, 2], [np.nan, 4]],), "row 1"),
        ((np.ma.masked_equal(ROWS, 3),), "row 1"),
        ((np.ones((2, 2), complex),), "real"),
        ((ROWS, [0, 0]), r"shape \(3,\)"),
        ((ROWS, [0, np.nan, 0]), "finite"),
        ((ROWS, [-np.inf] * 3), "not all -inf"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ParticleState(*arguments)


def evaluate(log_likelihood, particles=ROWS, log_prior=lambda x: np.zeros(len(x))):
    state = ParticleState(particles)
    return Posterior(log_prior, log_likelihood).cached(state, StepContext.start(state.particles))[0]


def test_moving_particles_drops_their_cached_densities():
    state = evaluate(lambda x: x[:, 0])
    assert state.replace(particles=state.particles + 1).log_likelihood is None
    assert state.take(np.array([2, 2])).log_likelihood.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum(), r"shape \(\) for 3 points"),
        (lambda x: x[:, :1], r"shape \(3, 1\)"),
        (lambda x: None, "real numbers"),
        (lambda x: x[:, 0] * 1j, "real numbers"),
        (lambda x: np.where(x[:, 0] == 3, np.nan, 0), r"nan at \[3.0, 4.0\]"),
        (lambda x: np.where(x[:, 0] == 5, np.inf, 0), r"inf at \[5.0, 7.0\]"),
    ],
)
def test_bad_density_values_are_errors(function, message):
    with pytest.raises(DensityError, match=message):
        evaluate(function)


def test_a_scalar_is_fine_for_one_point():
    assert evaluate(lambda x: 2.5, [[1, 2]]).log_likelihood.tolist() == [2.5]


def test_the_likelihood_skips_zero_prior_and_cannot_damage_the_particles():
    seen = []

    def scribble(x):
        seen.append(x.tolist())
        x[:] = 0
        return [0] * len(x)

    state = evaluate(scribble, log_prior=lambda x: np.where(x[:, 0] > 2, 0, -np.inf))
    evaluate(scribble, log_prior=lambda x: np.full(len(x), -np.inf))
    assert seen == [ROWS[1:]]
    assert state.particles.tolist() == ROWS


def test_every_exception_has_our_base_and_a_built_in_one():
    errors = [getattr(sequince, name) for name in sequince.__all__ if name.endswith("Error")]
    for error in set(errors) - {sequince.SequinceError}:
        assert issubclass(error, sequince.SequinceError)
        assert any(base.__module__ == "builtins" for base in error.__bases__)
