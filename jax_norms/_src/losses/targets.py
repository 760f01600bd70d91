"""Which rows a classification loss counts, with what label and what weight."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_norms._src.core.arguments import Arguments, ArrayLike
from jax_norms._src.core.frame import Shape

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = ("mean", "sum", "none")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Targets:
    """Arrays with one entry a row. `selected` is None if every row is."""

    labels: jax.Array
    selected: jax.Array | None
    weights: jax.Array | None
    denominator: jax.Array | None
    reduction: Reduction = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls,
        check: Arguments,
        rows: Shape,
        labels: ArrayLike,
        mask: ArrayLike | None,
        weights: ArrayLike | None,
        ignore_index: int | None,
        reduction: Reduction,
        denominator: ArrayLike | None,
    ) -> "Targets":
        def per_row(name: str, value: ArrayLike) -> Any:
            array = check.exact_array(name, value)
            check.shaped(name, array, rows, "one entry for each row")
            return array

        reduction = check.choice("reduction", reduction, REDUCTIONS)
        exact_labels = per_row("labels", labels)
        if isinstance(labels, list | tuple) and exact_labels.size == 0:
            exact_labels = exact_labels.astype(np.int32)
        if not jnp.issubdtype(exact_labels.dtype, jnp.integer):
            raise check.wrong_type("labels", "have an integer dtype", exact_labels.dtype)

        selected = None if mask is None else per_row("mask", mask).astype(bool)
        if ignore_index is not None:
            ignored = check.integer("ignore_index", ignore_index)
            limits = jnp.iinfo(exact_labels.dtype)
            if limits.min <= ignored <= limits.max:  # Or no label can equal it.
                kept = exact_labels != np.asarray(ignored, exact_labels.dtype)
                selected = kept if selected is None else selected & kept

        if denominator is not None:
            if reduction != "mean":
                raise check.wrong_value(
                    "denominator", 'come with reduction="mean"', repr(reduction)
                )
            denominator = check.exact_array("denominator", denominator)
            check.shaped("denominator", denominator, (), "a scalar")
        return cls(
            _as_int32(exact_labels),
            selected,
            None if weights is None else _on_device(per_row("weights", weights)),
            None if denominator is None else _on_device(denominator),
            reduction,
        )

    def weigh(self, dtype: np.dtype) -> tuple[jax.Array | None, jax.Array]:
        """The rows to read, and what each one's loss is multiplied by before any sum."""
        selected = self.selected
        factor = jnp.ones((), dtype) if self.weights is None else self.weights.astype(dtype)
        if selected is not None and self.weights is not None:
            factor = jnp.where(selected, factor, 0)
        if self.reduction != "mean":
            return selected, factor

        if self.denominator is None and self.weights is None:
            count = self.labels.size if selected is None else jnp.sum(selected)
            return selected, reciprocal_count(count, dtype)
        divisor = jnp.sum(factor) if self.denominator is None else self.denominator.astype(dtype)
        # A zero divisor excludes every row, so that the loss is 0 even if they hold NaN.
        usable = divisor != 0
        everything = jnp.ones_like(self.labels, bool)
        selected = (everything if selected is None else selected) & usable
        return selected, jnp.where(usable, factor, 0) / jnp.where(usable, divisor, 1)


def reciprocal_count(count: Any, dtype: np.dtype) -> jax.Array:
    """What turns a sum of `count` terms into their mean, which is 0 if there are none."""
    return 1 / jnp.maximum(jnp.asarray(float(count) if isinstance(count, int) else count, dtype), 1)


def _on_device(array: Any) -> jax.Array:
    """Host integers go as floats, since JAX would wrap those beyond 32 bits."""
    return jnp.asarray(array.astype(np.float64) if isinstance(array, np.ndarray) else array)


def _as_int32(labels: Any) -> jax.Array:
    """Labels that do not fit become negative, and so stay invalid."""
    if labels.dtype.itemsize <= 4:
        return jnp.asarray(labels.astype(np.int32))
    where: Any = np.where if isinstance(labels, np.ndarray) else jnp.where
    fits = (labels >= 0) & (labels <= np.iinfo(np.int32).max)
    return jnp.asarray(where(fits, labels.astype(np.int32), -1))
