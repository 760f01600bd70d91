"""Compares the ops on a softmax, with and without their output layer, with the reference.

Each check takes one source of logits for each model: `Logits`, or a `Layer`. Both put NaN in the
rows that are masked and in the padding.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import reference
from checks import assert_close, normal, value_and_vjp, wide
from loss_checks import random_labels

import jax_norms
from jax_norms._src.output_layer.arguments import FoundKernel


class Logits:
    prefix, options = "", {}

    def __init__(self, shape, dtype, mask=None, num_classes=None, seed=0, values=None):
        self.values = normal(shape, dtype, seed, deviation=3) if values is None else values
        self.mask, self.num_classes, self.dtype = mask, num_classes, np.dtype(dtype)
        if mask is not None:
            self.values[~mask] = np.nan
        self.values[..., num_classes or shape[-1] :] = np.nan
        self.arguments, self.logits = (self.values,), wide(self.values)

    def split(self, arguments, bias_name):
        return arguments, {}

    def check_gradients(self, got, d_logits, magnitude=None):
        assert_close(got[0], d_logits, self.dtype, magnitude)


class Layer:
    """An output layer with inputs of `shape`. Small integers make its logits exact in any dtype."""

    prefix = "linear_"

    def __init__(
        self, shape, classes, dtype, mask=None, num_classes=None, seed=0, bias=True, chunk_size=None
    ):
        random = np.random.default_rng(seed)
        self.mask, self.num_classes, self.dtype = mask, num_classes, np.dtype(dtype)
        precision = None if dtype == jnp.bfloat16 else "highest"
        self.options = {"chunk_size": chunk_size, "precision": precision}
        compute = np.float64 if dtype == np.float64 else np.float32
        # Sparse, so that the logits stay small at any width.
        sparse = random.random(shape) < 16 / shape[-1]
        self.hidden = (random.integers(-1, 2, shape) * sparse).astype(dtype)
        sizes = [(shape[-1], classes), *[(classes,)] * bias]
        parameters = [random.integers(-1, 2, size).astype(compute) for size in sizes]
        self.kernel, self.arguments = parameters[0], (self.hidden, *parameters)
        if mask is not None:
            self.hidden[~mask] = np.nan
        for parameter in parameters:
            parameter[..., num_classes or classes :] = np.nan

    @property
    def logits(self):
        return wide(self.hidden) @ wide(self.kernel) + sum(self.arguments[2:])

    def split(self, arguments, bias_name):
        return arguments[:2], dict(zip([bias_name], arguments[2:], strict=False))

    def check_gradients(self, got, d_logits, magnitude=None):
        hidden, kernel = (np.nan_to_num(wide(x)) for x in (self.hidden, self.kernel))
        flat = d_logits.reshape(-1, d_logits.shape[-1])
        expected = d_logits @ kernel.T, hidden.reshape(len(flat), -1).T @ flat, flat.sum(0)
        # The gradient of the logits is rounded to the dtype of hidden before the products.
        coarseness = max(
            float(jnp.finfo(self.dtype).eps) / float(np.finfo(self.kernel.dtype).eps) / 16, 1
        )
        for one, want, argument in zip(got, expected, self.arguments, strict=False):
            largest = max(np.abs(want).max(), np.abs(d_logits).max(), magnitude or 0)
            assert_close(one, want, argument.dtype, coarseness * largest)


class TiedLayer(Layer):
    """A layer whose kernel is marked as the transpose of a table, as `fuse` marks it."""

    def split(self, arguments, bias_name):
        (hidden, kernel), keywords = super().split(arguments, bias_name)
        return (hidden, FoundKernel(kernel, is_transposed=True)), keywords


def _compute_dtype(*sources):
    return np.float64 if any(source.dtype == np.float64 for source in sources) else np.float32


def _run(name, sources, cotangent, implementation, before=(), after=(), **options):
    """Returns the op's results, and the gradients of each source's arguments."""
    op, first = getattr(jax_norms, sources[0].prefix + name), sources[0]
    options |= first.options | {"mask": first.mask, "num_classes": first.num_classes}

    def function(*arguments):
        positional, named = [], {}
        for source, own, bias in zip(sources, arguments, ("bias", "teacher_bias"), strict=False):
            more, keywords = source.split(own, bias)
            positional, named = [*positional, *more], named | keywords
        return op(*before, *positional, *after, **named, **options, implementation=implementation)

    return value_and_vjp(function, tuple(source.arguments for source in sources), cotangent)


def labels_for(source, *more_axes):
    *rows, classes = source.logits.shape
    return random_labels((*rows, *more_axes), source.num_classes or classes)


def _selected(source):
    return np.ones(source.logits.shape[:-1], bool) if source.mask is None else source.mask


def _check_loss(name, sources, expected, implementation, reduction, weights, after=(), **options):
    losses, *gradients = expected
    dtype, factor = (
        _compute_dtype(*sources),
        _selected(sources[0]) * wide(1 if weights is None else weights),
    )
    if reduction == "mean" and factor.any():
        factor = factor / factor.sum()
    cotangent = normal(losses.shape, dtype, 3) if reduction == "none" else np.ones((), dtype)
    options |= {"reduction": reduction, "weights": weights}
    loss, got = _run(name, sources, cotangent, implementation, after=after, **options)
    # A divergence is a difference of logarithms, however small it is.
    least = (factor.max() if reduction == "none" else factor.sum()) * (name != "cross_entropy")
    total = factor * losses if reduction == "none" else np.sum(factor * losses)
    assert_close(loss, total, dtype, max(np.abs(total).max(), least))
    factor = (factor * cotangent)[..., None]
    for source, own, gradient in zip(sources, got, gradients, strict=True):
        largest = np.abs(factor * gradient).max(initial=np.abs(factor).max() * (len(sources) > 1))
        source.check_gradients(own, factor * gradient, largest)


def check_hard_labels(
    source, implementation, reduction="mean", weights=None, labels=None, **options
):
    labels = labels_for(source) if labels is None else labels
    expected = reference.cross_entropy(
        source.logits, labels, _selected(source), num_classes=source.num_classes, **options
    )
    arguments = implementation, reduction, weights, [labels]
    _check_loss("cross_entropy", [source], expected, *arguments, **options)


def check_soft_cross_entropy(
    source, targets, implementation, reduction="mean", weights=None, **options
):
    expected = reference.soft_cross_entropy(
        source.logits, targets.logits, _selected(source), num_classes=source.num_classes, **options
    )
    arguments = implementation, reduction, weights
    _check_loss("soft_cross_entropy", [source, targets], expected, *arguments, **options)


def probabilities_for(source, dtype):
    """Returns soft targets for `source`. Many are 0, and a row does not sum to 1."""
    shape = source.logits.shape
    values = (np.maximum(normal(shape, seed=8), 0) * 3 / shape[-1]).astype(dtype)
    return Logits(shape, dtype, source.mask, source.num_classes, values=values)


def check_distillation(student, teacher, implementation, reduction="mean", weights=None, **options):
    if options.get("label_weight"):
        options["labels"] = labels_for(student)
    expected = reference.distillation_loss(
        student.logits,
        teacher.logits,
        _selected(student),
        num_classes=student.num_classes,
        **options,
    )
    arguments = implementation, reduction, weights
    _check_loss("distillation_loss", [student, teacher], expected, *arguments, **options)


def _expected_statistics(source, labels, options):
    several = labels.reshape(*source.logits.shape[:-1], -1)
    return reference.TokenStatistics(
        source.logits, several, _selected(source), num_classes=source.num_classes, **options
    )


def _check_statistics(got, expected, labels, dtype):
    size = max(np.abs(expected.row.z[np.isfinite(expected.row.z)]).max(), 1)
    assert_close(got.log_prob, expected.log_prob.reshape(labels.shape), dtype, size)
    assert_close(got.logsumexp, expected.logsumexp, dtype, size)
    assert_close(got.entropy, expected.entropy, dtype, size)
    assert got.argmax.dtype == np.int32
    # Rounding a capped logit may make it the equal of a later, larger one.
    found = np.take_along_axis(expected.row.z, got.argmax[..., None], -1)
    assert_close(found.astype(dtype), expected.row.z.max(-1, keepdims=True), magnitude=size / 8)
    assert (got.argmax <= expected.argmax).all()


def check_token_statistics(source, implementation, labels_per_row=(), **options):
    labels, dtype = labels_for(source, *labels_per_row), _compute_dtype(source)
    expected = _expected_statistics(source, labels, options)
    rows = expected.entropy.shape
    cotangents = [
        normal(shape, dtype, seed) for seed, shape in enumerate([labels.shape, rows, rows])
    ]
    cotangent = jax_norms.TokenStatistics(*cotangents, np.zeros(rows, jax.dtypes.float0))
    got, (gradients,) = _run(
        "token_statistics", [source], cotangent, implementation, after=[labels], **options
    )
    _check_statistics(got, expected, labels, dtype)
    d_log_prob = wide(cotangents[0]).reshape(expected.log_prob.shape)
    d_logits = expected.gradient(d_log_prob, *map(wide, cotangents[1:]))
    source.check_gradients(gradients, d_logits, 4 * np.abs(d_logits).max())


def polynomial_loss(statistics, weight):
    bonus = statistics.entropy * statistics.logsumexp / 8
    return (weight * statistics.log_prob**2).sum() / 16 - bonus


def check_token_loss(layer, implementation, labels_per_row=(), reduction="mean", **options):
    labels, dtype = labels_for(layer, *labels_per_row), _compute_dtype(layer)
    expected, selected = _expected_statistics(layer, labels, options), _selected(layer)
    weight = normal(labels.shape, dtype, 5)
    fields = expected.log_prob.reshape(labels.shape), expected.logsumexp, expected.entropy
    ones = [np.ones(x.shape, dtype) for x in fields]  # They must reach no gradient.
    ignored = jax_norms.TokenStatistics(*ones, np.zeros(selected.shape, jax.dtypes.float0))
    run = functools.partial(_run, "token_loss", [layer], (np.ones((), dtype), ignored))
    arguments = implementation, [polynomial_loss], [labels, weight]
    (loss, got), (gradients,) = run(*arguments, reduction=reduction, **options)

    _check_statistics(got, expected, labels, dtype)
    factor = selected / (max(selected.sum(), 1) if reduction == "mean" else 1)
    weight = wide(weight).reshape(expected.log_prob.shape)
    terms = (weight * expected.log_prob**2).sum(-1) / 16, -expected.entropy * expected.logsumexp / 8
    assert_close(loss, np.sum(factor * sum(terms)), dtype, np.sum(factor * np.abs(terms)))
    slopes = weight * expected.log_prob / 8, -expected.entropy / 8, -expected.logsumexp / 8
    d_logits = expected.gradient(*slopes) * factor[..., None]
    layer.check_gradients(gradients, d_logits, 4 * np.abs(d_logits).max())
