"""Decides what becomes of a jaxpr and of those inside it, and evaluates the result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jax_norms._src.core import private_jax
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.core.markers import noted
from jax_norms._src.explain.explanation import Record
from jax_norms._src.explain.sources import source_of, users_traceback
from jax_norms._src.fuse import policy
from jax_norms._src.fuse.graph import Graph, Node, Step, is_ours
from jax_norms._src.fuse.losses import find_losses
from jax_norms._src.fuse.match import Finding, Match, MismatchError, NearMiss, Place, like
from jax_norms._src.fuse.norms import find_norms
from jax_norms._src.fuse.rotary import has_equal_halves
from jax_norms._src.fuse.views import NoViewError

_LOOPS, _CHECKPOINTS = ("scan", "while"), ("remat2", "checkpoint")
# The primitives that are looked into, with the parameters that hold their jaxprs.
_INNER = {
    **dict.fromkeys(("jit", *_CHECKPOINTS, "scan", "shard_map"), ("jaxpr",)),
    "closed_call": ("call_jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}


class Rewriter:
    """Holds what all jaxprs of one program share.

    Attributes:
      found: Whether anything matched, paying or not.
      differentiated: Whether a match was in code that had been differentiated.
    """

    def __init__(self, implementation: Implementation) -> None:
        self.implementation = implementation
        self.found = self.differentiated = False
        self._rewrites: dict[tuple[int, Place], Rewrite] = {}

    def of(self, jaxpr: Any, place: Place) -> "Rewrite":
        key = id(jaxpr), place
        if key not in self._rewrites:
            self._rewrites[key] = self._plan(jaxpr, place)
        return self._rewrites[key]

    def _plan(self, jaxpr: Any, place: Place) -> "Rewrite":
        rewrite = Rewrite(jaxpr, Graph(jaxpr), self.implementation)
        for finding in _findings(rewrite.graph, place):
            chosen = self._choose(finding)
            if isinstance(chosen, Match):
                rewrite.matches.append(chosen)
            else:
                rewrite.notes.setdefault(chosen.anchor, []).append(_record(chosen))
        for step, node in _calls(rewrite.graph).items():
            inside = _inside(node, place)
            if node.op == "custom_vjp_call":
                for finding in _findings(Graph(node.params["call_jaxpr"]), inside):
                    miss = _left(finding, "it has a custom_vjp of its own")
                    rewrite.notes.setdefault(node, []).append(_record(miss, node))
            for key in _INNER.get(node.op, ()):
                for inner in _listed(node.params[key]):
                    own = self.of(inner, inside)
                    if own.changes:
                        rewrite.inner[step.equation, id(inner)] = own
        return rewrite

    def _choose(self, finding: Finding) -> Match | NearMiss:
        anchor = (finding if isinstance(finding, NearMiss) else finding[0]).anchor
        assert anchor.step is not None
        if "jvp(" in str(anchor.step.scopes):
            self.differentiated = True
            return _left(finding, "it is already differentiated, so its gradient needs its parts")
        if isinstance(finding, NearMiss):
            return finding
        self.found = True
        reasons = [None if self.implementation else policy.why_not(match) for match in finding]
        return (
            finding[reasons.index(None)]
            if None in reasons
            else _left(finding[-1:], str(reasons[-1]))
        )


def _calls(graph: Graph) -> dict[Step, Node]:
    """The steps that hold jaxprs of the user's, each with its first result that is needed."""
    calls: dict[Step, Node] = {}
    for node in graph.nodes:
        if node.step and (node.op in _INNER or node.op == "custom_vjp_call"):
            calls.setdefault(node.step, node)
    return {step: node for step, node in calls.items() if not is_ours(step.equation)}


def _inside(call: Node, place: Place) -> Place:
    assert call.step is not None
    passed = call.inputs if call.op in ("jit", "closed_call", *_CHECKPOINTS) else ()
    if call.op == "scan":
        passed = call.inputs[: private_jax.constants_of_scan(call.step.equation)]
    return Place(
        place.loop or call.op in _LOOPS,
        place.checkpoint or call.op in _CHECKPOINTS,
        frozenset(i for i, x in enumerate(passed) if x.floating and has_equal_halves(x, place)),
    )


def _findings(graph: Graph, place: Place) -> Iterator[Finding]:
    yield from find_norms(graph, place)
    yield from find_losses(graph, place)


def _listed(jaxprs: Any) -> Sequence[Any]:
    return jaxprs if isinstance(jaxprs, tuple | list) else [jaxprs]


def _left(finding: Finding, reason: str) -> NearMiss:
    first = finding if isinstance(finding, NearMiss) else finding[0]
    return NearMiss(first.op, first.anchor, first.data, reason)


def _record(miss: NearMiss, *around: Node) -> Record:
    nested = [e for node in (*around, miss.anchor) if node.step for e in node.step.nested]
    reason = f"fuse left it alone, because {miss.reason}"
    return Record(miss.op, miss.data.shape, miss.data.dtype, source_of(nested), "xla", reason)


@dataclasses.dataclass
class Rewrite:
    """A function of the inputs of `jaxpr`."""

    jaxpr: Any
    graph: Graph
    implementation: Implementation
    matches: list[Match] = dataclasses.field(default_factory=list)
    notes: dict[Node, list[Record]] = dataclasses.field(default_factory=dict)
    inner: dict[tuple[Any, int], "Rewrite"] = dataclasses.field(default_factory=dict)

    @property
    def changes(self) -> bool:
        return bool(self.matches or self.notes or self.inner)

    def __call__(self, *inputs: Any) -> list[Any]:
        evaluator = _Evaluator(self, inputs)
        # In the program's order, so that the calls do not nest as deeply as the model is.
        for match in sorted(self.matches, key=lambda match: match.anchor):
            evaluator.read(match.results[0])
        for node in self.graph.end.inputs:  # The effects too.
            evaluator.read(node)
        return list(map(evaluator.read, self.graph.outputs))

    @functools.cached_property
    def traced(self) -> Any:
        """In the place of `jaxpr`, as a parameter of its primitive."""
        types = [node.aval for node in self.graph.inputs]
        traced = jax.make_jaxpr(self)(*types)
        if traced.consts:  # Not every primitive has room for them, but a `jit` does.
            traced = jax.make_jaxpr(jax.jit(lambda *inputs: self(*inputs)))(*types)
        return traced if type(traced) is type(self.jaxpr) else traced.jaxpr


class _Evaluator:
    """Computes only what is read, so replaced nodes remain for whatever still needs them."""

    def __init__(self, rewrite: Rewrite, inputs: Sequence[Any]) -> None:
        self.rewrite, self.scopes = rewrite, source_info_util.current_name_stack()
        self.values = dict(zip(rewrite.graph.inputs, inputs, strict=True))
        self.waiting: dict[Node, Callable[[], Any]] = {}
        self.notes = dict(rewrite.notes)
        for match in rewrite.matches:
            self.waiting |= dict.fromkeys(match.results, functools.partial(self._call, match))

    def read(self, wanted: Node) -> Any:
        pending = [wanted]
        while pending:
            node = pending[-1]
            if node in self.values:
                pending.pop()
            elif node in self.waiting:
                self.waiting.pop(node)()
            elif (call := self.rewrite.graph.unopened.get(node)) in self.values:
                self.values[node] = self.values[call]
            elif call:
                pending.append(call)
            elif node.step is None:
                self.values[node] = node.value
            elif missing := [x for x in (*node.step.after, *node.inputs) if x not in self.values]:
                pending += sorted(missing, reverse=True)
            else:
                self._bind(node)
        return self.values[wanted]

    @contextlib.contextmanager
    def _context(self, node: Node, traceback: Any) -> Iterator[None]:
        assert node.step is not None
        scopes = self.scopes + node.step.scopes
        with (
            source_info_util.user_context(traceback, name_stack=scopes),
            private_jax.context_of(node.step.equation),
        ):
            yield

    def _bind(self, node: Node) -> None:
        assert node.step is not None
        equation, operands = node.step.equation, [self.values[x] for x in node.inputs]
        with self._context(node, equation.source_info.traceback):
            results = self._results(equation, operands)
            for result, value in zip(node.step.results, results or [None], strict=True):
                for anchor in (result, *node.step.opened):
                    value = functools.reduce(noted, self.notes.pop(anchor, ()), value)
                self.values.setdefault(result, value)

    def _results(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, dict(equation.params)
        for key in _INNER.get(primitive.name, ()):
            rewrites = [self.rewrite.inner.get((equation, id(one))) for one in _listed(params[key])]
            if primitive.name == "shard_map" and rewrites[0]:
                return private_jax.shard_map_like(equation, rewrites[0])(*operands)
            new = [
                own.traced if own else old
                for own, old in zip(rewrites, _listed(params[key]), strict=True)
            ]
            params[key] = tuple(new) if key == "branches" else new[0]
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    def _call(self, match: Match) -> None:
        # If an argument depends on a result, it reads the nodes that were there.
        for node in match.results:
            self.waiting.pop(node, None)
        with self._replacing(match):
            results = match.call(self.read, self.rewrite.implementation)
            # All or none: if one does not fit, the others might lack a gradient that it needs.
            self.values |= {n: like(x, n) for n, x in results.items() if not callable(x)}
            for node, value in results.items():
                if callable(value) and node not in self.values:
                    self.waiting[node] = functools.partial(self._call_later, match, node, value)

    def _call_later(self, match: Match, node: Node, value: Callable[[], jax.Array]) -> None:
        with self._replacing(match):
            self.values[node] = like(value(), node)

    @contextlib.contextmanager
    def _replacing(self, match: Match) -> Iterator[None]:
        assert match.anchor.step is not None
        try:
            with self._context(match.anchor, users_traceback(match.anchor.step.nested)):
                yield
        except NoViewError as error:
            self.notes[match.anchor] = [_record(_left([match], str(error)))]
        except (MismatchError, private_jax.ShardingTypeError) as error:
            cause = str(error).splitlines()[0]
            reason = f"its types on this mesh do not suit our function: {cause}"
            self.notes[match.anchor] = [_record(_left([match], reason))]
