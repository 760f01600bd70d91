"""`fuse` on meshes of CPUs, partitioned as for CUDA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from fuse_checks import (
    assert_alike,
    check_fused,
    replaced_by,
    values_and_gradients,
)
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import make_mesh, put
from plain import layer_norm, rms_norm, rotate, standardize

import jax_norms

X, SCALE, KERNEL = normal((4, 6, 8)), normal((8,), mean=1), normal((8, 8), deviation=0.4)
LABELS = np.arange(24, dtype=np.int32).reshape(4, 6) % 8


def sharded_model(x, scale, kernel, labels):
    angles = x[..., :1, None]
    heads = rms_norm(x.reshape(*x.shape[:2], 2, 4), scale[:4])
    x = x + rotate(heads, jnp.cos(angles), jnp.sin(angles)).reshape(x.shape)
    x = jax.nn.relu(standardize(layer_norm(x, scale, 0) @ kernel, (0, 1)) * scale)
    log_p = jax.nn.log_softmax(x @ kernel)
    return -jnp.sum(log_p * jax.nn.one_hot(labels, 8) * (labels != 1)[..., None]), x


MODEL_OPS = ["add_layer_norm", "batch_norm_training", "linear_cross_entropy", "rms_norm"]


@pytest.mark.usefixtures("launches", "quick_compiles")
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_on_a_mesh(mode, all_pay):
    mesh, specs = make_mesh(mode), (P("data"), P(), P(), P("data"))
    with jax.set_mesh(mesh):
        check_fused(sharded_model, put(mesh, (X, SCALE, KERNEL, LABELS), specs), None, MODEL_OPS)


@pytest.mark.usefixtures("launches", "quick_compiles")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map(inside, check_vma, all_pay):
    def mapped(model):
        def body(*shards):
            total, x = model(*shards)
            return lax.psum(total, "data"), x

        mesh = jax.make_mesh(
            (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
        )
        specs = {"in_specs": (P("data"), P(), P(), P("data")), "out_specs": (P(), P("data"))}
        return jax.shard_map(body, mesh=mesh, check_vma=check_vma, **specs)

    fused = (
        mapped(jax_norms.fuse(sharded_model)) if inside else jax_norms.fuse(mapped(sharded_model))
    )
    arguments = X, SCALE, KERNEL, LABELS
    assert sorted(replaced_by(fused, *arguments)[0]) == MODEL_OPS
    assert_alike(
        values_and_gradients(fused, *arguments),
        values_and_gradients(mapped(sharded_model), *arguments),
    )
