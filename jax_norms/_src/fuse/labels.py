"""Finds labels: in a comparison with the classes' positions, or as the indices of a gather."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_norms._src.fuse import views
from jax_norms._src.fuse.algebra import Read, broadcast, operand_atom
from jax_norms._src.fuse.graph import CAST, Node, viewed
from jax_norms._src.fuse.polynomials import Atom, Poly
from jax_norms._src.fuse.views import Shape, View

HOT, POSITION = "one-hot", "position"
ONE_HOT, FILLED, ASKED_TO_CLIP, UNCHECKED = "zeros", "NaN", "the nearest", "anything"
"""The kinds of an atom of labels, by what a label that is out of range gives."""


def _is_integer(node: Node) -> bool:
    return isinstance(node.dtype, np.dtype) and node.dtype.kind in "iu"


def _unwrapped(node: Node, size: int) -> tuple[Node, View]:
    """What an index was before negative entries were made to count from the end."""
    base, view = viewed(node)
    if base.op == "select_n" and len(base.inputs) == 3:
        test, plain, wrapped = base.inputs
        wraps = (
            test.op == "lt" and wrapped.op == "add" and test.inputs[0] is plain is wrapped.inputs[0]
        )
        # NumPy indices are compared on the host.
        never = test.concrete and not np.any(test.value)
        if never or (wraps and (test.inputs[1].number, wrapped.inputs[1].number) == (0, size)):
            base, inner = viewed(plain)
            return base, views.composed(inner, view)
    return base, view


def _positions(node: Node, size: int) -> View | None:
    """Its values as a view, if it counts from 0 to `size` along some axis."""
    base, view = _unwrapped(node, size)
    if base.op == CAST and _is_integer(base) and np.iinfo(base.dtype).max >= size:
        inner = _positions(base.inputs[0], size)
        return inner and views.composed(inner, view)
    if not _is_integer(base) or np.iinfo(base.dtype).max < size - 1:
        return None
    if base.op == "iota":
        axis = base.params["dimension"]
        return views.composed(views.broadcast((base.shape[axis],), base.shape, (axis,)), view)
    return view if base.concrete and np.array_equal(np.ravel(base.value), np.arange(size)) else None


def one_hot(node: Node) -> Poly | None:
    if node.op != "eq" or not node.shape:
        return None
    for labels, classes in (node.inputs, node.inputs[::-1]):
        positions = _positions(classes, node.shape[-1]) if _is_integer(labels) else None
        if positions and labels.number is None:
            position = broadcast(Poly.atom(Atom(POSITION, positions)), classes, node)
            return Poly.atom(Atom(HOT, None, of=(Poly.atom(operand_atom(labels, node)), position)))
    return None


def labels_of_one_hot(hot: Atom, shape: Shape) -> Atom | None:
    """If its classes lie along the last axis of `shape`. The view is from the rows."""
    ((labels,), (position,)), last = (part.atoms() for part in hot.of), len(shape) - 1
    if position.view != views.broadcast(shape[-1:], shape, (last,)) or labels.varies(
        views.along(shape, [last])
    ):
        return None
    return labels.at(views.along(shape, range(last)))._replace(kind=ONE_HOT)


def labels_of_gather(node: Node) -> Atom | None:
    """If it takes one entry from each row along the last axis, in the rows' order."""
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    rows, last = operand.shape[:-1], len(operand.shape) - 1
    if set(node.params["slice_sizes"]) != {1} or node.size * operand.shape[-1] != operand.size:
        return None
    count = len(numbers.start_index_map)
    joins = indices.op == "concatenate" and indices.params["dimension"] == len(indices.shape) - 1
    if count > 1 and not (joins and len(indices.inputs) == count):
        return None
    columns = dict(
        zip(numbers.start_index_map, indices.inputs if count > 1 else [indices], strict=True)
    )
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    for axis, size in enumerate(rows):
        found = _positions(columns[axis], size) if axis in columns else None
        if axis in batched:
            found = views.broadcast((size,), indices.shape[:-1], (batched[axis],))
        if size > 1 and found != views.broadcast((size,), rows, (axis,)):
            return None
    fills = node.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    if last not in columns or (fills and not np.isnan(node.params["fill_value"])):
        return None
    base, view = viewed(columns[last])
    clips = node.params["mode"] == jax.lax.GatherScatterMode.CLIP
    return Atom(FILLED if fills else ASKED_TO_CLIP if clips else UNCHECKED, view, base)


@dataclasses.dataclass(frozen=True)
class Labels:
    """The value of an atom of labels, for rows of this `shape` and so many `classes`."""

    atom: Atom
    read: Read
    shape: Shape
    classes: int

    def _for_rows(self, node: Node, view: View) -> jax.Array:
        assert self.atom.view is not None
        array = views.spread(self.read(node), views.composed(view, self.atom.view), self.shape)
        array = array.astype(jnp.int32) if array.dtype.itemsize < 4 else array
        return array if array.shape == self.shape else jnp.broadcast_to(array, self.shape)

    def _as_used(self) -> jax.Array:
        assert self.atom.node is not None
        return self._for_rows(self.atom.node, views.identity(self.atom.node.size))

    def in_range(self) -> jax.Array:
        return (self._as_used() >= 0) & (self._as_used() < self.classes)

    def nearest(self) -> jax.Array:
        return jnp.clip(self._as_used(), 0, self.classes - 1)

    def _as_given(self) -> jax.Array:
        assert self.atom.node is not None
        return self._for_rows(*_unwrapped(self.atom.node, self.classes))

    def strict_where(self, selected: jax.Array) -> jax.Array:
        """Where a row counts, an index that is out of range stays so, and the kernel gives NaN."""
        if self.atom.kind in (ONE_HOT, ASKED_TO_CLIP):
            return self.nearest()
        return jnp.where(selected, self._as_given(), self.nearest())

    def filled(self) -> jax.Array:
        """Where the gather would have filled in NaN."""
        return ~self.in_range() if self.atom.kind == FILLED else jnp.zeros(self.shape, bool)

    def out_of_range(self) -> jax.Array:
        """Where an index is so by mistake, also if the gather would have wrapped or clamped it."""
        if self.atom.kind in (ONE_HOT, ASKED_TO_CLIP):
            return jnp.zeros(self.shape, bool)
        return (self._as_given() < 0) | (self._as_given() >= self.classes)
