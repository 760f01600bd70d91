"""How the kernels behave as they run: repeatably, in graphs, and on very large arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import every_case
from checks import assert_close, assert_trees_close, wide

import jax_norms

pytestmark = pytest.mark.gpu


@every_case
def test_results_repeat_bit_for_bit_and_inputs_survive(case):
    originals = case.arguments(rows=171, width=2048)
    arguments = jax.device_put(originals)
    step = jax.jit(case.value_and_grad("cuda"))
    first = step(*arguments)
    same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))))
    assert np.all([same(step(*arguments), first) for _ in range(200)])
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(arguments), originals)


@every_case
def test_cuda_graphs_replay_on_new_inputs(case):
    lowered = jax.jit(case.value_and_grad("cuda")).lower(*case.arguments())
    graphs = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    captured, plain = (
        lowered.compile(graphs),
        lowered.compile({"xla_gpu_enable_command_buffer": ""}),
    )
    for seed in range(3):
        assert_trees_close(captured(*case.arguments(seed)), plain(*case.arguments(seed)))


@pytest.mark.huge
@pytest.mark.parametrize(
    "op",
    [
        jax_norms.layer_norm,
        lambda x, **options: jax_norms.cross_entropy(
            x, jnp.full(len(x), 4095), reduction="none", **options
        ),
    ],
    ids=["layer_norm", "cross_entropy"],
)
def test_offsets_beyond_32_bits(op):
    def rows(first, count):
        row, column = (jax.lax.broadcasted_iota(jnp.int32, (count, 4096), a) for a in (0, 1))
        return (((first + row) * 7 + column * column) % 61 / 16).astype(jnp.float16)

    def last_rows(first, count):
        y, pull_back = jax.vjp(lambda x: op(x, implementation="cuda"), rows(first, count))
        return y[-3:], pull_back(jnp.cos(y))[0][-3:]

    run = jax.jit(last_rows, static_argnums=(0, 1))
    for got, alone in zip(run(0, 2**19 + 1), run(2**19 - 2, 3), strict=True):
        assert np.any(wide(alone))
        assert_close(got, wide(alone), roundings=4, magnitude=1e3)
