"""The kernels behind softmax cross-entropy."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.extension import call_target
from jax_norms._src.core.frame import GROUPS, INNER, ROWS, Frame
from jax_norms._src.core.kernel import Arrays, Kernel, Types
from jax_norms._src.core.op import Op, pull_back

CLASSES = "classes"

_LOGITS = (GROUPS, ROWS, CLASSES, INNER)
_PER_ROW = (GROUPS, ROWS, INNER)
_OPERANDS = {"logits": _LOGITS, **dict.fromkeys(("labels", "selected", "d_loss"), _PER_ROW)}
_STATISTICS = ("peak", "others", "picked")  # See SoftmaxStatistics in cross_entropy.h.


@dataclasses.dataclass(frozen=True)
class LossOptions:
    classes: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    # Whether the gradient takes the place of the logits. XLA copies logits that are still needed.
    overwrites_logits: bool = False

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "all_classes": self.classes,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "softcap": self.softcap or 0.0,
        }


def _row_losses(
    frame: Frame,
    options: LossOptions,
    logits: jax.Array,
    labels: jax.Array,
    selected: jax.Array | None = None,
) -> Arrays:
    (axis,) = frame.axes(CLASSES)
    z = logits.astype(compute_dtype(logits.dtype))
    if selected is not None:
        z, labels = jnp.where(selected, z, 0), jnp.where(selected, labels, 0)
    if options.softcap is not None:
        z = options.softcap * jnp.tanh(z / options.softcap)

    is_label = jax.lax.broadcasted_iota(jnp.int32, z.shape, axis) == labels
    picked = jnp.sum(jnp.where(is_label, z, 0), axis, keepdims=True)
    highest = jax.lax.stop_gradient(jnp.max(z, axis, keepdims=True))
    # When the label leads, measuring from it keeps the digits of a tiny loss and of its gradient.
    leads = picked == highest
    peak = jnp.where(leads, picked, highest)
    gap = jnp.where(leads, 0, highest - picked)
    others = jnp.sum(jnp.where(is_label, 0, jnp.exp(z - peak)), axis, keepdims=True)
    log_sum = jnp.where(leads, jnp.log1p(others), jnp.log(others + jnp.exp(-gap)))

    loss = log_sum
    if options.label_smoothing != 1:
        loss += (1 - options.label_smoothing) * gap
    if options.label_smoothing != 0:
        spread = jnp.sum((peak - z) * (1 / options.classes), axis, keepdims=True)
        loss += options.label_smoothing * spread
    if options.z_loss != 0:
        loss += options.z_loss * jnp.square(peak + log_sum)
    # As a factor, NaN reaches the row's gradient too.
    valid = (labels >= 0) & (labels < options.classes) & jnp.isfinite(highest)
    loss *= jnp.where(valid, jnp.ones_like(loss), jnp.nan)
    if selected is not None:
        loss = jnp.where(selected, loss, 0)
    return {"loss": loss, "peak": peak, "others": others, "picked": picked}


def _forward_reference(
    frame: Frame, options: LossOptions, d_loss: jax.Array | None = None, **operands: jax.Array
) -> Arrays:
    results = _row_losses(frame, options, **operands)
    if d_loss is not None:
        results |= _backward_reference(frame, options, d_loss=d_loss, **operands)
    return results


def _backward_reference(
    frame: Frame,
    options: LossOptions,
    logits: jax.Array,
    labels: jax.Array,
    d_loss: jax.Array,
    selected: jax.Array | None = None,
    **_statistics: jax.Array,  # Computed again, so that higher derivatives see through them.
) -> Arrays:
    def losses(logits: jax.Array) -> jax.Array:
        return _row_losses(frame, options, logits, labels, selected)["loss"]

    return pull_back(losses, d_loss, logits=logits)


def _call(
    target: str,
    operands: list[jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    options: LossOptions,
) -> Arrays:
    """Calls the target, with the classes moved last unless a kernel suits them where they are."""
    assert operands[0] is not None
    groups, rows, classes, inner = operands[0].shape
    # The kernel for a middle axis has a thread for every 4 positions, which steps through classes.
    if inner == 1 or (inner % 4 == 0 and (classes <= 64 or rows * inner >= 2**16)):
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


def _launch_forward(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    return _call(
        "jax_norms_cross_entropy_forward_v1",
        [operands.get(name) for name in _OPERANDS],
        {name: types.get(name) for name in ("d_logits", "loss", *_STATISTICS, "spread")},
        options,
    )


def _launch_backward(options: LossOptions, operands: Arrays, types: Types) -> Arrays:
    return _call(
        "jax_norms_cross_entropy_backward_v1",
        [operands.get(name) for name in (*_OPERANDS, *_STATISTICS)],
        types,
        options,
    )


CROSS_ENTROPY = Op(
    forward=Kernel(
        "cross_entropy_forward",
        operands=_OPERANDS,
        results={"d_logits": _LOGITS, **dict.fromkeys(("loss", *_STATISTICS), _PER_ROW)},
        whole=(CLASSES,),
        reference=_forward_reference,
        launch=_launch_forward,
    ),
    backward=Kernel(
        "cross_entropy_backward",
        operands=_OPERANDS | dict.fromkeys(_STATISTICS, _PER_ROW),
        results={"d_logits": _LOGITS},
        whole=(CLASSES,),
        reference=_backward_reference,
        launch=_launch_backward,
    ),
    outputs=("loss",),
)
