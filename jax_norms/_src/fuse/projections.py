"""Has the matrix products after a norm keep no copy of its result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_norms._src.core.op import with_rules
from jax_norms._src.fuse.algebra import Read
from jax_norms._src.fuse.graph import Node
from jax_norms._src.fuse.match import like


def products_of(y: Node) -> tuple[Node, ...]:
    """The readers of `y`, if all multiply it by a matrix."""
    matrices = all(
        node.op == "dot_general"
        and node.inputs[0] is y
        and node.inputs[1] is not y
        and len(node.inputs[1].shape) == 2
        and node.inputs[1].floating
        for node in y.readers
    )
    return tuple(y.readers) if matrices else ()


def recomputed_products(
    nodes: Sequence[Node],
    y_node: Node,
    y: jax.Array,
    again: Callable[..., jax.Array],
    sources: dict[str, jax.Array],
    read: Read,
) -> dict[Node, Callable[[], jax.Array]]:
    """The values of those `nodes`, from a `y` that is `again(**sources)`."""

    def products(y: jax.Array, matrices: Sequence[jax.Array]) -> list[jax.Array]:
        pairs = zip(nodes, matrices, strict=True)
        return [jax.lax.dot_general_p.bind(like(y, y_node), m, **node.params) for node, m in pairs]

    @functools.cache
    def values() -> list[jax.Array]:
        matrices = [read(node.inputs[1]) for node in nodes]
        return without_saving(y, products, matrices, lambda sources: again(**sources), sources)

    return {node: functools.partial(lambda i: values()[i], i) for i, node in enumerate(nodes)}


def without_saving(
    y: jax.Array,
    products: Callable[[jax.Array, Any], Any],
    weights: Any,
    again: Callable[[Any], jax.Array],
    sources: Any,
) -> Any:
    """`products(y, weights)`, whose backward pass takes `again(sources)` for `y`.

    The norm saves its `sources` anyway. XLA often recomputes its own norm's result in this way,
    which it cannot do with that of a custom call.
    """

    def forward(arguments: Any) -> Any:
        y, weights, sources = arguments
        return products(y, weights), (weights, sources)

    def backward(saved: Any, cotangents: Any) -> Any:
        # Or XLA could schedule it in the forward pass.
        sources, cotangents = jax.lax.optimization_barrier((saved[1], cotangents))
        d_y, d_weights = jax.vjp(products, again(sources), saved[0])[1](cotangents)
        return ((d_y, d_weights, jax.tree.map(lambda _: None, sources)),)

    return with_rules(
        lambda arguments: forward(arguments)[0], forward, backward, (y, weights, sources)
    )
