import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, normal, value_and_vjp, wide
from norm_checks import check_affine_norm, check_norm, check_random_norm, norm_parameters
from tables import kernels_only, quickly

import jax_norms

both_norms = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
# The two share the code that lays out their axes and parameters.
both_kernels = pytest.mark.parametrize("name", ["layer_norm", kernels_only("rms_norm")])


@both_norms
@pytest.mark.parametrize("shape", [kernels_only((3, 7, 96)), (64, 771)], ids=str)
def test_matches_reference(name, shape, dtype, implementation):
    check_random_norm(name, shape, implementation, dtype)


@both_norms
@quickly
def test_a_lone_vector(name, implementation):
    check_random_norm(name, (40,), implementation)


@both_norms
@pytest.mark.parametrize(("has_scale", "has_bias"), [(False, False), (True, False), (False, True)])
@quickly
def test_parameters_are_optional_and_the_offset_needs_a_scale(
    name, has_scale, has_bias, implementation
):
    scale, bias = norm_parameters((72,), np.float32)
    scale, bias = scale if has_scale else None, bias if has_bias else None
    check_norm(name, normal((9, 72)), scale, bias, implementation, scale_offset=1.0, epsilon=0.1)


@both_norms
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("width", [kernels_only(128), 1031])
def test_activation(name, activation, width, implementation):
    check_random_norm(name, (37, width), implementation, activation=activation, scale_offset=0.5)


@pytest.mark.parametrize(
    ("x_dtype", "parameter_dtype", "result_dtype"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float16", "bfloat16"),
        ("float16", "float32", "bfloat16"),
        ("float32", "float32", "float16"),
    ],
)
def test_mixed_dtypes(x_dtype, parameter_dtype, result_dtype, implementation):
    x = normal((21, 333), jnp.dtype(x_dtype))
    parameters = norm_parameters((333,), x.dtype, jnp.dtype(parameter_dtype))
    check_norm("layer_norm", x, *parameters, implementation, dtype=jnp.dtype(result_dtype))


@pytest.mark.parametrize(
    ("x_dtype", "result_dtype"), [("float64", "float32"), ("float32", "float64")]
)
def test_float64_on_one_side(x_dtype, result_dtype, implementation):
    with jax.enable_x64(True):
        x = normal((5, 33), x_dtype)
        check_norm("rms_norm", x, None, None, implementation, dtype=np.dtype(result_dtype))


@both_kernels
@pytest.mark.parametrize(
    ("scale_shape", "bias_shape"),
    [
        ((3, 1, 40), (3, 1, 40)),
        ((3, 1, 40), (40,)),
        ((1, 11, 40), (3, 1, 1)),
        ((3, 11, 40), (1, 1, 1)),
    ],
    ids=str,
)
@quickly
def test_parameters_that_broadcast(name, scale_shape, bias_shape, implementation):
    scale, bias = normal(scale_shape, seed=1), normal(bias_shape, seed=2)
    check_norm(name, normal((3, 11, 40)), scale, bias, implementation, activation="silu")


@both_kernels
@pytest.mark.parametrize("axis", [0, 1, (1, 2), (-1, -2), (0, 2), (3, 1), (0, 1, 2, 3)], ids=str)
@quickly
def test_any_axes(name, axis, implementation):
    check_random_norm(name, (3, 10, 5, 12), implementation, np.float32, axis)


@pytest.mark.parametrize("width", [100, 4099])
def test_a_large_mean_costs_no_digits(width, implementation):
    x = normal((3, width), mean=30000)
    check_norm("layer_norm", x, *norm_parameters((width,), x.dtype), implementation)


def test_relu_has_no_gradient_at_zero(implementation):
    norm = functools.partial(jax_norms.rms_norm, activation="relu", implementation=implementation)
    x = np.zeros((2, 8), np.float32)
    y, (d_x,) = value_and_vjp(norm, (x,), np.ones_like(x))
    assert not y.any() and not d_x.any()


def test_takes_lists_and_numpy_scalars(implementation):
    y = jax_norms.rms_norm(
        [[3.0, 4.0]],
        [2, 2],
        axis=np.int64(1),
        epsilon=np.float32(1e-9),
        implementation=implementation,
    )
    assert_close(y, np.array([[6, 8]]) / np.sqrt(12.5), np.float32)


@both_norms
@pytest.mark.parametrize("shape", [kernels_only((3, 40, 72)), (2, 131, 37)], ids=str)
def test_middle_axis(name, shape, dtype, implementation):
    check_random_norm(name, shape, implementation, dtype, axis=1, scale_offset=1.0)


def test_middle_axis_with_adaptive_parameters_and_a_large_mean(implementation):
    x = normal((3, 50, 16), mean=30000)
    check_norm("layer_norm", x, *norm_parameters((3, 50, 1), x.dtype), implementation, axis=1)


@pytest.mark.parametrize("shape", [(2, 1, 9), (2, 513, 40), (2, 24, 5, 8), (1, 70000, 3)], ids=str)
def test_channel_norm(shape, implementation):
    x = normal(shape)
    check_affine_norm(
        functools.partial(jax_norms.channel_norm, activation="relu", implementation=implementation),
        (x, *norm_parameters(shape[1:2], x.dtype)),
        reference.Normalized(wide(x), (1,)),
        [(1, shape[1], *[1] * (x.ndim - 2))] * 2,
        activation="relu",
    )
