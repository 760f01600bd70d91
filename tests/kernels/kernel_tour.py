"""Small calls that between them launch every compiled kernel, on each of its paths through memory.

sanitize.py runs this file under compute-sanitizer. The tour calls the FFI targets directly, so
that every buffer, scratch too, is a parameter or a result with an allocation of its own. XLA
packs temporaries into one allocation, where an overrun goes unseen.
"""

import dataclasses
import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

# As a script, this has no pytest to find the helpers.
sys.path.append(str(Path(__file__).parents[1] / "support"))

import jax
import jax.numpy as jnp
import numpy as np
from checks import normal

from jax_norms._src.core import extension
from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.diagnosis import why_kernels_cannot_run

FINISHED = "The tour is finished."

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
# With whether the loss is plain: without smoothing or a cap.
LOSS_FORMATS = [(BF16, True), (F16, True), (F32, True), (BF16, False), (F64, False)]


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    operands: list[Buffer]
    results: list[Buffer]
    options: dict = dataclasses.field(default_factory=dict)
    version: int = 1

    def run(self, *operands):
        target, first = f"jax_norms_{self.name}_v{self.version}", self.operands[0]
        size = extension.native.scratch_bytes(target, first.shape, first.dtype == np.float64)
        results = self.results + ([] if size is None else [Buffer((size,), np.uint8)])
        options = {name: np.asarray(value)[()] for name, value in self.options.items()}
        outputs = jax.ffi.ffi_call(target, results)(*operands, **options)
        return [output for output in outputs if output.size]


SILU = {"activation": 2, "scale_offset": 0.0}
EPSILON = {"epsilon": 1e-5}


def layer_norm(dtypes, rows, width, groups=1, activation=2):
    """With every optional buffer, but a residual only if it has an activation."""
    x, y = dtypes.buffers((groups, rows, width))
    vectors, statistics = [dtypes.real(groups, width)] * 2, [dtypes.real(groups, rows)] * 3
    options = SILU | {"centered": True, "activation": activation}
    total = y if activation else ABSENT
    return [
        Call("row_norm_forward", [x, total, *vectors], [y, total, *statistics], options | EPSILON),
        Call("row_norm_backward", [x, *vectors, *statistics, y, y], [x, y, *vectors], options),
    ]


def rms_norm(dtypes, rows, width):
    """With no optional buffer but the scale."""
    x, y = dtypes.buffers((1, rows, width))
    vectors, statistics = [dtypes.real(1, width), ABSENT], [dtypes.real(1, rows), ABSENT, ABSENT]
    options = {"activation": 0, "scale_offset": 0.0, "centered": False}
    forward = [x, ABSENT, *vectors], [y, ABSENT, *statistics]
    backward = [x, *vectors, *statistics, y, ABSENT], [x, ABSENT, *vectors]
    return [
        Call("row_norm_forward", *forward, options | EPSILON),
        Call("row_norm_backward", *backward, options),
    ]


def tile_norm(name, dtypes, shape, parameters, sets, options, version=1):
    x, y = dtypes.buffers(shape)
    vectors = [dtypes.real(shape[0], parameters)] * 2
    statistics = [dtypes.real(shape[0], shape[1], sets)] * 3
    forward = [x, *vectors], [y, *statistics], SILU | EPSILON | options
    backward = [x, *vectors, *statistics, y], [x, *vectors], SILU | options
    return [
        Call(f"{name}_forward", *forward, version),
        Call(f"{name}_backward", *backward, version),
    ]


def group_norm(dtypes, samples, before, channels, after, set_channels, groups=1, version=2):
    shape, options = (groups, samples, before, channels, after), {"set_channels": set_channels}
    sets = channels if version == 1 else channels // set_channels
    return tile_norm("group_norm", dtypes, shape, channels, sets, options, version)


def column_norm(dtypes, rows, width, inner, centered=True, groups=1):
    shape = (groups, rows, width, inner)
    return tile_norm("column_norm", dtypes, shape, width, inner, {"centered": centered})


def batch_norm(dtypes, rows, channels, inner):
    """Applying comes twice backward: with a slope and an intercept, it takes two passes."""
    x, y = dtypes.buffers((1, rows, channels, inner))
    vector, options = dtypes.real(1, channels), SILU | EPSILON
    inputs, gradients = [x, *[vector] * 5], [x, vector, vector]
    return [
        Call("batch_moments", [x], [vector] * 3),
        Call("batch_norm_forward", inputs, [y], options),
        Call("batch_norm_backward", [*inputs, y, vector, vector], gradients, options),
        Call("batch_norm_backward", [*inputs, y, ABSENT, ABSENT], gradients, options),
        Call("batch_training_forward", inputs[:3], [y, *[vector] * 3], options),
        Call("batch_training_backward", [*inputs, y], gradients, options),
    ]


def cross_entropy(dtypes, rows, classes, inner=1, plain=True, masked=True):
    """The loss alone, with its gradient, the gradient alone, and on a middle axis the total."""
    logits, each = Buffer((1, rows, classes, inner), dtypes.x), dtypes.real(1, rows, inner)
    inputs = [logits, Buffer(each.shape, np.int32), Buffer(each.shape, bool) if masked else ABSENT]
    options = {"all_classes": classes, "label_smoothing": 0.0, "z_loss": 0.0, "softcap": 0.0}
    if not plain:
        options |= {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0}
    total = Call("cross_entropy_total", [*inputs, each, dtypes.real(1)], [dtypes.real(1)], options)
    return [
        *[total] * (inner > 1),
        Call("cross_entropy_forward", [*inputs, ABSENT], [ABSENT, *[each] * 5], options),
        Call("cross_entropy_forward", [*inputs, each], [logits, *[each] * 5], options),
        Call("cross_entropy_backward", [*inputs, *[each] * 4], [logits], options),
    ]


def sparsemax(dtypes, rows, width):
    x = Buffer((1, rows, width), dtypes.x)
    return [Call("sparsemax_forward", [x], [x]), Call("sparsemax_backward", [x, x], [x])]


def pointwise(dtypes, kind, count, summed):
    x, targets = dtypes.buffers((2, count))
    loss = dtypes.real(2) if summed else dtypes.real(2, count)
    options = {"kind": kind, "beta": 1.0, "summed": summed, "sum_factor": 1.0}
    return [Call("pointwise_loss", [x, targets, loss], [loss, x, targets], options)]


def forward_only(calls):
    return [call for call in calls if call.name.endswith("_forward")]


def backward_only(calls):
    return [call for call in calls if call.name.endswith("_backward")]


class Leg:
    """Calls that are compiled as one program, and the overrides with which it runs, in turn."""

    def __init__(self, name, plans, *groups_of_calls):
        self.name, self.plans = name, plans
        calls = [call for group in groups_of_calls for call in group]
        # XLA would merge equal calls, and copy their results.
        self.calls = [call for i, call in enumerate(calls) if call not in calls[:i]]
        self.buffers = list(dict.fromkeys(b for call in self.calls for b in call.operands))

    def __call__(self, *inputs):
        arrays = dict(zip(self.buffers, inputs, strict=True))
        return [call.run(*map(arrays.get, call.operands)) for call in self.calls]


def knobs(*kernels, **values):
    return {f"{kernel}.{knob}": value for kernel in kernels for knob, value in values.items()}


ALWAYS = NEVER = 2**30  # As an upper limit, and as a lower one.
NO_CLUSTERS = knobs("device", max_cluster=1)
NO_SMALL_ROWS = knobs("row_norm_small", all_pieces=1, backward_rows=1)
ONLY_WALKS = NO_SMALL_ROWS | knobs("row_norm_direct", max_block=1)


def walks(forward, backward, max_block):
    """Walks with so many elements for each thread."""
    return (
        ONLY_WALKS
        | knobs("row_norm_forward", elements=forward, max_block=max_block, waves=1)
        | knobs("row_norm_backward", elements=backward, max_block=max_block, waves=1)
    )


NO_SHORT_ROWS = knobs("cross_entropy_short_rows", classes=1)
SHORT_ROWS = knobs("cross_entropy_short_rows", classes=ALWAYS)
COLUMN_PLANS = {
    "pairs": knobs("cross_entropy_columns", batch=2, members=1),
    "short": knobs("cross_entropy_columns", batch=4, members=1)
    | knobs("cross_entropy_total", trips=3),
    "long": knobs("cross_entropy_columns", batch=24, members=1),
    "shared": knobs("cross_entropy_columns", members=3, positions=16),
}


def streams(**values):
    losses = [f"cross_entropy_{name}" for name in ("forward", "fused", "backward")]
    return NO_SHORT_ROWS | knobs(*losses, "sparsemax_forward", "sparsemax_backward", **values)


NOT_DIRECT = knobs("tile_direct", chunks=1)
NO_FEW_ROWS = knobs("few_rows", elements=1)
NOT_SMALL = knobs("tile_small", elements=1) | NO_FEW_ROWS
NO_CREWS = knobs("crew_forward", "crew_backward", min_kibibytes=NEVER)


def whole_sets(**values):
    return knobs("whole_set_forward", "whole_set_backward", **{"most_chunks": ALWAYS} | values)


NO_WHOLE_SETS = whole_sets(most_chunks=1)


def small_tiles(**values):
    return NOT_DIRECT | NO_FEW_ROWS | NO_WHOLE_SETS | knobs("tile_small", elements=ALWAYS, **values)


def bands(**values):
    any_shape = {"most_columns": ALWAYS, "min_elements": 1}
    return NOT_SMALL | knobs("band_forward", "band_backward", **any_shape | values)


def strips(**values):
    return bands(min_elements=NEVER) | knobs(
        "strip_forward", "strip_backward", **{"min_words": 1} | values
    )


def tiles(**values):
    only_tiles = strips(min_words=NEVER) | NOT_DIRECT | NO_CREWS | NO_WHOLE_SETS
    return only_tiles | knobs("tile_forward", "tile_backward", **values)


def two_passes(**values):
    return tiles(min_blocks=NEVER) | knobs("tile_sums", "tile_apply", **values)


def crews_at_any_size(**values):
    any_size = {"min_kibibytes": 1, "min_positions": 1, "min_set_bytes": 1}
    return NOT_SMALL | NO_WHOLE_SETS | knobs("crew_forward", "crew_backward", **any_size, **values)


def crews(**values):
    """At most one block on a multiprocessor, so all are resident however a tool enlarges them."""
    return crews_at_any_size(most_batches=ALWAYS, resident_threads=1, threads=40, **values)


# Odd sizes are ragged. Sizes that a plan cannot pin are chosen for 132 multiprocessors.
TOUR = [
    Leg(
        "small rows",
        {"a block each": {}},
        # Rows of chunks and of single elements, with few and with more for each thread.
        *(
            rms_norm(f, 3, width) + layer_norm(f, 3, width, activation=0)
            for f in (BF16, F16, F32)
            for width in (1096, 8200, 1097, 4101)
        ),
    ),
    Leg(
        "direct rows",
        {
            f"{n} chunks": NO_SMALL_ROWS | knobs("row_norm_direct", chunks=n, max_block=512)
            for n in (1, 2, 3, 4)
        },
        *(forward_only(norm(f, 3, 1096)) for norm in (layer_norm, rms_norm) for f in UP_TO_32_BITS),
        forward_only(layer_norm(BF16, 37, 40)),
    ),
    Leg(
        "walks",
        {
            f"{forward} and {backward} elements, {team}": walks(forward, backward, max_block)
            for forward, backward in [(16, 8), (24, 16), (32, 24)]
            for team, max_block in [("blocks", 384), ("clusters", 64)]
        },
        *(layer_norm(f, 3, 2101) + rms_norm(f, 2, 2104) for f in UP_TO_32_BITS),
        layer_norm(BF16, 37, 21, groups=2),
    ),
    Leg(
        "float64 walks",
        {"blocks": walks(8, 8, 384), "clusters": walks(8, 8, 64)},
        layer_norm(F64, 3, 1101) + rms_norm(F64, 2, 1104) + layer_norm(F64, 37, 21, groups=2),
    ),
    Leg(
        "split rows",
        {
            "two passes": ONLY_WALKS
            | knobs("row_norm_forward", "row_norm_backward", max_block=64)
            | knobs("row_norm_split", max_block=192)
            | NO_CLUSTERS
        },
        *(layer_norm(f, 2, 4501) for f in FORMATS),
        rms_norm(BF16, 2, 4504),
        rms_norm(F64, 1, 200003),  # So many parts that a whole block merges them.
    ),
    # A team goes round its ring only if the rows outnumber the teams that fill the GPU.
    Leg(
        "long walks",
        {"teams of every kind": walks(16, 8, 64)},
        forward_only(rms_norm(BF16, 3300, 521) + rms_norm(BF16, 1700, 1033)),
        backward_only(rms_norm(BF16, 4100, 261) + rms_norm(BF16, 1400, 1033)),
        layer_norm(BF16, 66001, 5),
    ),
    Leg(
        "streams",
        {
            "clusters": streams(max_block=64),
            "blocks with rings": streams(max_block=64, stages=2) | NO_CLUSTERS,
        },
        *(cross_entropy(f, 3, 4501, plain=plain) for f in UNMIXED for plain in (True, False)),
        *(sparsemax(f, 2, 4501) for f in UNMIXED),
        cross_entropy(BF16, 2, 4504, masked=False) + sparsemax(BF16, 2, 4504),
        cross_entropy(BF16, 37, 21) + sparsemax(BF16, 37, 21),
    ),
    Leg(
        "long streams",
        {"not kept": streams(max_block=64, batches=2, stages=1) | NO_CLUSTERS},
        forward_only(cross_entropy(F32, 2, 60001)) + sparsemax(F32, 2, 60001),
        # These threads take one batch each until they fill the GPU.
        backward_only(cross_entropy(F32, 3, 400003)),
    ),
    Leg(
        "columns",
        COLUMN_PLANS,
        *(
            cross_entropy(f, *shape, plain=plain, masked=not plain)
            for shape in [(3, 2, 360), (3, 7, 360), (7, 53, 19)]
            for f, plain in LOSS_FORMATS
        ),
    ),
    Leg(
        "losses without plans",
        {"as they are": {}},
        *(cross_entropy(f, 131, 7, plain=plain, masked=not plain) for f, plain in LOSS_FORMATS),
        *(pointwise(f, kind, 4501, summed=True) for f in FORMATS for kind in range(4)),
        *(pointwise(f, 0, count, summed=False) for f in FORMATS for count in (901, 904)),
    ),
    Leg(
        "small tiles",
        {f"{n} for each thread": small_tiles(own=n) for n in (1, 4, 16)},
        *(column_norm(f, 2, 37, 3) + batch_norm(f, 21, 3, 37) for f in FORMATS),
        # Only with its result does a norm that measures have mixed dtypes.
        forward_only(group_norm(MIXED, 2, 1, 3, 401, 1)),
        column_norm(F16, 2, 37, 64) + column_norm(BF16, 1, 601, 64),  # Sets that share a block.
        forward_only(group_norm(F32, 2, 15, 9, 1, 3) + group_norm(BF16, 2, 1, 9, 15, 3)),
    ),
    Leg(
        "few rows",
        {"some lanes each": {}},
        *(forward_only(batch_norm(f, rows, 37, 1)) for rows in (7, 61) for f in (BF16, F16, F32)),
    ),
    Leg(
        "direct tiles",
        {"a chunk each": {}},
        *(
            forward_only(batch_norm(f, *shape))
            for shape in [(19, 8, 1), (5, 3, 16), (4, 6, 7)]
            for f in (BF16, F16, F32)
        ),
    ),
    Leg(
        "whole sets",
        {f"{n} chunks": whole_sets(chunks=n) for n in (2, 4)},
        *(group_norm(f, 2, 1, 6, 401, 3) for f in UP_TO_32_BITS),
        group_norm(BF16, 3, 1, 15, 7, 5, groups=2),  # Teams that share a warp.
    ),
    Leg(
        "tiles",
        {
            "blocks": tiles(threads=64, min_blocks=1) | NO_CLUSTERS,
            "clusters": tiles(threads=64, min_blocks=1, batches=1),
            "two passes": two_passes(),
        },
        *(
            group_norm(f, 2, 141, 3 * size, 1, 3)
            + group_norm(f, 2, 1, 6, 141 * size, 3)
            + column_norm(f, 2, 141, 3 * size)
            for f, size in [*((f, 8) for f in UP_TO_32_BITS), (MIXED, 9), (F32, 9), (F64, 9)]
        ),
        group_norm(BF16, 2, 21, 136, 1, 2, groups=2) + group_norm(BF16, 2, 3, 6, 75, 2),
        group_norm(F16, 2, 1, 6, 1269, 3) + group_norm(BF16, 2, 1, 6, 1269, 3),
        group_norm(BF16, 2, 141, 24, 1, 3, version=1),
        column_norm(BF16, 1, 21, 301, centered=False),
        batch_norm(BF16, 70, 24, 1) + batch_norm(BF16, 3, 5, 601),
        batch_norm(BF16, 33, 8, 7) + batch_norm(F64, 33, 8, 7),  # Rows taken as channels.
        batch_norm(BF16, 72, 58, 1) + batch_norm(F32, 136, 3, 1),  # Positions that share a row.
    ),
    Leg(
        "long tiles",
        {"two passes with rings": two_passes(threads=64, batches=3, stages=2, filling=1)},
        group_norm(BF16, 1, 6001, 136, 1, 8),
        group_norm(BF16, 1, 1, 3, 141001, 3),
        column_norm(BF16, 1, 5001, 72),
    ),
    Leg(
        "bands",
        {"blocks": bands() | NO_CLUSTERS, "clusters": bands(blocks=3)},
        *(column_norm(f, 2, 136, 7) for f in (BF16, F16, F32)),
        column_norm(BF16, 3, 20, 38, centered=False, groups=2),
    ),
    Leg(
        "bands with several trips",
        {"blocks": bands(trips=3), "clusters": bands(blocks=2, trips=3)},
        column_norm(BF16, 801, 72, 99),
    ),
    Leg(
        "strips",
        {"blocks": strips(batches=3) | NO_CLUSTERS, "clusters": strips(batches=1, warps=2)},
        # Rows of each alignment, from whole sectors down to half a word.
        *(column_norm(f, 2, 37, inner) for f in (BF16, F16, F32) for inner in (48, 40, 38, 37)),
        column_norm(BF16, 3, 21, 44, centered=False, groups=2),
    ),
    Leg(
        "strips with several trips",
        {"blocks": strips(warps=3, trips=3), "clusters": strips(batches=1, warps=1, trips=3)},
        column_norm(F32, 3, 11, 100001),
    ),
    Leg(
        "crews",
        {"one trip": crews(batches=1, stages=1)},
        *(
            group_norm(f, 2, 101, 40, 1, 10) + group_norm(f, 2, 1, 6, 1208, 3)
            for f in UP_TO_32_BITS
        ),
    ),
    Leg(
        "crews with three trips",
        {"kept": crews(batches=3, stages=3), "partly kept": crews(batches=3, stages=2)},
        group_norm(BF16, 89, 261, 40, 1, 5) + group_norm(BF16, 45, 1, 10, 2104, 5),
    ),
]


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


def take_tour(run):
    """Calls `run(label, program, inputs)` for each leg and plan. It must wait for the results."""
    # A CUDA graph would replay the launches of an earlier plan.
    no_graphs = {"xla_gpu_enable_command_buffer": ""}
    with jax.enable_x64(True), ThreadPoolExecutor(4) as pool:
        lowered = (jax.jit(leg).lower(*leg.buffers) for leg in TOUR)
        programs = list(pool.map(lambda program: program.compile(no_graphs), lowered))
        try:
            for leg, program in zip(TOUR, programs, strict=True):
                inputs = jax.device_put([make_input(buffer) for buffer in leg.buffers])
                for name, plan in leg.plans.items():
                    extension.native.override_plans(plan)
                    run(f"{leg.name}: {name}", program, inputs)
        finally:
            extension.native.override_plans({})


def run_aloud(start, label, program, inputs):
    print(f"At {time.monotonic() - start:.1f} s, {label}", flush=True)
    jax.block_until_ready(program(*inputs))


if __name__ == "__main__":
    if problem := why_kernels_cannot_run():
        raise SystemExit(f"Nothing to run: {problem}.")
    take_tour(functools.partial(run_aloud, time.monotonic()))
    print(FINISHED, flush=True)
