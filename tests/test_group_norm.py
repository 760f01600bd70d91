import functools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal, value_and_vjp
from norm_checks import check_group_norm

import jax_norms

both_layouts = pytest.mark.parametrize("channel_axis", [1, -1])


def images(batch, channels, size, channel_axis, dtype=jnp.bfloat16, mean=0.5):
    shape = (batch, channels, *size) if channel_axis == 1 else (batch, *size, channels)
    return normal(shape, dtype, mean=mean)


@both_layouts
@pytest.mark.parametrize(("channels", "size"), [(48, (8, 8)), (15, (7, 7))], ids=str)
def test_matches_reference(channels, size, channel_axis, dtype, implementation):
    check_group_norm(
        images(3, channels, size, channel_axis, dtype), 3, implementation, channel_axis
    )


@both_layouts
@pytest.mark.parametrize(("groups", "activation"), [(1, "silu"), (4, "relu"), (None, "silu")])
def test_groups_and_activations(groups, activation, channel_axis, implementation):
    x = images(2, 20, (14, 14), channel_axis)
    check_group_norm(x, groups, implementation, channel_axis, activation=activation)


@both_layouts
def test_result_dtype(channel_axis, implementation):
    x = images(2, 16, (24,), channel_axis)
    check_group_norm(x, 4, implementation, channel_axis, dtype=np.float32)


@pytest.mark.parametrize(
    ("shape", "channel_axis", "groups"),
    [
        ((5, 12), 1, 3),
        ((2, 5, 12, 7), 2, 3),
        ((70000, 3, 4), -1, 2),
        ((2, 3, 70000), -1, 7),
        ((2, 70000, 5), 1, None),
        ((1, 9, 1), -1, 1),
    ],
    ids=str,
)
def test_extreme_shapes(shape, channel_axis, groups, implementation):
    check_group_norm(normal(shape), groups, implementation, channel_axis)


@both_layouts
@pytest.mark.parametrize("size", [(100,), (70001,)], ids=str)
def test_a_large_mean_costs_no_digits(size, channel_axis, implementation):
    x = images(2, 8, size, channel_axis, np.float32, mean=30000)
    check_group_norm(x, 2, implementation, channel_axis)


def test_an_outlier_in_front_costs_no_digits(implementation):
    x = normal((1, 5000, 8))
    x[0, 0] = 1e4
    check_group_norm(x, None, implementation)


def test_long_sums(implementation):
    x = np.random.default_rng(0).random((1, 8, 2**22), np.float32)
    y = jax_norms.group_norm(x, num_groups=1, channel_axis=1, implementation=implementation)
    expected = (x - x.mean(dtype=np.float64)) / np.sqrt(x.var(dtype=np.float64) + 1e-5)
    assert np.abs(y - expected).max() < 1e-4


@both_layouts
def test_nan_stays_in_its_group(channel_axis, implementation):
    x = normal((2, 6, 6))
    x[1, 0, 0] = np.nan
    norm = functools.partial(jax_norms.group_norm, num_groups=3, channel_axis=channel_axis)
    y, (d_x,) = value_and_vjp(
        functools.partial(norm, implementation=implementation), (x,), np.ones_like(x)
    )
    expected = np.zeros(x.shape, bool)
    np.moveaxis(expected, channel_axis, 1)[1, :2] = True
    np.testing.assert_array_equal(np.isnan([y, d_x]), [expected] * 2)


def test_empty_batch(implementation):
    norm = functools.partial(jax_norms.group_norm, num_groups=2, implementation=implementation)
    x = np.zeros((0, 3, 8), np.float32)
    y, (_, d_scale) = value_and_vjp(norm, (x, np.ones(8, np.float32)), x)
    assert y.shape == x.shape
    np.testing.assert_array_equal(d_scale, np.zeros(8))
