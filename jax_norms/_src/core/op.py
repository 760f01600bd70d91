"""Joins a forward and a backward kernel into a differentiable function.

Arrays are matched by name. `d_y` is the cotangent of `y`, and a backward operand that has the name
of a forward operand or result is saved for the backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_norms._src.core import composite, primitive, private_jax, sharding
from jax_norms._src.core.alignment import align
from jax_norms._src.core.frame import ROWS, Dims, Frame
from jax_norms._src.core.kernel import Arrays, Call, Implementation, Kernel, keeping_float64
from jax_norms._src.core.markers import reverse_mode_only


def bind(
    kernel: Kernel,
    frame: Frame,
    options: Hashable,
    implementation: Implementation,
    operands: Mapping[str, jax.Array],
    wanted: Iterable[str],
) -> Arrays:
    """Applies a kernel or a composite, and returns those of the `wanted` results that it has."""
    wanted = tuple(wanted)
    unread = kernel.unread(options, wanted)
    given = {n: operands[n] for n in kernel.operands if n in operands and n not in unread}
    call, arrays = Call(kernel, frame, options, tuple(given), (), implementation), [*given.values()]
    possible = call.possible_results(arrays)
    names = tuple(name for name in kernel.results if name in wanted and name in possible)
    apply = composite.bind_call if isinstance(kernel, composite.Composite) else primitive.bind_call
    return dict(zip(names, apply(dataclasses.replace(call, wanted=names), arrays), strict=True))


def present(arrays: Mapping[str, jax.Array | None]) -> Arrays:
    """Returns the entries that are not None."""
    return {name: array for name, array in arrays.items() if array is not None}


def pull_back(function: Callable[..., Any], cotangent: Any, **primals: Any) -> Arrays:
    """Returns the gradients of `function(**primals)` for `cotangent`, each named `d_<primal>`."""
    (gradients,) = jax.vjp(lambda arrays: function(**arrays), present(primals))[1](cotangent)
    return {f"d_{name}": gradient for name, gradient in gradients.items()}


def nan_where(condition: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Returns NaN where `condition` holds, and 1 elsewhere.

    The NaN is computed, because a NaN constant would trigger `jax_debug_nans` even if unused.
    """
    return jnp.sqrt(1 - 2 * condition.astype(dtype))


def with_rules(
    function: Callable[[Any], Any],
    forward: Callable[[Any], Any],
    backward: Callable[[Any, Any], Any],
    argument: Any,
    symbolic_zeros: bool = False,
) -> Any:
    """Returns `function(argument)`, as a `custom_vjp` with the rules `forward` and `backward`.

    `argument` is a pytree of arrays. The rules keep float64 even if JAX runs them after the
    caller's `enable_x64` block has ended, and forward mode raises an error that names a remedy.
    """
    types = [jax.typeof(array) for array in jax.tree.leaves(argument)]

    def in_context(rule: Callable[..., Any], *arguments: Any) -> Any:
        with keeping_float64(types):
            return rule(*arguments)

    forward, backward = (functools.partial(in_context, rule) for rule in (forward, backward))
    with private_jax.working_custom_vjp():
        op = jax.custom_vjp(function)
        op.defvjp(forward, backward, symbolic_zeros=symbolic_zeros)
        return op(reverse_mode_only(argument))


def weighted_total(outputs: Arrays, factor: jax.Array, in_terms: bool) -> Arrays:
    """Returns the outputs with `total = sum(factor * loss)` in place of `loss`.

    With `in_terms`, `total` holds the terms of that sum. The other outputs lose their gradient.
    """
    others = {name: x for name, x in outputs.items() if name != "loss"}
    terms = factor * outputs["loss"]
    return {"total": terms if in_terms else jnp.sum(terms), **jax.lax.stop_gradient(others)}


def _values_and_marks(primals: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
    """Returns the arrays that a forward rule was given, and marks that say which need a gradient.

    Residuals must have the same pytree structure and mapped axes whichever arguments are perturbed,
    because under `jit` JAX gives every backward rule the structure that it traced last. Shapes do
    stay with their own call, so a mark is an empty array of length 1 if perturbed and 0 if not.
    """
    values, marks = {}, {}
    for name, primal in primals.items():
        # Under `jax_custom_vjp3` a primal may be a plain array, and an integer may be perturbed.
        wrapped = isinstance(primal, CustomVJPPrimal)
        values[name], perturbed = (primal.value, primal.perturbed) if wrapped else (primal, True)
        perturbed = perturbed and jnp.issubdtype(values[name].dtype, jnp.floating)
        marks[name] = jnp.zeros((int(perturbed), 0), bool)
    return values, marks


def _perturbed(marks: Arrays) -> list[str]:
    """Returns the names of the arguments that need a gradient."""
    return [name for name, mark in marks.items() if len(mark)]


def _dense(cotangent: Any) -> jax.Array:
    """Returns the cotangent as an array, even if it is a symbolic zero."""
    if isinstance(cotangent, SymbolicZero):
        return jax.interpreters.ad.zeros_like_aval(cotangent.aval)
    return cotangent


def _summed_like(gradient: jax.Array, table: jax.Array) -> jax.Array:
    """Sums a gradient for each row over the axes along which `table` was broadcast."""
    shared = [axis for axis, size in enumerate(table.shape) if size != gradient.shape[axis]]
    return gradient.sum(shared, keepdims=True)


def _scaled(gradient: jax.Array, scale: jax.Array, keeps_zeros: bool) -> jax.Array:
    """Returns `gradient * scale`, where a `scale` of 0 gives 0 even if the gradient overflowed.

    With `keeps_zeros`, a gradient of 0 likewise stays 0 if `scale` is not finite.
    """
    product = (gradient.astype(scale.dtype) * scale).astype(gradient.dtype)
    # Testing both factors lets XLA drop this for a constant, and keeps a zero's own derivative.
    is_zero = (scale == 0) & ~jnp.isfinite(gradient)
    if keeps_zeros:
        is_zero |= (gradient == 0) & ~jnp.isfinite(scale)
    return jnp.where(is_zero, 0, product)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scaled_if_alike(
    recompute: Callable[..., Arrays], keeps_zeros: bool, sums: Arrays, arrays: Arrays, scale: Any
) -> Arrays:
    """Returns the parameters' gradients when each row's term has its own cotangent in `scale`.

    `sums` are those gradients for cotangents of 1. If all cotangents are equal, scaling `sums` is
    enough. Otherwise, and for higher derivatives, the result is `recompute(arrays, scale)`.
    """
    highest = jnp.max(scale)
    return jax.lax.cond(
        jnp.all(scale == highest),
        lambda: {name: _scaled(x, highest, keeps_zeros) for name, x in sums.items()},
        lambda: recompute(arrays, scale),
    )


@_scaled_if_alike.defjvp
def _(recompute: Callable[..., Arrays], keeps_zeros: bool, primals: Any, tangents: Any) -> Any:
    with keeping_float64(jax.tree.leaves(primals)):
        return jax.jvp(recompute, primals[1:], tangents[1:])


@dataclasses.dataclass(frozen=True)
class Op:
    """A differentiable function, made of a kernel for each direction.

    Attributes:
      forward: The kernel that computes the outputs, and whatever the backward kernel reads.
      backward: The kernel that computes `d_<operand>` from the cotangents `d_<output>`.
      outputs: The results of `forward` that the caller gets. All but the first may be absent.
      saved_as: Maps a forward operand or result to the name that the backward kernel has for it.
      without_first: Takes the place of `backward`, and leaves out gradients of 0, if only the
        second output has a cotangent. Zeros for the first would turn its NaN into NaN gradients.
      plain_whole: Roles whose axes must be unsharded even for the reference, or JAX refuses it.
    """

    forward: Kernel
    backward: Kernel
    outputs: tuple[str, ...]
    saved_as: Mapping[str, str] = dataclasses.field(default_factory=dict)
    without_first: Callable[..., Arrays] | None = None
    plain_whole: Dims = ()

    def __call__(
        self,
        frame: Frame,
        options: Hashable,
        implementation: Implementation,
        **operands: jax.Array | None,
    ) -> Arrays:
        """Returns the op's outputs by name. An operand that is None is absent."""
        if implementation == "xla":
            aligned = align(self.forward, frame, self.plain_whole, present(operands), plain=True)
            results = self.forward.reference(aligned.frame, options, **aligned.operands)
            return aligned.restore(self._outputs(results))

        aligned = align(self.forward, frame, self.forward.whole, present(operands))
        frame = aligned.frame  # The rules outlive this trace, so they must not hold its operands.

        def run(kernel: Kernel, arrays: Arrays, wanted: Iterable[str]) -> Arrays:
            return bind(kernel, frame, options, implementation, arrays, wanted)

        def primal(arrays: Arrays) -> Arrays:
            return run(self.forward, arrays, self.outputs)

        def forward(primals: Mapping[str, Any]) -> tuple[Arrays, Any]:
            arrays, marks = _values_and_marks(primals)
            results = run(self.forward, arrays, [*self.outputs, *self.backward.operands])
            known = arrays | results
            known |= {new: known[old] for old, new in self.saved_as.items() if old in known}
            unread = self.backward.unread(options, self.backward.results)
            saved = {n: known[n] for n in self.backward.operands if n in known and n not in unread}
            return self._outputs(results), (saved, marks)

        def backward(residuals: Any, cotangents: Arrays) -> tuple[dict[str, jax.Array | None]]:
            saved, marks = residuals
            given = {
                f"d_{name}": _dense(cotangent)
                for name, cotangent in cotangents.items()
                if name == self.outputs[0] or not isinstance(cotangent, SymbolicZero)
            }
            wanted = {name: f"d_{name}" for name in _perturbed(marks)}
            has_first = not isinstance(cotangents[self.outputs[0]], SymbolicZero)
            if self.without_first and not has_first and len(given) > 1:
                found = self.without_first(frame, options, **saved | given)
                return (dict.fromkeys(marks) | {name: found.get(d) for name, d in wanted.items()},)
            gradients = run(self.backward, saved | given, wanted.values())
            for name in (name for name in self.backward.tables if name in wanted):
                gradients[wanted[name]] = _summed_like(gradients[wanted[name]], saved[name])
            return (dict.fromkeys(marks) | {name: gradients[d] for name, d in wanted.items()},)

        outputs = with_rules(primal, forward, backward, aligned.operands, symbolic_zeros=True)
        return aligned.restore(outputs)

    def total(
        self,
        frame: Frame,
        options: Hashable,
        implementation: Implementation,
        factor: jax.Array,
        operands: Arrays,
        *,
        keeps_zeros: bool,
        in_terms: bool = False,
    ) -> Arrays:
        """Returns the op's outputs, with `total = sum(factor * loss)` in place of `loss`.

        The gradient of a scalar is known up to its cotangent, so the forward kernel writes it while
        it has the data, and the backward pass only multiplies. XLA removes that multiplication when
        the cotangent is the constant 1. The forward kernel must take `d_loss` and give gradients.
        If it skips rows whose `d_loss` is 0, it must also give `weighted_loss = d_loss * loss`.

        Outputs other than `total` have no gradient.

        Args:
          factor: What each row's loss is multiplied by. It broadcasts to the loss.
          keeps_zeros: Whether a gradient of 0, as in an excluded row, must stay 0 even under a
            cotangent that is not finite.
          in_terms: Whether `total` holds each row's term, for the caller to sum. If the terms then
            get different cotangents, the backward kernel computes the parameters' gradients again.
        """
        main = operands[self.forward.main]
        # A float16 gradient would underflow before a loss scale could multiply it.
        narrow = any(array.dtype == jnp.float16 for array in operands.values())
        if implementation == "xla" or narrow or main.size == 0:
            outputs = self(frame, options, implementation, **operands)
            return weighted_total(outputs, factor, in_terms)

        factor = jax.lax.broadcast_to_rank(factor, main.ndim)
        d_loss = sharding.broadcast_like(factor, main, frame, self.forward.operands["d_loss"])
        aligned = align(self.forward, frame, self.forward.whole, operands | {"d_loss": d_loss})
        frame = aligned.frame

        weighs = "weighted_loss" in self.forward.results

        def run(arrays: Arrays, gradients: Sequence[str]) -> tuple[Arrays, Arrays]:
            wanted = [*self.outputs, "weighted_loss", *(f"d_{name}" for name in gradients)]
            given = {n: x for n, x in arrays.items() if n != "d_loss" or gradients or weighs}
            results = bind(self.forward, frame, options, implementation, given, wanted)
            terms = results["weighted_loss"] if weighs else arrays["d_loss"] * results["loss"]
            others = {name: results[name] for name in self.outputs[1:]}
            return {"total": terms if in_terms else jnp.sum(terms), **others}, results

        def primal(arrays: Arrays) -> Arrays:
            return run(arrays, [])[0]

        def forward(primals: Mapping[str, Any]) -> tuple[Arrays, Any]:
            arrays, marks = _values_and_marks(primals)
            outputs, results = run(arrays, _perturbed(marks))
            results["d_d_loss"] = results["loss"]
            # The total fills the place of an unneeded gradient, since `vmap` maps both alike.
            saved = dict.fromkeys(marks, outputs["total"])
            saved |= {name: results[f"d_{name}"] for name in _perturbed(marks)}
            return outputs, (saved, marks, arrays if in_terms else {})

        def gradients_for(names: Sequence[str], arrays: Arrays, scale: jax.Array) -> Arrays:
            given = arrays | {"d_loss": _scaled(arrays["d_loss"], scale, keeps_zeros=False)}
            wanted = [f"d_{name}" for name in names]
            results = bind(self.backward, frame, options, implementation, given, wanted)
            return {name: results[f"d_{name}"] for name in names}

        def backward(residuals: Any, cotangents: Any) -> tuple[dict[str, jax.Array | None]]:
            saved, marks, arrays = residuals
            scale = _dense(cotangents["total"])
            known = {name: saved[name] for name in _perturbed(marks)}
            names = [n for n in known if in_terms and ROWS not in self.forward.operands[n]]
            sums = {name: known.pop(name) for name in names}
            scaled = {name: _scaled(x, scale, keeps_zeros) for name, x in known.items()}
            if sums:
                recompute = functools.partial(gradients_for, names)
                scaled |= _scaled_if_alike(recompute, keeps_zeros, sums, arrays, scale)
            return (dict.fromkeys(marks) | scaled,)

        outputs = with_rules(primal, forward, backward, aligned.operands, symbolic_zeros=True)
        total = {"total": outputs.pop("total")}
        others = aligned.restore(jax.lax.stop_gradient(outputs))
        return others | (aligned.restore(total) if in_terms else total)

    def _outputs(self, results: Arrays) -> Arrays:
        return {name: results[name] for name in self.outputs if name in results}
