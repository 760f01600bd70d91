"""Every family that takes a neighbour gives the reference's answer."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from direct_calls import NO_CLUSTERS, force
from neighbour_checks import check_batch_residual, check_gate, check_rotary, check_update_scale
from norm_checks import check_group_norm, norm_parameters

pytestmark = pytest.mark.gpu

# Rows within a warp, in a block and in a cluster, aligned and ragged. The last plans split them.
ROWS = [
    *((force("persistent_rows"), shape) for shape in [(9001, 128), (3001, 78), (1501, 1152)]),
    *((force("persistent_rows"), shape) for shape in [(301, 4102), (70, 20000)]),
    *((force("split_rows") | NO_CLUSTERS, shape) for shape in [(9, 20000), (9, 20006)]),
]
IN_REGISTERS = [
    ({"forward": "row_in_registers"}, shape) for shape in [(1001, 16), (1001, 80), (77, 2048)]
]


def rows_in(plans):
    ids = [f"{plan['forward']}-{shape}" for plan, shape in plans]
    return pytest.mark.parametrize(("plan", "shape"), plans, ids=ids)


@pytest.mark.parametrize("gate_first", [False, True])
@rows_in(ROWS + IN_REGISTERS)
def test_gate(plan, shape, gate_first, override_plans):
    override_plans(**plan)
    name = "layer_norm" if "backward" in plan else "rms_norm"
    check_gate(name, shape, "cuda", gate_first=gate_first)


@pytest.mark.parametrize("x_dtype", [jnp.bfloat16, np.float32])
@rows_in(ROWS + IN_REGISTERS)
def test_rotary(plan, shape, x_dtype, override_plans):
    override_plans(**plan)
    rows, width = shape
    name = "layer_norm" if "backward" in plan else "rms_norm"
    check_rotary(name, (2, rows // 2, 3, width), (1, rows // 2, 1, width // 2), "cuda", x_dtype)


@rows_in(ROWS)
def test_update_scale(plan, shape, override_plans):
    override_plans(**plan)
    each = (3, 1, shape[1])
    check_update_scale("add_layer_norm", (3, *shape), each, "cuda", parameters=each)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((16, 28, 28, 256), -1), ((4099, 58), -1), ((4, 24, 4096), 1), ((64, 96, 7, 7), 1)],
    ids=str,
)
def test_batch_residual(shape, axis, activation):
    check_batch_residual(shape, "cuda", channel_axis=axis, activation=activation)


@pytest.mark.parametrize(
    ("family", "shape", "axis"),
    [
        *(("cooperative_tiles", (samples, 32, 32, 320), -1) for samples in (3, 70)),
        ("cooperative_tiles", (9, 32, 256, 256), 1),
        ("resident_tiles", (5, 16, 16, 320), -1),
        ("streamed_tiles", (5, 32, 32, 320), -1),
        ("group_in_registers", (5, 320, 7, 7), 1),
    ],
    ids=str,
)
def test_parameters_for_each_sample(family, shape, axis, override_plans):
    override_plans(**force(family))
    parameters = norm_parameters((shape[0], shape[axis]), np.float32)
    check_group_norm(normal(shape, jnp.bfloat16), 8, "cuda", axis, parameters, activation="silu")
