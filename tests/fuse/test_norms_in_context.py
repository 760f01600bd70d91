"""Norms whose match depends on what is around them: checkpoints, named axes and `vmap`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from fuse_checks import assert_alike, check_fused, reasons_left, replaced_by, values_and_gradients
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import PartitionSpec as P
from meshes import make_mesh
from plain import layer_norm, rms_norm
from promise import check_promise, fuse_quietly

import jax_norms

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, OTHER = (normal((4, 3, 64), seed=seed, mean=0.3) for seed in (0, 1))
SCALE, KERNEL = normal((64,), seed=2, mean=1), normal((64, 64), deviation=0.1)
POLICIES = jax.checkpoint_policies


def named_block(x, kernel):
    total = checkpoint_name(x + jnp.tanh(x) @ kernel, "total")
    return jnp.sin(rms_norm(total, SCALE) @ kernel) + total


@pytest.mark.parametrize("remat3", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.checkpoint,
        lambda f: jax.checkpoint(f, policy=POLICIES.save_only_these_names("another")),
    ],
    ids=["no checkpoint", "no policy", "another name"],
)
def test_a_name_that_is_not_saved_does_not_hide_the_residual(wrap, remat3, everything, configure):
    configure(jax_remat3=remat3)
    function = wrap(lambda *arguments: named_block(*arguments))
    check_fused(function, [X, KERNEL], everything, ["add_rms_norm"])


@pytest.mark.usefixtures("small_thresholds")
@pytest.mark.parametrize("checkpoint_outside", [False, True])
@pytest.mark.parametrize(
    "policy",
    [
        POLICIES.save_only_these_names("total"),
        POLICIES.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=["total"],
            offload_src="device",
            offload_dst="pinned_host",
        ),
    ],
    ids=["saved", "offloaded"],
)
def test_a_saved_name_still_spares_the_backward_pass_its_product(
    policy, checkpoint_outside, capsys
):
    def with_checkpoint(fuse):
        if checkpoint_outside:
            return jax.checkpoint(fuse(named_block), policy=policy)
        return fuse(jax.checkpoint(named_block, policy=policy))

    def saved_and_products(function):
        print_saved_residuals(function, X, KERNEL)
        saved = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
        gradient = jax.make_jaxpr(jax.grad(lambda *a: function(*a).sum(), (0, 1)))(X, KERNEL)
        return sorted(saved), str(gradient).count("dot_general")

    fused = with_checkpoint(lambda f: jax_norms.fuse(f, implementation="xla"))
    assert replaced_by(fused, X, KERNEL)[0] == ["rms_norm"]
    assert saved_and_products(fused) == saved_and_products(with_checkpoint(lambda f: f))
    (reason,) = reasons_left(with_checkpoint(jax_norms.fuse), X, KERNEL)
    assert "may save its input as 'total'" in reason


def linen_batch_norm(x, vectors, axis_name="data", **options):
    variables = {
        "params": {"scale": vectors[0], "bias": vectors[1]},
        "batch_stats": {"mean": vectors[1], "var": vectors[0]},
    }
    layer = nn.BatchNorm(use_running_average=False, axis_name=axis_name, **options)
    y, state = layer.apply(variables, x, mutable="batch_stats")
    return jax.nn.relu(y), state


def equinox_batch_norm(x, vectors, mode="batch"):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(x.shape[-1], "data", mode=mode)
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, tuple(vectors))
    y, state = layer(x.T, lax.optimization_barrier(state))  # A real state is no constant.
    return y.T, jax.tree.leaves(state)


def under_vmap(function):
    return jax.vmap(function, (0, None), (0, None), axis_name="data")


def under_shard_map(function, names="data", **options):
    specs, mesh = (P(names), P()), make_mesh("auto")
    if jnp.zeros(()).device.platform == "gpu":  # The kernels cannot run on that mesh's CPUs.
        mesh = jax.sharding.Mesh([jax.devices()[:1]], mesh.axis_names)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, **options)


IMAGES, VECTORS = normal((8, 3, 5), mean=0.3), normal((2, 5), seed=1, mean=1)
BOTH = "data", "model"
BATCH_NORMS = {
    "linen, vmap": (linen_batch_norm, under_vmap),
    "linen, two passes": (
        lambda *a: linen_batch_norm(*a, use_fast_variance=False),
        under_shard_map,
    ),
    "linen, shard_map": (linen_batch_norm, under_shard_map),
    "linen, unchecked": (linen_batch_norm, lambda f: under_shard_map(f, check_vma=False)),
    "linen, two names": (lambda *a: linen_batch_norm(*a, BOTH), lambda f: under_shard_map(f, BOTH)),
    "equinox, vmap": (equinox_batch_norm, under_vmap),
}


@pytest.mark.parametrize("fuse_outside", [False, True])
@pytest.mark.parametrize(("norm", "mapped"), BATCH_NORMS.values(), ids=BATCH_NORMS)
def test_batch_norm_over_a_named_axis(norm, mapped, fuse_outside, everything):
    def fuse(function):
        return jax_norms.fuse(function, implementation=everything)

    fused = fuse(mapped(norm)) if fuse_outside else mapped(fuse(norm))
    ops, left = replaced_by(fused, IMAGES, VECTORS)
    assert ops == ["batch_norm_training"]
    assert left.isdisjoint(["reduce_sum", "psum", "psum_invariant", "sqrt", "rsqrt"])
    assert_alike(*(values_and_gradients(f, IMAGES, VECTORS) for f in (fused, mapped(norm))))


def test_equinox_batch_norm_of_vectors_under_vmap(everything):
    function = under_vmap(equinox_batch_norm)
    check_fused(function, [IMAGES[:, 0], VECTORS], everything, ["batch_norm_training"])


def test_a_named_axis_rounds_no_more_than_the_users_code(everything):
    def norm(x, vectors):
        y, state = linen_batch_norm(x.astype(vectors.dtype), vectors, use_fast_variance=False)
        return y.astype(x.dtype), state

    cases = [((IMAGES + shift).astype(jnp.bfloat16), VECTORS + 3) for shift in (0, 100)]
    check_promise(norm, cases, everything, "batch_norm_training", around=under_vmap)


def test_a_norm_by_running_averages_is_left():
    fused = fuse_quietly(under_vmap(lambda *a: equinox_batch_norm(*a, mode="ema")), "xla")
    (reason,) = reasons_left(fused, IMAGES, VECTORS)
    assert "not a variance" in reason


@pytest.mark.usefixtures("small_thresholds")
def test_by_default_only_an_axis_that_fuse_sees_is_taken():
    assert not reasons_left(jax_norms.fuse(under_vmap(linen_batch_norm)), IMAGES, VECTORS)
    (reason,) = reasons_left(under_vmap(jax_norms.fuse(linen_batch_norm)), IMAGES, VECTORS)
    assert "put fuse around the vmap" in reason


def by_hand(first=lax.pmean, second=lax.pmean, axis=0):
    def norm(x, vectors):
        mean = first(x.mean(axis, keepdims=True), "data")
        square = second((x * x).mean(axis, keepdims=True), "data")
        return (x - mean) * lax.rsqrt(square - mean**2 + 9) * vectors[0], ()

    return norm


def swapped_in_the_stack(x, _):
    means = lax.pmean(jnp.stack([x.mean(0), (x * x).mean(0)]), "data")
    return (x - means[1]) * lax.rsqrt(means[0] - means[1] ** 2 + 9), ()


def mean_of_variances(x, _):
    mean, variance = lax.pmean((x.mean(0), x.var(0)), "data")
    return (x - mean) * lax.rsqrt(variance + 1e-5), ()


def within_pairs(value, name):
    return lax.pmean(value, name, axis_index_groups=[[0, 1], [2, 3]])


NEAR_MISSES = {
    "a local mean": by_hand(first=lambda value, _: value),
    "a local mean square": by_hand(second=lambda value, _: value),
    "a sum": by_hand(second=lax.psum),
    "weighted shards": by_hand(second=lambda v, n: lax.pmean(v * (1 + lax.axis_index(n)), n)),
    "a frozen mean": by_hand(first=lambda v, n: lax.pmean(lax.stop_gradient(v), n)),
    "groups of devices": by_hand(within_pairs, within_pairs),
    "a layer norm": by_hand(axis=-1),
    "swapped in the stack": swapped_in_the_stack,
    "a mean of variances": mean_of_variances,
}


@pytest.mark.parametrize("norm", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_other_statistics_over_a_named_axis_are_left(norm):
    def on_shard(x, vectors):
        return norm(x.reshape(-1, 5), vectors)

    fused = fuse_quietly(under_shard_map(on_shard, check_vma=False), "xla")
    assert not replaced_by(fused, IMAGES, VECTORS)[0]
    assert len(reasons_left(fused, IMAGES, VECTORS)) == 1


def block(x, update):
    return rms_norm(x + update, 1)


def array(*shape):
    return jax.ShapeDtypeStruct((*shape, 256, 1024), jnp.bfloat16)


def scanned(x, update):
    return lax.scan(lambda x, _: (jax.checkpoint(block)(x, update), None), x, length=2)[0]


def only_the_factor_is_mapped(factor, x):
    return jax_norms.fuse(lambda factor, x: block(x, x * x) * factor)(factor, x)


FUSED = jax_norms.fuse(block)
# Each with the number of examples of 2**18 elements that count. A residual pays from 16 on.
MAPPED = {
    "too few": (jax.vmap(FUSED), [array(15), array(15)], 15),
    "enough": (jax.vmap(FUSED), [array(16), array(16)], 16),
    "one argument": (jax.vmap(FUSED, (None, 0)), [array(), array(16)], 16),
    "nested": (jax.vmap(jax.vmap(FUSED)), [array(3, 3), array(3, 3)], 9),
    "crossed": (jax.vmap(jax.vmap(FUSED, (0, None)), (None, 0)), [array(4), array(4)], 16),
    "closed over": (jax.vmap(lambda x: jax_norms.fuse(lambda: block(x, -x))()), [array(16)], 16),
    "in a loop": (jax.vmap(jax_norms.fuse(scanned)), [array(16), array(16)], 16),
    "gradients": (jax.vmap(jax.grad(lambda x: FUSED(x, x * x).sum())), [array(16)], 16),
    "not mapped": (jax.vmap(only_the_factor_is_mapped, (0, None)), [array(16), array()], 1),
}


@pytest.mark.parametrize(("function", "arguments", "examples"), MAPPED.values(), ids=MAPPED)
def test_sizes_count_the_axes_of_a_vmap_around_fuse(function, arguments, examples):
    reasons = reasons_left(function, *arguments)
    if examples >= 16:
        assert not reasons
        assert "add_rms_norm" in replaced_by(function, *arguments)[0]
    else:
        (reason,) = reasons
        assert f"it has {examples * 2**18:,} elements" in reason
        assert f"from {2**22:,} on" in reason


def test_the_size_of_a_loss_counts_them_too():
    def loss(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1).mean()

    mapped = jax.vmap(jax_norms.fuse(loss))
    assert not replaced_by(mapped, array(2), np.zeros((2, 256), np.int32))[0]
    assert replaced_by(mapped, array(16), np.zeros((16, 256), np.int32))[0] == ["cross_entropy"]


def after_a_convolution(x):
    kernel = jnp.ones((3, 64, 64))
    y = lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return layer_norm(y + SCALE, SCALE, SCALE) @ KERNEL


@pytest.mark.usefixtures("small_thresholds")
def test_a_norm_after_a_convolution_and_its_bias_is_taken():
    assert replaced_by(jax_norms.fuse(after_a_convolution), X)[0] == ["layer_norm"]


def far_from_its_root(x):
    square = (x * x).mean(-1, keepdims=True)
    for _ in range(50):
        square = square * 1.0
    return x * lax.rsqrt(square + 1e-6)


def far_from_its_result(x):
    factor = lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    for _ in range(50):
        factor = factor * 1.0
    return x * factor


def masked(x):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True, where=x > 0) + 1e-6)


def folded_inference(x):
    gain = lax.rsqrt(jnp.exp(SCALE) + 1e-3)
    return x * gain - SCALE * gain


LEFT = {
    lambda x: layer_norm(x @ KERNEL + SCALE, SCALE, SCALE) @ KERNEL: "follows a product's bias",
    far_from_its_root: "no sum of squares in 40 steps",
    far_from_its_result: "no normalized array in 40 steps",
    masked: "no mask",
    folded_inference: "nor given as",
    lambda x: (x - OTHER[..., :1]) * lax.rsqrt(jnp.exp(OTHER[..., 1:2]) + 1): "is no batch norm",
    lambda x: rms_norm((x + x @ KERNEL) * SCALE, 1): "its residual add is scaled",
}


@pytest.mark.usefixtures("small_thresholds")
@pytest.mark.parametrize(("function", "reason"), LEFT.items(), ids=LEFT.values())
def test_a_norm_that_is_left_has_a_record(function, reason):
    (left,) = reasons_left(fuse_quietly(function, None), X)
    assert reason in left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * jnp.sqrt(jnp.exp(SCALE) + 1),
        lambda x: x / jnp.sqrt(x[0, 0, 0] + 9),
        lambda x: x / jnp.sqrt(jnp.exp(x) + 1e-8),
    ],
)
def test_other_roots_have_no_record(function):
    assert not reasons_left(fuse_quietly(function, None), X)
