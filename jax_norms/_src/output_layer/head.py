"""What the output layer's op is built from: its operands, its options, and a head."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jax_norms._src.core.frame import ROWS, SEGMENTS, Dims, Frame
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.core.sharding import MeshAxes
from jax_norms._src.losses.class_shard import OnShard
from jax_norms._src.losses.softmax import CLASSES

WIDTH, TEACHER_WIDTH = "width", "teacher width"
PER_TOKEN = (SEGMENTS, ROWS)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The names in `logits = hidden @ kernel + bias`, and the role of the axis that it sums."""

    logits: str
    hidden: str
    kernel: str
    bias: str
    width: str

    def parameters_in(self, arrays: Collection[str], prefix: str = "") -> list[str]:
        return [prefix + name for name in (self.kernel, self.bias) if prefix + name in arrays]

    @property
    def operands(self) -> dict[str, Dims]:
        return {
            self.hidden: (SEGMENTS, ROWS, self.width),
            self.kernel: (SEGMENTS, self.width, CLASSES),
            self.bias: (SEGMENTS, CLASSES),
        }


STUDENT = Layer("logits", "hidden", "kernel", "bias", WIDTH)
TEACHER = Layer("teacher", "teacher_hidden", "teacher_kernel", "teacher_bias", TEACHER_WIDTH)


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """What becomes of the logits.

    Attributes:
      name: That of the public function.
      operands: What each spans, beside those of the layers. A floating one gets a gradient.
      outputs: What each spans. The first, and any others in `differentiable`, take a cotangent.
      reference: `(frame, options, **operands) -> outputs` in `jax.numpy`, given the logits.
      on_chunk: Gives outputs for a chunk's logits, and from cotangents the gradients.
      saved: Outputs that a backward pass is given.
      on_tensor_cores: What can take the place of the student's product and of `on_chunk`.
    """

    name: str
    operands: Mapping[str, Dims]
    outputs: Mapping[str, Dims]
    reference: Callable[..., Arrays]
    on_chunk: OnShard
    layers: tuple[Layer, ...] = (STUDENT,)
    differentiable: tuple[str, ...] = ("loss",)
    saved: tuple[str, ...] = ()
    on_tensor_cores: Callable[..., Arrays | None] | None = None

    @property
    def inputs(self) -> dict[str, Dims]:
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
        """Of every array that has a name."""
        logits = {
            n: (*PER_TOKEN, CLASSES) for one in self.layers for n in (one.logits, f"d_{one.logits}")
        }
        extra = {"weighted_loss": PER_TOKEN, "factor": PER_TOKEN}
        return {
            **self.inputs,
            **self.outputs,
            **self.cotangents,
            **self.gradients,
            **logits,
            **extra,
        }

    @property
    def whole(self) -> Dims:
        """The roles beside those of tokens and classes."""
        roles = (role for dims in self.inputs.values() for role in dims)
        return tuple(dict.fromkeys(r for r in roles if r not in (*PER_TOKEN, CLASSES)))

    def frame(self, row_axes: int) -> Frame:
        return Frame((*[ROWS] * row_axes, *self.whole, CLASSES))

    @property
    def chunk_frame(self) -> Frame:
        """That of `on_chunk`, which has no use for the layers' widths."""
        widths = [layer.width for layer in self.layers]
        return Frame(tuple(role for role in self.frame(1).roles if role not in widths))

    def expand(self, frame: Frame, arrays: Arrays) -> Arrays:
        return {name: frame.expand(x, self.dims[name]) for name, x in arrays.items()}

    def squeeze(self, frame: Frame, arrays: Arrays) -> Arrays:
        return {name: frame.squeeze(x, self.dims[name]) for name, x in arrays.items()}


@dataclasses.dataclass(frozen=True)
class LinearOptions:
    """The last four are set as a call is transformed and lowered.

    Attributes:
      softmax: The head's options.
      implementation: For the kernels that each chunk binds.
      in_terms: Whether a total comes as its terms, which `vmap` then sums for each example.
      repeats_product: Whether both directions must compute the logits alike, so that XLA can do it
        once.
      class_axes: On one device of several, the mesh axes that share the classes.
      device: The facts of the GPU, where they are known.
    """

    softmax: Any
    chunk_size: int | None
    precision: Any
    implementation: Implementation
    in_terms: bool = False
    repeats_product: bool = False
    class_axes: MeshAxes = ()
    device: Any = dataclasses.field(default=None, repr=False)
