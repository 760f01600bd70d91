"""What each implementation lowers to. None of this needs a GPU."""

import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from cases import CASES, every_case, every_case_on_every_jax, one_case_per_kernel
from checks import custom_calls, lowered_for_cuda, normal
from jax.sharding import PartitionSpec as P
from meshes import abstract_arguments, make_mesh, put, specs_of

import jax_norms
from jax_norms._src.core import extension


def test_every_public_function_has_a_case():
    functions = {
        name
        for name in jax_norms.__all__
        if "implementation" in getattr(jax_norms, name).__annotations__
    }
    assert functions - {"fuse"} == {name.split("-")[0] for name in CASES}


@every_case_on_every_jax
@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_cuda_lowering_calls_registered_targets(case, implementation, native):
    forward = custom_calls(case.function(implementation), *case.arguments())
    both = custom_calls(case.value_and_grad(implementation), *case.arguments())
    # XLA is the faster over 6 channels without a gradient, and rotates halves of 6 faster.
    few_channels = implementation is None and case is CASES["channel_norm"]
    ragged = implementation is None and case is CASES["layer_norm-rotary"]
    assert (len(forward) + few_channels + ragged, len(both) + ragged) == case.calls
    assert set(forward + both) <= set(native.handlers())


@every_case
@pytest.mark.parametrize("in_shard_map", [False, True])
def test_explicit_shards_lower_to_the_kernels(case, in_shard_map, native):
    mesh, step = make_mesh("explicit"), case.value_and_grad("cuda")
    specs = specs_of(case, [("data", "model")])
    if in_shard_map:
        each = jax.shard_map(
            lambda *shards: case.scalar("cuda")(*shards)[None],
            in_specs=specs_of(case),
            out_specs=P("data"),
            axis_names={"data"},
        )
        step = jax.value_and_grad(lambda *arguments: each(*arguments).sum(), case.floating)
    with jax.set_mesh(mesh):
        assert (
            len(custom_calls(step, *put(mesh, case.arguments(), specs)))
            == case.transformed_calls[1]
        )


@one_case_per_kernel
def test_a_mesh_of_one_device_lowers_as_no_mesh_does(case, native):
    mesh = jax.make_mesh((1, 1), ("data", "model"), devices=jax.devices("cpu")[:1])
    step = case.value_and_grad("cuda")
    specs = [P("data", None, "model"), *specs_of(case)[1:]]
    with jax.set_mesh(mesh):
        calls = custom_calls(step, *put(mesh, case.arguments(), specs))
    assert calls == custom_calls(step, *case.arguments())


@one_case_per_kernel
def test_explicit_axes_lower_to_the_kernels_without_devices(case, native):
    mesh = make_mesh("explicit").abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        calls = custom_calls(case.value_and_grad("cuda"), *abstract_arguments(case, mesh))
    assert len(calls) == case.transformed_calls[1]


@one_case_per_kernel
def test_automatic_axes_lower_to_the_kernels_without_devices(case, native):
    mesh = make_mesh("auto").abstract_mesh
    text = lowered_for_cuda(case.value_and_grad("cuda"), *abstract_arguments(case, mesh))
    # One of these holds all the kernels that a pass of the output layer calls.
    passes = {"linear_token_loss": 1, "linear_token_statistics": 2}
    passes["linear_token_statistics-saved"] = 2
    of_layer = (count for name, count in passes.items() if case is CASES[name])
    expected = next(of_layer, case.transformed_calls[1])
    assert text.count("@CustomSPMDPartitioning") == expected


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_blocks_never_wait_for_each_other_on_several_devices(mode, native):
    case, mesh = CASES["group_norm"], make_mesh("explicit")
    assert "beside_collectives = true" not in lowered_for_cuda(
        case.value_and_grad(None), *case.arguments()
    )
    if mode == "manual":
        norm = jax.shard_map(case.function(None), in_specs=specs_of(case), out_specs=P("data"))
        case = dataclasses.replace(case, op=lambda *arguments, implementation: norm(*arguments))
    with jax.set_mesh(mesh):
        arguments = put(mesh, case.arguments(), specs_of(case))
        text = lowered_for_cuda(case.value_and_grad(None), *arguments)
    assert text.count("beside_collectives = true") == 2


def test_every_target_loads_the_kernels_before_a_program_starts(native):
    assert all(set(stages) == {"initialize", "execute"} for stages in native.handlers().values())


def test_target_names_carry_a_version(native):
    assert all(name.rpartition("_v")[2].isdigit() for name in native.handlers())


@every_case
def test_xla_implementation_is_plain_jax(case):
    assert custom_calls(case.value_and_grad("xla"), *case.arguments()) == []
    assert "custom_vjp" not in str(jax.make_jaxpr(case.function("xla"))(*case.arguments()))


@every_case
def test_cuda_implementation_refuses_other_platforms(case):
    traced = jax.jit(case.function("cuda")).trace(*case.arguments())
    with pytest.raises(RuntimeError, match="lowered for cpu, not for an NVIDIA GPU"):
        traced.lower(lowering_platforms=("cpu",))


def test_float16_loss_has_a_statistics_and_a_gradient_kernel(native):
    gradient = jax.grad(lambda x: jax_norms.cross_entropy(x, jnp.zeros(4, int)))
    assert custom_calls(gradient, normal((4, 8), jnp.float16)) == [
        "jax_norms_cross_entropy_forward_v2",
        "jax_norms_cross_entropy_backward_v2",
    ]


@pytest.fixture
def broken_kernels(monkeypatch, fresh_warnings):
    monkeypatch.setattr(extension, "kernel_problem", lambda: "the driver is too old")
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_losing_the_kernels_on_a_gpu_warns_once(broken_kernels):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert custom_calls(jax_norms.rms_norm, normal((2, 8))) == []
        assert custom_calls(jax_norms.layer_norm, normal((2, 8))) == []
    assert ["the driver is too old" in str(warning.message) for warning in caught] == [True]


def test_cuda_implementation_never_falls_back(broken_kernels):
    with pytest.raises(RuntimeError, match="the driver is too old"):
        lowered_for_cuda(lambda x: jax_norms.rms_norm(x, implementation="cuda"), normal((2, 8)))


@pytest.mark.parametrize(
    "name", ["channel_norm", "group_norm", "instance_norm", "batch_norm_training"]
)
def test_a_middle_axis_is_not_transposed(name, native):
    case = CASES[name]
    text = lowered_for_cuda(case.value_and_grad("cuda"), *case.arguments())
    orders = re.findall(r"transpose .* dims = \[(.*)\] : \(tensor<8x6x12x", text)
    assert set(orders) <= {"0, 1, 2"}


def test_no_empty_constant_is_passed_into_the_shard_map_of_a_kernel(native):
    """Shardy crashes on those while it compiles for a GPU."""
    sharding = jax.NamedSharding(make_mesh("explicit"), P("data"))
    x = jax.ShapeDtypeStruct((8, 256), jnp.float32, sharding=sharding)
    text = lowered_for_cuda(lambda x: jax_norms.rms_norm(x, implementation="cuda"), x)
    (line,) = (line for line in text.splitlines() if "sdy.manual_computation" in line)
    assert "@jax_norms_row_norm_forward" in text
    assert "tensor<0x" not in line
