"""Weights of 0, and masks and weights that broadcast, in every kind of cross-entropy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, assert_each_close, normal, value_and_vjp, wide
from jax.sharding import PartitionSpec as P
from meshes import either_mode, make_mesh, run_on
from tables import kernels_only

import jax_norms

pytestmark = pytest.mark.usefixtures("quick_compiles")


def on_a_middle_axis(logits, labels, **options):
    return jax_norms.cross_entropy(logits.swapaxes(1, 2), labels, axis=1, **options)


def through_an_output_layer(logits, labels, **options):
    identity = np.eye(logits.shape[-1], dtype=np.float32)
    return jax_norms.linear_cross_entropy(
        logits, identity, labels, chunk_size=3, precision="highest", **options
    )


# Each with a number of classes that takes another kernel.
every_loss = pytest.mark.parametrize(
    ("loss", "classes"),
    [
        (jax_norms.cross_entropy, 5),
        kernels_only(jax_norms.cross_entropy, 1000),
        (on_a_middle_axis, 5),
        (on_a_middle_axis, 300),
        (through_an_output_layer, 300),
    ],
)
WEIGHTS = np.float32([[1, 0, 0, 0], [0, 0, 2, 0]])


def with_junk(classes, dtype=np.float32):
    """Logits and labels in which all but one of the weightless rows have no loss."""
    logits, labels = normal((2, 4, classes), dtype), np.int32([[1, -100, 2, 0], [3, 4, 0, 1]])
    logits[0, 2, 1], logits[0, 3, 4], logits[1, 0], logits[1, 1, 4] = (
        np.nan,
        np.inf,
        -np.inf,
        -np.inf,
    )
    has_loss = WEIGHTS != 0
    has_loss[1, 3] = True
    return logits, labels, *reference.cross_entropy(wide(logits), labels, has_loss)


def test_weights_as_a_mask(implementation):
    options = {"weights": [1.0, 0.0], "implementation": implementation}
    assert_close(jax_norms.cross_entropy(np.zeros((2, 3), "f"), [1, -100], **options), np.log(3))


@every_loss
@pytest.mark.parametrize(
    ("reduction", "dtype"), [("sum", "float32"), ("none", "float32"), ("sum", "float16")]
)
def test_a_weightless_row_adds_nothing(loss, classes, reduction, dtype, implementation):
    logits, labels, losses, gradient = with_junk(classes, dtype)

    def total(logits, weights):
        options = {"weights": weights, "reduction": reduction, "implementation": implementation}
        return loss(logits, labels, **options).sum()

    value, (d_logits, d_weights) = value_and_vjp(total, (logits, WEIGHTS), np.float32(1))
    assert_close(value, np.sum(WEIGHTS * losses))
    assert_close(jax.jit(total)(logits, WEIGHTS), np.sum(WEIGHTS * losses))
    assert_close(d_logits, WEIGHTS[..., None] * gradient)
    assert not d_logits[WEIGHTS == 0].any()
    assert_close(d_weights, losses)


def test_junk_in_a_weightless_row_reaches_no_parameter(implementation):
    hidden, labels, _, _ = with_junk(5)

    def gradients(**exclusion):
        def loss(kernel, bias):
            options = {"bias": bias, "implementation": implementation, **exclusion}
            return jax_norms.linear_cross_entropy(hidden, kernel, labels, **options)

        return jax.jit(jax.grad(loss, (0, 1)))(normal((5, 7)), normal((7,)))

    assert_each_close(gradients(weights=WEIGHTS), gradients(weights=WEIGHTS, mask=WEIGHTS))


@every_loss
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_weight_of_0_steers_the_gradient(loss, classes, reduction, implementation):
    """As in learning to reweight examples, which differentiates a step in weights that are 0."""
    logits, labels, _, gradient = with_junk(classes)
    direction = normal(logits.shape, seed=1)

    def alignment(weights):
        options = {"weights": weights, "reduction": reduction, "implementation": implementation}
        return jnp.vdot(jax.grad(lambda x: loss(x, labels, **options).sum())(logits), direction)

    assert_close(jax.jit(jax.grad(alignment))(WEIGHTS), np.sum(gradient * direction, -1))


@either_mode
@pytest.mark.parametrize("loss", [jax_norms.cross_entropy, through_an_output_layer])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_weightless_rows_of_sharded_classes(loss, reduction, mode, launches):
    logits, labels, losses, gradient = with_junk(8)

    def total(logits, weights):
        return loss(logits, labels, weights=weights, reduction=reduction).sum()

    step, specs = jax.value_and_grad(total, (0, 1)), [P("model", None, "data"), P()]
    (value, (d_logits, d_weights)), _ = run_on(make_mesh(mode), step, [logits, WEIGHTS], specs)
    assert_close(value, np.sum(WEIGHTS * losses))
    assert_close(d_logits, WEIGHTS[..., None] * gradient)
    assert_close(d_weights, losses)


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_masks_and_weights_broadcast(loss, classes, reduction, implementation):
    logits, labels = normal((2, 4, classes)), np.int32([[1, 3, 2, 0], [3, 4, 0, 1]])
    mask, weights = np.array([[1, 0, 1, 1]]), np.float32([[0.5], [2]])

    def step(spread, with_weights):
        def total(logits, weights):
            options = {"mask": spread(mask), "weights": spread(weights) if with_weights else None}
            options |= {"reduction": reduction, "implementation": implementation}
            return jnp.sin(loss(logits, labels, **options)).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1)))(logits, weights)

    for with_weights in (False, True):
        full = step(functools.partial(jnp.broadcast_to, shape=labels.shape), with_weights)
        assert_each_close(step(lambda x: x, with_weights), full)
