"""The values of a program, and the equations that compute them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_norms._src.core import private_jax
from jax_norms._src.core.arguments import FLOATING
from jax_norms._src.core.sharding import varying_along, varying_axes
from jax_norms._src.fuse.graph import views
from jax_norms._src.fuse.graph.views import Shape, View

MappedAxes = frozenset[tuple[int, int]]
"""An identifier and the size of each axis that a `vmap` around the fused function adds."""

CAST, CONSTRAINT = "convert_element_type", "sharding_constraint"
PRODUCTS = frozenset(("dot_general", "conv_general_dilated"))
ELEMENTWISE = frozenset(
    (
        *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
        *("square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "exp2", "expm1", "log", "log1p"),
        *("logistic", "tanh", "erf", "sin", "cos", CAST, "stop_gradient"),
        *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not"),
    )
)

_FLOATING = frozenset(FLOATING)
_RESHAPES = ("reshape", "squeeze", "expand_dims", "copy", "pvary")
_MOVES = frozenset((*_RESHAPES, "broadcast_in_dim", "transpose", "gather", "reshard"))
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*_RESHAPES, CAST, "broadcast_in_dim", "stop_gradient"), lambda x: x),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power},
    **{"lt": np.less, "gt": np.greater, "max": np.maximum, "min": np.minimum},
    "select_n": lambda which, *cases: cases[int(which)],
}


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One execution of an equation. A `jit` that is called twice has two steps for each of its own.

    Attributes:
      equations: The opened `jit`s around the equation from the outermost on, then the equation.
      scopes: The named scopes of the equation, with those of the `jit`s around it.
      traceback: The stack that JAX records when the equation is bound again.
      after: The effect that must come before this one, if both exist.
      hints: Parameters that a rule sets to steer XLA, and that must change no result. They apply
        when the equation is bound again. A node's `params` stay as the user wrote them.
    """

    equations: tuple[JaxprEqn, ...]
    scopes: source_info_util.NameStack
    traceback: Any
    has_effects: bool = False
    after: tuple["Node", ...] = ()
    results: Sequence["Node"] = ()
    hints: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def equation(self) -> JaxprEqn:
        return self.equations[-1]

    def bind(self, *operands: Any, **changed_params: Any) -> Sequence[Any]:
        """Applies the equation's primitive to `operands`, and returns all its results."""
        primitive = self.equation.primitive
        params = primitive.get_bind_params({**self.equation.params, **self.hints, **changed_params})
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]


class Node:
    """A value of the program.

    Attributes:
      index: The node's place in the program, which is after those of its inputs.
      op: The name of its primitive, or "relu", "input", "constant" or "outputs".
      value: The value of a constant, which may be a tracer.
      number: The number that all its elements equal, if that is known.
      readers: The nodes that have it as an input, as far as an output or an effect needs them.
      view: Its view of its first input, if it only moves or repeats that input's elements.
      is_regular: Whether its shape is static and has elements.
      has_tangent: Whether it may depend differentiably on something that is differentiated.
      has_cotangent: Whether an output or a `Ref` may depend differentiably on it.
      mapped_axes: The axes that it has beyond its shape, since it depends on mapped values.
    """

    def __init__(
        self,
        index: int,
        op: str,
        aval: Any,
        inputs: tuple["Node", ...] = (),
        step: Step | None = None,
        value: Any = None,
    ) -> None:
        self.index, self.op, self.aval, self.inputs = index, op, aval, inputs
        self.step, self.value = step, value
        self.readers: list[Node] = []
        self.params: Mapping[str, Any] = step.equation.params if step else {}
        self.shape: Shape = getattr(aval, "shape", ())
        self.dtype: Any = getattr(aval, "dtype", None)
        self.size = math.prod(self.shape)
        self.is_regular = isinstance(self.size, int) and self.size > 0
        self.is_float = self.dtype in _FLOATING
        self.is_float_cast = op == CAST and self.is_float and inputs[0].is_float
        self.view = _view_of_input(self) if op in _MOVES and self.is_regular else None
        self.is_reshape = self.view is not None and self.view == views.identity(self.size)
        self.number = _fold_constant(self)
        is_source = self.has_effects or not (step or self.is_concrete)
        self.has_tangent: bool = self.is_differentiable and (
            is_source or any(x.has_tangent for x in inputs)
        )
        self.has_cotangent = False  # The graph sets this.
        self.mapped_axes: MappedAxes = private_jax.mapped_axes(value).union(
            *(x.mapped_axes for x in inputs)
        )

    def __lt__(self, other: "Node") -> bool:
        return self.index < other.index

    def __repr__(self) -> str:
        inputs = ", ".join(f"%{x.index}" for x in self.inputs)
        return f"%{self.index}: {self.dtype}{list(self.shape)} = {self.op}({inputs})"

    @property
    def has_effects(self) -> bool:
        return self.step is not None and self.step.has_effects

    @property
    def checkpoint_name(self) -> str | None:
        """The name that this node gives its input, if it is a `checkpoint_name`."""
        return private_jax.checkpoint_name_of(self.step.equation) if self.step else None

    @property
    def size_on_each_device(self) -> int:
        """The number of elements on one device, if the whole mesh shares them equally."""
        mesh = self.aval.sharding.mesh
        return self.size // math.prod(n for a, n in mesh.shape.items() if a not in mesh.manual_axes)

    @property
    def is_integer(self) -> bool:
        return isinstance(self.dtype, np.dtype) and self.dtype.kind in "iu"

    @property
    def is_differentiable(self) -> bool:
        """Whether a gradient can pass through this node."""
        return self.op != "stop_gradient" and (
            self.is_float or not (self.is_integer or self.dtype == jnp.bool_)
        )

    @property
    def is_concrete(self) -> bool:
        """Whether this is a constant whose elements are known. Those of a `Ref` can change."""
        is_array = self.op == "constant" and isinstance(self.aval, jax.core.ShapedArray)
        return is_array and not isinstance(self.value, jax.core.Tracer)

    @property
    def is_widening_cast(self) -> bool:
        """Whether this is an exact cast to float32, which a kernel does itself as it reads."""
        return (
            self.is_float_cast
            and self.dtype in (self.inputs[0].dtype, np.float32)
            and self.inputs[0].dtype != np.float64
        )

    def apply(self, *operands: Any, **changed_params: Any) -> jax.Array:
        """Applies this node's primitive, which has a single result, to other operands."""
        assert self.step is not None
        (result,) = self.step.bind(*operands, **changed_params)
        return result


def cast_to_type_of(value: jax.Array, node: Node) -> jax.Array:
    """Casts, reshapes and reshards `value` to the type of `node`."""
    aval = node.aval
    explicit = aval.sharding.mesh.explicit_axes
    if value.shape != aval.shape:
        value = jax.lax.reshape(value, aval.shape, out_sharding=aval.sharding if explicit else None)
    if explicit and jax.typeof(value).sharding != aval.sharding:
        value = jax.reshard(value, aval.sharding)
    if (value.dtype, jax.typeof(value).weak_type) != (aval.dtype, aval.weak_type):
        value = jax.lax.convert_element_type_p.bind(
            value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    if varying_axes(value) - aval.manual_axis_type.varying:
        raise TypeError("a result would vary over devices where the original does not")
    return varying_along(value, aval.manual_axis_type.varying)


def _view_of_input(node: Node) -> View | None:
    source = node.inputs[0]
    if node.op == "broadcast_in_dim":
        return views.broadcast(source.shape, node.shape, node.params["broadcast_dimensions"])
    if node.op == "transpose":
        return views.along(source.shape, node.params["permutation"])
    if node.op == "gather":
        keeps_order = node.params["slice_sizes"] == source.shape and node.inputs[1].number == 0
    elif node.op == "reshard":  # Code that serves any mesh often asks for the sharding it has.
        keeps_order = node.aval.sharding == source.aval.sharding
    else:
        keeps_order = node.op != "reshape" or not node.params["dimensions"]
    return views.identity(node.size) if keeps_order and node.size == source.size else None


def _fold_constant(node: Node) -> float | None:
    """Returns the number that all elements of the node equal, or None if that is not known."""
    if not (node.is_float or node.is_integer or node.dtype == jnp.bool_):
        return None
    if node.op == "constant":
        return float(node.value) if node.shape == () and node.is_concrete else None
    if node.op not in _FOLDS or any(x.number is None for x in node.inputs):
        return None
    with np.errstate(all="ignore"):
        number = _FOLDS[node.op](*(np.float64(x.number) for x in node.inputs))
        rounded = np.asarray(number).astype(node.dtype)
        # Integers wrap and divide in ways of their own, so only exact results count for them.
        return float(rounded) if node.is_float or rounded == number else None
