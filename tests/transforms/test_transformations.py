"""Every op under the transformations that need one device. `test_batching.py` has `vmap`."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from cases import (
    cases_named,
    distinct_cases,
    every_case,
    one_case_per_kernel,
    one_case_per_rule,
    plain_value_and_grad,
)
from checks import assert_each_close, assert_trees_close
from devices import on_cpu

import jax_norms

pytestmark = pytest.mark.usefixtures("quick_compiles")


def hessian_vector_product(case, implementation):
    def product(x, *rest):
        gradient = jax.grad(case.scalar(implementation))
        forward_over_reverse = jax.jvp(lambda x: gradient(x, *rest), (x,), (jnp.cos(x),))[1]
        return forward_over_reverse, jax.grad(lambda x: jnp.sum(gradient(x, *rest) ** 2))(x)

    return jax.jit(product)


def scanned_with_remat(case, implementation):
    def total(x, *rest):
        step = jax.checkpoint(
            lambda carry, x: (carry + case.scalar(implementation)(x, *rest), None)
        )
        return jax.lax.scan(step, jnp.float32(0), jnp.stack([x, x * x]))[0]

    return jax.jit(jax.grad(total, case.floating))


def mapped_checkpoint(case, implementation):
    def total(x, *rest):
        one = jax.checkpoint(case.scalar(implementation))
        return jax.vmap(lambda x: one(x, *rest))(jnp.stack([x, x * x])).sum()

    return jax.jit(jax.grad(total, case.floating))


@functools.cache
def _plain_results(transform, case, device):
    return transform(case, "xla")(*case.arguments())


def plain_results(transform, case):
    """Compiled once for the CPU, and once for a GPU."""
    return _plain_results(transform, case, jax.config.jax_default_device)


@every_case
def test_hessian_vector_products(case, through_primitives):
    got = hessian_vector_product(case, through_primitives)(*case.arguments())
    assert_each_close(got, plain_results(hessian_vector_product, case))


@distinct_cases
def test_a_scan_with_remat(case, through_primitives):
    got = scanned_with_remat(case, through_primitives)(*case.arguments())
    assert_each_close(got, plain_results(scanned_with_remat, case))


def eager_and_strict(case, implementation):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.eval_shape(case.value_and_grad("xla"), *case.arguments())
        return case.value_and_grad(implementation)(*case.arguments())


def donated_with_x64(case, implementation):
    """Float32 must stay float32, and the gradient may take the place of its argument."""
    x, *rest = case.arguments()
    with jax.enable_x64():
        x = jnp.array(x)
        results = jax.jit(case.value_and_grad(implementation), donate_argnums=0)(x, *rest)
    assert x.is_deleted()
    return results


def in_an_x64_block(case):
    """JAX runs the rules of transformations after the block has ended."""

    def op(*arguments, implementation):
        with jax.enable_x64():
            widened = [x.astype(jnp.float64) if x.dtype == jnp.float32 else x for x in arguments]
            results = case.op(*widened, implementation=implementation)
            return jax.tree.map(lambda result: result.astype(jnp.float32), results)

    return dataclasses.replace(case, op=op)


def with_x64_inside(case, implementation):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*truncated to dtype float32")
        return jax.jit(in_an_x64_block(case).value_and_grad(implementation))(*case.arguments())


def exported(case, implementation):
    program = jax.export.export(
        jax.jit(case.value_and_grad(implementation)),
        platforms=["cuda" if implementation == "cuda" else "cpu"],
        disabled_checks=jax_norms.export_exemptions(),
    )(*case.arguments())
    return jax.jit(program.call)(*case.arguments())


def assert_same_gradients(results, case):
    (value, gradients), expected = results, plain_value_and_grad(case)
    assert_trees_close(value, expected[0], magnitude=100)
    assert_each_close(gradients, expected[1])


@pytest.mark.parametrize("run", [eager_and_strict, donated_with_x64, with_x64_inside])
@every_case
def test_gives_the_same_gradients(case, run, through_primitives):
    assert_same_gradients(run(case, through_primitives), case)


@distinct_cases
def test_an_exported_program_gives_the_same_gradients(case, through_primitives):
    assert_same_gradients(exported(case, through_primitives), case)


@every_case
def test_forward_mode_through_plain_jax(case):
    got = jax.jit(jax.jacfwd(case.scalar("xla"), case.floating))(*case.arguments())
    assert_each_close(got, plain_value_and_grad(case)[1])


@pytest.mark.parametrize("jitted", [False, True])
@cases_named("layer_norm", "batch_norm_training", "cross_entropy", "cross_entropy-middle")
def test_forward_mode_through_the_kernels_names_the_way_out(case, jitted):
    x, *rest = case.arguments()

    def function(x):
        return case.scalar(None)(x, *rest)

    for forward in (jax.jacfwd(function), lambda x: jax.jvp(function, (x,), (x,))):
        with pytest.raises(TypeError, match=r'forward-mode .* Pass implementation="xla"'):
            (jax.jit(forward) if jitted else forward)(x)


@pytest.mark.parametrize("remat3", [False, True])
@pytest.mark.parametrize("transform", [mapped_checkpoint, scanned_with_remat])
@one_case_per_rule
def test_the_next_custom_vjp(case, transform, remat3, configure):
    with on_cpu():
        expected = plain_results(transform, case)
        configure(jax_custom_vjp3=True, jax_remat3=remat3)
        assert_each_close(transform(case, None)(*case.arguments()), expected)


@one_case_per_kernel
def test_hessian(case, through_primitives):
    """Against forward mode twice, for the first and the last argument and their mixed terms."""
    ends = tuple({case.floating[0], case.floating[-1]})
    arguments = case.arguments(rows=2, width=4)
    got = jax.jit(jax.hessian(case.scalar(through_primitives), ends))(*arguments)
    expected = jax.jit(jax.jacfwd(jax.jacfwd(case.scalar("xla"), ends), ends))(*arguments)
    largest = max(float(abs(x).max()) for x in jax.tree.leaves(jax.device_get(expected)))
    assert_trees_close(got, expected, magnitude=10 * largest)


def mapped_gradient(case, implementation):
    gradient = jax.grad(jax.jit(case.scalar(implementation)))
    return jax.jit(lambda x, *rest: jax.vmap(lambda x: gradient(x, *rest))(jnp.stack([x, x * x])))


@pytest.mark.filterwarnings("error:.*truncated to dtype float32")
@pytest.mark.parametrize("transform", [mapped_gradient, hessian_vector_product])
@one_case_per_kernel
def test_transforming_an_x64_block(case, transform, through_primitives):
    got = transform(in_an_x64_block(case), through_primitives)(*case.arguments())
    assert_each_close(got, plain_results(transform, case))
