"""The parts of the output layer's op: its layers, its head and its options.

A *layer* computes logits from hidden states. The *head* is the function of those logits that the
caller wants, such as cross-entropy.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.frame import ROWS, SEGMENTS, Dims, Frame
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.core.sharding import MeshAxes
from jax_norms._src.losses.class_shard import ClassShard, OnShard
from jax_norms._src.losses.softmax import CLASSES

WIDTH, TEACHER_WIDTH = "width", "teacher width"
PER_TOKEN = (SEGMENTS, ROWS)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The names of the arrays in `logits = hidden @ kernel + bias`, and the summed axis's role.

    If there is an `update`, its rows follow the kernel's, and `hidden` has an entry for each.
    """

    logits: str
    hidden: str
    kernel: str
    update: str
    bias: str
    width: str

    def parameters_in(self, arrays: Collection[str], prefix: str = "") -> list[str]:
        """Returns the names of the layer's parameters, after `prefix`, that are in `arrays`."""
        names = (prefix + name for name in (self.kernel, self.update, self.bias))
        return [name for name in names if name in arrays]

    def inputs_of(self, arrays: Arrays) -> Arrays:
        """Returns the columns of a chunk's hidden states for the kernel and for any update."""
        hidden = arrays[self.hidden]
        if self.update not in arrays:
            return {self.kernel: hidden}
        rank = len(arrays[self.update])
        return {self.kernel: hidden[:, :-rank], self.update: hidden[:, -rank:]}

    @property
    def operands(self) -> dict[str, Dims]:
        """The roles that each of the layer's arrays spans."""
        return {
            self.hidden: (SEGMENTS, ROWS, self.width),
            self.kernel: (SEGMENTS, self.width, CLASSES),
            self.update: (SEGMENTS, self.width, CLASSES),
            self.bias: (SEGMENTS, CLASSES),
        }


STUDENT = Layer("logits", "hidden", "kernel", "update", "bias", WIDTH)
TEACHER = Layer(
    "teacher", "teacher_hidden", "teacher_kernel", "teacher_update", "teacher_bias", TEACHER_WIDTH
)


SAVED_STATISTICS = ("peak", "others", "picked", "offset")
SAVED: dict[str, Dims] = {
    "saved_logits": (*PER_TOKEN, CLASSES),
    **{f"saved_{name}": PER_TOKEN for name in (*SAVED_STATISTICS, "tags")},
}
"""What the forward pass gives the backward pass under `recompute=False`. See `saving.py`."""


class RowGradient(NamedTuple):
    """The gradient of a head's outputs in `z`, the capped logits over the temperature.

    With `gap = max(z) - z`, it is `cotangent * (exp(-gap) * (factor + gap_factor * gap) - uniform)`
    at every class but the label, where it is `cotangent * (at_label - uniform)`. Each array has one
    entry for each row. Only the cotangent may be huge or tiny.
    """

    cotangent: jax.Array
    factor: jax.Array
    at_label: jax.Array
    gap_factor: jax.Array | None = None
    uniform: float = 0.0

    def flattened(self) -> "RowGradient":
        """Returns the gradient with each array as a vector."""
        return jax.tree.map(lambda x: x.ravel() if isinstance(x, jax.Array) else x, self)


FromStatistics = Callable[
    [ClassShard, Arrays, Arrays, Collection[str]], tuple[Arrays, RowGradient | None]
]


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """A function of the logits, which the output layer computes for one chunk of tokens at a time.

    Every head can run on a chunk's stored logits. A head that has `from_statistics` can also run
    where the product computes each row's statistics itself. `launch.py` chooses between the two.

    Attributes:
      name: The name of the public function.
      operands: The roles that each operand spans, apart from the layers' operands. Each floating
        operand gets a gradient.
      outputs: The roles that each output spans.
      reference: `(frame, options, **operands) -> outputs` in `jax.numpy`, where the operands
        include each layer's logits.
      from_logits: `(shard, operands, wanted) -> results` for a chunk's stored logits. The results
        are outputs, and if the operands include cotangents, gradients such as `d_logits`.
      layers: The layers whose logits the head reads.
      differentiable: The outputs that take a cotangent. The first output must be among them.
      saved: The outputs that the backward pass is given, if it reads saved logits.
      from_statistics: `(shard, operands, statistics, wanted) -> (results, gradient)`. The
        statistics are those of `linear_softmax.py` for this shard's classes, and `top`, the peak of
        the whole row. The gradient is None if the operands include no cotangent.
      needs_gaps: `(options, operands) -> bool`, whether that gradient would have a `gap_factor`, or
        a `uniform` term under a softcap.
    """

    name: str
    operands: Mapping[str, Dims]
    outputs: Mapping[str, Dims]
    reference: Callable[..., Arrays]
    from_logits: OnShard
    layers: tuple[Layer, ...] = (STUDENT,)
    differentiable: tuple[str, ...] = ("loss",)
    saved: tuple[str, ...] = ()
    from_statistics: FromStatistics | None = None
    needs_gaps: Callable[[Any, Collection[str]], bool] = lambda options, operands: False

    @property
    def inputs(self) -> dict[str, Dims]:
        """The roles that each operand of the layers and of the head spans."""
        of_layers = {name: dims for layer in self.layers for name, dims in layer.operands.items()}
        return of_layers | dict(self.operands)

    @property
    def cotangents(self) -> dict[str, Dims]:
        return {f"d_{name}": self.outputs[name] for name in self.differentiable}

    @property
    def gradients(self) -> dict[str, Dims]:
        return {f"d_{name}": dims for name, dims in self.inputs.items()}

    @property
    def dims(self) -> dict[str, Dims]:
        """The roles that each array spans, for every name that the op uses."""
        logits = {layer.logits: (*PER_TOKEN, CLASSES) for layer in self.layers}
        values = {**self.inputs, **self.outputs, **logits}
        gradients = {f"d_{name}": dims for name, dims in values.items()}
        others = dict.fromkeys(("weighted_loss", "factor", "teacher_rows"), PER_TOKEN)
        return values | gradients | SAVED | others

    @property
    def whole(self) -> Dims:
        """The roles whose axes must not be sharded: all but those of tokens and classes."""
        roles = (role for dims in self.inputs.values() for role in dims)
        return tuple(dict.fromkeys(r for r in roles if r not in (*PER_TOKEN, CLASSES)))

    def frame(self, row_axes: int) -> Frame:
        """Returns the op's frame, for tokens that lie along `row_axes` axes."""
        return Frame((*[ROWS] * row_axes, *self.whole, CLASSES))

    @property
    def chunk_frame(self) -> Frame:
        """The frame of `from_logits`, which has no axes for the layers' widths."""
        widths = [layer.width for layer in self.layers]
        return Frame(tuple(role for role in self.frame(1).roles if role not in widths))

    def expand(self, frame: Frame, arrays: Arrays) -> Arrays:
        """Returns the arrays with an axis of size 1 for each role of `frame` that they lack."""
        return {name: frame.expand(x, self.dims[name]) for name, x in arrays.items()}

    def squeeze(self, frame: Frame, arrays: Arrays) -> Arrays:
        """Undoes `expand`."""
        return {name: frame.squeeze(x, self.dims[name]) for name, x in arrays.items()}


@dataclasses.dataclass(frozen=True)
class LinearOptions:
    """The static options of a call. The last five are set while it is transformed and lowered.

    Attributes:
      softmax: The head's options.
      chunk_size: The most tokens in a chunk, or None to choose by memory.
      precision: The products' precision, as a pair of `jax.lax.Precision` or as an algorithm.
      implementation: The implementation of the kernels that each chunk calls.
      wide_product: Whether the product of 16-bit operands must stay in float32.
      recompute: Whether the backward pass of per-token outputs computes the logits again.
      transposed: The names of the kernels whose transposes are what memory holds. This changes no
        shape and no result. It only spares XLA from copying them and their gradients.
      unrolled: Whether, without a `chunk_size`, a few chunks run with no loop around them.
      saved_dtype: The dtype of the values that the forward pass saves for each logit, or None.
      in_terms: Whether a total is returned as its terms, which `vmap` then sums for each example.
      repeats_product: Whether the backward pass computes the logits again in exactly the same way,
        so that XLA can merge the two products.
      class_axes: The mesh axes that the classes are sharded over, in the code for one device.
      device: The description of the GPU, if it is known.
    """

    softmax: Any
    chunk_size: int | None
    precision: Any
    implementation: Implementation
    wide_product: bool = False
    recompute: bool = True
    transposed: tuple[str, ...] = ()
    unrolled: bool = False
    saved_dtype: Any = None
    in_terms: bool = False
    repeats_product: bool = False
    class_axes: MeshAxes = ()
    device: Any = dataclasses.field(default=None, repr=False)

    def product_dtype(self, hidden_dtype: Any) -> Any:
        """Returns the narrowest dtype that the product of such hidden states may be rounded to."""
        return compute_dtype(hidden_dtype) if self.wide_product else hidden_dtype
