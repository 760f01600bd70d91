"""Checks the arguments that all functions of the output layer share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset, Precision

from jax_norms._src.core.arguments import Arguments, ArrayLike, compute_dtype
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.output_layer.head import Layer, LinearOptions

# JAX keeps a precision of None open until lowering, which may run under another default.
_DEFAULT_PRECISION = (Precision.DEFAULT, Precision.DEFAULT)

# These multiply bfloat16 values exactly and add in float32, as a default bfloat16 product does.
EXACT_FOR_BFLOAT16 = (
    DotAlgorithmPreset.BF16_BF16_F32,
    DotAlgorithmPreset.BF16_BF16_F32_X3,
    DotAlgorithmPreset.BF16_BF16_F32_X6,
    DotAlgorithmPreset.BF16_BF16_F32_X9,
    DotAlgorithmPreset.TF32_TF32_F32,
    DotAlgorithmPreset.TF32_TF32_F32_X3,
    DotAlgorithmPreset.F32_F32_F32,
    jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32),
    jax.lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FoundKernel:
    """A kernel and what `fuse` knows of it, which `linear_*` functions take in place of an array.

    Attributes:
      kernel: A matrix with a column for each class.
      update: More rows of that matrix, or None. The two get their gradients apart, so a frozen
        `kernel` costs no product. Each has at least two rows, since the op broadcasts an axis of
        size 1.
      is_transposed: Whether `kernel` is the transpose of a stored array, such as a tied table.
    """

    kernel: jax.Array
    update: jax.Array | None = None
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})


def checked_layer(
    check: Arguments,
    layer: Layer,
    hidden: ArrayLike,
    kernel: ArrayLike | FoundKernel,
    bias: ArrayLike | None,
) -> Arrays:
    """Returns a layer's arrays under the layer's names, after checking their dtypes and shapes."""
    if isinstance(kernel, FoundKernel):
        if kernel.update is None:
            return checked_layer(check, layer, hidden, kernel.kernel, bias)
        hidden = check.floating(layer.hidden, hidden)
        arrays = checked_layer(check, layer, hidden[..., : len(kernel.kernel)], kernel.kernel, bias)
        return arrays | {layer.hidden: hidden, layer.update: kernel.update}
    hidden, kernel = check.floating(layer.hidden, hidden), check.floating(layer.kernel, kernel)
    if hidden.ndim == 0 or hidden.shape[-1] == 0:
        raise check.wrong_value(layer.hidden, "have a non-empty last axis", f"shape {hidden.shape}")
    if kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1]:
        need = f"have shape ({hidden.shape[-1]}, classes)"
        raise check.wrong_value(layer.kernel, need, kernel.shape)
    check.reducible(f"the last axis of {layer.kernel}", kernel.shape[1], kernel.shape)
    operands = {layer.hidden: hidden, layer.kernel: kernel}
    if bias is not None:
        operands[layer.bias] = check.floating(layer.bias, bias)
        check.shaped(layer.bias, operands[layer.bias], kernel.shape[1:], "one entry for each class")
    _check_product_is_plain(check, hidden, kernel)
    return operands


def _check_product_is_plain(check: Arguments, hidden: jax.Array, kernel: jax.Array) -> None:
    """Raises an error if a tool has replaced `dot_general` in the caller's code.

    This op traces its products during lowering, so it would silently ignore that replacement.
    """

    def product(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.dot_general(hidden, kernel, (((hidden.ndim - 1,), (0,)), ((), ())))

    types = (jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (hidden, kernel))
    if [eqn.primitive for eqn in jax.make_jaxpr(product)(*types).eqns] != [jax.lax.dot_general_p]:
        raise RuntimeError(
            f"{check.function}: something replaces jax.lax.dot_general here, as Qwix does to "
            "quantize it, but the replacement cannot reach this function's products. Exclude this "
            "module from that tool's rules, or compute the logits yourself and pass them to a "
            "function that takes logits, such as cross_entropy."
        )


def checked_linear(
    check: Arguments,
    softmax: Any,
    hidden_dtypes: Sequence[Any],
    kernels: Mapping[str, Any],
    chunk_size: int | None,
    precision: jax.lax.PrecisionLike,
    preferred_element_type: jax.typing.DTypeLike | None,
    implementation: Implementation,
    recompute: bool = True,
) -> LinearOptions:
    """Returns the op's options, given the head's, and each layer's dtype and `kernel` argument."""
    if chunk_size is not None and (chunk_size := check.integer("chunk_size", chunk_size)) < 1:
        raise check.wrong_value("chunk_size", "be positive", chunk_size)
    precision = _checked_precision(check, precision, hidden_dtypes)
    return LinearOptions(
        softmax,
        chunk_size,
        precision,
        check.implementation(implementation),
        wide_product=_asks_for_wide_product(check, preferred_element_type, hidden_dtypes[0]),
        recompute=check.flag("recompute", recompute),
        transposed=tuple(
            name for name, x in kernels.items() if isinstance(x, FoundKernel) and x.is_transposed
        ),
    )


def _asks_for_wide_product(check: Arguments, preferred: Any, dtype: Any) -> bool:
    """Returns whether `preferred_element_type` keeps the logits from being rounded to 16 bits."""
    name, allowed = "preferred_element_type", (dtype, compute_dtype(dtype))
    check.static(name, preferred)
    if preferred is not None and not any(preferred == one for one in allowed):
        need = " or ".join(["be None", *dict.fromkeys(map(str, allowed))])
        raise check.wrong_value(name, f"{need} for hidden states of {dtype}", repr(preferred))
    return preferred is not None and preferred == compute_dtype(dtype)


def _checked_precision(check: Arguments, precision: Any, dtypes: Sequence[Any]) -> Any:
    """Returns the precision that a product traced here would have, as a pair or an algorithm.

    An algorithm that changes nothing in products of these dtypes becomes the default pair, since
    JAX would convert the operands for it, and only a pair reaches the tensor-core kernel.
    """
    check.static("precision", precision)
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        traced = jax.make_jaxpr(lambda x: jax.lax.dot(x, x, precision=precision))(vector)
    except (TypeError, ValueError):
        need = "be one that jnp.matmul accepts"
        raise check.wrong_value("precision", need, repr(precision)) from None
    precision = traced.eqns[-1].params["precision"]
    is_exact = precision in EXACT_FOR_BFLOAT16 and all(dtype == jnp.bfloat16 for dtype in dtypes)
    is_default = is_exact or precision in (None, DotAlgorithmPreset.DEFAULT)
    return _DEFAULT_PRECISION if is_default else precision
