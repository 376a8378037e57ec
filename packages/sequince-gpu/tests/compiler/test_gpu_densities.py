import inspect
import math
import pickle
import runpy
import textwrap

import numpy as np
import pandas as pd
import pytest
from density_examples import COVARIANCE, EXAMPLES, READINGS, TIMES, gaussian
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats

from sequince import ArgumentError, DensityError, ParticleState, make_standard_bayesian_smc
from sequince_gpu import TranslationError, batched
from sequince_gpu.compiler import simd
from sequince_gpu.compiler.definitions import define
from sequince_gpu.compiler.statements import translate_density

POINTS = np.random.default_rng(1).normal(size=(301, 3)) * 1.2


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "routines")) for name in EXAMPLES],
)
def test_a_batch_has_the_values_that_python_gives(name):
    function = EXAMPLES[name]
    density, expected = batched(function), [function(point) for point in POINTS]
    np.testing.assert_allclose(density(POINTS), expected, rtol=1e-11)
    assert [density.scalar(point) for point in POINTS] == density(POINTS).tolist()


def filled(templates, *parts):
    return st.builds(lambda template, *values: template.format(*values), templates, *parts)


NUMBERS = st.recursive(
    st.sampled_from(["a", "b", "x[0]", "x[-1]", "2", "-0.5", "v.sum()"]),
    lambda inner: filled(
        st.sampled_from(
            [
                "({} + {})",
                "({} - {})",
                "max({}, {})",
                "({0} if {0} < {1} < 1 else -{1})",
                "np.sum(v * {} - {})",
                "sum([{} + q for q in v]) + {}",
                "({} and {})",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)
STATEMENTS = st.recursive(
    filled(st.sampled_from(["a = {}", "b += {}", "a, b = b, {}", "if a > b: return {}"]), NUMBERS),
    lambda inner: filled(
        st.sampled_from(
            [
                "{0}\n{1}",
                "if x[1] < {3}:\n{2}\n{1}",
                "if a < {3}:\n    b = a\nelse:\n{2}",
                "for w in v:\n{2}\n    if w > {3}: break\n    a = a + w\n{1}",
            ]
        ),
        inner,
        inner,
        inner.map(lambda text: textwrap.indent(text, "    ")),
        NUMBERS,
    ),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(STATEMENTS)
def test_random_programs_keep_their_meaning(statements):
    body = f"a, b = 0, x[2]\nv = x * b\n{statements}\nreturn a - 3 * b + v[0]"
    function = define(f"def f(x):\n{textwrap.indent(body, '    ')}\n", "f", {"np": np})
    values = interpreted(function, *POINTS[:8])
    np.testing.assert_allclose(values, [function(x) for x in POINTS[:8]], 1e-10, 1e-10)


@pytest.mark.parametrize("size", [1, 7, 100_003])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masked_rows_are_left_alone(size, dtype):
    rng = np.random.default_rng(size)
    points, mask = rng.normal(size=(size, 3)).astype(dtype), np.arange(size) % 3 != 1
    values = np.full(size, 7.0)
    batched(gaussian).batch_where(values, points, mask)
    expected = np.where(mask, -0.5 * (points.astype(float) ** 2).sum(axis=1), 7.0)
    np.testing.assert_allclose(values, expected, rtol=1e-14)


def test_any_ordinary_batch_gives_the_same_values():
    density, whole = batched(gaussian), np.arange(6).reshape(2, 3)
    for form in whole, whole.tolist(), pd.DataFrame(whole), whole.astype(np.float32):
        assert density(form).tolist() == [-2.5, -25.0]
    assert density(whole.astype(np.float32)).dtype == np.float32
    assert pickle.loads(pickle.dumps(density))(whole).tolist() == [-2.5, -25.0]


def test_jax_arrays_come_back_as_jax_arrays_but_cannot_be_traced():
    import jax

    points = jax.numpy.ones((2, 3))
    values = batched(gaussian)(points)
    assert isinstance(values, jax.Array)
    assert values.tolist() == [-1.5, -1.5]
    with pytest.raises(ArgumentError, match="cannot be traced"):
        jax.jit(batched(gaussian).__call__)(points)


def test_an_index_out_of_range_is_an_error_that_shows_the_point():
    density = batched(lambda x: READINGS[int(x[0])])
    assert density(np.array([[-7.0], [6.0]])).tolist() == READINGS[[0, 6]].tolist()
    with pytest.raises(DensityError, match=r"nan at \[7.0\]"):
        density(np.array([[1.0], [7.0]]))


def interpreted(function, *points):
    """The kernel's values, as Python computes them."""
    translation, values = translate_density(function, len(points[0])), np.empty(len(points))
    for item in range(len(points)):
        translation.kernel()(item, values, np.array(points), [True], 0, *translation.data)
    return values.squeeze()[()]


GRID = np.array([-np.inf, -2, -1, 0, 0.5, 1, 3, np.inf, np.nan])
PARTS = {"short": np.ones(2), "long": READINGS}
LOWER = np.linalg.cholesky(COVARIANCE)
ORDINARY = [
    lambda x: np.sum(np.interp(3 * TIMES - 1, [0, 0.5, 1], x, right=x[0]) * READINGS),
    lambda x: np.interp(0.1, np.cumsum(x**2), [1, 2, 7]) + np.interp(x[0], [0], [5], -1),
    lambda x: np.polyval(x, READINGS) @ TIMES + np.polyval(READINGS, x).sum() + np.polyval(x, 2),
    lambda x: np.cumsum(x * x)[::-1] @ x + np.diff(x.cumsum()) @ x[1:] + np.cumsum(x > 0)[1],
    lambda x: sum(np.cumsum(x * scale)[2] for scale in x),
    lambda x: np.sum(np.cumsum(np.outer(x, TIMES), axis=0) * np.outer(x, TIMES).cumsum(1)),
    lambda x: np.outer(np.outer(x, x[:2]), 2).cumsum() @ TIMES[1:] + np.outer(x[0], x).sum(),
    lambda x: np.std(x) + x.var(ddof=1) + np.std([x[0], 2]) + np.outer(x, TIMES).std(0) @ TIMES,
    lambda x: np.concatenate((x[:0], x, TIMES[:1], [x[0], 2, 3])) @ READINGS,
    lambda x: np.sum(np.concatenate([np.outer(x, x), x[:, None]], axis=-1) * TIMES[:4]),
    lambda x: x @ linalg.cho_solve((LOWER, True), x) + linalg.solve(COVARIANCE, x)[0],
    lambda x: x @ linalg.solve_triangular(LOWER, x, lower=True, trans="T"),
    lambda x: x @ linalg.cho_solve(linalg.cho_factor(COVARIANCE), np.outer(x, x)) @ x,
    lambda x: sum([np.sum(x[0] * part) for part in PARTS.values()]),
    lambda x: sum(np.sum(v * PARTS[name]) for v, name in zip(x, PARTS, strict=False)),
    lambda x: (
        np.full_like(TIMES, x[0]) @ TIMES + np.full_like([1, 2], 9 * x[1]) @ np.ones_like(x[1:])
    ),
    lambda x: sum(x[k : k + 2] @ x[:2] for k in range(2)),
]


@pytest.mark.parametrize("function", ORDINARY)
def test_the_functions_of_ordinary_models_agree_with_their_libraries(function):
    expected = [function(point) for point in POINTS[:9]]
    np.testing.assert_allclose(interpreted(function, *POINTS[:9]), expected, rtol=1e-12)


SIZES = 10.0 ** np.array([-9, -1, 0, 1, 3.9, 4.1, 6, 9, 14])


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (lambda x: np.sign(x[0]), GRID),
        (lambda x: np.interp(x[0], [-1, 0, 0, 1], [1, 2, 4, 8]), GRID),
        (lambda x: np.interp(x[0], [-3, -1, 0, 2], [-np.inf, 2, -np.inf, -np.inf]), GRID),
        (lambda x: special.ndtr(x[0]), GRID),
        (lambda x: special.log_ndtr(x[0]), np.r_[GRID, -SIZES, -29.9, -30.1, -38, -40, 8, 30]),
        (lambda x: special.betaln(x[0], 1) + special.betaln(1, x[0]), SIZES),
        (lambda x: special.betaln(x[0], x[0]), SIZES),
    ],
)
def test_edges_and_tails_agree_too(function, points):
    with np.errstate(all="ignore"):
        expected = [function([point]) for point in points]
        np.testing.assert_allclose(interpreted(function, *points[:, None]), expected, 1e-9)


def test_betaln_stays_exact_beside_a_huge_argument():
    # B(a, 2) = 1 / (a (a + 1)).
    found = interpreted(lambda x: special.betaln(x[0], 2), *SIZES[:, None])
    np.testing.assert_allclose(found, -np.log(SIZES) - np.log1p(SIZES), 1e-12)


def over_columns(x):
    total = 0.0
    for column in FRAME:
        total += np.sum(FRAME[column] * x[0]) ** 2
    for label in NUMBERED:
        total += label * x[1]
    return total


NUMBERED = pd.DataFrame(POINTS[:2], columns=[5, 7, 9])
HEIGHT = pd.Series([1.0, 2, 4, 8], index=list("abcd"))
WEIGHT = pd.Series([30.0, np.nan, 10, 50, 20], index=list("cdaeb"))
FRAME = pd.DataFrame(POINTS[:4], index=list("dcba"), columns=list("cab"))
WITH_PANDAS = [
    lambda x: np.sum((WEIGHT - x[0] * HEIGHT) ** 2),
    lambda x: (x[0] * WEIGHT + np.exp(x[1] * HEIGHT)).mean() + np.max(x[2] * WEIGHT),
    lambda x: np.prod(np.maximum(HEIGHT * x[0], WEIGHT)) + (WEIGHT * x[1]).T.min(),
    lambda x: (FRAME @ x - HEIGHT).dot(HEIGHT) + HEIGHT @ (FRAME @ x) + np.dot(HEIGHT, FRAME @ x),
    lambda x: ((x[0] * HEIGHT) @ FRAME * HEIGHT).sum() + np.sum(FRAME @ (x * HEIGHT[:3])),
    lambda x: np.where(HEIGHT > 1, FRAME @ x, 0) @ HEIGHT.to_numpy() + WEIGHT.mean() * x[0],
    lambda x: np.sum(WEIGHT.dropna() * x[0] - WEIGHT[WEIGHT.notna()].iloc[:2]),
    lambda x: np.sum(np.clip(WEIGHT + x[0], 15, 40)) + np.sum(np.clip(x[1], HEIGHT, WEIGHT)),
    over_columns,
    lambda x: (
        np.std(x[0] * WEIGHT) + (x[0] * WEIGHT).var() + np.sum(np.cumsum(x[1] * WEIGHT) * HEIGHT)
    ),
    lambda x: (
        np.sum(np.sign(x[0] * WEIGHT) * HEIGHT) + np.sum(np.polyval(x, HEIGHT) * HEIGHT[::-1])
    ),
    lambda x: np.sum(np.diff(x[0] * HEIGHT) ** 2) + np.diff(x[1] * WEIGHT)[2],
]


@pytest.mark.parametrize("function", WITH_PANDAS)
def test_pandas_data_is_matched_by_label_and_its_gaps_are_skipped(function):
    assert interpreted(function, POINTS[5]) == pytest.approx(function(POINTS[5]), rel=1e-13)


@pytest.mark.parametrize(
    "function", [lambda x: np.max(x[0] * HEIGHT), lambda x: np.min(x[0] * HEIGHT)]
)
def test_the_extremes_of_a_series_of_gaps_are_nan(function):
    for point in ([np.nan], [2.0]):
        np.testing.assert_equal(interpreted(function, point), function(point))


@pytest.mark.parametrize("bound", [WEIGHT, np.array([0, np.nan, 1, 2])])
def test_clipping_a_series_to_an_array_is_refused(bound):
    with pytest.raises(TranslationError, match="clipped to numbers"):
        translate_density(lambda x: np.sum(np.clip(x[0] * HEIGHT, bound, None)), 3)


def test_an_array_that_is_used_twice_is_computed_once():
    source = translate_density(EXAMPLES["many rows"], 3).source
    assert source.count("points[item") == 2  # Once in each sum over the rows.


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_the_vectorisable_functions_are_numpys_to_rounding(name):
    rng = np.random.default_rng(0)
    sizes = [rng.uniform(0, 2, 2000), rng.uniform(0, 750, 2000), 10 ** rng.uniform(-323, 308, 2000)]
    x = np.concatenate([*sizes, [0, 1, 5e-324, 709.78, 745.1, 1.79e308, np.inf, np.nan]])
    x = np.r_[x, -x]
    with np.errstate(all="ignore"):
        found = [getattr(simd, name)(value) for value in x]
        np.testing.assert_allclose(found, getattr(np, name)(x), rtol=4.5e-16, atol=5e-324)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_the_cpus_own_waves_are_within_two_units_of_the_last_place(name):
    rng = np.random.default_rng(0)
    zeros = np.pi / 2 * rng.integers(0, 10**9, 1000)
    x = np.r_[rng.uniform(0, 7, 3000), 10 ** rng.uniform(-20, 15, 3000), zeros, 0, np.inf, np.nan]
    x = np.r_[x, -x]
    with np.errstate(invalid="ignore"):
        found = [getattr(simd, name)(value) for value in x]
        np.testing.assert_allclose(found, getattr(np, name)(x), rtol=4.5e-16)
    assert simd.sin(1e300) ** 2 + simd.cos(1e300) ** 2 == 1


def test_the_cpus_own_power_has_numpys_values_and_special_cases():
    rng = np.random.default_rng(0)
    special = np.outer([-1, 1], [0, 5e-324, 0.5, 1, 2, 3, 2.5, 1e308, np.inf, np.nan]).ravel()
    x = np.r_[10 ** rng.uniform(-30, 30, 5000), special.repeat(20)]
    y = np.r_[rng.uniform(-10, 10, 5000), np.tile(special, 20)]
    with np.errstate(all="ignore"):
        found = list(map(simd.power, x, y))
        np.testing.assert_allclose(found, np.power(x, y), rtol=4.5e-16, atol=5e-324)


def test_an_integer_beyond_64_bits_is_an_error_and_not_a_wrapped_value():
    def log_factorial(x):
        product = 1
        for factor in range(1, int(x[0]) + 1):
            product *= factor
        return np.log(np.abs(product))

    density = batched(log_factorial)
    assert density.scalar([20]) == pytest.approx(math.lgamma(21), rel=1e-14)
    for count in 21, np.nan, -np.inf:
        with pytest.raises(DensityError, match="returned nan"):
            density(np.array([[count]], float))


def test_max_and_min_treat_nan_as_python_does():
    # The lambdas stay outside the assertions, whose source positions older pytests overwrite.
    nan_second = interpreted(lambda x: max(-5, x[0]) + min(2, x[0]), [np.nan])
    nan_first = interpreted(lambda x: max(x[0], -5), [np.nan])
    numpys = interpreted(lambda x: np.maximum(-5, x[0]), [np.nan])
    np.testing.assert_equal([nan_second, nan_first, numpys], [-3, np.nan, np.nan])


def test_a_file_that_is_edited_and_run_again_gives_the_new_density(tmp_path):
    path = tmp_path / "model.py"
    for factor in 2, 30:
        path.write_text(f"def density(x):\n    return {factor} * x[0]\n")
        assert interpreted(runpy.run_path(str(path))["density"], [1.0]) == factor


def test_tempering_finds_the_evidence_with_translated_densities():
    prior = batched(lambda x: gaussian(x) - 1.5 * math.log(2 * math.pi))
    likelihood = batched(lambda x: -2 * np.sum((x - 1) ** 2))
    smc, _, metadata = make_standard_bayesian_smc(prior, likelihood)
    starts = np.random.default_rng(0).normal(size=(10, 500, 3))
    runs = [smc.run(ParticleState(x), rng=i, metadata=metadata) for i, x in enumerate(starts)]
    ratios = np.exp([run.log_evidence() - 3 * (-0.4 - 0.5 * math.log(5)) for run in runs])
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.2


def calls_scipy(x):
    return stats.norm.logpdf(x).sum()  # here


def draws(x):
    return x[0] + np.random.default_rng().normal()  # here


def writes(x):
    x[0] = 1  # here
    return x[1]


def changes_a_view(x):
    tail = x[1:]
    tail -= 1  # here
    return x[1]


def changes_the_data(x):
    residuals = np.asarray(READINGS[1:])
    residuals -= x[0]  # here
    return residuals.sum()


def changes_an_alias(x):
    kept = [x.T, 2]
    x += 1  # here
    return kept[0][0]


def solves_with_the_point(x):
    return linalg.cho_solve((np.outer(x, x), True), x)[0]  # here


def misuses_a_routine(x):
    return np.std(x, axis=1)  # here


def prints(x):
    print(x)  # here
    return x[0]


def returns_an_array(x):
    return -(x**2)  # here


def forgets_to_return(x):  # noqa: RET503
    if x[0] > 0:  # here
        return 0.0


def mismatches(x):
    return np.sum(x - READINGS)  # here


def unpacks_too_few(x):
    a, b = x  # here
    return a + b


def reads_past_the_end(x):
    return x[3]  # here


def masks(x):
    chosen = x[x > 0]  # here
    return chosen.sum()


def updates_an_array_in_a_long_loop(x):
    for _ in range(65):
        x = x * 2  # here
    return x[0]


def keeps_an_array_from_a_branch(x):
    if x[0] > 0:  # noqa: SIM108
        y = x + 1
    else:
        y = x - 1
    return y[0]  # here


def recurses(x):
    return recurses(x)  # here


def compares_tuples(x):
    return 1 if (int(x[0]), int(x[1])) != (0, 0) else 0  # here


def repeats_a_varying_number_of_times(x):
    return max([v for v in x] * int(x[0]))  # noqa: C416  # here


def starts_from_none(x):
    first = None
    for index in range(3):
        if x[index] > 0:
            first = index  # here
            break
    return -np.inf if first is None else x[first]


def looks_up_a_label(x):
    return (x[0] * WEIGHT)[0]  # here


def scales_a_frame(x):
    return (FRAME * x).sum()  # here


def takes_a_base(x):
    return math.log(x[0], 2)  # here


@pytest.mark.parametrize(
    "function",
    [value for value in list(globals().values()) if inspect.isfunction(value)
     and "# here" in inspect.getsource(value)],
)  # fmt: skip
def test_python_that_cannot_be_translated_is_refused_with_its_line(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + offset for offset, text in enumerate(lines) if "# here" in text]
    with pytest.raises(TranslationError, match=rf'test_gpu_densities.py", line {line}: .*\n.*here'):
        batched(function)(POINTS)


def shift(values):
    values += 1
    return values[0]


def test_a_helper_may_change_its_argument_only_if_the_caller_has_no_name_for_it():
    def shifted_copies(x):
        return shift(2 * x) + shift(x.copy()) + x[0]

    assert interpreted(shifted_copies, [3.0]) == 14
    with pytest.raises(TranslationError, match="changing values in place"):
        translate_density(lambda x: shift(x) + x[0], 1)


def test_the_longest_loop_that_can_be_unrolled_is_translated():
    coefficients = np.cos(np.arange(64))
    function = lambda x: np.polyval(coefficients, np.tanh(x)).sum()  # noqa: E731
    assert interpreted(function, POINTS[0]) == pytest.approx(function(POINTS[0]))


def test_other_bad_input_is_named():
    with pytest.raises(ArgumentError, match="must be callable"):
        batched(3)
    with pytest.raises(TranslationError, match="sum is not supported"):
        batched(np.sum)(POINTS)
    with pytest.raises(TranslationError, match="source was not found"):
        batched(eval("lambda x: x[0]"))(POINTS)
    with pytest.raises(ArgumentError, match=r"shape \(n, d\)"):
        batched(gaussian)(POINTS[0])
    with pytest.raises(ArgumentError, match=r"shape \(301,\)"):
        batched(gaussian).batch(np.empty(3), POINTS)
