"""The output layer and its loss, a chunk of tokens at a time: XLA's products around our kernel."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.frame import ROWS, SEGMENTS, Frame
from jax_norms._src.core.kernel import Arrays, Call, Implementation, Kernel, Types
from jax_norms._src.core.op import Op, pull_back
from jax_norms._src.core.partitioning import summed
from jax_norms._src.core.primitive import bind
from jax_norms._src.core.sharding import Layout, MeshAxes, mesh_of
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.cross_entropy_kernels import CROSS_ENTROPY
from jax_norms._src.losses.softmax import CLASSES, TARGETS, LossOptions

WIDTH = "width"
HOLDS_ALL_LOGITS = "linear_cross_entropy is using plain XLA, and holds all the logits at once"

_PER_TOKEN = (SEGMENTS, ROWS)
_INPUTS = {
    "hidden": (SEGMENTS, ROWS, WIDTH),
    "kernel": (SEGMENTS, WIDTH, CLASSES),
    "bias": (SEGMENTS, CLASSES),
}
_OPERANDS = {**_INPUTS, **dict.fromkeys((*TARGETS, "d_loss"), _PER_TOKEN)}
_GRADIENTS = {f"d_{name}": dims for name, dims in _INPUTS.items()}
_CHUNK_FRAME = Frame((ROWS, CLASSES))

# Each chunk reads and writes the whole float32 gradient of the kernel, so chunks should be large.
_CHUNK_LOGITS = 2**28

# A first chunk ahead of the loop spares clearing that gradient and reading it back. That is worth
# compiling the chunk twice if the kernel has this many entries.
_LARGE_KERNEL = 2**24


@dataclasses.dataclass(frozen=True)
class LinearOptions:
    loss: LossOptions
    chunk_size: int | None
    precision: Any
    implementation: Implementation  # For the kernels that each chunk binds.
    class_axes: MeshAxes = ()  # On one device of several, the mesh axes that share the classes.

    def chunks(self, tokens: int) -> int:
        classes = self.loss.classes // jax.lax.axis_size(self.class_axes)
        most = self.chunk_size or max(_CHUNK_LOGITS // classes, 256)
        return max(-(-tokens // most), 1)


def _selected_rows(hidden: jax.Array, selected: jax.Array | None) -> jax.Array:
    """An excluded row's zero gradient would still carry a NaN in it into that of the kernel."""
    return hidden if selected is None else jnp.where(selected, hidden, 0)


def _matmul(hidden: jax.Array, kernel: jax.Array, precision: Any) -> jax.Array:
    """Like `jnp.matmul`, but it does not name the result's dtype.

    JAX would narrow a float64 one when it transposes the product outside its `enable_x64` block.
    """
    shared = [axis for axis in range(kernel.ndim - 2) if kernel.shape[axis] == 1]
    paired = [axis for axis in range(kernel.ndim - 2) if axis not in shared]
    leading = range(len(paired))
    numbers = ([hidden.ndim - 1], [len(paired)]), (paired, leading)
    product = jax.lax.dot_general(hidden, jax.lax.squeeze(kernel, shared), numbers, precision)
    return jnp.moveaxis(product, leading, paired)


def _logits(
    options: LinearOptions, hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    logits = _matmul(hidden, kernel.astype(hidden.dtype), options.precision)
    return logits if bias is None else logits + bias.astype(hidden.dtype)


def _row_losses(
    frame: Frame,
    options: LinearOptions,
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    **targets: jax.Array,
) -> jax.Array:
    """The frame has width and classes last, but for the axes that `vmap` adds."""
    axes = frame.axes(WIDTH, CLASSES)
    hidden, kernel, bias, targets = jax.tree.map(
        lambda x: jnp.moveaxis(x, axes, (-2, -1)), (hidden, kernel, bias, targets)
    )
    logits = _logits(options, _selected_rows(hidden, targets.get("selected")).mT, kernel, bias)
    logits_frame = Frame((*[ROWS] * (logits.ndim - 1), CLASSES))
    loss = CROSS_ENTROPY(logits_frame, options.loss, "xla", logits=logits, **targets)["loss"]
    return jnp.moveaxis(loss, (-2, -1), axes)


def _reference(
    frame: Frame, options: LinearOptions, d_loss: jax.Array | None = None, **operands: jax.Array
) -> Arrays:
    """All tokens at once. It runs for second derivatives, and where chunks cannot be formed."""
    inputs = {name: operands.pop(name) for name in _INPUTS if name in operands}
    losses = functools.partial(_row_losses, frame, options, **operands)
    gradients = {} if d_loss is None else pull_back(losses, d_loss, **inputs)
    return {"loss": losses(**inputs), **gradients}


def _over_chunks(
    options: LinearOptions,
    step: Callable[[Any, Arrays], tuple[Any, Arrays]],
    carry: Any,
    tokens: Arrays,
    first_apart: bool = False,
) -> tuple[Any, Arrays]:
    """`lax.scan` over equal chunks of the first axis, filled up with tokens that are not selected.

    Only inside a loop does XLA add to the carry as part of a product. Elsewhere that costs another
    pass and another buffer, and a loop of one turn does not count.
    """
    count = len(tokens["hidden"])
    number = options.chunks(count)
    size = -(-count // number)
    if padding := number * size - count:
        tokens = {"selected": jnp.ones_like(tokens["labels"], bool)} | tokens
        tokens = jax.tree.map(
            lambda x: jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)), tokens
        )
    chunks = jax.tree.map(lambda x: x.reshape(number, size, *x.shape[1:]), tokens)
    if first_apart and number > 2:
        carry, first = step(carry, jax.tree.map(lambda x: x[0], chunks))
        carry, rest = jax.lax.scan(step, carry, jax.tree.map(lambda x: x[1:], chunks))
        stacked = jax.tree.map(lambda one, more: jnp.concatenate([one[None], more]), first, rest)
    else:
        carry, stacked = jax.lax.scan(step, carry, chunks)
    return carry, jax.tree.map(lambda x: x.reshape(number * size, *x.shape[2:])[:count], stacked)


def _chunk_operands(
    options: LinearOptions, chunk: Arrays, kernel: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, Arrays]:
    """The chunk's selected rows of `hidden`, and the operands of its cross-entropy."""
    targets = {name: x[:, None] for name, x in chunk.items() if name != "hidden"}
    hidden = _selected_rows(chunk["hidden"], targets.get("selected"))
    return hidden, targets | {"logits": _logits(options, hidden, kernel, bias)}


def losses_in_plain_jax(
    options: LinearOptions,
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    targets: Arrays,
) -> jax.Array:
    """Each token's loss, for `implementation="xla"`. Its gradient computes the logits again."""
    arrays = hidden, kernel, bias, targets
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))
    if mesh.explicit_axes:  # They have one device each, but JAX refuses to cut them into chunks.
        rows = Layout.following(
            list(map(jax.typeof, (hidden.sum(-1), *targets.values()))), joined=2
        )
        hidden, kernel, bias, targets = jax.reshard(arrays, NamedSharding(mesh, PartitionSpec()))
    tokens = {name: x.ravel() for name, x in targets.items()}
    tokens["hidden"] = hidden.reshape(-1, hidden.shape[-1])
    compute = compute_dtype(hidden.dtype)
    kernel = kernel.astype(compute)  # The scan adds up its gradient in this dtype.
    bias = None if bias is None else bias.astype(compute)[None]

    @jax.checkpoint
    def step(_: None, chunk: Arrays) -> tuple[None, Arrays]:
        operands = _chunk_operands(options, chunk, kernel, bias)[1]
        return None, CROSS_ENTROPY(_CHUNK_FRAME, options.loss, "xla", **operands)

    losses = _over_chunks(options, step, None, tokens)[1]["loss"].reshape(hidden.shape[:-1])
    if mesh.explicit_axes:
        return jax.reshard(losses, NamedSharding(mesh, rows.spec(losses.shape)))
    return losses


def _chunk_results(options: LinearOptions, operands: Arrays, wanted: Collection[str]) -> Arrays:
    loss = dataclasses.replace(options.loss, overwrites_logits=True)
    if options.class_axes:
        part = ClassShard(_CHUNK_FRAME, loss, options.implementation, options.class_axes)
        return part.results(operands, wanted)
    return bind(CROSS_ENTROPY.forward, _CHUNK_FRAME, loss, options.implementation, operands, wanted)


def _run_problem(options: LinearOptions, wanted: Collection[str], operands: Arrays) -> Arrays:
    tokens = {name: x for name, x in operands.items() if ROWS in _OPERANDS[name]}
    dtype = tokens["hidden"].dtype
    compute = compute_dtype(dtype)
    kernel, bias = (
        operands["kernel"].astype(dtype),
        operands["bias"][None] if "bias" in operands else None,
    )
    first_apart = "d_kernel" in wanted and kernel.size >= _LARGE_KERNEL
    if first_apart:  # Or XLA casts a tied table twice, once for the loop and once for that chunk.
        kernel = jax.lax.optimization_barrier(kernel)
    needed = {"d_logits" if name in _GRADIENTS else name for name in wanted}
    product = functools.partial(jnp.matmul, precision=options.precision)

    def step(sums: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
        hidden, given = _chunk_operands(options, chunk, kernel, bias)
        results = _chunk_results(options, given, needed)
        per_token, sums = {}, dict(sums)
        if "loss" in wanted:
            per_token["loss"] = results["loss"][:, 0]
        if "d_hidden" in wanted:
            per_token["d_hidden"] = product(results["d_logits"], kernel.T)
        if "d_kernel" in wanted:
            sums["d_kernel"] += product(
                results["d_logits"].T, hidden, preferred_element_type=compute
            )
        if "d_bias" in wanted:
            sums["d_bias"] += results["d_logits"].sum(0, compute)
        return sums, per_token

    # The kernel's gradient adds up as [V, D], which a tied table needs as it is. For [D, V], XLA
    # fuses the transpose into the cast or the update that follows.
    zeros = {
        f"d_{n}": jnp.zeros_like(operands[n].T, compute)
        for n in ("kernel", "bias")
        if f"d_{n}" in wanted
    }
    sums, per_token = _over_chunks(options, step, zeros, tokens, first_apart)
    return {name: total.T for name, total in sums.items()} | per_token


def _launch(options: LinearOptions, operands: Arrays, types: Types) -> Arrays:
    run = functools.partial(_run_problem, options, types)
    first = {name: x[0] for name, x in operands.items()}
    if len(operands["hidden"]) == 1:
        results = {name: x[None] for name, x in run(first).items()}
    else:
        axes = {name: 0 if len(x) > 1 else None for name, x in operands.items()}
        results = jax.vmap(run, [axes])(first | {n: x for n, x in operands.items() if len(x) > 1})
    return {name: x.astype(types[name].dtype) for name, x in results.items()}


def _on_shards(
    call: Call, shards: Sequence[jax.Array], mesh_axes: Mapping[str, MeshAxes]
) -> Arrays:
    options = dataclasses.replace(call.options, class_axes=mesh_axes[CLASSES])
    results = dataclasses.replace(call, options=options).launch_named(*shards)
    # Each chunk has merged its losses already.
    gradients = {name: x for name, x in results.items() if name in _GRADIENTS}
    return results | summed(call, gradients, mesh_axes)


def _kernel(name: str, results: dict[str, tuple[str, ...]]) -> Kernel:
    return Kernel(
        name,
        operands=_OPERANDS,
        results=results,
        whole=(WIDTH,),
        reference=_reference,
        launch=_launch,
        on_shards=_on_shards,
        portable=True,
        reference_cost=HOLDS_ALL_LOGITS,
    )


LINEAR_CROSS_ENTROPY = Op(
    forward=_kernel("linear_cross_entropy_forward", {"loss": _PER_TOKEN, **_GRADIENTS}),
    backward=_kernel("linear_cross_entropy_backward", _GRADIENTS),
    outputs=("loss",),
    plain_whole=(WIDTH,),
)
