"""Makes the calls for a loss that has been found."""

import dataclasses
import functools
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

import jax_norms
from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.core.op import nan_where
from jax_norms._src.fuse.algebra import Read, Reduction, operand_atom, spread
from jax_norms._src.fuse.graph import Node, downstream
from jax_norms._src.fuse.labels import Labels
from jax_norms._src.fuse.match import Results
from jax_norms._src.fuse.polynomials import ONE, Atom, Poly, in_order
from jax_norms._src.fuse.product import Head
from jax_norms._src.fuse.softmax import (
    DIVERGENCE,
    IN_RANGE,
    LOG_PROB,
    MASS,
    MEAN_LOGIT,
    SOFT,
    Cut,
    logits_of,
    statistics_in,
)
from jax_norms._src.fuse.totals import Total, is_mask, weight_value

_OPS = {DIVERGENCE: "distillation_loss", SOFT: "soft_cross_entropy", LOG_PROB: "cross_entropy"}
_FIELDS = ("log_prob", "logsumexp", "entropy", "argmax")


@dataclasses.dataclass(frozen=True)
class Named:
    """A loss that has a function of its own, with a `weight` for each token."""

    main: Atom
    labelled: Atom | None
    weight: Poly
    options: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Site:
    """With a total, one call gives that. Otherwise calls give the statistics."""

    cut: Cut
    heads: dict[Node, Head]
    total: Total | None
    named: Named | None

    @property
    def linear(self) -> bool:
        return self.heads[self.cut.logits[0]].operand is not None

    def op(self, kinds: Collection[str]) -> str:
        if self.named:
            name = _OPS[self.named.main.kind]
        else:
            others = (_OPS[kind] for kind in (DIVERGENCE, SOFT) if kind in kinds)
            name = "token_loss" if self.total else next(others, "token_statistics")
        return f"linear_{name}" if self.linear else name


class Calls:
    def __init__(self, site: Site, read: Read, implementation: Implementation) -> None:
        self.site, self.read, self.implementation = site, read, implementation
        first = site.cut.logits[0]
        self.rows, self.classes = first.shape[:-1], first.shape[-1]
        self.dtype = compute_dtype(
            *(node.dtype for node in site.cut.forms if node.floating), first.dtype
        )
        self.statistics = statistics_in(*site.cut.forms.values())
        self._values: dict[Atom, jax.Array] = {}

    @classmethod
    def results(cls, site: Site, read: Read, implementation: Implementation) -> Results:
        calls = cls(site, read, implementation)
        results: dict[Node, Any] = {
            node: functools.partial(calls._node, node) for node in site.cut.forms
        }
        if site.total:
            total = calls._named(site.named) if site.named else calls._token_loss(site.total)
            for node, weight in site.total.others.items():
                total += weight.evaluate(
                    lambda a: weight_value(read, a, (), calls.dtype), calls.dtype
                ) * read(node)
            results[site.total.node] = total
        return results

    def _node(self, node: Node) -> jax.Array:
        value = self._evaluate(self.site.cut.forms[node])
        reduction = Reduction.of(node)
        if reduction is None or value.size == node.size:
            return value
        rows = reduction.shape[:-1]
        return value.reshape(rows).sum([axis for axis in reduction.axes if axis < len(rows)])

    def _evaluate(self, poly: Poly) -> jax.Array:
        return poly.evaluate(self._value, self.dtype)

    def _value(self, atom: Atom) -> jax.Array:
        """For each token, in an array that broadcasts to the rows."""
        if atom not in self._values:
            self._values[atom] = self._computed(atom)
        return self._values[atom]

    def _computed(self, atom: Atom) -> jax.Array:
        if atom.kind == IN_RANGE:
            return self._labels(atom.of[0]).in_range()
        if atom.kind == MASS:
            return self._probabilities(atom.of[0]).sum(-1, self.dtype)
        if atom.kind == MEAN_LOGIT:
            return self._mean_logit(atom.of[0])
        if atom.kind in (DIVERGENCE, SOFT):
            return self._call(_OPS[atom.kind], **self._arguments(atom), reduction="none")
        if atom.kind not in _FIELDS:
            return weight_value(self.read, atom, self.rows, self.dtype)
        alike = (a for a in self.statistics if a.kind == LOG_PROB and a.of[0] == atom.of[0])
        labelled = atom if atom.kind == LOG_PROB else next(alike, None)
        labels = labelled and self._labels(labelled.of[1])
        arguments = self._logits(atom.of[0]) | {"labels": labels and labels.nearest()}
        self._keep(labelled or atom, self._call("token_statistics", **arguments))
        return self._values[atom]

    def _keep(self, atom: Atom, statistics: Any) -> None:
        """Those that came with this one, for the nearest labels."""
        if atom.kind == LOG_PROB:
            filled = self._labels(atom.of[1]).filled()
            self._values.setdefault(atom, _spoiled(statistics.log_prob, filled))
        for kind in _FIELDS[1:]:
            other = atom._replace(kind=kind, of=atom.of[:1])
            self._values.setdefault(other, getattr(statistics, kind))

    def _call(self, op: str, *arguments: Any, **keywords: Any) -> Any:
        function = getattr(jax_norms, f"linear_{op}" if self.site.linear else op)
        return function(*arguments, **keywords, implementation=self.implementation)

    def _head(self, z: Poly) -> tuple[Head, dict[str, jax.Array], float]:
        logits, scale = logits_of(z)
        assert logits.node is not None
        head = self.site.heads[logits.node]
        arrays = head.arrays(self.read, logits.frozen)
        main = "hidden" if self.site.linear else "logits"
        return head, arrays | {main: arrays[main].reshape(*self.rows, -1)}, scale

    def _logits(self, z: Poly) -> dict[str, Any]:
        head, arrays, scale = self._head(z)
        precision = {"precision": head.base.params["precision"]} if self.site.linear else {}
        return arrays | head.options(scale) | precision

    def _arguments(self, atom: Atom) -> dict[str, Any]:
        """Those of the function that gives this statistic."""
        if atom.kind != DIVERGENCE:
            more = {"probabilities": self._probabilities(atom.of[1])} if atom.kind == SOFT else {}
            return self._logits(atom.of[0]) | more
        student, teacher = atom.of
        labelled = self.site.named and self.site.named.labelled
        reverse = not labelled and logits_of(student)[0].frozen > logits_of(teacher)[0].frozen
        own, other = map(self._logits, (teacher, student) if reverse else (student, teacher))
        if other["temperature"] != own["temperature"] and not self.site.linear:
            factor = own["temperature"] / other["temperature"]
            other["logits"] = other["logits"].astype(self.dtype) * factor
            other["softcap"] = other["softcap"] and other["softcap"] * factor
        names = ("logits", "hidden", "kernel", "bias", "softcap")
        return (
            own | {f"teacher_{n}": other[n] for n in names if n in other} | {"beta": float(reverse)}
        )

    def _probabilities(self, poly: Poly) -> jax.Array:
        return spread(self.read, logits_of(poly)[0], (*self.rows, self.classes))

    def _labels(self, poly: Poly) -> Labels:
        return Labels(logits_of(poly)[0], self.read, self.rows, self.classes)

    def _mean_logit(self, z: Poly) -> jax.Array:
        _, scale = logits_of(z)
        if not self.site.linear:
            return self._probabilities(z).mean(-1, self.dtype) * scale
        head, layer, _ = self._head(z)
        means = {
            n: x[..., : self.classes].mean(-1, self.dtype)
            for n, x in layer.items()
            if n != "hidden"
        }
        products = (
            layer["hidden"].astype(self.dtype)
            * jax.lax.broadcast_to_rank(means["kernel"], len(self.rows) + 1)
        ).sum(-1)
        return (products + means.get("bias", 0)) * (scale * head.gain)

    def _for_rows(self, array: jax.Array) -> jax.Array:
        return array if array.shape == self.rows else jnp.broadcast_to(array, self.rows)

    def _named(self, named: Named) -> jax.Array:
        arguments = self._arguments(named.main) | named.options
        weights = jax.lax.broadcast_to_rank(self._evaluate(named.weight), len(self.rows))
        if named.labelled:
            arguments["labels"] = self._labels(named.labelled.of[1]).strict_where(weights != 0)
        # Without weights, the function need not look for tokens to skip.
        if named.weight.terms.keys() == {ONE}:
            arguments["denominator"] = 1 / named.weight.terms[ONE]
        else:
            arguments |= {"weights": weights, "reduction": "sum"}
        return self._call(_OPS[named.main.kind], **arguments)

    def _selected(self, weight: Poly) -> jax.Array:
        """False where every term of the weight has a factor of 0 that no gradient can reach."""
        rows = jnp.zeros((), bool)
        for term in sorted(map(in_order, weight.terms), key=lambda t: [a.order() for a, _ in t]):
            masks = [self._value(atom) != 0 for atom, power in term if power > 0 and is_mask(atom)]
            rows |= functools.reduce(operator.and_, masks, jnp.ones((), bool))
        return self._for_rows(rows)

    def _token_loss(self, total: Total) -> jax.Array:
        forms = self.site.cut.forms
        (labelled,) = (atom for atom in self.statistics if atom.kind == LOG_PROB)
        # A factor of a term's form, such as a mask on one-hot labels, is one of its weight too.
        factors = {
            node: weight * forms.get(node, Poly.number(1)) for node, weight in total.terms.items()
        }
        selected = [self._selected(factor) for factor in factors.values()]
        weights = [self._for_rows(self._evaluate(weight)) for weight in total.terms.values()]
        inputs = {x for node in total.per_token for x in node.inputs} | total.terms.keys()
        atoms = {a for node in inputs & forms.keys() for a in forms[node].inner_atoms()}
        given: dict[Any, jax.Array] = {
            atom: self._for_rows(self._value(atom))
            for atom in sorted(atoms, key=Atom.order)
            if atom.kind not in _FIELDS
        }
        for node in total.per_token:
            for x in node.inputs:
                if x not in forms and x not in total.per_token and x.number is None:
                    operand = spread(self.read, operand_atom(x, node), self.rows)
                    given[node, x] = self._for_rows(operand.astype(x.dtype))

        def weighted(statistics: Any, log_prob: jax.Array, per_token: Any) -> jax.Array:
            arrays, weights, selected = per_token
            known = dict(zip(given, arrays, strict=True)) | {labelled: log_prob}

            def value(atom: Atom) -> jax.Array:
                return known[atom] if atom in known else getattr(statistics, atom.kind)

            values = {
                n: forms[n].evaluate(value, self.dtype).astype(n.dtype)
                for n in sorted(inputs & forms.keys())
            }
            for node in total.per_token:
                operands = [
                    values[x]
                    if x in values
                    else known[node, x]
                    if x.number is None
                    else jnp.asarray(x.number, x.dtype)
                    for x in node.inputs
                ]
                values[node] = _on_scalars(node, operands)
            terms = zip(total.terms, weights, selected, strict=True)
            return sum(
                (jnp.where(on, w * values[n].astype(self.dtype), 0) for n, w, on in terms),
                jnp.zeros((), self.dtype),
            )

        def token_loss(statistics: Any, per_token: Any, filled: Any, outside: Any) -> jax.Array:
            log_prob = _spoiled(statistics.log_prob, filled)
            of_log_prob = functools.partial(weighted, statistics, per_token=per_token)
            loss, slope = jax.jvp(of_log_prob, (log_prob,), (jnp.ones_like(log_prob),))
            # Any array of the user's could be a mask that hides a padding label.
            return loss * nan_where(outside & (abs(slope) > 0), self.dtype)

        with_label = {node for node, form in forms.items() if labelled in statistics_in(form)}
        with_label |= set(downstream(with_label, total.per_token.__contains__))
        counts = jnp.zeros((), bool)
        for node, on, weight in zip(total.terms, selected, weights, strict=True):
            counts |= on & (weight != 0) & (node in with_label)
        labels = self._labels(labelled.of[1])
        masked = all(
            any(p > 0 and is_mask(a) for a, p in t) for f in factors.values() for t in f.terms
        )
        mask = functools.reduce(operator.or_, selected) if masked and total.alone else None
        arguments = self._logits(labelled.of[0])
        layer = arguments.pop("hidden"), arguments.pop("kernel")
        per_token = tuple(given.values()), weights, selected
        loss, statistics = self._call(
            "token_loss",
            token_loss,
            *layer,
            labels.nearest(),
            per_token,
            counts & labels.filled(),
            labels.out_of_range(),
            **arguments,
            mask=mask,
            reduction="sum",
        )
        self._keep(labelled, statistics)
        return loss


def _spoiled(log_prob: jax.Array, filled: jax.Array) -> jax.Array:
    """As from a gather that fills in NaN, which has no gradient."""
    return jnp.where(filled, nan_where(filled, log_prob.dtype), log_prob)


def _on_scalars(node: Node, operands: list[jax.Array]) -> jax.Array:
    if node.reshapes:
        return operands[0]
    assert node.step is not None
    params = {name: None if name == "sharding" else value for name, value in node.params.items()}
    return node.step.equation.primitive.bind(*operands, **params)
