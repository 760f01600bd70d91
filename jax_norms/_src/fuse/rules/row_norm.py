"""The rule for layer norm and RMS norm, with the operations next to them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.core.recomputation import without_saving
from jax_norms._src.fuse.algebra.values import Read, evaluate_leaves
from jax_norms._src.fuse.graph.nested import EnclosingScope
from jax_norms._src.fuse.graph.node import PRODUCTS, Node, cast_to_type_of
from jax_norms._src.fuse.graph.walks import is_full_size, strip_exact_casts
from jax_norms._src.fuse.patterns.norms import neighbours
from jax_norms._src.fuse.patterns.norms.axes import RowAxes
from jax_norms._src.fuse.patterns.norms.neighbours import Span
from jax_norms._src.fuse.patterns.norms.norm import ROOTS, Norm, find_norm
from jax_norms._src.fuse.patterns.norms.rotary import Rotation, find_rotation, has_equal_halves
from jax_norms._src.fuse.patterns.norms.scaled_sum import as_scaled_sum, find_scaled_sum
from jax_norms._src.fuse.rule import Context, Match, Rule
from jax_norms._src.fuse.rules import norm_calls
from jax_norms._src.norms.layer_norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm

# The sizes from which a call is faster, as `python -m benchmarks.pays` measures them on an H100.
_MIN_ELEMENTS = 2**22
_MIN_ELEMENTS_WITH = {"rotary": 2**21, "gate": 2**24, "update_scale": 2**24}
_MIN_WIDTH, _ROTARY_WIDTH_MULTIPLE = 64, 16


def _find(root: Node, context: Context) -> Iterator[Match]:
    norm = context.shared(find_norm, root)
    if norm is None or not isinstance(axes := norm.axes, RowAxes):
        return
    spans = norm_calls.spans_of(norm, neighbours.with_activation)
    longest, scope = spans[-1], context.scope

    def row_norm(span: Span, **fields: Any) -> Match:
        # XLA computes a layer norm again for the gradients of the next products, and does not keep
        # its result. Doing the same takes 2% of a step, and saves 9% of its memory.
        recomputes = span.total and norm.statistics.is_centered and not scope.in_checkpoint
        products = _products_of(span.y) if recomputes else ()
        return _RowNorm(norm, axes, span, products=products, **fields).match(scope)

    if axes.is_last_axis and norm.order is None:
        if longest.y.shape == axes.shape and (rotation := find_rotation(longest.y, scope)):
            rotated = longest.extended("rotary", rotation.path)
            rotated = dataclasses.replace(rotated, constraints=rotation.constraints)
            yield row_norm(rotated, rotation=rotation)
        if scaled := find_scaled_sum(spans[0], axes, context):
            yield row_norm(scaled[0], update=scaled[1])
        gated = neighbours.with_gate_after(longest) or neighbours.with_gate_before(longest)
        spans += [*filter(None, [gated]), *neighbours.with_residual_before(spans[0], axes, scope)]
    yield from map(row_norm, spans)


def _products_of(y: Node) -> Sequence[Node]:
    """Returns the readers of `y` if all of them multiply it by a matrix, and otherwise none."""

    def is_product(node: Node) -> bool:
        left, right = node.inputs if node.op == "dot_general" else (None, y)
        return left is y and right is not y and len(right.shape) == 2 and right.is_float

    return y.readers if all(map(is_product, y.readers)) else ()


def _before_bias(node: Node) -> str | None:
    """Returns the primitive whose result the node adds a bias to, or None if it adds none."""
    terms = map(strip_exact_casts, node.inputs if node.op == "add" else ())
    arrays = [x for x in terms if is_full_size(x, node.size)]
    return arrays[0].op if len(arrays) == 1 else None


@dataclasses.dataclass(frozen=True)
class _RowNorm:
    """One way to call a kernel for a norm.

    Attributes:
      products: The readers of `y` whose gradients compute `y` again.
      update: The norm whose result takes the place of the span's `residual`.
    """

    norm: Norm
    axes: RowAxes
    span: Span
    rotation: Rotation | None = None
    products: Sequence[Node] = ()
    update: Norm | None = None

    @property
    def function(self) -> Any:
        functions = (add_rms_norm, add_layer_norm) if self.span.total else (rms_norm, layer_norm)
        return functions[self.norm.statistics.is_centered]

    def match(self, scope: EnclosingScope) -> Match:
        takes_in = self.span.takes_in
        sizes = (_MIN_ELEMENTS_WITH[name] for name in takes_in if name in _MIN_ELEMENTS_WITH)
        return Match(
            self.function.__name__,
            self.norm.x,
            self._call,
            norm_calls.claims_of(self.span),
            takes_in,
            next(sizes, _MIN_ELEMENTS),
            norm_calls.common_objection(self.norm, self.span, self.axes.reduced)
            or self._objection(scope),
        )

    def _objection(self, scope: EnclosingScope) -> str | None:
        width = self.axes.shape[-1]
        if self.axes.is_last_axis and width < _MIN_WIDTH:
            return f"its rows are too narrow: the kernels gain nothing below {_MIN_WIDTH} entries"
        if self.rotation and width % _ROTARY_WIDTH_MULTIPLE:
            return f"the width of its rotation is not a multiple of {_ROTARY_WIDTH_MULTIPLE}"
        source = strip_exact_casts(self.norm.x)
        # A convolution's bias then takes a pass of its own, but ConvNeXt's step still gains 7%.
        follows_product = source.op in PRODUCTS or _before_bias(source) == "conv_general_dilated"
        feeds_products = norm_calls.readers_of(self.span.y) <= {*PRODUCTS, "add"}
        if not self.span.takes_in and not (follows_product and feeds_products):
            return self._why_alone(scope) + ", and XLA can fuse it with the operations next to it"
        return None

    def _why_alone(self, scope: EnclosingScope) -> str:
        """Returns why the norm takes in nothing of what comes before it."""
        source, _ = neighbours.strip_annotations(self.norm.x, self.axes, scope)
        if name := source.checkpoint_name:
            return f"a checkpoint may save its input as {name!r}, which must stay outside a kernel"
        if as_scaled_sum(source, self.axes):
            return (
                "its residual add is scaled, which is taken in only if one term comes from a norm"
            )
        if _before_bias(source) == "dot_general":
            return "it follows a product's bias, which would need a pass of its own before a kernel"
        return "it has no residual add, gate or rotation to take in"

    def _call(self, read: Read, implementation: Implementation) -> dict[Node, jax.Array]:
        norm, span = self.norm, self.span
        if self.update:
            read = self._with_scaled_update(self.update, read, implementation)
        arguments = norm_calls.norm_arguments(norm, span, read, self.axes.shape, lambda x: x)
        arguments["implementation"] = implementation
        if self.rotation:
            arguments["rotary"] = self._rotary_tables(self.rotation, read, arguments["x"].dtype)
        if span.update_scale:
            arguments["update_scale"] = norm_calls.parameter(norm, span, span.update_scale, read)
        if not span.total:
            y = self.function(**arguments, axis=self.axes.reduced)
            y = y.transpose(self.rotation.permutation) if self.rotation else y
            return {span.y: norm_calls.in_users_order(norm, y)}

        y, total = self.function(**arguments)
        values = {span.y: y, span.total: total}
        # The `custom_vjp` would take forward mode away from the implementation that allows it.
        if self.products and implementation != "xla":
            values |= self._products_without_saving(y, total, arguments, read)
        return values

    def _with_scaled_update(self, update: Norm, read: Read, implementation: Implementation) -> Read:
        """Returns a `read` that gives the scaled update, in the sum's dtype, for the plain one."""
        assert self.span.total is not None
        alone = _RowNorm(update, self.axes, Span({"x": update.x}, self.span.total))
        (scaled,) = alone._call(read, implementation).values()
        return lambda node: scaled if node is update.y else read(node)

    def _rotary_tables(self, rotation: Rotation, read: Read, dtype: Any) -> list[jax.Array]:
        """Returns `cos` and `sin` for half of a row, with their axes in the order of `x`."""
        half, order = self.axes.shape[-1] // 2, np.argsort(rotation.permutation).tolist()
        tables = (
            evaluate_leaves(table, read, rotation.table_shape, compute_dtype(dtype))
            for table in (rotation.cos, rotation.sin)
        )
        return [table[..., :half].transpose(order) for table in tables]

    def _products_without_saving(
        self, y: jax.Array, total: jax.Array, arguments: dict[str, Any], read: Read
    ) -> dict[Node, jax.Array]:
        """Returns the products of `y`, whose gradients compute `y` again from `total`."""
        nodes, y_node = self.products, self.span.y
        sources = {"x": total} | {n: arguments[n] for n in ("scale", "bias") if n in arguments}
        options = {name: arguments[name] for name in ("epsilon", "dtype", "implementation")}
        norm_again = functools.partial(layer_norm, **options)

        def products(y: jax.Array, matrices: Sequence[jax.Array]) -> list[jax.Array]:
            pairs = zip(nodes, matrices, strict=True)
            return [node.apply(cast_to_type_of(y, y_node), matrix) for node, matrix in pairs]

        matrices = [read(node.inputs[1]) for node in nodes]
        values = without_saving(y, products, matrices, lambda x: norm_again(**x), sources)
        return dict(zip(nodes, values, strict=True))


RULE: Rule = Rule("norm", ROOTS, _find, facts=(has_equal_halves,))
