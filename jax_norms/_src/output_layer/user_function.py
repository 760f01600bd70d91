"""A user's scalar function, traced in the caller's program to run later on one device's shard.

A jaxpr belongs to the mesh that it was traced under, and `eval_jaxpr` refuses any other. So this
binds its primitives afresh. Custom derivative rules are Python code that would bring the old mesh
back, so they are traced beforehand too.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

from jax_norms._src.core.sharding import varying_alike

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
# Those that only call a jaxpr, with the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", *_CUSTOM), "call_jaxpr"),
}
_CONTROL_FLOW = ("scan", "while", "cond")
# Those that only say where a value lies.
_PLACEMENTS = ("pvary", "psum_invariant", "reshard", "sharding_constraint")

_Rules = Mapping[JaxprEqn, ClosedJaxpr]


@dataclasses.dataclass(frozen=True, eq=False)
class UserFunction:
    """It takes the constants of the user's jaxpr, then its arguments."""

    value: ClosedJaxpr
    rules: _Rules = dataclasses.field(repr=False)

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "UserFunction":
        """The same for the same jaxpr, or an eager call would compile each time."""

        def value(*inputs: jax.Array) -> list[jax.Array]:
            count = len(jaxpr.constvars)
            return jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])

        if jaxpr not in _KNOWN:
            traced = jax.make_jaxpr(value)(*_types([*jaxpr.constvars, *jaxpr.invars]))
            _KNOWN[jaxpr] = cls(traced, {e: _traced_rule(e) for e in _custom_calls(traced.jaxpr)})
        return _KNOWN[jaxpr]

    @functools.cached_property
    def reads(self) -> list[bool]:
        """Whether it depends on each input."""
        return partial_eval.dce_jaxpr(self.value.jaxpr, [True])[1]

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        """Each input needs only the right size, and may be of a wider dtype."""

        def fitted(x: jax.Array, wanted: Any) -> jax.Array:
            return (x if x.dtype == wanted.dtype else x.astype(wanted.dtype)).reshape(wanted.shape)

        (result,) = _evaluate(self.value, self.rules, *map(fitted, inputs, self.value.in_avals))
        return jnp.asarray(result)


_KNOWN: weakref.WeakKeyDictionary[Jaxpr, UserFunction] = weakref.WeakKeyDictionary()


def _types(variables: Sequence[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def _floating(arrays: Sequence[Any]) -> dict[int, Any]:
    return {i: x for i, x in enumerate(arrays) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)}


def _moving(equation: JaxprEqn, operands: Sequence[Any]) -> dict[int, Any]:
    """A custom rule has no say on the values that its function closes over."""
    return {i: x for i, x in _floating(operands).items() if i >= equation.params["num_consts"]}


def _with(arrays: Sequence[Any], replacements: Mapping[int, Any]) -> list[Any]:
    return [replacements.get(index, array) for index, array in enumerate(arrays)]


def _custom_calls(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in _CUSTOM:
            yield equation
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from _custom_calls(inner)


def _traced_rule(equation: JaxprEqn) -> ClosedJaxpr:
    """Takes the operands and the floating tangents or cotangents, and gives the others."""
    variables = [v for v in equation.invars if not isinstance(v, Literal)]
    label = equation.params["call_jaxpr"].jaxpr.debug_info.with_unknown_names()
    alone = Jaxpr(
        (), list(dict.fromkeys(variables)), equation.outvars, [equation], debug_info=label
    )
    pushes = equation.primitive.name == "custom_jvp_call"

    def rule(operands: Sequence[jax.Array], given: dict[int, jax.Array]) -> Any:
        def call(moving: dict[int, jax.Array]) -> dict[int, jax.Array]:
            pairs = zip(equation.invars, _with(operands, moving), strict=True)
            known = {id(variable): x for variable, x in pairs}
            return _floating(jax.core.eval_jaxpr(alone, (), *(known[id(v)] for v in alone.invars)))

        if pushes:
            return jax.jvp(call, (_moving(equation, operands),), (given,))[1]
        return jax.vjp(call, _moving(equation, operands))[1](given)

    operands = _types(equation.invars)
    given = _moving(equation, operands) if pushes else _floating(_types(equation.outvars))
    return jax.make_jaxpr(rule)(operands, given)


def _evaluate(closed: Any, rules: _Rules, *inputs: Any) -> list[Any]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(variable: Any) -> Any:
        if not isinstance(variable, Literal):
            return values[variable]
        typed: Any = variable.aval
        return np.asarray(variable.val, typed.dtype)  # Even the value may name the old mesh.

    for equation in jaxpr.eqns:
        operands = _alike(list(map(read, equation.invars)))
        values.update(zip(equation.outvars, _apply(equation, rules, operands), strict=True))
    return list(map(read, jaxpr.outvars))


def _alike(arrays: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """Inside `shard_map`, they come to vary along all axes that any of them or the `others` do."""
    return list(varying_alike(dict(enumerate((*arrays, *others)))).values())[: len(arrays)]


def _apply(equation: JaxprEqn, rules: _Rules, operands: Sequence[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, dict(equation.params)
    if equation in rules:
        return _with_rule(equation, rules[equation], operands)
    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], rules, *operands)
    if name in _PLACEMENTS:
        return operands

    def traced_again(closed: ClosedJaxpr) -> ClosedJaxpr:
        like = jax.typeof(operands[0])
        whole = like.sharding.update(spec=PartitionSpec())
        types = (
            like.update(shape=t.shape, dtype=t.dtype, weak_type=t.weak_type, sharding=whole)
            for t in closed.in_avals
        )
        return jax.make_jaxpr(lambda *x: _alike(_evaluate(closed, rules, *x), x))(*types)

    for key, value in equation.params.items():
        if key.endswith("sharding"):
            params[key] = None
        elif name in _CONTROL_FLOW and operands and key.endswith(("jaxpr", "branches")):
            params[key] = jax.tree.map(traced_again, value)
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def _with_rule(equation: JaxprEqn, rule: ClosedJaxpr, operands: Sequence[Any]) -> Sequence[Any]:
    moving = list(_moving(equation, operands))

    def value(*operands: Any) -> list[Any]:
        return _alike(_evaluate(equation.params["call_jaxpr"], {}, *operands), operands)

    def through_rule(operands: Sequence[Any], given: Any, places: Iterable[int]) -> dict[int, Any]:
        found = _alike(_evaluate(rule, {}, *operands, *given), operands)
        return dict(zip(places, found, strict=True))

    def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        results: Any = function(*operands)
        found = through_rule(operands, [tangents[i] for i in moving], _floating(results))
        return results, _with(list(map(jax.custom_derivatives.zero_from_primal, results)), found)

    def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = [cotangents[i] for i in _floating(_types(equation.outvars))]
        return tuple(_with([None] * len(operands), through_rule(operands, given, moving)))

    function: Any
    if equation.primitive.name == "custom_jvp_call":
        function = jax.custom_jvp(value)
        function.defjvp(jvp)
    else:
        function = jax.custom_vjp(value)
        function.defvjp(lambda *operands: (function(*operands), operands), backward)
    return function(*operands)
