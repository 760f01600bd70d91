"""Cross-entropy when each device holds some of the classes.

Each device measures its part of every row, all merge those few numbers, and each writes its part
of the gradient. The two references here state what the custom calls do with a part of a row, down
to the values that are not finite.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_norms._src.core.frame import Frame
from jax_norms._src.core.kernel import Arrays, Implementation, Kernel
from jax_norms._src.core.primitive import bind
from jax_norms._src.core.sharding import MeshAxes
from jax_norms._src.losses.cross_entropy_launch import launch_backward, launch_forward
from jax_norms._src.losses.softmax import (
    CLASSES,
    LOGITS,
    OPERANDS,
    PER_ROW,
    STATISTICS,
    LossOptions,
    capped,
    finite_if_weightless,
    log_sum_and_gap,
    loss_from,
    with_weight,
)


def _if_selected(selected: jax.Array | None, values: jax.Array) -> jax.Array:
    return values if selected is None else jnp.where(selected, values, 0)


def _is_label(frame: Frame, z: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, z.shape, *frame.axes(CLASSES)) == labels


def _measure_reference(
    frame: Frame,
    options: LossOptions,
    logits: jax.Array,
    labels: jax.Array,
    selected: jax.Array | None = None,
) -> Arrays:
    (axis,) = frame.axes(CLASSES)
    z = capped(options, logits)
    is_label = _is_label(frame, z, labels)
    # The peak passes over NaN, and is finite even if the whole part is -inf.
    lowest = jnp.finfo(z.dtype).min
    peak = jnp.max(jnp.where(z > lowest, z, lowest), axis, keepdims=True)
    picked = jnp.sum(jnp.where(is_label, z, 0), axis, keepdims=True)
    statistics = {
        "peak": peak,
        "others": jnp.sum(jnp.exp(jnp.where(is_label, -jnp.inf, z) - peak), axis, keepdims=True),
        "picked": jnp.where((labels >= 0) & (labels < z.shape[axis]), picked, jnp.nan),
    }
    if options.label_smoothing != 0:
        statistics["spread"] = jnp.sum((peak - z) * (1 / options.classes), axis, keepdims=True)
    return {name: _if_selected(selected, values) for name, values in statistics.items()}


def _gradient_reference(
    frame: Frame,
    options: LossOptions,
    logits: jax.Array,
    labels: jax.Array,
    d_loss: jax.Array,
    peak: jax.Array,
    others: jax.Array,
    picked: jax.Array,
    selected: jax.Array | None = None,
) -> Arrays:
    z, label_term = capped(options, logits), jnp.exp(picked - peak)
    total, uniform = others + label_term, options.label_smoothing / options.classes
    z_slope = jnp.zeros_like(peak)
    if options.z_loss != 0:
        z_slope = 2 * options.z_loss * (peak + log_sum_and_gap(peak, others, picked)[0])
    # Written with `others`, since the label's probability less its target would cancel.
    smoothing = options.label_smoothing
    at_label = (label_term * (z_slope + smoothing) - (1 - smoothing) * others) / total - uniform
    elsewhere = (1 + z_slope) / total * jnp.exp(z - peak) - uniform
    d_z = d_loss * jnp.where(_is_label(frame, z, labels), at_label, elsewhere)
    if (cap := options.softcap) is not None:
        d_z *= (cap - z) / cap * ((cap + z) / cap)
    return {"d_logits": _if_selected(selected, d_z).astype(logits.dtype)}


MEASURE = Kernel(
    "class_shard_statistics",
    operands={name: OPERANDS[name] for name in ("logits", "labels", "selected")},
    results=dict.fromkeys((*STATISTICS, "spread"), PER_ROW),
    whole=(CLASSES,),
    reference=_measure_reference,
    launch=launch_forward,
)

GRADIENT = Kernel(
    "class_shard_gradient",
    operands=OPERANDS | dict.fromkeys(STATISTICS, PER_ROW),
    results={"d_logits": LOGITS},
    whole=(CLASSES,),
    reference=_gradient_reference,
    launch=launch_backward,
)


@dataclasses.dataclass(frozen=True)
class ClassShard:
    """One of the equal runs of classes that lie along the named axes `across`."""

    frame: Frame
    options: LossOptions
    implementation: Implementation
    across: MeshAxes

    def results(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        """What either cross-entropy kernel gives for whole rows, and this part of `d_logits`."""
        count = self.frame.size(operands["logits"].shape, CLASSES)
        labels = operands["labels"]
        own = operands | {"labels": labels - jax.lax.axis_index(self.across) * count}
        results = {}
        if "peak" not in operands:  # The backward kernel is given the merged statistics.
            measured = self._run(MEASURE, own)
            results = self._merged(measured, (own["labels"] >= 0) & (own["labels"] < count))
            valid = (labels >= 0) & (labels < self.options.classes)
            results["picked"] = jnp.where(valid, results["picked"], jnp.nan)
            loss = _if_selected(own.get("selected"), loss_from(self.options, results))
            results["loss"] = finite_if_weightless(own, loss)
        if "d_logits" in wanted:
            results |= self._run(GRADIENT, with_weight(own) | results)
        return {name: results[name] for name in wanted}

    def _run(self, kernel: Kernel, operands: Arrays) -> Arrays:
        return bind(kernel, self.frame, self.options, self.implementation, operands, kernel.results)

    def _merged(self, own: Arrays, has_label: jax.Array) -> Arrays:
        peak = jax.lax.pmax(own["peak"], self.across)
        rise = peak - own["peak"]
        terms = {
            "others": own["others"] * jnp.exp(-rise),
            "picked": jnp.where(has_label, own["picked"], 0),
        }
        if "spread" in own:
            terms["spread"] = own["spread"] + rise / jax.lax.axis_size(self.across)
        # Stacked, so that they are one exchange.
        sums = jax.lax.psum(jnp.stack(list(terms.values())), self.across)
        return {"peak": peak, **dict(zip(terms, sums, strict=True))}
