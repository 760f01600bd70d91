"""Calls of the FFI targets without the ops around them, and overrides of their plans."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from checks import normal

from jax_norms._src.core import extension
from jax_norms._src.core.arguments import compute_dtype

Buffer = jax.ShapeDtypeStruct
ABSENT = Buffer((0,), np.float32)


class Format(NamedTuple):
    """The dtypes of an op's input and output. Kernels have one instance for all mixtures."""

    x: type
    y: type

    def buffers(self, shape):
        return Buffer(shape, self.x), Buffer(shape, self.y)

    def real(self, *shape):
        return Buffer(shape, compute_dtype(np.dtype(self.x)))


BF16, F16, F32, F64 = (Format(d, d) for d in (jnp.bfloat16, np.float16, np.float32, np.float64))
MIXED = Format(jnp.bfloat16, np.float32)
UNMIXED = (BF16, F16, F32, F64)
UP_TO_32_BITS = (BF16, F16, F32, MIXED)
FORMATS = (*UP_TO_32_BITS, F64)
# Each format comes with whether the loss is plain, which means without smoothing or a softcap.
LOSS_FORMATS = [(BF16, True), (F16, True), (F32, True), (BF16, False), (F64, False)]


def described(buffers):
    return [(buffer.dtype.name, buffer.shape) for buffer in buffers]


@functools.cache
def current_targets():
    """Returns the targets that today's code calls, without the older names of stored programs."""
    native = extension.native
    return sorted(set(native.handlers()) - set(native.migrated_targets())) if native else []


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    operands: list[Buffer]
    results: list[Buffer]
    options: dict = dataclasses.field(default_factory=dict)
    aliases: dict | None = None

    @property
    def target(self):
        (target,) = (t for t in current_targets() if t.startswith(f"jax_norms_{self.name}_v"))
        return target

    def results_and_scratch(self):
        size = extension.native.scratch_bytes(self.target, described(self.operands))
        return self.results + ([] if size is None else [Buffer((size,), np.uint8)])

    def plan(self, device="sm_90"):
        operands, results = map(described, (self.operands, self.results_and_scratch()))
        device = extension.native.described_devices()[device]
        return extension.native.plan(self.target, operands, results, self.options, device)

    def run(self, *operands):
        options = {name: np.asarray(value)[()] for name, value in self.options.items()}
        results = self.results_and_scratch()
        call = jax.ffi.ffi_call(self.target, results, input_output_aliases=self.aliases)
        outputs = call(*operands, **options)
        return [output for output in outputs if output.size]


SILU = {"activation": 2, "scale_offset": 0.0}
EPSILON = {"epsilon": 1e-5}


def row_norm(forward, backward, options):
    """Returns both calls without neighbours, from their operands and results up to those."""
    options = options | {"gate_first": False, "table_repeats": 1}
    return [
        Call("row_norm_forward", forward[0] + [ABSENT] * 4, forward[1], options | EPSILON),
        Call("row_norm_backward", backward[0] + [ABSENT] * 5, backward[1] + [ABSENT] * 2, options),
    ]


def layer_norm(dtypes, rows, width, segments=1, activation=2):
    """Returns calls with every optional buffer, but a residual only if there is an activation."""
    x, y = dtypes.buffers((segments, rows, width))
    vectors, statistics = [dtypes.real(segments, width)] * 2, [dtypes.real(segments, rows)] * 3
    total = y if activation else ABSENT
    forward = [x, total, *vectors], [y, total, *statistics]
    backward = [x, *vectors, *statistics, y, y], [x, y, *vectors]
    return row_norm(forward, backward, SILU | {"centered": True, "activation": activation})


def rms_norm(dtypes, rows, width):
    """Returns calls whose only optional buffer is the scale."""
    x, y = dtypes.buffers((1, rows, width))
    vectors, statistics = [dtypes.real(1, width), ABSENT], [dtypes.real(1, rows), ABSENT, ABSENT]
    forward = [x, ABSENT, *vectors], [y, ABSENT, *statistics]
    backward = [x, *vectors, *statistics, y, ABSENT], [x, ABSENT, *vectors]
    return row_norm(forward, backward, {"activation": 0, "scale_offset": 0.0, "centered": False})


def with_neighbour(calls, neighbour):
    """Adds a gate, rotary tables or a scaled update to the calls of `layer_norm` or `rms_norm`."""
    forward, backward = calls
    x, y = forward.operands[0], forward.results[0]
    (segments, rows, width), real = x.shape, Format(x.dtype, y.dtype).real
    gate = y if neighbour.startswith("gate") else ABSENT
    factor, total = (real(segments, width), y) if neighbour == "update_scale" else (ABSENT, ABSENT)
    table = real(1, rows, width // 2) if neighbour == "rotary" else ABSENT
    added, options = [gate, factor, table, table], {"gate_first": neighbour == "gate_first"}
    options["table_repeats"] = segments if table.size else 1
    forward_buffers = [x, total, *forward.operands[2:4], *added], [y, total, *forward.results[2:]]
    backward_buffers = (
        [*backward.operands[:7], total, *added, total],
        [x, total, *backward.results[2:4], gate, factor],
    )
    return [
        Call(forward.name, *forward_buffers, forward.options | options),
        Call(backward.name, *backward_buffers, backward.options | options),
    ]


NEIGHBOURS = ("gate", "gate_first", "rotary", "update_scale")


def channel_norm(name, dtypes, shape, parameters, groups, options):
    x, y = dtypes.buffers(shape)
    vectors = [dtypes.real(shape[0], parameters)] * 2
    statistics = [dtypes.real(shape[0], shape[1], groups)] * 3
    forward = [x, *vectors], [y, *statistics], SILU | EPSILON | options
    backward = [x, *vectors, *statistics, y], [x, *vectors], SILU | options
    return [Call(f"{name}_forward", *forward), Call(f"{name}_backward", *backward)]


def group_norm(dtypes, samples, before, channels, after, group_channels, segments=1):
    shape = (segments, samples, before, channels, after)
    options = {"set_channels": group_channels, "beside_collectives": False}
    return channel_norm("group_norm", dtypes, shape, channels, channels // group_channels, options)


def column_norm(dtypes, rows, width, inner, centered=True, segments=1):
    shape = (segments, rows, width, inner)
    return channel_norm("column_norm", dtypes, shape, width, inner, {"centered": centered})


def batch_norm(dtypes, rows, channels, inner, residual=ABSENT, activation=2):
    """Returns every target's call. The backward one comes with and without a slope."""
    x, y = dtypes.buffers((1, rows, channels, inner))
    vector, options = dtypes.real(1, channels), SILU | EPSILON | {"activation": activation}
    inputs, gradients = [x, *[vector] * 5], [x, vector, vector, residual]
    return [
        Call("batch_moments", [x], [vector] * 3),
        Call("batch_norm_forward", [*inputs, residual], [y], options),
        Call("batch_norm_backward", [*inputs, y, vector, vector, residual], gradients, options),
        Call("batch_norm_backward", [*inputs, y, ABSENT, ABSENT, residual], gradients, options),
        Call("batch_training_forward", [*inputs[:3], residual], [y, *[vector] * 3], options),
        Call("batch_training_backward", [*inputs, y, residual], gradients, options),
    ]


def batch_residual(dtypes, rows, channels, inner, activation=1):
    residual = Buffer((1, rows, channels, inner), dtypes.y)
    return batch_norm(dtypes, rows, channels, inner, residual, activation)[1:]


def cross_entropy(dtypes, rows, classes, inner=1, plain=True, masked=True, padded=False):
    """Returns the calls for the loss, its gradient and both, and on a middle axis for the total."""
    logits, each = Buffer((1, rows, classes, inner), dtypes.x), dtypes.real(1, rows, inner)
    inputs = [logits, Buffer(each.shape, np.int32), Buffer(each.shape, bool) if masked else ABSENT]
    options = {"all_classes": classes, "label_smoothing": 0.0, "z_loss": 0.0, "softcap": 0.0}
    options["temperature"] = 1.0
    if not plain:
        options |= {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0}
    count, scalar = Buffer(each.shape, np.int32) if padded else ABSENT, dtypes.real(1)
    total = Call("cross_entropy_total", [*inputs, each, scalar, ABSENT], [scalar], options)
    return [
        *[total] * (inner > 1),
        Call("cross_entropy_forward", [*inputs, ABSENT, count], [ABSENT, *[each] * 5], options),
        Call("cross_entropy_forward", [*inputs, each, count], [logits, *[each] * 5], options),
        Call("cross_entropy_backward", [*inputs, *[each] * 4, count], [logits], options),
    ]


def token_statistics(dtypes, rows, classes, labels=3, padded=False):
    logits, each = Buffer((1, rows, classes, 1), dtypes.x), dtypes.real(1, rows, 1)
    picked, integers = dtypes.real(1, rows, labels), Buffer(each.shape, np.int32)
    inputs = [logits, Buffer(picked.shape, np.int32), Buffer(each.shape, bool)]
    count, options = integers if padded else ABSENT, {"softcap": 30.0 * padded, "temperature": 0.5}
    forward = [*inputs, count], [*[each] * 3, picked, integers]
    backward = [*inputs, *[each] * 3, picked, picked, count], [logits]
    return [
        Call("token_statistics_forward", *forward, options | {"nan_is_max": True}),
        Call("token_statistics_backward", *backward, options),
    ]


def divergence(dtypes, rows, classes, beta=0.0, padded=False, passes_given=0, teacher_rows=0):
    """Returns the one call. If `beta` is None, the teacher is given as probabilities.

    With `teacher_rows`, the teacher has that many rows, and each row of the logits names one.
    """
    (logits, teacher), each = dtypes.buffers((1, rows, classes, 1)), dtypes.real(1, rows, 1)
    integers, given = Buffer(each.shape, np.int32), [0, 6, 8][passes_given]
    teacher = teacher.update(shape=(1, teacher_rows or rows, classes, 1))
    sums = [each] * given + [ABSENT] * (8 - given), [ABSENT] * given + [each] * (8 - given)
    operands = [logits, integers, Buffer(each.shape, bool), teacher, each, *sums[0]]
    options = {"softcap": 30.0 * padded, "teacher_softcap": 0.0, "probabilities": beta is None}
    options |= {"beta": beta or 0.0, "label_weight": 0.5, "passes_given": passes_given}
    operands += [integers if padded else ABSENT, integers if teacher_rows else ABSENT]
    return [Call("divergence", operands, [logits, *sums[1]], options | {"temperature": 1.0})]


def linear_softmax(
    rows,
    width,
    classes,
    stores="exponentials",
    temperature=1.0,
    softcap=0.0,
    every_option=False,
    transposed=False,
):
    """Returns the product's call, and the gradient's if it `stores` exponentials or gaps."""
    each, integers = F32.real(rows), Buffer((rows,), np.int32)
    stored, tile_peaks = Buffer((rows, classes), jnp.bfloat16), F32.real(-(-classes // 192), rows)

    def only(condition, *buffers):
        return [buffer if condition else ABSENT for buffer in buffers]

    kernel = (classes, width) if transposed else (width, classes)
    matrices = [Buffer(shape, jnp.bfloat16) for shape in [(1, rows, width), kernel]]
    bias, class_count, *optional = only(
        every_option, F32.real(classes), integers, each, each, integers
    )
    exponentials, offset = only(stores == "exponentials", stored, each)
    gaps, peaks = only(stores == "gaps", stored, tile_peaks)
    options = {"temperature": temperature, "softcap": softcap}
    forward = Call(
        "linear_softmax_forward",
        [*matrices, bias, integers, class_count],
        [each, each, *optional, each, tile_peaks, exponentials, offset, gaps],
        options | {"nan_is_max": every_option, "transposed": transposed},
    )
    (rewrites,) = only(every_option, Buffer((rows,), bool))
    (gap_factor,) = only(every_option and stores == "gaps", each)
    backward = Call(
        "linear_softmax_backward",
        [stored, integers, offset, peaks, rewrites, *[each] * 4, gap_factor],
        [stored],
        options | {"uniform": 0.01 * (stores == "gaps")},
        aliases={0: 0} if every_option else None,
    )
    return [forward, backward] if stores else [forward]


def sparsemax(dtypes, rows, width):
    x = Buffer((1, rows, width), dtypes.x)
    return [Call("sparsemax_forward", [x], [x]), Call("sparsemax_backward", [x, x], [x])]


def pointwise(dtypes, kind, count, summed):
    x, targets = dtypes.buffers((2, count))
    loss = dtypes.real(2) if summed else dtypes.real(2, count)
    options = {"kind": kind, "beta": 1.0, "summed": summed, "sum_factor": 1.0}
    return [Call("pointwise_loss", [x, targets, loss], [loss, x, targets], options)]


def named(calls, *endings):
    return [call for call in calls if call.name.endswith(endings)]


def forward_only(calls):
    return named(calls, "_forward")


def backward_only(calls):
    return named(calls, "_backward")


def make_input(buffer):
    if buffer.dtype == np.int32:  # Labels, some of them out of range.
        return np.resize(np.int32([20, 0, 7, -1, 2**30]), buffer.shape)
    if buffer.dtype == bool:
        return np.resize([True, False, True], buffer.shape)
    values = normal(buffer.shape)
    if values.ndim <= 2:  # Variances are among these.
        return np.abs(values).astype(buffer.dtype)
    # Flat rows far from 0 take the norms a second round, and sparsemax more passes.
    values[:, 1::2] = 3 + values[:, 1::2] / 16
    return values.astype(buffer.dtype)


def force(family, **knobs):
    """Returns the arguments of `override_plans` that force a family in both directions."""
    return {"forward": family, "backward": family, **knobs}


NO_CLUSTERS = {"max_cluster": 1}
COLUMN_PLANS = {
    "pairs": force("column_per_thread", elements=2),
    "short": force("column_per_thread", elements=4, iterations=3),
    "long": force("column_per_thread", elements=24),
    "split": force("split_columns", ranks=3),
}
