"""Finds a rotary embedding after a norm: by halves, or as `y * cos + rotate_half(y) * sin`."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from jax_norms._src.fuse import views
from jax_norms._src.fuse.algebra import Algebra, Read, spread, tolerance
from jax_norms._src.fuse.graph import (
    CONSTRAINT,
    ELEMENTWISE,
    Node,
    downstream,
    keeps_rows_whole,
    only_feeds,
)
from jax_norms._src.fuse.match import Place
from jax_norms._src.fuse.polynomials import LEAF, Atom, Poly
from jax_norms._src.fuse.views import Shape

_FIRST, _SECOND, _TURNED = "first half", "second half", "turned"
_WIDEST_HEAD = 512  # A wider constant is a weight, and not worth copying to the host.


@dataclasses.dataclass(frozen=True)
class Rotation:
    """`result` is the rotation, transposed by `permutation`. The tables broadcast to `shape`."""

    result: Node
    permutation: tuple[int, ...]
    constraints: list[Node]  # On the sharding of what is rotated.
    shape: Shape
    cos: Poly
    sin: Poly

    def tables(self, read: Read, dtype: Any) -> list[jax.Array]:
        def table(poly: Poly) -> jax.Array:
            array = poly.evaluate(lambda atom: spread(read, atom, self.shape), dtype)
            array = jax.lax.broadcast_to_rank(array, len(self.shape))
            if array.shape[-1] == self.result.shape[-1]:
                array = array[..., : array.shape[-1] // 2]
            return jax.lax.transpose(array, np.argsort(self.permutation).tolist())

        return [table(self.cos), table(self.sin)]


class _Halves(Algebra):
    statistics = _FIRST, _SECOND, _TURNED

    def __init__(self, y: Node) -> None:
        super().__init__([y])
        self.y, self.half = y, y.shape[-1] // 2
        self.parts = {
            kind: Poly.atom(Atom(kind, views.identity(y.size // share), y))
            for kind, share in {_FIRST: 2, _SECOND: 2, _TURNED: 1, LEAF: 1}.items()
        }

    def rule(self, node: Node) -> Poly | None:
        first, second, turned, whole = self.parts.values()
        if _joins_halves(node) and list(map(self.form, node.inputs)) == [second * -1, first]:
            return turned
        halves = node.op in ("split", "slice") and node.shape == (*self.y.shape[:-1], self.half)
        if not halves or node.inputs[0].shape != self.y.shape or self.form(node.inputs[0]) != whole:
            return None
        assert node.step is not None
        if node.op == "split":
            start = sum(node.params["sizes"][: node.step.results.index(node)])
        elif set(node.params["strides"] or [1]) == {1}:
            start = node.params["start_indices"][-1]
        else:
            return None
        return {0: first, self.half: second}.get(start)

    def factors(self, node: Node, *kinds: str) -> list[Poly] | None:
        terms = self.coefficients(self.form(node))
        wanted = [term for kind in kinds for term in self.parts[kind].terms]
        return [terms[term] for term in wanted] if terms.keys() == set(wanted) else None


def _joins_halves(node: Node) -> bool:
    joins = node.op == "concatenate" and node.params["dimension"] == len(node.shape) - 1
    return joins and len(node.inputs) == 2 and node.inputs[0].shape == node.inputs[1].shape


def has_equal_halves(node: Node, place: Place, depth: int = 12) -> bool:
    """Whether the two halves of its last axis are known to be the same."""
    if node.shape[-1:] in ((), (1,)):
        return True
    if node.op == "input":  # These are a graph's first nodes.
        return node.index in place.equal_halves
    if node.concrete and node.shape[-1] <= _WIDEST_HEAD:
        value, half = np.asarray(node.value), node.shape[-1] // 2
        return np.array_equal(value[..., :half], value[..., half:])
    if _joins_halves(node):
        one, other = node.inputs
        known = one.concrete and other.concrete
        return one is other or (known and np.array_equal(one.value, other.value))
    if node.op == "tile":
        return node.params["reps"][-1] == 2
    if not depth or not (node.op in ELEMENTWISE or _keeps_rows(node)):
        return False
    sources = node.inputs if node.op in ELEMENTWISE else node.inputs[:1]
    return all(has_equal_halves(source, place, depth - 1) for source in sources)


def _keeps_rows(node: Node) -> bool:
    """Whether each row along its last axis is one of its first input's."""
    if not node.inputs or node.inputs[0].shape[-1:] != node.shape[-1:] or not node.regular:
        return False
    if node.op == "gather":
        last, numbers = len(node.shape) - 1, node.params["dimension_numbers"]
        return node.params["slice_sizes"][-1] == node.shape[-1] and last in numbers.offset_dims
    view = node.view
    moves = view is not None and _is_row(view, node.shape)
    return moves or node.op in ("slice", "dynamic_slice", CONSTRAINT)


def _is_row(view: views.View, shape: Shape) -> bool:
    return bool(view) and view[-1][1] == 1 and view[-1][0] % shape[-1] == 0


def rotation_after(y: Node, place: Place) -> Rotation | None:
    permutation, start = tuple(range(len(y.shape))), y
    constraints: list[Node] = []
    while len(start.readers) == 1:
        (reader,) = start.readers
        if reader.op == "transpose":  # The heads go first.
            y, permutation = reader, reader.params["permutation"]
        if keeps_rows_whole(reader):
            constraints.append(y := reader)
        elif not reader.rounds:
            break
        start = reader
    if y.shape[-1] % 2 or permutation[-1] != len(permutation) - 1:
        return None
    if not any(node.op in ("split", "slice") for node in downstream([y], lambda node: node.rounds)):
        return None
    algebra = _Halves(y)
    near = downstream([y], algebra.depends)
    for node in itertools.islice(near, 32):
        if node.shape != y.shape or node.op not in ("concatenate", "add", "sub"):
            continue
        if _joins_halves(node):
            first, second = (algebra.factors(x, _FIRST, _SECOND) for x in node.inputs)
            close = tolerance(y)
            rotates = (
                first
                and second
                and first[0].near(second[1], close)
                and second[0].near(first[1] * -1, close)
            )
            tables, shape = (second[::-1] if rotates and second else None), node.inputs[0].shape
        else:
            tables, shape = algebra.factors(node, LEAF, _TURNED), node.shape
            atoms = [atom for table in tables or () for atom in table.atoms()]
            if not all(_is_table(atom, shape, place) for atom in atoms):
                continue
        if tables and only_feeds([y], [node]):
            return Rotation(node, permutation, constraints, shape, *tables)
    return None


def _is_table(atom: Atom, shape: Shape, place: Place) -> bool:
    if atom.node is None or atom.view is None:
        return False
    half = shape[-1] // 2
    try:
        if not atom.varies(((2, half),)):
            return True
    except views.NoViewError:
        return False
    whole_rows = atom.node.shape[-1] == shape[-1] and _is_row(atom.view, shape)
    return whole_rows and has_equal_halves(atom.node, place)
