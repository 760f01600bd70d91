"""The output layer fused with any loss on each token's statistics.

The user's function is traced once, and runs inside the loop over chunks. The arrays that it is
given (its arguments) or closes over (its constants) become operands of the op, each with its
entries flattened onto one axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import Arguments, ArrayLike, compute_dtype
from jax_norms._src.core.frame import ROWS, SEGMENTS, Dims, Frame, Shape
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.core.uses import use
from jax_norms._src.losses import token_statistics, token_sums
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.softmax import checked_softmax, only_where
from jax_norms._src.losses.targets import Targets
from jax_norms._src.losses.token_statistics import FIELDS, TokenStatistics
from jax_norms._src.losses.token_sums import PER_LABEL, TOKEN_SUMS, TokenOptions
from jax_norms._src.output_layer.arguments import checked_layer, checked_linear
from jax_norms._src.output_layer.head import PER_TOKEN, STUDENT, Head, LinearOptions, RowGradient
from jax_norms._src.output_layer.op import OutputLayer
from jax_norms._src.output_layer.statistics import (
    TOKEN_OPERANDS,
    row_gradient,
    sums_from_statistics,
)
from jax_norms._src.output_layer.user_function import UserFunction


def linear_token_loss(
    token_loss: Callable[..., jax.Array],
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *per_token: Any,
    reduction: Literal["mean", "sum"] = "mean",
    denominator: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    mask: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    num_classes: int | None = None,
    like_jax: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, TokenStatistics]:
    """Returns the mean or the sum of a loss that is a function of each token's statistics.

    The statistics are those of `linear_token_statistics`. The loss and its gradient together take
    three matrix products, and hold the logits of one chunk of tokens at a time. Arguments that are
    not listed here are the same as for `linear_token_statistics`.

    Args:
      token_loss: A JAX function `(statistics, *per_token) -> scalar` of one token. Its floating
        arguments and the arrays that it closes over get their true gradients, so JAX must be able
        to differentiate it in each one that has no `stop_gradient`. Its value for an excluded token
        reaches neither the loss nor any gradient. As with `jit`, a new function object makes an
        eager call compile again.
      labels: Integers, as for `token_statistics`.
      *per_token: Arrays or pytrees of arrays, whose leading axes are the rows of `hidden`.
      reduction: `"mean"` or `"sum"`.
      denominator: The scalar that `"mean"` divides by, in place of the number of selected tokens.

    Returns:
      The loss, and every token's statistics. The statistics are for logging, and have no gradient.

    Raises:
      TypeError: An argument has the wrong type or dtype, or a static option is traced.
      ValueError: The shapes do not fit together, an option is out of range, or `token_loss` does
        not return a floating scalar.
      RuntimeError: `implementation="cuda"` cannot run, or a tool such as Qwix has replaced
        `jax.lax.dot_general`.

    Example:
      >>> def policy_gradient(statistics, advantage):
      ...     return -advantage * statistics.log_prob
      >>> hidden, kernel = jnp.ones((2, 8)), jnp.zeros((8, 10))
      >>> labels, advantages = jnp.array([3, 1]), jnp.array([1.5, -0.5])
      >>> loss, _ = jax_norms.linear_token_loss(policy_gradient, hidden, kernel, labels, advantages)
      >>> print(f"{loss:.3f}")
      1.151
    """
    check = Arguments("linear_token_loss")
    if not callable(token_loss):
        raise check.wrong_type("token_loss", "be callable", type(token_loss).__name__)
    layer = checked_layer(check, STUDENT, hidden, kernel, bias)
    hidden, width = layer.pop("hidden"), layer["kernel"].shape[1]
    rows, reduction = hidden.shape[:-1], check.choice("reduction", reduction, ("mean", "sum"))
    targets = Targets.checked(
        check, rows, labels, mask, ignore_index, reduction, denominator, takes_several=True
    )
    softmax = checked_softmax(check, width, hidden.dtype, temperature, softcap, num_classes)
    arguments = [_checked_argument(check, i, tree, rows) for i, tree in enumerate(per_token)]
    function, constants = _traced(check, token_loss, hidden, targets, arguments)
    like_jax = check.flag("like_jax", like_jax)
    loss = _TokenLossOptions(**softmax, like_jax=like_jax, function=function)
    product = {"kernel": kernel}, chunk_size, precision, preferred_element_type
    options = checked_linear(check, loss, [hidden.dtype], *product, implementation)
    given = constants, jax.tree.leaves(arguments)
    return use(check, implementation, _apply, hidden, layer, targets, *given, options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TokenLossOptions(TokenOptions):
    function: UserFunction  # It takes its constants, the statistics, and then its arguments.


def _checked_argument(check: Arguments, index: int, tree: Any, rows: Shape) -> Any:
    """Returns an entry of `per_token` as a pytree of arrays. A list of numbers is one array."""

    def checked(value: Any) -> jax.Array:
        name = f"per_token[{index}]"
        array = value if isinstance(value, jax.Array) else check.real(name, value)
        if array.shape[: len(rows)] != rows:
            raise check.wrong_value(name, f"have the rows {rows} as its leading axes", array.shape)
        return array

    def is_array(node: Any) -> bool:
        return isinstance(node, list) and all(map(jnp.isscalar, jax.tree.leaves(node)))

    return jax.tree.map(checked, tree, is_leaf=is_array)


def _traced(
    check: Arguments, token_loss: Any, hidden: jax.Array, targets: Targets, arguments: Any
) -> tuple[UserFunction, list[jax.Array]]:
    """Traces the user's function for one token, and returns it with the arrays it closes over."""

    def one_token(array: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[hidden.ndim - 1 :], dtype or array.dtype)

    scalar = jax.ShapeDtypeStruct((), compute_dtype(hidden.dtype))
    log_prob = one_token(targets.labels, scalar.dtype)
    statistics: Any = log_prob, scalar, scalar, scalar.update(dtype=jnp.int32)
    traced, loss = jax.make_jaxpr(token_loss, return_shape=True)(
        TokenStatistics(*statistics), *jax.tree.map(one_token, arguments)
    )
    is_scalar = isinstance(loss, jax.ShapeDtypeStruct) and loss.shape == ()
    if not is_scalar or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise check.wrong_value("token_loss", "return one floating scalar for its token", loss)
    return UserFunction.of(traced.jaxpr), list(map(jnp.asarray, traced.consts))


def _names(count: int, kind: str) -> list[str]:
    return [f"{kind}{index}" for index in range(count)]


def _replace_excluded(
    frame: Frame, selected: jax.Array, shared: Sequence[jax.Array], own: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the user function's inputs, with each excluded token replaced by a selected one.

    An excluded token may make that function NaN, and even a cotangent of 0 would then give NaN
    gradients. `shared` are the constants, and `own` the arrays with an entry for each token.
    """
    rows, place = frame.axes(ROWS), jnp.zeros_like(selected, jnp.int32)
    for axis in rows:
        place = place * place.shape[axis] + jax.lax.broadcasted_iota(jnp.int32, place.shape, axis)
    last = place == jnp.where(selected, place, -1).max(rows, keepdims=True)

    def replaced(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.number):
            return x
        copy = jnp.where(last, jax.lax.stop_gradient(x), 0).sum(rows, x.dtype, keepdims=True)
        return jnp.where(selected, x, copy)

    def frozen_if_unused(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return jnp.where(selected.any(rows, keepdims=True), x, jax.lax.stop_gradient(x))

    return list(map(frozen_if_unused, shared)), list(map(replaced, own))


def _losses(
    frame: Frame, options: _TokenLossOptions, fields: Arrays, operands: Arrays
) -> jax.Array:
    """Returns the user's loss for each token, given the `fields` of the tokens' statistics."""
    constants, arguments = (
        [operands[name] for name in _names(sum(n.startswith(kind) for n in operands), kind)]
        for kind in ("constant", "argument")
    )

    like = fields["logsumexp"]
    axes = sorted(frame.axes(SEGMENTS, ROWS))

    def spanned(x: jax.Array) -> list[int]:
        """Returns the axes of tokens along which `x` varies. It has size 1 on the others."""
        return [axis for axis in axes if x.shape[axis] == like.shape[axis]]

    def losses(selected: jax.Array | None, shared: Any, own: Any) -> jax.Array:
        if selected is not None and selected.size:
            shared, own = _replace_excluded(frame, selected, shared, own)
        arrays = [*shared, *own]
        mapped: Callable[..., jax.Array] = options.function
        for axis in reversed(axes):
            mapped = jax.vmap(mapped, [0 if axis in spanned(x) else None for x in arrays])
        found = mapped(*(jnp.moveaxis(x, spanned(x), range(len(spanned(x)))) for x in arrays))
        return only_where(selected, frame.expand(found.astype(like.dtype), PER_TOKEN))

    given = operands.get("selected"), constants, [*map(fields.get, FIELDS), *arguments]
    sharding = jax.typeof(like).sharding
    if explicit := sharding.mesh.explicit_axes:  # JAX refuses to map a gather along these.
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(losses, axes=explicit, out_sharding=sharding)(*given)
    return losses(*given)


def _outputs(frame: Frame, options: _TokenLossOptions, sums: Arrays, operands: Arrays) -> Arrays:
    fields = token_statistics.statistics_from(frame, options, sums, operands)
    return {"loss": _losses(frame, options, fields, operands), **fields}


def _reference(frame: Frame, options: _TokenLossOptions, **operands: jax.Array) -> Arrays:
    sums = TOKEN_SUMS.forward.reference(frame, options, **operands)
    return _outputs(frame, options, sums, operands)


def _differentiates_entropy(options: _TokenLossOptions, operands: Collection[str]) -> bool:
    constants = sum(name.startswith("constant") for name in operands)
    reads_entropy = options.function.reads[constants + list(FIELDS).index("entropy")]
    return reads_entropy and "d_loss" in operands


def _from_sums(
    shard: ClassShard, operands: Arrays, sums: Arrays, wanted: Collection[str]
) -> tuple[Arrays, Arrays]:
    """Returns a chunk's results, and the cotangents of its `sums` if the operands have `d_loss`."""
    if "d_loss" not in operands:
        return _outputs(shard.frame, shard.options, sums, operands), {}

    def loss(moving_sums: Arrays, moving: Arrays) -> tuple[jax.Array, Arrays]:
        outputs = _outputs(shard.frame, shard.options, sums | moving_sums, operands | moving)
        return outputs["loss"], outputs

    moving = {name: x for name, x in operands.items() if f"d_{name}" in wanted and name != "logits"}
    has_moment = _differentiates_entropy(shard.options, operands)
    moving_sums = {name: sums[name] for name in token_sums.SUMS if name != "moment" or has_moment}
    _, pull_back, results = jax.vjp(loss, moving_sums, moving, has_aux=True)
    d_sums, gradients = ({f"d_{n}": x for n, x in d.items()} for d in pull_back(operands["d_loss"]))
    return results | gradients, d_sums


def _from_logits(shard: ClassShard, operands: Arrays, wanted: Collection[str]) -> Arrays:
    sums = token_sums.measure_shard(shard, operands, token_sums.RESULTS)
    results, d_sums = _from_sums(shard, operands, sums, wanted)
    if "d_logits" in wanted:
        results |= token_sums.differentiate_shard(shard, operands | sums | d_sums, ["d_logits"])
    return results


def _from_statistics(
    shard: ClassShard, operands: Arrays, statistics: Arrays, wanted: Collection[str]
) -> tuple[Arrays, RowGradient | None]:
    sums = sums_from_statistics(shard, operands, statistics)
    results, d_sums = _from_sums(shard, operands, sums, wanted)
    return results, row_gradient(d_sums) if d_sums else None


@functools.cache
def _output_layer(operands: tuple[tuple[str, Dims], ...]) -> OutputLayer:
    """Returns the op for a user's function that has these constants and arguments."""
    fields = {name: PER_LABEL if name == "log_prob" else PER_TOKEN for name in FIELDS}
    head = Head(
        "linear_token_loss",
        operands=TOKEN_OPERANDS | dict(operands),
        outputs={"loss": PER_TOKEN, **fields},
        reference=_reference,
        from_logits=_from_logits,
        from_statistics=_from_statistics,
        needs_gaps=_differentiates_entropy,
    )
    return OutputLayer(head)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _apply(
    hidden: jax.Array,
    layer: Arrays,
    targets: Targets,
    constants: Sequence[jax.Array],
    arguments: Sequence[jax.Array],
    options: LinearOptions,
    _: Implementation,
) -> tuple[jax.Array, TokenStatistics]:
    hidden = targets.differentiated_with_weights(hidden, options.implementation)
    per_token, factor = token_statistics.token_operands(targets, hidden)
    operands, dims = {"hidden": hidden, **layer, **per_token}, {}
    kinds = ("constant", constants, (SEGMENTS,)), ("argument", arguments, PER_TOKEN)
    for kind, arrays, leading in kinds:
        rows = hidden.shape[:-1] if ROWS in leading else ()
        for name, array in zip(_names(len(arrays), kind), arrays, strict=True):
            entries = math.prod(array.shape[len(rows) :])
            if kind == "constant" and jnp.issubdtype(array.dtype, jnp.floating):
                array = array.astype(compute_dtype(array.dtype))  # Its gradient sums in this dtype.
            operands[name] = array.reshape(*rows, entries)
            dims[name] = (*leading, f"{entries} entries")
    op = _output_layer(tuple(dims.items()))
    outputs, frame = op(options, operands, factor), op.head.frame(hidden.ndim - 1)
    statistics = token_statistics.as_statistics(frame, outputs, targets.several)
    return outputs["total"].squeeze(), statistics
