import functools

import numpy as np
import pytest
import reference
from checks import assert_close, normal, value_and_vjp, wide

import jax_norms


def check_sparsemax(x, implementation, axis=-1, where=None):
    d_y = normal(x.shape, x.dtype, 9)
    function = functools.partial(
        jax_norms.sparsemax, axis=axis, where=where, implementation=implementation
    )
    y, (d_x,) = value_and_vjp(function, (x,), d_y)
    masked = wide(x) if where is None else np.where(where, wide(x), -np.inf)
    expected = reference.sparsemax(np.moveaxis(masked, axis, -1), np.moveaxis(wide(d_y), axis, -1))
    assert_close(y, np.moveaxis(expected[0], -1, axis), x.dtype, magnitude=1)
    # An entry within rounding of the threshold may fall on either side, and shifts its row's mean.
    same_support = ((np.moveaxis(y, axis, -1) > 0) == (expected[0] > 0)).all(-1)
    assert same_support.mean() > 0.9
    assert_close(np.moveaxis(d_x, axis, -1)[same_support], expected[1][same_support], x.dtype, 4)


@pytest.mark.parametrize("deviation", [0.01, 1])
@pytest.mark.parametrize("shape", [(3, 17, 96), (40, 2051)], ids=str)
def test_matches_reference(shape, deviation, dtype, implementation):
    check_sparsemax(normal(shape, dtype, deviation=deviation), implementation)


@pytest.mark.parametrize(
    "shape", [(5, 1), (5, 2), (5, 3), (40,), (65537, 8), (3, 32768), (2, 1500007)], ids=str
)
def test_extreme_shapes(shape, implementation):
    check_sparsemax(normal(shape), implementation)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_axis_with_where(axis, implementation):
    check_sparsemax(normal((20, 30, 7)), implementation, axis, normal((20, 30, 1), seed=1) > -0.5)


@pytest.mark.parametrize(
    "row",
    [[2e8, 3e8], [1.5] * 1000, -(0.5 ** np.arange(20)), -(1.5 ** np.arange(-40, 60))],
    ids=["large", "equal", "geometric", "long geometric"],
)
def test_hard_rows(row, implementation):
    x = np.float32([row])
    y = jax_norms.sparsemax(x, implementation=implementation)
    assert_close(y, reference.sparsemax(wide(x), wide(x))[0])


def test_rows_that_are_not_finite(implementation):
    inf, nan = np.inf, np.nan
    x = np.float32([[0, nan, 5], [0, inf, 5], [-inf] * 3, [-inf, 1, 1], [nan, 2, 0], [1, 2, 3]])
    where = np.array([[1] * 3] * 4 + [[0, 1, 1], [0] * 3], bool)
    function = functools.partial(jax_norms.sparsemax, where=where, implementation=implementation)
    y, (d_x,) = value_and_vjp(function, (x,), np.float32([[1, 2, 4]] * 6))
    np.testing.assert_array_equal(y, [[nan] * 3] * 2 + [[0] * 3, [0, 0.5, 0.5], [0, 1, 0], [0] * 3])
    np.testing.assert_array_equal(d_x, [[nan] * 3] * 2 + [[0] * 3, [0, -1, 1], [0] * 3, [0] * 3])


def test_empty_batch(implementation):
    assert jax_norms.sparsemax(np.zeros((0, 8)), implementation=implementation).shape == (0, 8)
