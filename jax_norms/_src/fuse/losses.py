"""Finds losses on a softmax, and chooses the function that takes in most of each."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jax_norms._src.fuse import policy, softmax
from jax_norms._src.fuse.algebra import tolerance
from jax_norms._src.fuse.graph import Graph, Node
from jax_norms._src.fuse.loss_calls import Calls, Named, Site
from jax_norms._src.fuse.match import Finding, Match, NearMiss, Place
from jax_norms._src.fuse.polynomials import Atom, Poly, monomial
from jax_norms._src.fuse.product import Head, heads_of
from jax_norms._src.fuse.softmax import (
    DIVERGENCE,
    LOG_PROB,
    LOGSUMEXP,
    MEAN_LOGIT,
    SOFT,
    Cut,
    Softmaxes,
    logits_of,
    statistics_in,
)
from jax_norms._src.fuse.totals import Total, find_total, has_gradient, reaches_results
from jax_norms._src.fuse.views import NoViewError

_NO_STATISTICS = (
    "what its labels pick is not known to be a log-probability or a logit, as it is with "
    "take_along_axis of log_softmax"
)


def find_losses(graph: Graph, place: Place) -> Iterator[Finding]:
    if not (sums := softmax.sums_of_exponentials(graph)):
        return
    algebra, seen, cuts = Softmaxes(sums), set[Node](), []
    for logits, (anchor, *_) in sums.items():
        if logits in seen:
            continue
        if (cut := softmax.cut_after(algebra, logits)).forms:
            seen.update(cut.logits)
            cuts.append((cut, anchor, _is_differentiable(cut)))
        elif cut.labelled:
            yield NearMiss("softmax", anchor, logits, _NO_STATISTICS)
    # Of a policy and its reference model, the one with a gradient needs the total.
    taken = set[Node]()
    for cut, anchor, differentiable in sorted(cuts, key=lambda found: not found[2]):
        try:
            yield _alternatives(algebra, cut, anchor, differentiable, place, taken)
        except NoViewError as error:
            yield NearMiss("softmax", anchor, cut.logits[0], str(error))


def _is_differentiable(cut: Cut) -> bool:
    sources = (z for atom in statistics_in(*cut.forms.values()) for z in softmax.sources(atom))
    frozen = all(logits_of(z)[0].frozen for z in sources)
    return not frozen and reaches_results(cut.forms, has_gradient)


def _alternatives(
    algebra: Softmaxes, cut: Cut, anchor: Node, differentiable: bool, place: Place, taken: set[Node]
) -> Finding:
    first, statistics = cut.logits[0], statistics_in(*cut.forms.values())
    kinds = {atom.kind for atom in statistics}
    if kinds <= {LOGSUMEXP, MEAN_LOGIT, softmax.ARGMAX} and cut.needed:
        return NearMiss("softmax", anchor, first, "it gives more than statistics for each row")
    total = None
    if kinds & {LOG_PROB, DIVERGENCE, SOFT}:
        total = find_total(cut.forms, first.size // first.shape[-1], taken)
        taken.update(total.covered if total else ())
    named = total and _named_loss(algebra, cut, total)
    layers, plain = ({node: heads_of(node)[i] for node in cut.logits} for i in (0, -1))

    matches = []
    for heads in [layers] * _takes_products(cut, layers, statistics) + [plain]:
        site = Site(cut, heads, total, named if named and _suits(named, heads) else None)
        if site.linear and site.named and not (total and total.alone):
            site = dataclasses.replace(site, named=None)
        if not site.named and not (site.linear and _is_token_loss(statistics)):
            site = dataclasses.replace(site, total=None)
        drawback = policy.drawback_of_loss(site, kinds, differentiable, place)
        results = (*([site.total.node] if site.total else ()), *sorted(cut.forms, reverse=True))
        call = functools.partial(Calls.results, site)
        matches.append(Match(site.op(kinds), (), anchor, first, results, call, drawback))
    return matches


def _takes_products(cut: Cut, heads: dict[Node, Head], statistics: list[Atom]) -> bool:
    if cut.needed or any(head.operand is None for head in heads.values()):
        return False

    def known(atom: Atom) -> bool:
        head, _ = _head_and_scale(heads, atom.of[0])
        if atom.kind == DIVERGENCE:
            (one, scale), (other, others) = (_head_and_scale(heads, z) for z in atom.of)
            return math.isclose(one.gain * scale, other.gain * others, rel_tol=1e-12)
        return atom.kind != SOFT and not (atom.kind == MEAN_LOGIT and head.softcap)

    return all(map(known, statistics))


def _head_and_scale(heads: dict[Node, Head], z: Poly) -> tuple[Head, float]:
    logits, scale = logits_of(z)
    assert logits.node is not None
    return heads[logits.node], scale


def _suits(named: Named, heads: dict[Node, Head]) -> bool:
    """Distillation has its cross-entropy at temperature 1."""
    if named.main.kind != DIVERGENCE or named.labelled is None:
        return True
    head, scale = _head_and_scale(heads, named.labelled.of[0])
    return head.options(scale)["temperature"] == 1


def _is_token_loss(statistics: list[Atom]) -> bool:
    """Whether one call has them all."""
    labelled = [atom for atom in statistics if atom.kind == LOG_PROB]
    same = all(atom.kind != DIVERGENCE and atom.of[0] == statistics[0].of[0] for atom in statistics)
    return len(labelled) == 1 and same


def _named_loss(algebra: Softmaxes, cut: Cut, total: Total) -> Named | None:
    """If the total only weighs a cross-entropy or a divergence."""
    loss, close = Poly(), tolerance(cut.logits[0])
    for node, weight in total.terms.items():
        form = cut.forms.get(node)
        form = form or softmax.token_form(
            algebra, node, cut.logits[0], {*cut.forms, *total.per_token}
        )
        if form is None:
            return None
        loss += weight * form
    terms = loss.collected(lambda atom: bool(statistics_in(Poly.atom(atom))))
    statistics = statistics_in(loss)
    mains = [
        atom for kind in (DIVERGENCE, SOFT, LOG_PROB) for atom in statistics if atom.kind == kind
    ]
    if not mains or any(a.kind == softmax.MASS for c in terms.values() for a in c.atoms()):
        return None
    main, labelled = mains[0], next((atom for atom in mains if atom.kind == LOG_PROB), None)

    def take(*atoms: Atom | None) -> Poly:
        return Poly() if None in atoms else terms.pop(monomial(*filter(None, atoms)), Poly())

    if main.kind == LOG_PROB:
        logsumexp, mean = (
            main._replace(kind=kind, of=main.of[:1]) for kind in (LOGSUMEXP, MEAN_LOGIT)
        )
        smoothed = take(logsumexp)
        weight = smoothed - take(main)
        shares = {"label_smoothing": smoothed, "z_loss": take(logsumexp, logsumexp)}
        if not smoothed.near(take(mean) * -1, close):
            return None
    else:
        if labelled and (
            main.kind == SOFT or logits_of(labelled.of[0])[0] != logits_of(main.of[0])[0]
        ):
            return None
        hard = take(labelled) * -1
        weight, shares = take(main) + hard, {"label_weight": hard}
    ratios = {name: share.ratio(weight, close) for name, share in shares.items() if share}
    options = {
        n: r
        for n, r in ratios.items()
        if r is not None and 0 < r <= (math.inf if n == "z_loss" else 1)
    }
    return (
        Named(main, labelled, weight, options)
        if weight and not terms and len(options) == len(ratios)
        else None
    )
