"""Labels keep their meaning under `fuse`, rounding gets no coarser, and edge values stay."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import assert_close, normal, wide
from fuse_checks import assert_alike, values_and_gradients
from jax import lax
from promise import assert_calls, check_promise

import jax_norms

ce = optax.softmax_cross_entropy_with_integer_labels
TOKENS, WIDTH, CLASSES = 6, 8, 104
H, W = normal((TOKENS, WIDTH)), normal((WIDTH, CLASSES), deviation=0.5)
Z, B = normal((TOKENS, CLASSES)), normal((CLASSES,))
Y = np.array([3, 50, 0, 103, 7, 21], np.int32)
MASK = np.array([True, True, False, True, False, True])
BAD_LABELS = -1, -100, -CLASSES, -CLASSES - 1, CLASSES, 2**31 - 1, -(2**31)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def take(array, labels, **options):
    return jnp.take_along_axis(array, labels[:, None], -1, **options)[:, 0]


def entropy(z):
    return -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1)


def divergence(z, teacher):
    log_q = jax.nn.log_softmax(teacher)
    return (jnp.exp(log_q) * (log_q - jax.nn.log_softmax(z))).sum(-1)


ROWS = np.arange(TOKENS, dtype=np.int32)
PICKS = {
    "optax": ce,
    "take_along_axis": lambda z, y: -take(jax.nn.log_softmax(z), y),
    "clipping": lambda z, y: -take(jax.nn.log_softmax(z), y, mode="clip"),
    "indexing": lambda z, y: -jax.nn.log_softmax(z)[ROWS, y],
    "indexing that fills": lambda z, y: -jax.nn.log_softmax(z).at[ROWS, y].get(mode="fill"),
    "indexing that does not wrap": lambda z, y: (
        -jax.nn.log_softmax(z).at[ROWS, y].get(mode="clip", wrap_negative_indices=False)
    ),
    "indexing the logits": lambda z, y: jax.nn.logsumexp(z, -1) - z[ROWS, y],
    "vmap of indexing": jax.vmap(lambda z, y: -jax.nn.log_softmax(z)[y]),
    "one-hot": lambda z, y: -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, CLASSES)).sum(-1),
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_a_label_out_of_range_means_what_the_gather_made_of_it(pick, everything):
    cases = [(H, W, changed(Y, 1, label)) for label in BAD_LABELS]
    check_promise(lambda h, w, y: pick(h @ w, y).mean(), cases, everything, "linear_")


LOSSES = {
    "given logits": lambda z, y: ce(jnp.sin(z), y).mean(),
    "for each token": ce,
    "masked": lambda z, y: jnp.where(MASK, ce(z, y), 0).sum(),
    "smoothed": lambda z, y: (0.75 * ce(z, y) - 0.25 * jax.nn.log_softmax(z).mean(-1)).mean(),
    "with z-loss": lambda z, y: (ce(z, y) + jax.nn.logsumexp(z, -1) ** 2 / 8).mean(),
    "of a policy": lambda z, y: (jnp.exp(-ce(z, y)) + entropy(z)).sum(),
    "with a teacher": lambda z, y: (ce(z, y) + divergence(z, Z)).mean() / 2,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_label_out_of_range_in_each_kind_of_loss(loss, everything):
    cases = [(H, W, changed(Y, [1, 2], label)) for label in BAD_LABELS]
    check_promise(lambda h, w, y: loss(h @ w, y), cases, everything, "")


@pytest.mark.parametrize(
    ("dtype", "labels"),
    [("int8", [-1, -128, 127]), ("uint8", [104, 255]), ("uint32", [104, 2**32 - 1])],
)
@pytest.mark.parametrize("name", ["optax", "indexing"])
def test_labels_of_another_dtype_out_of_range(name, dtype, labels, everything):
    cases = [(Z, changed(Y.astype(dtype), 1, label)) for label in labels]
    check_promise(lambda z, y: PICKS[name](z, y).mean(), cases, everything, "")


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["optax", "indexing"])
def test_labels_mean_the_same_above_the_size_threshold(name):
    def loss(z, y):
        return (ce(z, y) if name == "optax" else -jax.nn.log_softmax(z)[np.arange(1024), y]).mean()

    z, y = normal((1024, 4096)), np.arange(1024, dtype=np.int32)
    y[:3] = -1, -100, 4096 if name == "indexing" else -4096
    fused = jax_norms.fuse(loss)
    assert_calls(fused, (z, y), "")
    assert_alike(values_and_gradients(fused, z, y), values_and_gradients(loss, z, y))


@pytest.mark.parametrize("name", ["optax", "indexing", "one-hot"])
@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda *a: lax.map(lambda a: f(*a), a)])
def test_an_example_that_is_masked_outside_the_fused_function(over, name, everything):
    def around(loss):
        return lambda z, y: jnp.where(np.array([True, False]), over(loss)(z, y), 0).sum()

    cases = [(np.stack([Z, -Z]), np.stack([Y, np.full_like(Y, y)])) for y in (-1, -100, 500)]
    check_promise(lambda z, y: PICKS[name](z, y).mean(), cases, everything, "", around=around)


@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda *a: lax.map(lambda a: f(*a), a)])
def test_a_weight_that_overflows_in_an_example_that_is_masked_outside(over, everything):
    def loss(h, w, count):
        return 8 * ce(h @ w, Y).sum() / jnp.maximum(count, np.finfo(np.float32).tiny)

    def around(loss):
        def total(h, w):
            counts = np.array([3, 0], np.float32)
            return jnp.where(counts > 0, over(lambda h, n: loss(h, w, n))(h, counts), 0).sum()

        return total

    fused, arguments = jax_norms.fuse(loss, implementation=everything), (np.stack([H, -H]), W)
    assert_alike(*(values_and_gradients(around(f), *arguments) for f in (fused, loss)))


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("mask", [MASK, MASK.astype(np.float32)], ids=["boolean", "float"])
def test_junk_that_is_multiplied_by_0_gives_nan_or_counts_as_0(mask, junk, everything):
    def loss(h, w, y):
        return (ce(h @ w, y) * mask).sum() / mask.sum()

    fused = jax_norms.fuse(loss, implementation=everything)
    got = values_and_gradients(fused, changed(H, ~MASK, junk), W, changed(Y, ~MASK, 500))
    clean = values_and_gradients(loss, H, W, Y)
    known = jax.tree.map(lambda one, other: jnp.where(jnp.isnan(one), other, one), got, clean)
    assert_alike(known, clean)


NARROW_LOSSES = {
    "cross-entropy": lambda z, y: ce(z, y).mean(),
    "for each token": ce,
    "of a policy": lambda z, y: (jnp.exp(-ce(z, y)) + entropy(z)).sum(),
    "with a temperature": lambda z, y: ce(z / 0.7, y).mean(),
    "with a teacher": lambda z, y: divergence(z, Z).mean(),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("loss", NARROW_LOSSES.values(), ids=NARROW_LOSSES)
def test_a_float32_bias_stays_float32(loss, dtype, everything):
    def function(h, w, b, y):
        return loss((h @ w).astype(b.dtype) + b, y)

    biases = B - 17, B + 1000, changed(B, slice(60, 100), -1e9)
    cases = [((H / 4).astype(dtype), W.astype(dtype), b, Y) for b in biases]
    check_promise(function, cases, everything, "", overflows=True)


FLOAT32_LOGITS = {
    "preferred_element_type": lambda h, w, wide: jnp.dot(h, w, preferred_element_type=wide),
    "both widened": lambda h, w, wide: h.astype(wide) @ w.astype(wide),
    "one widened": lambda h, w, wide: h.astype(wide) @ w,
}


@pytest.mark.parametrize("product", FLOAT32_LOGITS.values(), ids=FLOAT32_LOGITS)
@pytest.mark.parametrize("total", [jnp.mean, jnp.asarray], ids=["mean", "for each token"])
def test_float32_logits_of_16_bit_operands_stay_float32(total, product, everything):
    def function(h, w, one, y):
        return total(ce(product(h, w, one.dtype), y))

    case = (8 * H).astype("bfloat16"), W.astype("bfloat16"), np.float32(1), Y
    check_promise(function, [case], everything, "")


def test_a_float32_kernel_stays_float32(everything):
    case = H.astype("bfloat16"), W + 30, Y
    check_promise(lambda h, w, y: ce(h @ w, y).mean(), [case], everything, "linear_")


def rms(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)


def standardized(x):
    return rms(x - x.mean(-1, keepdims=True))


FLOAT32_AROUND_A_NORM = {
    "scale and bias": lambda x, r, v: standardized(x.astype(v.dtype)) * (v + 1000) + (v - 1000),
    "residual": lambda x, r, v: standardized(x.astype(v.dtype) + (r + 1000)),
    "sum of 16-bit arrays": lambda x, r, v: standardized(
        x.astype(v.dtype) + (r + 100).astype(x.dtype).astype(v.dtype)
    ),
    "update's scale": lambda x, r, v: standardized(r + x.astype(v.dtype) * (1 + v / 1000)),
    "gate": lambda x, r, v: rms(x.astype(v.dtype)) * jax.nn.silu(r),
}


@pytest.mark.parametrize("function", FLOAT32_AROUND_A_NORM.values(), ids=FLOAT32_AROUND_A_NORM)
def test_float32_around_a_norm_stays_float32(function, everything):
    check_promise(function, [(Z.astype("bfloat16"), Z[::-1], B)], everything, "norm")


def precisions_by_width(function, *arguments):
    """Returns the precisions of the products with an axis of 8, and of those with one of 12."""
    found = {8: set(), 12: set()}
    for line in jax.jit(function).lower(*arguments).as_text().splitlines():
        for width, precisions in found.items():
            if "dot_general" in line and re.search(rf"[<x]{width}x", line):
                precisions.add("highest" if "HIGHEST" in line else "default")
    return found


@pytest.mark.parametrize(
    ("student", "teacher"), [("default", "highest"), ("highest", "default"), ("highest", "highest")]
)
def test_each_product_keeps_its_precision(student, teacher, everything):
    def loss(h, w, other_h, other_w):
        other = lax.stop_gradient(jnp.dot(other_h, other_w, precision=teacher))
        return divergence(jnp.dot(h, w, precision=student), other).mean()

    arguments = H, W, normal((TOKENS, 12)), normal((12, CLASSES))
    fused = jax_norms.fuse(loss, implementation=everything)
    assert_calls(fused, arguments, "distillation")
    found = precisions_by_width(jax.value_and_grad(fused, (0, 1)), *arguments)
    assert found == {8: {student}, 12: {teacher}}


def test_a_default_precision_that_is_set_inside_the_function_stays(everything):
    def loss(h, w, y):
        with jax.default_matmul_precision("highest"):
            return ce(h @ w, y).mean()

    fused = jax_norms.fuse(loss, implementation=everything)
    assert_calls(fused, (H, W, Y), "linear_")
    assert precisions_by_width(jax.value_and_grad(fused, (0, 1)), H, W, Y)[8] == {"highest"}


BESIDE_A_LARGE_LOGIT = {
    "the label's logit": lambda z, y: (take(z, y), jax.nn.logsumexp(z, -1)),
    "the label's logit and the loss": lambda z, y: (take(z, y), ce(z, y).mean()),
    "a one-hot logit": lambda z, y: (
        jnp.where(jax.nn.one_hot(y, CLASSES) > 0, z, 0).sum(-1),
        ce(z, y),
    ),
    "the expected logit": lambda z, y: ((jax.nn.softmax(z) * z).sum(-1), ce(z, y)),
    "a weighted sum of logits": lambda z, y: (
        (changed(abs(Z), (..., 9), 1e-9) * z).sum(-1),
        jax.nn.logsumexp(z, -1),
    ),
    "the margin between two labels": lambda z, y: (take(z, y) - take(z, y[::-1]), ce(z, y)),
    "the shifted sum": lambda z, y: (jnp.exp(z - z.max(-1, keepdims=True)).sum(-1), ce(z, y)),
}


@pytest.mark.parametrize("function", BESIDE_A_LARGE_LOGIT.values(), ids=BESIDE_A_LARGE_LOGIT)
def test_no_value_is_rebuilt_from_larger_ones(function, everything):
    def by_token(z, y):
        return [value[..., None] for value in function(z, y)]

    cases = [(changed(Z, (1, 9), logit), Y) for logit in (1e6, 1e30, np.inf)]
    check_promise(by_token, cases, everything, None, gradients=False)


def test_smoothing_keeps_its_digits_when_all_logits_are_large(everything):
    def loss(z, y):
        log_p = jax.nn.log_softmax(z)
        return -(0.75 * take(log_p, y) + 0.25 * log_p.mean(-1))

    check_promise(loss, [(Z + 1e5, Y)], everything, "")


TINY = np.finfo(np.float32).tiny
MEANS = {
    "divided by the count": lambda losses, m: (losses * m).sum() / m.sum(),
    "selected and divided": lambda losses, m: jnp.where(m > 0, losses, 0).sum() / m.sum(),
    "mean with where": lambda losses, m: losses.mean(where=m > 0),
    "weights that sum to 1": lambda losses, m: (losses * (m / m.sum())).sum(),
    "a tiny floor": lambda losses, m: 8 * (losses * m).sum() / jnp.maximum(m.sum(), TINY),
    "a tiny addend": lambda losses, m: 1e3 * (losses * m).sum() / (m.sum() + TINY),
    "a floor of 1": lambda losses, m: (losses * m).sum() / jnp.maximum(m.sum(), 1),
    "a guard": lambda losses, m: jnp.where(m.sum() > 0, (losses * m).sum() / m.sum(), 0),
}
PER_TOKEN = {"cross-entropy": ce, "policy": lambda z, y: jnp.exp(-ce(z, y))}


@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("cross-entropy", "float32"), ("cross-entropy", "bool"), ("policy", "bool")]
)
def test_a_mean_over_no_tokens(name, dtype, mean, everything):
    def loss(h, w, y, mask):
        return mean(PER_TOKEN[name](h @ w, y), mask)

    cases = [(H, W, Y, mask.astype(dtype)) for mask in (np.zeros(TOKENS), MASK)]
    check_promise(loss, cases, everything, "")


def test_a_huge_teacher_with_its_own_temperature(implementation, all_pay):
    """The teacher's logits are scaled to the student's temperature, and must keep their peak."""
    fused = jax_norms.fuse(lambda z, t: divergence(z / 1.5, t), implementation=implementation)
    teacher = 1e30 * normal(Z.shape, seed=1)
    assert_calls(fused, (Z, teacher), "distillation_loss")
    assert_close(jax.jit(fused)(Z, teacher), wide(ce(Z / 1.5, teacher.argmax(-1))))


@pytest.mark.parametrize("selects", [False, True], ids=["product", "where"])
def test_class_weights_in_a_mean_over_no_tokens_give_gradients_of_0(selects, everything):
    def loss(z, class_weights, mask):
        losses = -(jax.nn.log_softmax(z) * jax.nn.one_hot(Y, CLASSES) * class_weights).sum(-1)
        factor = mask.astype(z.dtype)
        return (jnp.where(mask, losses, 0) if selects else losses * factor).sum() / factor.sum()

    fused, arguments = jax_norms.fuse(loss, implementation=everything), (Z, B, MASK & False)
    value, gradients = jax.jit(jax.value_and_grad(fused, (0, 1)))(*arguments)
    assert_calls(fused, arguments, "cross_entropy")
    assert np.isnan(value) and not any(map(np.any, gradients))


@pytest.mark.parametrize("of", [jnp.asarray, jax.nn.log_softmax, jax.nn.softmax])
@pytest.mark.parametrize("linear", [False, True])
def test_argmax_of_a_row_that_is_not_finite(linear, of, everything):
    def function(h, w, b, y):
        z = h @ w + b if linear else jnp.sin(h @ w) + b
        return ce(z, y).mean(), of(z).argmax(-1)

    entries = (9, np.nan), ([9, 70], np.nan), ([9, 70], np.inf), (..., -np.inf)
    cases = [(H, W, changed(B, index, value), Y) for index, value in entries]
    check_promise(function, cases, everything, "", gradients=False)


# Products with powers of two are exact. With others, XLA's own fused multiply-add can give NaN.
@pytest.mark.parametrize("factor", [2.0**100, 2.0**-100, 2.0**127, 2.0**-126])
@pytest.mark.parametrize("linear", [False, True])
def test_an_extreme_temperature(linear, factor, everything):
    def loss(h, w, y):
        return ce((h @ w if linear else jnp.sin(h @ w)) * factor, y).mean()

    # With the second, the logits are ordinary again.
    scales = 1 / 64, 1 / factor if 1e-35 < factor < 1e35 else 1 / 64
    fused = jax.jit(jax_norms.fuse(loss, implementation=everything))
    with jax.default_matmul_precision("highest"):
        for scale in scales:
            arguments = H * np.float32(scale), W, Y
            assert_close(fused(*arguments), wide(jax.jit(loss)(*arguments)))


@pytest.mark.parametrize("cap", [1e30, 1e-30])
def test_an_extreme_softcap(cap, everything):
    def loss(z, y):
        return ce(cap * jnp.tanh(z / cap), y).mean()

    check_promise(loss, [(Z, Y)], everything, None, gradients=False)


@pytest.mark.parametrize("name", ["optax", "take_along_axis", "indexing the logits"])
def test_logits_that_are_not_finite(name, everything):
    places = (1, 9), (1, Y[1]), 1
    cases = [(changed(Z, at, x), Y) for at in places for x in (-np.inf, np.inf, np.nan)]
    check_promise(PICKS[name], cases, everything, "")


@pytest.mark.parametrize("norm", [rms, standardized])
def test_a_norm_of_extreme_rows(norm, everything):
    entries = [((1, 9), x) for x in (np.inf, np.nan, 1e30)] + [(1, x) for x in (0, 1e-30, 2.0**60)]
    cases = [(changed(Z, at, x), B) for at, x in entries]
    check_promise(lambda x, scale: norm(x) * scale, cases, everything, "norm")


@pytest.mark.parametrize("with_argmax", [False, True])
@pytest.mark.parametrize(
    "log_prob", [lambda z, y: -ce(z, y), lambda z, y: jax.nn.log_softmax(z)[jnp.arange(4), y]]
)
def test_an_infinite_logit_gives_a_probability_of_0_or_nan_as_written(
    log_prob, with_argmax, everything
):
    def function(z, y):
        return jnp.exp(log_prob(z, y)), z.argmax(-1) if with_argmax else ()

    z = np.float32([[0, np.inf, 1], [0, np.inf, 1], [np.nan, np.inf, 1], [0, 1, 2]])
    check_promise(function, [(z, np.int32([0, 1, 2, 1]))], everything, "token_statistics")


def log_prob_of(z, y):
    return jnp.take_along_axis(jax.nn.log_softmax(z), y[..., None], -1)[..., 0]


def test_a_mask_after_a_slice_excludes_tokens_whose_loss_is_nan(everything):
    def function(hidden, kernel, labels, mask):
        losses = jnp.square(log_prob_of(hidden @ kernel, labels))
        return jnp.where(mask > 0, losses[:, 1:], 0).sum() / mask.sum()

    labels = np.int32([[1, -100, 2], [3, 4, -100]])
    arguments = normal((2, 3, 8)), normal((8, 8)), labels, np.float32(labels[:, 1:] >= 0)
    check_promise(function, [arguments], everything, "linear_token_loss")


def test_two_heads_of_one_example_keep_their_own_classes(everything):
    def function(a, b):
        picks = (
            (a * jax.nn.one_hot(jnp.int32(2), 4)).sum(),
            (b * jax.nn.one_hot(jnp.argmax(a) + 9, 16)).sum(),
        )
        return jax.nn.logsumexp(a) + jax.nn.logsumexp(b) - picks[0] - picks[1]

    check_promise(function, [(normal((4,)), normal((16,), seed=1))], everything, None)


def test_what_is_subtracted_from_each_token_is_not_summed_apart(everything):
    def function(z, labels, reference):
        return (log_prob_of(z, labels) - reference).sum()

    z, labels = np.zeros((32768, 8), np.float16), np.zeros(32768, np.int32)
    reference = np.full(32768, -np.log(8), np.float16)
    assert jax.jit(jax_norms.fuse(function, implementation=everything))(z, labels, reference) == 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, hot: -jnp.log((jax.nn.softmax(z) * (1 - hot)).sum(-1)),
        lambda z, hot: jnp.where(hot > 0, 0, jax.nn.log_softmax(z * (1 - 1e8 * hot))).sum(-1),
    ],
)
def test_a_sum_over_the_other_classes_keeps_its_digits(loss, everything):
    def function(z, labels):
        return loss(z, jax.nn.one_hot(labels, 8, dtype=z.dtype))

    labels = np.arange(4, dtype=np.int32)
    check_promise(
        function, [(normal((4, 8)) + 25 * np.eye(4, 8, dtype=np.float32), labels)], everything, None
    )
