"""Every op on a mesh of CPUs, through the partitioning code that CUDA uses.

The reference stands in for the custom call on each device.
"""

import collections
import re

import jax
import numpy as np
import pytest
from cases import CASES, every_case
from checks import assert_trees_close, custom_calls
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jax_norms
from jax_norms._src.core import kernel, partitioning, primitive


@pytest.fixture
def launched_shapes(monkeypatch):
    """Turns the partitioning on, and records the main operand that each device is given."""
    shapes, portable_launch = [], kernel.Call.launch

    def launch(call, *operands):
        if operands[0].ndim > 2:  # Not a chunk of the logits inside linear_cross_entropy.
            shapes.append(operands[0].shape)
        return (
            portable_launch(call, *operands) if call.kernel.portable else call.reference(*operands)
        )

    monkeypatch.setattr(kernel.Call, "launch", launch)
    monkeypatch.setattr(primitive, "_function_elsewhere", partitioning.partitioned)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield shapes
    jax.clear_caches()


def make_mesh(axis_type):
    return Mesh(np.array(jax.devices("cpu")[:4]), ("data",), axis_types=(axis_type,))


def batch_specs(case):
    return tuple(PartitionSpec("data") if batched else PartitionSpec() for batched in case.batched)


def put(mesh, arguments, specs):
    return [
        jax.device_put(x, NamedSharding(mesh, spec))
        for x, spec in zip(arguments, specs, strict=True)
    ]


def run_and_count(function, arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    names = re.findall(r" (all-\w+|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text())
    return jax.device_get(compiled(*arguments)), collections.Counter(names)


def assert_matches_one_device(got, case, arguments):
    assert_trees_close(got, jax.jit(case.value_and_grad("xla"))(*arguments), magnitude=100)


@every_case
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_runs_locally(case, axis_type, launched_shapes):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        got, collectives = run_and_count(
            case.value_and_grad(None), put(mesh, case.arguments(), batch_specs(case))
        )
    assert {shape[0] for shape in launched_shapes} == {2}
    assert set(collectives) <= {"all-reduce"}
    assert_matches_one_device(got, case, case.arguments())


@every_case
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(case, check_vma, launched_shapes):
    mesh = make_mesh(AxisType.Explicit)

    def gradient(implementation):
        each = jax.shard_map(
            lambda *shards: case.scalar(implementation)(*shards)[None],
            mesh=mesh,
            in_specs=batch_specs(case),
            out_specs=PartitionSpec("data"),
            check_vma=check_vma,
        )
        function = jax.value_and_grad(lambda *arguments: each(*arguments).sum(), case.floating)
        with jax.set_mesh(mesh):
            return run_and_count(function, put(mesh, case.arguments(), batch_specs(case)))

    (got, collectives), (expected, _) = gradient(None), gradient("xla")
    assert set(collectives) <= {"all-reduce"}
    assert_trees_close(got, expected, magnitude=100)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm_training", "mse_loss"])
def test_uneven_shards(name, launched_shapes):
    case, sharding = CASES[name], NamedSharding(make_mesh(AxisType.Auto), PartitionSpec("data"))

    def constrained(x, *rest):
        return case.value_and_grad(None)(jax.lax.with_sharding_constraint(x, sharding), *rest)

    arguments = case.arguments(rows=7)
    assert_matches_one_device(jax.device_get(jax.jit(constrained)(*arguments)), case, arguments)


@every_case
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_last_axis(case, axis_type, launched_shapes):
    mesh = make_mesh(axis_type)
    arguments = case.arguments(width=12 if case.arguments()[0].shape[-1] == 12 else 11)
    specs = [PartitionSpec(None, None, "data"), *[PartitionSpec()] * (len(arguments) - 1)]
    with jax.set_mesh(mesh):
        got, _ = run_and_count(case.value_and_grad(None), put(mesh, arguments, specs))
    assert_matches_one_device(got, case, arguments)


def test_axis_name_spans_a_shard_map(launched_shapes):
    case, mesh = CASES["batch_norm_training"], make_mesh(AxisType.Explicit)

    def norm(*arguments, implementation):
        return jax.shard_map(
            lambda *shards: jax_norms.batch_norm_training(
                *shards, channel_axis=1, axis_name="data"
            ),
            in_specs=batch_specs(case),
            out_specs=batch_specs(case),
        )(*arguments)

    function = type(case)(norm, case.make, case.batched).value_and_grad(None)
    with jax.set_mesh(mesh):
        got, _ = run_and_count(function, put(mesh, case.arguments(), batch_specs(case)))
    assert_matches_one_device(got, case, case.arguments())


@every_case
def test_explicit_shards_lower_to_the_kernels(case, native):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        arguments = put(mesh, case.arguments(), batch_specs(case))
        assert len(custom_calls(case.value_and_grad("cuda"), *arguments)) == case.calls[1]
