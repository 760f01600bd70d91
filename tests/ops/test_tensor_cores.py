"""The `linear_*` functions through the kernel that has the softmax in its product's epilogue.

Off CUDA that kernel's reference runs, which still tests the arithmetic around it.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, custom_calls, normal, value_and_vjp, wide
from loss_checks import random_mask
from softmax_checks import (
    Layer,
    TiedLayer,
    check_hard_labels,
    check_token_loss,
    check_token_statistics,
    labels_for,
)
from tables import kernels_only, quickly

import jax_norms
from jax_norms._src.core import plans
from jax_norms._src.output_layer import linear_softmax
from jax_norms._src.output_layer.stored_logits import StoredLogits

BF16 = jnp.bfloat16
exactly = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


@pytest.fixture
def forced(through_primitives, tensor_cores, monkeypatch):
    monkeypatch.setattr(StoredLogits, "run", lambda *_: pytest.fail("the general path ran"))
    return through_primitives


@pytest.mark.parametrize(
    ("shape", "classes", "chunk_size"),
    [
        ((40, 8), 8, None),
        ((3, 100, 72), 1031, 128),
        kernels_only((700, 328), 9000, None),
        kernels_only((1300, 1024), 33000, 1000),
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@quickly
def test_shapes(shape, classes, chunk_size, reduction, forced):
    layer = Layer(shape, classes, BF16, random_mask(shape[:-1]), bias=False, chunk_size=chunk_size)
    check_hard_labels(layer, forced, reduction)


OPTIONS = {
    "bias": {},
    "temperature": {"temperature": 0.7},
    "softcap": {"softcap": 5.0},
    "wide softcap": {"softcap": 1e4, "temperature": 2.0},
}
every_softmax = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def ragged_layer(**arguments):
    """Returns a layer with a bias, NaN in excluded rows, and NaN in more than a tile of padding."""
    return Layer((70, 16), 528, BF16, random_mask((70,)), num_classes=250, **arguments)


@every_softmax
@pytest.mark.parametrize("label_smoothing", [0.0, 0.3])
@quickly
def test_cross_entropy(options, label_smoothing, forced):
    options = options | {"z_loss": 0.01, "label_smoothing": label_smoothing}
    weights = np.maximum(normal((70,)), 0)
    check_hard_labels(ragged_layer(chunk_size=32), forced, weights=weights, **options)


@every_softmax
@pytest.mark.parametrize("recompute", [True, False])
@quickly
def test_token_statistics(options, recompute, forced):
    layer = ragged_layer()
    layer.options["recompute"] = recompute
    check_token_statistics(layer, forced, **options)


@every_softmax
@quickly
def test_token_loss(options, forced):
    check_token_loss(ragged_layer(chunk_size=32), forced, **options)


@pytest.mark.parametrize("check", [check_hard_labels, check_token_statistics, check_token_loss])
@pytest.mark.parametrize(
    ("shape", "classes"), [kernels_only((700, 328), 9000), kernels_only((1300, 1024), 33001)]
)
def test_many_tiles_with_a_bias_and_a_softcap(shape, classes, check, forced):
    check(Layer(shape, classes, BF16, random_mask(shape[:-1])), forced, softcap=8.0)


@pytest.mark.parametrize(
    ("check", "options"),
    [
        (check_hard_labels, {"label_smoothing": 0.3}),
        (check_token_statistics, {}),
        (check_token_loss, {"softcap": 8.0}),
    ],
)
@pytest.mark.parametrize(
    ("shape", "classes", "chunk_size"),
    [
        ((70, 16), 528, 32),
        kernels_only((200, 200), 200, None),
        kernels_only((700, 328), 9000, None),
    ],
)
@quickly
def test_a_tied_table(shape, classes, chunk_size, check, options, forced):
    mask = random_mask(shape[:-1])
    check(TiedLayer(shape, classes, BF16, mask, chunk_size=chunk_size), forced, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("guard", [lambda z: z, jnp.nan_to_num], ids=["plain", "guarded"])
def test_fuse_copies_neither_a_tied_table_nor_its_gradient(guard, tensor_cores):
    def loss(hidden, table, labels):
        log_probs = jax.nn.log_softmax(guard((hidden @ table.T).astype(jnp.float32)))
        picked = jnp.take_along_axis(log_probs, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
        return jnp.where(labels >= 0, picked, 0).sum()

    types = [jax.ShapeDtypeStruct((rows, 256), BF16) for rows in (2048, 32768)]
    step = jax.jit(jax.grad(jax_norms.fuse(loss), (0, 1)))
    program = step.lower(*types, jax.ShapeDtypeStruct((2048,), jnp.int32)).compile().as_text()
    assert "jax_norms_linear_softmax_forward" in program
    assert not re.findall(r"\[(?:32768,256|256,32768)\]\S* (?:transpose|copy)\(", program)


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["hidden", "kernel", "bias"])
@quickly
def test_each_gradient_alone_under_label_smoothing(wanted, forced):
    layer = ragged_layer()
    labels, options = labels_for(layer), {"label_smoothing": 0.9, "num_classes": 250}

    def loss(hidden, kernel, bias):
        return jax_norms.linear_cross_entropy(
            hidden, kernel, labels, bias=bias, mask=layer.mask, **options, implementation=forced
        )

    alone, together = (jax.jit(jax.grad(loss, n))(*layer.arguments) for n in (wanted, (0, 1, 2)))
    assert np.abs(wide(alone)).max() > 0
    assert_close(alone, wide(together[wanted]))


def log_prob_loss(how, layer, labels, implementation, **options):
    """Returns a function of a layer's arrays and of a cotangent: the weighted log-probabilities."""
    options |= {"mask": layer.mask, "implementation": implementation} | layer.options

    def loss(cotangent, hidden, kernel, bias=None):
        arguments, keywords = (hidden, kernel, labels), options | {"bias": bias}
        if how == "token loss":
            return jax_norms.linear_token_loss(
                lambda token, x: -x * token.log_prob,
                *arguments,
                cotangent,
                **keywords,
                denominator=1,
            )[0]
        keywords["recompute"] = how == "statistics"
        return -cotangent @ jax_norms.linear_token_statistics(*arguments, **keywords).log_prob

    return loss


@pytest.mark.parametrize("how", ["token loss", "statistics", "saved statistics"])
@pytest.mark.parametrize("softcap", [None, 30.0])
@quickly
def test_log_probabilities_of_hard_logits(how, softcap, forced):
    """Rows have a large offset, a label far below the peak, or a peak far above the first tile."""
    layer = Layer((70, 16), 520, BF16, random_mask((70,)))
    labels, cotangent = labels_for(layer), np.logspace(-30, 30, 70, dtype=np.float32)
    layer.kernel[:3], layer.hidden[layer.mask, :3] = (
        0,
        np.eye(4, 3)[np.arange(layer.mask.sum()) % 4],
    )
    layer.kernel[0], layer.kernel[1, labels[::2]], layer.kernel[2, 400] = 4096, -256, 128
    loss = functools.partial(log_prob_loss(how, layer, labels, forced, softcap=softcap), cotangent)
    value, (d_hidden, d_kernel, d_bias) = value_and_vjp(loss, layer.arguments, np.float32(1))
    losses, d_logits = reference.cross_entropy(layer.logits, labels, layer.mask, softcap=softcap)
    assert_close(value, cotangent @ losses, magnitude=10 * cotangent @ np.maximum(losses, 1))
    # The offset's weight multiplies the rounding of a sum that is 0, so it is left out.
    kernel, hidden = wide(layer.kernel)[1:], np.nan_to_num(wide(layer.hidden))
    for got, expected in (
        (wide(d_hidden)[:, 1:] / cotangent[:, None], d_logits @ kernel.T),
        (wide(d_kernel), hidden.T @ (cotangent[:, None] * d_logits)),
        (wide(d_bias), cotangent @ d_logits),
    ):
        assert np.abs(got - expected).max() <= 2**-6 * np.abs(expected).max()


@pytest.mark.parametrize("recompute", [True, False])
@quickly
def test_the_entropys_gradient_of_a_nearly_uniform_model(recompute, forced):
    """This gradient is a small difference, which bfloat16 exponentials could not give."""
    hidden, kernel = normal((70, 16), BF16), (normal((16, 520), seed=1) / 256).astype(BF16)

    def entropy(hidden):
        return jax_norms.linear_token_statistics(
            hidden, kernel, recompute=recompute, implementation=forced
        ).entropy.sum()

    labels, everywhere = np.zeros((70, 1), int), np.ones(70, bool)
    expected = reference.TokenStatistics(wide(hidden) @ wide(kernel), labels, everywhere)
    d_hidden = expected.gradient(0 * labels, np.zeros(70), np.ones(70)) @ wide(kernel).T
    error = wide(jax.jit(jax.grad(entropy))(hidden)) - d_hidden
    assert np.abs(error).max() <= 2**-7 * np.abs(d_hidden).max()


@quickly
def test_a_backward_pass_for_each_example_rounds_as_the_forward_pass_did(
    through_primitives, tensor_cores
):
    """The forward pass takes the examples as tokens, and only it can run on the tensor cores."""
    hidden, kernel, labels = (
        normal((2, 6, 16), BF16),
        normal((16, 64), BF16),
        np.eye(2, 6, dtype=int),
    )

    def loss(kernel, hidden, labels):
        options = {"temperature": 0.05, "implementation": through_primitives}
        return -jax_norms.linear_token_statistics(hidden, kernel, labels, **options).log_prob.sum()

    got = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(kernel, hidden, labels)
    d_logits = reference.cross_entropy(wide(hidden) @ wide(kernel), labels, temperature=0.05)[1]
    expected = wide(hidden).mT @ d_logits
    assert np.abs(wide(got) - expected).max() <= 2**-6 * np.abs(expected).max()


@quickly
def test_a_backward_pass_for_each_example_rounds_as_the_general_path_did(
    through_primitives, tensor_cores
):
    """Two labels for each token keep the forward pass off the tensor cores."""
    hidden, kernel = normal((2, 6, 16), BF16), normal((16, 64), BF16, seed=1)

    def loss(kernel, hidden):
        options = {"temperature": 0.02, "implementation": through_primitives}
        labels = np.eye(6, 2, dtype=int)
        return -jax_norms.linear_token_statistics(hidden, kernel, labels, **options).log_prob.sum()

    got = exactly(jax.vmap(jax.grad(loss), (None, 0)))(kernel, hidden)
    expected = wide(np.stack([exactly(jax.grad(loss))(kernel, one) for one in hidden]))
    assert np.abs(wide(got) - expected).max() <= 2**-6 * np.abs(expected).max()


@quickly
def test_a_backward_pass_with_more_tokens_than_the_forward_pass_finds_its_own_peak(
    through_primitives, tensor_cores, monkeypatch
):
    """The forward pass rounds its logits. Unrounded ones would lie far above or below its peak."""
    monkeypatch.setattr(linear_softmax, "is_worth_running", lambda _, x, __: x.shape[0] > 6)
    hidden, kernel, labels = normal((6, 16), BF16), normal((16, 64), BF16, seed=1), np.arange(6)

    def log_prob(kernel):
        options = {"temperature": 0.001, "implementation": through_primitives}
        return jax_norms.linear_token_statistics(hidden, kernel, labels, **options).log_prob

    got = wide(exactly(jax.jacrev(log_prob))(kernel)).sum(0)
    d_logits = reference.cross_entropy(wide(hidden) @ wide(kernel), labels, temperature=0.001)[1]
    expected = -wide(hidden).T @ d_logits
    assert np.abs(got - expected).max() <= 2**-6 * np.abs(expected).max()


@pytest.mark.parametrize("like_jax", [False, True])
def test_rows_that_are_not_finite_give_what_stored_logits_do(like_jax, forced):
    junk = np.zeros((6, 8), np.float32)
    junk[np.arange(6), np.arange(6)] = 1
    kernel, labels = np.round(normal((8, 520))), np.array([5, 300, 5, 300, 7, 400])
    kernel[4, [7, 200]], kernel[5, [100, 400]] = 9, 9  # The label ties with another class.

    for value in (np.nan, np.inf, -np.inf):
        bias = np.zeros(520, np.float32)
        bias[[300, 500]] = value
        options = {"like_jax": like_jax, "temperature": 0.7}
        got = jax_norms.linear_token_statistics(
            junk.astype(BF16), kernel, labels, bias=bias, **options, implementation=forced
        )
        logits = junk @ kernel + bias
        expected = jax_norms.token_statistics(logits, labels, **options, implementation="xla")
        for one, other in zip(got, expected, strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-5)


def test_old_and_new_log_probabilities_agree(forced):
    """A policy's ratio starts at 1, whichever functions and chunks give the two sides."""
    hidden, kernel = normal((300, 64), BF16), normal((64, 1031), seed=1)
    arguments, mask = (kernel, np.arange(300)), random_mask((300,))
    options = {"bias": normal((1031,), seed=2), "temperature": 0.7, "softcap": 30.0}
    options |= {"mask": mask, "implementation": forced}
    old = jax_norms.linear_token_statistics(hidden, *arguments, **options).log_prob

    def from_token_loss(hidden):
        loss, statistics = jax_norms.linear_token_loss(
            lambda token: token.log_prob + token.entropy,
            hidden,
            *arguments,
            **options,
            chunk_size=64,
        )
        return loss, statistics.log_prob

    def from_statistics(hidden):
        found = jax_norms.linear_token_statistics(hidden, *arguments, **options, recompute=False)
        return found.log_prob.sum(), found.log_prob

    def from_cross_entropy(hidden):
        losses = jax_norms.linear_cross_entropy(hidden, *arguments, **options, reduction="none")
        return losses.sum(), -losses

    for loss in (from_token_loss, from_statistics, from_cross_entropy):
        _, new = jax.jit(jax.grad(loss, has_aux=True))(hidden)
        np.testing.assert_allclose(new, old, rtol=0, atol=4 * np.spacing(np.float32(30 / 0.7)))


@pytest.mark.parametrize("shape", [kernels_only((1500, 256))])
def test_results_repeat_bit_for_bit(shape, forced):
    hidden, kernel = normal(shape, BF16), normal((shape[1], 20008), seed=1) / 8

    def loss(hidden, kernel, bias):
        found = jax_norms.linear_token_statistics(
            hidden, kernel, np.arange(shape[0]), bias=bias, softcap=9.0, implementation=forced
        )
        return (found.log_prob * found.entropy).sum(), found

    step = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))
    first, *others = (jax.tree.leaves(step(hidden, kernel, kernel[0])) for _ in range(5))
    for other in others:
        np.testing.assert_equal(jax.device_get(other), jax.device_get(first))


@pytest.mark.parametrize("lead", [60, 200, 2**40])
@pytest.mark.parametrize("at", [3, 700], ids=["first tile", "later tile"])
@pytest.mark.parametrize("is_label", [False, True])
def test_one_logit_far_above_the_rest(lead, at, is_label, forced):
    layer = Layer((600, 16), 1024, BF16, bias=False)
    labels = labels_for(layer)
    layer.hidden[:, 0], layer.kernel[0], layer.kernel[:, at] = 0, 0, 0
    layer.hidden[300, 0], layer.kernel[0, at], labels[300] = lead, 1, at + (not is_label)
    losses = jax_norms.linear_cross_entropy(
        *layer.arguments, labels, reduction="none", implementation=forced
    )
    expected = reference.cross_entropy(layer.logits, labels)[0]
    assert_close(losses, expected, magnitude=np.maximum(expected, 10))
    check_hard_labels(layer, forced, labels=labels)


def test_junk_spoils_its_row_unless_that_has_no_weight(forced):
    layer = Layer((300, 16), 520, BF16, bias=False)
    labels, weights = labels_for(layer), np.ones(300, np.float32)
    weights[[5, 6]], labels[6], layer.kernel[0] = 0, 520, 4 * layer.kernel[0]
    clean = wide(layer.logits)
    layer.hidden[5, 0] = 3e38  # It is finite, and its logits are not.

    def run(weights):
        loss = functools.partial(
            jax_norms.linear_cross_entropy, weights=weights, reduction="sum", implementation=forced
        )
        return value_and_vjp(lambda *x: loss(*x, labels), layer.arguments, np.float32(1))

    losses, d_logits = reference.cross_entropy(clean, labels, weights > 0)
    loss, gradients = run(weights)
    assert_close(loss, losses.sum())
    layer.check_gradients(gradients, d_logits)
    loss, (d_hidden, _) = run(np.ones_like(weights))
    assert np.isnan(loss) and np.isnan(wide(d_hidden)).all(-1).nonzero()[0].tolist() == [5, 6]


def check_cotangents(layer, cotangent, implementation, how="cotangent", **options):
    """Each row of `d_hidden` must be right by its own size, and `d_kernel` by its largest entry."""
    labels, temperature = labels_for(layer), options.get("temperature", 1.0)
    options |= layer.options | {"mask": layer.mask, "implementation": implementation}

    def loss(hidden, kernel):
        run = functools.partial(jax_norms.linear_cross_entropy, hidden, kernel, labels, **options)
        if how == "weights":
            return run(weights=cotangent, reduction="sum")
        if how == "denominator":
            return run(denominator=1 / float(cotangent[0]))
        return jnp.sum(cotangent * run(reduction="none"))

    _, (d_hidden, d_kernel) = value_and_vjp(loss, layer.arguments, np.float32(1))
    selected = np.ones(len(labels), bool) if layer.mask is None else layer.mask
    d_logits = reference.cross_entropy(layer.logits, labels, selected, temperature=temperature)[1]
    hidden, factor = np.nan_to_num(wide(layer.hidden)), wide(cotangent)[:, None]
    for got, expected in (
        (wide(d_hidden) / factor, d_logits @ wide(layer.kernel).T),
        (wide(d_kernel), hidden.T @ (factor * d_logits)),
    ):
        assert np.abs(got - expected).max() <= 2**-6 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("how", "size"),
    [
        ("cotangent", 1e30),
        ("cotangent", 1e-30),
        ("weights", 1e28),
        ("weights", -1e-32),
        ("denominator", 1e30),
    ],
)
@pytest.mark.parametrize(
    ("shape", "classes", "chunk_size"), [((70, 16), 520, 32), kernels_only((2049, 136), 8200, None)]
)
@quickly
def test_huge_and_tiny_cotangents(shape, classes, chunk_size, how, size, forced):
    layer = Layer(shape, classes, BF16, random_mask(shape[:1]), bias=False, chunk_size=chunk_size)
    # On a GPU, a peak far above the first tile's gives a row its smallest factor.
    layer.hidden[::2, 0], layer.kernel[0], layer.kernel[0, 400] = 1, 0, 64
    check_cotangents(layer, np.full(shape[0], size, np.float32), forced, how)


@quickly
def test_cotangents_of_every_size_in_one_call(forced):
    layer = Layer((70, 16), 520, BF16, bias=False, chunk_size=32)
    check_cotangents(layer, np.logspace(-30, 30, 70, dtype=np.float32), forced)


@quickly
def test_a_tiny_temperature(forced):
    layer = Layer((70, 16), 520, BF16, bias=False)
    layer.hidden[:, 0], layer.kernel[0], layer.kernel[0, 400] = 1, 0, 64
    check_cotangents(layer, np.ones(70, np.float32), forced, "denominator", temperature=2.0**-80)


def test_the_logits_are_not_rounded(forced):
    hidden, kernel, labels = normal((300, 64), BF16), normal((64, 512), BF16), np.arange(300)
    losses = jax_norms.linear_cross_entropy(
        hidden, kernel, labels, reduction="none", implementation=forced
    )
    assert_close(losses, reference.cross_entropy(wide(hidden) @ wide(kernel), labels)[0])


def explained(device="sm_90", dtype=BF16, shape=(4096, 1024), classes=50257, **options):
    def loss(hidden, kernel):
        labels = jnp.zeros(len(hidden), int)
        return jax_norms.linear_cross_entropy(hidden, kernel, labels, **options)

    types = [jax.ShapeDtypeStruct(s, dtype) for s in (shape, (shape[1], classes))]
    (record,) = jax_norms.explain(jax.grad(loss), device=device)(*types).calls
    return record.reason


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"z_loss": 1e-4, "temperature": 2.0, "num_classes": 50000},
        {"softcap": 30.0, "label_smoothing": 0.1, "bias": np.zeros(50257, np.float32)},
        {"preferred_element_type": np.float32, "chunk_size": 64},
    ],
)
def test_hopper_takes_it(options, native):
    assert explained(**options).startswith("linear_softmax_forward: tensor_cores")


@pytest.mark.parametrize(
    "precision",
    [
        (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST),
        ["default", "high"],
        (jax.lax.Precision.HIGH, jax.lax.Precision.DEFAULT),
        "tensorfloat32",
        jax.lax.DotAlgorithmPreset.DEFAULT,
        jax.lax.DotAlgorithmPreset.BF16_BF16_F32,
        jax.lax.DotAlgorithm(BF16, BF16, np.float32),
    ],
    ids=str,
)
def test_hopper_takes_every_precision_that_changes_no_bfloat16_product(precision, native):
    assert explained(precision=precision).startswith("linear_softmax_forward: tensor_cores")


@pytest.mark.parametrize(
    "default",
    ["default", "high", "highest", "float32", "tensorfloat32", "TF32_TF32_F32", "F32_F32_F32"],
)
def test_hopper_takes_it_under_a_default_precision(default, native):
    with jax.default_matmul_precision(default):
        assert explained().startswith("linear_softmax_forward: tensor_cores")


@pytest.mark.parametrize(
    "options",
    [
        {"device": "sm_80"},
        {"device": "sm_100"},
        {"dtype": np.float16},
        {"shape": (4096, 1028)},
        {"classes": 512},
        {"softcap": 1e5},
        {"temperature": 1e8, "softcap": 5.0},
        {"precision": "F16_F16_F32"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_general_path_takes_the_rest(options, native):
    assert explained(**options).startswith("cross_entropy_forward: staged_rows")


def test_the_highest_precision_keeps_a_float32_bias_off_the_tensor_cores(native):
    assert "tensor_cores" not in explained(bias=np.zeros(50257, np.float32), precision="highest")
    assert "tensor_cores" in explained(bias=np.zeros(50257, BF16), precision="highest")


def test_an_export_takes_the_general_path(native, monkeypatch):
    monkeypatch.setattr(plans, "local_device", lambda: plans.described_devices()["sm_90"])

    def loss(hidden):
        return jax_norms.linear_cross_entropy(hidden, hidden.T, jnp.zeros(len(hidden), int))

    hidden = jax.ShapeDtypeStruct((8192, 128), BF16)
    exported = jax.export.export(
        jax.jit(loss), platforms=["cuda"], disabled_checks=jax_norms.export_exemptions()
    )(hidden)
    assert custom_calls(loss, hidden) == ["jax_norms_linear_softmax_forward_v1"]
    assert "jax_norms_linear_softmax" not in exported.mlir_module()
