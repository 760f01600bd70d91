"""A malformed direct call of a target gives an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = pytest.mark.gpu

X = np.ones((1, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("operands", "result", "message"),
    [
        ([X[0]], X, r"x must be of rank 3, got F32\[4, 8\]"),
        ([X.astype(np.int32)], X, "x must be F16, BF16, F32 or F64"),
        ([X], X[:, :3], r"y must be F32\[1, 4, 8\], got F32\[1, 3, 8\]"),
        ([X, X], X, "too many operands"),
    ],
)
def test_malformed_call(operands, result, message):
    call = jax.ffi.ffi_call(
        "jax_norms_sparsemax_forward_v1", jax.ShapeDtypeStruct(result.shape, result.dtype)
    )
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(*operands))


def test_every_target_rejects_a_call_that_lacks_its_buffers(native):
    for target in native.handlers():
        call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((2,), jnp.float32))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=target):
            jax.block_until_ready(call(X))
