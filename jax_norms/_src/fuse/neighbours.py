"""Finds what a norm can take in: a residual, a scaled update, an activation, a gate, a rotation."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.fuse import views
from jax_norms._src.fuse.algebra import Read, operand_leaf, spread
from jax_norms._src.fuse.graph import (
    Node,
    bare,
    downstream,
    keeps_rows_whole,
    only_feeds,
    unrounded,
    viewed,
)
from jax_norms._src.fuse.match import Place
from jax_norms._src.fuse.norm_axes import NormAxes
from jax_norms._src.fuse.polynomials import Poly
from jax_norms._src.fuse.rotary import Rotation, rotation_after


@dataclasses.dataclass
class Neighbours:
    """A norm's arguments and results, as they grow outwards.

    Attributes:
      arrays: `x` and the other arguments of its size, by their keywords.
      total: The sum with the residual, if the norm gives it.
      products: Those that read `y`, if their gradients are to compute it again.
      constraints: Sharding constraints that the call spans. They go to the `arrays` instead.
      covered: Nodes that no other norm may take in.
    """

    arrays: dict[str, Node]
    y: Node
    total: tuple[Node, ...] = ()
    constraints: list[Node] = dataclasses.field(default_factory=list)
    covered: list[Node] = dataclasses.field(default_factory=list)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    update_scale: Poly | None = None
    rotation: Rotation | None = None
    products: tuple[Node, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        given = (
            {"update_scale": self.update_scale, "rotary": self.rotation}
            | self.arrays
            | self.options
        )
        return tuple(
            name
            for name in ("residual", "update_scale", "gate", "rotary", "activation")
            if given.get(name)
        )

    def op(self, axes: NormAxes) -> str:
        return f"add_{axes.op}" if self.total else axes.op

    def arguments(self, read: Read, axes: NormAxes) -> dict[str, Any]:
        """All but the parameters and the options that every norm has."""
        arguments: dict[str, Any] = {
            name: views.reshaped(self._constrained(read(node)), axes.x_shape)
            for name, node in self.arrays.items()
        }
        dtype = compute_dtype(self.y.dtype, *(node.dtype for node in self.arrays.values()))
        if self.update_scale:
            factor = self.update_scale.evaluate(lambda a: spread(read, a, axes.shape), dtype)
            arguments["update_scale"] = axes.parameter(factor)
        if self.rotation:
            arguments["rotary"] = self.rotation.tables(read, dtype)
        return arguments | self.options | ({} if self.total else axes.options)

    def _constrained(self, array: jax.Array) -> jax.Array:
        for node in self.constraints:
            assert node.step is not None
            array = node.step.equation.primitive.bind(
                views.reshaped(array, node.shape), **node.params
            )
        return array

    def finish(self, y: jax.Array) -> jax.Array:
        return jax.lax.transpose(y, self.rotation.permutation) if self.rotation else y

    def extend(self, y: Node) -> None:
        """Makes `y` the result, or the cast that it only goes to."""
        while len(y.readers) == 1 and y.readers[0].rounds and not y.readers[0].widens:
            y = y.readers[0]
        self.covered += downstream([self.y], lambda node: node is not y)
        self.y = y


def take_in(around: Neighbours, axes: NormAxes, claimed: Collection[Node], place: Place) -> None:
    if "batch" in axes.op:
        _add_after(around, claimed)
    _activation(around, claimed)
    if axes.on_last_axis and not (_gate_after(around, claimed) or _rotary(around, axes, place)):
        _gate_before(around, claimed)
    if axes.on_last_axis and not around.names:
        _add_before(around, axes, claimed)


def _next(y: Node, ops: Collection[str], claimed: Collection[Node]) -> Iterator[Node]:
    """Nodes of these ops that are all that becomes of `y`, by way of such ops and casts."""

    def passes(node: Node) -> bool:
        return node.size == y.size and (node.op in ops or node.rounds or node.reshapes)

    for node in itertools.islice(downstream([y], passes), 12):
        if (
            node.op in ops
            and node.size == y.size
            and node not in claimed
            and only_feeds([y], [node])
        ):
            yield node


def _factors(node: Node, stop: Node | None) -> list[Node]:
    """Those of a product of arrays of one size, as far as nothing else reads its parts."""
    factors = []
    for operand in node.inputs:
        inner = unrounded(operand, stop)
        opens = inner is not stop and inner.op == "mul" and len(inner.readers) == 1
        if opens and any(
            unrounded(x, stop).op == "logistic" or unrounded(x, stop) is stop for x in inner.inputs
        ):
            factors += _factors(inner, stop)
        else:
            factors.append(stop if inner is stop else bare(operand))
    return factors


def _without_silu(factors: list[Node]) -> tuple[Node, list[Node]] | None:
    """The argument of a SiLU among the factors, and the others."""
    for sigmoid in factors:
        if unrounded(sigmoid).op == "logistic":
            argument = unrounded(unrounded(sigmoid).inputs[0])
            for gate in factors:
                if unrounded(gate) is argument and gate.size == sigmoid.size:
                    others = list(factors)
                    others.remove(gate)
                    others.remove(sigmoid)
                    return gate, others
    return None


def _is_whole(node: Node, like: Node) -> bool:
    return node.floating and viewed(node)[0].size == like.size and node.number is None


def _activation(around: Neighbours, claimed: Collection[Node]) -> None:
    y = around.y
    for node in _next(y, ("relu", "mul", "logistic"), claimed):
        relu = node.op == "relu" and unrounded(node.inputs[0], y) is y
        if relu or (node.op == "mul" and _without_silu(_factors(node, y)) == (y, [])):
            around.options["activation"] = "relu" if relu else "silu"
            return around.extend(node)


def _gate_after(around: Neighbours, claimed: Collection[Node]) -> bool:
    y = around.y
    for node in _next(y, ("mul",), claimed):
        gate, others = _without_silu(_factors(node, y)) or (y, [])
        if others == [y] and gate is not y and _is_whole(gate, y):
            around.arrays["gate"] = gate
            around.extend(node)
            return True
    return False


def _gate_before(around: Neighbours, claimed: Collection[Node]) -> None:
    product = unrounded(around.arrays["x"])
    if product.op == "mul" and product not in claimed and only_feeds([product], [around.y]):
        gate, others = _without_silu(_factors(product, None)) or (product, [])
        if len(others) == 1 and _is_whole(gate, product) and _is_whole(others[0], product):
            around.arrays = {"x": others[0], "gate": gate}
            around.options["gate_first"] = True


def _rotary(around: Neighbours, axes: NormAxes, place: Place) -> bool:
    if around.y.shape == axes.shape and (rotation := rotation_after(around.y, place)):
        around.rotation, around.constraints = rotation, rotation.constraints
        around.extend(rotation.result)
    return around.rotation is not None


def _add_after(around: Neighbours, claimed: Collection[Node]) -> None:
    y = around.y
    for node in _next(y, ("add",), claimed):
        others = [bare(x) for x in node.inputs if unrounded(x, y) is not y]
        if len(others) == 1 and _is_whole(others[0], y):
            around.arrays["residual"] = others[0]
            return around.extend(node)


def _add_before(around: Neighbours, axes: NormAxes, claimed: Collection[Node]) -> None:
    total, constraints = around.arrays["x"], list[Node]()
    while keeps_rows_whole(total) and total.shape[-1] == axes.shape[-1]:
        constraints.insert(0, total)
        total = bare(total.inputs[0])
    if total.op != "add" or total in claimed or not all(_is_whole(x, total) for x in total.inputs):
        return
    residual, update = sorted(map(bare, total.inputs))
    for product, other in ((update, residual), (residual, update)):
        scaled = None if product in claimed else _scaled_update(product, total, axes)
        # A constant on the earlier term is an embedding's scale, which XLA fuses with its gather.
        if scaled and (product is update or any(scaled[1].atoms())):
            (update, around.update_scale), residual = scaled, other
            break
    wider_than_both = jnp.promote_types(update.dtype, residual.dtype) != total.dtype
    if wider_than_both:
        residual = next(x for x in total.inputs if bare(x) is residual)
    around.arrays, around.total = {"x": update, "residual": residual}, (total,)
    around.constraints = constraints


def _scaled_update(product: Node, total: Node, axes: NormAxes) -> tuple[Node, Poly] | None:
    if product.op != "mul" or not only_feeds([product], [total]):
        return None
    for update, other in (product.inputs, product.inputs[::-1]):
        factor = operand_leaf(other, product)
        scales = _is_whole(update, total) and not _is_whole(other, total)
        if scales and factor and axes.takes_parameter(factor):
            return bare(update), factor
    return None
