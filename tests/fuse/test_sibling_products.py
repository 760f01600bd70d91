"""The products for queries and keys stay apart, so that no slice stands before their norms."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from checks import normal
from fuse_checks import replaced_by
from plain import rms_norm, standardize
from promise import check_promise

import jax_norms

X = normal((32, 64), jnp.bfloat16)
KERNELS = [normal((64, 128), jnp.bfloat16, seed, deviation=0.2) for seed in (1, 2, 3)]


def attention_inputs(x, *kernels, returns_queries=False, **options):
    q, k, v = (jnp.dot(x, kernel, **options) for kernel in kernels)
    normalized = [rms_norm(a.reshape(-1, 2, 64).astype(jnp.float32), 2) for a in (q, k)]
    return [*normalized, v, *[q] * returns_queries]


def products(function, *arguments):
    equations = jax.make_jaxpr(jax_norms.fuse(function, implementation="xla"))(*arguments).eqns
    return [e for e in equations if e.primitive is jax.lax.dot_general_p]


def precisions(*arguments, **options):
    found = products(functools.partial(attention_inputs, **options), *arguments)
    return [e.params["precision"] for e in found]


def test_values_and_gradients_stay(everything):
    # The check would otherwise give every product the highest precision, which `fuse` keeps.
    function = functools.partial(attention_inputs, precision="default")
    with jax.default_matmul_precision("highest"):
        assert len({e.params["precision"] for e in products(function, X, *KERNELS)}) == 3
    check_promise(function, [(X, *KERNELS)], everything, "rms_norm")


def test_each_product_gets_a_precision_of_its_own():
    found = precisions(X, *KERNELS)
    assert len(found) == len(set(found)) == 3


def test_the_products_keep_their_scope():
    def function(x, *kernels):
        with jax.named_scope("projections"):
            q, *others = (x @ kernel for kernel in kernels)
        return rms_norm(q, 1), others

    found = products(function, X, *KERNELS)
    assert len({e.params["precision"] for e in found}) == 2
    assert [str(e.source_info.name_stack) for e in found] == ["projections"] * 3


def with_another_use(*arguments):
    return attention_inputs(*arguments, returns_queries=True)


def after_a_residual_layer_norm(x, *kernels):
    total = x + x * x
    y = standardize(total.astype(jnp.float32), -1).astype(x.dtype)
    return [total, *attention_inputs(y, *kernels)]


def as_its_own_gate(x, *kernels):
    q, *others = (x @ kernel for kernel in kernels)
    return [rms_norm(q.astype(jnp.float32), 1).astype(q.dtype) * jax.nn.silu(q), *others]


@pytest.mark.usefixtures("all_pay")
@pytest.mark.parametrize(
    "function", [with_another_use, after_a_residual_layer_norm, as_its_own_gate]
)
def test_a_step_has_as_many_products_as_without_fuse(function):
    def count(function):
        def loss(arguments):
            return sum(jnp.sum(y * y) for y in function(*arguments))

        program = jax.jit(jax.value_and_grad(loss)).lower((X, *KERNELS)).as_text()
        return program.count("stablehlo.dot_general")

    assert "rms_norm" in replaced_by(jax_norms.fuse(function), X, *KERNELS)[0]
    assert count(jax_norms.fuse(function)) == count(function)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("bfloat16", {"preferred_element_type": "float32"}),
        ("bfloat16", {"precision": "highest"}),
    ],
)
def test_a_precision_that_matters_or_was_chosen_stays(dtype, options):
    assert len(set(precisions(*(x.astype(dtype) for x in (X, *KERNELS)), **options))) == 1


@pytest.mark.gpu
def test_xla_merges_the_products_only_without_fuse():
    def has_merged_product(function):
        types = [jax.ShapeDtypeStruct(s, X.dtype) for s in [(4096, 512), *[(512, 128)] * 3]]
        program = jax.jit(function).lower(*types).compile().as_text()
        return bool(re.search(r"\[(4096,(256|384)|(256|384),4096)\]", program))

    assert has_merged_product(attention_inputs)
    assert not has_merged_product(jax_norms.fuse(attention_inputs, implementation="cuda"))
