"""Keeps XLA from merging the product that a kernel reads with other products of the same array.

XLA joins the products for queries, keys and values into one, and slices its result. It can fuse a
slice into a norm of its own, but a kernel would need a copy, and so would the kernel's gradient.

XLA joins only products of equal `precision`, and no precision changes a 16-bit product. So each
product gets a precision of its own. An optimization barrier would also work, but a loop would then
save the operands twice, and a mesh might gather them twice.
"""

import itertools

import jax
from jax.lax import Precision

from jax_norms._src.fuse.algebra.values import Read
from jax_norms._src.fuse.graph.node import Node, cast_to_type_of
from jax_norms._src.fuse.graph.walks import downstream, paths_to, strip_casts, strip_exact_casts

_DEFAULT, *_OTHER_PRECISIONS = itertools.product(Precision, repeat=2)


def read_unmerged(node: Node, result: Node, read: Read) -> jax.Array:
    """Returns the value of a node, which a kernel reads to compute `result`.

    If the node is a product that has siblings and no other use, XLA will compute it on its own.
    """
    product = strip_exact_casts(node)
    if product.op != "dot_general" or product.params["precision"] not in (None, _DEFAULT):
        return read(node)
    is_narrow = all(x.is_float and x.dtype.itemsize == 2 for x in (product, *product.inputs))
    siblings = max(map(_products_of, product.inputs), key=len)
    if not (is_narrow and siblings[1:] and product in siblings and paths_to(result, [product])):
        return read(node)
    precision = _OTHER_PRECISIONS[siblings.index(product) % len(_OTHER_PRECISIONS)]
    return cast_to_type_of(product.apply(*map(read, product.inputs), precision=precision), node)


def _products_of(operand: Node) -> list[Node]:
    """Returns the products that read an array, directly or through casts and reshapes."""
    readers = downstream(strip_casts(operand), lambda node: node.is_float_cast or node.is_reshape)
    return [node for node in readers if node.op == "dot_general"]
