"""The custom calls of cross-entropy, for whole rows and for shards of them."""

from collections.abc import Mapping

import jax

from jax_norms._src.core.extension import call_target
from jax_norms._src.core.kernel import Arrays, Types
from jax_norms._src.losses.softmax import STATISTICS, LossOptions, finite_if_weightless, with_weight

_BUFFERS = ("logits", "labels", "selected", "d_loss")
_FEW_CLASSES = 64
# A position gets at most part of a block, so very many classes at a few leave most of the GPU idle.
_MANY_CLASSES, _FEW_POSITIONS = 2**11, 2**10


def _coalesces(inner: int) -> bool:
    """A thread steps through the classes of a middle axis, and its neighbours lie on `inner`."""
    return inner % 4 == 0 or inner >= 16


def suits_total(classes: int, inner: int) -> bool:
    """Whether rows are so short that storing their losses would cost a good part of the time."""
    symbolic = any(jax.export.is_symbolic_dim(size) for size in (classes, inner))
    return not symbolic and classes <= _FEW_CLASSES and _coalesces(inner)


def _call(
    target: str,
    operands: list[jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    options: LossOptions,
) -> Arrays:
    """Calls the target, with the classes moved last unless a kernel suits them where they are."""
    assert operands[0] is not None
    segments, rows, classes, inner = operands[0].shape
    fills_the_gpu = classes < _MANY_CLASSES or rows * inner >= _FEW_POSITIONS
    if inner == 1 or (_coalesces(inner) and fills_the_gpu):
        aliases = {0: 0} if options.overwrites_logits and results["d_logits"] is not None else {}
        return call_target(target, operands, results, aliases=aliases, **options.attributes)

    def moved_shape(rank: int) -> tuple[int, ...]:
        return (segments, rows * inner, *[classes] * (rank == 4), 1)

    def move(x: jax.Array) -> jax.Array:
        return (x.swapaxes(2, 3) if x.ndim == 4 else x).reshape(moved_shape(x.ndim))

    def restore(x: jax.Array) -> jax.Array:
        x = x.reshape(segments, rows, inner, *x.shape[2:-1])
        return x.swapaxes(2, 3) if x.ndim == 4 else x

    types = jax.tree.map(lambda t: t.update(shape=moved_shape(t.ndim)), list(results.values()))
    moved_results = dict(zip(results, types, strict=True))
    outputs = call_target(target, jax.tree.map(move, operands), moved_results, **options.attributes)
    return jax.tree.map(restore, outputs)


def launch_forward(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    results = _call(
        "jax_norms_cross_entropy_forward_v1",
        [operands.get(name) for name in _BUFFERS],
        {name: types.get(name) for name in ("d_logits", "loss", *STATISTICS, "spread")},
        options,
    )
    if "loss" in results:
        results["loss"] = finite_if_weightless(operands, results["loss"])
    return results


def launch_backward(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    arrays = list(map(with_weight(operands).get, (*_BUFFERS, *STATISTICS)))
    return _call("jax_norms_cross_entropy_backward_v1", arrays, types, options)


def launch_total(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    arrays = list(map(with_weight(operands).get, (*_BUFFERS, "factor")))
    return call_target("jax_norms_cross_entropy_total_v1", arrays, types, **options.attributes)
