"""A jaxpr as a graph of values, with plain `jit`s opened and scalar constants known."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding

from jax_norms._src.core import private_jax
from jax_norms._src.core.arguments import FLOATING
from jax_norms._src.core.sharding import is_split
from jax_norms._src.core.uses import Label
from jax_norms._src.fuse import views
from jax_norms._src.fuse.views import Shape, View

RESHAPES = ("reshape", "squeeze", "expand_dims", "copy", "pvary")
CAST, CONSTRAINT = "convert_element_type", "sharding_constraint"
ELEMENTWISE = (
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "exp2", "expm1", "log", "log1p"),
    *("logistic", "tanh", "erf", "sin", "cos", CAST, "stop_gradient"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not"),
)

_FLOATING = frozenset(FLOATING)
_MOVES = frozenset((*RESHAPES, "broadcast_in_dim", "transpose", "gather"))
# Code often takes a slice or the maximum of its logits, or an angle's sine, once for each use.
_REPEATED = frozenset(("slice", "reduce_max", "sin", "cos"))
# From JAX 0.12 these have a `custom_jvp`, which is their true derivative.
_SOFTMAXES = ("_softmax", "_logsumexp_impl")
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*RESHAPES, CAST, "broadcast_in_dim", "stop_gradient"), lambda x: x),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power},
    **{"lt": np.less, "gt": np.greater, "max": np.maximum, "min": np.minimum},
    "select_n": lambda which, *cases: cases[int(which)],
}


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """An equation, and the opened `jit`s around it."""

    equation: JaxprEqn
    around: tuple[JaxprEqn, ...]
    outer_scopes: source_info_util.NameStack
    after: tuple["Node", ...] = ()  # The effect that comes before this one.
    results: Sequence["Node"] = ()
    opened: Sequence["Node"] = ()  # Those that stand for it when matching.

    @property
    def nested(self) -> tuple[JaxprEqn, ...]:
        return *self.around, self.equation

    @property
    def scopes(self) -> source_info_util.NameStack:
        return self.outer_scopes + self.equation.source_info.name_stack


class Node:
    """A value. Its index is above those of its inputs.

    Attributes:
      op: Its primitive's name, "relu", "input", "constant", or "results" for the graph's end.
      value: That of a constant, which may be a tracer.
      number: What all its elements are, if that is known.
      readers: Those that a result or an effect needs.
      regular: Whether it has elements, and a shape that is known.
      rounds: Whether it is a cast that changes its input by rounding at most.
      view: That of its first input, if it only moves or repeats that input's elements.
    """

    def __init__(
        self,
        index: int,
        op: str,
        aval: Any,
        inputs: tuple["Node", ...] = (),
        step: Step | None = None,
        value: Any = None,
    ) -> None:
        self.index, self.op, self.aval, self.inputs = index, op, aval, inputs
        self.step, self.value = step, value
        self.readers: list[Node] = []
        self.params: Mapping[str, Any] = step.equation.params if step else {}
        self.shape: Shape = getattr(aval, "shape", ())
        self.dtype: Any = getattr(aval, "dtype", None)
        self.size = math.prod(self.shape)
        self.regular = isinstance(self.size, int) and self.size > 0
        self.floating = self.dtype in _FLOATING
        self.rounds = op == CAST and self.floating and inputs[0].floating
        self.view = _view(self) if op in _MOVES and self.regular else None
        self.reshapes = self.view is not None and self.view == views.identity(self.size)
        self.number = _folded(self)

    def __lt__(self, other: "Node") -> bool:
        return self.index < other.index

    @property
    def concrete(self) -> bool:
        """Whether its elements are known. Those of a `Ref` can change."""
        array = self.op == "constant" and isinstance(self.aval, jax.core.ShapedArray)
        return array and not isinstance(self.value, jax.core.Tracer)

    @property
    def widens(self) -> bool:
        """Whether it is a cast that our functions make themselves as they read."""
        return (
            self.rounds
            and self.dtype in (self.inputs[0].dtype, np.float32)
            and self.inputs[0].dtype != np.float64
        )


def _view(node: Node) -> View | None:
    before = node.inputs[0]
    if node.op == "broadcast_in_dim":
        return views.broadcast(before.shape, node.shape, node.params["broadcast_dimensions"])
    if node.op == "transpose":
        return views.along(before.shape, node.params["permutation"])
    if node.op == "gather":
        keeps = node.params["slice_sizes"] == before.shape and node.inputs[1].number == 0
    else:
        keeps = node.op != "reshape" or not node.params["dimensions"]
    return views.identity(node.size) if keeps and node.size == before.size else None


def bare(node: Node) -> Node:
    """What a node is a reshape or a widening of."""
    while node.widens or node.reshapes:
        node = node.inputs[0]
    return node


def unrounded(node: Node, stop: Node | None = None) -> Node:
    """What a node is a reshape of, but for rounding. It goes no further back than `stop`."""
    while node is not stop and (node.rounds or node.reshapes):
        node = node.inputs[0]
    return node


def keeps_rows_whole(node: Node) -> bool:
    """Whether it is a sharding constraint that does not split the last axis among devices."""
    sharding = node.params["sharding"] if node.op == CONSTRAINT else None
    return isinstance(sharding, NamedSharding) and not is_split(sharding, len(node.shape) - 1)


def constant_multiple(node: Node) -> tuple[Node, float] | None:
    """The array and the number, finite and not 0, of which a node is the product."""
    arrays = [x for x in node.inputs if x.number is None]
    if node.op not in ("mul", "div", "neg") or not node.floating or len(arrays) != 1:
        return None
    factor = next((x.number for x in node.inputs if x.number is not None), -1)
    inverts = node.op == "div" and arrays[0] is node.inputs[1]
    if inverts or arrays[0].shape != node.shape or not 0 < abs(factor) < math.inf:
        return None
    return arrays[0], 1 / factor if node.op == "div" else factor


def viewed(node: Node) -> tuple[Node, View]:
    """What a node is a view or a widening of, and that view.

    It also looks behind the rounding of an input, since a parameter's cast would be a launch.
    """

    def step_of(node: Node) -> View | None:
        casts = node.widens or (
            node.rounds and node.inputs[0].op == "input" and node.dtype != np.float64
        )
        return views.identity(node.size) if casts else node.view

    view = views.identity(node.size)
    while (step := step_of(node)) is not None:
        try:
            view = views.composed(step, view)
        except views.NoViewError:
            break
        node = node.inputs[0]
    return node, view


def downstream(starts: Iterable[Node], passes: Callable[[Node], bool]) -> Iterator[Node]:
    """The readers of `starts` in the program's order, with those of each one that `passes`."""
    pending = sorted({reader for start in starts for reader in start.readers})
    seen = set(pending)
    while pending:
        yield (node := heapq.heappop(pending))
        for reader in node.readers if passes(node) else ():
            if reader not in seen:
                seen.add(reader)
                heapq.heappush(pending, reader)


def only_feeds(starts: Iterable[Node], ends: Collection[Node]) -> bool:
    """Whether every path from `starts` to a result goes through one of `ends`."""
    last = max(ends).index
    return all(node.index <= last for node in downstream(starts, lambda node: node not in ends))


class Graph:
    """The values of one jaxpr.

    Attributes:
      nodes: Those that are needed, in the program's order, and last one for the results.
      unopened: For a result of an opened `custom_jvp`, that of the call with its rule.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.unopened: dict[Node, Node] = {}
        self._all: list[Node] = []
        self._effect: tuple[Node, ...] = ()
        self._repeated: dict[Any, Sequence[Node]] = {}
        self.inputs = [self._add("input", v.aval) for v in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.outputs = self._open(jaxpr, self.inputs, (), source_info_util.new_name_stack())
        self.end = self._add("results", None, (*self._effect, *self.outputs))
        self.nodes = []
        for node in reversed(self._all):
            if node.readers or node is self.end:
                node.readers.reverse()
                self.nodes.append(node)
                for source in dict.fromkeys(
                    (*node.inputs, *(node.step.after if node.step else ()))
                ):
                    source.readers.append(node)
        self.nodes.reverse()

    def _add(
        self,
        op: str,
        aval: Any,
        inputs: tuple[Node, ...] = (),
        step: Step | None = None,
        value: Any = None,
    ) -> Node:
        self._all.append(node := Node(len(self._all), op, aval, inputs, step, value))
        return node

    def _open(
        self, closed: Any, inputs: Sequence[Node], around: tuple[JaxprEqn, ...], scopes: Any
    ) -> Sequence[Node]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        nodes |= {
            v: self._add("constant", v.aval, value=x)
            for v, x in zip(jaxpr.constvars, constants, strict=True)
        }

        def node_of(v: Any) -> Node:
            return (
                self._add("constant", v.aval, value=v.val) if isinstance(v, Literal) else nodes[v]
            )

        for equation in jaxpr.eqns:
            step, operands = Step(equation, around, scopes), tuple(map(node_of, equation.invars))
            function = private_jax.jax_function(equation)
            if private_jax.is_plain_jit(equation) and not is_ours(equation):
                inner = step.scopes.extend(f"jit({equation.params['name']})")
                results = self._open(equation.params["jaxpr"], operands, step.nested, inner)
            else:
                op = "relu" if function == "relu" else equation.primitive.name
                results = self._results(op, step, operands)
            if function in _SOFTMAXES:
                first, body = len(self._all), equation.params["call_jaxpr"]
                results = self._open(body, operands, step.nested, step.scopes)
                step.opened = self._all[first:]
                self.unopened.update(zip(results, step.results, strict=True))
            nodes.update(zip(equation.outvars, results, strict=False))
        return list(map(node_of, jaxpr.outvars))

    def _results(self, op: str, step: Step, inputs: tuple[Node, ...]) -> Sequence[Node]:
        equation = step.equation
        key = op in _REPEATED and (op, inputs, *equation.params.values())
        if key in self._repeated:
            return self._repeated[key]
        avals: list[Any] = [variable.aval for variable in equation.outvars] or [None]
        step.results = [self._add(op, aval, inputs, step) for aval in avals]
        if private_jax.has_effects(equation):
            step.after, self._effect = self._effect, (step.results[0],)
        if key:
            self._repeated[key] = step.results
        return step.results


def is_ours(equation: JaxprEqn) -> bool:
    """Whether it belongs to a call of this package's functions."""
    return Label.within(str(equation.source_info.name_stack)) is not None


def _is_real(node: Node) -> bool:
    return node.floating or (isinstance(node.dtype, np.dtype) and node.dtype.kind in "biu")


def _folded(node: Node) -> float | None:
    if node.op == "constant":
        return float(node.value) if node.shape == () and _is_real(node) and node.concrete else None
    if node.op not in _FOLDS or any(x.number is None for x in node.inputs) or not _is_real(node):
        return None
    with np.errstate(all="ignore"):
        number = _FOLDS[node.op](*(np.float64(x.number) for x in node.inputs))
        # Integers wrap and divide in ways of their own.
        rounded = np.asarray(number).astype(node.dtype)
        return float(rounded) if node.floating or rounded == number else None
