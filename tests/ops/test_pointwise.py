import functools

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, value_and_vjp, wide
from loss_checks import BINARY_LOSSES, POINTWISE_LOSSES, check_pointwise, random_pair
from tables import kernels_only

import jax_norms

every_loss = pytest.mark.parametrize("name", POINTWISE_LOSSES)


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_matches_reference(name, reduction, dtype, implementation):
    check_pointwise(name, *random_pair(name, (37, 251), dtype), reduction, implementation)


@pytest.mark.parametrize(
    "shape",
    [(), (1,), *map(kernels_only, [(3,), (4095,), (4096,)]), (4097,), (1025, 4099)],
    ids=str,
)
def test_sizes(shape, implementation):
    p, t = random_pair("smooth_l1_loss", shape, jnp.bfloat16, np.float32)
    check_pointwise("smooth_l1_loss", p, t, "sum", implementation, beta=0.3)


@pytest.mark.parametrize("name", BINARY_LOSSES)
@pytest.mark.parametrize("target_dtype", [bool, np.int32, np.uint8])
def test_binary_targets_need_not_be_floating(name, target_dtype, implementation):
    p, t = random_pair(name, (50,), jnp.bfloat16)
    t = (t > 0.5).astype(target_dtype)
    loss = getattr(jax_norms, name)(p, t, implementation=implementation)
    assert_close(loss, reference.pointwise(name, wide(p), wide(t))[0].mean(), np.float32)


def each_loss(function, p, t, implementation, **options):
    p, t = np.float32(p), np.float32(t)
    function = functools.partial(
        function, reduction="none", implementation=implementation, **options
    )
    loss, (d_p, _) = value_and_vjp(function, (p, t), np.ones_like(p))
    return loss, d_p


def test_infinite_logits(implementation):
    inf = np.inf
    loss, gradient = each_loss(
        jax_norms.binary_cross_entropy_with_logits,
        [inf, -inf, inf, -inf, 0],
        [1, 0, 0, 1, 1],
        implementation,
    )
    assert_close(loss, [0, 0, inf, inf, np.log(2)])
    assert_close(gradient, [0, 0, 1, -1, -0.5])


def test_tiny_losses_keep_their_digits(implementation):
    loss, gradient = each_loss(
        jax_norms.binary_cross_entropy_with_logits, [20, -20], [1, 0], implementation
    )
    assert_close(loss, [np.log1p(np.exp(-20))] * 2)
    assert_close(gradient, reference.sigmoid(-20) * np.array([-1, 1]))
    assert_close(each_loss(jax_norms.binary_cross_entropy, [1e-9], [0], implementation)[0], [1e-9])


def test_saturated_probabilities_still_learn(implementation):
    loss, gradient = each_loss(
        jax_norms.binary_cross_entropy, [0, 1, 0, 1], [1, 0, 0, 1], implementation
    )
    assert_close(loss, -np.log(1e-7) * np.array([1, 1, 0, 0]))
    np.testing.assert_allclose(gradient, [-1e7, 1e7, 1, -1], rtol=1e-6)


def test_kinks_have_no_gradient(implementation):
    for function in (jax_norms.l1_loss, functools.partial(jax_norms.smooth_l1_loss, beta=0)):
        loss, gradient = each_loss(function, [2, 3], [2, 1], implementation)
        np.testing.assert_array_equal([loss, gradient], [[0, 2], [0, 1]])


@every_loss
def test_nan_is_kept(name, implementation):
    loss, gradient = each_loss(getattr(jax_norms, name), [np.nan, 0.5], [1, 1], implementation)
    np.testing.assert_array_equal(np.isnan([loss, gradient]), [[True, False]] * 2)


def test_float16_gradient_survives_until_the_loss_scale(implementation):
    p = np.full(2**20, 2**-10, np.float16)
    loss = functools.partial(
        jax_norms.mse_loss, targets=np.zeros_like(p), implementation=implementation
    )
    np.testing.assert_array_equal(value_and_vjp(loss, (p,), np.float32(2**19))[1][0], p)


@every_loss
def test_long_sums_of_mixed_dtypes(name, implementation):
    p, t = random_pair(name, (2**20 + 3,), jnp.bfloat16, np.float32)
    check_pointwise(name, p, t, "mean", implementation)


@every_loss
def test_float16_losses_do_not_overflow(name, implementation):
    p, t = {
        "mse_loss": ([300, -400], [0, 0]),
        "binary_cross_entropy": ([2**-15] * 8192, [1] * 8192),
        "binary_cross_entropy_with_logits": ([60000, -60000], [0, 1]),
    }.get(name, ([60000, -60000], [-60000, 60000]))
    check_pointwise(name, np.float16(p), np.float16(t), "sum", implementation)


@every_loss
def test_empty_mean_is_zero(name, implementation):
    empty = np.zeros((0, 3), np.float32)
    function = functools.partial(getattr(jax_norms, name), implementation=implementation)
    loss, gradients = value_and_vjp(function, (empty, empty), np.float32(1))
    assert loss == 0 and np.shape(gradients) == (2, *empty.shape)
