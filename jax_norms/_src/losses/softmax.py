"""The operands, options and arithmetic that all ops on a softmax share.

Throughout the losses, `z` is the logits after the cap and the temperature, the *peak* is a row's
largest `z`, and a *gap* is a distance below the peak.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norms._src.core.arguments import Arguments, compute_dtype
from jax_norms._src.core.extension import Target
from jax_norms._src.core.frame import INNER, ROWS, SEGMENTS, Frame
from jax_norms._src.core.kernel import Arrays, Types
from jax_norms._src.losses.reductions import max_over

CLASSES = "classes"

LOGITS = (SEGMENTS, ROWS, CLASSES, INNER)
PER_ROW = (SEGMENTS, ROWS, INNER)
# `selected` is false in excluded rows, and `weightless` is true in rows of weight 0. The loss of a
# weightless row is needed only as the gradient of its weight, and counts as 0 if it is not finite.
TARGETS = ("labels", "selected", "weightless")
# The column where each row's padding starts, for when that differs between devices.
CLASS_COUNT = {"class_count": PER_ROW}

MAX_GAP = 1e4
"""A gap at which `exp(-gap)` is 0 in every dtype. Capping gaps here avoids `0 * inf`."""


@dataclasses.dataclass(frozen=True)
class SoftmaxOptions:
    """The static options of a softmax of `z = cap(logits[..., :classes]) / temperature`.

    Attributes:
      classes: The number of classes in a whole row, across all devices.
      padded: Whether the logits have more columns than that.
      overwrites_logits: Whether the gradient is written into the logits' buffer. XLA copies the
        logits first if they are still needed.
    """

    classes: int
    _: dataclasses.KW_ONLY
    softcap: float | None = None
    temperature: float = 1.0
    padded: bool = False
    overwrites_logits: bool = False

    @property
    def attributes(self) -> dict[str, Any]:
        """The options as a custom call takes them."""
        return {"softcap": self.softcap or 0.0, "temperature": self.temperature}


def checked_softmax(
    check: Arguments, width: int, dtype: np.dtype, temperature: Any, softcap: Any, num_classes: Any
) -> dict[str, Any]:
    """Returns the checked fields of `SoftmaxOptions`, for logits of this width and dtype."""
    classes, padded = width, False
    if num_classes is not None:
        classes = check.integer("num_classes", num_classes)
        if classes < 1 or (isinstance(width, int) and classes > width):
            raise check.wrong_value("num_classes", f"be from 1 to the {width} there are", classes)
        padded = classes != width
    temperature = _within_range(check.positive("temperature", temperature), dtype)
    softcap = checked_softcap(check, "softcap", softcap, temperature, dtype)
    return {"classes": classes, "softcap": softcap, "temperature": temperature, "padded": padded}


def checked_softcap(
    check: Arguments, name: str, softcap: Any, temperature: float, dtype: np.dtype
) -> float | None:
    """Returns the checked cap, whose argument is called `name`, or None for no cap."""
    if softcap is None:
        return None
    return _within_range(check.positive(name, softcap), dtype, temperature)


def _within_range(divisor: float, dtype: np.dtype, over: float = 1.0) -> float:
    """Clamps `divisor` so that it, `divisor / over` and their inverses are far from underflow."""
    limit = 2.0 ** (np.finfo(compute_dtype(dtype)).maxexp * 3 // 4)
    return min(max(divisor, max(over, 1) / limit), limit * min(over, 1))


def excludes_rows(operands: Mapping[str, Any]) -> bool:
    """Returns whether some rows may be excluded or have a weight of 0."""
    return "selected" in operands or "weightless" in operands


def has_exact_zeros(options: SoftmaxOptions, operands: Mapping[str, Any]) -> bool:
    """Returns whether part of the logits' gradient must be 0 under any cotangent."""
    return excludes_rows(operands) or options.padded


def intersect_masks(selected: jax.Array | None, mask: jax.Array) -> jax.Array:
    """Returns the intersection of two masks. A `selected` of None selects everything."""
    return mask if selected is None else selected & mask


def only_where(condition: jax.Array | None, values: jax.Array, elsewhere: Any = 0) -> jax.Array:
    """Returns `jnp.where(condition, values, elsewhere)`. A condition of None holds everywhere."""
    return values if condition is None else jnp.where(condition, values, elsewhere)


def excluding_weightless(operands: Arrays) -> Arrays:
    """Returns the operands with rows of weight 0 excluded, as a gradient or a sum needs them."""
    rest = dict(operands)
    if (weightless := rest.pop("weightless", None)) is not None:
        rest["selected"] = intersect_masks(rest.get("selected"), ~weightless)
    return rest


def finite_if_weightless(operands: Arrays, loss: jax.Array) -> jax.Array:
    """Returns the rows' losses, with 0 where a row of weight 0 has a loss that is not finite."""
    if "weightless" not in operands:
        return loss
    return jnp.where(operands["weightless"] & ~jnp.isfinite(loss), 0, loss)


def capped_gap(gap: jax.Array) -> jax.Array:
    """Returns `min(gap, MAX_GAP)`."""
    # `minimum` would narrow a float64 gradient that is taken outside its `enable_x64` block.
    return jnp.where(gap > MAX_GAP, MAX_GAP, gap)


def in_range(labels: jax.Array, count: Any) -> jax.Array:
    return (labels >= 0) & (labels < count)


def columns(frame: Frame, logits: jax.Array) -> jax.Array:
    """Returns each entry's index along the axis of classes, in the shape of `logits`."""
    return jax.lax.broadcasted_iota(jnp.int32, logits.shape, *frame.axes(CLASSES))


def own_classes(frame: Frame, options: SoftmaxOptions, operands: Arrays) -> Any:
    """Returns how many columns of this device's logits are classes and not padding."""
    if not options.padded:
        return frame.size(operands["logits"].shape, CLASSES)
    return operands.get("class_count", options.classes)


def class_mask(frame: Frame, options: SoftmaxOptions, operands: Arrays) -> jax.Array | None:
    """Returns a mask that is false in the padding, or None if there is no padding."""
    if not options.padded:
        return None
    return columns(frame, operands["logits"]) < own_classes(frame, options, operands)


def read_z(
    options: SoftmaxOptions,
    logits: jax.Array,
    selected: jax.Array | None,
    is_class: jax.Array | None,
) -> jax.Array:
    """Returns `z`, the logits after the cap and the temperature, in the dtype of arithmetic.

    `z` is -inf in the padding. Values in the padding or in excluded rows reach no gradient.
    """
    z = only_where(is_class, only_where(selected, logits)).astype(compute_dtype(logits.dtype))
    if options.softcap is not None:
        z = options.softcap / options.temperature * jnp.tanh(z / options.softcap)
    elif options.temperature != 1:
        z = z / options.temperature
    # The select forces a rounding. Without it the compiler fuses a product, ours or the caller's,
    # into some later subtractions and not into others, and the peak's gap is not 0.
    z = jnp.where(jnp.isnan(z), z + 1, z)
    return only_where(is_class, z, -jnp.inf)


def finite_peak(frame: Frame, z: jax.Array) -> jax.Array:
    """Returns each row's maximum as the kernels find it: NaN is ignored, and it is never -inf."""
    z, lowest = jax.lax.stop_gradient(z), jnp.finfo(z.dtype).min
    return max_over(jnp.where(z > lowest, z, lowest), frame.axes(CLASSES))


def log_sum_and_gap(
    peak: jax.Array, others: jax.Array, picked: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `logsumexp(z) - peak` and `peak - z[label]`.

    `picked` is `z[label]`, and `others` is the sum of `exp(z - peak)` over the other classes.
    """
    leads = picked == peak
    gap = jnp.where(leads, 0, peak - picked)
    return jnp.where(leads, jnp.log1p(others), jnp.log(others + jnp.exp(-gap))), gap


def call_on_logits(
    target: Target, options: SoftmaxOptions, operands: Arrays, types: Types, **attributes: Any
) -> Arrays:
    """Makes a custom call on logits, and returns the results that have a type in `types`.

    The handler takes the logits, the labels and the selection, then `target.operands`, and the
    count of classes unless those include it. Any `d_logits` must be its first result.
    """
    if options.padded:
        segments, rows, _, inner = operands["logits"].shape
        everywhere = jnp.full((segments, rows, inner), options.classes, jnp.int32)
        operands = {"class_count": everywhere} | operands
    names = dict.fromkeys(("logits", "labels", "selected", *target.operands, "class_count"))
    aliases = {0: 0} if options.overwrites_logits and "d_logits" in types else None
    whole_target = dataclasses.replace(target, operands=names, aliases=aliases)
    return whole_target(options, operands, types, **attributes)
