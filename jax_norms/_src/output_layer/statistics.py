"""The output layer fused with token statistics."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import Arguments, ArrayLike
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.core.uses import use
from jax_norms._src.losses import token_statistics, token_sums
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.softmax import checked_softmax, in_range, only_where, read_z
from jax_norms._src.losses.targets import Targets
from jax_norms._src.losses.token_statistics import TokenStatistics
from jax_norms._src.losses.token_sums import PER_LABEL, TokenOptions
from jax_norms._src.output_layer.arguments import checked_layer, checked_linear
from jax_norms._src.output_layer.head import PER_TOKEN, STUDENT, Head, LinearOptions, RowGradient
from jax_norms._src.output_layer.op import OutputLayer

TOKEN_OPERANDS = {"labels": PER_LABEL, "kept": PER_LABEL, "selected": PER_TOKEN}


def linear_token_statistics(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    recompute: bool = True,
    mask: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    num_classes: int | None = None,
    like_jax: bool = False,
    implementation: Implementation = None,
) -> TokenStatistics:
    """Returns `token_statistics(hidden @ kernel + bias, labels)` without holding all the logits.

    By default the backward pass computes the logits again, for the tokens that have a cotangent.
    `recompute=False` saves them instead, which takes three matrix products in place of four. If the
    loss is a sum over tokens, `linear_token_loss` takes three and saves no logits.

    `hidden`, `kernel`, `bias`, `chunk_size`, `precision` and `preferred_element_type` are the same
    as for `linear_cross_entropy`. The other arguments and the result are the same as for
    `token_statistics`.

    Raises:
      TypeError: An argument has the wrong type or dtype, or a static option is traced.
      ValueError: The shapes do not fit together, or an option is out of range.
      RuntimeError: `implementation="cuda"` cannot run, or a tool such as Qwix has replaced
        `jax.lax.dot_general`.

    Example:
      >>> hidden, kernel = jnp.eye(2), jnp.array([[0.0, 2.0, 0.0], [1.0, 0.0, 0.0]])
      >>> statistics = jax_norms.linear_token_statistics(hidden, kernel, jnp.array([1, 2]))
      >>> print(statistics.log_prob.round(2), statistics.argmax)
      [-0.24 -1.55] [1 0]
    """
    check = Arguments("linear_token_statistics")
    layer = checked_layer(check, STUDENT, hidden, kernel, bias)
    hidden, width = layer.pop("hidden"), layer["kernel"].shape[1]
    targets = token_statistics.checked_tokens(check, hidden.shape[:-1], labels, mask, ignore_index)
    softmax = checked_softmax(check, width, hidden.dtype, temperature, softcap, num_classes)
    head = TokenOptions(**softmax, like_jax=check.flag("like_jax", like_jax))
    product = {"kernel": kernel}, chunk_size, precision, preferred_element_type
    options = checked_linear(check, head, [hidden.dtype], *product, implementation, recompute)
    apply = functools.partial(statistics_from_op, SUMS)
    return use(check, implementation, apply, hidden, layer, targets, options)


def _from_logits(shard: ClassShard, operands: Arrays, wanted: Collection[str]) -> Arrays:
    if "d_logits" not in wanted:
        return token_sums.measure_shard(shard, operands, wanted)
    if "peak" not in operands:
        operands = operands | token_sums.measure_shard(shard, operands, token_sums.SAVED)
    return token_sums.differentiate_shard(shard, operands, wanted)


def sums_from_statistics(shard: ClassShard, operands: Arrays, statistics: Arrays) -> Arrays:
    """Returns the results of `TOKEN_SUMS` for whole rows, from the tensor-core kernel's."""
    uncapped = dataclasses.replace(shard.options, softcap=None)
    peak, picked = (read_z(uncapped, statistics[name], None, None) for name in ("peak", "picked"))
    own = {name: statistics[name] for name in ("others", "moment", "argmax")}
    own["peak"] = jnp.maximum(peak, jnp.finfo(peak.dtype).min)
    if "labels" in operands:
        own["picked"] = jnp.where(
            in_range(operands["labels"] - shard.start, shard.count), picked, 0
        )
    sums = token_sums.merge_shards(shard, own) if shard.across else own
    return {name: only_where(operands.get("selected"), x) for name, x in sums.items()}


def row_gradient(cotangents: Arrays) -> RowGradient:
    """Returns the logits' gradient, given `d_others` and the cotangents of any other sums."""
    given = {name: cotangents[f"d_{name}"] for name in token_sums.SUMS if f"d_{name}" in cotangents}
    largest = functools.reduce(jnp.maximum, map(abs, given.values()))
    scaled = {name: x / jnp.where(largest == 0, 1, largest) for name, x in given.items()}
    factor, at_label = scaled["others"], scaled.get("picked", jnp.zeros_like(largest))
    return RowGradient(largest, factor - scaled.get("moment", 0), at_label, scaled.get("moment"))


def _from_statistics(
    shard: ClassShard, operands: Arrays, statistics: Arrays, _: Collection[str]
) -> tuple[Arrays, RowGradient | None]:
    gradient = row_gradient(operands) if "d_others" in operands else None
    return sums_from_statistics(shard, operands, statistics), gradient


SUMS = OutputLayer(
    Head(
        "linear_token_statistics",
        operands=TOKEN_OPERANDS,
        outputs={name: PER_LABEL if name == "picked" else PER_TOKEN for name in token_sums.RESULTS},
        reference=token_sums.TOKEN_SUMS.forward.reference,
        from_logits=_from_logits,
        differentiable=tuple(token_sums.SUMS),
        saved=token_sums.SAVED,
        from_statistics=_from_statistics,
        needs_gaps=lambda _, operands: "d_moment" in operands,
    )
)


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def statistics_from_op(
    op: OutputLayer,
    hidden: jax.Array,
    layer: Arrays,
    targets: Targets,
    options: LinearOptions,
    _: Implementation,
) -> TokenStatistics:
    """Returns each token's statistics, from an op that has the outputs of `SUMS`."""
    frame = op.head.frame(hidden.ndim - 1)
    given = token_statistics.token_operands(targets, hidden)[0]
    sums = op(options, {"hidden": hidden, **layer, **given})
    given = op.head.expand(frame, given)
    fields = token_statistics.statistics_from(frame, options.softmax, sums, given)
    return token_statistics.as_statistics(frame, fields, targets.several)
