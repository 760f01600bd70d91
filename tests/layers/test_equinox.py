"""The Equinox layers and converted models, against the originals."""

import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import custom_calls, lowered_for_cuda, normal
from devices import on_cpu
from layer_checks import assert_like_original, assert_near, randomized, with_gradients

import jax_norms.equinox
from jax_norms.equinox import convert

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal((4, 8, 6))

# A class, its arguments, and the shape and dtype of a batch.
LAYERS = {
    "layer": ("LayerNorm", {"shape": 16, "eps": 0.1}, (5, 16), jnp.float32),
    "layer-two-axes": ("LayerNorm", {"shape": (3, 8), "use_bias": False}, (5, 3, 8), jnp.bfloat16),
    "rms": ("RMSNorm", {"shape": 16}, (5, 16), jnp.float32),
    "rms-bare": ("RMSNorm", {"shape": 16, "use_weight": False}, (5, 16), jnp.float16),
    "group": ("GroupNorm", {"groups": 2, "channels": 8}, (5, 8, 3, 4), jnp.float32),
    "group-bare": ("GroupNorm", {"groups": 2, "channelwise_affine": False}, (5, 16), jnp.bfloat16),
}


class Model(eqx.Module):
    shared: eqx.nn.Shared
    nested: dict

    def __init__(self, norms=eqx.nn):
        pair = (norms.LayerNorm(6), norms.LayerNorm(6))
        self.shared = eqx.nn.Shared(pair, lambda pair: pair[1], lambda pair: pair[0])
        self.nested = {"all": eqx.nn.Sequential([norms.GroupNorm(2, 8), norms.RMSNorm((8, 6))])}

    def __call__(self, x):
        first, last = self.shared()
        x += jnp.sin(jax.vmap(jax.vmap(first))(x))
        x += jnp.sin(eqx.filter_vmap(self.nested["all"])(x))
        return jax.vmap(jax.vmap(last))(x)


class Stack(eqx.Module):
    scanned: eqx.nn.LayerNorm
    mapped: eqx.nn.GroupNorm

    def __init__(self):
        self.scanned = eqx.filter_vmap(lambda: eqx.nn.LayerNorm((8, 6)), axis_size=3)()
        self.mapped = eqx.filter_vmap(lambda: eqx.nn.GroupNorm(2, 8), axis_size=4)()

    def __call__(self, x):
        step = eqx.filter_checkpoint(lambda x, layer: (x + jnp.sin(jax.vmap(layer)(x)), None))
        x, _ = jax.lax.scan(step, x, self.scanned)
        return eqx.filter_vmap(lambda layer, x: layer(x))(self.mapped, x)


class Doubled(eqx.nn.LayerNorm):
    inner: eqx.nn.RMSNorm
    factor: int = eqx.field(static=True)

    def __init__(self):
        super().__init__(X.shape)
        self.inner, self.factor = eqx.nn.RMSNorm(X.shape), 2

    def __call__(self, x):
        return self.factor * super().__call__(x) + self.inner(x)


def built(cls, *arguments, **options):
    return randomized(eqx.filter_eval_shape(lambda: cls(*arguments, **options)))


def arrays(model):
    return jax.tree.leaves(eqx.filter(model, eqx.is_array))


def functional(model, wrap=lambda model: model):
    dynamic, static = eqx.partition(model, eqx.is_array)
    structure = jax.tree.structure(dynamic)
    return lambda leaves, x: (wrap(eqx.combine(structure.unflatten(leaves), static))(x), None)


def kernel_calls(model):
    return custom_calls(functional(model), arrays(model), X)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_its_original(name, through_primitives):
    cls, options, shape, dtype = LAYERS[name]
    ours = built(getattr(jax_norms.equinox, cls), **options, implementation=through_primitives)
    original = built(getattr(eqx.nn, cls), **options)
    arguments = arrays(original), normal(shape, dtype, mean=0.5, deviation=2)
    with jax.numpy_dtype_promotion("strict"):  # Which Equinox supports.
        assert_like_original(functional(ours, jax.vmap), functional(original, jax.vmap), *arguments)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_calls_one_kernel_in_each_direction(name, native):
    cls, options, shape, dtype = LAYERS[name]
    layer = built(getattr(jax_norms.equinox, cls), **options)
    both = with_gradients(functional(layer, jax.vmap))
    assert len(custom_calls(both, arrays(layer), normal(shape, dtype))) == 2


@pytest.mark.parametrize("cls", [Model, Stack, Doubled])
def test_converted_model_matches_the_original(cls, through_primitives):
    model = built(cls)
    ours = functional(convert(model, implementation=through_primitives))
    assert_like_original(ours, functional(model), arrays(model), X)


@pytest.mark.parametrize(("cls", "norms"), [(Model, 3), (Stack, 2), (Doubled, 2)])
def test_converted_model_calls_kernels_and_the_original_does_not(cls, norms, native):
    model = built(cls)
    assert len(kernel_calls(convert(model))) >= norms
    assert "rsqrt" not in str(jax.make_jaxpr(functional(convert(model)))(arrays(model), X))
    assert kernel_calls(model) == kernel_calls(convert(model, implementation="xla")) == []


def test_a_training_step_follows_the_original():
    @eqx.filter_jit
    def train(model):
        optimizer = optax.sgd(0.1, momentum=0.9)
        gradients = eqx.filter_grad(lambda model: jnp.mean(jnp.cos(model(X))))(model)
        updates, _ = optimizer.update(gradients, optimizer.init(model))
        return jax.tree.leaves(eqx.apply_updates(model, updates))

    with on_cpu():
        assert_near(train(convert(built(Doubled))), train(built(Doubled)), 1e-6)


@pytest.mark.parametrize("cls", [Stack, Doubled])
def test_converting_twice_and_pickling(cls):
    model = built(cls)
    once = convert(model, implementation="xla")
    assert jax.tree.structure(convert(once)) == jax.tree.structure(once)
    assert jax.tree.structure(pickle.loads(pickle.dumps(once))) == jax.tree.structure(once)
    assert jax.tree.structure(convert(once, implementation="cuda")) == jax.tree.structure(
        convert(model, implementation="cuda")
    )


@pytest.mark.parametrize("order", [(eqx.nn, jax_norms.equinox), (jax_norms.equinox, eqx.nn)])
def test_checkpoints_load_both_ways(order):
    saved, file = built(Model, order[0]), io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, eqx.filter_eval_shape(lambda: Model(order[1])))
    assert_near(arrays(loaded), arrays(saved), 0)
    paths = [[path for path, _ in jax.tree.leaves_with_path(tree)] for tree in (loaded, saved)]
    assert paths[0] == paths[1]


def test_state_and_key_pass_through():
    layer, x = built(jax_norms.equinox.RMSNorm, 8), normal((8,))
    assert jax.eval_shape(lambda: layer(x, state=(), key=None))[1] == ()
    assert jax.eval_shape(lambda: layer(x, None))[1] is None


@pytest.mark.filterwarnings("ignore:.*no jax_norms kernel covers")
@pytest.mark.parametrize(
    ("options", "x", "reason"),
    [
        ({"shape": 8, "eps": 0.0}, normal((8,)), "an epsilon of 0"),
        ({"shape": 8}, normal((8,), np.int32), "an input of dtype int32"),
        ({"shape": 8}, normal((8,), np.complex64), "an input of dtype complex64"),
        ({"shape": 8, "dtype": jnp.int32}, normal((8,)), "a weight of dtype int32"),
        ({"shape": ()}, normal(()), "a scalar input"),
    ],
)
def test_uncovered_call_runs_the_original_or_is_refused(options, x, reason):
    layer = built(eqx.nn.LayerNorm, **options)
    ours, original = (
        lowered_for_cuda(functional(model), arrays(layer), x) for model in (convert(layer), layer)
    )
    assert ours == original
    with pytest.raises(RuntimeError, match=f"LayerNorm: no jax_norms kernel covers {reason}"):
        convert(layer, implementation="cuda")(x)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"jax\.vmap\(layer_norm\)"):
        built(jax_norms.equinox.LayerNorm, 6, implementation="cuda")(X)
    with pytest.raises(ValueError, match="GroupNorm: implementation must be one of"):
        built(jax_norms.equinox.GroupNorm, 2, 8, implementation="gpu")
    with pytest.raises(TypeError, match="model must be or hold an Equinox module, got dict"):
        convert({"weight": X})


def test_a_model_without_norms_warns():
    with pytest.warns(RuntimeWarning, match="found no norm.*call a function such as"):
        jax_norms.equinox.convert(eqx.nn.Linear(2, 2, key=jax.random.key(0)))
