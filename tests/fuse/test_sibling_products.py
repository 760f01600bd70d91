"""The products for queries and keys stay apart, so that no slice stands before their norms."""

import re

import jax
import jax.numpy as jnp
import pytest
from checks import normal
from plain import rms_norm
from promise import check_promise

import jax_norms

X = normal((32, 64), jnp.bfloat16)
KERNELS = [normal((64, 128), jnp.bfloat16, seed, deviation=0.2) for seed in (1, 2, 3)]


def attention_inputs(x, *kernels, returns_queries=False, **options):
    q, k, v = (jnp.dot(x, kernel, **options) for kernel in kernels)
    normalized = [rms_norm(a.reshape(-1, 2, 64).astype(jnp.float32), 2) for a in (q, k)]
    return [*normalized, v, *[q] * returns_queries]


def precisions(*arguments, **options):
    fused = jax_norms.fuse(lambda *a: attention_inputs(*a, **options), implementation="xla")
    equations = jax.make_jaxpr(fused)(*arguments).eqns
    return [e.params["precision"] for e in equations if e.primitive is jax.lax.dot_general_p]


def test_values_and_gradients_stay(everything):
    check_promise(attention_inputs, [(X, *KERNELS)], everything, "rms_norm")


def test_each_product_gets_a_precision_of_its_own():
    found = precisions(X, *KERNELS)
    assert len(found) == len(set(found)) == 3


def test_a_product_with_another_use_is_computed_once():
    assert len(precisions(X, *KERNELS, returns_queries=True)) == 3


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
