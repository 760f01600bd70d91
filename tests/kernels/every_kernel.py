"""Small calls that between them launch every compiled kernel, on each of its paths through memory.

sanitize.py runs this file under compute-sanitizer. It calls the FFI targets directly, so that
every buffer, scratch too, is a parameter or a result with an allocation of its own. XLA packs
temporaries into one allocation, where an overrun goes unseen.
"""

import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))  # As pytest does.

import jax
from direct_calls import (
    BF16,
    COLUMN_PLANS,
    F16,
    F32,
    F64,
    FORMATS,
    LOSS_FORMATS,
    MIXED,
    NEIGHBOURS,
    NO_CLUSTERS,
    UNMIXED,
    UP_TO_32_BITS,
    backward_only,
    batch_norm,
    batch_residual,
    column_norm,
    cross_entropy,
    divergence,
    force,
    forward_only,
    group_norm,
    layer_norm,
    linear_softmax,
    make_input,
    named,
    pointwise,
    rms_norm,
    sparsemax,
    token_statistics,
    with_neighbour,
)

from jax_norms._diagnosis import why_kernels_cannot_run
from jax_norms._src.core import extension, plans

FINISHED = "Every kernel has run."


class Scenario:
    """Calls that are compiled as one program, which then runs once under each set of overrides."""

    def __init__(self, name, plans, *lists_of_calls):
        self.name, self.plans = name, plans
        calls = [call for some in lists_of_calls for call in some]
        # XLA would merge equal calls, and copy their results.
        self.calls = [call for i, call in enumerate(calls) if call not in calls[:i]]
        self.buffers = list(dict.fromkeys(b for call in self.calls for b in call.operands))

    def __call__(self, *inputs):
        arrays = dict(zip(self.buffers, inputs, strict=True))
        return [call.run(*map(arrays.get, call.operands)) for call in self.calls]


persistent = functools.partial(force, "persistent_rows", waves=1)
staged = functools.partial(force, "staged_rows", max_block=64)
row_tiles = functools.partial(force, "row_tiles")
column_tiles = functools.partial(force, "column_tiles")
# At most one block on a multiprocessor, so all are resident however a tool enlarges them.
cooperative = functools.partial(force, "cooperative_tiles", resident_threads=1, threads=40)

ONE_DTYPE = (BF16, F16, F32)
COLUMN_LOSSES = [
    call
    for shape in [(3, 2, 360), (3, 7, 360), (7, 53, 19)]
    for f, plain in LOSS_FORMATS
    for call in cross_entropy(f, *shape, plain=plain, masked=not plain)
]
TILES = [
    *(
        group_norm(f, 2, 141, 3 * size, 1, 3)
        + group_norm(f, 2, 1, 6, 141 * size, 3)
        + column_norm(f, 2, 141, 3 * size)
        for f, size in [*((f, 8) for f in UP_TO_32_BITS), (MIXED, 9), (F32, 9), (F64, 9)]
    ),
    group_norm(BF16, 2, 21, 136, 1, 2, segments=2),
    group_norm(F16, 2, 1, 6, 1269, 3) + group_norm(BF16, 2, 1, 6, 1269, 3),
    column_norm(BF16, 1, 21, 301, centered=False),
    named(batch_norm(BF16, 70, 24, 1), "moments", "training_forward", "training_backward"),
]

# Odd sizes are ragged. Sizes that a knob cannot pin are chosen for 132 multiprocessors.
SCENARIOS = [
    Scenario(
        "few rows",
        {"a block each": force("low_latency")},
        # Rows of chunks and of single elements, with few and with more for each thread.
        *(rms_norm(f, 3, width) for f in ONE_DTYPE for width in (1096, 8200, 1097, 4101)),
        *(layer_norm(f, 3, width, activation=0) for f in ONE_DTYPE for width in (1097, 4101)),
        *(backward_only(layer_norm(f, 3, 1096, activation=0)) for f in ONE_DTYPE),
    ),
    Scenario(
        "rows in registers",
        {f"{n} chunks": force("row_in_registers", chunks=n) for n in (1, 2, 3, 4)},
        *(forward_only(norm(f, 3, 1096)) for norm in (layer_norm, rms_norm) for f in UP_TO_32_BITS),
        forward_only(layer_norm(BF16, 37, 40)),
    ),
    Scenario(
        "persistent rows",
        {
            f"variant {variant} in {sharing}": persistent(variant=variant, max_block=max_block)
            for variant in (1, 2, 3)
            for sharing, max_block in [("blocks", 384), ("clusters", 64)]
        },
        *(layer_norm(f, 3, 2101) + rms_norm(f, 2, 2104) for f in UP_TO_32_BITS),
        layer_norm(BF16, 37, 21, segments=2),
    ),
    Scenario(
        "persistent rows of float64",
        {"blocks": persistent(max_block=384), "clusters": persistent(max_block=64)},
        layer_norm(F64, 3, 1101) + rms_norm(F64, 2, 1104) + layer_norm(F64, 37, 21, segments=2),
    ),
    Scenario(
        "split rows",
        {"two passes": force("split_rows", max_block=192)},
        *(layer_norm(f, 2, 4501) for f in FORMATS),
        rms_norm(BF16, 2, 4504),
        rms_norm(F64, 1, 200003),  # So many parts that several warps merge them.
    ),
    Scenario(
        "neighbours in registers",
        {"two chunks": force("row_in_registers")},
        *(
            forward_only(with_neighbour(rms_norm(f, rows, width), neighbour))
            for f, rows, width in [*((f, 3, 1104) for f in UP_TO_32_BITS), (BF16, 37, 48)]
            for neighbour in ("gate", "rotary")
        ),
    ),
    Scenario(
        "neighbours of persistent rows",
        {"blocks": persistent(max_block=384), "clusters": persistent(max_block=64)},
        *(
            with_neighbour(layer_norm(f, rows, width, segments=2), neighbour)
            for f, rows, width in [
                *((f, 3, 1102) for f in FORMATS),
                (BF16, 3, 1104),
                (BF16, 37, 48),
            ]
            for neighbour in NEIGHBOURS
        ),
        *(with_neighbour(rms_norm(f, 37, 48), "rotary") for f in UP_TO_32_BITS),
    ),
    Scenario(
        "neighbours of split rows",
        {"two passes": force("split_rows", max_block=192)},
        *(with_neighbour(layer_norm(BF16, 2, 4502), neighbour) for neighbour in NEIGHBOURS),
    ),
    # A thread goes round its ring only if the rows outnumber those that fill the GPU.
    Scenario(
        "many persistent rows",
        {"warps, blocks and clusters": persistent(variant=1, max_block=64)},
        forward_only(rms_norm(BF16, 3300, 521) + rms_norm(BF16, 1700, 1033)),
        backward_only(rms_norm(BF16, 4100, 261) + rms_norm(BF16, 1400, 1033)),
        layer_norm(BF16, 66001, 5),
    ),
    Scenario(
        "staged rows",
        {"clusters": staged(), "blocks with rings": staged(stages=2) | NO_CLUSTERS},
        *(cross_entropy(f, 3, 4501, plain=plain) for f in UNMIXED for plain in (True, False)),
        *(sparsemax(f, 2, 4501) for f in UNMIXED),
        cross_entropy(BF16, 2, 4504, masked=False) + sparsemax(BF16, 2, 4504),
        cross_entropy(BF16, 37, 21) + sparsemax(BF16, 37, 21),
    ),
    Scenario(
        "statistics and divergences",
        {
            "clusters": staged(),
            "blocks with rings": staged(stages=2) | NO_CLUSTERS,
        },
        *(token_statistics(f, 3, 4501) for f in UNMIXED),
        *(divergence(f, 3, 4501) for f in FORMATS),
        *(divergence(BF16, 3, 4504, beta, padded=True) for beta in (None, 0.5, 1.0)),
        *(divergence(BF16, 3, 4501, 0.5, passes_given=given) for given in (1, 2)),
        token_statistics(BF16, 37, 21, 256, padded=True) + divergence(BF16, 37, 21, 0.5),
        cross_entropy(BF16, 5, 4501, padded=True),
        *(divergence(f, 5, 4504, teacher_rows=9) for f in (BF16, MIXED)),
    ),
    Scenario(
        "tensor cores",
        {"in turns": {"forward": "tensor_cores"}},
        linear_softmax(300, 328, 20008),  # A cluster has three or four tiles.
        linear_softmax(5, 8, 8, stores=None),
        linear_softmax(300, 328, 1000, transposed=True),
        linear_softmax(137, 72, 520, temperature=0.01),  # Some rows are computed again.
        *(
            linear_softmax(37, 72, 520, stores, 0.5, softcap, every_option, transposed)
            for stores, softcap in [
                (None, 50.0),
                ("exponentials", 0.0),
                ("exponentials", 5.0),
                ("gaps", 5.0),
            ]
            for every_option in (False, True)
            for transposed in (False, True)
        ),
    ),
    Scenario(
        "long staged rows",
        {"read twice": staged(batches=2, stages=1) | NO_CLUSTERS},
        forward_only(cross_entropy(F32, 2, 60001)) + sparsemax(F32, 2, 60001),
        divergence(F32, 2, 60001, 0.5),
        # These threads take one batch each until they fill the GPU.
        backward_only(cross_entropy(F32, 3, 400003)),
    ),
    Scenario(
        "a column for each thread",
        {name: COLUMN_PLANS[name] for name in ("pairs", "short", "long")},
        COLUMN_LOSSES,
    ),
    Scenario(
        "split columns",
        {"three threads each": COLUMN_PLANS["split"]},
        named(COLUMN_LOSSES, "_forward", "_backward"),
    ),
    Scenario(
        "short rows",
        {"a thread each": force("row_per_thread")},
        *(cross_entropy(f, 131, 7, plain=plain, masked=not plain) for f, plain in LOSS_FORMATS),
    ),
    Scenario(
        "elementwise",
        {"a few chunks each": force("elementwise")},
        *(pointwise(f, kind, 4501, summed=True) for f in FORMATS for kind in range(4)),
        *(pointwise(f, 0, count, summed=False) for f in FORMATS for count in (901, 904)),
        *(
            named(batch_norm(f, *shape), "norm_forward")
            for shape in [(19, 8, 1), (5, 3, 16), (4, 6, 7)]
            for f in ONE_DTYPE
        ),
    ),
    Scenario(
        "small groups",
        {f"{n} for each thread": force("low_latency", elements=n) for n in (1, 4, 16)},
        *(column_norm(f, 2, 37, 3) + batch_norm(f, 21, 3, 37) for f in FORMATS),
        column_norm(F16, 2, 37, 64) + column_norm(BF16, 1, 601, 64),  # Groups that share a block.
        forward_only(group_norm(F32, 2, 15, 9, 1, 3) + group_norm(BF16, 2, 1, 9, 15, 3)),
    ),
    Scenario(
        "a batch of few rows",
        {"some lanes each": force("few_rows")},
        *(
            named(batch_norm(f, rows, 37, 1), "training_forward")
            for rows in (7, 61)
            for f in ONE_DTYPE
        ),
    ),
    Scenario(
        "groups in registers",
        {f"{n} chunks": force("group_in_registers", chunks=n) for n in (2, 4)},
        *(group_norm(f, 2, 1, 6, 401, 3) for f in UP_TO_32_BITS),
        group_norm(BF16, 3, 1, 15, 7, 5, segments=2),  # Groups that share a warp.
    ),
    Scenario(
        "resident tiles",
        {
            "blocks": force("resident_tiles", threads=64) | NO_CLUSTERS,
            "clusters": force("resident_tiles", threads=64, batches=1),
        },
        *TILES,
    ),
    Scenario(
        "streamed tiles",
        {"two passes": force("streamed_tiles")},
        *TILES,
        group_norm(BF16, 2, 3, 6, 75, 2),
        batch_norm(BF16, 70, 24, 1) + batch_norm(BF16, 3, 5, 601),
        batch_norm(BF16, 33, 8, 7) + batch_norm(F64, 33, 8, 7),  # Rows taken as channels.
        batch_norm(BF16, 72, 58, 1) + batch_norm(F32, 136, 3, 1),  # Positions that share a row.
        *(batch_residual(f, 70, 24, 1) + batch_residual(f, 3, 5, 600) for f in FORMATS),
        *(batch_residual(f, 3, 5, 601, activation=2) for f in UP_TO_32_BITS),
        batch_residual(BF16, 33, 8, 7) + batch_residual(BF16, 71, 3, 1),
    ),
    Scenario(
        "long streamed tiles",
        {"with rings": force("streamed_tiles", threads=64, batches=3, stages=2, waves=1)},
        group_norm(BF16, 1, 6001, 136, 1, 8),
        group_norm(BF16, 1, 1, 3, 141001, 3),
        column_norm(BF16, 1, 5001, 72),
    ),
    Scenario(
        "row tiles",
        {"blocks": row_tiles() | NO_CLUSTERS, "clusters": row_tiles(blocks=3)},
        *(column_norm(f, 2, 136, 7) for f in ONE_DTYPE),
        column_norm(BF16, 3, 20, 38, centered=False, segments=2),
    ),
    Scenario(
        "row tiles in several iterations",
        {"blocks": row_tiles(iterations=3), "clusters": row_tiles(blocks=2, iterations=3)},
        column_norm(BF16, 801, 72, 99),
    ),
    Scenario(
        "column tiles",
        {
            "blocks": column_tiles(batches=3) | NO_CLUSTERS,
            "clusters": column_tiles(batches=1, threads=64),
        },
        # Rows of each alignment, from whole sectors down to half a word.
        *(column_norm(f, 2, 37, inner) for f in ONE_DTYPE for inner in (48, 40, 38, 37)),
        column_norm(BF16, 3, 21, 44, centered=False, segments=2),
    ),
    Scenario(
        "column tiles in several iterations",
        {
            "blocks": column_tiles(threads=96, iterations=3),
            "clusters": column_tiles(batches=1, threads=32, iterations=3),
        },
        column_norm(F32, 3, 11, 100001),
    ),
    Scenario(
        "cooperative tiles",
        {"one iteration": cooperative(batches=1, stages=1)},
        *(
            group_norm(f, 2, 101, 40, 1, 10) + group_norm(f, 2, 1, 6, 1208, 3)
            for f in UP_TO_32_BITS
        ),
        *(forward_only(group_norm(f, 1, 101, 40, 1, 10, segments=2)) for f in UP_TO_32_BITS),
    ),
    Scenario(
        "cooperative tiles in three iterations",
        {
            "read once": cooperative(batches=3, stages=3),
            "partly read twice": cooperative(batches=3, stages=2),
        },
        group_norm(BF16, 89, 261, 40, 1, 5) + group_norm(BF16, 45, 1, 10, 2104, 5),
        group_norm(BF16, 1, 261, 40, 1, 5, segments=89),
        group_norm(BF16, 1, 1, 10, 2104, 5, segments=45),
    ),
]


def run_all(run):
    """Calls `run(label, program, inputs)` for each scenario and plan. `run` must be blocking."""
    # A CUDA graph would replay the launches of an earlier plan.
    no_graphs = {"xla_gpu_enable_command_buffer": ""}
    with jax.enable_x64(True), ThreadPoolExecutor(4) as pool:
        hopper = plans.local_device().wgmma
        scenarios = [one for one in SCENARIOS if hopper or one.name != "tensor cores"]
        lowered = (jax.jit(scenario).lower(*scenario.buffers) for scenario in scenarios)
        programs = list(pool.map(lambda program: program.compile(no_graphs), lowered))
        try:
            for scenario, program in zip(scenarios, programs, strict=True):
                inputs = jax.device_put([make_input(buffer) for buffer in scenario.buffers])
                for name, plan in scenario.plans.items():
                    extension.native.override_plans(**plan)
                    run(f"{scenario.name}: {name}", program, inputs)
        finally:
            extension.native.override_plans()


def run_aloud(start, label, program, inputs):
    print(f"At {time.monotonic() - start:.1f} s, {label}", flush=True)
    jax.block_until_ready(program(*inputs))


if __name__ == "__main__":
    if problem := why_kernels_cannot_run():
        raise SystemExit(f"Nothing to run: {problem}.")
    run_all(functools.partial(run_aloud, time.monotonic()))
    print(FINISHED, flush=True)
