"""The references reduce a very short axis elementwise, so that XLA needs fewer passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, assert_each_close, normal, value_and_vjp, wide
from jax.sharding import PartitionSpec as P
from meshes import either_mode, make_mesh, put, run_on
from norm_checks import check_norm, check_random_norm

import jax_norms

EPSILON = 1e-5
short_sizes = pytest.mark.parametrize("size", [2, 3, 4])


def norm(x):
    return jax_norms.layer_norm(x, axis=1, epsilon=EPSILON, implementation="xla")


def losses(logits, labels=None, **options):
    if labels is None:
        labels = jnp.ones((len(logits), logits.shape[2]), int)
    return jax_norms.cross_entropy(
        logits, labels, axis=1, reduction="none", implementation="xla", **options
    )


def with_gradient(op):
    def both(x):
        y, pull_back = jax.vjp(op, x)
        return y, pull_back(jnp.cos(y))

    return both


def reduces(function, *arguments):
    """Whether the program reduces axis 1 of a rank 3 array, other than after a reshape."""
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    return any("dimensions = [1]" in line and "x1x" not in line for line in lines)


@pytest.mark.parametrize("op", [norm, with_gradient(losses)])
@pytest.mark.parametrize("size", [2, 4, 5])
def test_up_to_four_entries_need_no_reduction(op, size):
    assert reduces(op, normal((8, size, 16))) == (size > 4)


@short_sizes
@pytest.mark.parametrize("mean", [0, 1e5])
def test_norm_without_a_gradient(size, mean):
    x = normal((3, size, 16), mean=mean)
    centered = wide(x) - wide(x).mean(1, keepdims=True)
    assert_close(norm(x), centered / np.sqrt(centered.var(1, keepdims=True) + EPSILON))


@short_sizes
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norm(name, size):
    check_random_norm(name, (3, size, 16), "xla", np.float32, axis=1)


@short_sizes
def test_norm_beside_a_large_mean(size):
    check_norm("layer_norm", normal((3, size, 16), mean=1e5), None, None, "xla", axis=1)


@short_sizes
def test_huge_constant_data_is_normalized_to_zero(size):
    assert not norm(np.full((2, size, 3), 1.2345e30, np.float32)).any()


@pytest.mark.parametrize("op", [norm, losses])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_spoils_its_own_row_and_no_other(op, junk):
    x = normal((3, 3, 4))
    x[[0, 1, 2], [0, 1, 2], 0] = junk
    for result in jax.tree.leaves((op(x), jax.jit(with_gradient(op))(x))):
        assert np.isnan(result[..., 0]).all() and np.isfinite(result[..., 1:]).all()


@short_sizes
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}])
def test_cross_entropy(size, options):
    logits, labels = normal((1, size, 24), deviation=8), np.arange(24)[None] % size
    function = functools.partial(losses, labels=labels, **options)
    loss, (gradient,) = value_and_vjp(function, (logits,), np.ones((1, 24), np.float32))
    expected_loss, expected = reference.cross_entropy(wide(logits[0].T), labels[0], **options)
    assert_close(loss[0], expected_loss)
    assert_close(gradient[0].T, expected)


@either_mode
@pytest.mark.parametrize("op", [norm, losses])
def test_a_sharded_batch_exchanges_nothing(op, mode):
    x = normal((8, 4, 16))
    results, exchanged = run_on(make_mesh(mode), with_gradient(op), [x], [P("data")])
    assert_each_close(results, jax.jit(with_gradient(op))(x))
    assert not exchanged


@either_mode
@pytest.mark.parametrize("op", [norm, losses])
def test_a_sharded_axis_is_not_sliced(op, mode):
    x, mesh, specs = normal((8, 4, 16)), make_mesh(mode), [P(None, "model")]
    result, exchanged = run_on(mesh, op, [x], specs)
    assert_each_close(result, jax.jit(op)(x))
    assert set(exchanged) == {"all-reduce"}
    with jax.set_mesh(mesh):
        assert reduces(op, *put(mesh, [x], specs))


def test_a_symbolic_axis():
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("8, n, 16"), np.float32)
    x = normal((8, 3, 16))
    assert_each_close(jax.export.export(jax.jit(norm))(symbolic).call(x), norm(x))
