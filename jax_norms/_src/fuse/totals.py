"""Finds the scalar that a loss ends in, and the weight that each token's values have in it."""

import dataclasses
import heapq
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from jax_norms._src.fuse import views
from jax_norms._src.fuse.algebra import Read, Reduction, leaf, operand_leaf, spread
from jax_norms._src.fuse.graph import CAST, CONSTRAINT, ELEMENTWISE, Node, downstream
from jax_norms._src.fuse.polynomials import LEAF, Atom, Poly
from jax_norms._src.fuse.softmax import IN_RANGE
from jax_norms._src.fuse.views import Shape

_UNLESS = "unless"  # The opposite of a boolean leaf.
_PADDED = "padded"  # The weights of a slice, with zeros for what it left out.


@dataclasses.dataclass(frozen=True)
class Total:
    """`node` is the sum of `weight * term` over the terms and the tokens, and over the `others`.

    Attributes:
      others: Scalars that do not depend on the statistics, each with its weight.
      per_token: The nodes between the statistics and the terms, all elementwise.
      covered: All nodes after the statistics that it stands for, also `node`.
      alone: Whether nothing else reads the statistics, not even without a gradient.
    """

    node: Node
    terms: dict[Node, Poly]
    others: dict[Node, Poly]
    per_token: list[Node]
    covered: set[Node]
    alone: bool


def has_gradient(node: Node) -> bool:
    """Whether one can pass through it."""
    inexact = node.dtype is None or (
        not jnp.issubdtype(node.dtype, jnp.integer) and node.dtype != bool
    )
    return inexact and node.op != "stop_gradient"


def reaches_results(starts: Collection[Node], passes: Callable[[Node], bool]) -> bool:
    return any(node.op == "results" for node in downstream(filter(passes, starts), passes))


def find_total(statistics: Collection[Node], tokens: int, taken: set[Node]) -> Total | None:
    """The last such scalar through which all gradients of the statistics come.

    It covers none of the nodes `taken` by other totals, whose values have no gradient.
    """
    dependent = {*statistics, *downstream(statistics, lambda _: True)}
    for node in sorted((n for n in dependent if n.floating and n.shape == ()), reverse=True):
        total = _as_total(node, statistics, dependent, tokens)
        if total and taken.isdisjoint(total.covered):
            return total
    return None


def _as_total(
    total: Node, statistics: Collection[Node], dependent: set[Node], tokens: int
) -> Total | None:
    if reaches_results(statistics, lambda node: node is not total and has_gradient(node)):
        return None
    weights, pending = {total: Poly.number(1)}, [(-total.index, total)]
    terms, others = {}, {}
    while pending:
        _, node = heapq.heappop(pending)
        weight = weights[node]
        if node not in dependent:
            others[node] = weight
        elif node in statistics:
            terms[node] = _for_each_token(weight, node, tokens)
        elif (earlier := _transposed(node, weight, dependent)) is not None:
            for operand, own in earlier:
                if operand not in weights:
                    heapq.heappush(pending, (-operand.index, operand))
                weights[operand] = weights.get(operand, Poly()) + own
        else:
            terms[node] = weight

    per_token = [node for node in terms if node not in statistics]
    for node in per_token:
        if node.size != tokens or not (node.op in ELEMENTWISE or node.reshapes):
            return None
        inner = (x for x in node.inputs if x in dependent and x not in statistics)
        per_token += [x for x in inner if x not in per_token]
        if any(x in statistics and x.size != tokens for x in node.inputs):
            return None
    covered = dependent.intersection([*weights, *per_token])
    alone = not reaches_results(statistics, lambda node: node is not total)
    return Total(total, terms, others, sorted(per_token), covered, alone)


def _for_each_token(weight: Poly, node: Node, tokens: int) -> Poly:
    """For a node that may sum over tokens along with the classes."""
    reduction = Reduction.of(node)
    if node.size == tokens or reduction is None:
        return weight
    return weight.at(_unsummed(reduction.shape[:-1], reduction.axes))


def _unsummed(shape: Shape, axes: Collection[int]) -> views.View:
    return views.broadcast(tuple(1 if a in axes else n for a, n in enumerate(shape)), shape)


def _transposed(
    node: Node, weight: Poly, dependent: Collection[Node]
) -> list[tuple[Node, Poly]] | None:
    """The weights of a node's operands, if it is linear in those that depend on the statistics."""
    moving = [x for x in node.inputs if x in dependent]
    fixed = [x for x in node.inputs if x not in dependent]
    if not node.regular or not all(x.floating and x.regular for x in moving):
        return None
    first = moving[0]
    try:
        if node.op == "reduce_sum":
            return [(first, weight.at(_unsummed(first.shape, node.params["axes"])))]
        if (dot := Reduction.of(node)) and fixed:
            return [(first, weight.at(_unsummed(dot.shape, dot.axes)) * leaf(fixed[0]))]
        if node.op == "slice" and set(node.params["strides"] or [1]) == {1}:
            return [(first, Poly.atom(Atom(_PADDED, views.identity(first.size), node, (weight,))))]
        if any(x.size != node.size for x in moving):
            return None
        if node.rounds or node.reshapes or node.op in ("neg", CONSTRAINT):
            return [(first, weight * (-1 if node.op == "neg" else 1))]
        if node.op in ("add", "sub") and (not fixed or node.shape == ()):
            return list(
                zip(node.inputs, [weight, weight * (-1 if node.op == "sub" else 1)], strict=True)
            )
        factors = [operand_leaf(x, node) for x in fixed]
    except views.NoViewError:
        return None
    if node.op == "mul" and fixed:
        return [(first, weight * factors[0])]
    if node.op == "div" and fixed == [node.inputs[1]] and factors[0]:
        return [(first, weight * factors[0] ** -1)]
    if (
        node.op == "select_n"
        and fixed[:1] == [node.inputs[0]]
        and len(fixed) == 2
        and len(moving) == 1
    ):
        for test in factors[0].atoms():
            if not factors[1] and fixed[0].dtype == bool:
                return [
                    (
                        first,
                        weight
                        * Poly.atom(
                            test if first is node.inputs[2] else test._replace(kind=_UNLESS)
                        ),
                    )
                ]
    return None


def weight_value(read: Read, atom: Atom, shape: Shape, dtype: object) -> jax.Array:
    """That of an atom in a weight, which broadcasts to `shape`."""
    if atom.kind != _PADDED:
        value = spread(read, atom, shape)
        return ~value if atom.kind == _UNLESS else value
    node = atom.node
    assert node is not None and atom.view is not None
    inner = atom.of[0].evaluate(lambda one: weight_value(read, one, node.shape, dtype), dtype)
    ends = zip(
        node.params["start_indices"],
        node.params["limit_indices"],
        node.inputs[0].shape,
        strict=True,
    )
    padded = jnp.pad(
        jnp.broadcast_to(inner, node.shape), [(start, size - limit) for start, limit, size in ends]
    )
    return views.spread(padded, atom.view, shape)


def is_mask(atom: Atom) -> bool:
    """Whether no gradient can reach this factor, so that its zeros can leave tokens out."""
    if atom.kind == _PADDED:
        return all(map(is_mask, atom.of[0].atoms()))
    if atom.kind != LEAF or atom.node is None or atom.frozen:
        return atom.kind in (LEAF, _UNLESS, IN_RANGE)
    pending = [atom.node]
    for node in pending:
        if has_gradient(node) and node.number is None:
            passes = (
                node.op
                in (CAST, CONSTRAINT, "slice", "mul", "sub", "select_n", "concatenate", "pad")
                or node.view
            )
            if not passes or len(pending) > 32:
                return False
            pending += node.inputs
    return True
