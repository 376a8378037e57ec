import numpy as np
import pytest

from sequince import ArgumentError, Samples, export
from sequince.plots.figures import chosen_columns
from sequince.results import SavedResult
from sequince.statistics.names import element_names, variables

NAMES = ["mu", *element_names("L", (2, 3)), *element_names("one", (1,)), "b[2019]", "b[2020]"]
VALUES = np.arange(40.0).reshape(4, 10)


def test_shuffled_elements_regroup_into_their_shapes():
    rng = np.random.default_rng(0)
    for _ in range(50):
        shapes = {name: tuple(rng.integers(1, 12, rng.integers(3))) for name in ["a", "b[0]c", "d"]}
        names = [each for name, shape in shapes.items() for each in element_names(name, shape)]
        names = rng.permutation(names)
        found = variables(names.tolist())
        assert {name: columns.shape for name, columns in found.items()} == shapes
        for name, columns in found.items():
            assert np.ravel(names[columns]).tolist() == element_names(name, shapes[name])


@pytest.mark.parametrize(
    "names",
    [["a[1]", "a[2]"], ["a", "a[0]"], ["a[0]", "a[0,1]"], ["a[0]", "a[00]"], ["a[99999999999]"]],
)
def test_elements_that_fill_no_array_stay_as_they_are(names):
    assert list(variables(names)) == names


def test_a_result_gives_arrays_and_their_elements():
    result = SavedResult(Samples(VALUES, NAMES), ())
    np.testing.assert_array_equal(result["L"], VALUES[:, 1:7].reshape(4, 2, 3))
    np.testing.assert_array_equal(result["L[1,2]"], result["L"][:, 1, 2])
    assert result["one"].shape == (4, 1)
    assert [name in result for name in ("L", "L[0,0]", "b")] == [True, True, False]
    with pytest.raises(ArgumentError, match="'mu', 'L', 'one', 'b"):
        result["b"]
    assert chosen_columns(NAMES, ["one", "L", 0]) == [7, 1, 2, 3, 4, 5, 6, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_arviz_gets_arrays(order):
    pytest.importorskip("arviz")
    chains = Samples(VALUES.reshape(2, 2, 10)[..., ::order], NAMES[::order])
    posterior = export.to_arviz(chains).posterior
    assert set(posterior.data_vars) == {"mu", "L", "one", "b[2019]", "b[2020]"}
    np.testing.assert_array_equal(posterior["L"][0, 1], VALUES[2, 1:7].reshape(2, 3))
