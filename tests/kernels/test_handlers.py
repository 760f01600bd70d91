"""A malformed direct call of any FFI target gives an error, and never a crash.

The calls are those that the ops make, with one buffer or option spoiled at a time.
"""

import dataclasses
import functools
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES
from checks import lowered_for_cuda
from direct_calls import BF16, current_targets, described, divergence, linear_softmax

from jax_norms._src.core import extension, plans

every_target = pytest.mark.parametrize("target", current_targets())

ABSENT = jax.ShapeDtypeStruct((0,), np.float32)
BAD_VALUES = {
    "activation": [-1, 3, 2**32],
    "all_classes": [0],
    "beta": [-1, np.nan, np.inf],
    "beside_collectives": [],
    "centered": [],
    "epsilon": [0, np.nan, np.inf],
    "gate_first": [],
    "kind": [-1, 4, 2**32],
    "label_smoothing": [-0.1, 1.1, np.nan],
    "label_weight": [-0.1, 1.1, np.nan],
    "nan_is_max": [],
    "transposed": [],
    "passes_given": [-1, 3],
    "probabilities": [],
    "scale_offset": [np.nan, np.inf],
    "set_channels": [0, -1, 5, 2**62],
    "softcap": [-1, np.nan, np.inf],
    "sum_factor": [np.nan, np.inf],
    "summed": [],
    "table_repeats": [0, -1, 2**31],
    "teacher_softcap": [-1, np.nan, np.inf],
    "temperature": [0, np.nan, np.inf],
    "uniform": [-0.1, 1.1, np.nan],
    "z_loss": [-1, np.nan, np.inf],
}


@dataclasses.dataclass(frozen=True)
class DirectCall:
    target: str
    buffers: tuple[jax.ShapeDtypeStruct, ...]  # The operands, then the results.
    operand_count: int
    options: dict

    def with_buffer(self, index, buffer):
        buffers = (*self.buffers[:index], buffer, *self.buffers[index + 1 :])
        return dataclasses.replace(self, buffers=buffers)

    def with_options(self, options):
        return dataclasses.replace(self, options=options)

    def planning_error(self):
        """Plans the call without a GPU, and returns the handler's error message or None."""
        buffers, count = described(self.buffers), self.operand_count
        options = {name: value.item() for name, value in self.options.items()}
        device = extension.native.described_devices()["sm_90"]
        try:
            extension.native.plan(self.target, buffers[:count], buffers[count:], options, device)
        except ValueError as error:
            return f"{self.target}: {error}"
        return None

    def error(self):
        """Runs the call on zeros, and returns the handler's message or None. Other errors raise."""
        operands, results = self.buffers[: self.operand_count], self.buffers[self.operand_count :]
        call = functools.partial(jax.ffi.ffi_call(self.target, results), **self.options)
        try:
            with jax.enable_x64(True):
                jax.block_until_ready(
                    jax.jit(call)(*(np.zeros(b.shape, b.dtype) for b in operands))
                )
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if f"{self.target}: " not in str(error) or "INTERNAL" in str(error):
                raise
            return str(error)
        return None


@functools.cache
def recorded_calls():
    """Returns the calls that the ops make, on shapes for which every target uses scratch memory."""
    calls, ffi_call = [], jax.ffi.ffi_call

    def recording(target, results, **settings):
        def call(*operands, **options):
            buffers = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*operands, *results))
            calls.append(DirectCall(target, buffers, len(operands), options))
            return ffi_call(target, results, **settings)(*operands, **options)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", recording):
        for case in CASES.values():
            arguments = case.arguments(rows=3, width=1032)
            for function in case.value_and_grad("cuda"), case.function("cuda"):
                lowered_for_cuda(function, *arguments)
            if case.steps:
                mapped = jax.vmap(case.value_and_grad("cuda"))
                lowered_for_cuda(mapped, *(x[None] for x in arguments))
        # The ops make the first of these calls only once they have seen a Hopper GPU.
        for call in (
            *linear_softmax(3, 16, 1032),
            *linear_softmax(3, 16, 1032, "gaps", every_option=True),
            *divergence(BF16, 3, 1032, teacher_rows=5),
        ):
            jax.eval_shape(call.run, *call.operands)
    return calls


def calls_of(target):
    calls = [call for call in recorded_calls() if call.target == target]
    assert calls, f"no entry of cases.py calls {target}"
    return calls


def each_buffer(target):
    """Yields each position among the buffers, with a call that has a buffer there if any does."""
    calls = calls_of(target)
    for index in range(len(calls[0].buffers)):
        yield index, next((call for call in calls if call.buffers[index].size), calls[0])


def is_scratch(buffer):
    return buffer.dtype == np.uint8


def wrong_buffers(buffer, first):
    """Yields buffers that no handler may accept for `buffer`, each with a part of the message."""
    shape = buffer.shape
    if not buffer.size:
        yield buffer.update(shape=(7,)), "must be"
        return
    yield buffer.update(shape=(*shape, 1)), "must be"
    yield buffer.update(shape=shape[1:]), "must be"
    yield buffer.update(dtype=np.int16), "must be"
    yield buffer.update(dtype=np.float64), "must be"
    if is_scratch(buffer):
        yield buffer.update(shape=(buffer.size - 1,)), "scratch is too small"
        yield ABSENT, "scratch is too small"
    elif first:  # It sets the sizes for the others.
        yield buffer.update(shape=(0, *shape[1:])), "must be non-empty"
        yield ABSENT, "must be of rank"
    else:
        for axis, size in enumerate(shape):
            other = size - 1 if size > 2 else size + 1
            yield buffer.update(shape=(*shape[:axis], other, *shape[axis + 1 :])), "must be"


def assert_all_refused(attempts, error=DirectCall.error):
    """Asserts that each call in `attempts` fails with a message that contains the given text."""
    outcomes = [(call, part, error(call)) for call, part in attempts]
    assert [outcome for outcome in outcomes if outcome[1] not in (outcome[2] or "")] == []


@every_target
def test_the_ops_call_every_target_with_known_options(target):
    assert set(calls_of(target)[0].options) <= set(BAD_VALUES)


@every_target
def test_wrong_buffers(target):
    assert calls_of(target)[0].planning_error() is None
    attempts = (
        (call.with_buffer(index, buffer), message)
        for index, call in each_buffer(target)
        for buffer, message in wrong_buffers(call.buffers[index], first=index == 0)
    )
    assert_all_refused(attempts, DirectCall.planning_error)


@every_target
def test_wrong_options(target):
    call = calls_of(target)[0]

    def attempts(name, value):
        yield {other: v for other, v in call.options.items() if other != name}
        other_type = np.int64(1) if value.dtype == bool else np.True_
        for wrong in (other_type, *map(type(value), BAD_VALUES[name])):
            yield call.options | {name: wrong}

    wrong_calls = (
        (call.with_options(options), f": {name}")
        for name, value in call.options.items()
        for options in attempts(name, value)
    )
    assert_all_refused(wrong_calls, DirectCall.planning_error)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("op", ["batch_norm", "batch_training"])
def test_the_residuals_gradient_needs_its_operand(op):
    call = next(c for c in calls_of(f"jax_norms_{op}_backward_v2") if c.buffers[-2].size)
    error = call.with_buffer(call.operand_count - 1, ABSENT).planning_error()
    assert "d_residual needs y_or_residual" in error


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_rotary_tables_must_tile_the_rows(direction):
    calls = calls_of(f"jax_norms_row_norm_{direction}_v2")
    errors = [
        call.with_options(call.options | {"table_repeats": np.int64(5)}).planning_error()
        for call in calls
    ]
    assert any("must be a divisor of the rows" in (error or "") for error in errors)


@pytest.mark.gpu
@every_target
class TestDirectCalls:
    @pytest.fixture(autouse=True)
    def the_real_call_runs_afterwards(self, target):
        if "linear_softmax" in target and not plans.local_device().wgmma:
            pytest.skip("needs Hopper")
        yield
        assert calls_of(target)[0].error() is None

    def test_absent_and_narrow_buffers(self, target):
        """A call that the handler accepts must run. Only data may be narrower than float32."""
        for index, call in each_buffer(target):
            buffer = call.buffers[index]
            if buffer.size and not is_scratch(buffer):
                call.with_buffer(index, ABSENT).error()
                error = call.with_buffer(index, buffer.update(dtype=jnp.bfloat16)).error()
                is_data = buffer.shape == call.buffers[0].shape or buffer.dtype == jnp.bfloat16
                assert error or is_data

    def test_wrong_number_of_buffers(self, target):
        call = calls_of(target)[0]
        operands, results = call.buffers[: call.operand_count], call.buffers[call.operand_count :]
        attempts = [
            (operands[:-1], results, "is missing"),
            ((*operands, ABSENT), results, "too many operands"),
            (operands, (*results, ABSENT), "too many results"),
        ]
        if len(results) > 1:  # A call without results never runs.
            attempts.append((operands, results[:-1], "is missing"))
        assert_all_refused(
            (DirectCall(target, (*operands, *results), len(operands), call.options), message)
            for operands, results, message in attempts
        )

    def test_an_option_of_an_unknown_type(self, target):
        call = calls_of(target)[0]
        assert_all_refused(
            (call.with_options(call.options | {name: np.int8(1)}), f": {name}")
            for name in call.options
        )


@pytest.mark.gpu
def test_the_message_names_the_buffer_and_both_types():
    x, y = (jax.ShapeDtypeStruct((1, rows, 8), np.float32) for rows in (4, 3))
    error = DirectCall("jax_norms_sparsemax_forward_v1", (x, y), 1, {}).error()
    assert "y must be F32[1, 4, 8], got F32[1, 3, 8]" in error


@every_target
def test_scratch_grows_no_faster_than_the_input(target, native):
    call = calls_of(target)[0]
    rank, others = call.buffers[0].ndim, described(call.buffers[1 : call.operand_count])

    def scratch_bytes(shape):
        return native.scratch_bytes(target, [("float32", shape), *others])

    if not is_scratch(call.buffers[-1]):
        assert scratch_bytes(call.buffers[0].shape) is None
        return
    for shape in itertools.product([1, 2, 7, 96, 1535, 70000], repeat=rank):
        size = math.prod(shape)
        if 10 * size >= 2**31:
            continue
        scratch = scratch_bytes(shape)
        # This holds even with a statistic for every element, or for every tile of logits.
        tiles = 6 if "linear_softmax" in target else 1
        assert scratch <= 32 * tiles * size + 1024, shape
        # An axis of 1 is left out of the layout, so growing it gives another problem.
        for axis in (axis for axis in range(rank) if shape[axis] > 1):
            larger = (*shape[:axis], 10 * shape[axis], *shape[axis + 1 :])
            # Parts are counted in whole numbers, which is allowed 1% of the float32 input.
            allowed = 10 * scratch + 0.01 * 4 * 10 * size
            assert scratch_bytes(larger) <= allowed, (shape, axis)


# The scratch bytes that programs exported by earlier releases hold for these float32 shapes.
EXPORTED_SCRATCH = {
    ("batch_moments_v1", (1, 128, 256, 3136)): 3148800,
    ("batch_moments_v1", (2, 3, 1040, 320)): 2021760,
    ("batch_norm_backward_v1", (1, 128, 256, 3136)): 1576960,
    ("batch_norm_backward_v1", (2, 3, 1040, 320)): 1031680,
    ("batch_training_backward_v1", (1, 128, 256, 3136)): 1576960,
    ("batch_training_backward_v1", (2, 3, 1040, 320)): 1031680,
    ("batch_training_forward_v1", (1, 128, 256, 3136)): 3149824,
    ("batch_training_forward_v1", (2, 3, 1040, 320)): 2030080,
    ("column_norm_backward_v1", (1, 128, 256, 3136)): 35323904,
    ("column_norm_backward_v1", (2, 3, 1040, 320)): 1528320,
    ("column_norm_forward_v1", (1, 128, 256, 3136)): 11239424,
    ("column_norm_forward_v1", (2, 3, 1040, 320)): 2019840,
    ("cross_entropy_total_v1", (1, 16, 21, 262144)): 131072,
    ("group_norm_backward_v2", (1, 32, 4096, 320, 1)): 2129920,
    ("group_norm_backward_v2", (1, 64, 1, 320, 4096)): 2293760,
    ("group_norm_forward_v2", (1, 32, 4096, 320, 1)): 4055040,
    ("group_norm_forward_v2", (1, 64, 1, 320, 4096)): 4177920,
    ("pointwise_loss_v1", (7, 4501)): 96,
    ("row_norm_backward_v1", (1, 32768, 4096)): 14680064,
    ("row_norm_backward_v1", (1, 2, 1500007)): 24046992,
    ("row_norm_forward_v1", (1, 32768, 4096)): 4194304,
    ("row_norm_forward_v1", (1, 2, 1500007)): 93728,
}


@pytest.mark.parametrize(("target", "shape"), EXPORTED_SCRATCH, ids=str)
def test_exported_programs_have_enough_scratch(target, shape, native):
    needed = native.scratch_bytes(f"jax_norms_{target}", [("float32", shape)])
    assert needed <= EXPORTED_SCRATCH[target, shape]
