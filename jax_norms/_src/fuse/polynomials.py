"""Polynomials in atoms: the normal form in which `fuse` compares maths."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_norms._src.fuse import views
from jax_norms._src.fuse.graph import Node
from jax_norms._src.fuse.views import View

LEAF, EXP, SUM = "leaf", "exp", "sum"
"""A node that is taken as it is, an exponential, and a sum that is raised to a power as a whole."""


class Atom(NamedTuple):
    """Matchers add kinds of their own, for the statistics that they know.

    Attributes:
      view: Which of its elements stands at each place. None if it is elementwise in `of`.
      of: What it is a function of.
      frozen: Whether a leaf lies behind a `stop_gradient`.
    """

    kind: str
    view: View | None
    node: Node | None = None
    of: tuple["Poly", ...] = ()
    frozen: bool = False

    def at(self, index: View) -> "Atom":
        if self.view is None:
            return self._replace(of=tuple(part.at(index) for part in self.of))
        return Atom(self.kind, views.composed(self.view, index), self.node, self.of, self.frozen)

    def varies(self, index: View) -> bool:
        if self.view is None:
            return any(atom.varies(index) for part in self.of for atom in part.atoms())
        return views.varies(views.composed(self.view, index))

    def mentions(self, wanted: Callable[["Atom"], bool]) -> bool:
        """Whether this is such an atom, or elementwise in one."""
        return wanted(self) or (self.view is None and any(x.mentions(wanted) for x in self.of))

    def without_gradient(self) -> "Atom":
        frozen = self.node is not None and self.node.floating
        return self._replace(of=tuple(part.without_gradient() for part in self.of), frozen=frozen)

    def order(self) -> Any:
        """Sets have none that is the same in every process, as a compilation cache needs."""
        parts = [[atom.order() for atom in part.atoms()] for part in self.of]
        return self.kind, self.node.index if self.node else -1, self.view or (), self.frozen, parts


Monomial = frozenset[tuple[Atom, float]]
"""Atoms with their exponents."""

ONE: Monomial = frozenset()


def monomial(*atoms: Atom) -> Monomial:
    return _product((atom, 1) for atom in atoms)


def _product(factors: Iterable[tuple[Atom, float]]) -> Monomial:
    exponents: dict[Atom, float] = {}
    for atom, exponent in factors:
        exponents[atom] = exponents.get(atom, 0) + exponent
    return frozenset(
        (a, round(e, 13) if e % 0.5 else e) for a, e in exponents.items() if abs(e) > 1e-12
    )


def in_order(term: Monomial) -> list[tuple[Atom, float]]:
    return sorted(term, key=lambda factor: factor[0].order())


class Poly:
    """A sum of monomials, each with a number."""

    def __init__(self, terms: dict[Monomial, float] | None = None) -> None:
        self.terms = terms or {}

    @classmethod
    def sum(cls, terms: Iterable[tuple[Monomial, float]]) -> "Poly":
        totals: dict[Monomial, float] = {}
        for term, number in terms:
            total = totals.pop(term, 0) + number
            if not abs(total) <= 1e-12 * abs(number):  # Else they cancel, but for our own rounding.
                totals[term] = total
        return cls(totals)

    @classmethod
    def number(cls, number: float) -> "Poly":
        return cls.sum([(ONE, number)])

    @classmethod
    def atom(cls, atom: Atom, exponent: float = 1) -> "Poly":
        return cls({frozenset([(atom, exponent)]): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "Poly") -> "Poly":
        return Poly.sum([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Poly") -> "Poly":
        return self + other * -1

    def __mul__(self, other: "Poly | float") -> "Poly":
        if not isinstance(other, Poly):
            return Poly.sum((term, number * other) for term, number in self.terms.items())
        return Poly.sum(
            (_product([*term, *others]) if term and others else term or others, number * factor)
            for term, number in self.terms.items()
            for others, factor in other.terms.items()
        )

    def __pow__(self, exponent: float) -> "Poly":
        if len(self.terms) == 1:
            ((term, number),) = self.terms.items()
            positive = number > 0 and all(atom.kind == EXP for atom, _ in term)
            # The root of a square, say, is not what was squared.
            if positive or (exponent % 1 == 0 and abs(exponent) < 16):
                return Poly.sum([(_product((a, e * exponent) for a, e in term), number**exponent)])
        if exponent == 2:
            return self * self
        return Poly.atom(Atom(SUM, None, of=(self,)), exponent)

    def exp(self) -> "Poly":
        factors = [(Atom(EXP, None, of=(Poly({t: 1}),)), n) for t, n in self.terms.items()]
        return Poly({_product(factors): 1})

    def log(self) -> "Poly | None":
        """None unless this is a product of exponentials."""
        if len(self.terms) != 1:
            return None
        ((term, number),) = self.terms.items()
        if number <= 0 or any(atom.kind != EXP for atom, _ in term):
            return None
        return sum((atom.of[0] * e for atom, e in term), Poly.number(math.log(number)))

    def atoms(self) -> Iterator[Atom]:
        return (atom for term in self.terms for atom, _ in term)

    def inner_atoms(self) -> Iterator[Atom]:
        """With those inside an exponential in its place."""
        for atom in self.atoms():
            yield from atom.of[0].inner_atoms() if atom.kind == EXP else [atom]

    def mentions(self, wanted: Callable[[Atom], bool]) -> bool:
        return any(atom.mentions(wanted) for term in self.terms for atom, _ in term)

    def _mapped(self, function: Callable[[Atom], Atom]) -> "Poly":
        terms = self.terms.items()
        return Poly.sum((_product((function(a), e) for a, e in t), n) for t, n in terms)

    def at(self, index: View) -> "Poly":
        return self._mapped(lambda atom: atom.at(index))

    def without_gradient(self) -> "Poly":
        return self._mapped(Atom.without_gradient)

    def substituted(self, function: Callable[[Atom], "Poly | None"]) -> "Poly":
        """With `function(atom)`, unless that is None, for each atom here or in an exponential."""

        def value(atom: Atom) -> Poly:
            if atom.kind == EXP:
                return atom.of[0].substituted(function).exp()
            return Poly.atom(atom) if (found := function(atom)) is None else found

        products = (
            math.prod((value(a) if e == 1 else value(a) ** e for a, e in t), start=Poly.number(n))
            for t, n in self.terms.items()
        )
        return sum(products, Poly())

    def collected(self, is_variable: Callable[[Atom], bool]) -> dict[Monomial, "Poly"]:
        """The coefficient of each monomial in the variables."""
        terms: dict[Monomial, dict[Monomial, float]] = {}
        for term, number in self.terms.items():
            variables = frozenset(factor for factor in term if is_variable(factor[0]))
            terms.setdefault(variables, {})[term - variables] = number
        return {variables: Poly(own) for variables, own in terms.items()}

    def ratio(self, other: "Poly", tolerance: float) -> float | None:
        """The number by which `other` gives this, if any."""
        if not self or self.terms.keys() != other.terms.keys():
            return None if self else 0.0
        ratios = sorted(number / other.terms[term] for term, number in self.terms.items())
        return ratios[0] if math.isclose(ratios[0], ratios[-1], rel_tol=tolerance) else None

    def near(self, other: "Poly", tolerance: float) -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(n, other.terms[t], rel_tol=tolerance) for t, n in self.terms.items()
        )

    def evaluate(self, value_of: Callable[[Atom], jax.Array], dtype: Any) -> jax.Array:
        """An atom whose value is boolean selects: it gives 0 even beside a NaN."""
        terms = sorted(self.terms, key=lambda term: [(a.order(), e) for a, e in in_order(term)])
        values = [_evaluate(term, self.terms[term], value_of, dtype) for term in terms]
        if len(values) > 1:
            values = [value.astype(dtype) for value in values]
        return functools.reduce(jnp.add, values) if values else jnp.zeros((), dtype)


def _evaluate(
    term: Monomial, number: float, value_of: Callable[[Atom], jax.Array], dtype: Any
) -> jax.Array:
    factors = [(value_of(atom), e) for atom, e in in_order(term) if atom.kind != EXP]
    # A power of an exponential that has underflowed would have no gradient.
    if exponent := sum((atom.of[0] * e for atom, e in term if atom.kind == EXP), Poly()):
        factors.append((jnp.exp(exponent.evaluate(value_of, dtype)), 1))
    if number == 1 and [e for _, e in factors] == [1] and factors[0][0].dtype != bool:
        return factors[0][0]
    product = jnp.asarray(number, dtype)
    for value, e in factors:
        if value.dtype != bool:
            power = value.astype(dtype)
            power = power if abs(e) == 1 else power ** abs(e if e % 1 else int(e))
            product = product * power if e > 0 else product / power
    for value, _ in factors:
        product = jnp.where(value, product, 0) if value.dtype == bool else product
    return product
