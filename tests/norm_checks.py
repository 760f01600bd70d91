"""Compares a norm, and its gradients, with the reference."""

import functools

import jax.numpy as jnp
import numpy as np
import reference
from checks import assert_close, normal, value_and_vjp, wide

import jax_norms


def check_affine_norm(function, arguments, normalized, parameter_shapes, dtype=None, **affine):
    """Checks `function(x, scale, bias)`, given the reference's view of `x` and the parameters."""
    x, *parameters = arguments
    scale, bias = (
        None if p is None else wide(p).reshape(shape)
        for p, shape in zip(parameters, parameter_shapes, strict=True)
    )
    expected = reference.Affine(normalized.values, scale, bias, **affine)
    d_y = normal(expected.y.shape, dtype or x.dtype, seed=9)
    if affine.get("activation") == "relu":  # Rounding may put a value on either side of the kink.
        d_y[np.abs(expected.before_activation) < 1e-4] = 0

    y, (d_x, *d_parameters) = value_and_vjp(function, arguments, d_y.reshape(x.shape))
    terms = np.abs(expected.before_activation).max() + np.abs(expected.factor).max()
    assert_close(y, expected.y.reshape(x.shape), dtype or x.dtype, terms)
    g, *expected_parameters = expected.gradients(wide(d_y))
    terms = np.abs(wide(d_y) * expected.factor / normalized.deviation).max()
    assert_close(d_x, normalized.gradient(g).reshape(x.shape), x.dtype, terms)
    for got, want, parameter in zip(d_parameters, expected_parameters, parameters, strict=True):
        if parameter is None:
            assert got is None
        else:
            terms = max(np.abs(want).max(), 4 * np.sqrt(x.size / parameter.size))
            assert_close(got, want.reshape(parameter.shape), parameter.dtype, terms)


def norm_parameters(shape, x_dtype, dtype=None):
    dtype = dtype or (np.float64 if x_dtype == np.float64 else np.float32)
    return normal(shape, dtype, 1, 1, 0.5), normal(shape, dtype, 2)


def check_norm(name, x, scale, bias, implementation, axis=-1, epsilon=1e-5, **options):
    """Checks layer_norm or rms_norm."""
    axes = tuple(sorted(a % x.ndim for a in np.atleast_1d(axis).tolist()))
    plain = [size if a in axes else 1 for a, size in enumerate(x.shape)]
    function = functools.partial(
        getattr(jax_norms, name),
        axis=axis,
        epsilon=epsilon,
        implementation=implementation,
        **options,
    )
    check_affine_norm(
        function,
        (x, scale, bias),
        reference.Normalized(wide(x), axes, epsilon, centered=name == "layer_norm"),
        [p.shape if np.ndim(p) == x.ndim else plain for p in (scale, bias)],
        **options,
    )


def check_random_norm(name, shape, implementation, x_dtype=jnp.bfloat16, axis=-1, **options):
    x = normal(shape, x_dtype, mean=0.5, deviation=2)
    reduced = tuple(shape[a] for a in sorted(a % len(shape) for a in np.atleast_1d(axis)))
    check_norm(name, x, *norm_parameters(reduced, x.dtype), implementation, axis, **options)


def check_group_norm(x, groups, implementation, channel_axis=-1, **options):
    """Checks group_norm, or instance_norm if `groups` is None."""
    axis = channel_axis % x.ndim
    channels = x.shape[axis]
    split = (groups or channels, channels // (groups or channels))
    sets = wide(x).reshape(*x.shape[:axis], *split, *x.shape[axis + 1 :])
    normalized = reference.Normalized(sets, tuple(a for a in range(1, sets.ndim) if a != axis))
    norm = (
        functools.partial(jax_norms.group_norm, num_groups=groups)
        if groups
        else jax_norms.instance_norm
    )
    check_affine_norm(
        functools.partial(
            norm, channel_axis=channel_axis, implementation=implementation, **options
        ),
        (x, *norm_parameters((channels,), x.dtype)),
        normalized,
        [(*[1] * axis, *split, *[1] * (x.ndim - axis - 1))] * 2,
        **options,
    )


def check_batch_norm(x, implementation, channel_axis=-1, **options):
    """Checks the first result of batch_norm_training."""
    axis = channel_axis % x.ndim
    options_of_norm = {"channel_axis": channel_axis, "implementation": implementation, **options}
    check_affine_norm(
        lambda *arguments: jax_norms.batch_norm_training(*arguments, **options_of_norm)[0],
        (x, *norm_parameters((x.shape[axis],), x.dtype)),
        reference.Normalized(wide(x), tuple(a for a in range(x.ndim) if a != axis)),
        [[size if a == axis else 1 for a, size in enumerate(x.shape)]] * 2,
        **options,
    )


def check_inference(x, given, channel_axis, implementation, activation=None):
    """`given` names the vectors that are not None."""
    channels, compute = x.shape[channel_axis], np.float64 if x.dtype == np.float64 else np.float32
    vectors = {name: normal((channels,), compute, seed) for seed, name in enumerate(given)}
    if "var" in vectors:
        vectors["var"] = vectors["var"] ** 2 + 0.5
    d_y = normal(x.shape, x.dtype, 9)
    options = {
        "channel_axis": channel_axis,
        "activation": activation,
        "implementation": implementation,
    }
    y, (d_x, gradients) = value_and_vjp(
        lambda x, vectors: jax_norms.batch_norm_inference(
            x, **({"mean": None, "var": None} | vectors), **options
        ),
        (x, vectors),
        d_y,
    )

    def as_rows(array):
        return np.moveaxis(wide(array), channel_axis, -1).reshape(-1, channels)

    defaults = {"scale": 1.0, "bias": 0.0, "mean": 0.0, "var": 1.0}
    scale, bias, mean, var = (
        np.broadcast_to(wide(v), (1, channels)) for v in (defaults | vectors).values()
    )
    rstd = 1 / np.sqrt(var + 1e-5)
    affine = reference.Affine((as_rows(x) - mean) * rstd, scale, bias, activation=activation)
    g, d_scale, d_bias = affine.gradients(as_rows(d_y))
    assert y.dtype == d_x.dtype == x.dtype
    assert_close(as_rows(y).astype(x.dtype), affine.y)
    assert_close(as_rows(d_x).astype(x.dtype), g * rstd)
    d_var = -0.5 * (g * affine.normalized * rstd**2).sum(0)
    expected = {"scale": d_scale[0], "bias": d_bias[0], "mean": -(g * rstd).sum(0), "var": d_var}
    for name in given:
        assert_close(gradients[name], expected[name], compute)
