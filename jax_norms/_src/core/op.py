"""Joins a forward and a backward kernel into a differentiable function.

Kernels are joined by name: `d_y` is the cotangent of `y`, and a backward operand that shares its
name with a forward operand or result is saved for it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_norms._src.core import primitive, private_jax, sharding
from jax_norms._src.core.alignment import align
from jax_norms._src.core.frame import Dims, Frame
from jax_norms._src.core.kernel import Arrays, Implementation, Kernel, keeping_float64
from jax_norms._src.core.markers import reverse_mode_only


def present(arrays: Mapping[str, jax.Array | None]) -> Arrays:
    return {name: array for name, array in arrays.items() if array is not None}


def pull_back(function: Callable[..., jax.Array], cotangent: jax.Array, **primals: Any) -> Arrays:
    """The gradients of `function(**primals)`, named `d_<primal>`, for a backward reference."""
    (gradients,) = jax.vjp(lambda arrays: function(**arrays), present(primals))[1](cotangent)
    return {f"d_{name}": gradient for name, gradient in gradients.items()}


def nan_where(condition: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """1, or NaN where `condition` holds. A NaN constant would set off `jax_debug_nans` anyway."""
    return jnp.sqrt(1 - 2 * condition.astype(dtype))


def with_rules(
    function: Callable[[Any], Any],
    forward: Callable[[Any], Any],
    backward: Callable[[Any, Any], Any],
    argument: Any,
    symbolic_zeros: bool = False,
) -> Any:
    """`function(argument)`, as a `custom_vjp` with these rules."""
    types = [jax.typeof(array) for array in jax.tree.leaves(argument)]

    def in_context(rule: Callable[..., Any], *arguments: Any) -> Any:
        with keeping_float64(types):
            return rule(*arguments)

    forward, backward = (functools.partial(in_context, rule) for rule in (forward, backward))
    with private_jax.working_custom_vjp():
        op = jax.custom_vjp(function)
        op.defvjp(forward, backward, symbolic_zeros=symbolic_zeros)
        return op(jax.tree.map(reverse_mode_only, argument))


def _split(primals: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
    """The values that a forward rule got, and a mark for each that `_perturbed` reads.

    Residuals must have the same pytree structure and mapped axes whichever arguments are perturbed:
    for a `custom_vjp` under `jit`, JAX gives every backward rule those that it traced last. Shapes
    stay with their own call, so a mark is an empty array that says it by its shape.
    """
    values, marks = {}, {}
    for name, primal in primals.items():
        # The next `custom_vjp` may pass bare arrays, and may call integers perturbed.
        said = isinstance(primal, CustomVJPPrimal)
        values[name], perturbed = (primal.value, primal.perturbed) if said else (primal, True)
        perturbed = perturbed and jnp.issubdtype(values[name].dtype, jnp.floating)
        marks[name] = jnp.zeros((int(perturbed), 0), bool)
    return values, marks


def _perturbed(marks: Arrays) -> list[str]:
    return [name for name, mark in marks.items() if len(mark)]


def _dense(cotangent: Any) -> jax.Array:
    if isinstance(cotangent, SymbolicZero):
        return jax.interpreters.ad.zeros_like_aval(cotangent.aval)
    return cotangent


def _scaled(gradient: jax.Array, scale: jax.Array, keeps_zeros: bool) -> jax.Array:
    product = (gradient.astype(scale.dtype) * scale).astype(gradient.dtype)
    if not keeps_zeros:
        return product
    # Asking about the scale too lets XLA fold this away, and keeps second derivatives at a zero.
    return jnp.where((gradient == 0) & ~jnp.isfinite(scale), 0, product)


@dataclasses.dataclass(frozen=True)
class Op:
    """A function with a kernel for each direction.

    Attributes:
      outputs: The differentiable results of `forward`. All but the first may be absent.
      saved_as: Results that the backward kernel takes under another name, when they exist.
      plain_whole: Roles that even the reference needs whole, or JAX refuses to type it.
      bind: What applies the two kernels: `composite.bind` if they are composites.
    """

    forward: Kernel
    backward: Kernel
    outputs: tuple[str, ...]
    saved_as: Mapping[str, str] = dataclasses.field(default_factory=dict)
    plain_whole: Dims = ()
    bind: Callable[..., Arrays] = primitive.bind

    def __call__(
        self,
        frame: Frame,
        options: Hashable,
        implementation: Implementation,
        **operands: jax.Array | None,
    ) -> Arrays:
        if implementation == "xla":
            aligned = align(self.forward, frame, self.plain_whole, present(operands), plain=True)
            results = self.forward.reference(aligned.frame, options, **aligned.operands)
            return aligned.restore(self._outputs(results))

        aligned = align(self.forward, frame, self.forward.whole, present(operands))
        frame = aligned.frame  # The rules outlive this trace, so they must not hold its operands.

        def run(kernel: Kernel, arrays: Arrays, wanted: Iterable[str]) -> Arrays:
            return self.bind(kernel, frame, options, implementation, arrays, wanted)

        def primal(arrays: Arrays) -> Arrays:
            return run(self.forward, arrays, self.outputs)

        def forward(primals: Mapping[str, Any]) -> tuple[Arrays, Any]:
            arrays, marks = _split(primals)
            results = run(self.forward, arrays, [*self.outputs, *self.backward.operands])
            renamed = {new: results[old] for old, new in self.saved_as.items() if old in results}
            known = arrays | results | renamed
            saved = {name: known[name] for name in self.backward.operands if name in known}
            return self._outputs(results), (saved, marks)

        def backward(residuals: Any, cotangents: Arrays) -> tuple[dict[str, jax.Array | None]]:
            saved, marks = residuals
            given = {
                f"d_{name}": _dense(cotangent)
                for name, cotangent in cotangents.items()
                if name == self.outputs[0] or not isinstance(cotangent, SymbolicZero)
            }
            wanted = {name: f"d_{name}" for name in _perturbed(marks)}
            gradients = run(self.backward, saved | given, wanted.values())
            return (dict.fromkeys(marks) | {name: gradients[d] for name, d in wanted.items()},)

        outputs = with_rules(primal, forward, backward, aligned.operands, symbolic_zeros=True)
        return aligned.restore(outputs)

    def total(
        self,
        frame: Frame,
        options: Hashable,
        implementation: Implementation,
        factor: jax.Array,
        *,
        keeps_zeros: bool,
        **operands: jax.Array | None,
    ) -> jax.Array:
        """`sum(factor * loss)`, for a forward kernel that takes `d_loss` and writes gradients.

        A scalar's gradient is known up to one number, so the forward pass can write it while it
        has the data. XLA removes the product with that number when it is the constant 1. With
        `keeps_zeros`, for excluded rows, a zero stays zero even if that number is not finite.
        """
        main = present(operands)[self.forward.main]
        # A float16 gradient would underflow before a loss scale could multiply it.
        narrow = any(array.dtype == jnp.float16 for array in present(operands).values())
        if implementation == "xla" or narrow or main.size == 0:
            return jnp.sum(factor * self(frame, options, implementation, **operands)["loss"])

        factor = jax.lax.broadcast_to_rank(factor, main.ndim)
        d_loss = sharding.broadcast_like(factor, main, frame, self.forward.operands["d_loss"])
        operands["d_loss"] = d_loss
        aligned = align(self.forward, frame, self.forward.whole, present(operands))
        frame = aligned.frame

        def run(arrays: Arrays, gradients: Iterable[str]) -> tuple[jax.Array, Arrays]:
            wanted = ["loss", *(f"d_{name}" for name in gradients)]
            given = {n: x for n, x in arrays.items() if n != "d_loss" or len(wanted) > 1}
            results = self.bind(self.forward, frame, options, implementation, given, wanted)
            return jnp.sum(arrays["d_loss"] * results["loss"]), results

        def primal(arrays: Arrays) -> jax.Array:
            return run(arrays, [])[0]

        def forward(primals: Mapping[str, Any]) -> tuple[jax.Array, Any]:
            arrays, marks = _split(primals)
            total, results = run(arrays, _perturbed(marks))
            results["d_d_loss"] = results["loss"]
            # The loss stands in for a gradient that nobody needs, since `vmap` maps both alike.
            saved = dict.fromkeys(marks, results["loss"])
            saved |= {name: results[f"d_{name}"] for name in _perturbed(marks)}
            return total, (saved, marks)

        def backward(residuals: Any, cotangent: Any) -> tuple[dict[str, jax.Array | None]]:
            saved, marks = residuals
            scale = _dense(cotangent)
            scaled = {name: _scaled(saved[name], scale, keeps_zeros) for name in _perturbed(marks)}
            return (dict.fromkeys(marks) | scaled,)

        return with_rules(primal, forward, backward, aligned.operands, symbolic_zeros=True)

    def _outputs(self, results: Arrays) -> Arrays:
        return {name: results[name] for name in self.outputs if name in results}
