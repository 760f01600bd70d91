import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, normal, value_and_vjp, wide
from loss_checks import check_cross_entropy, check_random_cross_entropy, random_labels
from tables import kernels_only, quickly

import jax_norms

ONE = np.float32(1)
both_paths = pytest.mark.parametrize("reduction", ["sum", "none"])


def losses_and_gradient(logits, labels, implementation, reduction="sum", **options):
    function = functools.partial(
        jax_norms.cross_entropy, reduction=reduction, implementation=implementation, **options
    )
    logits = np.asarray(logits, np.float32)
    cotangent = np.ones(np.shape(labels), np.float32) if reduction == "none" else ONE
    loss, (gradient,) = value_and_vjp(lambda x: function(x, labels), (logits,), cotangent)
    return loss, gradient


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [kernels_only((3, 7, 96)), (19, 5003)], ids=str)
def test_matches_reference(shape, reduction, dtype, implementation):
    check_random_cross_entropy(shape, implementation, dtype, reduction=reduction)


@pytest.mark.parametrize("shape", [(5, 1), (5, 2), (5, 3), (40,)], ids=str)
@quickly
def test_extreme_shapes(shape, implementation):
    check_random_cross_entropy(shape, implementation)


@pytest.mark.parametrize("reduction", ["mean", kernels_only("sum"), "none"])
@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1},
        {"label_smoothing": 1.0},
        {"z_loss": 0.01},
        {"softcap": 5.0},
        {"label_smoothing": 0.2, "z_loss": 0.01, "softcap": 5.0},
    ],
    ids=lambda options: "+".join(options),
)
@quickly
def test_options_with_mask_and_weights(options, reduction, implementation):
    mask, weights = normal((23,), seed=1) > 0, np.abs(normal((23,), seed=2))
    check_random_cross_entropy(
        (23, 1001),
        implementation,
        np.float32,
        reduction=reduction,
        mask=mask,
        weights=weights,
        **options,
    )


@both_paths
@pytest.mark.parametrize("axis", [0, kernels_only(1), -2])
@quickly
def test_classes_on_any_axis(axis, reduction, implementation):
    check_random_cross_entropy((6, 19, 5, 8), implementation, axis=axis, reduction=reduction)


@pytest.mark.parametrize("label_dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
@quickly
def test_any_label_dtype(label_dtype, implementation):
    check_cross_entropy(normal((6, 100)), random_labels(6, 100).astype(label_dtype), implementation)


@quickly
def test_any_nonzero_mask_value_selects(implementation):
    mask = np.array([0, 0.5, -3, 1e-60, 0])
    check_cross_entropy(normal((5, 9)), random_labels(5, 9), implementation, mask=mask)


@quickly
def test_weights_and_denominator_have_gradients(implementation):
    logits, labels, weights = normal((7, 20)), random_labels(7, 20), np.abs(normal((7,)))
    mask = np.arange(7) != 2
    losses, gradient = reference.cross_entropy(wide(logits), labels, mask)

    def loss(logits, weights, denominator):
        options = {"mask": mask, "weights": weights, "denominator": denominator}
        return jax_norms.cross_entropy(logits, labels, implementation=implementation, **options)

    value, (d_logits, d_weights, d_denominator) = value_and_vjp(
        loss, (logits, weights, np.float32(50)), np.float32(3)
    )
    assert_close(value, losses @ weights / 50)
    assert_close(d_logits, 3 * gradient * weights[:, None] / 50)
    assert_close(d_weights, 3 * losses / 50)
    assert_close(d_denominator, -3 * losses @ weights / 50**2)

    value, (_, d_weights, _) = value_and_vjp(loss, (logits, weights, None), ONE)
    assert_close(d_weights, mask * (losses - value) / weights[mask].sum(), magnitude=1)


def test_float16_gradient_survives_until_the_loss_scale(implementation):
    logits, labels = normal((4, 64), np.float16), random_labels(4, 64)
    loss = functools.partial(
        jax_norms.cross_entropy, labels=labels, denominator=2**24, implementation=implementation
    )
    _, (gradient,) = value_and_vjp(loss, (logits,), np.float32(2**24))
    assert_close(gradient, reference.cross_entropy(wide(logits), labels)[1], np.float16)


@both_paths
@pytest.mark.parametrize("label_smoothing", [0.0, 0.5])
def test_large_common_offset(label_smoothing, reduction, implementation):
    loss, gradient = losses_and_gradient(
        [[1e8, 1e8]], [0], implementation, reduction, label_smoothing=label_smoothing
    )
    assert_close(loss.sum(), np.log(2))
    assert_close(gradient, (1 - label_smoothing) * np.array([[-0.5, 0.5]]))


@both_paths
def test_full_smoothing_keeps_the_digits_of_the_label_gradient(reduction, implementation):
    logits, labels = normal((2, 50000)), np.array([7, 49999])
    _, gradient = losses_and_gradient(logits, labels, implementation, reduction, label_smoothing=1)
    assert_close(gradient, reference.cross_entropy(wide(logits), labels, label_smoothing=1)[1])


@both_paths
@pytest.mark.parametrize("exclusion", [{"mask": [1, 0, 1]}, {"ignore_index": -100}], ids=str)
@quickly
def test_junk_in_an_excluded_row(exclusion, reduction, implementation):
    logits, labels = normal((3, 11)), np.array([1, -100, 10])
    logits[1] = np.nan
    loss, gradient = losses_and_gradient(
        logits, labels, implementation, reduction, weights=[1, np.nan, 1], **exclusion
    )
    losses, expected = reference.cross_entropy(wide(logits), labels, labels >= 0)
    assert_close(loss, losses if reduction == "none" else losses.sum())
    assert_close(gradient, expected)
    assert not gradient[1].any()


@pytest.mark.parametrize(
    "options", [{"mask": [0, 0]}, {"weights": [0.0, 0.0]}, {"denominator": 0}], ids=str
)
@quickly
def test_zero_divisor(options, implementation):
    loss, gradient = losses_and_gradient(
        [[1, 2], [np.nan, 0]], [0, 1], implementation, "mean", **options
    )
    assert loss == 0 and not gradient.any()


@both_paths
@pytest.mark.parametrize("x64", [False, True])
@quickly
def test_bad_labels_spoil_their_rows_alone(x64, reduction, implementation):
    with jax.enable_x64(x64):
        labels = np.array([3, 1, -1, 2**32, 2])
        labels = jnp.asarray(labels) if x64 else labels
        loss, gradient = losses_and_gradient(normal((5, 3)), labels, implementation, reduction)
    bad = np.array([True, False, True, True, False])
    np.testing.assert_array_equal(np.isnan(loss), bad if reduction == "none" else True)
    np.testing.assert_array_equal(np.isnan(gradient), np.tile(bad[:, None], 3))


def test_an_unsigned_label_never_equals_a_negative_ignore_index(implementation):
    logits, labels = np.zeros((1, 256)), jnp.array([156], jnp.uint8)
    loss, _ = losses_and_gradient(logits, labels, implementation, ignore_index=-100)
    assert_close(loss, np.log(256))


def test_rows_that_are_not_finite(implementation):
    inf, nan = np.inf, np.nan
    logits = [[nan, 0], [0, nan], [inf, 0], [0, inf], [-inf, -inf], [-inf, 0], [0, -inf]]
    loss, gradient = losses_and_gradient(logits, [0] * 7, implementation, "none")
    np.testing.assert_array_equal(loss, [nan] * 5 + [inf, 0])
    np.testing.assert_array_equal(gradient, [[nan, nan]] * 5 + [[-1, 1], [0, 0]])


def test_softcap_tames_infinite_logits(implementation):
    logits = np.float32([[np.inf, -np.inf, 1]])
    check_cross_entropy(logits, np.array([1]), implementation, softcap=3.0, label_smoothing=0.1)


@pytest.mark.filterwarnings("ignore:overflow encountered in")  # In the reference's cosh.
@pytest.mark.parametrize("softcap", [1e-50, 1e-38, 1e38, 1e300])
def test_softcap_at_the_ends_of_the_range(softcap, implementation):
    logits = np.float32([[0, 1, -3, 20]])
    check_cross_entropy(logits, np.array([1]), implementation, softcap=softcap)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_batch(reduction, implementation):
    loss, gradient = losses_and_gradient(np.zeros((0, 8)), [], implementation, reduction)
    assert loss.shape == ((0,) if reduction == "none" else ()) and not loss.any()
    assert gradient.shape == (0, 8)


@pytest.mark.parametrize("count", [None, 4, np.int64(2), "array"], ids=repr)
@quickly
def test_masked_cross_entropy(count, implementation):
    logits, labels, mask = normal((2, 3, 50)), random_labels((2, 3), 50), np.tri(2, 3, dtype=int)
    count = jnp.asarray(100) if count == "array" else count
    loss, (gradient,) = value_and_vjp(
        lambda x: jax_norms.masked_cross_entropy(
            x, labels, mask, count, implementation=implementation
        ),
        (logits,),
        ONE,
    )
    losses, expected = reference.cross_entropy(wide(logits), labels, mask != 0)
    divisor = 3 if count is None else int(count)
    assert_close(loss, losses.sum() / divisor, np.float32)
    assert_close(gradient, expected / divisor, np.float32)


@both_paths
@quickly
def test_every_option_with_classes_on_a_middle_axis(reduction, dtype, implementation):
    options = {"label_smoothing": 0.2, "z_loss": 0.01, "softcap": 5.0, "mask": normal((3, 20)) > 0}
    check_random_cross_entropy(
        (3, 21, 20), implementation, dtype, axis=1, reduction=reduction, **options
    )


def test_junk_with_classes_on_a_middle_axis(implementation):
    logits, labels = np.zeros((1, 3, 4)), [[0, -100, 3, 2]]
    logits[0, :, 1] = np.nan
    loss, gradient = losses_and_gradient(
        logits, labels, implementation, "none", axis=1, ignore_index=-100
    )
    assert_close(loss, [[np.log(3), 0, np.nan, np.log(3)]])
    assert_close(gradient[0].T, np.array([[-2, 1, 1], [0] * 3, [np.nan] * 3, [1, 1, -2]]) / 3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("shape", "axis"), [((9, 301), -1), ((9, 12), -1), ((3, 12, 16), 1)])
def test_padding_counts_nowhere(shape, axis, reduction, implementation):
    logits, classes = normal(shape, deviation=3), shape[axis] * 3 // 4
    np.moveaxis(logits, axis, -1)[..., classes:] = np.nan
    labels = random_labels(tuple(np.delete(shape, axis)), classes)
    options = {"num_classes": classes, "temperature": 0.7, "label_smoothing": 0.1}
    check_cross_entropy(logits, labels, implementation, reduction, axis=axis, **options)


def test_a_label_in_the_padding_is_out_of_range(implementation):
    options = {"num_classes": 2, "reduction": "none", "implementation": implementation}
    losses = jax_norms.cross_entropy(np.zeros((2, 4), np.float32), [1, 2], **options)
    assert_close(losses, [np.log(2), np.nan])
