"""Brings values to their normal form: a polynomial in a matcher's variables, and in other values.

Casts between floating dtypes, reshapes and the ways to write a power or a mean all vanish in it.
Whatever it does not understand stays a leaf, so two values with the same form are equal but for
rounding, and so are their gradients.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np

from jax_norms._src.fuse import views
from jax_norms._src.fuse.graph import Node, constant_multiple, viewed
from jax_norms._src.fuse.polynomials import LEAF, Atom, Monomial, Poly
from jax_norms._src.fuse.views import Shape, View

Read = Callable[[Node], jax.Array]

_MOST_TERMS, _DEEPEST = 24, 60

_RULES: dict[str, Callable[..., Poly | None]] = {
    "add": Poly.__add__,
    "sub": Poly.__sub__,
    "mul": Poly.__mul__,
    "div": lambda a, b: a * b**-1,
    "neg": lambda a: a * -1,
    "exp": Poly.exp,
    "log": Poly.log,
    "abs": lambda a: None if a.log() is None else a,
    "stop_gradient": Poly.without_gradient,
}


class Reduction(NamedTuple):
    """A sum over some axes of the product of the `factors`."""

    factors: tuple[Node, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, node: Node) -> "Reduction | None":
        if node.op == "reduce_sum":
            return cls(node.inputs, tuple(node.params["axes"]))
        if node.op == "dot_general":  # As `einsum("...d,...d->...")` is.
            (left, right), (axes, batch) = node.inputs, node.params["dimension_numbers"]
            others = tuple(a for a in range(len(left.shape)) if a not in axes[0])
            if left.shape == right.shape and axes[0] == axes[1] and batch[0] == batch[1] == others:
                return cls(node.inputs, tuple(axes[0]))
        return None

    @property
    def shape(self) -> Shape:
        return self.factors[0].shape


def whole(node: Node) -> Atom:
    return Atom(LEAF, views.identity(node.size), node)


def operand_atom(operand: Node, node: Node) -> Atom:
    """An operand of an elementwise node as an atom, in the places of that node."""
    base, view = viewed(operand)
    if operand.shape == node.shape:
        return Atom(LEAF, view, base)
    places = views.broadcast(operand.shape, node.shape)
    try:
        return Atom(LEAF, view, base).at(places)
    except views.NoViewError:
        return Atom(LEAF, places, operand)


def leaf(node: Node) -> Poly:
    """A node that is taken as it is, but for its view and a constant factor."""
    return operand_leaf(node, node)


def operand_leaf(operand: Node, node: Node) -> Poly:
    """The same for an operand of an elementwise node, in the places of that node."""
    if operand.number is not None and math.isfinite(operand.number):
        return Poly.number(operand.number)
    atom = operand_atom(operand, node)
    assert atom.node is not None and atom.view is not None
    if (scaled := constant_multiple(atom.node)) is not None:
        with contextlib.suppress(views.NoViewError):
            return leaf(scaled[0]).at(atom.view) * scaled[1]
    return Poly.atom(atom)


def broadcast(poly: Poly, operand: Node, node: Node) -> Poly:
    """The form of an operand of an elementwise node, in the places of that node."""
    return (
        poly if operand.shape == node.shape else poly.at(views.broadcast(operand.shape, node.shape))
    )


def spread(read: Read, atom: Atom, shape: Shape) -> jax.Array:
    """The value of a leaf, which broadcasts to `shape`."""
    assert atom.node is not None and atom.view is not None
    array = views.spread(read(atom.node), atom.view, shape)
    return jax.lax.stop_gradient(array) if atom.frozen else array


def tolerance(node: Node) -> float:
    """How far a number such as 1 / 768 may be off, in a program that computes on this node."""
    return 4 * float(np.finfo(np.float64 if node.dtype == np.float64 else np.float32).eps)


class Algebra:
    """A matcher says which nodes are its variables, and adds the statistics that it knows."""

    statistics: Collection[str] = ()  # Kinds of atom, which are variables too.

    def __init__(self, variables: Collection[Node]) -> None:
        self.variables, self.first, self._depth = variables, min(variables).index, 0
        self._involved = set(variables)
        self._forms = {node: Poly.atom(whole(node)) for node in variables}

    def is_variable(self, atom: Atom) -> bool:
        return atom.kind in self.statistics or atom.node in self.variables

    def rule(self, node: Node) -> Poly | None:
        """The form of a node, where the matcher knows more than the rules here."""
        return None

    def sum_of(self, term: Monomial, shape: Shape, axes: tuple[int, ...]) -> Poly | None:
        """The sum of a monomial, all of whose atoms vary along `axes`. In their places."""
        return None

    def involves(self, poly: Poly) -> bool:
        return poly.mentions(self.is_variable)

    def depends(self, node: Node) -> bool:
        """Whether the node's form has a variable."""
        self.form(node)
        return node in self._involved

    def form(self, node: Node) -> Poly:
        if (known := self._forms.get(node)) is not None:
            return known
        found = None
        if (
            node.index >= self.first
            and node.regular
            and node.number is None
            and self._depth < _DEEPEST
        ):
            self._depth += 1
            try:
                found = self.rule(node) or self._general_rule(node)
            except (views.NoViewError, OverflowError):
                found = None
            self._depth -= 1
        if found is None or len(found.terms) > _MOST_TERMS or not self.involves(found):
            found = leaf(node)
        else:
            self._involved.add(node)
        self._forms[node] = found
        return found

    def coefficients(self, poly: Poly) -> dict[Monomial, Poly]:
        """Those of each monomial in the variables, or nothing unless all consist of leaves."""
        terms = poly.collected(lambda atom: atom.mentions(self.is_variable))
        leaves = all(atom.kind == LEAF for own in terms.values() for atom in own.atoms())
        return terms if leaves else {}

    def operands(self, node: Node) -> list[Poly]:
        return [broadcast(self.form(operand), operand, node) for operand in node.inputs]

    def summand(self, reduction: Reduction) -> Poly:
        first, *others = map(self.form, reduction.factors)
        return math.prod(others, start=first)

    def reduce(
        self,
        poly: Poly,
        shape: Shape,
        axes: tuple[int, ...],
        of_term: Callable[[Monomial], Poly | None],
    ) -> Poly | None:
        """Applies something linear along `axes`, given what that makes of each varying monomial."""
        inner, total = views.along(shape, axes), Poly()
        for term, coefficient in poly.collected(lambda atom: atom.varies(inner)).items():
            if (found := of_term(term)) is None:
                return None
            total += coefficient * found
        return total.at(views.along(shape, (a for a in range(len(shape)) if a not in axes)))

    def total(self, poly: Poly, shape: Shape, axes: tuple[int, ...]) -> Poly | None:
        count = Poly.number(math.prod(shape[axis] for axis in axes))
        return self.reduce(poly, shape, axes, lambda t: self.sum_of(t, shape, axes) if t else count)

    def _general_rule(self, node: Node) -> Poly | None:
        if (view := node.view) is not None:
            poly = self.form(node.inputs[0])
            return poly if node.reshapes or not self.depends(node.inputs[0]) else poly.at(view)
        if not node.floating:
            return None
        if node.rounds:
            return self.form(node.inputs[0])
        if node.op == "select_n" and (which := node.inputs[0].number) is not None:
            return self.operands(node)[1 + int(which)]
        if (reduction := Reduction.of(node)) is not None:
            poly = self.summand(reduction)
            return (
                self.total(poly, reduction.shape, reduction.axes) if self.involves(poly) else None
            )
        if (exponent := power_of(node)) is not None:
            base = base_of_power(node)
            return broadcast(self.form(base), base, node) ** exponent
        if node.op == "dot_general" and (places := _places_of_factors(node)):
            left, right = (
                self.form(x).at(view) for x, view in zip(node.inputs, places, strict=True)
            )
            return left * right
        if node.op not in _RULES or not any(map(self.depends, node.inputs)):
            return None
        return _RULES[node.op](*self.operands(node))


def power_of(node: Node) -> float | None:
    if node.op == "pow":
        return node.inputs[1].number
    return (
        node.params["y"]
        if node.op == "integer_pow"
        else {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(node.op)
    )


def base_of_power(node: Node) -> Node:
    """That of a square has no need of `abs`."""
    base = node.inputs[0]
    real = base.op == "abs" and base.inputs[0].floating
    return base.inputs[0] if real and power_of(node) == 2 else base


def _places_of_factors(node: Node) -> list[View] | None:
    """The view of each operand, if a `dot_general` sums nothing, as `einsum("btd,d->btd")`."""
    (summed, _), batches = node.params["dimension_numbers"]
    if summed or not all(x.floating for x in node.inputs):
        return None
    free, places = itertools.count(len(batches[0])), []
    for x, batch in zip(node.inputs, batches, strict=True):
        axes = (batch.index(a) if a in batch else next(free) for a in range(len(x.shape)))
        places.append(views.broadcast(x.shape, node.shape, tuple(axes)))
    return places
