"""Every op matches the reference on drawn shapes, axes, dtypes and options.

Each example is a compilation, so there are few. `JAX_NORMS_EXAMPLES=200` runs that many for each
op, and shrinks one that fails. The draws are seeded.
"""

import functools
import os
import zlib

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from direct_calls import force
from hypothesis import strategies as st
from loss_checks import (
    POINTWISE_LOSSES,
    check_cross_entropy,
    check_pointwise,
    check_sparsemax,
    random_labels,
    random_mask,
    random_pair,
)
from neighbour_checks import check_batch_residual, check_gate, check_rotary, check_update_scale
from norm_checks import (
    check_add_norm,
    check_batch_norm,
    check_group_norm,
    check_norm,
    norm_parameters,
)
from softmax_checks import (
    Layer,
    Logits,
    check_distillation,
    check_hard_labels,
    check_soft_cross_entropy,
    check_token_loss,
    check_token_statistics,
    probabilities_for,
)

EXAMPLES = int(os.environ.get("JAX_NORMS_EXAMPLES", 0))
NARROW = ["bfloat16", "float32", "float16"]
# Families that small inputs otherwise seldom reach.
TILES = ["resident_tiles", "streamed_tiles"]
FAMILIES = {
    **{
        f"{add}{name}_norm": ["persistent_rows"]
        for add in ("", "add_")
        for name in ("layer", "rms")
    },
    **{f"{name}_norm-axes": ["row_tiles", "column_tiles", *TILES] for name in ("layer", "rms")},
    **{f"{name}_norm": ["cooperative_tiles", *TILES] for name in ("group", "instance")},
    "batch_norm_training": TILES,
    "batch_norm_inference": ["streamed_tiles"],
    "cross_entropy": ["row_per_thread", "staged_rows"],
    "cross_entropy-axis": ["column_per_thread", "split_columns"],
}


class Draws:
    """The choices of one example, whose arrays have up to about 2^`bits` elements."""

    def __init__(self, data, bits):
        self.data, self.bits = data, bits

    def choice(self, label, values):
        return self.data.draw(st.sampled_from(list(values)), label=label)

    def options(self, **choices):
        return {name: self.choice(name, values) for name, values in choices.items()}

    def length(self, bits):
        """Plans change at powers of two and at three times them, and with the alignment."""
        base = self.choice("length near", [2**bits, 3 * 2**bits // 4])
        step = self.choice("plus", [0, 1, -1, 8, -8, 4, 2, base // 32 * 8, base // 5])
        return max(base + step, 1) if abs(step) < base else max(base, 1)

    def shape(self, rank, first=0):
        """The axis `first` takes its share of the elements before the others."""
        left = self.bits - self.choice("bits unused", [0, 1, 2, 4, 8])
        lengths = {}
        for axis in sorted(range(rank), key=lambda axis: axis != first % rank):
            shares = sorted(range(left + 1), key=lambda bits: abs(bits - left // 2))
            bits = left if len(lengths) == rank - 1 else self.choice("bits", shares)
            lengths[axis], left = self.length(bits), left - bits
        shape = [lengths[axis] for axis in range(rank)]
        hypothesis.note(f"shape {shape}")
        return shape

    def shape_around_axis(self, ranks, axes=None):
        """A shape, and one of its axes, which may be negative."""
        rank = self.choice("rank", ranks)
        axis = self.choice("axis", axes or [-1, *range(rank)])
        return self.shape(rank, axis), axis

    def dtypes(self, count, names=None):
        """All alike, which has kernels of its own, or mixed."""
        names = names or (["float64", "float64", *NARROW] if jax.config.jax_enable_x64 else NARROW)
        if self.choice("mixed dtypes", [False, False, True]):
            return [jnp.dtype(self.choice("dtype", names)) for _ in range(count)]
        return [jnp.dtype(self.choice("dtype", names))] * count


def norm_input(draw, shape, parameter_shape):
    """`x`, its scale and bias, and the options that all norms have."""
    x_dtype, dtype = draw.dtypes(2)
    # A float64 gradient of float32 arithmetic would not have the digits to match.
    parameter_dtypes = ["float64"] * (np.float64 in (x_dtype, dtype)) + ["float32", *NARROW]
    parameter_dtype = jnp.dtype(draw.choice("parameter dtype", parameter_dtypes))
    both = norm_parameters(tuple(parameter_shape), x_dtype, parameter_dtype)
    parameters = [p if draw.choice("parameter given", [True, True, False]) else None for p in both]
    x = normal(tuple(shape), x_dtype, mean=draw.choice("mean", [0.5, 0, -20]), deviation=2)
    options = draw.options(epsilon=[1e-5, 1e-6, 0.1], activation=[None, "silu", "relu"])
    return x, parameters, options | {"dtype": dtype}


def row_norm(name, draw, implementation):
    shape = draw.shape(draw.choice("rank", [2, 3]), -1)
    # Parameters of full rank may vary along the leading axes too.
    leading = draw.choice("parameters", [(), (shape[0], *[1] * (len(shape) - 2))])
    x, parameters, options = norm_input(draw, shape, (*leading, shape[-1]))
    options |= draw.options(scale_offset=[0.0, 1.0])
    check_norm(name, x, *parameters, implementation, **options)


def norm_over_any_axes(name, draw, implementation):
    rank = draw.choice("rank", [3, 4])
    axes = draw.choice("axes", [(1,), (0,), (-2,), (1, 2), (0, 1), (0, 2)])
    shape = draw.shape(rank, axes[0])
    shape[-1] = max(shape[-1], 2)  # Or these are only rows.
    x, parameters, options = norm_input(draw, shape, [shape[axis] for axis in axes])
    options |= draw.options(scale_offset=[0.0, 1.0])
    check_norm(name, x, *parameters, implementation, axes, **options)


def add_norm(name, draw, implementation):
    rows, width = draw.shape(2, -1)
    x_dtype, residual_dtype, dtype = alike_in_arithmetic(draw, 3)
    options = draw.options(epsilon=[1e-5, 0.1], scale_offset=[0.0, 1.0])
    # The check measures errors against the largest result, which in a narrower row can be near 0.
    shape = rows, max(width, 8)
    check_add_norm(name, shape, x_dtype, residual_dtype, implementation, dtype, **options)


def group_norm(instances, draw, implementation):
    shape, axis = draw.shape_around_axis([3, 4], [-1, 1, 2])
    channels = shape[axis]
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = None if instances else draw.choice("num_groups", divisors)
    samples = draw.choice("parameters", [(), (shape[0],)])
    x, parameters, options = norm_input(draw, shape, [*samples, channels])
    check_group_norm(x, groups, implementation, axis, parameters, **options)


def batch_norm(inference, draw, implementation):
    shape, axis = draw.shape_around_axis([3, 2, 4])
    x, parameters, options = norm_input(draw, shape, [shape[axis]])
    if inference:
        mean, deviation = (normal((shape[axis],), seed=seed) for seed in (5, 6))
        options["statistics"] = mean + np.float32(x.flat[0]), deviation**2 + 0.5
    check_batch_norm(x, implementation, axis, parameters, **options)


def alike_in_arithmetic(draw, count):
    """A float64 gradient of float32 arithmetic would not have the digits to match."""
    return draw.dtypes(count, ["float64"] if jax.config.jax_enable_x64 else NARROW)


def with_neighbour(neighbour, draw, implementation):
    *rows, width = draw.shape(3, -1)
    # The checks measure errors against the largest result, which in a narrower row can be near 0.
    width = max(width + width % 2 * (neighbour == "rotary"), 8)
    shape, name = (*rows, width), draw.choice("norm", ["rms_norm", "layer_norm"])
    x_dtype, other_dtype = alike_in_arithmetic(draw, 2)
    some_rows = tuple(draw.choice("varies", [1, size]) for size in rows)
    options = draw.options(parameters=[None, None, (rows[0], 1, width)])
    if neighbour == "update_scale":
        factor = (*some_rows, width)
        check_update_scale(
            f"add_{name}", shape, factor, implementation, x_dtype, other_dtype, **options
        )
        return
    options |= draw.options(activation=[None, None, "silu", "relu"], scale_offset=[0.0, 1.0])
    if neighbour == "rotary":
        tables = (*some_rows, width // 2)
        check_rotary(name, shape, tables, implementation, x_dtype, dtype=other_dtype, **options)
    else:
        options |= draw.options(gate_first=[False, True])
        check_gate(name, shape, implementation, x_dtype, other_dtype, **options)


def batch_residual(draw, implementation):
    shape, axis = draw.shape_around_axis([3, 2, 4])
    options = draw.options(trains=[True, False], activation=["relu", "silu", None])
    check_batch_residual(
        tuple(shape), implementation, *alike_in_arithmetic(draw, 2), axis, **options
    )


def softmax_options(draw):
    return draw.options(softcap=[None, None, 15.0], temperature=[1.0, 1.0, 0.7, 2.0])


def loss_options(draw):
    return softmax_options(draw) | draw.options(
        reduction=["mean", "none", "sum"], label_smoothing=[0.0, 0.0, 0.1, 1.0], z_loss=[0.0, 1e-3]
    )


def cross_entropy(axes, draw, implementation):
    shape, axis = draw.shape_around_axis([3, 2], axes)
    shape[axis] = max(shape[axis], 2)  # Or every loss is 0.
    if axis != -1 and draw.choice("suits the kernel for a middle axis", [True, True, False]):
        shape[axis] = 2 + shape[axis] % 63
        shape[-1] += -shape[-1] % 4 if shape[-1] < 16 else 0
    rows = tuple(np.delete(shape, axis).tolist())
    options = loss_options(draw)
    if draw.choice("mask", [False, True]):
        options["mask"] = random_mask(rows)
    if draw.choice("weights", [False, True]):
        options["weights"] = np.abs(normal(rows, seed=5))
    logits = normal(tuple(shape), *draw.dtypes(1), deviation=3)
    options["num_classes"] = draw.choice("num_classes", [None, None, shape[axis] * 7 // 8 + 1])
    labels = random_labels(rows, options["num_classes"] or shape[axis])
    check_cross_entropy(logits, labels, implementation, axis=axis, **options)


def sources(draw, linear, count=1):
    """The logits of `count` models, or their output layers."""
    rows, classes = draw.shape(2, -1)
    classes = max(classes, 2)  # Or every loss is 0.
    if linear:
        # Beyond these, XLA's products lose more than the tolerance, and a float16 mean underflows.
        rows, classes = 4 + rows % 300, 2 + classes % 2000
    mask = random_mask((rows,)) if draw.choice("mask", [True, False]) else None
    shared = {"mask": mask} | draw.options(num_classes=[None, classes * 7 // 8 + 1])
    dtypes = enumerate(alike_in_arithmetic(draw, count))
    if not linear:
        return [Logits((rows, classes), dtype, seed=seed, **shared) for seed, dtype in dtypes]
    shared |= draw.options(chunk_size=[None, rows // 3 + 1, rows + 1], bias=[True, False])
    return [
        Layer((rows, draw.choice("width", [16, 5, 32])), classes, dtype, seed=seed, **shared)
        for seed, dtype in dtypes
    ]


def linear_cross_entropy(draw, implementation):
    check_hard_labels(*sources(draw, True), implementation, **loss_options(draw))


def on_statistics(check, linear, draw, implementation):
    options = softmax_options(draw) | draw.options(labels_per_row=[(), (1,), (5,)])
    check(*sources(draw, linear), implementation, **options)


def soft_cross_entropy(draw, implementation):
    (source,) = sources(draw, False)
    options = softmax_options(draw) | draw.options(reduction=["mean", "none", "sum"])
    check_soft_cross_entropy(
        source, probabilities_for(source, source.dtype), implementation, **options
    )


def distillation_loss(linear, draw, implementation):
    options = softmax_options(draw) | draw.options(
        reduction=["mean", "none", "sum"],
        beta=[0.0, 0.5, 1.0, 0.1],
        label_weight=[0.0, 0.0, 0.3, 1.0],
        teacher_softcap=[None, 10.0],
    )
    check_distillation(*sources(draw, linear, 2), implementation, **options)


def pointwise(name, draw, implementation):
    shape = draw.shape(draw.choice("rank", [2, 1, 3]))
    options = draw.options(beta=[1.0, 0.05, 7.0]) if name == "smooth_l1_loss" else {}
    reduction = draw.choice("reduction", ["mean", "none", "sum"])
    pair = random_pair(name, tuple(shape), *draw.dtypes(2))
    check_pointwise(name, *pair, reduction, implementation, **options)


def sparsemax(draw, implementation):
    shape, axis = draw.shape_around_axis([2, 3])
    x = normal(tuple(shape), *draw.dtypes(1), deviation=draw.choice("deviation", [1, 0.02, 30]))
    where = random_mask((shape[axis],)).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    check_sparsemax(x, implementation, axis, where if draw.choice("where", [False, True]) else None)


PROPERTIES = {
    "layer_norm": functools.partial(row_norm, "layer_norm"),
    "rms_norm": functools.partial(row_norm, "rms_norm"),
    "layer_norm-axes": functools.partial(norm_over_any_axes, "layer_norm"),
    "rms_norm-axes": functools.partial(norm_over_any_axes, "rms_norm"),
    "add_layer_norm": functools.partial(add_norm, "add_layer_norm"),
    "add_rms_norm": functools.partial(add_norm, "add_rms_norm"),
    **{
        name: functools.partial(with_neighbour, name) for name in ("gate", "rotary", "update_scale")
    },
    "batch_norm-residual": batch_residual,
    "group_norm": functools.partial(group_norm, False),
    "instance_norm": functools.partial(group_norm, True),
    "batch_norm_training": functools.partial(batch_norm, False),
    "batch_norm_inference": functools.partial(batch_norm, True),
    "cross_entropy": functools.partial(cross_entropy, [-1]),
    "cross_entropy-axis": functools.partial(cross_entropy, [-2, 0]),
    "linear_cross_entropy": linear_cross_entropy,
    "token_statistics": functools.partial(on_statistics, check_token_statistics, False),
    "linear_token_statistics": functools.partial(on_statistics, check_token_statistics, True),
    "linear_token_loss": functools.partial(on_statistics, check_token_loss, True),
    "soft_cross_entropy": soft_cross_entropy,
    "distillation_loss": functools.partial(distillation_loss, False),
    "linear_distillation_loss": functools.partial(distillation_loss, True),
    "sparsemax": sparsemax,
    **{name: functools.partial(pointwise, name) for name in POINTWISE_LOSSES},
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_matches_reference(name, implementation, request):
    kernels = implementation == "cuda"
    override_plans = request.getfixturevalue("override_plans") if kernels else None

    @hypothesis.seed(zlib.crc32(f"{name} {implementation}".encode()))
    @hypothesis.settings(
        max_examples=EXAMPLES or {None: 2, "xla": 1, "cuda": 7}[implementation],
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * bool(EXAMPLES)],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data(), st.sampled_from(range(16)))
    def check(data, token):
        hypothesis.assume(token)  # Or every run would spend an example on the simplest draws.
        draw = Draws(data, bits=21 if kernels else 12)
        family = draw.choice("family", [None, None, *FAMILIES.get(name, ())]) if kernels else None
        if kernels:
            override_plans(**force(family, max_cluster=draw.choice("max_cluster", [8, 8, 1])))
        with jax.enable_x64(draw.choice("x64", [False, False, False, True])):
            try:
                PROPERTIES[name](draw, implementation)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                refusals = f"{family} cannot run", f"no family named {family}"
                hypothesis.assume(not any(refusal in str(error) for refusal in refusals))
                raise

    check()
