import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_trees_close, normal, value_and_vjp, wide
from norm_checks import check_batch_norm, check_inference, norm_parameters
from tables import kernels_only, quickly

import jax_norms

both_layouts = pytest.mark.parametrize("channel_axis", [1, -1])


@pytest.mark.parametrize(
    ("shape", "activation", "channel_axis"),
    [
        ((4, 24, 5, 16), "relu", 1),
        kernels_only((4, 24, 5, 16), "relu", -1),
        kernels_only((5, 7, 9), None, 1),
        ((5, 7, 9), None, -1),
    ],
    ids=str,
)
def test_training(shape, activation, channel_axis, dtype, implementation):
    check_batch_norm(
        normal(shape, dtype, mean=1), implementation, channel_axis, activation=activation
    )


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [((70000, 3), 1), ((9, 70000), 1), ((6, 50), 0)],
    ids=str,
)
def test_training_on_extreme_shapes(shape, channel_axis, implementation):
    check_batch_norm(normal(shape), implementation, channel_axis, activation="silu")


@both_layouts
def test_statistics_and_their_gradients(channel_axis, implementation):
    x = normal((5, 8, 8), jnp.bfloat16, mean=2)
    d_mean, d_var = normal((8,), seed=1), normal((8,), seed=2)
    options = {"channel_axis": channel_axis, "implementation": implementation}
    (mean, var), (d_x,) = value_and_vjp(
        lambda x: jax_norms.batch_norm_training(x, **options)[1:], (x,), (d_mean, d_var)
    )
    last = np.moveaxis(wide(x), channel_axis, -1)
    assert_close(mean, last.mean((0, 1)), np.float32)
    assert_close(var, last.var((0, 1)), np.float32)
    expected = (d_mean + 2 * d_var * (last - last.mean((0, 1)))) / 40
    assert_close(d_x, np.moveaxis(expected, -1, channel_axis), x.dtype)


@quickly
def test_axis_name_spans_a_vmap(implementation):
    x, parameters = normal((3, 5, 7, 8), mean=100), norm_parameters((8,), np.float32)
    norm = functools.partial(jax_norms.batch_norm_training, activation="silu")

    def mapped(x, *parameters):
        part = functools.partial(norm, axis_name="batch", implementation=implementation)
        return jax.vmap(part, (0, None, None), (0, None, None), axis_name="batch")(x, *parameters)

    cotangents = normal(x.shape, seed=1), normal((8,), seed=3), normal((8,), seed=4)
    expected = value_and_vjp(
        functools.partial(norm, implementation="xla"), (x, *parameters), cotangents
    )
    assert_trees_close(value_and_vjp(mapped, (x, *parameters), cotangents), expected)


@quickly
def test_statistics_of_a_shared_batch_are_not_mapped(implementation):
    x, scales = normal((5, 8), mean=1), normal((3, 8), seed=1)
    norm = functools.partial(jax_norms.batch_norm_training, x, implementation=implementation)
    y, mean, var = jax.vmap(norm, out_axes=(0, None, None))(scales)
    normalized = (wide(x) - wide(x).mean(0)) / np.sqrt(wide(x).var(0) + 1e-5)
    assert_close(y, normalized * scales[:, None], np.float32)
    assert_close(mean, wide(x).mean(0), np.float32)
    assert_close(var, wide(x).var(0), np.float32)


def test_training_on_an_empty_batch(implementation):
    x, zeros = np.zeros((0, 8), np.float32), np.zeros(8, np.float32)
    norm = functools.partial(jax_norms.batch_norm_training, implementation=implementation)
    results, gradients = value_and_vjp(norm, (x, zeros + 1, zeros), (x, zeros + 1, zeros + 1))
    assert_trees_close((results, gradients), ((x, zeros, zeros),) * 2)


@both_layouts
@pytest.mark.parametrize("shape", [kernels_only((4, 24, 5, 16)), (5, 7, 9)], ids=str)
def test_inference(shape, channel_axis, dtype, implementation):
    given = ("scale", "bias", "mean", "var")
    check_inference(normal(shape, dtype), given, channel_axis, implementation, "silu")


@pytest.mark.parametrize("given", [(), ("scale",), ("bias",), ("mean",), ("var",)], ids=str)
@quickly
def test_inference_vectors_are_each_optional(given, implementation):
    check_inference(normal((6, 10, 8)), given, 1, implementation, "relu")


@both_layouts
def test_a_large_mean_costs_inference_no_digits(channel_axis, implementation):
    statistics = normal((40,), mean=30000), np.full(40, 1.5, np.float32)
    x = normal((300, 40, 40), mean=30000)
    check_batch_norm(x, implementation, channel_axis, statistics=statistics)


@pytest.mark.parametrize("shape", [(4, 8), kernels_only((4096, 128))], ids=str)
def test_the_gradient_of_inference_does_not_depend_on_x(shape, implementation):
    x, d_y = normal(shape), normal(shape, seed=1)
    x[0, :2] = np.inf, np.nan
    norm = functools.partial(
        jax_norms.batch_norm_inference, mean=None, var=None, implementation=implementation
    )
    assert_close(value_and_vjp(norm, (x,), d_y)[1][0], wide(d_y) / np.sqrt(1 + 1e-5))
