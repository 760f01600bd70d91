"""Follows logits backward: through a softcap, and to the product of an output layer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_norms._src.fuse import views
from jax_norms._src.fuse.algebra import Read, operand_atom, spread
from jax_norms._src.fuse.graph import CONSTRAINT, Node, constant_multiple, viewed
from jax_norms._src.fuse.polynomials import Atom


@dataclasses.dataclass(frozen=True)
class Head:
    """Some logits, as `gain * cap(moves(base + bias)[..., :classes])`.

    Attributes:
      axis: That of the classes in `base`.
      moves: What was done to the tokens since, the first of it last. It can be done to `hidden`.
      operand: Which one of the product `base` is the kernel, or None if `base` is taken as it is.
      rounded: Whether the logits were at some time in a dtype of 16 bits.
    """

    base: Node
    axis: int
    classes: int
    gain: float = 1.0
    softcap: float | None = None
    bias: tuple[Atom, float] | None = None
    moves: tuple[Callable[[jax.Array], jax.Array], ...] = ()
    operand: int | None = None
    rounded: bool = False

    def options(self, scale: float) -> dict[str, Any]:
        """Those that give `scale` times the logits."""
        temperature = 1 / (scale * self.gain)
        return {
            "temperature": 1.0 if math.isclose(temperature, 1, rel_tol=1e-15) else temperature,
            "softcap": self.softcap,
            "num_classes": self.classes,
        }

    def arrays(self, read: Read, frozen: bool) -> dict[str, jax.Array]:
        """`logits`, or else `hidden`, `kernel` and perhaps `bias`."""
        arrays = {"logits": read(self.base)} if self.operand is None else self._layer(read)
        return jax.lax.stop_gradient(arrays) if frozen else arrays

    def _layer(self, read: Read) -> dict[str, jax.Array]:
        assert self.operand is not None
        own, other = self.operand, 1 - self.operand
        (contracted, _), operands = self.base.params["dimension_numbers"], self.base.inputs
        dtype, kernel = jnp.promote_types(*(x.dtype for x in operands)), operands[own]
        # Our function casts the kernel itself, and keeps its gradient in float32.
        transposed = contracted[own] != (0,)
        while (kernel.rounds and kernel.dtype == dtype) or kernel.op == "transpose":
            transposed ^= kernel.op == "transpose" and kernel.params["permutation"] == (1, 0)
            kernel = kernel.inputs[0]
        hidden = jnp.moveaxis(read(operands[other]).astype(dtype), contracted[other][0], self.axis)
        for move in reversed(self.moves):
            hidden = move(hidden)
        layer = {"hidden": hidden, "kernel": read(kernel).T if transposed else read(kernel)}
        if self.bias:
            atom, factor = self.bias
            assert atom.node is not None
            bias = spread(read, atom, (atom.node.size,))
            layer["bias"] = bias if factor == 1 else bias * factor
        return layer


def heads_of(logits: Node) -> list[Head]:
    """The logits' output layer, if they have one that nothing else reads, and then themselves."""
    head = plain = Head(logits, len(logits.shape) - 1, logits.shape[-1])
    while (step := _step_back(head)) and len(step.base.readers) == 1:
        narrows = head.base.rounds and not head.base.widens
        if head is plain and not (step.moves or step.bias or narrows):
            plain = step
        head = step
    operand = _kernel_operand(head)
    return [plain] if operand is None else [dataclasses.replace(head, operand=operand), plain]


def _step_back(head: Head) -> Head | None:
    node, axis = head.base, head.axis
    if not node.inputs or not all(x.regular for x in node.inputs):
        return None
    wholes = [x for x in node.inputs if viewed(x)[0].size == node.size and x.number is None]
    others = [x for x in node.inputs if x not in wholes]
    before = wholes[0] if wholes and node.op == "add" else node.inputs[0]
    back = functools.partial(dataclasses.replace, head, base=before)

    def moved(move: Callable[[jax.Array], jax.Array], axis: int = axis) -> Head:
        return back(moves=(*head.moves, move), axis=axis)

    if node.rounds:
        return back(rounded=head.rounded or node.dtype.itemsize == 2)
    if node.op == CONSTRAINT and isinstance(sharding := node.params["sharding"], NamedSharding):
        tokens = [None if a == axis else names for a, names in enumerate(sharding.spec.partitions)]
        of_hidden = sharding.update(spec=PartitionSpec(*tokens))
        return moved(lambda hidden: jax.lax.with_sharding_constraint(hidden, of_hidden))
    if node.op == "tanh" and head.softcap is None and head.bias is None:
        return back(softcap=1.0)
    if (scaled := constant_multiple(node)) and scaled[1] > 0:
        before, factor = scaled
        bias = head.bias and (head.bias[0], head.bias[1] / factor)
        return back(
            base=before,
            gain=head.gain * factor,
            softcap=head.softcap and head.softcap / factor,
            bias=bias,
        )
    if node.op == "add" and len(wholes) == len(others) == 1 and head.bias is None:
        atom = operand_atom(others[0], node)
        if atom.view == views.broadcast((node.shape[axis],), node.shape, (axis,)):
            return back(bias=(atom._replace(view=views.identity(node.shape[axis])), 1.0))
    if node.op == "transpose":
        order = node.params["permutation"]
        return moved(lambda hidden: hidden.transpose(order), order[axis])
    last = axis == len(node.shape) - 1
    if node.reshapes and last and before.shape[-1:] == node.shape[-1:]:
        return moved(lambda h: h.reshape(*node.shape[:-1], h.shape[-1]), len(before.shape) - 1)
    if node.op == "slice" and last and set(node.params["strides"] or [1]) == {1}:
        starts, limits = node.params["start_indices"], node.params["limit_indices"]
        if starts[-1] == 0 and (head.bias is None or limits[-1] == before.shape[-1]):
            return moved(lambda h: jax.lax.slice(h, starts, (*limits[:-1], h.shape[-1])))
    return None


def _kernel_operand(head: Head) -> int | None:
    node = head.base
    if node.op != "dot_general" or not all(x.floating for x in node.inputs):
        return None
    (contracted, _), (batch, _) = node.params["dimension_numbers"]
    if batch or len(contracted) != 1:
        return None
    ends = {1: len(node.shape) - 1, 0: 0}
    return next(
        (i for i, axis in ends.items() if axis == head.axis and len(node.inputs[i].shape) == 2),
        None,
    )
