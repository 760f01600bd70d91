"""Calls of one op that differ in which arguments are frozen each get their own gradients.

They share a trace of the op, of which JAX remembers only the last residuals' structure and
mapped axes.
"""

import jax
import jax.numpy as jnp
import pytest
from cases import distinct_cases, plain_value_and_grad
from checks import assert_each_close, normal, wide

import jax_norms

pytestmark = pytest.mark.usefixtures("quick_compiles")


def mapped(scalar):
    """The same function, as the only element of a `vmap`."""
    return lambda *arguments: jax.vmap(scalar)(*(x[None] for x in arguments))[0]


@distinct_cases
@pytest.mark.parametrize("wrap", [lambda scalar: scalar, mapped], ids=["plain", "mapped"])
def test_each_argument_alone_in_one_program(case, wrap, through_primitives):
    scalar = wrap(case.scalar(through_primitives))

    def total(*arguments):
        frozen = jax.lax.stop_gradient(arguments)
        return sum(scalar(*frozen[:i], arguments[i], *frozen[i + 1 :]) for i in case.floating)

    gradients = jax.jit(jax.grad(total, case.floating))(*case.arguments())
    assert_each_close(gradients, plain_value_and_grad(case)[1])


@distinct_cases
def test_after_programs_that_froze_other_arguments(case, through_primitives):
    scalar, arguments = case.scalar(through_primitives), case.arguments(rows=3)
    for trained in case.floating, case.floating[-1]:
        jax.eval_shape(jax.grad(scalar, trained), *arguments)
    # Under remat, JAX differentiates the op anew.
    gradients = jax.jit(jax.grad(jax.checkpoint(scalar), case.floating))(*arguments)
    assert_each_close(gradients, plain_value_and_grad(case, rows=3)[1])


def test_a_commitment_loss_trains_both_sides():
    def loss(encoded, code):
        stop = jax.lax.stop_gradient
        return jax_norms.mse_loss(stop(encoded), code) + jax_norms.mse_loss(encoded, stop(code)) / 4

    encoded, code = normal((5, 7)), normal((5, 7), seed=1)
    slope = 2 * (wide(encoded) - wide(code)) / code.size
    d_encoded, d_code = jax.grad(loss, (0, 1))(jnp.asarray(encoded), jnp.asarray(code))
    assert_each_close(d_encoded, (slope / 4).astype(code.dtype))
    assert_each_close(d_code, -slope.astype(code.dtype))
