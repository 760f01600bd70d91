"""The form in which `fuse` takes an output layer, the tokens that it skips, and what it keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import normal
from fuse_checks import (
    assert_alike,
    check_fused,
    equations_of,
    reasons_left,
    replaced_by,
    values_and_gradients,
)
from jax import lax
from jax.nn import log_softmax, softmax
from promise import check_promise

import jax_norms
from jax_norms._src.explain.launches import program
from jax_norms._src.fuse.rules import cross_entropy, loss_matches, token_loss

ce = optax.softmax_cross_entropy_with_integer_labels
CE, STATISTICS = "linear_cross_entropy", "linear_token_statistics"
DISTILLATION, SUM = "linear_distillation_loss", "linear_token_loss"


def kl(z, teacher):
    return jnp.sum(softmax(teacher) * (log_softmax(teacher) - log_softmax(z)), -1)


def dpo(log_probs):
    return -jax.nn.log_sigmoid(jnp.diff(log_probs.sum(-1)) / 4).mean()


def spy_on(monkeypatch, module, name):
    """Returns a list that gets the keywords of each call that `fuse` makes of this function."""
    calls, function = [], getattr(module, name)

    def spy(**keywords):
        calls.append(keywords)
        return function(**keywords)

    monkeypatch.setattr(module, name, spy)
    return calls


# The policy, at real sizes.


def layer(tokens=2048, width=512, kernel_dtype=jnp.bfloat16):
    hidden = jax.ShapeDtypeStruct((8, tokens, width), jnp.bfloat16)
    return hidden, jax.ShapeDtypeStruct((width, 2**18), kernel_dtype)


def logits(h, k, **options):
    return jnp.matmul(h, k.astype(h.dtype), **options).astype(jnp.float32)


def losses(z, label=0):
    return ce(z, jnp.full(z.shape[:-1], label))


def mean(h, k):
    return losses(logits(h, k)).mean()


def given_teacher(h, k):
    return kl(z := logits(h, k), jnp.sin(lax.iota(z.dtype, z.size)).reshape(z.shape))


def looped(loss, wrap=lambda f: f):
    return lambda h, k: lax.map(wrap(lambda h: loss(h, k)), h).sum()


def narrow_softmax(h, k):
    return losses((logits(h, k) + jnp.arange(k.shape[1], dtype=jnp.float32)).astype(h.dtype)).sum()


saving_all = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.everything_saveable)
# Each has a loss, and the function that takes its place.
FORMS = {
    "a sum": (mean, CE),
    "float32 logits": (
        lambda h, k: losses(logits(h, k, preferred_element_type=jnp.float32)).mean(),
        CE,
    ),
    "no gradient": (lambda h, k: lax.stop_gradient(losses(logits(h, k))), STATISTICS),
    "each token's": (lambda h, k: losses(logits(h, k)), STATISTICS),
    "DPO": (lambda h, k: dpo(losses(logits(h, k))), STATISTICS),
    "in a loop": (looped(mean), STATISTICS),
    "a policy loss in a loop": (
        looped(lambda h, k: jnp.exp(-losses(logits(h, k))).sum()),
        STATISTICS,
    ),
    "a checkpoint in a loop": (looped(mean, jax.checkpoint), CE),
    "a checkpoint that saves, in a loop": (looped(mean, saving_all), STATISTICS),
    "a loop in a checkpoint": (jax.checkpoint(looped(mean)), STATISTICS),
    "a given teacher": (lambda h, k: given_teacher(h, k).mean(), DISTILLATION),
}


@pytest.mark.parametrize("prefer", ["speed", "memory"])
@pytest.mark.parametrize(("function", "op"), FORMS.values(), ids=FORMS)
def test_the_form_that_is_taken(function, op, prefer, monkeypatch):
    calls = spy_on(monkeypatch, loss_matches, STATISTICS)
    assert replaced_by(jax_norms.fuse(function, prefer=prefer), *layer())[0] == [op]
    assert [call["recompute"] for call in calls] == [prefer == "memory"] * (op == STATISTICS)


LEFT_FOR_SPEED = {
    "few tokens": (mean, layer(256, 4096), "cross_entropy", "too few tokens"),
    "few tokens for DPO": (FORMS["DPO"][0], layer(512, 4096), "token_statistics", "too few tokens"),
    "few tokens in a checkpoint in a loop": (
        looped(mean, jax.checkpoint),
        layer(1024, 4096),
        "cross_entropy",
        "too few tokens",
    ),
    "wider logits in a loop": (looped(narrow_softmax), layer(), "cross_entropy", "wider logits"),
    "each token's divergence": (given_teacher, layer(), "distillation_loss", "more than once"),
    "two labels": (
        lambda h, k: dpo(losses(z := logits(h, k)) * losses(z, 1)),
        layer(),
        "token_statistics",
        "more than once",
    ),
}


@pytest.mark.parametrize("name", LEFT_FOR_SPEED)
def test_a_product_that_stays_unless_memory_is_preferred(name):
    function, arguments, op, why = LEFT_FOR_SPEED[name]
    assert set(replaced_by(jax_norms.fuse(function), *arguments)[0]) == {op}
    (reason,) = reasons_left(jax_norms.fuse(function), *arguments)
    assert why in reason and 'prefer="memory"' in reason
    ops, left = replaced_by(jax_norms.fuse(function, prefer="memory"), *arguments)
    assert ops and all(op.startswith("linear_") for op in ops) and "dot_general" not in left


@pytest.mark.parametrize(
    ("function", "arguments", "op"),
    [
        (mean, layer(512, 4096), CE),
        (mean, layer(256, 4096, jnp.float32), CE),
        (lambda h, k: mean(h, lax.stop_gradient(k)), layer(256, 4096), CE),
        (FORMS["no gradient"][0], layer(256, 4096), STATISTICS),
        (looped(mean), layer(1024, 4096), STATISTICS),
        (lambda h, k: dpo(losses(logits(h, k)[:, 512:])), layer(1024, 4096), STATISTICS),
    ],
    ids=[
        "as many as the width",
        "a float32 kernel",
        "a frozen kernel",
        "no gradient",
        "in a loop",
        "a slice of more",
    ],
)
def test_few_tokens_that_cost_no_memory(function, arguments, op):
    assert replaced_by(jax_norms.fuse(function), *arguments)[0] == [op]


def bytes_kept(function, *arguments):
    """Returns the size of what the backward pass is given."""
    kept = jax.eval_shape(lambda *arguments: jax.vjp(function, *arguments)[1], *arguments)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))


@pytest.mark.parametrize("name", ["DPO", *(name for name in FORMS if "loop" in name)])
def test_what_is_kept_for_the_backward_pass(name):
    function, (hidden, kernel) = FORMS[name][0], layer()
    speed, memory = (
        bytes_kept(jax_norms.fuse(function, prefer=prefer), hidden, kernel)
        for prefer in ("speed", "memory")
    )
    copies = 3 * kernel.size * kernel.dtype.itemsize  # The loops have 8 iterations.
    assert memory < copies
    assert speed < copies + 2 * 8 * 2048 * kernel.shape[1]


# Values and gradients, at small sizes.

CLASSES = 11
HIDDEN, KERNEL = normal((2, 5, 8)), normal((8, CLASSES), deviation=0.5)
BIAS, TEACHER, OLD = normal((CLASSES,)), normal((2, 5, CLASSES), seed=4), normal((2, 5), seed=3)
LABELS = np.random.default_rng(0).integers(CLASSES, size=(2, 5), dtype=np.int32)
MASK = np.array([[0, 1, 1, 0, 1], [0, 0, 1, 1, 0]], bool)

# Each has a function of 16-bit operands and a float32 bias, and says what is kept in float32.
WIDE = {
    "preferred": (lambda h, k, b: jnp.dot(h, k, preferred_element_type=b.dtype), True, None),
    "widened": (lambda h, k, b: h.astype(b.dtype) @ k.T.astype(b.dtype).T, True, None),
    "a bias": (lambda h, k, b: (h @ k).astype(b.dtype) + b, False, True),
    "rounded only after the bias": (
        lambda h, k, b: (jnp.dot(h, k, preferred_element_type=b.dtype) + b).astype(h.dtype),
        True,
        True,
    ),
    "a rounded bias": (lambda h, k, b: h @ k + b.astype(h.dtype), False, False),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", WIDE)
def test_float32_beside_16_bit_operands(name, dtype, everything, monkeypatch):
    product, wide_product, wide_bias = WIDE[name]

    def function(h, k, b):
        return ce(product(h, k, b).astype(b.dtype), LABELS).mean()

    calls = spy_on(monkeypatch, cross_entropy, CE)
    case = (8 * HIDDEN).astype(dtype), KERNEL.astype(dtype), BIAS - 17
    check_promise(function, [case], everything, CE)
    is_widened = wide_product and dtype == "float16"  # The next test shows why.
    assert calls[0]["hidden"].dtype == ("float32" if is_widened else dtype)
    assert calls[0]["kernel"].kernel.dtype == dtype
    assert ("preferred_element_type" in calls[0]) == (wide_product and not is_widened)
    assert wide_bias is None or calls[0]["bias"].dtype == ("float32" if wide_bias else dtype)


def test_the_gradient_of_float32_logits_does_not_underflow_in_float16(everything):
    def function(h, k):
        return ce(jnp.dot(h, k, preferred_element_type=jnp.float32), LABELS).sum() / 2**26

    arguments = (HIDDEN * 8192).astype("float16"), (KERNEL / 8192).astype("float16")
    fused = jax_norms.fuse(function, implementation=everything)
    assert replaced_by(fused, *arguments)[0] == [CE]
    got, expected = (np.float32(jax.jit(jax.grad(f, 1))(*arguments)) for f in (fused, function))
    np.testing.assert_allclose(got, expected, atol=0.01 * np.abs(expected).max())


def entropy(z):
    return -jnp.sum(softmax(z) * log_softmax(z), -1)


def is_right(z):
    return lax.stop_gradient(z).argmax(-1) == LABELS


def after_a_shift(mask):
    return np.pad(mask[:, 1:], [(0, 0), (0, 1)])


# Each has a function of the logits and a mask, and the tokens that it needs. None stands for all.
MASKED = {
    "a product": (lambda z, m: dpo(ce(z, LABELS) * m), MASK),
    "a choice": (lambda z, m: dpo(jnp.where(~m, OLD, ce(z, LABELS))), MASK),
    "a dot": (lambda z, m: jnp.tanh(jnp.einsum("bt,bt->b", ce(z, LABELS), m / 16)), MASK),
    "on one-hot labels": (
        lambda z, m: jnp.sum(log_softmax(z) * jax.nn.one_hot(LABELS, CLASSES) * m[..., None], -1),
        MASK,
    ),
    "a shift": (lambda z, m: dpo(ce(z, LABELS)[:, :-1] * m[:, 1:]), after_a_shift(MASK)),
    "a ratio for each sequence": (
        lambda z, m: jnp.exp(((-ce(z, LABELS) - OLD) * m).sum(1) / m.sum(1)),
        MASK,
    ),
    "metrics with masks of their own": (
        lambda z, m: (dpo(ce(z, LABELS) * m), (z.argmax(-1) == LABELS) & m, entropy(z) * m[:1]),
        MASK | MASK[:1],
    ),
    "a divergence": (lambda z, m: dpo(kl(z, TEACHER) * m), MASK),
    "an accuracy beside a sum": (
        lambda z, m: (jnp.sum(ce(z, LABELS) * m), jnp.sum(is_right(z) * m[:1])),
        MASK | MASK[:1],
    ),
    "an accuracy without a mask": (lambda z, m: (jnp.sum(ce(z, LABELS) * m), is_right(z)), None),
    "a sum that masked tokens add to": (
        lambda z, m: (jnp.exp(-ce(z, LABELS) * m).sum(), is_right(z) * m),
        None,
    ),
    "a metric without a mask": (lambda z, m: (dpo(ce(z, LABELS) * m), entropy(z).mean()), None),
    "a mask from the loss": (lambda z, m: dpo((v := ce(z, LABELS)) * (v > 2)), None),
    # These would be infinite for a token that is skipped.
    "an exponential": (lambda z, m: dpo(jnp.exp(90 - 64 * ce(z / 64, LABELS)) * m), None),
    "a divisor": (lambda z, m: dpo(OLD / ce(z, LABELS) * m), None),
    "a logarithm": (lambda z, m: dpo(jnp.log(entropy(z)) * m), None),
    "a square after a sum": (
        lambda z, m: dpo(((ce(z / 16, LABELS) - 2) * 2.0**64) ** 2 * m / 2.0**126),
        None,
    ),
}


@pytest.fixture
def masks_used(monkeypatch):
    """Lists the mask of each call that gives each token's results, as the program runs."""
    masks = []

    def spy(function, *arguments, **keywords):
        if keywords["mask"] is not None:
            jax.debug.callback(masks.append, keywords["mask"])
        return function(*arguments, **keywords)

    for module, name in (loss_matches, STATISTICS), (loss_matches, DISTILLATION), (token_loss, SUM):
        monkeypatch.setattr(module, name, functools.partial(spy, getattr(module, name)))
    return masks


def assert_masks(masks, expected):
    jax.effects_barrier()
    assert bool(masks) == (expected is not None)
    for mask in masks:
        np.testing.assert_array_equal(mask, expected)
    masks.clear()


@pytest.mark.parametrize(("loss", "needed"), MASKED.values(), ids=MASKED)
def test_tokens_that_are_skipped(loss, needed, everything, masks_used):
    def function(hidden, kernel, mask):
        return loss(hidden @ kernel, mask)

    (op,) = check_fused(function, [HIDDEN, KERNEL, MASK], everything, None)
    assert op in (STATISTICS, DISTILLATION, SUM)
    assert_masks(masks_used, needed)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["alone", "in a checkpoint"])
def test_a_float_mask_skips_tokens_unless_it_is_differentiated(wrap, everything, masks_used):
    def function(hidden, kernel, mask):
        step = wrap(lambda one: dpo(ce(one[0] @ kernel, LABELS) * one[1]))
        return lax.map(step, (jnp.stack([hidden, -hidden]), jnp.stack([mask, mask]))).sum()

    def second(f):
        return jax.grad(lambda *arguments: jnp.sum(jax.grad(f)(*arguments) ** 2), 2)

    fused = jax_norms.fuse(function, implementation=everything)
    for transform, needed in [(jax.grad, MASK), (lambda f: jax.grad(f, 2), True), (second, True)]:
        with jax.default_matmul_precision("highest"):
            got, expected = (
                jax.jit(transform(f))(HIDDEN, KERNEL, np.float32(MASK)) for f in (fused, function)
            )
        assert_alike(got, expected)
        assert_masks(masks_used, needed)


def test_a_policy_and_its_reference_both_skip_tokens(everything, masks_used):
    def function(hidden, kernel, reference, mask):
        own, other = (ce(hidden @ one, LABELS) for one in (kernel, reference))
        return dpo((lax.stop_gradient(other) - own) * mask)

    check_fused(
        function, [HIDDEN, KERNEL, KERNEL[::-1], MASK], everything, [STATISTICS] * 2, ["reduce_max"]
    )
    jax.effects_barrier()
    assert len(masks_used) == 2
    assert_masks(masks_used, MASK)


@pytest.mark.parametrize("prefer", ["speed", "memory"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["alone", "in a checkpoint"])
def test_in_a_loop(wrap, prefer, everything):
    def function(hidden, kernel, labels, mask):
        def step(total, one):
            return total / 2 + jnp.where(one[2], ce(one[0] @ kernel, one[1]), 0).sum(), None

        return lax.scan(wrap(step), 0.0, (hidden, labels, mask))[0]

    junk = np.where(MASK[..., None], HIDDEN, np.nan), KERNEL, np.where(MASK, LABELS, -100), MASK
    fused = jax_norms.fuse(function, implementation=everything, prefer=prefer)
    expected = values_and_gradients(function, HIDDEN, KERNEL, LABELS, MASK)
    assert_alike(values_and_gradients(fused, *junk), expected)


def with_its_logits(h, k):
    z = (h @ k).astype(jnp.float32)
    return ce(z[:, 1:], LABELS[:, 1:]).mean(), z, lax.stop_gradient(z[:, -1])


def test_logits_among_the_results_cost_nothing_if_they_are_dropped(everything):
    check_fused(with_its_logits, [HIDDEN, KERNEL], everything, [CE], ["reduce_max"])
    fused = jax_norms.fuse(with_its_logits, implementation=everything)
    ops, left = replaced_by(jax.grad(lambda *layer: fused(*layer)[0], (0, 1)), HIDDEN, KERNEL)
    assert set(ops) == {CE} and "dot_general" not in left


def test_logits_that_leave_an_inner_function_are_not_computed_twice(everything):
    def function(hidden, kernel):
        loss, z, _ = jax.checkpoint(with_its_logits)(hidden, kernel)
        return loss + jnp.sin(z).sum()

    check_fused(function, [HIDDEN, KERNEL], everything, ["cross_entropy"], ["reduce_max"])


GIVEN_TEACHER = {
    "with its gradient": lambda z, t: kl(z, t).mean(),
    "reverse": lambda z, t: jnp.mean(kl(t, z), where=MASK),
    "with labels and a temperature": lambda z, t: jnp.mean(
        kl(z / 2, lax.stop_gradient(t) / 2) + ce(z, LABELS)
    ),
    "padded and capped": lambda z, t: kl(z[..., :7], 2 * jnp.tanh(t[..., :7] / 2)).sum(),
    "read elsewhere": lambda z, t: (kl(z, t).mean(), jnp.sin(t)),
}


@pytest.mark.parametrize("loss", GIVEN_TEACHER.values(), ids=GIVEN_TEACHER)
def test_a_teacher_whose_logits_are_given(loss, everything):
    def function(hidden, kernel, teacher):
        return loss(hidden @ kernel, teacher)

    gone = "dot_general", "reduce_max"
    check_fused(function, [HIDDEN, KERNEL, TEACHER], everything, [DISTILLATION], gone)


@pytest.mark.parametrize(
    ("loss", "ops"),
    [
        (lambda z, t: kl(z / 2, t).mean(), ["distillation_loss"]),
        (lambda z, t: kl(t, lax.stop_gradient(z)).mean(), ["distillation_loss"]),
        (lambda z, t: jnp.mean(kl(t, z) + ce(t, LABELS)), [DISTILLATION, "token_statistics"]),
    ],
    ids=["two temperatures", "only the teacher has a layer", "labels on the given logits"],
)
def test_given_logits_that_one_call_cannot_take(loss, ops, everything):
    check_fused(lambda h, k, t: loss(h @ k, t), [HIDDEN, KERNEL, TEACHER], everything, ops, ())


def with_its_terms(z, teacher):
    soft = kl(z / 2, teacher / 2).mean()
    hard = optax.softmax_cross_entropy(z, jax.nn.one_hot(LABELS, CLASSES) * MASK[..., None]).mean()
    return 2 * soft + hard / 2, soft, hard


@pytest.mark.usefixtures("small_thresholds", "quick_compiles")
@pytest.mark.parametrize("is_read", [False, True], ids=["alone", "read elsewhere"])
def test_logits_that_are_widened_and_then_sliced_are_read_in_16_bits(is_read, monkeypatch):
    def function(hidden, kernel, teacher):
        z = (hidden @ kernel).astype(teacher.dtype)[:, 1:]
        return with_its_terms(z, teacher), jnp.sin(z) if is_read else ()

    monkeypatch.setattr(loss_matches, "_MIN_CLASSES", CLASSES)
    calls = [
        spy_on(monkeypatch, loss_matches, x) for x in ("distillation_loss", "token_statistics")
    ]
    case = normal((2, 6, 8), "bfloat16"), KERNEL.astype("bfloat16"), TEACHER
    check_promise(function, [case], None, "distillation_loss")
    assert [call[0]["logits"].dtype for call in calls] == ["bfloat16"] * 2
    equations = equations_of(program(jax_norms.fuse(function), *case))
    products = [e.outvars[0].aval.shape for e, _ in equations if e.primitive.name == "dot_general"]
    assert products == [(2, 6 if is_read else 5, CLASSES)]


def test_a_teachers_logits_are_read_in_their_own_dtype(everything, monkeypatch):
    def function(hidden, kernel, teacher):
        return kl((hidden @ kernel)[:, 1:], teacher.astype(hidden.dtype)[:, 1:])

    calls = spy_on(monkeypatch, loss_matches, DISTILLATION)
    check_promise(function, [(HIDDEN, KERNEL, TEACHER.astype("bfloat16"))], everything, "linear_")
    assert calls[0]["teacher_hidden"].dtype == "bfloat16"
