"""Finds norms: from the root of a variance, back to `x`, and on to the scale and the bias."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

import jax_norms
from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.fuse import policy, views
from jax_norms._src.fuse.algebra import (
    Algebra,
    Read,
    Reduction,
    base_of_power,
    power_of,
    spread,
    tolerance,
    whole,
)
from jax_norms._src.fuse.graph import (
    ELEMENTWISE,
    Graph,
    Node,
    bare,
    constant_multiple,
    downstream,
    unrounded,
    viewed,
)
from jax_norms._src.fuse.match import Finding, Match, MismatchError, NearMiss, Place, Results
from jax_norms._src.fuse.neighbours import Neighbours, take_in
from jax_norms._src.fuse.norm_axes import NormAxes, norm_axes
from jax_norms._src.fuse.polynomials import LEAF, ONE, SUM, Atom, Monomial, Poly, monomial
from jax_norms._src.fuse.projections import products_of, recomputed_products
from jax_norms._src.fuse.views import Shape, View

_MEAN, _MEAN_SQUARE = "mean", "mean square"
_NEAR = 40  # Nodes that a norm can have between its root and its result, or before its root.


class _Moments(Algebra):
    """Its variables are `x`, and the means of `x` and of its square."""

    statistics = _MEAN, _MEAN_SQUARE

    def __init__(self, x: Node) -> None:
        super().__init__([x])
        self.x, self.tolerance = whole(x), tolerance(x)

    def moment(self, kind: str, groups: View) -> Atom:
        return Atom(kind, groups, of=(Poly.atom(self.x.at(groups)),))

    def sum_of(self, term: Monomial, shape: Shape, axes: tuple[int, ...]) -> Poly | None:
        kinds = {monomial(self.x): _MEAN, monomial(self.x, self.x): _MEAN_SQUARE}
        if term not in kinds:
            return None
        count = math.prod(shape[axis] for axis in axes)
        return Poly.atom(self.moment(kinds[term], views.reduced(shape, axes))) * count

    def rule(self, node: Node) -> Poly | None:
        """A variance that is kept from rounding below 0."""
        if node.op not in ("max", "relu"):
            return None
        others = [poly for poly in self.operands(node) if poly]
        variances = (self.variance(a, c) for p in others for a in p.atoms() for c in (True, False))
        clamps = len(others) == 1 and any(others[0].near(v, self.tolerance) for v in variances)
        return others[0] if clamps else None

    def variance(self, square: Atom, centered: bool) -> Poly:
        if square.kind != _MEAN_SQUARE:
            return Poly()
        return Poly.atom(square) - Poly.atom(square._replace(kind=_MEAN)) ** 2 * centered


@dataclasses.dataclass(frozen=True)
class _Root:
    """`1 / sqrt(variance + epsilon)` of `x`. `groups` joins the elements that share statistics."""

    node: Node
    algebra: Algebra
    x: Node
    groups: View
    epsilon: float
    mean: Poly  # These have the places of `x`.
    variance: Poly
    given: bool = False  # Whether they are no statistics of `x`, as in inference.

    def affine(self, form: Poly) -> tuple[Poly, Poly] | None:
        """The scale and the bias, if this is the normalized `x` with such, in the places of `x`."""
        terms, x, close = self.algebra.coefficients(form), whole(self.x), tolerance(self.x)
        bias = terms.pop(ONE, Poly())
        expected = self.variance + Poly.number(self.epsilon)
        roots = [a for t in terms for a, _ in t if a.kind == SUM and a.of[0].near(expected, close)]
        if not roots:
            return None
        rstd = frozenset([(roots[0], -0.5)])
        scale = terms.get(rstd | monomial(x), Poly())
        shifts = (self.mean * Poly({rstd: -1})).terms  # None, or the one for the mean.
        if not scale or terms.keys() != {rstd | monomial(x), *shifts}:
            return None
        return (scale, bias) if all(terms[t].near(scale * -1, close) for t in shifts) else None


def find_norms(graph: Graph, place: Place) -> Iterator[Finding]:
    claimed: set[Node] = set()
    for node in graph.nodes:
        if power_of(node) in (0.5, -0.5) and node.floating and node.number is None:
            x = _squared_before(node)
            try:
                root = _of_given_statistics(node) if x is None else _of_moments(node, x)
                if root and (match := _match(root, claimed, place)):
                    yield [match]
                elif x is not None:
                    raise MismatchError("its root does not divide the array that was measured")
            except MismatchError as error:
                assert x is not None
                yield NearMiss("norm", node, x, str(error))


def _squared_before(root: Node) -> Node | None:
    """The array whose squares, or whose squared distances from something smaller, were summed."""
    pending = list(root.inputs[:1])
    for node in pending:
        if len(pending) > _NEAR:
            break
        if (reduction := Reduction.of(node)) is None:
            passes = node.op in (*ELEMENTWISE, "relu") or node.view is not None
            pending += [x for x in node.inputs if passes and x.number is None]
        elif (base := _base_of_square(reduction.factors)) and base.floating:
            x = unrounded(base)
            x = unrounded(x.inputs[0]) if x.op == "stop_gradient" else x
            centers = (
                x.op == "sub"
                and x.regular
                and viewed(x.inputs[1])[0].size < x.size == x.inputs[0].size
            )
            return bare(x.inputs[0] if centers else base)
    return None


def _base_of_square(factors: Sequence[Node]) -> Node | None:
    if len(factors) == 1:
        product = unrounded(factors[0])
        product = unrounded(scaled[0]) if (scaled := constant_multiple(product)) else product
        if product.op != "mul":
            return base_of_power(product) if power_of(product) == 2 else None
        factors = product.inputs
    one, other = map(unrounded, factors)
    return factors[0] if one is other or one.op == other.op == "sub" else None


def _of_moments(node: Node, x: Node) -> _Root:
    if not x.regular:
        raise MismatchError("its shape is symbolic or empty")
    algebra = _Moments(x)
    under = algebra.form(node.inputs[0])
    epsilon = under.terms.get(ONE, 0)
    squares = [a for a in under.atoms() if a.kind == _MEAN_SQUARE and a != a.without_gradient()]
    rest = under - Poly.number(epsilon)
    for square in squares:
        for centered in (True, False):
            factor = rest.ratio(algebra.variance(square, centered), algebra.tolerance)
            if factor is not None and abs(factor - 1) > algebra.tolerance:
                raise MismatchError("its sum of squares is not divided by their number")
            if factor is not None and epsilon <= 0:
                raise MismatchError("it has no positive epsilon under its root")
            if factor is not None:
                ((measured,),) = (part.atoms() for part in square.of)
                assert measured.view is not None
                mean, square = (algebra.moment(k, measured.view) for k in (_MEAN, _MEAN_SQUARE))
                moments = Poly.atom(mean) * centered, algebra.variance(square, centered)
                return _Root(node, algebra, x, measured.view, epsilon, *moments)
    raise MismatchError(
        "what is under its root is not a variance or a mean square, with its whole gradient, plus "
        "a constant"
    )


def _of_given_statistics(node: Node) -> _Root | None:
    """For `(x - mean) / sqrt(var + epsilon)`, with vectors that do not come from `x`."""
    under = bare(node.inputs[0])
    constants = [x.number for x in under.inputs if x.number is not None]
    if under.op != "add" or len(constants) != 1 or constants[0] <= 0 or not node.regular:
        return None
    (var,) = (viewed(x)[0] for x in under.inputs if x.number is None)
    near = downstream(
        [node], lambda n: n.regular and n.size == node.size and n.index < node.index + _NEAR
    )
    product = next(
        (n for n in near if n.op in ("mul", "div") and n.regular and n.size > node.size), None
    )
    differences = [x for x in map(bare, product.inputs if product else ()) if x.op == "sub"]
    if not product or not differences or not differences[0].floating:
        return None
    x, mean = bare(differences[0].inputs[0]), viewed(differences[0].inputs[1])[0]
    measured = any(
        n in (mean, var) for n in downstream([x], lambda n: n.index < max(mean, var).index)
    )
    if x.size != product.size or not mean.size == var.size == node.size or measured or mean is var:
        return None
    algebra = Algebra([x, mean, var])
    centered = algebra.form(differences[0])
    means = [atom for atom in centered.atoms() if atom.node is mean]
    if not means:
        return None
    assert means[0].view is not None
    moments = Poly.atom(means[0]), Poly.atom(means[0]._replace(node=var))
    return _Root(node, algebra, x, means[0].view, constants[0], *moments, given=True)


@dataclasses.dataclass(frozen=True)
class _Result:
    node: Node
    axes: NormAxes
    scale: Poly
    bias: Poly
    order: View | None  # That of its elements, if it is not that of `x`.


def _result(root: _Root, claimed: set[Node]) -> _Result | None:
    """The first node that has the normalized `x`, or the last that only scales and shifts that."""

    def as_result(node: Node) -> _Result | None:
        form = root.algebra.form(node)
        # `vmap` may have moved an axis between the statistics and their use.
        order = next((a.view for a in form.atoms() if a.kind == LEAF and a.node is root.x), None)
        if order is None or node.size != root.x.size or (back := views.inverse(order)) is None:
            return None
        moved = order != whole(root.x).view
        try:
            affine = root.affine(form.at(back) if moved else form)
        except views.NoViewError:
            return None
        shapes = root.x.shape if moved else node.shape, root.x.shape
        axes = affine and norm_axes(shapes, root.groups, bool(root.mean), affine, root.given)
        return _Result(node, axes, *affine, order if moved else None) if axes and affine else None

    def passes(node: Node) -> bool:
        return root.algebra.form(node).mentions(lambda atom: atom.kind == SUM)

    near = itertools.islice(downstream([root.node], passes), _NEAR)
    result = last = next(filter(None, map(as_result, near)), None)
    while last and len(last.node.readers) == 1 and last.node.readers[0] not in claimed:
        (node,) = last.node.readers
        last = dataclasses.replace(last, node=node) if node.rounds else as_result(node)
        # A transpose of the result is not the norm's, unless it is undone, as `einsum` does.
        transposed = last and last.order and result and not result.order
        if last and not (transposed or last.node.widens or last.node.reshapes):
            result = last
    return result


def _match(root: _Root, claimed: set[Node], place: Place) -> Match | None:
    if (result := _result(root, claimed)) is None:
        return None
    axes, around = result.axes, Neighbours({"x": root.x}, result.node)
    if result.order is None:
        take_in(around, axes, claimed, place)
    statistics, spare = _statistics_read_elsewhere(root, result)
    results = (around.y, *around.total, *statistics)
    claimed.update(around.covered, results)
    if policy.recomputes(around.op(axes), place):
        around.products = products_of(around.y)

    drawback = policy.drawback_of_norm(root.x, around, axes)
    drawback = "something else reads its statistics, so XLA measures anyway" if spare else drawback
    call = functools.partial(_call, root, result, around, statistics)
    op, results = around.op(axes), results + around.products
    return Match(op, around.names, root.node, root.x, results, call, drawback)


def _statistics_read_elsewhere(root: _Root, result: _Result) -> tuple[dict[Node, int], bool]:
    """Those that batch norm returns, each with its place in that tuple, and whether others are."""
    if root.given:
        return {}, False
    algebra, close, inner = root.algebra, tolerance(root.x), [result.node]
    for node in inner:
        measured = (x for x in node.inputs if algebra.form(x).mentions(lambda a: a.node is None))
        inner += [x for x in measured if x not in inner]
    shared = [node for node in inner[1:] if any(reader not in inner for reader in node.readers)]
    statistics: dict[Node, int] = {}
    if result.axes.op == "batch_norm_training":
        channels = views.along(result.axes.shape, [result.axes.options["channel_axis"]])
        for which, moment in enumerate((root.mean, root.variance), 1):
            statistics |= {
                n: which for n in shared if algebra.form(n).near(moment.at(channels), close)
            }
    return statistics, len(statistics) < len(shared)


def _call(
    root: _Root,
    result: _Result,
    around: Neighbours,
    statistics: dict[Node, int],
    read: Read,
    implementation: Implementation,
) -> Results:
    axes, dtype = result.axes, compute_dtype(root.x.dtype, result.node.dtype)

    def parameter(poly: Poly) -> jax.Array:
        return axes.parameter(poly.evaluate(lambda atom: spread(read, atom, axes.shape), dtype))

    keywords: dict[str, Any] = {"epsilon": root.epsilon, "dtype": around.y.dtype}
    keywords |= around.arguments(read, axes)
    vectors = {
        "scale": result.scale if result.scale != Poly.number(1) else Poly(),
        "bias": result.bias,
    }
    vectors |= {"mean": root.mean, "var": root.variance} if root.given else {}
    keywords |= {name: parameter(poly) for name, poly in vectors.items() if poly}
    found = getattr(jax_norms, around.op(axes))(**keywords, implementation=implementation)
    found = found if isinstance(found, tuple) else (found,)
    y = around.finish(found[0])
    values: dict[Node, Any] = dict.fromkeys(around.total, found[-1])
    values[around.y] = y if result.order is None else views.spread(y, result.order, around.y.shape)
    values |= {node: found[which] for node, which in statistics.items()}
    # A `custom_vjp` would take forward mode from the implementation that allows it.
    if around.products and implementation != "xla":
        options: dict[str, Any] = {"epsilon": root.epsilon, "dtype": around.y.dtype}
        again = functools.partial(jax_norms.layer_norm, **options, implementation=implementation)
        sources = {"x": found[1]} | {name: keywords[name] for name in vectors if name in keywords}
        values |= recomputed_products(around.products, around.y, y, again, sources, read)
    return values
