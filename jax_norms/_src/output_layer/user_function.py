"""A user's scalar function, traced in the caller's program to run later on one device's shard.

A jaxpr belongs to the mesh that it was traced under, and `eval_jaxpr` refuses any other. So this
binds its primitives afresh. Custom derivative rules would bring the old mesh back, so they are
applied beforehand, by tracing the gradient too.
"""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from jax_norms._src.core.alignment import varying_alike
from jax_norms._src.losses.softmax import only_where

# Those that only call a jaxpr, with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# Those that only say where a value lies.
_PLACEMENTS = ("pvary", "psum_invariant", "reshard", "sharding_constraint")


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """Both jaxprs take the constants of the user's, then its arguments."""

    value: Any
    slopes: Any  # One for each floating input.

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "UserFunction":
        """The same for the same jaxpr, or an eager call would compile each time."""
        if jaxpr not in _KNOWN:
            _KNOWN[jaxpr] = cls._traced(jaxpr)
        return _KNOWN[jaxpr]

    @classmethod
    def _traced(cls, jaxpr: Jaxpr) -> "UserFunction":
        def value(*inputs: jax.Array) -> jax.Array:
            count = len(jaxpr.constvars)
            return jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])[0]

        types = [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)]
        slopes = jax.grad(value, _floating(types))
        return cls(*(jax.make_jaxpr(function)(*types) for function in (value, slopes)))

    @functools.cached_property
    def reads(self) -> list[bool]:
        """Whether it depends on each input."""
        return partial_eval.dce_jaxpr(self.value.jaxpr, [True])[1]

    def __call__(self, counts: jax.Array | None, *inputs: jax.Array) -> jax.Array:
        """Unless it `counts`, the value and all slopes are 0. Inputs need only the right size."""
        # A custom rule would keep alive whatever computes an input that it never reads.
        read = [x if r else jnp.zeros_like(x) for x, r in zip(inputs, self.reads, strict=True)]
        pairs = zip(read, self.value.in_avals, strict=True)
        return _run(self, counts, *(x.reshape(wanted.shape) for x, wanted in pairs))


_KNOWN: weakref.WeakKeyDictionary[Jaxpr, UserFunction] = weakref.WeakKeyDictionary()


def _floating(arrays: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.floating)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(function: UserFunction, counts: jax.Array | None, *inputs: jax.Array) -> jax.Array:
    return only_where(counts, jnp.asarray(_evaluate(function.value, *inputs)[0]))


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _jvp(function: UserFunction, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (counts, *inputs), value = primals, _run(function, *primals)
    change = jnp.zeros_like(value)
    for index in _floating(inputs):  # In a second derivative, a zero may meet an infinite slope.
        inputs[index] = only_where(counts, inputs[index], jax.lax.stop_gradient(inputs[index]))
    for index, slope in zip(_floating(inputs), _evaluate(function.slopes, *inputs), strict=True):
        if not isinstance(tangent := tangents[1 + index], SymbolicZero):
            change += jnp.sum(only_where(counts, slope) * tangent).astype(value.dtype)
    return value, change


def _evaluate(closed: Any, *inputs: Any) -> list[Any]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        operands = varying_alike(dict(enumerate(read(equation.invars))))
        values.update(zip(equation.outvars, _apply(equation, *operands.values()), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, *operands: Any) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return _evaluate(params[_CALLS[primitive.name]], *operands)
    if primitive.name in _PLACEMENTS:
        return operands
    if primitive.name == "cond":  # Mapped over tokens, it would run every branch anyway.
        outcomes = [_evaluate(branch, *operands[1:]) for branch in params["branches"]]
        return [jax.lax.select_n(operands[0], *cases) for cases in zip(*outcomes, strict=True)]
    unplaced = {name: None if name.endswith("sharding") else x for name, x in params.items()}
    results = primitive.bind(*operands, **unplaced)
    return results if primitive.multiple_results else [results]
