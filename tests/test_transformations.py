"""Every op under the transformations that need one device."""

import jax
import jax.numpy as jnp
import pytest
from cases import every_case
from checks import assert_trees_close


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


def eager_and_strict(case, implementation):
    def run(*arguments):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return case.value_and_grad(implementation)(*arguments)[1]

    return run


@every_case
@pytest.mark.parametrize(
    "transform", [hessian_vector_product, scanned_with_remat, eager_and_strict]
)
def test_agrees_with_plain_jax(case, transform, through_primitives):
    got, expected = (transform(case, i)(*case.arguments()) for i in (through_primitives, "xla"))
    for one, other in zip(got, expected, strict=True):
        assert_trees_close(one, other, magnitude=10 * float(jnp.abs(other).max()))
