"""Whole linen models, converted."""

import jax
import jax.numpy as jnp
import pytest
from checks import custom_calls, normal
from devices import on_cpu
from flax import linen as nn
from flax import serialization
from layer_checks import assert_like_original, assert_near, randomized

import jax_norms.linen
from jax_norms.linen import convert

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal((4, 6, 8))
RANDOM = {"scale_init": nn.initializers.normal(), "bias_init": nn.initializers.normal()}


class Model(nn.Module):
    norms: object = nn

    @nn.compact
    def __call__(self, x):
        norms, shared = self.norms, self.norms.LayerNorm(**RANDOM)
        x += shared(x)
        x += norms.BatchNorm(momentum=0.5, **RANDOM)(x, False)
        for layer in (norms.RMSNorm(), norms.InstanceNorm(), norms.GroupNorm(2), shared):
            x += jnp.sin(layer(x))
        return x


class Block(nn.Module):
    def setup(self):
        self.norm = nn.LayerNorm()

    def __call__(self, x, _):
        return x + jnp.sin(self.norm(x)), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(Block), length=3, **lifted)()(x, None)
        return nn.vmap(nn.RMSNorm, **lifted)()(x)


class Doubled(nn.LayerNorm):
    @nn.compact
    def __call__(self, x):
        return 2 * super().__call__(x) + nn.RMSNorm()(x)


def variables_of(model):
    return randomized(jax.eval_shape(lambda: model.init(jax.random.key(0), X)))


def functional(model):
    variables = variables_of(model)

    def apply(parameters, x):
        return model.apply(variables | {"params": parameters}, x, mutable="batch_stats")

    return apply, variables["params"]


@pytest.mark.parametrize("cls", [Model, Stack, Doubled])
def test_converted_function_matches_the_original(cls, through_primitives):
    apply, parameters = functional(cls())
    assert_like_original(convert(apply, implementation=through_primitives), apply, parameters, X)


@pytest.mark.parametrize(("cls", "norms"), [(Model, 5), (Stack, 2), (Doubled, 2)])
def test_converted_function_calls_kernels_and_the_original_does_not(cls, norms, native):
    apply, parameters = functional(cls())
    assert len(custom_calls(convert(apply), parameters, X)) >= norms
    assert "rsqrt" not in str(jax.make_jaxpr(convert(apply))(parameters, X))
    assert custom_calls(apply, parameters, X) == []


@pytest.mark.parametrize("jitted", ["function", "module"])
def test_a_jit_inside_is_traced_again_and_keeps_its_own_trace(jitted, native):
    apply, parameters = functional(nn.jit(nn.LayerNorm)() if jitted == "module" else nn.LayerNorm())
    apply = jax.jit(apply) if jitted == "function" else apply

    def count(function):  # A new outer function each time, so that only the inner cache is used.
        return len(custom_calls(lambda *given: function(*given), parameters, X))

    functions = (apply, convert(apply), convert(apply, implementation="xla"), apply)
    assert [count(function) for function in functions] == [0, 1, 0, 0]


def test_the_outermost_choice_wins_and_none_keeps_the_inner_one(native):
    apply, parameters = functional(nn.LayerNorm())
    own, _ = functional(jax_norms.linen.LayerNorm(implementation="xla"))
    for inner in (own, convert(apply, implementation="xla")):
        assert custom_calls(convert(inner), parameters, X) == []
        assert len(custom_calls(convert(inner, implementation="cuda"), parameters, X)) == 1


def test_uncovered_call_in_a_converted_function():
    layer = nn.LayerNorm(force_float32_reductions=False)
    apply, parameters = functional(layer)
    assert str(jax.make_jaxpr(convert(apply, implementation="xla"))(parameters, X)) == str(
        jax.make_jaxpr(apply)(parameters, X)
    )
    with pytest.raises(RuntimeError, match="covers force_float32_reductions=False"):
        jax.eval_shape(convert(apply, implementation="cuda"), parameters, X)
    assert custom_calls(functional(nn.LayerNorm())[0], parameters, X) == []


def test_init_gives_the_same_variables_so_checkpoints_load_both_ways():
    with on_cpu():
        original, ours, converted = (
            jax.jit(init)(jax.random.key(0), X)
            for init in (Model().init, Model(jax_norms.linen).init, convert(Model().init))
        )
    assert_near(converted, original, 0)
    assert serialization.to_bytes(ours) == serialization.to_bytes(original)


def test_partitioned_parameters_keep_their_names():
    scale_init = nn.with_partitioning(nn.initializers.ones, ("model",))
    variables = variables_of(jax_norms.linen.RMSNorm(scale_init=scale_init))
    assert nn.get_partition_spec(variables) == {"params": {"scale": jax.P("model")}}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.GroupNorm(2, scale_init=lambda *_: jnp.ones((1, 1, 8))), X.shape),
        (nn.LayerNorm(reduction_axes=(-2, -1), feature_axes=(-2, -1)), (1,) * 6 + X.shape),
    ],
    ids=["initializer", "rank-9"],
)
@pytest.mark.filterwarnings("ignore:.*no jax_norms kernel covers")
def test_parameters_of_unusual_shapes_load(layer, shape):
    x = X.reshape(shape)
    with on_cpu():
        variables = randomized(layer.init(jax.random.key(0), x))
        assert_near(convert(layer.apply)(variables, x), layer.apply(variables, x), 1e-6)


@pytest.mark.parametrize("epsilon", [1e-6, 0.0])
def test_intermediates_are_captured_once(epsilon):
    layer = jax_norms.linen.LayerNorm(epsilon, implementation="xla")
    apply = convert(lambda: layer.apply(variables_of(layer), X, capture_intermediates=True))
    assert len(jax.eval_shape(apply)[1]["intermediates"]["__call__"]) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("GroupNorm", {"num_groups": 2, "group_size": 4}, "Either `num_groups` or `group_size`"),
        ("GroupNorm", {"num_groups": None, "group_size": 3}, "not multiple of the group size"),
        ("GroupNorm", {"num_groups": 3}, "divide the 8 channels"),
        ("InstanceNorm", {"feature_axes": 0}, "cannot include the leading dimension"),
        ("BatchNorm", {}, "use_running_average"),
    ],
)
def test_what_the_original_rejects_is_rejected(name, options, message):
    with pytest.raises(ValueError, match=message):
        variables_of(getattr(jax_norms.linen, name)(**options, implementation="cuda"))


@pytest.mark.parametrize("wrong", [Model(), Model, {}])
def test_convert_asks_for_a_function(wrong):
    with pytest.raises(TypeError, match=r"fn must be a function, such as `model\.apply`"):
        convert(wrong)


def test_a_function_that_runs_no_norm_warns_once():
    apply, parameters = functional(nn.Dense(2))
    converted = convert(convert(apply))
    with pytest.warns(RuntimeWarning, match="found no norm.*call a function such as") as caught:
        for _ in range(2):
            jax.eval_shape(lambda: converted(parameters, X))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:.*found no norm")
def test_norms_in_a_cached_trace_or_another_conversion_do_not_warn():
    apply, parameters = functional(Model())
    jitted = jax.jit(apply)
    for converted in (convert(jitted), convert(jitted), convert(convert(apply))):
        jax.eval_shape(converted, parameters, X)
