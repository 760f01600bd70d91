import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from checks import assert_close, lowered_for_cuda, normal, value_and_vjp, wide
from loss_checks import check_linear_cross_entropy, random_labels
from tables import kernels_only, quickly

import jax_norms
from jax_norms._src.losses import linear_cross_entropy_kernels


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk_size", [kernels_only(None), 8, kernels_only(1000)])
@quickly
def test_matches_reference(chunk_size, reduction, dtype, implementation):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0}
    check_linear_cross_entropy(
        (3, 7, 16), 101, dtype, implementation, reduction, chunk_size, **options
    )


@pytest.mark.parametrize(
    ("chunk_size", "reduction"), [(None, "mean"), (None, "none"), (1000, "mean")]
)
@quickly
def test_one_chunk_holds_every_token(chunk_size, reduction, implementation):
    dtype = jnp.dtype("bfloat16")
    check_linear_cross_entropy((3, 7, 16), 101, dtype, implementation, reduction, chunk_size)


@quickly
def test_tied_embeddings(implementation):
    table, labels = normal((50, 8)), random_labels(13, 50)

    def fused(table):
        options = {"chunk_size": 4, "precision": "highest", "implementation": implementation}
        return jax_norms.linear_cross_entropy(table[:13], table.T, labels, **options)

    gradient = reference.cross_entropy(wide(table[:13]) @ wide(table).T, labels)[1] / 13
    expected = gradient.T @ table[:13]
    expected[:13] += gradient @ table
    assert_close(value_and_vjp(fused, (table,), np.float32(1))[1][0], expected)


def test_empty_batch(implementation):
    function = functools.partial(
        jax_norms.linear_cross_entropy, labels=[], implementation=implementation
    )
    loss, (_, d_kernel) = value_and_vjp(
        function, (np.zeros((0, 4), np.float32), normal((4, 5))), np.float32(1)
    )
    assert loss == 0 and not d_kernel.any()


def gradient_of(**options):
    def loss(hidden, kernel):
        return jax_norms.linear_cross_entropy(
            hidden, kernel, jnp.zeros(len(hidden), int), **options
        )

    return jax.value_and_grad(loss, (0, 1))


def test_a_scalar_loss_costs_three_products(native):
    text = lowered_for_cuda(gradient_of(chunk_size=4), normal((12, 8)), normal((8, 16)))
    assert text.count("stablehlo.dot_general") == 3


def test_the_default_precision_of_the_caller_applies(native):
    def step(*arguments):
        with jax.default_matmul_precision("highest"):
            return gradient_of(chunk_size=4)(*arguments)

    text = lowered_for_cuda(step, normal((12, 8)), normal((8, 16)))
    assert text.count("precision = [HIGHEST, HIGHEST]") == 3


def test_never_holds_all_the_logits(implementation):
    tokens, classes = 16384, 8192
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((tokens, 16), (16, classes))]
    compiled = (
        jax.jit(gradient_of(chunk_size=128, implementation=implementation)).lower(*shapes).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * classes * 4 / 8


@pytest.mark.parametrize("reduction", ["mean", "none"])
@quickly
def test_a_first_chunk_ahead_of_the_loop(reduction, through_primitives, monkeypatch):
    monkeypatch.setattr(linear_cross_entropy_kernels, "_LARGE_KERNEL", 1)
    dtype = jnp.dtype("bfloat16")
    check_linear_cross_entropy((3, 9, 16), 103, dtype, through_primitives, reduction, 8)


def test_the_chunks_of_a_large_layer_take_turns(through_primitives):
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((16383, 128), (128, 2**17))]
    compiled = jax.jit(gradient_of(implementation=through_primitives)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.75 * 16383 * 2**17 * 4
