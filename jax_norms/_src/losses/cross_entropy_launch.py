"""The custom calls of cross-entropy, for whole rows and for shards of them."""

from collections.abc import Mapping

import jax

from jax_norms._src.core.extension import call_target
from jax_norms._src.core.kernel import Arrays, Types
from jax_norms._src.losses.softmax import OPERANDS, STATISTICS, LossOptions


def _call(
    target: str,
    operands: list[jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    options: LossOptions,
) -> Arrays:
    """Calls the target, with the classes moved last unless a kernel suits them where they are."""
    assert operands[0] is not None
    groups, rows, classes, inner = operands[0].shape
    # On a middle axis a thread steps through the classes, and its neighbours' accesses must
    # coalesce with its own.
    coalesced = inner % 4 == 0 or inner >= 16
    if inner == 1 or (coalesced and (classes <= 64 or rows * inner >= 2**15)):
        aliases = {0: 0} if options.overwrites_logits and results["d_logits"] is not None else {}
        return call_target(target, operands, results, aliases=aliases, **options.attributes)

    def moved_shape(rank: int) -> tuple[int, ...]:
        return (groups, rows * inner, *[classes] * (rank == 4), 1)

    def move(x: jax.Array) -> jax.Array:
        return (x.swapaxes(2, 3) if x.ndim == 4 else x).reshape(moved_shape(x.ndim))

    def restore(x: jax.Array) -> jax.Array:
        x = x.reshape(groups, rows, inner, *x.shape[2:-1])
        return x.swapaxes(2, 3) if x.ndim == 4 else x

    types = jax.tree.map(lambda t: t.update(shape=moved_shape(t.ndim)), list(results.values()))
    moved_results = dict(zip(results, types, strict=True))
    outputs = call_target(target, jax.tree.map(move, operands), moved_results, **options.attributes)
    return jax.tree.map(restore, outputs)


def launch_forward(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    return _call(
        "jax_norms_cross_entropy_forward_v1",
        [operands.get(name) for name in OPERANDS],
        {name: types.get(name) for name in ("d_logits", "loss", *STATISTICS, "spread")},
        options,
    )


def launch_backward(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    return _call(
        "jax_norms_cross_entropy_backward_v1",
        [operands.get(name) for name in (*OPERANDS, *STATISTICS)],
        types,
        options,
    )
