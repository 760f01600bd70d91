"""Whole NNX models, converted."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import custom_calls, normal
from devices import on_cpu
from flax import nnx, serialization
from layer_checks import assert_like_original, assert_near, randomized

import jax_norms.nnx
from jax_norms.nnx import convert

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal((4, 6, 8))


class Model(nnx.Module):
    def __init__(self, norms=nnx):
        rngs = nnx.Rngs(0)
        self.batch = norms.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.listed = nnx.List([norms.RMSNorm(8, rngs=rngs), norms.InstanceNorm(8, rngs=rngs)])
        self.nested = nnx.Sequential(norms.GroupNorm(8, 2, rngs=rngs), abs)
        self.first = self.last = norms.LayerNorm(8, rngs=rngs)

    def __call__(self, x):
        for layer in (self.first, self.batch, *self.listed, self.nested, self.last):
            x += layer(x)
        return x


class Stack(nnx.Module):
    def __init__(self):
        build = nnx.vmap(lambda _: nnx.LayerNorm(8, rngs=nnx.Rngs(0)))
        self.scanned, self.mapped = build(np.zeros(3)), build(np.zeros(4))

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: x + jnp.sin(layer(x)))
        x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.scanned)
        return nnx.vmap(lambda layer, x: layer(x))(self.mapped, x)


class Doubled(nnx.LayerNorm):
    def __init__(self):
        super().__init__(8, rngs=nnx.Rngs(0))
        self.inner = nnx.RMSNorm(8, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return 2 * super().__call__(x) + self.inner(x)


class NoPytree(nnx.RMSNorm, pytree=False):
    def __init__(self):
        super().__init__(8, rngs=nnx.Rngs(0))


def built(cls, *arguments):
    with on_cpu():
        model = cls(*arguments)
        nnx.update(model, jax.device_put(randomized(nnx.state(model))))
    return model


def functional(model):
    graph, _, statistics = nnx.split(model, nnx.Param, nnx.BatchStat)

    def apply(parameters, x):
        model = nnx.merge(graph, parameters, statistics, copy=True)
        return model(x), nnx.state(model, nnx.BatchStat)

    return apply


def kernel_calls(model):
    return custom_calls(functional(model), nnx.state(model, nnx.Param), X)


@pytest.mark.parametrize("cls", [Model, Stack, Doubled])
def test_converted_model_matches_the_original(cls, through_primitives):
    model = built(cls)
    ours = functional(convert(model, implementation=through_primitives))
    assert_like_original(ours, functional(model), nnx.state(model, nnx.Param), X)


@pytest.mark.parametrize(("cls", "norms"), [(Model, 5), (Stack, 2), (Doubled, 2), (NoPytree, 1)])
def test_converted_model_calls_kernels_and_the_original_does_not(cls, norms, native):
    model = built(cls)
    assert len(kernel_calls(convert(model))) >= norms
    assert "rsqrt" not in str(
        jax.make_jaxpr(functional(convert(model)))(nnx.state(model, nnx.Param), X)
    )
    assert kernel_calls(model) == []


def test_training_and_evaluating_follow_the_original(through_primitives):
    @nnx.jit
    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(jnp.cos(model(x))))(model))

    def history(prepare):
        model = built(Model)
        # Made before the conversion, which it survives.
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
        model = prepare(model)
        for seed in range(2):
            train(model, optimizer, normal(X.shape, seed=seed))
        trained = jax.device_get(nnx.to_pure_dict(nnx.state(model)))
        model.eval()
        y = nnx.jit(Model.__call__)(model, X)
        np.testing.assert_array_equal(model.batch.mean[...], trained["batch"]["mean"])
        return trained, y

    got = history(lambda model: convert(model, implementation=through_primitives))
    with on_cpu():
        assert_near(got, history(lambda model: model), 1e-5)


def test_call_and_view_switch_batch_norm():
    with on_cpu():
        layer = jax_norms.nnx.BatchNorm(8, use_running_average=None, rngs=nnx.Rngs(0))
        with pytest.raises(ValueError, match="use_running_average"):
            layer(X)
        nnx.view(layer, use_running_average=True)(X)
        layer(X, True)
        assert not np.any(layer.mean[...])
        layer(X, use_running_average=False)
        assert np.all(layer.mean[...])


def test_conversion_keeps_sharing_and_leaves_its_argument():
    model = built(Model)
    converted = convert(model)
    assert converted.first is converted.last
    assert converted.first.scale is model.first.scale
    assert (type(converted.first), type(model.first)) == (jax_norms.nnx.LayerNorm, nnx.LayerNorm)
    assert type(convert({"norm": model.batch})["norm"]) is jax_norms.nnx.BatchNorm


def test_converted_model_equals_one_built_from_the_layers():
    assert nnx.graphdef(convert(built(Model))) == nnx.graphdef(built(Model, jax_norms.nnx))


def test_norms_inside_flax_modules_and_abstract_models_are_converted():
    attention = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(2, 8, normalize_qk=True, rngs=nnx.Rngs(0))
    )
    assert type(convert(attention).query_ln) is jax_norms.nnx.LayerNorm


@pytest.mark.parametrize("cls", [Model, Doubled])
def test_converting_twice(cls):
    model = built(cls)
    once = convert(model, implementation="xla")
    assert nnx.graphdef(convert(once)) == nnx.graphdef(once)
    assert nnx.graphdef(convert(once, implementation="cuda")) == nnx.graphdef(
        convert(model, implementation="cuda")
    )


@pytest.mark.parametrize("cls", [Model, Doubled])
def test_converted_model_can_be_copied_and_pickled(cls, native):
    model = convert(built(cls))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert kernel_calls(other) == kernel_calls(model) != []


@pytest.mark.parametrize("order", [(nnx, jax_norms.nnx), (jax_norms.nnx, nnx)])
def test_checkpoints_load_both_ways(order):
    saved = nnx.to_pure_dict(nnx.state(built(Model, order[0])))
    with on_cpu():
        model = Model(order[1])
    template = nnx.to_pure_dict(nnx.state(model))
    nnx.update(model, serialization.from_bytes(template, serialization.to_bytes(saved)))
    assert_near(nnx.to_pure_dict(nnx.state(model)), saved, 0)


def test_custom_promotion_is_obeyed():
    def halve_and_keep_dtypes(arrays, dtype):
        return (arrays[0] / 2, *arrays[1:])

    options = {"dtype": jnp.bfloat16, "epsilon": 1.0, "promote_dtype": halve_and_keep_dtypes}
    with on_cpu():
        layer = built(lambda: nnx.RMSNorm(8, rngs=nnx.Rngs(0), **options))
        parameters = nnx.state(layer, nnx.Param)
        assert_like_original(functional(convert(layer)), functional(layer), parameters, X)


def test_an_attribute_of_a_subclass_is_not_overwritten():
    layer = built(Doubled)
    layer.implementation = "mine"
    with pytest.raises(TypeError, match="Doubled has an attribute `implementation` of its own"):
        convert(layer)


@pytest.mark.parametrize(
    "store",
    [
        lambda model: model.__call__,
        lambda model: lambda x: model.batch(x),
        lambda model: functools.partial(nnx.BatchNorm.__call__, model.batch),
        lambda model: jax.jit(model.first.__call__),
    ],
    ids=["method", "closure", "partial", "jit"],
)
def test_a_stored_function_that_holds_the_unconverted_model_warns(store):
    model = built(Model)
    model.nested.steps = [abs, store(model)]
    with pytest.warns(RuntimeWarning, match=r"stored at nested\.steps\.1 keep referring"):
        convert(model)


@pytest.mark.filterwarnings("error:convert")
def test_a_stored_function_that_holds_no_part_of_the_model_is_kept_quietly():
    model, other = built(Model), built(Model)

    def repeat(x, times):
        return repeat(other(x), times - 1) if times else x

    model.step = repeat
    assert convert(model).step is repeat


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be or hold an NNX module, got State"):
        convert(nnx.state(built(Model)))
    with pytest.raises(ValueError, match="implementation must be one of"):
        convert(built(Model), implementation="gpu")
    with pytest.raises(ValueError, match="LayerNorm: x must have the 8 features"):
        jax.eval_shape(lambda x: convert(built(Model)).first(x), normal((2, 5)))


def test_a_model_without_norms_warns():
    with pytest.warns(RuntimeWarning, match="found no norm.*call a function such as"):
        jax_norms.nnx.convert(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))


def test_forward_mode_names_the_way_out():
    model, x = nnx.RMSNorm(4, rngs=nnx.Rngs(0)), jnp.arange(4.0)
    with pytest.raises(TypeError, match=r'implementation="xla" to .*`convert`'):
        jax.jvp(jax_norms.nnx.convert(model), (x,), (x,))
    got = jax.jvp(jax_norms.nnx.convert(model, implementation="xla"), (x,), (x[::-1],))
    assert_near(got, jax.jvp(model, (x,), (x[::-1],)), 1e-6)
