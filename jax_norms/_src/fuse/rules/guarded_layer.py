"""Computes the statistics of an output layer whose logits pass through a guard.

The kernels know no guard. But no logit exceeds the norm of its hidden state times that of its
column of the kernel, and that bound is NaN or infinite if any entry is. So the kernels take the
tokens whose bound is well below the guard's limit. The others, if there are any, take a slower call
that applies the guard to a chunk of stored logits at a time, and keeps nothing but its arguments.

The slower call stands in a branch. The GPU can take that branch by itself only if it holds no loop.
Otherwise the host waits for the condition, and the GPU stands idle while the host then launches the
model's backward pass. So the chunks are unrolled, unless the user prefers to save memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import Arguments, compute_dtype
from jax_norms._src.core.frame import Frame
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.core.markers import reverse_mode_only
from jax_norms._src.core.sharding import varying_alike
from jax_norms._src.core.uses import use
from jax_norms._src.fuse.patterns.losses.guards import Guard
from jax_norms._src.fuse.patterns.losses.logits_source import LogitsSource
from jax_norms._src.fuse.rule import Preference
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.softmax import checked_softmax, columns, intersect_masks
from jax_norms._src.losses.token_statistics import TokenStatistics, checked_tokens
from jax_norms._src.losses.token_sums import TokenOptions
from jax_norms._src.output_layer import statistics
from jax_norms._src.output_layer.arguments import FoundKernel, checked_layer, checked_linear
from jax_norms._src.output_layer.head import STUDENT
from jax_norms._src.output_layer.op import OutputLayer

# XLA reserves the slower call's memory even if it never runs, so a loop's chunks are small.
_FEWEST_CHUNKS, _MOST_LOGITS_IN_CHUNK = 8, 2**26
_UNDERFLOW = 746


def guarded_statistics(
    unguarded: Callable[..., TokenStatistics],
    source: LogitsSource,
    prefer: Preference,
    **keywords: Any,
) -> TokenStatistics:
    """Returns what `unguarded(**keywords)` would, if it applied the source's guard to its logits.

    `unguarded` takes the keywords of `linear_token_statistics`.
    """
    found: FoundKernel = keywords["kernel"]
    layer: Arrays = {name: keywords[name] for name in ("hidden", "bias") if name in keywords}
    layer["kernel"] = found.kernel
    assert source.guard is not None
    classes, mask = source.guard.classes or source.classes, keywords["mask"]
    is_safe = _cannot_fire(source, layer, classes)
    if source.guard.classes:
        # The padding's exponentials must be 0, even in float64 and after the temperature.
        gap = source.guard.limit / 2 / (keywords["temperature"] * source.gain)
        is_safe &= gap > _UNDERFLOW
        is_safe &= True if keywords["labels"] is None else keywords["labels"] < classes
    usual = unguarded(**keywords | {"mask": intersect_masks(mask, is_safe), "num_classes": classes})

    # A transposed table is passed as it is stored, so that no branch makes XLA copy it.
    stored = layer | {"kernel": found.kernel.T} if found.is_transposed else layer
    arrays = {*layer, "labels", "mask"}
    options = {name: x for name, x in keywords.items() if name not in arrays}

    def slower(stored: Arrays, labels: jax.Array | None, mask: jax.Array) -> TokenStatistics:
        matrix = stored["kernel"].T if found.is_transposed else stored["kernel"]
        own: dict[str, Any] = stored | {"kernel": dataclasses.replace(found, kernel=matrix)}
        return _with_guard(source, prefer, labels, mask, **own, **options)

    # In a `shard_map`, a gradient's sum over devices must stand outside the branch that some skip.
    stored = varying_alike(stored | {"mask": intersect_masks(mask, ~is_safe)})
    unsafe = stored.pop("mask")
    if_any = _if_any if keywords["implementation"] == "xla" else _if_any_keeping_arguments
    rare = if_any(slower, stored, keywords["labels"], unsafe)
    return jax.tree.map(functools.partial(jnp.where, is_safe), usual, rare)


def _cannot_fire(source: LogitsSource, layer: Arrays, classes: int) -> jax.Array:
    """Returns for each token whether its logits are all sure to pass the guard unchanged."""
    assert source.guard is not None
    dtype = compute_dtype(layer["hidden"].dtype)
    wide = {name: jax.lax.stop_gradient(x).astype(dtype) for name, x in layer.items()}
    is_class = jnp.arange(layer["kernel"].shape[1]) < classes
    peak = functools.partial(jnp.max, initial=0, where=is_class)
    squares = jnp.square(wide["hidden"]).sum(-1) * peak(jnp.square(wide["kernel"]).sum(0))
    bound = jnp.sqrt(squares) + (peak(jnp.abs(wide["bias"])) if "bias" in wide else 0)
    largest = float(jnp.finfo(layer["hidden"].dtype).max)  # An overflow makes the guard fire too.
    # A quarter leaves room for rounding.
    return bound < min(source.guard.limit / source.gain, largest) / 4


@jax.custom_batching.custom_vmap
def _any_in_any_example(mask: jax.Array) -> jax.Array:
    """Returns `mask.any()`, also over the examples of a `vmap`, which would run both branches."""
    return mask.any()


_any_in_any_example.def_vmap(lambda size, is_mapped, mask: (_any_in_any_example(mask), False))


def _only_if_any(mask: jax.Array, function: Callable[[], Any]) -> Any:
    """Returns `function()`, or zeros without running it if the mask selects no token."""
    once = jax.jit(function)  # Both uses below share its trace.
    zeros = jax.interpreters.ad.zeros_like_aval
    traced, results = jax.make_jaxpr(once, return_shape=True)()
    types = jax.tree.unflatten(jax.tree.structure(results), traced.out_avals)
    return jax.lax.cond(_any_in_any_example(mask), once, lambda: jax.tree.map(zeros, types))


def _if_any(function: Callable[..., Any], layer: Arrays, labels: Any, mask: jax.Array) -> Any:
    """Returns `function(layer, labels, mask)`, or zeros if the mask selects no token."""
    return _only_if_any(mask, lambda: jax.checkpoint(function)(layer, labels, mask))


def _if_any_keeping_arguments(function: Callable[..., Any], layer: Arrays, *targets: Any) -> Any:
    """Returns what `_if_any` does. JAX's own gradient of that would keep a copy of the kernel."""

    def backward(arguments: Any, cotangents: Any) -> tuple[Arrays, None]:
        layer, (labels, mask) = arguments

        def gradients() -> Arrays:
            return jax.vjp(lambda layer: function(layer, labels, mask), layer)[1](cotangents)[0]

        return _only_if_any(mask, gradients), None

    call = jax.custom_vjp(lambda layer, targets: _if_any(function, layer, *targets))
    call.defvjp(lambda *arguments: (call.fun(*arguments), arguments), backward)
    return call(reverse_mode_only(layer), targets)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GuardedOptions(TokenOptions):
    """The options of a softmax over `guard(gain * x)`, where `x` has the softcap `cap`."""

    guard: Guard
    gain: float
    cap: float | None

    def guarded(self, logits: jax.Array, classes: jax.Array) -> jax.Array:
        x = logits.astype(compute_dtype(logits.dtype))
        return self.guard(
            self.gain * (self.cap * jnp.tanh(x / self.cap) if self.cap else x), classes
        )


def _reference(frame: Frame, options: _GuardedOptions, logits: jax.Array, **others: Any) -> Arrays:
    logits = options.guarded(logits, columns(frame, logits))
    return statistics.SUMS.head.reference(frame, options, logits=logits, **others)


def _from_logits(shard: ClassShard, operands: Arrays, wanted: Collection[str]) -> Arrays:
    classes = shard.start + columns(shard.frame, operands["logits"])
    logits, pull_back = jax.vjp(lambda x: shard.options.guarded(x, classes), operands["logits"])
    results = statistics.SUMS.head.from_logits(shard, operands | {"logits": logits}, wanted)
    return {name: pull_back(x)[0] if name == "d_logits" else x for name, x in results.items()}


_NAME = "linear_token_statistics_with_guard"
_SUMS = OutputLayer(
    dataclasses.replace(
        statistics.SUMS.head,
        name=_NAME,
        reference=_reference,
        from_logits=_from_logits,
        from_statistics=None,
    )
)


def _with_guard(
    source: LogitsSource,
    prefer: Preference,
    labels: jax.Array | None,
    mask: jax.Array,
    *,
    hidden: jax.Array,
    kernel: FoundKernel,
    temperature: float,
    softcap: float | None,
    num_classes: int,
    precision: Any,
    like_jax: bool,
    implementation: Implementation,
    bias: jax.Array | None = None,
    preferred_element_type: Any = None,
) -> TokenStatistics:
    """Returns the statistics of guarded logits. The keywords describe them without the guard."""
    assert source.guard is not None
    check = Arguments(_NAME)
    layer = checked_layer(check, STUDENT, hidden, kernel, bias)
    hidden, width = layer.pop("hidden"), layer["kernel"].shape[1]
    targets = checked_tokens(check, hidden.shape[:-1], labels, mask, None)
    after_guard = temperature * source.gain
    softmax = checked_softmax(check, width, hidden.dtype, after_guard, None, num_classes)
    head = _GuardedOptions(
        **softmax, like_jax=like_jax, guard=source.guard, gain=source.gain, cap=softcap
    )
    chunk_size = math.ceil(min(mask.size / _FEWEST_CHUNKS, _MOST_LOGITS_IN_CHUNK / width))
    product = chunk_size if prefer == "memory" else None, precision, preferred_element_type
    options = checked_linear(
        check, head, [hidden.dtype], {"kernel": kernel}, *product, implementation
    )
    options = dataclasses.replace(options, unrolled=True)
    apply = functools.partial(statistics.statistics_from_op, _SUMS)
    return use(check, implementation, apply, hidden, layer, targets, options)
