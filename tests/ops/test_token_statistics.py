import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, normal, value_and_vjp, wide
from jax.sharding import PartitionSpec as P
from loss_checks import random_mask
from meshes import make_mesh, run_on
from softmax_checks import Layer, Logits, check_token_statistics
from tables import kernels_only, quickly, without_plain_jax

import jax_norms
from jax_norms._src.core import plans
from jax_norms._src.explain.launches import plans as plans_of
from jax_norms._src.output_layer.stored_logits import StoredLogits

inf, nan = np.inf, np.nan


@quickly
def test_every_option(dtype, implementation):
    source = Logits((3, 5, 301), dtype, random_mask((3, 5)), num_classes=290)
    check_token_statistics(source, implementation, (3,), temperature=0.7, softcap=8.0)


@without_plain_jax
@pytest.mark.parametrize(
    ("shape", "labels_per_row"),
    [
        ((1,), ()),
        ((37, 7), (7,)),
        ((5, 100), (256,)),
        kernels_only((9, 151936), ()),
        kernels_only((2, 700001), (2,)),
        kernels_only((3000, 1000), ()),
    ],
)
@quickly
def test_shapes(shape, labels_per_row, implementation):
    check_token_statistics(Logits(shape, jnp.bfloat16), implementation, labels_per_row)


@pytest.mark.parametrize("chunk_size", [None, 4])
@quickly
def test_with_the_output_layer(chunk_size, implementation):
    layer = Layer((3, 7, 16), 1031, jnp.bfloat16, random_mask((3, 7)), 1029, chunk_size=chunk_size)
    check_token_statistics(layer, implementation, (2,), temperature=2.0)


@pytest.mark.parametrize(
    ("logits", "entropy"),
    [(np.float32([0, 0, -inf]), np.log(2)), (np.float16([65504, -65504]), 0)],
)
def test_impossible_classes_add_no_entropy(logits, entropy, implementation):
    def function(x):
        return jax_norms.token_statistics(x, implementation=implementation).entropy

    got, (gradient,) = value_and_vjp(function, (logits,), np.float32(1))
    assert_close(got, entropy)
    assert_close(gradient, np.zeros(logits.shape), magnitude=1)


def test_a_confident_label_keeps_its_digits(implementation):
    logits = np.float32([[0, -20, -21], [-200, 0, -1]])

    def function(x):
        return jax_norms.token_statistics(x, [0, 0], implementation=implementation).log_prob

    got, (gradient,) = value_and_vjp(function, (logits,), np.ones(2, np.float32))
    losses, expected = reference.cross_entropy(wide(logits), np.int32([0, 0]))
    for row in range(2):
        assert_close(got[row], -losses[row])
        assert_close(gradient[row], -expected[row])


def test_a_repeated_label_gets_both_cotangents(implementation):
    def function(x):
        return jax_norms.token_statistics(x, [[3, 3]], implementation=implementation).log_prob

    _, (gradient,) = value_and_vjp(function, (np.zeros((1, 4), np.float32),), np.float32([[1, 3]]))
    assert_close(gradient, [[-1, -1, -1, 3]])


def test_argmax_is_the_first_of_equals(implementation):
    logits = np.zeros((4, 140001), np.float32)
    logits[1, [70003, 70004, 140000]] = 1
    logits[2, [65535, 65536]] = 1
    logits[3] = -inf
    got = jax_norms.token_statistics(logits, implementation=implementation)
    assert got.log_prob is None and got.argmax.tolist() == [0, 70003, 65535, 0]


def _rows_with_edge_values(width):
    """Every row's label is its class 2."""
    logits, late = np.array(normal((9, width))), width * 3 // 4
    logits[0, [late, late + 1, -1]] = nan
    logits[1, [2, late]] = nan
    logits[2, 2] = nan
    logits[3, [1, late]] = inf, nan
    logits[4, [late, -1]] = inf
    logits[5:7] = -inf
    logits[6, late] = np.finfo(np.float32).min
    logits[7] = nan
    return logits, np.full(9, 2, np.int32)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(21, jnp.float32), kernels_only(4501, jnp.bfloat16), kernels_only(140001, jnp.float32)],
)
def test_like_jax_makes_argmax_that_of_jax(width, dtype, implementation):
    logits, labels = _rows_with_edge_values(width)
    logits = jnp.asarray(logits, dtype)

    @functools.partial(jax.jit, static_argnums=1)
    def argmax(x, like_jax):
        options = {"like_jax": like_jax, "implementation": implementation}
        return jax_norms.token_statistics(x, labels, **options).argmax

    # Of several NaN, `jnp.argmax` finds the first on a CPU, but any on a GPU.
    assert argmax(logits, True).tolist() == np.argmax(np.float32(logits), -1).tolist()
    without_nan = jnp.where(jnp.isnan(logits), -inf, logits)
    assert argmax(logits, False).tolist() == jnp.argmax(without_nan, -1).tolist()


def test_like_jax_makes_logsumexp_that_of_jax(implementation):
    logits = np.float32([[0, inf, 1], [0, inf, 1], [nan, inf, 1], [-inf] * 3, [0, 1, 2]])
    labels = np.int32([0, 1, 2, 0, 1])
    got = jax_norms.token_statistics(logits, labels, like_jax=True, implementation=implementation)
    expected = jax.nn.logsumexp(logits, -1)
    np.testing.assert_allclose(got.logsumexp, expected, rtol=1e-6)
    np.testing.assert_allclose(got.log_prob, logits[range(5), labels] - expected, rtol=1e-6)


@pytest.mark.parametrize("num_classes", [None, 11])
def test_like_jax_on_sharded_classes(num_classes, through_primitives):
    logits, labels = _rows_with_edge_values(24)
    mask = np.arange(9) != 1

    def argmax(x):
        options = {"mask": mask, "num_classes": num_classes, "like_jax": True}
        return jax_norms.token_statistics(x, labels, **options).argmax

    got, _ = run_on(make_mesh("auto", data=2), argmax, [logits], [P(None, "model")])
    assert got.tolist() == (np.argmax(logits[:, :num_classes], -1) * mask).tolist()


@pytest.mark.parametrize("error", [2.0**-22, -(2.0**-22)])
def test_huge_logits_that_the_backward_pass_rounds_differently(
    error, through_primitives, monkeypatch
):
    """XLA may add a product's terms in another order in each pass, as when the chunks differ."""
    hidden, kernel, labels = 1e12 * normal((6, 8)), normal((8, 20)), np.arange(6)
    product = StoredLogits._product

    def rounded_differently(path, layer, operands):
        return product(path, layer, operands) * (1 + error * ("d_others" in operands))

    def loss(hidden):
        options = {"precision": "highest", "implementation": through_primitives}
        return -jax_norms.linear_token_statistics(hidden, kernel, labels, **options).log_prob.sum()

    monkeypatch.setattr(StoredLogits, "_product", rounded_differently)
    jax.clear_caches()
    gradient = jax.jit(jax.grad(loss))(hidden)
    jax.clear_caches()
    assert_close(gradient, wide(kernel).T[(hidden @ kernel).argmax(1)] - wide(kernel).T[labels])


def test_like_jax_with_the_output_layer(implementation):
    layer = normal((3, 8)), normal((8, 21)), np.int32([0, 7, 9])
    bias = np.where(np.isin(np.arange(21), [7, 15]), nan, 0).astype(np.float32)
    options = {"bias": bias, "like_jax": True, "implementation": implementation}

    @jax.jit
    def argmaxes(*layer):
        _, logged = jax_norms.linear_token_loss(lambda s: s.log_prob, *layer, **options)
        return jax_norms.linear_token_statistics(*layer, **options).argmax, logged.argmax

    assert np.stack(argmaxes(*layer)).tolist() == [[7] * 3] * 2


def test_ignore_index_excludes_rows_or_single_entries(implementation):
    statistics = functools.partial(
        jax_norms.token_statistics, ignore_index=-100, implementation=implementation
    )
    logits, half = np.zeros((2, 2), np.float32), np.log(2)
    one, several = statistics(logits, [1, -100]), statistics(logits, [[-100, 1], [-100, -100]])
    assert_close(np.stack(one[:3]), [[-half, 0], [half, 0], [half, 0]])
    assert_close(several.log_prob, [[0, -half], [0, 0]])
    assert_close(several.entropy, [half, half])


@pytest.mark.parametrize("label", [-1, 3, 4])
def test_a_bad_label_gives_nan_in_its_row_alone(label, implementation):
    def function(x):
        options = {"num_classes": 3, "implementation": implementation}
        return jax_norms.token_statistics(x, np.int32([label, 0]), **options).log_prob

    got, (gradient,) = value_and_vjp(function, (normal((2, 4)),), np.ones(2, np.float32))
    assert np.isnan(got).tolist() == [True, False]
    assert np.isnan(gradient).tolist() == [[True] * 3 + [False], [False] * 4]


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("field", ["log_prob", "entropy", "argmax"])
def test_an_unused_statistic_is_not_computed(field, linear, native):
    def function(x, labels):
        if linear:
            return getattr(jax_norms.linear_token_statistics(x, x.T, labels), field)
        return getattr(jax_norms.token_statistics(x, labels), field)

    device = plans.described_devices()["sm_90"]
    ((call, _),) = plans_of(function, device, normal((2048, 2048)), np.zeros(2048, np.int32))
    _, _, moment, _, argmax = (shape != (0,) for _, shape in call.results)
    assert (moment, argmax) == (field == "entropy", field == "argmax")
