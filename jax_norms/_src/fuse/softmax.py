"""Follows logits forward, to the first values for each token that a kernel's statistics give.

A maximum that was subtracted is a leaf like any other, which must cancel.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from jax_norms._src.fuse import labels, views
from jax_norms._src.fuse.algebra import Algebra, Reduction
from jax_norms._src.fuse.graph import (
    CAST,
    CONSTRAINT,
    ELEMENTWISE,
    Graph,
    Node,
    constant_multiple,
    downstream,
    unrounded,
    viewed,
)
from jax_norms._src.fuse.polynomials import EXP, LEAF, ONE, Atom, Monomial, Poly
from jax_norms._src.fuse.views import Shape

# With z, the first of `of`, being some logits times a number:
LOGSUMEXP, ENTROPY, ARGMAX, MEAN_LOGIT = "logsumexp", "entropy", "argmax", "mean logit"
LOG_PROB = "log_prob"  # At the labels.
SOFT = "soft cross-entropy"  # With probabilities.
DIVERGENCE = "divergence"  # KL(softmax(other logits) || softmax(z)).
STATISTICS = (LOGSUMEXP, ENTROPY, ARGMAX, MEAN_LOGIT, LOG_PROB, SOFT, DIVERGENCE)

IN_RANGE, MASS = "in range", "mass"  # Of labels, and the sum of probabilities.

# Sums that are linear in the logits, until `resolved` knows which temperature they go with.
_PICKED, _EXPECTED, _WEIGHTED = "picked", "expected", "weighted"

_FARTHEST = 200


def logits_of(z: Poly) -> tuple[Atom, float]:
    """The leaf and the number."""
    ((term, number),) = z.terms.items()
    ((atom, _),) = term
    return atom, number


def sources(statistic: Atom) -> Sequence[Poly]:
    return statistic.of[: 2 if statistic.kind == DIVERGENCE else 1]


def _behind(exponent: Node) -> Node:
    """The logits in an exponent, before any temperature, and any shift of whole rows."""
    node, classes = exponent, exponent.shape[-1:]
    while True:
        operands = [x for x in node.inputs if x.shape == node.shape and viewed(x)[0].size == x.size]
        others = [x for x in node.inputs if x not in operands]
        shifts = node.op in ("add", "sub") and all(_same_along_rows(x) for x in others)
        if (
            node.widens
            or node.op == "stop_gradient"
            or (node.reshapes and node.inputs[0].shape[-1:] == classes)
        ):
            node = node.inputs[0]
        elif (scaled := constant_multiple(node)) and scaled[1] > 0:
            node = scaled[0]
        elif shifts and len(operands) == len(others) == 1:
            node = operands[0]
        else:
            return node


def _same_along_rows(node: Node) -> bool:
    view = viewed(node)[1]
    return node.shape[-1:] in ((), (1,)) or (view[-1][1] == 0 and view[-1][0] % node.shape[-1] == 0)


def _only_multiplies(node: Node, factor: Node) -> bool:
    """Whether all that becomes of a node, or of sums with it, is a product with that factor."""

    def passes(reader: Node) -> bool:
        return reader.op in ("add", "sub", "neg") or reader.rounds

    def multiplies(reader: Node) -> bool:
        product = reader.op == "mul" or Reduction.of(reader) is not None
        return product and unrounded(factor) in map(unrounded, reader.inputs)

    return all(passes(reader) or multiplies(reader) for reader in downstream([node], passes))


def sums_of_exponentials(graph: Graph) -> dict[Node, list[Node]]:
    """Those along a last axis, by the logits in them."""
    sums: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "reduce_sum" and node.floating and node.inputs[0].regular:
            terms, last = node.inputs[0], len(node.inputs[0].shape) - 1
            while terms.rounds:
                terms = terms.inputs[0]
            if terms.op == "exp" and node.params["axes"] == (last,) and terms.shape[-1] > 1:
                sums.setdefault(_behind(terms.inputs[0]), []).append(node)
    return sums


class Softmaxes(Algebra):
    """Its variables are all logits of a graph, their statistics, and one-hot labels."""

    statistics = (*STATISTICS, labels.HOT, _PICKED, _EXPECTED, _WEIGHTED)

    def __init__(self, sums: Mapping[Node, Sequence[Node]]) -> None:
        super().__init__(sums.keys())
        self.first = 0  # One-hot labels may come before any logits.
        self._scales: dict[Node, list[float]] = {}
        for node in itertools.chain(*sums.values()):
            self.form(node)

    def rule(self, node: Node) -> Poly | None:
        if node.op == CONSTRAINT:  # It goes with the array that it is for.
            return self.form(node.inputs[0])
        if node.op == CAST and not node.inputs[0].floating:
            hot = self.form(node.inputs[0])
            return hot if hot.mentions(lambda atom: atom.kind == labels.HOT) else None
        if node.op == "select_n" and len(node.inputs) == 3 and node.floating:
            return self._selected(node)
        if node.op == "gather" and node.view is None and node.floating:
            poly, shape = self.form(node.inputs[0]), node.inputs[0].shape
            if self.involves(poly) and (found := labels.labels_of_gather(node)):
                return self.reduce(
                    poly, shape, (len(shape) - 1,), lambda t: self._at(t, found, shape)
                )
        if node.op == "argmax" and node.params["axes"] == (len(node.inputs[0].shape) - 1,):
            return self._argmax(node.inputs[0])
        return labels.one_hot(node)

    def _selected(self, node: Node) -> Poly | None:
        test = viewed(node.inputs[0])[0]
        if not any(map(self.depends, node.inputs)):
            return None
        which, otherwise, chosen = self.operands(node)
        if [atom.kind for atom in which.atoms()] == [labels.HOT]:
            return otherwise + which * (chosen - otherwise)
        # A guard against a probability that has underflowed, as in `p * where(p > 0, log(p), 0)`,
        # only matters where that factor is 0.
        if test.op not in ("eq", "ne", "gt") or test.inputs[1].number != 0:
            return None
        at_zero, guarded = (chosen, otherwise) if test.op == "eq" else (otherwise, chosen)
        probability = self.form(test.inputs[0])
        if at_zero or not probability.log() or test.shape != node.shape:
            return None
        (factors,) = probability.terms
        multiplied = all(factors <= term for term in guarded.terms)
        return guarded if multiplied or _only_multiplies(node, test.inputs[0]) else None

    def _argmax(self, operand: Node) -> Poly | None:
        shape, poly = operand.shape, self.form(operand)
        classes = views.along(shape, [len(shape) - 1])
        terms = (poly.log() or poly).collected(lambda atom: atom.varies(classes))
        terms.pop(ONE, None)
        for term, factor in terms.items():
            rises = len(terms) == 1 and factor.terms.keys() == {ONE} and factor.terms[ONE] > 0
            if rises and (z := self._source(term, shape)):
                rows = views.along(shape, range(len(shape) - 1))
                return self._statistic(ARGMAX, shape, z).at(rows)
        return None

    def _source(self, term: Monomial, shape: Shape) -> Poly | None:
        """The monomial, if it is just some logits, with their classes on the last axis."""
        for atom, exponent in term:
            node = atom.node
            known = len(term) == exponent == 1 and atom.kind == LEAF and node in self.variables
            if (
                known
                and node
                and node.shape[-1] == shape[-1]
                and atom.view == views.identity(node.size)
                and node.size == math.prod(shape)
            ):
                return Poly.atom(atom)
        return None

    def _exponent(self, atom: Atom, power: float, shape: Shape) -> Poly | None:
        z = self._source(next(iter(atom.of[0].terms)), shape) if atom.kind == EXP else None
        return z * power if z and power > 0 else None

    def _statistic(self, kind: str, shape: Shape, *of: Poly) -> Poly:
        return Poly.atom(Atom(kind, views.reduced(shape, (len(shape) - 1,)), of=of))

    def _at(self, term: Monomial, found: Atom, shape: Shape) -> Poly | None:
        """The monomial at each row's label."""
        product = Poly.number(1)
        for atom, power in term:
            exponent = self._exponent(atom, power, shape)
            z = exponent or self._source(frozenset([(atom, power)]), shape)
            if z is None:
                return None
            logits, scale = logits_of(z)
            picked = self._statistic(_PICKED, shape, Poly.atom(logits), Poly.atom(found)) * scale
            product *= picked.exp() if exponent else picked
        return product

    def sum_of(self, term: Monomial, shape: Shape, axes: tuple[int, ...]) -> Poly | None:
        if axes != (len(shape) - 1,):
            return None
        if z := self._source(term, shape):
            return self._statistic(MEAN_LOGIT, shape, z) * shape[-1]
        for factor in term:
            (atom, power), rest = factor, term - {factor}
            other = self._source(rest, shape)
            if (
                atom.kind == labels.HOT
                and power == 1
                and (found := labels.labels_of_one_hot(atom, shape))
            ):
                picked = self._at(rest, found, shape)
                return picked and picked * self._statistic(IN_RANGE, shape, Poly.atom(found))
            if (z := self._exponent(atom, power, shape)) and (other or not rest):
                logits, scale = logits_of(z)
                assert logits.node is not None
                self._scales.setdefault(logits.node, []).append(scale)
                total = self._statistic(LOGSUMEXP, shape, z).exp()
                return total * self._statistic(_EXPECTED, shape, other, z) if other else total
            whole = (
                atom.node is not None
                and atom.node.floating
                and atom.view == views.identity(math.prod(shape))
            )
            if (
                atom.kind == LEAF
                and whole
                and power == 1
                and not self.is_variable(atom)
                and (other or not rest)
            ):
                weights = Poly.atom(atom)
                return (
                    self._statistic(_WEIGHTED, shape, other, weights)
                    if other
                    else self._statistic(MASS, shape, weights)
                )
        return None

    def resolved(self, poly: Poly) -> Poly:
        """With the statistics that kernels give, in which a loss has no large terms that cancel."""
        nearby = [logits_of(a.of[0]) for a in poly.inner_atoms() if a.kind == LOGSUMEXP]

        def value(atom: Atom) -> Poly | None:
            if atom.kind not in (_PICKED, _EXPECTED, _WEIGHTED, MEAN_LOGIT, ARGMAX):
                return None
            logits, _ = logits_of(atom.of[0])
            assert logits.node is not None
            scales = [s for other, s in nearby if other == logits] or self._scales.get(
                logits.node, [1]
            )
            scale = 1 if 1 in scales else min(scales)
            if atom.kind == _EXPECTED:
                others, own = logits_of(atom.of[1])
                scale = own if own in scales or others == logits else scale
            z = atom.of[0] * scale

            def statistic(kind: str, *of: Poly) -> Poly:
                return Poly.atom(atom._replace(kind=kind, of=of))

            logsumexp = statistic(LOGSUMEXP, z)
            if atom.kind == ARGMAX:
                return statistic(ARGMAX, z)
            if atom.kind == MEAN_LOGIT:
                found = statistic(MEAN_LOGIT, z)
            elif atom.kind == _PICKED:
                found = logsumexp + statistic(LOG_PROB, z, atom.of[1])
            elif atom.kind == _WEIGHTED:
                found = logsumexp * statistic(MASS, atom.of[1]) - statistic(SOFT, z, atom.of[1])
            else:
                found = logsumexp - statistic(ENTROPY, atom.of[1])
                found -= statistic(DIVERGENCE, z, atom.of[1]) * (z != atom.of[1])
            return found * (1 / scale)

        return poly.substituted(value)


def statistics_in(*polys: Poly) -> list[Atom]:
    atoms = {atom for poly in polys for atom in poly.inner_atoms() if atom.kind in STATISTICS}
    return sorted(atoms, key=Atom.order)


@dataclasses.dataclass
class Cut:
    """Where statistics can take over from some arrays of logits.

    Attributes:
      forms: That of each node, for each token. A node may also sum those over some axes.
      needed: The logits that something else reads too, or of whose softmax it reads a part.
      labelled: Whether labels pick from the logits in a node that has no form.
    """

    logits: list[Node]
    forms: dict[Node, Poly]
    needed: set[Node]
    labelled: bool = False


def token_form(algebra: Softmaxes, node: Node, logits: Node, behind: set[Node]) -> Poly | None:
    """The form of a node in statistics, and in leaves that are not among those `behind`."""
    rows, poly = views.along(logits.shape, range(len(logits.shape) - 1)), None
    reduction = Reduction.of(node)
    if reduction and len(reduction.axes) > 1 and reduction.factors[0].size == logits.size:
        if (last := len(reduction.shape) - 1) in reduction.axes:
            try:
                poly = algebra.total(algebra.summand(reduction), reduction.shape, (last,))
            except views.NoViewError:
                return None
    elif node.size * logits.shape[-1] == logits.size:
        poly = algebra.form(node)
    if poly is None or not statistics_in(poly := algebra.resolved(poly)):
        return None

    def known(atom: Atom) -> bool:
        if atom.kind == EXP:  # Any other could overflow where the user's code does not.
            return all(inner.kind == LOG_PROB and known(inner) for inner in atom.of[0].atoms())
        if atom.kind == LEAF:
            return atom.node not in behind and atom.node not in algebra.variables
        return atom.kind in (*STATISTICS, IN_RANGE, MASS) and atom.view == rows

    return poly if all(map(known, poly.atoms())) else None


def _picks(algebra: Softmaxes, node: Node, logits: Node) -> bool:
    if node.size * logits.shape[-1] != logits.size:
        return False
    return node.op == "gather" or algebra.form(node).mentions(lambda atom: atom.kind == _PICKED)


def cut_after(algebra: Softmaxes, first: Node) -> Cut:
    cut = Cut([first], {}, set())
    for logits in cut.logits:
        behind = {logits}
        nodes = downstream([logits], behind.__contains__)
        for node in itertools.islice(nodes, _FARTHEST):
            follows = node.op in (*ELEMENTWISE, CONSTRAINT, "gather", "argmax", "reduce_max")
            if not node.regular or not (follows or Reduction.of(node) or node.view is not None):
                cut.needed.add(logits)
            elif form := cut.forms.get(node) or token_form(algebra, node, logits, behind):
                cut.forms[node] = form
                for atom in statistics_in(form):
                    for z in sources(atom):
                        source = logits_of(z)[0].node
                        assert source is not None
                        cut.logits.extend({source} - set(cut.logits))
            else:
                behind.add(node)
                cut.labelled |= _picks(algebra, node, logits)
        if next(nodes, None):
            cut.needed.add(logits)
    return cut
