import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from norm_checks import check_group_norm
from tables import kernels_only, quickly

import jax_norms

both_layouts = pytest.mark.parametrize("channel_axis", [1, -1])


def images(batch, channels, size, channel_axis, dtype=jnp.bfloat16, mean=0.5):
    shape = (batch, channels, *size) if channel_axis == 1 else (batch, *size, channels)
    return normal(shape, dtype, mean=mean)


@both_layouts
@pytest.mark.parametrize(("channels", "size"), [kernels_only(48, (8, 8)), (15, (7, 7))], ids=str)
def test_matches_reference(channels, size, channel_axis, dtype, implementation):
    check_group_norm(
        images(3, channels, size, channel_axis, dtype), 3, implementation, channel_axis
    )


@both_layouts
@pytest.mark.parametrize(("groups", "activation"), [(1, "silu"), (4, "relu"), (None, "silu")])
@quickly
def test_groups_and_activations(groups, activation, channel_axis, implementation):
    x = images(2, 20, (14, 14), channel_axis)
    check_group_norm(x, groups, implementation, channel_axis, activation=activation)


@both_layouts
@quickly
def test_result_dtype(channel_axis, implementation):
    x = images(2, 16, (24,), channel_axis)
    check_group_norm(x, 4, implementation, channel_axis, dtype=np.float32)


@pytest.mark.parametrize(
    ("shape", "channel_axis", "groups"),
    [
        ((5, 12), 1, 3),
        ((2, 5, 12, 7), 2, 3),
        ((2, 3, 70000), -1, 7),
        ((1, 9, 1), -1, 1),
    ],
    ids=str,
)
def test_extreme_shapes(shape, channel_axis, groups, implementation):
    check_group_norm(normal(shape), groups, implementation, channel_axis)


@both_layouts
def test_a_large_mean_costs_no_digits(channel_axis, implementation):
    x = images(2, 8, (100,), channel_axis, np.float32, mean=30000)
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
