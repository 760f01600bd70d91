"""The operands and options of cross-entropy, and its arithmetic on the statistics of a row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.frame import INNER, ROWS, SEGMENTS
from jax_norms._src.core.kernel import Arrays

CLASSES = "classes"

LOGITS = (SEGMENTS, ROWS, CLASSES, INNER)
PER_ROW = (SEGMENTS, ROWS, INNER)
# A `weightless` row's loss is only the gradient of its weight. It is excluded if it has none.
TARGETS = ("labels", "selected", "weightless")
OPERANDS = {"logits": LOGITS, **dict.fromkeys((*TARGETS, "d_loss"), PER_ROW)}
STATISTICS = ("peak", "others", "picked")  # See SoftmaxStatistics in cuda/ops/cross_entropy.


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


def excludes_rows(operands: Arrays) -> bool:
    return "selected" in operands or "weightless" in operands


def narrowed(selected: jax.Array | None, to: jax.Array) -> jax.Array:
    return to if selected is None else selected & to


def with_weight(operands: Arrays) -> Arrays:
    """The operands of a gradient or a sum, to which weightless rows add nothing."""
    rest = dict(operands)
    if (weightless := rest.pop("weightless", None)) is not None:
        rest["selected"] = narrowed(rest.get("selected"), ~weightless)
    return rest


def finite_if_weightless(operands: Arrays, loss: jax.Array) -> jax.Array:
    if "weightless" not in operands:
        return loss
    return jnp.where(operands["weightless"] & ~jnp.isfinite(loss), 0, loss)


def capped(options: LossOptions, logits: jax.Array) -> jax.Array:
    z = logits.astype(compute_dtype(logits.dtype))
    return z if options.softcap is None else options.softcap * jnp.tanh(z / options.softcap)


def log_sum_and_gap(
    peak: jax.Array, others: jax.Array, picked: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`logsumexp(z) - peak`, and `peak - z[label]`."""
    leads = picked == peak
    gap = jnp.where(leads, 0, peak - picked)
    return jnp.where(leads, jnp.log1p(others), jnp.log(others + jnp.exp(-gap))), gap


def loss_from(options: LossOptions, statistics: Arrays) -> jax.Array:
    log_sum, gap = log_sum_and_gap(*(statistics[name] for name in STATISTICS))
    loss = log_sum
    if options.label_smoothing != 1:
        loss += (1 - options.label_smoothing) * gap
    if options.label_smoothing != 0:
        loss += options.label_smoothing * statistics["spread"]
    if options.z_loss != 0:
        loss += options.z_loss * jnp.square(statistics["peak"] + log_sum)
    return loss
