"""The general path: XLA's product stores a chunk's logits, and the head's own kernels read them."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core import plans
from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.kernel import Arrays
from jax_norms._src.output_layer.head import STUDENT, Layer
from jax_norms._src.output_layer.path import Path

_WIDE_LOGITS = "it is faster: it needs no pass to widen the logits, or to narrow their gradient"


class StoredLogits(Path):
    """Runs any head, in any dtype and on any device."""

    def run(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        head, shard = self.head, self.shard
        of_layers = {name for layer in head.layers for name in layer.operands}
        given = {n: x for n, x in operands.items() if n in head.dims and n not in of_layers}
        if "saved_logits" not in given:
            # XLA may round this product differently than in the forward pass. So the head finds its
            # peak again, since the exponential of a huge logit's last digit would overflow.
            given = {name: x for name, x in given.items() if name not in head.saved}
        needed, products = set(wanted), {}
        for layer in head.layers:
            if "saved_logits" in given:
                products[layer] = given.pop("saved_logits")[: len(operands["hidden"])]
            else:
                products[layer] = self._product(layer, operands)
            given[layer.logits] = _with_bias(products[layer], layer, operands)
            if gradients := needed & {f"d_{name}" for name in layer.operands}:
                needed = needed - gradients | {f"d_{layer.logits}"}
        is_wide = given["logits"].dtype != operands["hidden"].dtype
        if is_wide and len(head.layers) == 1 and shard.implementation is None:
            shard = dataclasses.replace(shard, implementation="xla")
            given["logits"] = plans.NO_KERNEL.bind(given["logits"], reason=_WIDE_LOGITS)

        needed = {name for name in needed if not name.startswith("saved_")}
        results = head.from_logits(shard, head.expand(shard.frame, given), sorted(needed))
        results = head.squeeze(shard.frame, results)
        for layer in head.layers:
            if f"d_{layer.logits}" in needed:
                results |= self._gradients(layer, operands, results[f"d_{layer.logits}"])
        results = {name: x for name, x in results.items() if name in wanted}
        if "saved_logits" in wanted:
            (product,) = products.values()
            results["saved_logits"] = jnp.pad(product, [(0, self.tokens - len(product)), (0, 0)])
        return results

    def can_save(self, operands: Arrays) -> bool:
        return self.options.saved_dtype == self.options.product_dtype(operands["hidden"].dtype)

    def bytes_per_logit(self, operands: Arrays, has_gradient: bool, layer: Layer) -> float:
        dtype = operands[layer.hidden].dtype
        product = self.options.product_dtype(dtype)
        is_in_place = _logits_dtype(product, operands.get(layer.bias)) == dtype or not has_gradient
        return product.itemsize + (0 if is_in_place else dtype.itemsize)

    def _product(self, layer: Layer, operands: Arrays) -> jax.Array:
        hidden, options = operands[layer.hidden], self.options
        dtype = options.product_dtype(hidden.dtype)
        return jnp.matmul(
            hidden,
            operands[layer.kernel],
            precision=options.precision,
            preferred_element_type=dtype,
        )

    def _gradients(self, layer: Layer, operands: Arrays, d_logits: jax.Array) -> Arrays:
        """Returns the gradients of a layer's arrays."""
        hidden, kernel = operands[layer.hidden], operands[layer.kernel]
        narrow, compute = d_logits.astype(hidden.dtype), compute_dtype(hidden.dtype)
        product = functools.partial(jnp.matmul, precision=self.options.precision)
        sums = hidden.dtype if self.narrow_gradient and layer is STUDENT else compute
        return {
            f"d_{layer.hidden}": product(narrow, kernel.T),
            f"d_{layer.bias}": d_logits.sum(0, compute),
        } | {
            f"d_{name}": product(inputs.T, narrow, preferred_element_type=sums)
            for name, inputs in layer.inputs_of(operands).items()
        }


def _with_bias(product: jax.Array, layer: Layer, operands: Arrays) -> jax.Array:
    if layer.bias not in operands:
        return product
    dtype = _logits_dtype(product.dtype, operands[layer.bias])
    return product.astype(dtype) + operands[layer.bias].astype(dtype)[None]


def _logits_dtype(product_dtype: Any, bias: Any) -> Any:
    """Returns the dtype of a product plus a bias or None. A bias is never narrowed to 16 bits."""
    is_alike = bias is None or bias.dtype == product_dtype
    return product_dtype if is_alike else compute_dtype(product_dtype)
