"""What the policy makes of real models, and that their losses and gradients stay."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_each_close
from flax import nnx
from fuse_checks import reasons_left, replaced_by
from plain import rms_norm, standardize

import jax_norms
from benchmarks import steps
from benchmarks.models import MODELS

LAYERS = {"rms_norm": 2 * 28, "add_rms_norm": 2 * 28}
GEMMA = {"rms_norm": 4 * 18, "add_rms_norm": 2 * 18}
REPLACED = {
    "gpt2": {"add_layer_norm": 25, "linear_cross_entropy": 1},
    "qwen3": LAYERS | {"linear_cross_entropy": 1},
    "qwen3_grpo": LAYERS | {"linear_token_loss": 1},
    "gemma3": GEMMA | {"linear_cross_entropy": 1},
    "gemma3_distilled": GEMMA | {"linear_distillation_loss": 1},
    "vit": {"add_layer_norm": 24},
    "dit": {"add_layer_norm": 25},
    "vae_decoder": {"group_norm": 30},
    "resnet50": {"batch_norm_training": 52},
}


@pytest.mark.parametrize("name", MODELS)
def test_what_is_replaced_at_full_size(name):
    model = MODELS[name]()
    module, batch = nnx.eval_shape(lambda: model.build(nnx.Rngs(0))), jax.eval_shape(model.batch)
    ops, _ = replaced_by(jax_norms.nnx.fuse(model.loss), module, batch)
    assert collections.Counter(ops) == REPLACED[name]


def in_float32(model):
    def build(rngs):
        module = model.build(rngs)
        module.set_attributes(dtype=jnp.float32)
        return module

    return dataclasses.replace(model, build=build)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.same_rules] * (x != "qwen3")) for x in MODELS]
)
def test_small_models_agree(name, everything, configure):
    model, tolerance = MODELS[name](small=True), 0.06
    if name == "resnet50":  # In bfloat16, any change of rounding flips ReLUs and moves it by 15%.
        model, tolerance = in_float32(model), 0.01
        configure(jax_default_matmul_precision="highest")
    inputs = steps.inputs_of(model)
    (expected, state), gradients = jax.jit(steps.step_of(model, "xla"))(*inputs)
    for side in ("fuse", "by_hand"):
        (value, own_state), own = jax.jit(steps.step_of(model, side))(*inputs)
        np.testing.assert_allclose(value, expected, rtol=0.01, atol=1e-3)
        assert steps.relative_difference(own, gradients) < tolerance
        assert not state or steps.relative_difference(own_state, state) < 0.01


HIDDEN = jax.ShapeDtypeStruct((8, 2048, 512), jnp.bfloat16)


def with_its_variance(x):
    variance = (total := x + x * x).var(-1, keepdims=True)
    return (total - total.mean(-1, keepdims=True)) / jnp.sqrt(variance + 1e-5), variance


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: rms_norm(x, 2), "no residual add"),
        (lambda x: standardize(x[0, :8] + x[1, :8], -1), "too small: it has 4,096 elements"),
        (lambda x: standardize(x + x * x, -1).mean(1), "only summed"),
        (
            lambda x: (x - jnp.arange(512.0)) / jnp.sqrt(jnp.arange(512.0) + 1e-5),
            "given statistics",
        ),
        (lambda x: standardize((x + x * x).reshape(8, -1, 8), -1), "too narrow"),
        (with_its_variance, "reads its statistics"),
    ],
)
def test_norms_that_do_not_pay(function, reason):
    (left,) = reasons_left(jax_norms.fuse(function), HIDDEN)
    assert reason in left


@pytest.mark.parametrize("sharded", [False, True])
def test_tunix_qwen3(sharded, all_pay, monkeypatch):
    qwen3 = pytest.importorskip("tunix.models.qwen3.model")
    from tunix.sft.peft_trainer import _default_loss_fn as loss

    sizes = {"num_layers": 2, "vocab_size": 96, "embed_dim": 32, "hidden_dim": 48, "num_heads": 4}
    config = dataclasses.replace(
        qwen3.ModelConfig.qwen3_0p6b(), **sizes, head_dim=16, num_kv_heads=2
    )
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    tokens = jax.random.randint(jax.random.key(0), (2, 8), 0, 96)
    batch = (
        tokens,
        tokens % 3 > 0,
        jnp.broadcast_to(jnp.arange(8), (2, 8)),
        jnp.tril(jnp.ones((2, 8, 8), bool)),
    )

    if sharded:  # On a CPU it leaves out its constraints.
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp"))
        monkeypatch.setattr(
            qwen3,
            "shard",
            lambda x, spec: jax.lax.with_sharding_constraint(
                x, jax.NamedSharding(mesh, jax.P(*spec))
            ),
        )

    fused = jax_norms.nnx.fuse(loss)
    ops, left = replaced_by(fused, model, *batch)
    assert collections.Counter(ops) == {"rms_norm": 5, "add_rms_norm": 4, "linear_cross_entropy": 1}
    assert left.isdisjoint({"sqrt", "rsqrt", "concatenate", "log"})
    with jax.default_matmul_precision("highest"):
        got, expected = (nnx.jit(nnx.value_and_grad(f))(model, *batch) for f in (fused, loss))
    assert_each_close(got, expected)
